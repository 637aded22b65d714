"""Cuts a step's sequences into forward passes, and deals the passes out to the ranks.

Everything here is arithmetic on lengths, and near linear in the sequences and in the ranks.
"""

import functools
import heapq
import itertools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from policyhead._packing import packs
from policyhead._packing.packs import Entry, Pack, Trie
from policyhead._runtime import checks

# A token this deep spends about as long on attention as on the rest of a 1.7B model.
_ATTENTION_DEPTH = 30_000
# Where padded rows add at most this share of tokens, the model's own attention repays them: on an
# H200, cuDNN's forward takes two thirds of the time of the tree's.
PADDING_REPAID = 0.01

Kind = Literal["tree", "rows", "alone"]
KINDS: tuple[Kind, ...] = ("tree", "rows", "alone")  # each is safer than the one before


@dataclass(frozen=True, kw_only=True)
class Packing:
    """How rollouts are cut into forward passes. No setting changes the gradient.

    Args:
        max_tokens: the most tokens in one pass. A longer rollout runs alone. None leaves it to
            the memory.
        memory_bytes: the most that a call allocates beyond the weights and their gradients. It
            decides the size of a pass, which layers are recomputed, and the sampler's cache. None
            takes four fifths of what a GPU has free, or 4 GiB on another device.
        share: run a prefix that several rollouts have in common only once.
        ties: what becomes of a rollout whose gradient is provably 0. `"score"` runs it without a
            graph, so the loss and the metrics stay as they were. `"skip"` never runs it, so the
            metrics cover the others only. `"train"` treats it as any other. The loss's
            denominators always count it.
    """

    max_tokens: int | None = None
    memory_bytes: int | None = None
    share: bool = True
    ties: Literal["train", "score", "skip"] = "score"
    # For the trainer's `activation_checkpointing`: recompute even where all would fit.
    _recomputes: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if self.max_tokens is not None:
            checks.count("max_tokens", self.max_tokens)
        if self.memory_bytes is not None:
            checks.count("memory_bytes", self.memory_bytes)
        checks.flag("share", self.share)
        checks.choice("ties", self.ties, ("train", "score", "skip"))


class Extent(NamedTuple):
    """All that the memory of a pass depends on."""

    tokens: int  # padding included
    rows: int  # or a tree's paths from a root to a leaf
    width: int  # the longest of them
    scored: int  # the hidden states that are wanted, a shared one as often as it is wanted


class Pass(NamedTuple):
    extent: Extent
    work: float
    pack: Callable[[], Pack]  # only the rank that runs it lays it out

    @property
    def tokens(self) -> int:
        return self.extent.tokens


def _work(length: int) -> float:
    """Of a sequence's first `length` tokens."""
    return length + length * length / (2 * _ATTENTION_DEPTH)


def scored_in(entries: Iterable[Entry]) -> int:
    return sum(entry.length - entry.first_scored for entry in entries)


def _whole_rounds(passes: int, ranks: int) -> int:
    return -(-passes // ranks) * ranks


class _Cuts:
    """The places where a pass may stop. Cut i lies before entry i."""

    def __init__(self, shared: Sequence[int], work: Sequence[float], ranks: int) -> None:
        self.shared, self.work, self.ranks = shared, work, ranks
        # All cuts within a run of equal sequences cost the same, so only its first is tried.
        self.distinct = [
            i for i in range(1, len(shared)) if shared[i] != shared[i - 1] or work[i] != work[i - 1]
        ]

    def cheapest(self, first: int, last: int, before: float, even: float) -> int:
        """The cut from `first` to `last` that best gives `work[cut] - before` the value `even`."""
        work = self.work

        def cost(cut: int) -> float:
            # A slight unevenness is free on one rank. With more, the others wait for the slowest.
            return self.shared[cut] + self.ranks * (work[cut] - before - even) ** 2 / even

        # Beyond this reach, a cut's unevenness alone costs more than the even cut does in all.
        middle = bisect_left(work, before + even, first, last)
        reach = math.sqrt(cost(middle) * even / self.ranks) + 1  # the 1 covers any rounding
        low = bisect_left(work, before + even - reach, first, middle)
        high = bisect_right(work, before + even + reach, middle, last + 1)
        others = self.distinct[bisect_right(self.distinct, low) : bisect_left(self.distinct, high)]
        return min([low, *others], key=cost)


def cut_trees(trie: Trie, limit: int, ranks: int) -> list[Pass]:
    """The fewest passes that give every rank as many, cut where little is shared, and evenly.

    The prefix that is shared across a cut runs on both sides. A small pass costs as much as a
    larger one, since the device then waits for the host.
    """
    count, (entries, shared) = len(trie.entries), trie
    lengths = [entry.length for entry in entries]
    # What the entries before each one add to the tree, in tokens and in work.
    added = list(zip(lengths, shared, strict=True))
    tokens = [0, *itertools.accumulate(length - common for length, common in added)]
    work = [0.0, *itertools.accumulate(_work(length) - _work(common) for length, common in added)]
    # Where a pass that starts at each entry must stop, and how many are needed from there on.
    furthest, needed = [0] * count, [0] * (count + 1)
    for start in reversed(range(count)):
        room = max(limit, lengths[start]) - shared[start]
        furthest[start] = bisect_right(tokens, tokens[start] + room) - 1
        needed[start] = 1 + needed[furthest[start]]

    cuts = _Cuts(shared, work, ranks)
    passes, start, in_every_pass = [], 0, _work(min(shared[1:], default=0))
    for later in reversed(range(min(_whole_rounds(needed[0], ranks), count))):
        # The work of a pass from `start` to `end` is `work[end] - before`.
        stop, before = count, work[start] - _work(shared[start])
        if later:
            # An even share of what is left. Each later pass repeats what all entries share.
            even = (work[count] - before + later * in_every_pass) / (later + 1)
            # The later passes must be able to hold the rest, and each must get an entry.
            first = bisect_left(needed, -later, start + 1, key=operator.neg)
            stop = cuts.cheapest(first, min(furthest[start], count - later), before, even)
        size = shared[start] + tokens[stop] - tokens[start]
        pack = functools.partial(
            packs.as_tree, Trie(entries[start:stop], [0, *shared[start + 1 : stop]])
        )
        paths = 1 + sum(map(operator.lt, shared[start + 1 : stop], lengths[start : stop - 1]))
        extent = Extent(size, paths, max(lengths[start:stop]), scored_in(entries[start:stop]))
        passes.append(Pass(extent, work[stop] - before, pack))
        start = stop
    return passes


def rows_of(trie: Trie) -> list[list[Entry]]:
    """A sequence that is all shared with the next has no row of its own."""
    rows: list[list[Entry]] = []
    for entry, common in zip(*trie, strict=True):
        if not rows or common < rows[-1][-1].length:
            rows.append([])
        rows[-1].append(entry)
    return rows


def cut_rows(trie: Trie, limit: int, ranks: int) -> list[Pass]:
    """Rows of like length."""
    rows = sorted(rows_of(trie), key=lambda row: -row[-1].length)

    def width(batch: list[list[Entry]]) -> int:
        return batch[0][-1].length

    batches: list[list[list[Entry]]] = []
    padding = 0
    for row in rows:
        if batches:
            padding += width(batches[-1]) - row[-1].length
        # One more pass is taken to cost what an eighth of a full one does.
        if (
            not batches
            or (len(batches[-1]) + 1) * width(batches[-1]) > limit
            or padding > limit / 8
        ):
            batches.append([])
            padding = 0
        batches[-1].append(row)

    def by_size(numbers: Iterable[int]) -> list[tuple[int, int]]:
        """Heap entries, largest first, for those of these batches that can be halved."""
        return [(-len(batches[i]) * width(batches[i]), i) for i in numbers if len(batches[i]) > 1]

    heap = sorted(by_size(range(len(batches))))
    for new in range(len(batches), min(_whole_rounds(len(batches), ranks), len(rows))):
        _, largest = heapq.heappop(heap)
        half = len(batches[largest]) // 2
        batches.append(batches[largest][half:])
        del batches[largest][half:]
        for item in by_size([largest, new]):
            heapq.heappush(heap, item)
    return [
        Pass(
            Extent(len(x) * width(x), len(x), width(x), scored_in(itertools.chain(*x))),
            len(x) * _work(width(x)), functools.partial(packs.as_rows, x),
        )
        for x in batches
    ]  # fmt: skip


def deal(passes: Sequence[Pass], ranks: int) -> list[list[Pass | None]]:
    """Each rank's passes: equally many, and of like work in each round. None fills a gap.

    Sharded ranks wait for each other in every pass, and the others at the end of the step.
    """
    heaviest_first = sorted(passes, key=lambda x: -x.work)
    dealt: list[list[Pass | None]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for first in range(0, len(passes), ranks):
        idlest_first = sorted(range(ranks), key=loads.__getitem__)
        for rank, one in itertools.zip_longest(idlest_first, heaviest_first[first : first + ranks]):
            dealt[rank].append(one)
            loads[rank] += 0 if one is None else one.work
    return dealt
