"""Chooses the size of a step's passes, and what each recomputes, as the fastest that fits.

Small passes can keep all their activations. But each runs its prefixes again and adds to every
gradient, and below some size the device waits for the host. So with little memory, large passes
that recompute are the faster.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from policyhead._hf.recomputation import Recompute
from policyhead._packing import plan
from policyhead._packing.packs import Trie
from policyhead._packing.plan import Extent, Pass
from policyhead._update.budget import Budget

# Larger passes gain nothing, and listing their attention's blocks takes the host ever longer.
_MOST_TOKENS = 32_768
# Times are counted in tokens, as on an H100. A pass's own cost is its traffic in weights and
# gradients. The host takes as long for a layer as the GPU does for so many tokens times weights.
_PER_PASS, _HOST_WORK = 500, 3e11
_RECOMPUTING, _HOST_RECOMPUTING = 0.25, 0.7  # what a layer's second forward adds to those times


class Setting(NamedTuple):
    """How a pass stays within the budget."""

    recompute: Recompute = Recompute()
    workspace: int | None = None  # of the head


class Phase(NamedTuple):
    """Passes of one kind, on all ranks. Sharded ranks must recompute alike, round by round."""

    dealt: list[list[Pass | None]]  # None is a pass on no rollout, which keeps the ranks in step
    on_tree: bool
    settings: Sequence[Setting] = ()

    def of_rank(self, rank: int) -> list[tuple[Pass | None, Setting]]:
        return list(zip(self.dealt[rank], self.settings, strict=True)) if self.dealt else []

    def _all(self) -> list[Pass]:
        return [one for passes in self.dealt for one in passes if one is not None]

    @property
    def passes(self) -> int:
        return len(self._all())

    @property
    def tokens(self) -> int:
        return sum(one.tokens for one in self._all())

    @property
    def largest(self) -> int:
        return max((one.tokens for one in self._all()), default=0)


class Sizer:
    """For some sequences in one layout.

    Args:
        tries: those of different tries may not be in one pass.
        max_tokens: the caller's limit.

    Attributes:
        in_rows: the fewest tokens that they take without a tree.
    """

    def __init__(
        self, tries: list[Trie], on_tree: bool, has_graph: bool, max_tokens: int | None, ranks: int
    ) -> None:
        self._tries, self._on_tree, self._has_graph, self._ranks = tries, on_tree, has_graph, ranks
        self._cutter = plan.cut_trees if on_tree else plan.cut_rows
        rows = [row for trie in tries for row in plan.rows_of(trie)]
        lengths, scored = [row[-1].length for row in rows], list(map(plan.scored_in, rows))
        self.in_rows, self._scored, width = sum(lengths), sum(scored), max(lengths)
        self._alone = Extent(width, 1, width, max(scored))
        given = sum(entry.length for trie in tries for entry in trie.entries)
        self._distinct = given - sum(sum(trie.shared) for trie in tries)
        # Twice the longest, so that even a very long prompt is shared.
        self._most = max_tokens or max(_MOST_TOKENS, 2 * width)

    def least(self, budget: Budget) -> tuple[Budget, int]:
        """This budget, or a larger one if the longest sequence needs that; and its length."""
        last = len(budget.choices(self._on_tree, self._has_graph)) - 1
        return budget.enough_for(self._alone, self._on_tree, self._choice(last)), self._alone.width

    def _choice(self, number: int) -> int | None:
        return number if self._has_graph else None

    def _cut(self, limit: int) -> list[Pass]:
        return [one for trie in self._tries for one in self._cutter(trie, limit, self._ranks)]

    def _largest(self, budget: Budget, number: int) -> list[Pass]:
        """The largest passes that fit under this choice. A long sequence alone may need another."""

        def fits(one: Extent) -> bool:
            return budget.fits(one, self._on_tree, self._choice(number))

        def is_too_large(tokens: int) -> bool:
            scored = tokens * min(self._scored, self._distinct) // self._distinct
            return not fits(Extent(tokens, 1, 1, scored))

        # The tokens alone give a bound. Paths and widths are known only once the passes are cut.
        low, high, found = 1, self._most, None
        if is_too_large(high):
            high = max(1, bisect.bisect(range(1, high), False, key=is_too_large))
        limit = high
        while True:
            passes = self._cut(limit)
            if all(one.extent.rows == 1 or fits(one.extent) for one in passes) or limit == 1:
                low, found = limit, passes
            else:
                high = min(limit, max(one.tokens for one in passes)) - 1
            if found is not None and high - low <= high // 64:
                return self._evened(found, low)
            limit = (low + high + 1) // 2 if high > 1 else 1

    def _evened(self, passes: list[Pass], limit: int) -> list[Pass]:
        """Rows fill one pass after another, and a small last one would wait for the host."""
        even = sum(one.tokens for one in passes) // len(passes) + self._alone.width
        others = passes if self._on_tree or even >= limit else self._cut(even)

        def most_pairs(some: list[Pass]) -> int:
            return max(x.extent.rows * x.extent.width**2 for x in some)

        is_no_larger = most_pairs(others) <= most_pairs(passes)
        return others if len(others) == len(passes) and is_no_larger else passes

    def _phase(self, budget: Budget, passes: list[Pass]) -> tuple[float, Phase]:
        """Each round takes the fastest choice that fits all its passes."""
        on_tree, choices = self._on_tree, budget.choices(self._on_tree, self._has_graph)
        dealt, settings, time = plan.deal(passes, self._ranks), [], 0.0
        is_gpu = budget.device.type == "cuda"
        host = is_gpu * _HOST_WORK / max(budget.model.shape.layer_weights, 1)
        for everyone in zip(*dealt, strict=True):
            own = [one for one in everyone if one is not None]

            def fit(number: int, own: list[Pass] = own) -> bool:
                return all(budget.fits(one.extent, on_tree, self._choice(number)) for one in own)

            number = 0 if fit(0) else bisect.bisect(range(len(choices) - 1), False, key=fit)
            sizes = (budget.workspace_for(one.extent, on_tree, self._choice(number)) for one in own)
            settings.append(Setting(choices[number], min(filter(None, sizes), default=None)))
            share = number / len(choices)
            work = max(one.work for one in own) * (1 + _RECOMPUTING * share)
            # The two overlap only in part, since the host waits for the device at the head.
            time += _PER_PASS + (work**4 + (host * (1 + _HOST_RECOMPUTING * share)) ** 4) ** 0.25
        return time, Phase(dealt, on_tree, settings)

    def fastest(self, budget: Budget) -> Phase:
        """The budget must hold the longest sequence."""
        count, best = len(budget.choices(self._on_tree, self._has_graph)), self._at_once(budget)
        for number in dict.fromkeys((count - 1) * quarter // 4 for quarter in range(5)):
            work = self._distinct / self._ranks * (1 + _RECOMPUTING * number / count)
            if best is not None and (best[0] <= _PER_PASS + work or self._is_unbeatable(best[1])):
                break
            found = self._phase(budget, self._largest(budget, number))
            best = found if best is None or found[0] < best[0] else best
        assert best is not None
        return best[1]

    def _at_once(self, budget: Budget) -> tuple[float, Phase] | None:
        """One pass for each rank, if that fits. It may borrow from the gradients to come."""
        if self._distinct > self._most * self._ranks:
            return None
        passes, budget = self._cut(self._most), budget.for_an_only_pass()
        last = self._choice(len(budget.choices(self._on_tree, self._has_graph)) - 1)
        if len(passes) > self._ranks or not all(
            budget.fits(x.extent, self._on_tree, last) for x in passes
        ):
            return None
        return self._phase(budget, passes)

    def _is_unbeatable(self, phase: Phase) -> bool:
        return len(phase.settings) == len(self._tries) and not any(
            x.recompute.layers for x in phase.settings
        )
