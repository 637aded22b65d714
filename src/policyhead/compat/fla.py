"""Replaces the GRPO loss of flash-linear-attention 0.6.2, `fla.modules.grpo`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead import _checks
from policyhead._head.logits import token_logprobs
from policyhead._head.records import Compute
from policyhead.objectives._penalties import ESTIMATORS

__all__ = ["fused_grpo_loss", "grpo_loss_torch"]


def _loss(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float,
    completion_mask: Tensor | None,
    save_kl: bool,
    compute: Compute,
) -> Tensor | tuple[Tensor, Tensor]:
    device = _checks.floats("logits", logits).device
    if logits.dim() != 3 or not logits.shape[1]:
        raise ValueError(f"logits must be [B, T + 1, V], got {tuple(logits.shape)}")
    rows, length = shape = torch.Size([len(logits), logits.shape[1] - 1])
    ids = _checks.integers("input_ids", input_ids, device)
    if ids.dim() != 2 or len(ids) != rows or ids.shape[1] < length:
        raise ValueError(f"input_ids must be [{rows}, at least {length}], got {tuple(ids.shape)}")
    mask = ids.new_ones(shape) if completion_mask is None else completion_mask
    for name, value in (("completion_mask", mask), ("ref_logp", ref_logp)):
        _checks.shaped(name, _checks.tensor(name, value, device), shape, like="[B, T]")
    _checks.shaped("advantages", _checks.tensor("advantages", advantages, device), shape[:1], "[B]")
    beta = _checks.number("beta", beta)

    # Masking the last position, instead of slicing it off, spares autograd a copy of the gradient.
    targets = F.pad(ids[:, ids.shape[1] - length :], (0, 1))
    logp = token_logprobs(logits, targets, mask=F.pad(mask, (0, 1)), compute=compute).logp[:, :-1]
    live = mask != 0
    kl = ESTIMATORS["k3"](logp - ref_logp.detach().to(logp.dtype).where(live, 0.0))
    each = advantages.detach().to(logp.dtype)[:, None].where(live, 0.0)
    loss = beta * kl - each * (logp - logp.detach()).exp()
    return (loss, kl) if save_kl else loss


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
    compute = Compute(overwrite_logits=bool(inplace))
    return _loss(logits, ref_logp, input_ids, advantages, beta, completion_mask, save_kl, compute)


def grpo_loss_torch(
    logits: Tensor,
    ref_logp: Tensor,
    input_ids: Tensor,
    advantages: Tensor,
    beta: float = 0.1,
    completion_mask: Tensor | None = None,
    save_kl: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`fused_grpo_loss` without Triton. Unlike FLA's, it works in fp32 for 16-bit logits."""
    compute = Compute(backend="torch")
    return _loss(logits, ref_logp, input_ids, advantages, beta, completion_mask, save_kl, compute)
