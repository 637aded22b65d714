"""One step of decoding: attention over a paged cache, and a step of the gated delta rule.

A row is one completion, with one new token. Its keys lie in segments: the runs of prompt tokens
that it shares with its neighbours, and then its own. A task is a stretch of one segment, for all
the rows of a tile that read it, so a shared prefix is read once. Each task leaves a part of those
rows' softmax, and a second kernel merges the parts with the new token, which it also stores.

The cache is `[pages, key heads, PAGE, width]`. Exponents are in base 2. Tasks and rows are read
from the device, so that one CUDA graph serves whatever completions are running.
"""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LOG2E, capped, dot, round_to

_LOWEST = tl.constexpr(-1e30)  # stands in for a score of -inf, less which another is not NaN


@triton.jit
def parts_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    tasks: tl.tensor,
    pages: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    most_parts: tl.tensor,
) -> None:
    """`tasks` holds their count, and then six numbers for each."""
    lanes, inside = tl.arange(0, QUERIES), tl.arange(0, KEYS)
    key_columns, value_columns = (
        tl.arange(0, KEY_BLOCK)[None, :],
        tl.arange(0, VALUE_BLOCK)[None, :],
    )
    in_key, in_value = key_columns < KEY_WIDTH, value_columns < VALUE_WIDTH
    for item in range(tl.program_id(0), tl.load(tasks) * KEY_HEADS, tl.num_programs(0)):
        task, key_head = tasks + 1 + item // KEY_HEADS * 6, item % KEY_HEADS
        rows, real = tl.load(task) + lanes // GROUP, lanes < tl.load(task + 1) * GROUP
        first_page, first, length = tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)
        heads = key_head * GROUP + lanes % GROUP
        at = (rows * query_strides[0] + heads * query_strides[1])[:, None] + key_columns
        q = round_to(
            tl.load(query + at, real[:, None] & in_key, 0.0).to(tl.float32), keys.dtype.element_ty
        )
        # How many of the task's keys lie before each row's new token. A finished row is at 0.
        before = tl.load(positions + rows, real, 0).to(tl.int32) - first
        start, stop = 0, tl.minimum(length, tl.max(before))
        if window is not None:
            start = (
                tl.maximum(tl.min(tl.where(before > 0, before, 1 << 30)) - window + 1, 0) // KEYS
            )
        top, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
        for block in range(start, tl.cdiv(stop, KEYS)):
            page = tl.load(pages + first_page + block // (PAGE // KEYS)).to(tl.int64)
            slot = (page * KEY_HEADS + key_head) * PAGE + block % (PAGE // KEYS) * KEYS
            numbers, slots = block * KEYS + inside, (slot + inside)[:, None]
            stored = numbers[:, None] < stop
            k = tl.load(keys + slots * KEY_WIDTH + key_columns, stored & in_key, 0.0)
            v = tl.load(values + slots * VALUE_WIDTH + value_columns, stored & in_value, 0.0)
            products = dot(q, k.T)
            if cap is not None:
                products, _ = capped(products, cap)
            seen = numbers[None, :] < tl.minimum(before, stop)[:, None]
            if window is not None:
                seen &= before[:, None] - numbers[None, :] < window
            scores = tl.where(seen, products * (scale * LOG2E), _LOWEST)
            higher = tl.maximum(top, tl.max(scores, 1))
            odds = tl.where(seen, tl.exp2(scores - higher[:, None]), 0.0)
            shrink, top = tl.exp2(top - higher), higher
            total = total * shrink + tl.sum(odds, 1)
            mixed = dot(round_to(odds, v.dtype), v, mixed * shrink[:, None])
        total = tl.maximum(total, 1e-30)
        places = (rows.to(tl.int64) * (KEY_HEADS * GROUP) + heads) * most_parts + tl.load(task + 5)
        tl.store(log_sums + places, top + tl.log2(total), real)
        at = places[:, None] * VALUE_WIDTH + value_columns
        tl.store(parts + at, mixed / total[:, None], real[:, None] & in_value)


@triton.jit
def merge_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    part_counts: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    PARTS: tl.constexpr,
    most_parts: tl.tensor,
) -> None:
    """One program for each row and head."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    key_head = head // GROUP
    dtype: tl.constexpr = keys.dtype.element_ty
    key_columns, value_columns = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    in_key, in_value = key_columns < KEY_WIDTH, value_columns < VALUE_WIDTH
    count, slot = tl.load(part_counts + row), tl.load(slots + row)
    q = tl.load(query + row * query_strides[0] + head * query_strides[1] + key_columns, in_key, 0.0)
    k = tl.load(key + row * key_strides[0] + key_head * key_strides[1] + key_columns, in_key, 0.0)
    at = row * value_strides[0] + key_head * value_strides[1] + value_columns
    v = round_to(tl.load(value + at, in_value, 0.0).to(tl.float32), dtype)
    q, k = round_to(q.to(tl.float32), dtype), round_to(k.to(tl.float32), dtype)
    if head % GROUP == 0:
        place = (slot // PAGE * KEY_HEADS + key_head) * PAGE + slot % PAGE
        tl.store(keys + place * KEY_WIDTH + key_columns, k, in_key)
        tl.store(values + place * VALUE_WIDTH + value_columns, v, in_value)

    top = tl.sum(q.to(tl.float32) * k.to(tl.float32))
    if cap is not None:
        top, _ = capped(top, cap)
    top, total, mixed = top * (scale * LOG2E), 1.0, v.to(tl.float32)
    place = row * (KEY_HEADS * GROUP) + head
    for first in range(0, count.to(tl.int32), PARTS):
        numbers = first + tl.arange(0, PARTS)
        scores = tl.load(log_sums + place * most_parts + numbers, numbers < count, _LOWEST)
        at_parts = (place * most_parts + numbers)[:, None] * VALUE_WIDTH + value_columns[None, :]
        part = tl.load(parts + at_parts, (numbers < count)[:, None] & in_value[None, :], 0.0)
        higher = tl.maximum(top, tl.max(scores))
        odds, shrink, top = tl.exp2(scores - higher), tl.exp2(top - higher), higher
        total = total * shrink + tl.sum(odds)
        mixed = mixed * shrink + tl.sum(part * odds[:, None], 0)
    if sinks is not None:  # a sink is one more key, whose value is 0
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2E - top)
    tl.store(out + place * VALUE_WIDTH + value_columns, round_to(mixed / total, dtype), in_value)


@triton.jit
def _unit(vector: tl.tensor) -> tl.tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector) + 1e-6)


@triton.jit
def delta_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    strides: tl.tuple,
    states: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    NORMALISES: tl.constexpr,
) -> None:
    """One program for each row, head and block of the state's columns.

    `strides` has three for each of the five operands, as `[rows, heads, width]`.
    """
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    lines, columns = (
        tl.arange(0, KEY_BLOCK),
        tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK),
    )
    in_key, in_value, key_head = lines < KEY_WIDTH, columns < VALUE_WIDTH, head // GROUP
    q = tl.load(query + row * strides[0] + key_head * strides[1] + lines * strides[2], in_key, 0.0)
    k = tl.load(key + row * strides[3] + key_head * strides[4] + lines * strides[5], in_key, 0.0)
    v = tl.load(value + row * strides[6] + head * strides[7] + columns * strides[8], in_value, 0.0)
    g = tl.load(decay + row * strides[9] + head * strides[10] + lines * strides[11], in_key, 0.0)
    rate = tl.load(beta + row * strides[12] + head * strides[13]).to(tl.float32)
    q, k = q.to(tl.float32), k.to(tl.float32)
    if NORMALISES:
        q, k = _unit(q), _unit(k)
    first_line = (tl.load(slots + row) * HEADS + head) * KEY_WIDTH
    at = (first_line + lines[:, None]) * VALUE_WIDTH + columns[None, :]
    inside = in_key[:, None] & in_value[None, :]
    state = tl.load(states + at, inside, 0.0) * tl.exp(g.to(tl.float32))[:, None]
    state += k[:, None] * ((v.to(tl.float32) - tl.sum(state * k[:, None], 0)) * rate)[None, :]
    tl.store(states + at, state, inside)
    result = tl.sum(state * q[:, None], 0) * KEY_WIDTH**-0.5
    at_out = (row * HEADS + head) * VALUE_WIDTH + columns
    tl.store(out + at_out, round_to(result, out.dtype.element_ty), in_value)
