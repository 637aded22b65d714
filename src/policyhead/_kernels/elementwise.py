"""Per-element formulas that the kernels share. Exponents are in base 2."""

import math

import triton
import triton.language as tl

from policyhead._runtime import operands

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
LOG2E = tl.constexpr(1 / math.log(2))
LN2 = tl.constexpr(math.log(2))
SAFE_SUM = tl.constexpr(operands.SAFE_SUM)


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter's own cast truncates.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        y = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(dtype)
    return y


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """With sums in fp32. Operands in fp32 are not rounded to TF32."""
    if INTERPRETED:  # its bf16 dot is wrong
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def capped(raw: tl.tensor, cap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`cap * tanh(raw / cap)` and its derivative."""
    u = raw * (1.0 / cap)
    q = tl.exp2(tl.abs(u) * (-2.0 * LOG2E))
    inverse = 1.0 / (1.0 + q)
    far = tl.where(u < 0, q - 1.0, 1.0 - q) * inverse * cap
    # 1 - q cancels near 0, where the series is exact to fp32.
    s = u * u
    near = raw * (1.0 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835)))))
    return tl.where(s < 0.0625, near, far), 4.0 * q * inverse * inverse


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """Lift -inf, so that odds of 0 times their exponent give 0."""
    return tl.maximum(x, -1e4)


@triton.jit
def unsafe(total: tl.tensor) -> tl.tensor:
    """Whether a sum of odds needs the row's maximum as its shift. True for NaN."""
    return (total > SAFE_SUM) | (total != total)


@triton.jit
def with_entropy(constant: tl.tensor, linear: tl.tensor, x: tl.tensor) -> tl.tensor:
    """What the odds `2**x` are multiplied by when the entropy has a gradient."""
    return constant + (linear * LN2) * finite(x)
