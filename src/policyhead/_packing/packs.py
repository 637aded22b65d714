"""A pack is the input of one forward pass. It is laid out as a prefix tree, or as padded rows.

Sorted sequences are a trie in depth-first order: each adds the tokens that follow its common prefix
with the one before. For `a b c`, `a b d e` and `a f`:

    row          0  1  2  3  4  5
    ids          a  b  c  d  e  f
    positions    0  1  2  2  3  1      a token's depth
    ends         6  5  3  5  5  6      where its subtree ends

Token j is seen by token i exactly if `j <= i < ends[j]`. All tensors here are on the host.
"""

import itertools
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ID_BYTES = 4


class Entry(NamedTuple):
    """One sequence to run."""

    ids: bytes  # as int32, in which form Python sorts and compares them at memory speed
    first_scored: int  # the position of the first token whose hidden state is wanted
    owner: int  # the caller's number for it

    @property
    def length(self) -> int:
        return len(self.ids) // _ID_BYTES


def entries_of(
    ids: Tensor, starts: Iterable[int], lengths: Iterable[int], first_scored: Iterable[int]
) -> list[Entry]:
    """The sequences that lie at these places of a flat tensor, numbered in order."""
    buffer = bytearray(_ID_BYTES * len(ids))
    if buffer:
        torch.frombuffer(buffer, dtype=torch.int32).copy_(ids)
    view = memoryview(buffer)
    return [
        Entry(bytes(view[_ID_BYTES * start : _ID_BYTES * (start + length)]), first, owner)
        for owner, (start, length, first) in enumerate(
            zip(starts, lengths, first_scored, strict=True)
        )
    ]


class Trie(NamedTuple):
    entries: Sequence[Entry]  # depth first
    shared: Sequence[int]  # the leading tokens that each takes from the one before

    @classmethod
    def of(cls, entries: Sequence[Entry], share: bool = True) -> "Trie":
        """Without `share`, every entry is a tree of its own."""
        ordered = sorted(entries)
        pairs = itertools.pairwise([b"", *(entry.ids for entry in ordered)])
        return cls(ordered, [_common_length(*pair) if share else 0 for pair in pairs])


def _common_length(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size], "big") ^ int.from_bytes(b[:size], "big")
    return (size - (difference.bit_length() + 7) // 8) // _ID_BYTES


def integers(values: Iterable[int]) -> Tensor:
    """Several times faster than `torch.tensor`, and a TypeError for anything but an integer."""
    packed = array("q", values)
    if not packed:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    return torch.frombuffer(packed, dtype=torch.int64)


def ranges(starts: Tensor, counts: Tensor) -> Tensor:
    """`range(start, start + count)` for each pair, end to end."""
    offsets = (starts - (counts.cumsum(0) - counts)).repeat_interleave(counts)
    return offsets + torch.arange(len(offsets), device="cpu")


class Tree:
    """Not a dataclass, which DDP and FSDP would take apart to move its tensors to the GPU."""

    def __init__(self, positions: Tensor, ends: Tensor) -> None:
        self.positions, self.ends = positions.int(), ends.int()

    def segments(self) -> tuple[Tensor, Tensor]:
        """The bounds of its unbranched runs of tokens, and each run's parent or -1."""
        starts = [0, *(self.ends.diff().nonzero()[:, 0] + 1).tolist()]
        parents: list[int] = []
        ancestors: list[int] = []
        ends = self.ends[starts].tolist()
        for segment, start in enumerate(starts):
            while ancestors and ends[ancestors[-1]] <= start:
                ancestors.pop()
            parents.append(ancestors[-1] if ancestors else -1)
            ancestors.append(segment)
        return integers([*starts, len(self.ends)]), integers(parents)


class Pack(NamedTuple):
    ids: Tensor  # [rows, width]; a tree is one row
    tree: Tree | None
    entries: Sequence[Entry]
    scored: Tensor  # each entry's tokens from its `first_scored` on, as flat places in `ids`


def _ids(pieces: Iterable[bytes]) -> Tensor:
    return torch.frombuffer(bytearray().join(pieces), dtype=torch.int32).long()


def as_tree(trie: Trie) -> Pack:
    entries, shared = trie
    path: list[tuple[int, int, int]] = []  # the last entry, as runs: position, row and count
    closed: list[tuple[int, int, int, int]] = []  # runs that no later entry holds, and their end
    scored: list[tuple[int, int]] = []
    length = 0

    def leave(depth: int) -> None:
        while path and path[-1][0] + path[-1][2] > depth:
            position, row, count = path.pop()
            kept = max(depth - position, 0)
            closed.append((row + kept, position + kept, count - kept, length))
            if kept:
                path.append((position, row, kept))

    for entry, depth in zip(entries, shared, strict=True):
        leave(depth)
        if entry.length > depth:
            path.append((depth, length, entry.length - depth))
            length += entry.length - depth
        for position, row, count in path:
            if (skipped := max(entry.first_scored - position, 0)) < count:
                scored.append((row + skipped, count - skipped))
    leave(0)
    _, positions, counts, ends = integers(itertools.chain(*sorted(closed))).view(-1, 4).T
    ids = _ids(x.ids[_ID_BYTES * depth :] for x, depth in zip(entries, shared, strict=True))
    tree = Tree(ranges(positions, counts), ends.repeat_interleave(counts))
    return Pack(ids[None], tree, entries, ranges(*integers(itertools.chain(*scored)).view(-1, 2).T))


def as_rows(rows: Sequence[Sequence[Entry]]) -> Pack:
    """Each row's entries are prefixes of its last one.

    Rows are padded on the right, where a causal model needs no mask, with their own last token,
    which every model can take.
    """
    longest = [row[-1] for row in rows]
    width = max(entry.length for entry in longest)
    ids = _ids(x.ids + x.ids[-_ID_BYTES:] * (width - x.length) for x in longest).view(-1, width)
    entries = list(itertools.chain(*rows))
    starts = integers(i * width + x.first_scored for i, row in enumerate(rows) for x in row)
    counts = integers(x.length - x.first_scored for x in entries)
    return Pack(ids, None, entries, ranges(starts, counts))


def one_row(ids: Tensor) -> Pack:
    """One sequence, all of whose hidden states are wanted."""
    return as_rows([entries_of(ids, [0], [len(ids)], [0])])
