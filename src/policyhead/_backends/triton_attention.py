"""Launches the tree's attention kernels, with a list of the blocks that each tile must visit.

The lists are made on the host, once for all layers of a pass, so no launch waits for the device.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from policyhead._backends.triton import TritonBackend
from policyhead._kernels import attention, tuning
from policyhead._kernels.elementwise import LOG2E
from policyhead._kernels.tuning import AttentionTiling, cdiv
from policyhead._runtime.operands import AttentionRules, upload

_PADDING = 128  # the largest tile


class _Schedule(NamedTuple):
    """One kernel's work. A task is a tile, three bounds in `blocks`, and a slot or -1."""

    slots: int
    tasks: Tensor  # [tasks, 5], the longest first
    blocks: Tensor
    split_tiles: Tensor  # the tiles that have several tasks
    slot_starts: Tensor  # where each one's slots start, and where the last one's end


def _padded(vector: Tensor) -> Tensor:
    """Tokens past the end have an `ends` of 0, so nothing sees them."""
    return F.pad(vector, (0, -len(vector) % _PADDING))


def _visibility(rules: AttentionRules, query_size: int, key_size: int) -> Tensor:
    """`[query blocks, key blocks]`: 0 if no pair is seen, 2 if all are, and else 1."""
    ends, positions, length = _padded(rules.ends), _padded(rules.positions), len(rules.ends)
    queries, keys = slice(cdiv(length, query_size)), slice(cdiv(length, key_size))
    first_query = torch.arange(0, length, query_size, device="cpu")[:, None]
    first_key = torch.arange(0, length, key_size, device="cpu")
    last_query, last_key = first_query + query_size - 1, first_key + key_size - 1
    nearest_end, furthest_end = ends.view(-1, key_size)[keys].aminmax(dim=1)
    some = (first_key <= last_query) & (first_query < furthest_end)
    every = (last_key <= first_query) & (last_query < nearest_end)
    if rules.window is not None:
        lowest_query, highest_query = positions.view(-1, query_size)[queries].aminmax(dim=1)
        lowest_key, highest_key = positions.view(-1, key_size)[keys].aminmax(dim=1)
        some &= lowest_query[:, None] - highest_key < rules.window
        every &= highest_query[:, None] - lowest_key < rules.window
    return some.to(torch.int8) + every


def _schedule(visibility: Tensor, device: torch.device, workers: int | None = None) -> _Schedule:
    """A task for each row of `visibility`.

    The tile that holds a system prompt is seen by every token, and one program on it would outlast
    all the rest. So with `workers`, a row with more than half a worker's share is split.
    """
    lists = torch.stack([visibility == 2, visibility == 1], 1)
    counts, blocks = lists.sum(2).tolist(), lists.nonzero()[:, 2]
    longest = len(blocks) if workers is None else max(len(blocks) // (2 * workers), 8)
    tasks, split_tiles, slot_starts, start = [], [], [0], 0
    for tile, (unmasked, masked) in enumerate(counts):
        count, pieces = unmasked + masked, cdiv(unmasked + masked, longest)
        for piece in range(pieces):
            first, stop = (start + count * edge // pieces for edge in (piece, piece + 1))
            slot = slot_starts[-1] + piece if pieces > 1 else -1
            tasks.append((tile, first, min(max(start + unmasked, first), stop), stop, slot))
        if pieces > 1:
            split_tiles.append(tile)
            slot_starts.append(slot_starts[-1] + pieces)
        start += count
    tasks.sort(key=lambda task: task[1] - task[3])
    blocks = F.pad(blocks, (0, 1))  # the kernels read one ahead
    on_host = functools.partial(torch.as_tensor, dtype=torch.int32, device="cpu")
    tensors = (upload(on_host(x), device) for x in (tasks, blocks, split_tiles, slot_starts))
    return _Schedule(slot_starts[-1], *tensors)


def _aligned(tensor: Tensor) -> Tensor:
    """A descriptor needs contiguous rows that start on 16-byte words."""
    token, head, feature = tensor.stride()
    if feature == 1 and token and head and not (token % 8 or head % 8 or tensor.data_ptr() % 16):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _descriptors(rows: int, *tensors: Tensor) -> list[TensorDescriptor]:
    """Of `[heads, tokens, width]`, from tensors whose tokens come first."""
    found = []
    for x in tensors:
        (tokens, heads, width), strides = x.shape, x.stride()
        order, block = [strides[1], strides[0], 1], [1, rows, _block_width(x)]
        found.append(TensorDescriptor(x, [heads, tokens, width], order, block))
    return found


def _block_width(tensor: Tensor) -> int:
    return max(16, tuning.power_of_2(tensor.shape[2]))


class _Launcher:
    """What the three kernels share. Tensors are `[tokens, heads, width]`."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionRules) -> None:
        self.rules, self.device, self.gpu = rules, query.device, tuning.describe(query.device)
        self.heads, self.key_heads = query.shape[1], key.shape[1]
        self.padded_length = cdiv(len(query), _PADDING) * _PADDING
        width = max(_block_width(key), _block_width(value))
        self.tilings = tuning.attention_tilings(self.gpu, width)

    def _cached(self, key: object, make: Any) -> Any:
        # It lives as long as the pass's own tensor, which is all that a compiled graph hands on.
        cache = vars(self.rules.ends).setdefault("_policyhead_schedules", {})
        if (key, self.device) not in cache:
            cache[key, self.device] = make()
        return cache[key, self.device]

    def by_queries(self, tiling: AttentionTiling) -> _Schedule:
        sizes = tiling.tile, tiling.block
        return self._cached(
            (sizes, self.rules.window),
            lambda: _schedule(_visibility(self.rules, *sizes), self.device),
        )

    def by_keys(self, tiling: AttentionTiling) -> _Schedule:
        sizes, workers = (tiling.block, tiling.tile), cdiv(self.gpu.processors, self.key_heads)
        return self._cached(
            (sizes, self.rules.window, workers),
            lambda: _schedule(_visibility(self.rules, *sizes).T, self.device, workers),
        )

    def launch(
        self, kernel: Any, tiling: AttentionTiling, schedule: _Schedule, heads: int, *operands: Any
    ) -> None:
        rules = self.rules
        ends, positions = self._cached(
            "tree", lambda: [upload(_padded(x), self.device) for x in (rules.ends, rules.positions)]
        )
        cap = None if rules.softcap is None else rules.softcap / rules.scale
        tuning.launch(kernel, (len(schedule.tasks) * heads,))(
            *operands, schedule.tasks, schedule.blocks, ends, positions, rules.window, cap,
            rules.scale, heads, self.padded_length, GROUP=self.heads // self.key_heads,
            TILE=tiling.tile, BLOCK=tiling.block, num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip


def forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, rules: AttentionRules
) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp as `[heads, tokens]`."""
    query, key, value = map(_aligned, (query, key, value))
    launcher = _Launcher(query, key, value, rules)
    tiling = launcher.tilings.forward
    out = query.new_empty(*query.shape[:2], value.shape[2])
    normalisers = query.new_empty(launcher.heads, launcher.padded_length, dtype=torch.float32)
    launcher.launch(
        attention.forward_kernel, tiling, launcher.by_queries(tiling), launcher.heads,
        *_descriptors(tiling.tile, query), *_descriptors(tiling.block, key, value),
        *_descriptors(tiling.tile, out), normalisers, sinks,
    )  # fmt: skip
    return out, normalisers[:, : len(query)] / LOG2E.value


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    rules: AttentionRules,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three gradients, and each row's `out . d_out` as `[heads, tokens]`."""
    query, key, value, out, d_out = map(_aligned, (query, key, value, out, d_out))
    launcher, length = _Launcher(query, key, value, rules), len(query)
    normalisers = F.pad(log_sums * LOG2E.value, (0, launcher.padded_length - length))
    d_query, deltas = query.new_empty(query.shape), torch.empty_like(normalisers)
    tiling = launcher.tilings.query_grad
    launcher.launch(
        attention.query_grad_kernel, tiling, launcher.by_queries(tiling), launcher.heads,
        *_descriptors(tiling.tile, query), *_descriptors(tiling.block, key, value),
        *_descriptors(tiling.tile, out, d_out, d_query), normalisers, deltas,
    )  # fmt: skip

    tiling = launcher.tilings.key_grad
    schedule = launcher.by_keys(tiling)
    # Whole tiles, so that a split tile's parts can be summed as one long row.
    grads = [x.new_empty(launcher.padded_length, *x.shape[1:]) for x in (key, value)]
    parts = [
        deltas.new_empty(max(schedule.slots, 1), tiling.tile, x.shape[1], _block_width(x))
        for x in (key, value)
    ]
    launcher.launch(
        attention.key_grad_kernel, tiling, schedule, launcher.key_heads,
        *_descriptors(tiling.block, query), *_descriptors(tiling.tile, key, value),
        *_descriptors(tiling.block, d_out), *_descriptors(tiling.tile, *grads), *parts,
        normalisers, deltas,
    )  # fmt: skip
    if schedule.slots:
        slots, ones = (
            torch.arange(schedule.slots, device=key.device),
            deltas.new_ones(schedule.slots),
        )
        for part, grad in zip(parts, grads, strict=True):
            rows = part[..., : grad.shape[2]].reshape(schedule.slots, -1)
            TritonBackend(0).sum_rows(
                rows, slots, ones, schedule.slot_starts, grad.view(-1, rows.shape[1]),
                schedule.split_tiles.long(),
            )  # fmt: skip
    return d_query, grads[0][:length], grads[1][:length], deltas[:, :length]
