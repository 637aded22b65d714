"""`tile_kernel` for Hopper and 16-bit operands, in Gluon, with the epilogue off the critical path.

One warp loads operands. Two warpgroups each own 64 rows of a 128 x 256 tile and share its weight
block. Each finishes the left half of its accumulators at once, and holds the right half in spare
registers until the next tile's first products are running.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from policyhead._kernels.matmul import (
    UNALIGNED,
    apply_epilogue,
    load_rows,
    store_partials,
    tile_coords,
)
from policyhead._kernels.tuning import launch

ROWS = gl.constexpr(64)  # of one warpgroup
COLUMNS = gl.constexpr(256)
HALF = gl.constexpr(128)  # columns stored at a time; shared memory has room for no more
DEPTH = gl.constexpr(64)
STAGES = gl.constexpr(4)
_WHOLE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS.value, 16]))
_HALVED = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
# Gluon renamed the first in Triton 3.7 and the others in 3.8. In 3.9 the old names only raise.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def _loader(
    hidden: gl.tensor, weight: gl.tensor, ring: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr
) -> None:
    lefts, rights, full, empty = ring
    tiles_m, tiles_n, steps = sizes
    turn = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, j = tile_coords(tile, tiles_m, tiles_n, GROUP)
        for step in range(steps):
            stage = turn & (STAGES - 1)
            mbarrier.wait(empty.index(stage), (turn // STAGES & 1) ^ 1)
            arrival = full.index(stage)
            mbarrier.expect(arrival, (2 * ROWS + COLUMNS) * DEPTH * 2)
            at = step * DEPTH
            _tma_load(weight, [j * COLUMNS, at], arrival, rights.index(stage))
            _tma_load(hidden, [m * 2 * ROWS, at], arrival, lefts.index(stage))
            turn += 1


@gluon.jit
def _start_product(
    ring: gl.tuple, turn: gl.tensor, running: gl.tensor, SIDE: gl.constexpr
) -> gl.tensor:
    lefts, rights, full, _ = ring
    stage = turn & (STAGES - 1)
    mbarrier.wait(full.index(stage), turn // STAGES & 1)
    left, right = lefts.index(stage).slice(SIDE * ROWS, ROWS), rights.index(stage)
    return hopper.warpgroup_mma(left, right.permute((1, 0)), running, is_async=True)


@gluon.jit
def _release(ring: gl.tuple, turn: gl.tensor, running: gl.tensor, LEFT: gl.constexpr) -> gl.tensor:
    """Waits until only LEFT products run, and gives the stage of `turn` back to the loader."""
    raw = hopper.warpgroup_mma_wait(LEFT, deps=(running,))
    mbarrier.arrive(ring[3].index(turn & (STAGES - 1)))
    return raw


@gluon.jit
def _finish_half(
    raw: gl.tensor,
    spot: gl.tuple,
    per_row: gl.tuple,
    earlier: gl.tuple,
    shared: gl.tuple,
    out: gl.tensor,
    bias: gl.tensor,
    partials: gl.tensor,
    cap: gl.tensor,
    EPILOGUE: gl.constexpr,
    ENTROPY: gl.constexpr,
    ROUNDED: gl.constexpr,
    RIGHT: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the half's sums. The right half adds the `earlier` ones, and stores them."""
    top, j, masked = spot
    buffer, n, v, tiles_n = shared
    start = j * COLUMNS + RIGHT * HALF
    result, total, weighted = apply_epilogue(
        raw, per_row, start + gl.arange(0, HALF, gl.SliceLayout(0, _HALVED)), v, masked, bias, cap,
        EPILOGUE, ENTROPY, ROUNDED, buffer.dtype,
    )  # fmt: skip
    if out is not None:
        tma.store_wait(0)
        _barrier()  # only the thread that sent the last store has waited for it
        buffer.store(result)
        hopper.fence_async_shared()
        _tma_store(out, [top, start], buffer)
    if RIGHT and partials is not None:
        rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, _HALVED))
        store_partials(
            partials, earlier[0] + total, earlier[1] + weighted, rows, n, j, tiles_n, ENTROPY
        )
    return total, weighted


@gluon.jit
def _worker(
    ring: gl.tuple,
    sizes: gl.tuple,
    staging: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    targets: gl.tensor,
    scales: gl.tensor,
    shifts: gl.tensor,
    constants: gl.tensor,
    linears: gl.tensor,
    at_targets: gl.tensor,
    needs_mask: gl.tensor,
    partials: gl.tensor,
    n: gl.tensor,
    v: gl.tensor,
    cap: gl.tensor,
    EPILOGUE: gl.constexpr,
    ENTROPY: gl.constexpr,
    ROUNDED: gl.constexpr,
    GROUP: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    HOLD: gl.constexpr = bias is None and cap is None  # these two need the spare registers
    tiles_m, tiles_n, steps = sizes
    shared = (staging.index(SIDE), n, v, tiles_n)
    offsets = gl.arange(0, ROWS, gl.SliceLayout(1, _HALVED))
    # What the previous tile left. Before the first, these stand in and nothing is due.
    held = gl.zeros((ROWS, HALF), gl.float32, _HALVED)
    per_row = load_rows(offsets, n, targets, scales, shifts, constants, linears, at_targets)
    sums = (offsets.to(gl.float32), offsets.to(gl.float32))
    spot = (n, n, n)
    turn = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, j = tile_coords(tile, tiles_m, tiles_n, GROUP)
        top = (2 * m + SIDE) * ROWS
        running = hopper.warpgroup_mma_init(gl.zeros((ROWS, COLUMNS), gl.float32, _WHOLE))
        running = _start_product(ring, turn, running, SIDE)
        running = _start_product(ring, turn + 1, running, SIDE)
        if HOLD and turn > 0:
            _finish_half(
                held, spot, per_row, sums, shared, out, bias, partials, cap,
                EPILOGUE, ENTROPY, ROUNDED, 1,
            )  # fmt: skip
        per_row = load_rows(
            top + offsets, n, targets, scales, shifts, constants, linears, at_targets
        )
        masked = gl.to_tensor(1)
        if needs_mask is not None:
            masked = gl.load(needs_mask + m * tiles_n + j)
        spot = (top, j, masked)
        running = hopper.warpgroup_mma_init(_release(ring, turn, running, 1))
        for now in range(turn + 2, turn + steps):
            running = _start_product(ring, now, running, SIDE)
            running = hopper.warpgroup_mma_init(_release(ring, now - 1, running, 1))
        turn += steps
        raw = _release(ring, turn - 1, running, 0)

        halves = raw.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        sums = _finish_half(
            gl.convert_layout(halves[0], _HALVED, assert_trivial=True), spot, per_row, sums,
            shared, out, bias, partials, cap, EPILOGUE, ENTROPY, ROUNDED, 0,
        )  # fmt: skip
        held = gl.convert_layout(halves[1], _HALVED, assert_trivial=True)
        if not HOLD:
            _finish_half(
                held, spot, per_row, sums, shared, out, bias, partials, cap,
                EPILOGUE, ENTROPY, ROUNDED, 1,
            )  # fmt: skip
    if HOLD:
        _finish_half(
            held,
            spot,
            per_row,
            sums,
            shared,
            out,
            bias,
            partials,
            cap,
            EPILOGUE,
            ENTROPY,
            ROUNDED,
            1,
        )
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["n", "v", "k"], do_not_specialize_on_alignment=UNALIGNED)
def overlapped_kernel(
    hidden: gl.tensor,
    weight: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    targets: gl.tensor,
    scales: gl.tensor,
    shifts: gl.tensor,
    constants: gl.tensor,
    linears: gl.tensor,
    at_targets: gl.tensor,
    needs_mask: gl.tensor,
    partials: gl.tensor,
    n: gl.tensor,
    v: gl.tensor,
    k: gl.tensor,
    cap: gl.tensor,
    EPILOGUE: gl.constexpr,
    ENTROPY: gl.constexpr,
    ROUNDED: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    lefts = gl.allocate_shared_memory(hidden.dtype, [STAGES, 2 * ROWS, DEPTH], hidden.layout)
    rights = gl.allocate_shared_memory(weight.dtype, [STAGES, COLUMNS, DEPTH], weight.layout)
    staging = gl.allocate_shared_memory(hidden.dtype, [2, ROWS, HALF], hidden.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    ring = (lefts, rights, full, empty)
    steps = gl.maximum(2, gl.cdiv(k, DEPTH))  # a tile starts with two; TMA reads zeros past k
    sizes = (gl.cdiv(n, 2 * ROWS), gl.cdiv(v, COLUMNS), steps)
    gl.warp_specialize(
        [
            (_worker, (ring, sizes, staging, out, bias, targets, scales, shifts, constants, linears,
                       at_targets, needs_mask, partials, n, v, cap, EPILOGUE, ENTROPY, ROUNDED,
                       GROUP, 0)),
            (_worker, (ring, sizes, staging, out, bias, targets, scales, shifts, constants, linears,
                       at_targets, needs_mask, partials, n, v, cap, EPILOGUE, ENTROPY, ROUNDED,
                       GROUP, 1)),
            (_loader, (hidden, weight, ring, sizes, GROUP)),
        ],
        [4, 1],
        [240, 24],
    )  # fmt: skip


def _described(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """`from_tensor` without its checks, which the caller has made and the GPU would wait for."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(
        base=matrix, shape=matrix.shape, strides=matrix.stride(), block_shape=[rows, columns],
        layout=_SHARED, padding="zero",
    )  # fmt: skip
    return descriptor


def run(
    programs: int,
    hidden: Tensor,
    weight: Tensor,
    out: Tensor | None,
    bias: Tensor | None,
    cap: float | None,
    per_row: tuple[Tensor | None, ...],
    needs_mask: Tensor | None,
    partials: Tensor | None,
    options: dict[str, Any],
) -> None:
    launch(overlapped_kernel, (programs,))(
        _described(hidden, 2 * ROWS.value, DEPTH.value),
        _described(weight, COLUMNS.value, DEPTH.value),
        None if out is None else _described(out, ROWS.value, HALF.value),
        bias, *per_row, needs_mask, partials, hidden.shape[0], *weight.shape, cap, **options,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
