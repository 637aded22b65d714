"""Advantages from rewards.

Rewards, values and masks may be tensors, NumPy arrays or lists. Advantages are computed in float64
and returned detached, in fp32 (float64 for a float64 tensor or array of rewards), on the device of
the first argument that is a tensor. A reward of NaN or None means that the sample could not be
scored: it is left out of every statistic and gets an advantage of 0. Statistics cover the rewards
passed in, so gather a group that spans ranks first.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks

__all__ = [
    "Estimates",
    "gae",
    "gdpo",
    "group_relative",
    "leave_one_out",
    "maxrl",
    "reinforce_plus_plus",
    "weighted_sum",
]

_Groups = int | Tensor | Iterable[Hashable]
_Numbers = Tensor | Sequence[Any]  # or a NumPy array


def _plain(entry: Any) -> Any:
    """As Python's own lists and numbers, with NaN for None. Rows may be tensors, on any device."""
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if isinstance(entry, list | tuple):
        return [x if type(x) is float else _plain(x) for x in entry]
    return torch.nan if entry is None else entry


def _on_host(name: str, numbers: _Numbers) -> Tensor:
    """In float64 and on the host, where sums by group have a fixed order."""
    if isinstance(numbers, Tensor):
        return checks.tensor(name, numbers).detach().cpu().double()
    try:
        # NumPy keeps a None in an array of objects.
        if isinstance(numbers, list | tuple) or str(getattr(numbers, "dtype", "")) == "object":
            numbers = _plain(numbers)
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"{name} must be a tensor, or a list of numbers or of equally long lists ({error})"
        ) from None


def _read(rewards: _Numbers, *forms: str) -> Tensor:
    """`forms` are the shapes allowed."""
    values = _on_host("rewards", rewards)
    if values.dim() not in [form.count(",") + 1 for form in forms]:
        raise ValueError(f"rewards must be {' or '.join(forms)}, got {tuple(values.shape)}")
    return values


def _finite(rewards: Tensor) -> Tensor:
    if rewards.isinf().any():
        raise ValueError("rewards must be finite; use NaN for a sample that has no reward")
    return rewards


def _like(result: Tensor, rewards: _Numbers, *others: _Numbers) -> Tensor:
    """In the dtype and on the device that the module's docstring promises for these arguments."""
    device = next((x.device for x in (rewards, *others) if isinstance(x, Tensor)), result.device)
    is_double = str(getattr(rewards, "dtype", "")).endswith("float64")  # torch's or NumPy's
    return result.to(device, torch.float64 if is_double else torch.float32)


def _group_numbers(groups: _Groups, count: int) -> Tensor:
    if not isinstance(groups, Iterable):
        size = checks.count("groups", groups)
        if count % size:
            raise ValueError(f"groups={size} does not divide the {count} rewards; pass ids instead")
        return torch.arange(count, device="cpu") // size
    if isinstance(groups, Tensor):
        groups = checks.shaped("groups", groups, torch.Size([count]), like="[B]").tolist()
    numbers: dict[Hashable, int] = {}
    keys = (key.item() if isinstance(key, Tensor) else key for key in groups)  # hashed by identity
    ids = [numbers.setdefault(key, len(numbers)) for key in keys]
    if len(ids) != count:
        raise ValueError(f"groups must have one id for each of the {count} rewards, got {len(ids)}")
    return torch.tensor(ids, dtype=torch.int64, device="cpu")


class _Spread(NamedTuple):
    """Per sample: its distance from its group's mean, and that group's scored samples."""

    deviation: Tensor
    size: Tensor
    squares: Tensor

    @classmethod
    def of(cls, values: Tensor, ids: Tensor | None = None) -> "_Spread":
        group = torch.zeros_like(values, dtype=torch.int64) if ids is None else ids
        scored = ~values.isnan()

        def over_group(x: Tensor, how: str = "sum") -> Tensor:
            folded = torch.zeros_like(x).scatter_reduce(0, group, x, how, include_self=False)
            return folded[group]

        # Measured from the group's best, tied rewards are exactly 0 and so is their mean.
        gap = (values - over_group(values.where(scored, -torch.inf), "amax")).where(scored, 0.0)
        count = over_group(scored.double())
        deviation = (gap - over_group(gap) / count).where(scored, 0.0)
        return cls(deviation, count, over_group(deviation.square()))

    def variance(self, unbiased: bool = True) -> Tensor:
        return self.squares / (self.size - int(unbiased)).clamp(min=1)


def _divided(deviation: Tensor, scale: Tensor) -> Tensor:
    return (deviation / scale).where(deviation != 0, 0.0)


def group_relative(
    rewards: _Numbers,
    groups: _Groups,
    *,
    scale: Literal["group", "batch", "none"] = "group",
    unbiased: bool = True,
    eps: float = 1e-4,
) -> Tensor:
    """GRPO's advantages: `(R - the group's mean) / (a standard deviation + eps)`.

    Tied rewards give exactly 0, so the head skips their tokens in the backward.

    Papers: https://arxiv.org/abs/2402.03300, and https://arxiv.org/abs/2503.20783 for Dr. GRPO.

    Args:
        rewards: `[B]`.
        groups: the size of each run of consecutive samples, or an id for each sample.
        scale: the standard deviation is the `"group"`'s or the whole `"batch"`'s. `"none"` does
            not divide, as in Dr. GRPO.
        unbiased: the variance divides by n - 1, not n.
        eps: added to the standard deviation.

    Example:
        >>> group_relative([1.0, 0.0, 0.7, 0.7], 2, scale="none")
        tensor([ 0.5000, -0.5000,  0.0000,  0.0000])
    """
    checks.choice("scale", scale, ("group", "batch", "none"))
    checks.flag("unbiased", unbiased)
    checks.number("eps", eps, at_least=0)
    values = _finite(_read(rewards, "[B]"))
    spread = _Spread.of(values, _group_numbers(groups, len(values)))
    if scale == "none":
        return _like(spread.deviation, rewards)
    variance = (spread if scale == "group" else _Spread.of(values)).variance(unbiased)
    return _like(_divided(spread.deviation, variance.sqrt() + eps), rewards)


def leave_one_out(rewards: _Numbers, groups: _Groups) -> Tensor:
    """RLOO's advantages: `R` minus the mean of the group's other rewards, or 0 if it has none.

    The arguments are those of `group_relative`.

    Paper: https://arxiv.org/abs/2402.14740
    """
    values = _finite(_read(rewards, "[B]"))
    deviation, count, _ = _Spread.of(values, _group_numbers(groups, len(values)))
    return _like(_divided(deviation * count, count - 1), rewards)


def maxrl(rewards: _Numbers, groups: _Groups) -> Tensor:
    """MaxRL's advantages: `(R - the group's mean) / that mean`, or 0 where the mean is 0.

    Rewards are 1 for a success and 0 for a failure, or anything else that is not negative. A prompt
    then weighs 1 over its pass rate, as it would under maximum likelihood. The arguments are those
    of `group_relative`.

    Paper: https://arxiv.org/abs/2602.02710

    Example:
        >>> maxrl([1, 0, 0, 0], 4)
        tensor([ 3., -1., -1., -1.])
    """
    values = _finite(_read(rewards, "[B]"))
    if (values < 0).any():
        raise ValueError(
            f"maxrl divides by a group's mean, so rewards must not be negative, got "
            f"{values[values < 0][0]:g}"
        )
    deviation = _Spread.of(values, _group_numbers(groups, len(values))).deviation
    return _like(_divided(deviation, values - deviation), rewards)


def weighted_sum(rewards: _Numbers, weights: Sequence[float] | Tensor | None = None) -> Tensor:
    """One reward per sample from several, `[B, K]` to `[B]`. Weights are 1 by default.

    An entry of NaN or None is skipped, and a sample with only such entries gives NaN.
    """
    values = _finite(_read(rewards, "[B, K]"))
    if weights is not None:
        factors = _on_host("weights", weights)
        checks.shaped("weights", factors, values.shape[1:], like="a row of rewards")
        if not factors.isfinite().all():
            raise ValueError(f"weights must be finite, got {factors.tolist()}")
        values = values * factors
    return _like(values.nansum(1).where(~values.isnan().all(1), torch.nan), rewards)


def gdpo(
    rewards: _Numbers,
    groups: _Groups,
    *,
    weights: Sequence[float] | Tensor | None = None,
    eps: float = 1e-4,
) -> Tensor:
    """GDPO's advantages, from several rewards `[B, K]` on different scales.

    Each reward is standardised within its group; their `weighted_sum` is then standardised over
    the batch.

    Paper: https://arxiv.org/abs/2601.05242
    """
    values = _read(rewards, "[B, K]")
    ids = _group_numbers(groups, len(values))
    each = torch.stack([group_relative(column, ids, eps=eps) for column in values.T], 1)
    total = weighted_sum(each.where(~values.isnan(), torch.nan), weights)
    # Each group's mean is 0 already, and subtracting its rounding error would untie the ties.
    return _like(_divided(total.nan_to_num(), _Spread.of(total).variance().sqrt() + eps), rewards)


@dataclass(frozen=True, eq=False)
class Estimates:
    """The result of `gae`: per token, and 0 where masked.

    Attributes:
        advantages: whitened, if that was asked for.
        returns: the value head's targets.
    """

    advantages: Tensor
    returns: Tensor


def _from_the_end(terms: Tensor, carries: Tensor) -> Tensor:
    """Solve `y[t] = terms[t] + carries[t] * y[t + 1]` along rows, in log2(T) steps."""
    y, carries, reach = terms.clone(), carries.clone(), 1
    while reach < y.shape[1]:
        y[:, :-reach] += carries[:, :-reach] * y[:, reach:]
        carries[:, :-reach] *= carries[:, reach:].clone()
        reach *= 2
    return y


def _discounted(terms: Tensor, live: Tensor, rate: float) -> Tensor:
    """Each live token's sum of itself and the later ones. Masked tokens take no time."""
    return _from_the_end(terms.where(live, 0.0), torch.ones_like(terms).masked_fill(live, rate))


def _per_token(rewards: Tensor, mask: _Numbers) -> tuple[Tensor, Tensor, Tensor]:
    """Rewards on the tokens; the live tokens; and those of them whose sequence was scored."""
    device_checks = DeviceChecks(_on_host("mask", mask))
    device_checks.sync()
    live = device_checks.mask
    if live.dim() != 2 or rewards.shape not in (live.shape, live.shape[:1]):
        raise ValueError(
            f"mask must be [B, T] and rewards [B, T] or [B], got {tuple(live.shape)} and "
            f"{tuple(rewards.shape)}"
        )
    if rewards.dim() == 1:
        last = live.cumsum(1) == live.sum(1, keepdim=True)
        rewards = rewards[:, None].where(last, 0.0)
    rewards = _finite(rewards.where(live, 0.0))
    return rewards, live, live & ~rewards.isnan().any(1, keepdim=True)


def _whitened(values: Tensor, scored: Tensor) -> Tensor:
    spread = _Spread.of(values[scored])
    whitened = spread.deviation / (spread.variance() + 1e-8).sqrt()
    return torch.zeros_like(values).masked_scatter(scored, whitened)


def reinforce_plus_plus(
    rewards: _Numbers, mask: _Numbers, *, gamma: float = 1.0, groups: _Groups | None = None
) -> Tensor:
    """REINFORCE++: each token's discounted reward to go, standardised over all live tokens.

    Paper: https://arxiv.org/abs/2501.03262

    Args:
        rewards: `[B, T]`, or `[B]` for a reward at each sequence's last live token.
        mask: `[B, T]`.
        gamma: the discount per live token.
        groups: as in `group_relative`. Subtracts each group's mean from `[B]` rewards first.
    """
    checks.number("gamma", gamma, at_least=0, at_most=1)
    values = _read(rewards, "[B]") if groups is not None else _read(rewards, "[B]", "[B, T]")
    if groups is not None:
        values = group_relative(values, groups, scale="none").where(~values.isnan(), torch.nan)
    values, _, scored = _per_token(values, mask)
    return _like(_whitened(_discounted(values, scored, gamma), scored), rewards, mask)


def gae(
    rewards: _Numbers,
    values: _Numbers,
    mask: _Numbers,
    *,
    gamma: float = 1.0,
    lam: float = 1.0,
    whiten: bool = True,
) -> Estimates:
    """Generalised advantage estimation, stepping over masked tokens.

    Paper: https://arxiv.org/abs/1506.02438

    Args:
        rewards: `[B, T]`, or `[B]` for a reward at each sequence's last live token.
        values: `[B, T]`, from the value head. The value after the last token is 0.
        mask: `[B, T]`.
        gamma: the discount per live token.
        lam: the weight of later temporal differences.
        whiten: standardise the advantages, but not the returns, over all live tokens.
    """
    checks.number("gamma", gamma, at_least=0, at_most=1)
    checks.number("lam", lam, at_least=0, at_most=1)
    checks.flag("whiten", whiten)
    earned, live, scored = _per_token(_read(rewards, "[B]", "[B, T]"), mask)
    here = checks.shaped("values", _on_host("values", values), live.shape, "mask").where(live, 0.0)
    if not here.isfinite().all():
        raise ValueError("values must be finite at live positions")
    following = torch.nn.functional.pad(_discounted(here, live, 0.0), (0, 1))[:, 1:]
    raw = _discounted(earned + gamma * following - here, scored, gamma * lam).where(scored, 0.0)
    advantages = _whitened(raw, scored) if whiten else raw
    return Estimates(*(_like(x, rewards, values, mask) for x in (advantages, raw + here)))
