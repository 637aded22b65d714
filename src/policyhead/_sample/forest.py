"""Prompts and completions as a forest of segments, in which a shared token stands once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from policyhead._packing import packs
from policyhead._sample.job import Completion


@dataclass(eq=False)
class Segment:
    """A run of tokens with no branch. Each completion has a last one of its own.

    That one begins with the prompt's last token, so every token is drawn by the same kind of step.

    Attributes:
        start: its first token's position.
        completion: the one whose own it is.
        stored: how many of its tokens the cache holds.
        pages: where it holds them.
        state: the slot of the recurrent layers' states after them, if it has one.
    """

    parent: "Segment | None"
    start: int
    ids: list[int]
    completion: Completion | None = None
    stored: int = 0
    pages: list[int] = field(default_factory=list)
    state: int | None = None

    @cached_property
    def path(self) -> tuple["Segment", ...]:
        """Those before it, from its root on."""
        found, parent = [], self.parent
        while parent is not None:
            found.append(parent)
            parent = parent.parent
        return tuple(reversed(found))

    @property
    def length(self) -> int:
        """The tokens that must be stored before the next step, which takes in the newest."""
        return len(self.ids) if self.completion is None else len(self.completion.ids)

    @property
    def final_length(self) -> int:
        """If its completion goes on to its limit."""
        return self.length + (self.completion.remaining if self.completion else 0)

    def length_after(self, steps: int) -> int:
        return min(self.length + steps, self.final_length)

    def tokens(self, first: int, stop: int) -> list[int]:
        return (self.ids + (self.completion.ids if self.completion else []))[first:stop]

    @property
    def newest(self) -> int:
        return (self.completion.ids if self.completion and self.completion.ids else self.ids)[-1]


def own_segments(completions: Sequence[Completion], share: bool) -> list[Segment]:
    """Depth first, so that all the completions below a segment are neighbours."""
    prompts = {x.group: x.prompt for x in completions}
    lengths = [len(prompt) for prompt in prompts.values()]
    entries = packs.entries_of(
        packs.integers(itertools.chain(*prompts.values())),
        itertools.accumulate(lengths[:-1], initial=0),
        [length - 1 for length in lengths],
        [0] * len(lengths),
    )
    by_group = dict(zip(prompts, entries, strict=True))
    trie = packs.Trie.of(
        [by_group[x.group]._replace(owner=i) for i, x in enumerate(completions)], share
    )
    path: list[Segment] = []
    leaves = []
    for entry, common in zip(*trie, strict=True):
        completion = completions[entry.owner]
        while path and path[-1].start >= common:
            path.pop()
        if path and (kept := common - path[-1].start) < len(path[-1].ids):
            lower = path.pop()  # it keeps its identity, since its children point to it
            path.append(Segment(lower.parent, lower.start, lower.ids[:kept]))
            lower.parent, lower.start, lower.ids = path[-1], common, lower.ids[kept:]
        if entry.length > common:
            path.append(Segment(path[-1] if path else None, common, completion.prompt[common:-1]))
        leaves.append(
            Segment(path[-1] if path else None, entry.length, completion.prompt[-1:], completion)
        )
    return leaves
