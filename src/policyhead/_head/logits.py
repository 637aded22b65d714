"""`token_logprobs`: log-probabilities from logits that exist already."""

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager_unless_fullgraph
from policyhead._head import from_logits
from policyhead._head.records import Compute, LogProbs, checked_compute, spread
from policyhead._head.request import Query
from policyhead._head.scoring import Score
from policyhead._head.softmax import Scores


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
    dropped = logits.new_zeros((), dtype=_checks.wide(logits.dtype)) if compute.tolerance else None
    return spread(live, Scores(*Score.apply(bind, logits)), support is not None, dropped)
