"""Kernels that compare a student's logits with a teacher's. `_head/divergence.py` has the maths."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LOG2E, round_to
from policyhead._kernels.logits import block_grads
from policyhead._runtime import divergences

_SERIES_BELOW = tl.constexpr(divergences.SERIES_BELOW)
_PER_ROW = [
    "shifts", "scales", "log_totals", "teacher_shifts", "teacher_scales", "teacher_log_totals",
]  # fmt: skip


@triton.jit
def _row(
    logits: tl.tensor,
    stride: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    log_totals: tl.tensor,
    i: tl.tensor,
) -> tuple[tl.tensor, ...]:
    return logits + i * stride, tl.load(shifts + i), tl.load(scales + i), tl.load(log_totals + i)


@triton.jit
def _logp(row: tl.tuple, columns: tl.tensor, v: tl.tensor) -> tl.tensor:
    """The multiply-add is explicit, so that equal models round alike and diverge by exactly 0."""
    logits, shift, scale, log_total = row
    return tl.fma(tl.load(logits + columns, columns < v, -float("inf")) - shift, scale, -log_total)


@triton.jit
def _kl_terms(a: tl.tensor, b: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """`a * gap - a + b`, where `gap` is log(a / b)."""
    series = 1 + gap * (-1 / 3 + gap * (1 / 12 + gap * (-1 / 60 + gap * (1 / 360 - gap / 2520))))
    terms = tl.where(tl.abs(gap) < _SERIES_BELOW, 0.5 * a * gap * gap * series, a * gap + (b - a))
    return tl.where(a == 0, b, terms)


@triton.jit
def _compare(
    log_p: tl.tensor, log_q: tl.tensor, beta: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's term of the divergence, its u, and its p."""
    p, q = tl.exp2(log_p * LOG2E), tl.exp2(log_q * LOG2E)
    gap = tl.where(log_p == log_q, 0.0, log_p - log_q)  # both may be -inf
    if KIND == "reverse_kl":
        terms, u = _kl_terms(p, q, gap), tl.where(p == 0, 0.0, p * gap)
    elif KIND == "forward_kl":
        terms, u = _kl_terms(q, p, -gap), p - q
    else:
        # log(m / the larger of p and q), in a form that is exactly 0 where they are equal.
        lesser_share = tl.where(gap > 0, beta, 1 - beta)
        below = tl.log(1 + lesser_share * (tl.exp2(-tl.abs(gap) * LOG2E) - 1))
        p_gap, q_gap = tl.minimum(gap, 0.0) - below, tl.minimum(-gap, 0.0) - below
        m = p + beta * (q - p)
        terms = beta * _kl_terms(q, m, q_gap) + (1 - beta) * _kl_terms(p, m, p_gap)
        u = tl.where(p == 0, 0.0, (1 - beta) * p * p_gap)
    return terms, u, p


@triton.jit(do_not_specialize_on_alignment=[*_PER_ROW, "values", "centres"])
def divergence_kernel(
    logits: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    log_totals: tl.tensor,
    teacher_logits: tl.tensor,
    teacher_shifts: tl.tensor,
    teacher_scales: tl.tensor,
    teacher_log_totals: tl.tensor,
    values: tl.tensor,
    centres: tl.tensor,
    beta: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row. It finds the divergence and the centre."""
    i = tl.program_id(0).to(tl.int64)
    student = _row(logits, stride, shifts, scales, log_totals, i)
    teacher = _row(teacher_logits, stride, teacher_shifts, teacher_scales, teacher_log_totals, i)
    value = tl.zeros((BLOCK,), tl.float32)
    centre, mass = value, value
    for start in range(0, v, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        terms, u, p = _compare(_logp(student, columns, v), _logp(teacher, columns, v), beta, KIND)
        value += terms
        centre += u
        mass += p
    tl.store(values + i, tl.sum(value))
    tl.store(centres + i, tl.sum(centre) / tl.sum(mass))


@triton.jit(
    do_not_specialize_on_alignment=[
        *_PER_ROW, "targets", "constants", "linears", "at_targets", "weights", "centres",
    ]
)  # fmt: skip
def divergence_grads_kernel(
    logits: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    log_totals: tl.tensor,
    teacher_logits: tl.tensor,
    teacher_shifts: tl.tensor,
    teacher_scales: tl.tensor,
    teacher_log_totals: tl.tensor,
    targets: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    at_targets: tl.tensor,
    weights: tl.tensor,
    centres: tl.tensor,
    out: tl.tensor,
    beta: tl.tensor,
    cap: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One block of the raw logits' gradient, from logp, the entropy and the divergence."""
    blocks = tl.cdiv(v, BLOCK)
    i = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    student = _row(logits, stride, shifts, scales, log_totals, i)
    teacher = _row(teacher_logits, stride, teacher_shifts, teacher_scales, teacher_log_totals, i)
    linear = None
    if linears is not None:
        linear = tl.load(linears + i)
    grad = block_grads(
        student[0], columns, v, 1, tl.load(targets + i), student[2], student[1],
        tl.load(constants + i), linear, tl.load(at_targets + i),
    )  # fmt: skip
    weight = tl.load(weights + i)
    if weight != 0:
        _, u, p = _compare(_logp(student, columns, v), _logp(teacher, columns, v), beta, KIND)
        grad += weight * (u - p * tl.load(centres + i))
    if cap is not None:
        tanh = tl.load(student[0] + columns, columns < v, 0.0) / cap
        grad *= (1 - tanh) * (1 + tanh)
    tl.store(out + i * out_stride + columns, round_to(grad, out.dtype.element_ty), columns < v)
