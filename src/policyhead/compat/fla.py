"""Replaces the GRPO loss of flash-linear-attention 0.6.2, `fla.modules.grpo`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager
from policyhead.compat._completions import Completions, last_columns
from policyhead.objectives._penalties import ESTIMATORS

__all__ = ["fused_grpo_loss", "grpo_loss_torch"]


@dataclass(frozen=True)
class _Loss:
    beta: float
    differentiable: int

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        ref_logp, advantages = (x.where(live, 0.0) for x in inputs)
        kl = ESTIMATORS["k3"](logp - ref_logp)
        loss = self.beta * kl - advantages * (logp - logp.detach()).exp()
        return [loss, kl][: self.differentiable]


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
    inputs = [given.per_token("ref_logp", ref_logp), given.per_row("advantages", advantages)]
    results = given.results(_Loss(beta, 2 if save_kl else 1), inputs, bool(inplace))
    return (results[0], results[1]) if save_kl else results[0]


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
