"""`ratio_clip_aggregate`: the clipped loss and its mean, from ratios that exist already."""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._head.records import Compute, checked_compute
from policyhead._loss.objective import clip
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager, working_on


class Aggregates(NamedTuple):
    total: Tensor
    policy: Tensor
    mean_penalty: Tensor
    clip_fraction: Tensor


def _in_torch(
    ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    penalty: Tensor | None,
    denominator: Tensor | float | None,
    settings: tuple[float, float, float],
) -> Aggregates:
    (low, high, coef), live, dtype = settings, mask != 0, checks.accum_dtype(ratio.dtype)
    count = live.sum()
    by = count.to(dtype) if denominator is None else denominator * count.new_ones((), dtype=dtype)
    by = by.to(dtype).where(count != 0, 1.0)

    def mean(values: Tensor) -> Tensor:
        return values.where(live, 0).sum(dtype=dtype) / by

    ratio, advantages = ratio.where(live, 1.0).to(dtype), advantages.to(dtype)
    policy = mean(-advantages * clip(ratio, advantages, low, high))
    mean_penalty = torch.zeros_like(by) if penalty is None else mean(penalty)
    # At 0 the penalty stays on the graph, and even an infinite one stays out of the total.
    total = policy + coef * (mean_penalty if coef else mean_penalty.nan_to_num())
    return Aggregates(total, policy, mean_penalty, mean((ratio < low) | (ratio > high)))


def _checked_denominator(denominator: Tensor | float | None, like: Tensor) -> Tensor | float | None:
    if not isinstance(denominator, Tensor):
        return None if denominator is None else checks.number("denominator", denominator, above=0)
    if denominator.numel() != 1:
        raise ValueError(f"denominator must be one number, got shape {tuple(denominator.shape)}")
    return denominator.detach().reshape(()).to(like.device, non_blocking=like.is_cuda)


@eager
def ratio_clip_aggregate(
    ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    penalty_terms: Tensor | None = None,
    penalty_coef: float = 0.0,
    denominator: float | Tensor | None = None,
    compute: Compute | None = None,
) -> Aggregates:
    """The mean of `-min(ratio * A, clip(ratio) * A)` over live tokens, with no host sync.

    Args:
        ratio: `[N]` or `[B, T]`.
        advantages: in the shape of `ratio`, or `[B]` or `[B, 1]`. They get no gradient.
        mask: in the shape of `ratio`; a token counts where it is not 0.
        clip_low: the ratio's lower bound is 1 minus this.
        clip_high: its upper bound is 1 plus this.
        penalty_terms: in the shape of `ratio`, such as a KL.
        penalty_coef: their weight in the total.
        denominator: replaces the count of live tokens in all four results. With the optimizer
            step's count, they add up over micro-batches. A tensor's value is not checked.
        compute: chooses the backend.

    Returns:
        Four fp32 scalars (float64 for a float64 ratio), which are 0 if no token is live: `total`,
        which is `policy + penalty_coef * mean_penalty`; `policy`; `mean_penalty`; and
        `clip_fraction`, the share of ratios outside the bounds whatever the advantage's sign. The
        first three are differentiable in `ratio` and `penalty_terms`.

    Example:
        >>> ratio, advantages = torch.tensor([[1.0, 2.0]]), torch.tensor([1.0])
        >>> ratio_clip_aggregate(ratio, advantages, torch.ones(1, 2)).total
        tensor(-1.1000)
    """
    device, shape = checks.floats("ratio", ratio).device, ratio.shape
    if ratio.dim() not in (1, 2):
        raise ValueError(f"ratio must be [N] or [B, T], got {tuple(shape)}")
    checks.shaped("mask", checks.tensor("mask", mask, device), shape, like="ratio")
    if checks.tensor("advantages", advantages, device).shape != shape:
        if ratio.dim() == 1 or advantages.shape not in (shape[:1], (shape[0], 1)):
            raise ValueError(
                f"advantages must have the shape of ratio, {tuple(shape)}, or for a 2-D ratio be "
                f"[B] or [B, 1]; got {tuple(advantages.shape)}"
            )
        advantages = advantages.reshape(shape[0], 1)
    low = 1 - checks.number("clip_low", clip_low, at_least=0, at_most=1)
    high = 1 + checks.number("clip_high", clip_high, at_least=0)
    coef = checks.number("penalty_coef", penalty_coef)
    if penalty_terms is not None:
        checks.floats("penalty_terms", penalty_terms, device)
        checks.shaped("penalty_terms", penalty_terms, shape, like="ratio")
    elif coef:
        raise ValueError("penalty_coef is set, but there are no penalty_terms for it to weigh")
    by = _checked_denominator(denominator, ratio)
    name = backends.choose(checked_compute(compute).backend, device, ratio.dtype)
    advantages = advantages.detach()
    with working_on(device):
        if name == "torch" or not ratio.numel():
            return _in_torch(ratio, advantages, mask, penalty_terms, by, (low, high, coef))
        from policyhead._kernels.ratio_clip import Aggregate, Settings

        inputs = (ratio, advantages.expand(shape), mask, penalty_terms)
        matrices = (None if x is None else torch.atleast_2d(x) for x in inputs)
        return Aggregates(*Aggregate.apply(*matrices, by, Settings(low, high, coef)))
