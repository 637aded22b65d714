"""Kernels that compare a student's logits with a teacher's. `_head/divergence.py` has the maths."""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LN2, LOG2E, finite, round_to, unsafe
from policyhead._kernels.logits import block_grads, block_odds, store_sums
from policyhead._runtime import divergences

_SERIES_BELOW = tl.constexpr(divergences.SERIES_BELOW)
_MOST_CANCELLED = tl.constexpr(16.0)  # times the result, which then loses four bits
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


@triton.jit(do_not_specialize_on_alignment=["targets", "scales", "teacher_scales"])
def pair_sums_kernel(
    logits: tl.tensor,
    scales: tl.tensor,
    teacher_logits: tl.tensor,
    teacher_scales: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    KIND: tl.constexpr,
    ENTROPY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row. Both models' sums, and in the same read those of a KL on the odds.

    `out` has a column for each row: two `SoftmaxStats`, and the sums of the terms and `a * gap`.
    """
    i, n = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    row, other, target = logits + i * stride, teacher_logits + i * stride, tl.load(targets + i)
    scale, other_scale = tl.load(scales + i), tl.load(teacher_scales + i)
    base, other_base = tl.load(row + target), tl.load(other + target)
    total = tl.zeros((BLOCK,), tl.float32)
    weighted, other_total, terms, gaps = total, total, total, total
    for start in range(0, v, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x, odds = block_odds(row, columns, v, 1, base, scale * LOG2E)
        y, other_odds = block_odds(other, columns, v, 1, other_base, other_scale * LOG2E)
        # At the target both odds are 1, and it adds nothing to the KL's sums either.
        odds = tl.where(columns != target.to(tl.int32), odds, 0.0)
        other_odds = tl.where(columns != target.to(tl.int32), other_odds, 0.0)
        total += odds
        other_total += other_odds
        if ENTROPY:
            weighted += odds * finite(x)
        gap = tl.where(x == y, 0.0, x - y) * LN2
        if KIND == "forward_kl":
            odds, other_odds, gap = other_odds, odds, -gap
        terms += _kl_terms(odds, other_odds, gap)
        gaps += tl.where(odds == 0, 0.0, odds * gap)
    at, own_sum, other_sum = out + i, tl.sum(total), tl.sum(other_total)
    stats = at, at + n, at + 2 * n, at + 3 * n
    store_sums(row, target, scale, own_sum, tl.sum(weighted), stats, v, 1, ENTROPY, BLOCK)
    other_stats = at + 4 * n, at + 5 * n, at + 6 * n, at + 7 * n
    store_sums(other, target, other_scale, other_sum, own_sum * 0, other_stats, v, 1, False, BLOCK)
    overflows = unsafe(own_sum) | unsafe(other_sum)
    tl.store(at + 8 * n, tl.where(overflows, float("nan"), tl.sum(terms)))
    tl.store(at + 9 * n, tl.sum(gaps))


@triton.jit
def _from_odds(
    at: tl.tensor, n: tl.tensor, rounded: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A KL and its centre from `pair_sums_kernel`'s column, and whether they are accurate.

    `rounded` is the student's log total less the teacher's, as the gradient's kernel will use them.
    """
    mass, other_mass = 1 + tl.load(at + 2 * n), 1 + tl.load(at + 6 * n)
    if KIND == "forward_kl":
        mass, other_mass = other_mass, mass
    terms, gaps = tl.load(at + 8 * n) / mass, tl.load(at + 9 * n) / mass
    excess = terms - gaps  # the ratio of the masses, less 1
    is_near, ratio = tl.abs(excess) < _SERIES_BELOW, 1 + excess
    log_of_near = tl.where(ratio == 1, excess, tl.log(ratio) * excess / (ratio - 1))  # log1p
    log_ratio = tl.where(is_near, log_of_near, tl.log(other_mass / mass))
    of_masses = _kl_terms(ratio * 0 + 1, ratio, -log_ratio)
    value = tl.where(is_near, terms - of_masses, gaps + log_ratio)
    cancelled = tl.where(is_near, of_masses, tl.maximum(tl.abs(log_ratio), 0.5))
    is_accurate = (cancelled <= _MOST_CANCELLED * value) & (terms < float("inf"))
    return value, (gaps if KIND == "reverse_kl" else log_ratio) - rounded, is_accurate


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
    sums: tl.tensor,
    beta: tl.tensor,
    v: tl.tensor,
    stride: tl.tensor,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per row. It finds the divergence and the centre, from `sums` if they will do."""
    i = tl.program_id(0).to(tl.int64)
    student = _row(logits, stride, shifts, scales, log_totals, i)
    teacher = _row(teacher_logits, stride, teacher_shifts, teacher_scales, teacher_log_totals, i)
    if sums is not None:
        found, middle, is_accurate = _from_odds(
            sums + i, tl.num_programs(0), student[3] - teacher[3], KIND
        )
        if is_accurate:
            tl.store(values + i, found)
            tl.store(centres + i, middle)
            return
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
