"""Counts, lists and checks a mask's tokens in one launch, while the GPU has nothing else to do."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["n", "vocab"], do_not_specialize_on_alignment=["flags", "ids"])
def partition_kernel(
    flags: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    n: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program. `table` gets the fields of a `Partition`, one after another."""
    count = 0
    faults = 0
    for start in range(0, n, BLOCK):
        positions = start + tl.arange(0, BLOCK)
        flag = tl.load(flags + positions, positions < n, 0)
        on = flag != 0
        before = count + tl.cumsum(on.to(tl.int32)) - on.to(tl.int32)
        place = tl.where(on, before, n - 1 - (positions - before))
        tl.store(table + 2 + place, positions, positions < n)
        if ids is not None:
            chosen = tl.load(ids + positions, on, 0).to(tl.int64)
            tl.store(table + 2 + n + before, chosen, on)
            wrong = (chosen < 0) | (chosen >= vocab) | (flag.to(tl.float64) != 1)
            faults += tl.sum((on & wrong).to(tl.int32))
        count += tl.sum(on.to(tl.int32))
    tl.store(table, count)
    tl.store(table + 1, faults)
