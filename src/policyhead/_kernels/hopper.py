"""`tile_kernel` for Hopper and 16-bit operands, in Gluon, with the epilogue off the critical path.

One warp loads operands. Two warpgroups each own 64 rows of a 128 x 256 tile and share its weight
block. They do not wait for each other, so one multiplies while the other is in its epilogue, and
the loader runs on into the next tile.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from policyhead._kernels.epilogue import UNALIGNED, finish, load_rows, place, store_parts

ROWS = gl.constexpr(64)  # of one warpgroup
COLUMNS = gl.constexpr(256)
HALF = gl.constexpr(128)  # columns stored at a time; shared memory has room for no more
DEPTH = gl.constexpr(64)
STAGES = gl.constexpr(4)
_SHARED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)


@gluon.jit
def _loader(
    hidden: gl.tensor, weight: gl.tensor, ring: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr
) -> None:
    lefts, rights, full, empty = ring
    tiles_m, tiles_n, steps = sizes
    turn = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, j = place(tile, tiles_m, tiles_n, GROUP)
        for step in range(steps):
            stage = turn & (STAGES - 1)
            mbarrier.wait(empty.index(stage), (turn // STAGES & 1) ^ 1)
            arrival = full.index(stage)
            mbarrier.expect(arrival, (2 * ROWS + COLUMNS) * DEPTH * 2)
            at = step * DEPTH
            tma.async_copy_global_to_shared(weight, [j * COLUMNS, at], arrival, rights.index(stage))
            tma.async_copy_global_to_shared(hidden, [m * 2 * ROWS, at], arrival, lefts.index(stage))
            turn += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, turn: gl.tensor, steps: gl.tensor, SIDE: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """One tile's accumulators. A stage is released as soon as its product is done."""
    lefts, rights, full, empty = ring
    running = hopper.warpgroup_mma_init(gl.zeros((ROWS, COLUMNS), gl.float32, LAYOUT))
    for step in range(steps):
        stage = (turn + step) & (STAGES - 1)
        mbarrier.wait(full.index(stage), (turn + step) // STAGES & 1)
        left, right = lefts.index(stage).slice(SIDE * ROWS, ROWS), rights.index(stage)
        running = hopper.warpgroup_mma(left, right.permute((1, 0)), running, is_async=True)
        running = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(running,)))
        mbarrier.arrive(empty.index((stage - 1) & (STAGES - 1)), pred=step > 0)
    raw = hopper.warpgroup_mma_wait(0, deps=(running,))
    mbarrier.arrive(empty.index((turn + steps - 1) & (STAGES - 1)))
    return raw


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
    parts: gl.tensor,
    n: gl.tensor,
    v: gl.tensor,
    cap: gl.tensor,
    EPILOGUE: gl.constexpr,
    ENTROPY: gl.constexpr,
    ROUNDED: gl.constexpr,
    GROUP: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    whole: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    halved: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 16])
    tiles_m, tiles_n, steps = sizes
    buffer = staging.index(SIDE)
    turn = 0
    for tile in range(gl.program_id(0), tiles_m * tiles_n, gl.num_programs(0)):
        m, j = place(tile, tiles_m, tiles_n, GROUP)
        top = (2 * m + SIDE) * ROWS
        rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, halved))
        per_row = load_rows(rows, n, targets, scales, shifts, constants, linears, at_targets)
        masked = 1
        if needs_mask is not None:
            masked = gl.load(needs_mask + m * tiles_n + j)
        raw = _multiply(ring, turn, steps, SIDE, whole)
        turn += steps

        halves = raw.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        total = gl.zeros((ROWS,), gl.float32, gl.SliceLayout(1, halved))
        moment = total
        for i in gl.static_range(2):
            start = j * COLUMNS + i * HALF
            result, first, second = finish(
                gl.convert_layout(halves[i], halved, assert_trivial=True), per_row,
                start + gl.arange(0, HALF, gl.SliceLayout(0, halved)), v, masked, bias, cap,
                EPILOGUE, ENTROPY, ROUNDED, buffer.dtype,
            )  # fmt: skip
            total += first
            moment += second
            if out is not None:
                tma.store_wait(0)
                gl.thread_barrier()  # only the thread that sent the last store has waited for it
                buffer.store(result)
                hopper.fence_async_shared()
                tma.async_copy_shared_to_global(out, [top, start], buffer)
        if parts is not None:
            store_parts(parts, total, moment, rows, n, j, tiles_n, ENTROPY)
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
    parts: gl.tensor,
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
    sizes = (gl.cdiv(n, 2 * ROWS), gl.cdiv(v, COLUMNS), gl.cdiv(k, DEPTH))
    gl.warp_specialize(
        [
            (_worker, (ring, sizes, staging, out, bias, targets, scales, shifts, constants, linears,
                       at_targets, needs_mask, parts, n, v, cap, EPILOGUE, ENTROPY, ROUNDED, GROUP,
                       0)),
            (_worker, (ring, sizes, staging, out, bias, targets, scales, shifts, constants, linears,
                       at_targets, needs_mask, parts, n, v, cap, EPILOGUE, ENTROPY, ROUNDED, GROUP,
                       1)),
            (_loader, (hidden, weight, ring, sizes, GROUP)),
        ],
        [4, 1],
        [232, 40],
    )  # fmt: skip


def _described(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """`from_tensor` without its checks, which the caller has made and the GPU would wait for."""
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(
        base=matrix, shape=matrix.shape, strides=matrix.stride(), block_shape=[rows, columns],
        layout=_SHARED, padding="zero",
    )  # fmt: skip
    return descriptor


def launch(
    programs: int,
    hidden: Tensor,
    weight: Tensor,
    out: Tensor | None,
    bias: Tensor | None,
    cap: float | None,
    per_row: tuple[Tensor | None, ...],
    needs_mask: Tensor | None,
    parts: Tensor | None,
    options: dict[str, Any],
) -> None:
    overlapped_kernel[(programs,)](
        _described(hidden, 2 * ROWS.value, DEPTH.value),
        _described(weight, COLUMNS.value, DEPTH.value),
        None if out is None else _described(out, ROWS.value, HALF.value),
        bias, *per_row, needs_mask, parts, hidden.shape[0], *weight.shape, cap, **options,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
