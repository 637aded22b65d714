"""The records that the schedules hand to a backend, and get back.

A raw logit is ``a = hidden . weight + bias``. The final one is ``z = scale * a``, or
``z = scale * cap * tanh(a / cap)`` under a soft cap. `_head/softmax.py` derives the method.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._runtime.divergences import Divergence

# A row whose odds sum to more than this (logp < -44) is shifted by its maximum instead of its
# target. That leaves half of fp32's exponent range for the gradient that is divided by the sum.
SAFE_SUM = 2.0**64
# This stands in for an exponent of -inf. Its odds are 0 too, but 0 times it is not NaN.
LOWEST_EXPONENT = -1e4


class VocabOperand(NamedTuple):
    """The vocabulary's side of the matmul."""

    weight: Tensor  # [V, H] with contiguous rows, in the matmul's dtype
    bias: Tensor | None  # [V], contiguous
    cap: float | None  # softcap / logit_scale
    rounded: bool  # round raw logits to the matmul's dtype

    def slab(self, columns: slice) -> "VocabOperand":
        bias = None if self.bias is None else self.bias[columns]
        return self._replace(weight=self.weight[columns], bias=bias)


class TokenOperand(NamedTuple):
    """The tokens' side of the matmul."""

    hidden: Tensor  # [n, H], contiguous and 16-byte aligned, in the matmul's dtype
    targets: Tensor  # [n] int64; one outside [0, V) belongs to another slab
    scales: Tensor  # [n] logit_scale / temperature

    def part(self, rows: slice) -> "TokenOperand":
        return TokenOperand(self.hidden[rows], self.targets[rows], self.scales[rows])


class LogitRows(NamedTuple):
    """Logits that exist already. Row i of the result is row ``places[i]`` of ``logits``."""

    logits: Tensor  # [any, V], any strides
    places: Tensor  # [n] int64
    targets: Tensor  # [n] int64
    scales: Tensor  # [n]


class SoftmaxStats(NamedTuple):
    """A row's softmax in four numbers. With ``x = z - scale * shift``, the odds are ``exp(x)``."""

    shift: Tensor  # the target's logit or the row's maximum, before the scale
    target_exponent: Tensor  # x at the target, never above 0
    odds_sum: Tensor  # the sum of exp(x), target left out
    weighted_odds_sum: Tensor  # the same sum of x * exp(x); 0 unless the entropy was asked for

    def part(self, rows: slice | Tensor) -> "SoftmaxStats":
        return SoftmaxStats(*(vector[rows] for vector in self))

    @staticmethod
    def joined(parts: list["SoftmaxStats"]) -> "SoftmaxStats":
        return (
            parts[0] if len(parts) == 1 else SoftmaxStats(*map(torch.cat, zip(*parts, strict=True)))
        )


class LogitGradCoefs(NamedTuple):
    """A row's gradient for raw logits, before the soft cap's derivative.

    It is ``exp(x) * (constant + linear * x)`` everywhere but at the target.
    """

    constant: Tensor
    linear: Tensor | None
    target: Tensor

    def part(self, rows: slice | Tensor) -> "LogitGradCoefs":
        linear = None if self.linear is None else self.linear[rows]
        return LogitGradCoefs(self.constant[rows], linear, self.target[rows])

    def gradient(self, odds: Tensor, x: Tensor, targets: Tensor) -> Tensor:
        """The formula above, on a tile of odds and their exponents. It writes over both."""
        if self.linear is None:
            odds *= self.constant[:, None]
        else:
            odds *= x.mul_(self.linear[:, None]).add_(self.constant[:, None])
        put_in_rows(odds, targets, self.target)
        return odds


def put_in_rows(tile: Tensor, columns: Tensor, values: Tensor | float) -> None:
    """Set one entry in each row whose column lies in the tile."""
    nearest = columns.clamp(0, tile.shape[1] - 1)[:, None]
    entries = torch.where(nearest[:, 0] == columns, values, tile.gather(1, nearest)[:, 0])
    tile.scatter_(1, nearest, entries[:, None])


class Distribution(NamedTuple):
    """Stored logits, after any soft cap and before the scale, and what normalises them."""

    logits: Tensor  # [n, V] with contiguous rows, in the dtype of sums
    shift: Tensor
    scales: Tensor
    log_total: Tensor  # of the odds exp(x), the target's included

    def logp(self, rows: slice | Tensor, columns: slice) -> Tensor:
        x = (self.logits[rows, columns] - self.shift[rows, None]).mul_(self.scales[rows, None])
        return x.sub_(self.log_total[rows, None])


class Comparison(NamedTuple):
    """Both matrices have the same shape and strides."""

    student: Distribution
    teacher: Distribution
    divergence: Divergence

    def part(self, rows: slice) -> "Comparison":
        both = self.student, self.teacher
        student, teacher = (Distribution(*(x[rows] for x in each)) for each in both)
        return Comparison(student, teacher, self.divergence)


class Partition(NamedTuple):
    """A vector of flags, counted and listed."""

    numbers: Tensor  # [2]: the flags that are set, and those of them that break a rule
    order: Tensor  # the set positions, rising; then the others, falling
    ids: Tensor  # begins with the ids at the set positions, if there were ids


class AttentionRules(NamedTuple):
    """Who sees whom in a prefix tree, and how a dot product becomes a score."""

    ends: Tensor  # [n] int32 on the host: key j is seen by query i if j <= i < ends[j]
    positions: Tensor  # [n] int32 on the host: each token's depth
    window: int | None  # and only if the key lies fewer than this many positions back
    scale: float
    softcap: float | None


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from ordinary host memory would wait for all the work that the GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
