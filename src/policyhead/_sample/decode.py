"""Draws the next tokens of the running completions, a round of steps at a time.

All that a step reads and writes lies in tensors that last the whole call. So on a GPU a step is one
CUDA graph, and the host looks in only between rounds.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import padded_empty, spans
from policyhead._head.records import Head
from policyhead._hf.layout import Layout
from policyhead._hf.twin import Rules, Twin
from policyhead._packing.packs import integers
from policyhead._runtime import checks
from policyhead._runtime.operands import upload
from policyhead._sample import graphs, state_space
from policyhead._sample.attention import PlainReader, TaskReader
from policyhead._sample.cache import PAGE, SCRATCH, Cache
from policyhead._sample.draw import Drawer, Drawn, logits_of
from policyhead._sample.forest import Segment
from policyhead._sample.job import Completion, Job, uniforms
from policyhead._update.ragged import RaggedIds

# The host's work between rounds takes a few percent of one, and a finished row idles for half.
STEPS_IN_A_ROUND = 16
# Rows are padded to one of these, each with a graph. Few rows cost little less than 32 do.
_SIZES = (16, 32, 64, 96, 128, 192, 256, 384, 512)
_FIELDS = 5  # of a row in `Decoder._table`, before its pages


def steps_in_a_round(backend: str) -> int:
    """Without kernels and graphs the host is always there, so no finished row runs at all."""
    return STEPS_IN_A_ROUND if backend == "triton" else 1


def plain_delta_step(
    operands: list[Tensor], states: Tensor, slots: Tensor, normalises: bool
) -> Tensor:
    """The twin of `delta_kernel`: Gated Delta Networks, arXiv:2412.06464, eq. 10."""
    query, key, value, decay, beta = (x.to(states.dtype) for x in operands)
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
    if normalises:
        query, key = (x * (x.square().sum(2, True) + 1e-6).rsqrt() for x in (query, key))
    state = states[slots] * decay.exp()[..., None]
    state += key[..., None] * ((value - (state * key[..., None]).sum(2)) * beta)[:, :, None]
    states[slots] = state
    return ((state * query[..., None]).sum(2) * query.shape[2] ** -0.5).to(operands[2].dtype)


class _Step:
    """A `CachedPass` with one new token for each row."""

    def __init__(
        self, decoder: "Decoder", positions: Tensor, slots: Tensor, state_slots: Tensor
    ) -> None:
        self._reader, self._delta_step = decoder.reader, decoder.delta_step
        self._layers, self._states = iter(decoder.cache.attention), iter(decoder.cache.states)
        self._positions, self._slots, self._state_slots = positions, slots, state_slots

    def attend(self, new: tuple[Tensor, Tensor, Tensor], rules: Rules) -> Tensor:
        return self._reader(new, next(self._layers), self._positions, self._slots, rules)

    def recur(self, kind: str, own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
        """The model takes our rows for the tokens of one sequence."""
        states, slots = next(self._states), self._state_slots
        if kind == "convolution":
            window = torch.cat([states[slots], args[0][0].T[..., None]], 2)
            states[slots] = window[..., 1:]
            return own(window, *args[1:], **options)[..., -1].T[None]
        if kind == "state space":
            return state_space.step(states, slots, *args, **options)
        operands = [
            x[0] if x.dim() == 4 else x[0, ..., None]
            for x in (*args, options["g"], options["beta"])
        ]
        normalises = bool(options.get("use_qk_l2norm_in_kernel"))
        return self._delta_step(operands, states, slots, normalises)[None], None


class Round(NamedTuple):
    """What one completion has drawn in a round."""

    ids: list[int]
    logp: list[float]
    support: RaggedIds | None


class Decoder:
    """Holds the tensors of a step, and its graphs, for one call.

    Args:
        rows: the most completions that run at once.
        depth: the most segments that one of them has.
        captures: whether the twin's layers can be held in a CUDA graph.
    """

    def __init__(
        self,
        twin: Twin,
        layout: Layout,
        cache: Cache,
        job: Job,
        backend: str,
        rows: int,
        depth: int,
        captures: bool,
    ) -> None:
        self._twin, self._layout, self.cache, device = twin, layout, cache, cache.device
        self.steps, self._captures = steps_in_a_round(backend), captures
        self.reader: Any = (
            TaskReader(cache, rows, depth) if backend == "triton" else PlainReader(cache)
        )
        self.delta_step = plain_delta_step
        if backend == "triton":
            from policyhead._backends import triton_sampling

            self.delta_step = triton_sampling.delta_step
        self._sizes = [*(x for x in _SIZES if x < rows), rows] if backend == "triton" else []
        self._graphs: dict[int, Any] = {}
        self._has_run, self._drawer = False, Drawer(job.distribution, device, backend)
        self._stop_ids = upload(integers(job.stop_ids), device)

        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        wide = checks.accum_dtype(layout.dtype)
        # For each row: its newest token, that token's position, how many it may still draw, the
        # position of its first own page, its slot of states, and the pages that it may write to.
        pages = self.steps // PAGE + 2  # a round may begin in one page and end in another
        self._table, self._step_number = zeros(_FIELDS + pages, rows), zeros(1)
        self._uniforms = zeros(self.steps, rows, 2, dtype=torch.float32)
        self._drawn = zeros(self.steps, rows), zeros(self.steps, rows, dtype=wide)
        self._logits = padded_empty(rows, layout.outputs, wide, device)
        has_support = job.distribution.has_support
        self._kept = (
            zeros(rows, self.steps, layout.outputs, dtype=torch.bool) if has_support else None
        )

    def draw(self, hidden: Tensor, head: Head, uniforms: Tensor) -> Drawn:
        dtype = self._layout.autocast or torch.promote_types(hidden.dtype, head.weight.dtype)
        return self._drawer(logits_of(hidden, head, dtype, self._logits[: len(hidden)]), uniforms)

    def step(self, size: int) -> None:
        table, number = self._table[:, :size], self._step_number
        tokens, positions, remaining, page_starts, state_slots = table[:_FIELDS]
        live, places = remaining > 0, positions - page_starts
        # A finished row attends to nothing, and writes to the scratch page.
        pages = table[_FIELDS:].gather(0, (places // PAGE)[None])[0]
        now, slots = positions * live, (pages * PAGE + places % PAGE) * live
        hidden, head = self._twin(tokens, now, _Step(self, now, slots, state_slots))
        drawn = self.draw(hidden, head, self._uniforms.index_select(0, number)[0, :size])
        ids, logp = self._drawn
        ids[:, :size].index_copy_(0, number, drawn.tokens.where(live, -1)[None])
        logp[:, :size].index_copy_(0, number, drawn.logp[None])
        if self._kept is not None and drawn.kept is not None:
            self._kept[:size].index_copy_(1, number, (drawn.kept & live[:, None])[:, None])
        goes_on = live & (drawn.tokens[:, None] != self._stop_ids).all(1)
        tokens.copy_(drawn.tokens)
        positions += live
        remaining.sub_(1).mul_(goes_on)
        number += 1

    def _graph(self, size: int) -> Any:
        if size not in self._graphs:
            self._graphs[size] = graphs.captured(lambda: self.step(size), self.cache.device)
        return self._graphs[size]

    def _load(
        self, running: Sequence[Segment], completions: Sequence[Completion], steps: int
    ) -> None:
        fields, rows = self._table.shape
        columns = []
        for leaf, completion in zip(running, completions, strict=True):
            page = leaf.stored // PAGE
            own = (
                leaf.newest,
                leaf.start + leaf.stored,
                completion.remaining,
                leaf.start + page * PAGE,
            )
            columns.append(
                [*own, leaf.state or SCRATCH, *leaf.pages[page:], *[SCRATCH] * fields][:fields]
            )
        flat = itertools.chain(*columns, [0] * fields * (rows - len(running)))
        self._table.copy_(upload(integers(flat), self.cache.device).view(rows, fields).T)
        self._uniforms[:steps, : len(running)] = upload(
            uniforms(completions, steps), self.cache.device
        )
        self._step_number.zero_()
        self.reader.prepare(running, steps)

    def run(self, running: Sequence[Segment]) -> Iterator[Round]:
        """One round. The cache must hold their tokens so far, and have room for `steps` more."""
        completions = [x.completion for x in running if x.completion is not None]
        count, steps = len(running), min(self.steps, max(x.remaining for x in completions))
        self._load(running, completions, steps)
        size = next((x for x in self._sizes if x >= count), count)
        for _ in range(steps):
            if self._captures and self._has_run:
                self._graph(size).replay()
            else:  # the first step compiles and loads whatever a graph will need
                self.step(size)
                self._has_run = True
        # While the device works, the host has time to capture the graph that will come next.
        smaller = max((x for x in self._sizes if x < size), default=0)
        if self._captures and 0 < smaller < count < size and count <= smaller * 3 // 2:
            self._graph(smaller)
        ids, logp = (x[:steps, :count].T.tolist() for x in self._drawn)  # the round's host sync
        for own, values, support in zip(ids, logp, self._supports(count, steps), strict=False):
            drawn = steps - own.count(-1)
            support = support and RaggedIds(support.ids, support.counts[:drawn])
            yield Round(own[:drawn], values[:drawn], support)

    def _supports(self, count: int, steps: int) -> Iterator[RaggedIds | None]:
        if self._kept is None:
            yield from itertools.repeat(None, count)
            return
        # A few rows at a time, since `nonzero` takes 24 bytes for each id that it finds.
        for rows in spans(count, max(1, count // (2 * self.steps))):
            kept = self._kept[rows, :steps]
            counts, ids = kept.sum(2).cpu(), kept.nonzero()[:, 2].cpu()
            yield from map(RaggedIds, ids.split(counts.sum(1).tolist()), counts)
