"""Runs known tokens as one tree, and stores them: prompts, and completions that were set aside."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._hf.twin import Rules, Twin
from policyhead._packing.attention import tree_attention
from policyhead._packing.packs import integers, ranges
from policyhead._runtime.operands import AttentionRules, upload
from policyhead._sample import cache as caches
from policyhead._sample import state_space
from policyhead._sample.cache import Cache
from policyhead._sample.forest import Segment


class _Piece(NamedTuple):
    """A segment's tokens from those that are stored up to `stop`."""

    segment: Segment
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.segment.stored


class _Scan(NamedTuple):
    """Pieces of like length whose recurrent states are ready to start from, as padded rows."""

    places: Tensor  # [pieces, longest] in the pass; the padding points past its end
    lengths: Tensor
    sources: Tensor  # the slots to start from
    targets: Tensor  # and those to end in


class _Pass:
    """A `CachedPass` over tokens that are known."""

    def __init__(self, pieces: Sequence[_Piece], cache: Cache, backend: str) -> None:
        self._backend, self._device = backend, cache.device
        self._layers, self._states = iter(cache.attention), iter(cache.states)
        self.ids = self._upload(itertools.chain(*(x.tokens(x.stored, stop) for x, stop in pieces)))
        # The tree also holds what these tokens attend to and the cache has already.
        stops = {x: x.length for piece in pieces for x in piece.segment.path} | dict(pieces)
        order = list({x: None for piece in pieces for x in (*piece.segment.path, piece.segment)})
        lengths, stored = (
            integers(x) for x in ([stops[x] for x in order], [x.stored for x in order])
        )
        bounds = lengths.cumsum(0)
        ends = dict(zip(order, bounds.tolist(), strict=True))
        for segment in reversed(order):
            if segment.parent is not None:
                ends[segment.parent] = max(ends[segment.parent], ends[segment])
        positions = ranges(integers(x.start for x in order), lengths)
        self._tree = integers(ends.values()).repeat_interleave(lengths).int(), positions.int()
        new = ranges(bounds - lengths + stored, lengths - stored)
        slots = torch.cat([caches.slots_of(x, 0, stops[x]) for x in order])
        self.positions, self._new_slots = self._upload(positions[new]), self._upload(slots[new])
        self._earlier = None if len(new) == len(slots) else (self._upload(new), self._upload(slots))
        self._scans = list(self._scans_of(pieces)) if cache.states else []

    def _upload(self, values: Any) -> Tensor:
        return upload(values if isinstance(values, Tensor) else integers(values), self._device)

    def _scans_of(self, pieces: Sequence[_Piece]) -> Iterator[_Scan]:
        """A piece waits for its parent's. Padding at most doubles the tokens of a scan."""
        starts = dict(
            zip(pieces, itertools.accumulate((x.size for x in pieces), initial=0), strict=False)
        )
        levels: dict[Segment | None, int] = {}
        for segment, _ in pieces:
            levels[segment] = levels.get(segment.parent, -1) + 1

        def kind(piece: _Piece) -> tuple[int, int]:
            return levels[piece.segment], max(piece.size, caches.PAGE).bit_length()

        for _, group in itertools.groupby(sorted(pieces, key=kind), kind):
            members = list(group)
            lengths = integers(x.size for x in members)
            columns = torch.arange(int(lengths.max()), device="cpu")
            places = integers(starts[x] for x in members)[:, None] + columns
            slots = [(caches.state_before(x), x.state) for x, _ in members]
            parts = (
                places.where(columns < lengths[:, None], len(self.ids)),
                lengths,
                *zip(*slots, strict=True),
            )
            yield _Scan(*map(self._upload, parts))

    def attend(self, new: tuple[Tensor, Tensor, Tensor], rules: Rules) -> Tensor:
        (query, key, value), layer = new, next(self._layers)
        caches.store(layer, self._new_slots, key, value)
        tree = AttentionRules(*self._tree, rules.window, rules.scale, rules.softcap)
        if self._earlier is None:
            return tree_attention(query, key, value, tree, rules.sinks, self._backend)
        # The stored tokens get queries of 0, and their results are dropped.
        places, slots = self._earlier
        key, value = caches.load(layer, slots)
        queries = key.new_zeros(len(slots), *query.shape[1:]).index_copy_(
            0, places, query.to(key.dtype)
        )
        return tree_attention(queries, key, value, tree, rules.sinks, self._backend)[places]

    def recur(self, kind: str, own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
        def convolve(rows: list[Tensor], before: Tensor, lengths: Tensor) -> Any:
            reach, row = before.shape[2], torch.cat([before, rows[0].mT], 2)
            last = lengths[:, None, None] + torch.arange(reach, device=row.device)
            after = row.gather(2, last.expand(-1, row.shape[1], -1))
            return own(row, *args[1:], **options)[..., reach:].mT, after

        def delta_rule(rows: list[Tensor], before: Tensor, _: Tensor) -> Any:
            changes = {"initial_state": before, "output_final_state": True}
            return own(*rows[:3], **options | changes | {"g": rows[3], "beta": rows[4]})

        def mamba(rows: list[Tensor], before: Tensor, _: Tensor) -> Any:
            changes = {"initial_states": before, "return_final_states": True}
            return own(*rows[:2], args[2], *rows[2:], **options | changes | state_space.GIVEN_STEPS)

        if kind == "convolution":
            return self._scanned(convolve, [args[0].mT]).mT
        if kind == "delta rule":
            return self._scanned(delta_rule, [*args, options["g"], options["beta"]]), None
        sizes = state_space.step_sizes(args[1], options)
        return self._scanned(mamba, [args[0], sizes, *args[3:]])

    def _scanned(
        self,
        scan: Callable[[list[Tensor], Tensor, Tensor], tuple[Tensor, Tensor]],
        operands: list[Tensor],
    ) -> Tensor:
        """`scan` takes padded rows, their states and lengths, and gives results and new states.

        Padding has zeros, with which a scan neither forgets nor learns.
        """
        states, out = next(self._states), None
        operands = [torch.cat([x[0], x.new_zeros(1, *x.shape[2:])]) for x in operands]
        for places, lengths, sources, targets in self._scans:
            result, after = scan([x[places] for x in operands], states[sources], lengths)
            states[targets] = after.to(states.dtype)
            out = result.new_empty(len(operands[0]), *result.shape[2:]) if out is None else out
            out[places] = result
        assert out is not None
        return out[None, :-1]


def prefill(
    twin: Twin, cache: Cache, leaves: Sequence[Segment], most_tokens: int, backend: str
) -> None:
    """Store all that these completions need for their next step, in passes of at most that size."""
    pieces: list[_Piece] = []

    def run() -> None:
        the_pass = _Pass(pieces, cache, backend)
        twin(the_pass.ids, the_pass.positions, the_pass)
        for segment, stop in pieces:
            segment.stored = stop
        pieces.clear()

    room = most_tokens
    for segment in {x: None for leaf in leaves for x in (*leaf.path, leaf)}:
        while segment.stored < segment.length:
            pieces.append(piece := _Piece(segment, min(segment.length, segment.stored + room)))
            if room := room - piece.size:
                break
            run()
            room = most_tokens
    if pieces:
        run()
    if cache.states and (fresh := [x for x in leaves if not x.stored]):
        slots = zip(*((caches.state_before(x), x.state) for x in fresh), strict=True)
        sources, targets = (upload(integers(x), cache.device) for x in slots)
        for states in cache.states:
            states[targets] = states[sources]
