"""`linear_logprobs`: log-probabilities from hidden states, without the logits."""

import functools

import torch
from torch import Tensor

from policyhead._head import from_logits
from policyhead._head.from_hidden import HiddenSource
from policyhead._head.job import Call, Job
from policyhead._head.records import Compute, Head, LogProbs, checked_compute, spread
from policyhead._head.request import Query
from policyhead._head.scoring import Score
from policyhead._head.softmax import Scores
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks
from policyhead._runtime.torch_modes import eager_unless_fullgraph


def scores_of(call: Call, job: Job) -> Scores:
    return Scores(*Score.apply(functools.partial(HiddenSource, job), *call.inputs))


def traced(call: Call) -> LogProbs:
    from policyhead._head import ops

    return ops.logprobs(call.inputs[0], call.head, call.query, call.compute, call.dtype)


@eager_unless_fullgraph
def linear_logprobs(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    support: Tensor | None = None,
    extra_ids: Tensor | None = None,
    compute: Compute | None = None,
) -> LogProbs:
    """`log_softmax(hidden @ weight.T / temperature)` at `targets`, in bounded memory.

    Differentiable in `hidden` and in the head's weight and bias.

    Args:
        hidden: `[..., H]`. Row t scores `targets[t]`: nothing is shifted here.
        head: a `[V, H]` weight or a `Head`.
        targets: `[...]` token ids.
        mask: `[...]`, 1 where a token counts. None means `targets != -100`. Whatever lies at a
            masked position is never read.
        temperature: a number, or one per token.
        entropy: also return the entropy, which is differentiable too.
        support: `[..., K]`, the ids that the sampler could draw under top-k or top-p, padded with
            -1. `logp` is normalised over them; the entropy stays that of the whole vocabulary.
            It must hold every live target. An id that repeats counts once.
        extra_ids: `[..., M]`, more ids to score, padded with -1. They share `logp`'s normaliser,
            even one that lies outside the support.
        compute: backend and memory settings.

    Example:
        >>> hidden, weight = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0], [0.0, 0.0]])
        >>> linear_logprobs(hidden, weight, torch.tensor([0])).logp
        tensor([-0.3133])
    """
    query = Query(targets, mask, temperature, entropy, support, extra_ids)
    call = Call(hidden, head, query, compute)
    if torch.compiler.is_compiling():
        return traced(call)
    job = call.job(DeviceChecks.of(targets, mask))
    return spread(job.live, scores_of(call, job), job.restricted, job.dropped)


@eager_unless_fullgraph
def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    support: Tensor | None = None,
    extra_ids: Tensor | None = None,
    compute: Compute | None = None,
) -> LogProbs:
    """`log_softmax(logits / temperature)` at `targets`, with no copy of the logits.

    Args:
        logits: `[..., V]`, with any strides. Row t scores `targets[t]`. Entries may be -inf.
        targets: `[...]` token ids.
        mask: `[...]`, 1 where a token counts. None means `targets != -100`.
        temperature: a number, or one per token.
        entropy: also return the entropy, which is differentiable too.
        support: as for `linear_logprobs`.
        extra_ids: as for `linear_logprobs`.
        compute: backend and memory settings. With `overwrite_logits`, the backward writes its
            gradient over the logits, unless their rows overlap or are not contiguous.

    Example:
        >>> token_logprobs(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), temperature=2.0).logp
        tensor([-0.3133])
    """
    query = Query(targets, mask, temperature, entropy, support, extra_ids)
    compute = checked_compute(compute)
    from_logits.check_shapes(logits, query, compute)
    if torch.compiler.is_compiling():
        from policyhead._head import ops

        return ops.logprobs(logits, None, query, compute, logits.dtype)
    live, bind = from_logits.prepare(logits, query, compute)
    dropped = (
        logits.new_zeros((), dtype=checks.accum_dtype(logits.dtype)) if compute.tolerance else None
    )
    return spread(live, Scores(*Score.apply(bind, logits)), support is not None, dropped)
