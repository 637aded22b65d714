"""`linear_logprobs` and `token_logprobs`: log-probabilities from hidden states, or from logits."""

import torch
from torch import Tensor

from policyhead._head import execute
from policyhead._head.problem import HeadArgs, as_head, check_args, prepare
from policyhead._head.records import Compute, Head, LogProbs, as_logprobs
from policyhead._runtime.torch_modes import eager_unless_fullgraph


def logprobs_of(args: HeadArgs) -> LogProbs:
    if torch.compiler.is_compiling():
        from policyhead._head import custom_ops

        return custom_ops.logprobs(args)
    problem = prepare(args)
    outputs = execute.score(problem, args.inputs)
    return as_logprobs(problem.live, outputs, args.support is not None, problem.dropped_share)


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
    tokens = (targets, mask, temperature, entropy, support, extra_ids)
    return logprobs_of(check_args(hidden, as_head(head), *tokens, compute))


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
    tokens = (targets, mask, temperature, entropy, support, extra_ids)
    return logprobs_of(check_args(logits, None, *tokens, compute))
