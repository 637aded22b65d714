"""`ratio_clip_aggregate`, forward and backward, with per-sequence advantages and a penalty."""

from collections.abc import Callable

import torch
from torch import Tensor

import policyhead as ph
from benchmarks.timing import Contest, Run

_COEF = 0.04


def _plain(ratio: Tensor, advantages: Tensor, mask: Tensor, penalty: Tensor) -> tuple[Tensor, ...]:
    count, column = mask.sum().clamp(min=1), advantages[:, None]
    losses = -torch.minimum(ratio * column, ratio.clamp(0.8, 1.2) * column)
    policy, mean = (losses * mask).sum() / count, (penalty * mask).sum() / count
    return (
        policy + _COEF * mean,
        policy,
        mean,
        (((ratio < 0.8) | (ratio > 1.2)) & mask).sum() / count,
    )


def _ours(ratio: Tensor, advantages: Tensor, mask: Tensor, penalty: Tensor) -> tuple[Tensor, ...]:
    return ph.ratio_clip_aggregate(
        ratio, advantages, mask, penalty_terms=penalty, penalty_coef=_COEF
    )


def contest(device: torch.device, shape: tuple[int, int] = (256, 16_384)) -> Contest:
    torch.manual_seed(0)
    with device:
        ratio, penalty = (0.2 * torch.randn(shape)).exp(), torch.rand(shape)
        advantages, mask = torch.randn(shape[0]), torch.rand(shape) < 0.9

    def through(loss: Callable[..., tuple[Tensor, ...]], dtype: torch.dtype = torch.float32) -> Run:
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in (ratio, penalty)]

        def run() -> dict[str, Tensor]:
            total = loss(leaves[0], advantages, mask, leaves[1])[0]
            return {"loss": total.detach(), "d ratio": torch.autograd.grad(total, leaves)[0]}

        return run

    def floor() -> dict[str, Tensor]:
        ratio.clone(), penalty.clone()
        return {}

    contenders = {
        "floor": lambda: floor,
        "policyhead": lambda: through(_ours),
        "eager": lambda: through(_plain),
        "torch.compile": lambda: through(torch.compile(_plain)),
    }
    title = f"ratio_clip_aggregate, kernel time ({shape[0]} x {shape[1]:,} tokens, float32)"
    return Contest(title, contenders, through(_plain, torch.float64)(), kernel_time=True)
