"""Replaces the GRPO loss of flash-linear-attention 0.6.2, `fla.modules.grpo`."""

from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager
from policyhead.compat._completions import Completions, last_columns
from policyhead.objectives._penalties import ESTIMATORS

__all__ = ["fused_grpo_loss", "grpo_loss_torch"]


@eager
def fused_grpo_loss(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
    save_kl: bool = False,
    inplace: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The on-policy GRPO loss of each token, `beta * k3 - A`: `[B, T]` in fp32, 0 where masked.

    Args:
        logits: `[B, T + 1, V]`. The last position is not used.
        ref_logp: `[B, T]`.
        input_ids: `[B, at least T]`. The last T are scored.
        advantages: `[B]`.
        beta: the KL's weight.
        completion_mask: `[B, T]`.
        save_kl: return `(loss, kl)`. Both are differentiable in `logits`.
        inplace: the backward may write its gradient over the logits.
    """
    beta, ids = _checks.number("beta", beta), last_columns("input_ids", input_ids, logits)
    given = Completions(logits, ids, completion_mask, ("input_ids", "completion_mask"))
    logp = given.logp(logits, 1.0, bool(inplace))
    kl = ESTIMATORS["k3"](logp - given.per_token("ref_logp", ref_logp))
    each = given.per_row("advantages", advantages)
    loss = beta * kl - each * (logp - logp.detach()).exp()
    return (loss, kl) if save_kl else loss


def grpo_loss_torch(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
    save_kl: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`fused_grpo_loss` without `inplace`. Unlike FLA's, it works in fp32 for 16-bit logits."""
    return fused_grpo_loss(logits, ref_logp, input_ids, advantages, beta, completion_mask, save_kl)
