"""Attention for one new token a row, over what the cache holds. Both readers are given the running
completions once for a round of steps, and are then called for each layer of each step.
"""

import itertools
import math
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from policyhead._backends.matmul import spans
from policyhead._hf.twin import Rules
from policyhead._packing.packs import integers
from policyhead._runtime import checks
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import without_autocast
from policyhead._sample import cache as caches
from policyhead._sample.cache import PAGE, AttentionShape, Cache, pages_for
from policyhead._sample.forest import Segment

_MOST_SPLITS = 24  # of one row's keys, beyond one part for each of its segments
PLAIN_TOKENS = 1 << 14  # the keys that the plain reader gathers at once, unless one row has more


def most_parts(depth: int) -> int:
    """For a row with this many segments. A multiple of 16, so that one kernel serves any."""
    return -(-(depth + _MOST_SPLITS) // 16) * 16


class PlainReader:
    """Each row gathers its own keys. A round is one step."""

    def __init__(self, cache: Cache) -> None:
        self._device, self._paths = cache.device, dict[Segment, Tensor]()

    def prepare(self, running: Sequence[Segment], steps: int) -> None:
        def of_path(leaf: Segment) -> Tensor:
            return torch.cat([integers([]), *(caches.slots_of(x, 0, x.length) for x in leaf.path)])

        self._paths = {x: self._paths[x] if x in self._paths else of_path(x) for x in running}
        rows = [
            torch.cat([path, caches.slots_of(x, 0, x.length + 1)])
            for x, path in self._paths.items()
        ]
        # Padding points at a row's first token. Any other slot might hold NaN.
        padded = pad_sequence(rows, batch_first=True, padding_value=-1)
        self._slots = upload(padded.where(padded >= 0, padded[:, :1]), self._device)

    def __call__(
        self,
        new: tuple[Tensor, Tensor, Tensor],
        layer: tuple[Tensor, ...],
        positions: Tensor,
        slots: Tensor,
        rules: Rules,
    ) -> Tensor:
        query, key, value = new
        caches.store(layer, slots, key, value)
        stored, wide, width = (
            layer[0].dtype,
            checks.accum_dtype(layer[0].dtype),
            self._slots.shape[1],
        )
        back = positions[:, None] - torch.arange(width, device=query.device)
        hidden = (back < 0) | (back >= (rules.window or width))
        query, parts = query.to(stored).to(wide).unflatten(1, (key.shape[1], -1)), []
        with without_autocast(query.device):
            for rows in spans(len(query), max(1, PLAIN_TOKENS // width)):
                keys, values = (
                    x.to(wide).transpose(1, 2) for x in caches.load(layer, self._slots[rows])
                )
                scores = query[rows] @ keys.mT * rules.scale
                if rules.softcap is not None:
                    scores = (scores / rules.softcap).tanh() * rules.softcap
                scores.masked_fill_(hidden[rows, None, None], -math.inf)
                log_sums = scores.logsumexp(3, keepdim=True)
                if rules.sinks is not None:  # a sink is one more key, whose value is 0
                    log_sums = log_sums.logaddexp(rules.sinks.to(wide).view(*query.shape[1:3], 1))
                parts.append((scores - log_sums).exp() @ values)
        return torch.cat(parts).flatten(1, 2).to(stored)


class TaskReader:
    """Lists the tasks of `_kernels/decode.py`, in tensors whose addresses a graph may hold."""

    def __init__(self, cache: Cache, rows: int, depth: int) -> None:
        from policyhead._backends import triton_sampling

        self._kernels, self._most_parts = triton_sampling, most_parts(depth)
        layers = cache.shapes.attention or [AttentionShape(1, 1, 1, 1, torch.float32)]
        self._rows_in_a_task = min(
            triton_sampling.rows_in_a_task(x.heads // x.key_heads) for x in layers
        )
        self._tasks_wanted = max(
            1, triton_sampling.attention_programs(cache.device) // layers[0].key_heads
        )
        sizes = 1 + 6 * rows * self._most_parts, cache.size, rows
        self._lists = [torch.zeros(x, dtype=torch.int32, device=cache.device) for x in sizes]

    def prepare(self, running: Sequence[Segment], steps: int) -> None:
        readers: dict[Segment, range] = {}
        for row, leaf in enumerate(running):
            for segment in *leaf.path, leaf:
                readers[segment] = range(
                    readers[segment].start if segment in readers else row, row + 1
                )
        # A step's own token is not read from the cache.
        lengths = {x: x.length_after(steps) - (x.completion is not None) for x in readers}
        tile = self._rows_in_a_task
        blocks = sum(pages_for(lengths[x]) * -(-len(rows) // tile) for x, rows in readers.items())
        longest = pages_for(max(x.start + lengths[x] for x in running))
        # Tasks are short enough to fill the device, and long enough that a row has few parts.
        size = PAGE * max(2, -(-blocks // self._tasks_wanted), -(-longest // _MOST_SPLITS))
        tasks, pages, parts = [], array("i"), dict[Segment | None, int]({None: 0})
        for segment, rows in readers.items():
            part, length = parts[segment.parent], lengths[segment]
            for first in range(0, length, size):
                keys = len(pages) + first // PAGE, segment.start + first, min(size, length - first)
                tasks += [(x, min(tile, rows.stop - x), *keys, part) for x in rows[::tile]]
                part += 1
            parts[segment] = part
            pages.extend(segment.pages)
        tasks.sort(key=lambda task: -task[4])
        flat = array("i", itertools.chain([len(tasks)], *tasks))
        counts = array(
            "i", [parts[x] for x in running] + [0] * (len(self._lists[2]) - len(running))
        )
        for values, place in zip((flat, pages, counts), self._lists, strict=True):
            place[: len(values)] = upload(torch.frombuffer(values, dtype=torch.int32), place.device)

    def __call__(
        self,
        new: tuple[Tensor, Tensor, Tensor],
        layer: tuple[Tensor, ...],
        positions: Tensor,
        slots: Tensor,
        rules: Rules,
    ) -> Tensor:
        tasks, pages, counts = self._lists
        work = self._kernels.Tasks(tasks, pages, positions, slots, counts, self._most_parts)
        return self._kernels.attend(new, (layer[0], layer[1]), work, *rules)
