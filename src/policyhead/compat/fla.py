"""Replaces the GRPO loss of flash-linear-attention 0.6.2, `fla.modules.grpo`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from policyhead._loss.objective import safe_exp
from policyhead._loss.ratio_clip import ratio_clip_aggregate
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager
from policyhead.advantages import group_relative
from policyhead.compat._completions import Completions, last_columns
from policyhead.objectives._penalties import ESTIMATORS

__all__ = ["fused_grpo_loss", "grpo_loss_torch", "grpo_loss_with_old_logps"]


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
    beta, ids = checks.number("beta", beta), last_columns("input_ids", input_ids, logits)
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


@eager
def grpo_loss_with_old_logps(
    logps: Tensor,
    ref_logps: Tensor,
    old_logps: Tensor,
    pad_mask: Tensor,
    logits_to_keep: int,
    rewards: Tensor,
    beta: float = 0.2,
    epsilon: float = 0.2,
) -> Tensor:
    """The clipped GRPO loss plus `beta * k3`, as a mean over live tokens: a scalar in fp32.

    The whole batch is one group: an advantage is `(reward - mean) / (sd + 1e-8)` over all rows.

    Args:
        logps: `[B, T]`, with B at least 2.
        ref_logps: `[B, T]`.
        old_logps: `[B, T]`. As in FLA, neither this nor `ref_logps` is detached.
        pad_mask: `[B, T]`, True where a token counts, despite its name.
        logits_to_keep: must be T.
        rewards: B values, in any shape.
        beta: the KL's weight.
        epsilon: the ratio is clipped to within this of 1.
    """
    shape, device = checks.floats("logps", logps).shape, logps.device
    if len(shape) != 2 or shape[0] < 2:
        raise ValueError(f"logps must be [B, T] with B at least 2, got {tuple(shape)}")
    given = {"ref_logps": ref_logps, "old_logps": old_logps, "pad_mask": pad_mask}
    for name, value in given.items():
        checks.shaped(name, checks.tensor(name, value, device), shape, like="logps")
    if checks.count("logits_to_keep", logits_to_keep, at_least=0) != shape[1]:
        raise ValueError(f"logits_to_keep must be T, {shape[1]}, got {logits_to_keep}")
    if checks.tensor("rewards", rewards).numel() != shape[0]:
        raise ValueError(f"rewards must hold {shape[0]} values, got {tuple(rewards.shape)}")
    epsilon = checks.number("epsilon", epsilon, at_least=0)
    live, dtype = pad_mask.bool(), checks.accum_dtype(logps.dtype)
    logp, ref_logp, old_logp = (x.to(dtype).where(live, 0.0) for x in (logps, ref_logps, old_logps))
    return ratio_clip_aggregate(
        safe_exp(logp - old_logp),
        group_relative(rewards.reshape(-1), shape[0], eps=1e-8).to(device, dtype),
        live,
        clip_low=min(epsilon, 1.0),
        clip_high=epsilon,
        penalty_terms=ESTIMATORS["k3"](logp - ref_logp),
        penalty_coef=checks.number("beta", beta),
    ).total
