"""Flash attention over a prefix tree: the forward, d query, and d key with d value.

The tree lies depth first in one row, so key j is seen by query i exactly if `j <= i < ends[j]`.
Nothing is gathered. A program owns one tile of tokens and visits only the blocks of the other side
that `triton_attention.py` has listed for it: first those that need no mask, then those that do. It
reads that list one entry ahead. Otherwise Triton spends a pipeline stage on the list, and the
blocks arrive late.

Queries, keys, values and their gradients are descriptors of `[heads, tokens, width]`, which read 0
past an edge and drop writes there. Per-token vectors are padded to whole tiles instead. Exponents
are in base 2. The backward takes seven matmuls, not five, so that it needs no atomics and every
sum has a fixed order, in fp32.
"""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import LOG2E, capped, dot, round_to


@triton.jit
def _load(source: tl.tensor, head: tl.tensor, first: tl.tensor) -> tl.tensor:
    block = source.load([head, first, 0])
    return block.reshape(block.shape[1], block.shape[2])


@triton.jit
def _store(out: tl.tensor, head: tl.tensor, first: tl.tensor, block: tl.tensor) -> None:
    out.store(
        [head, first, 0], round_to(block, out.dtype).reshape(1, block.shape[0], block.shape[1])
    )


@triton.jit
def _task(tasks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's head and tile, its three bounds in the list of blocks, and its slot."""
    task = tasks + tl.program_id(0) // heads * 5
    bounds = tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    return tl.program_id(0) % heads, tl.load(task), bounds, tl.load(task + 4)


@triton.jit
def _scores(
    products: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Dot products under the soft cap and the mask, and the cap's derivative.

    `queries` and `keys` are the tokens' rows, each along its own axis of `products`.
    """
    slope = products
    if cap is not None:
        products, slope = capped(products, cap)
    if MASKED:
        seen = (keys <= queries) & (queries < tl.load(ends + keys))
        if window is not None:
            seen &= tl.load(positions + queries) - tl.load(positions + keys) < window
        products = tl.where(seen, products, float("-inf"))
    return products, slope


@triton.jit(do_not_specialize=["window"])
def forward_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    normalisers: tl.tensor,
    sinks: tl.tensor,
    tasks: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    padded_length: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An online softmax for a tile of queries. `normalisers` gets each row's log2 of its sum."""
    head, tile, bounds, _ = _task(tasks, heads)
    rows = tile * TILE + tl.arange(0, TILE)
    q = _load(query, head, tile * TILE)
    WIDTH: tl.constexpr = value.block_shape[2]
    scale *= LOG2E
    # A finite start, since a row may see nothing of its first blocks. A sink is one more key.
    largest, total = tl.full((TILE,), -1e30, tl.float32), tl.full((TILE,), 1.0, tl.float32)
    if sinks is not None:
        largest = tl.maximum(largest, tl.load(sinks + head).to(tl.float32) * LOG2E)
    mixed = tl.zeros((TILE, WIDTH), tl.float32)
    for masked in tl.static_range(2):
        upcoming = tl.load(blocks + bounds[masked])
        for entry in range(bounds[masked], bounds[masked + 1]):
            first, upcoming = upcoming * BLOCK, tl.load(blocks + entry + 1)
            k = _load(key, head // GROUP, first)
            columns = first + tl.arange(0, BLOCK)
            scores, _slope = _scores(
                dot(q, k.T), rows[:, None], columns[None, :], ends, positions, window, cap, masked
            )
            higher = tl.maximum(largest, tl.max(scores, 1) * scale)
            odds, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(largest - higher)
            largest, total = higher, total * shrink + tl.sum(odds, 1)
            v = _load(value, head // GROUP, first)
            mixed = dot(round_to(odds, v.dtype), v, mixed * shrink[:, None])
    _store(out, head, tile * TILE, mixed / total[:, None])
    tl.store(normalisers + head * padded_length + rows, largest + tl.log2(total))


@triton.jit(do_not_specialize=["window"])
def query_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    out: tl.tensor,
    d_out: tl.tensor,
    d_query: tl.tensor,
    normalisers: tl.tensor,
    deltas: tl.tensor,
    tasks: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    padded_length: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It also writes `deltas`, each row's `out . d_out`, which the keys' kernel reads."""
    head, tile, bounds, _ = _task(tasks, heads)
    rows = tile * TILE + tl.arange(0, TILE)
    q, grad = _load(query, head, tile * TILE), _load(d_out, head, tile * TILE)
    delta = tl.sum(_load(out, head, tile * TILE).to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(deltas + head * padded_length + rows, delta)
    normaliser = tl.load(normalisers + head * padded_length + rows)
    d_q = tl.zeros(q.shape, tl.float32)
    for masked in tl.static_range(2):
        upcoming = tl.load(blocks + bounds[masked])
        for entry in range(bounds[masked], bounds[masked + 1]):
            first, upcoming = upcoming * BLOCK, tl.load(blocks + entry + 1)
            k, v = _load(key, head // GROUP, first), _load(value, head // GROUP, first)
            columns = first + tl.arange(0, BLOCK)
            products, d_p = dot(q, k.T), dot(grad, v.T)
            scores, slope = _scores(
                products, rows[:, None], columns[None, :], ends, positions, window, cap, masked
            )
            p = tl.exp2(scores * (scale * LOG2E) - normaliser[:, None])
            d_scores = p * (d_p - delta[:, None])
            if cap is not None:
                d_scores *= slope
            d_q = dot(round_to(d_scores, k.dtype), k, d_q)
    _store(d_query, head, tile * TILE, d_q * scale)


@triton.jit(do_not_specialize=["window"])
def key_grad_kernel(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    key_parts: tl.tensor,
    value_parts: tl.tensor,
    normalisers: tl.tensor,
    deltas: tl.tensor,
    tasks: tl.tensor,
    blocks: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    window: tl.tensor,
    cap: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    padded_length: tl.tensor,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tile of keys sums over the queries that see it, in every head of its group.

    `heads` counts the keys' heads. A task with a slot is one of several for its tile, and leaves
    its fp32 sums in that slot of the parts.
    """
    key_head, tile, bounds, slot = _task(tasks, heads)
    rows = tile * TILE + tl.arange(0, TILE)
    k, v = _load(key, key_head, tile * TILE), _load(value, key_head, tile * TILE)
    d_k, d_v = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)
    for masked in tl.static_range(2):
        upcoming = tl.load(blocks + bounds[masked])
        for entry in range(bounds[masked] * GROUP, bounds[masked + 1] * GROUP):
            first, upcoming = upcoming * BLOCK, tl.load(blocks + (entry + 1) // GROUP)
            head = key_head * GROUP + entry % GROUP
            q, grad = _load(query, head, first), _load(d_out, head, first)
            columns = first + tl.arange(0, BLOCK)
            normaliser = tl.load(normalisers + head * padded_length + columns)
            delta = tl.load(deltas + head * padded_length + columns)
            products, d_p = dot(k, q.T), dot(v, grad.T)
            scores, slope = _scores(
                products, columns[None, :], rows[:, None], ends, positions, window, cap, masked
            )
            p = tl.exp2(scores * (scale * LOG2E) - normaliser[None, :])
            d_v = dot(round_to(p, grad.dtype), grad, d_v)
            d_scores = p * (d_p - delta[None, :])
            if cap is not None:
                d_scores *= slope
            d_k = dot(round_to(d_scores, q.dtype), q, d_k)
    if slot < 0:
        _store(d_key, key_head, tile * TILE, d_k * scale)
        _store(d_value, key_head, tile * TILE, d_v)
    else:
        part = (slot * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None] * heads + key_head
        tl.store(key_parts + part * k.shape[1] + tl.arange(0, k.shape[1]), d_k * scale)
        tl.store(value_parts + part * v.shape[1] + tl.arange(0, v.shape[1]), d_v)
