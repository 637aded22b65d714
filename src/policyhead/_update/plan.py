"""Which tokens a step runs, and in which passes. It needs only a `Layout` and a `Budget`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from policyhead._hf.layout import Layout
from policyhead._loss.objective import Objective
from policyhead._packing import packs
from policyhead._packing.packs import Entry, Trie
from policyhead._packing.plan import PADDING_REPAID, Kind, Packing
from policyhead._update.budget import Budget
from policyhead._update.sizer import Phase, Sizer
from policyhead._update.table import Table


@dataclass(frozen=True)
class Work:
    """What a step was given and what it ran, on all ranks together.

    Attributes:
        given: the tokens of all prompts and completions.
        run: the tokens that went through the model, padding included.
        backpropagated: those of them that had a backward.
        passes: the forward passes.
        layout: a prefix `"tree"`, padded `"rows"`, or each rollout `"alone"`.
        reason: why it has that layout, and what became of ties, in words.
        largest_pass: the tokens in it.
        recomputed_layers: the most decoder layers that a pass ran again in its backward.
        memory_bytes: the budget that decided those two, or None if there was no model.
    """

    given: int
    run: int
    backpropagated: int
    passes: int
    layout: Literal["tree", "rows", "alone"]
    reason: str
    largest_pass: int = 0
    recomputed_layers: int = 0
    memory_bytes: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Plan:
    """A step's passes, in the order in which they run. `str` lists them.

    Attributes:
        given: the tokens of all prompts and completions.
        scoring: the passes with no graph, which in a training step hold its ties.
        previews: the training passes first run without a graph, for what needs every token.
        training: the passes with a backward.
        skipped: the numbers of the rollouts that never run.
        layout: of the passes.
        reason: for that layout, and what became of ties.
        budget: that the passes stay within.
    """

    given: int
    scoring: Phase
    previews: bool
    training: Phase
    skipped: frozenset[int]
    layout: Kind
    reason: str
    budget: Budget

    def _phases(self) -> dict[str, Phase]:
        preview = {"preview": self.training} if self.previews else {}
        return {"score": self.scoring, **preview, "train": self.training}

    def work(self) -> Work:
        phases = self._phases().values()
        return Work(
            given=self.given,
            run=sum(phase.tokens for phase in phases),
            backpropagated=self.training.tokens,
            passes=sum(phase.passes for phase in phases),
            layout=self.layout,
            reason=self.reason,
            largest_pass=max(phase.largest for phase in phases),
            recomputed_layers=max((x.recompute.layers for x in self.training.settings), default=0),
            memory_bytes=self.budget.size,
        )

    def __str__(self) -> str:
        lines = [f"{self.work().run} of {self.given} tokens run. {self.reason}"]
        for name, phase in self._phases().items():
            for rank, passes in enumerate(phase.dealt):
                if sizes := " + ".join(str(one.tokens if one else 0) for one in passes):
                    where = f" on rank {rank}" * (len(phase.dealt) > 1)
                    lines.append(
                        f"  {name}{where}: {sizes} in {'trees' if phase.on_tree else 'rows'}"
                    )
        if any(layers := [x.recompute.layers for x in self.training.settings]):
            lines.append(f"  recomputed layers: {' + '.join(map(str, layers))}")
        return "\n".join(lines)


class _Cutter:
    """Lays a table's rollouts out as entries, and cuts entries into passes."""

    def __init__(
        self, table: Table, packing: Packing, layout: Layout, ranks: int, budget: Budget | None
    ) -> None:
        if budget is None and packing.memory_bytes is not None:
            raise ValueError("what fits in memory_bytes depends on the model; here, set max_tokens")
        self.budget = budget or Budget()
        self._table, self._packing, self._layout, self._ranks = table, packing, layout, ranks
        self._regimes = list(map(layout.regime, table.lengths.tolist()))

    def entries(self, every_token: bool = False) -> list[Entry]:
        """Each rollout as far as its last live token is predicted, if it has one.

        `every_token` is for the router loss, which counts them all.
        """
        table, last = self._table, self._table.last_where(self._table.live)
        starts = table.starts.tolist()
        if every_token:
            return packs.entries_of(table.ids, starts, table.lengths.tolist(), [0] * len(table))
        # The last token is only a target, so it is left off, unless results depend on the length.
        whole = (packs.integers(map(any, self._regimes)) > 0) | (self._layout.kind == "alone")
        lengths = torch.where(whole, table.lengths, table.prompt_lengths + last)
        entries = packs.entries_of(
            table.ids, starts, lengths.tolist(), (table.prompt_lengths - 1).tolist()
        )
        return list(itertools.compress(entries, (last >= 0).tolist()))

    def _make_room_for(self, sizer: Sizer) -> None:
        """A default budget rests on an estimate, which is no reason to refuse what might fit."""
        enough, longest = sizer.least(self.budget)
        if enough is self.budget or enough.size is None:
            return
        if (limit := self.budget.limit) is not None and limit < enough.size:
            raise ValueError(
                f"the longest rollout, of {longest:,} tokens, needs {enough.size:,} bytes beside "
                f"the model even when it runs alone, but memory_bytes is {limit:,}. "
                "Raise that, or shorten the rollouts"
            )
        is_tight = limit is not None or enough.device.type == "cuda"
        self.budget = enough if is_tight else replace(enough, size=2 * enough.size)

    def phase(self, entries: Sequence[Entry], has_graph: bool) -> Phase:
        if not entries:
            return Phase([], False)
        layout, by_regime = self._layout, dict[tuple[int, ...], list[Entry]]()
        for entry in entries:
            by_regime.setdefault(self._regimes[entry.owner], []).append(entry)
        tries = [Trie.of(x, self._packing.share and layout.share) for x in by_regime.values()]
        max_tokens = 1 if layout.kind == "alone" else self._packing.max_tokens
        sizer = Sizer(tries, layout.kind == "tree", has_graph, max_tokens, self._ranks)
        self._make_room_for(sizer)
        first = sizer.fastest(self.budget)
        most = first.tokens * (1 + PADDING_REPAID)
        if not (first.on_tree and layout.own_attention_is_fast) or sizer.in_rows > most:
            return first
        sizer = Sizer(tries, False, has_graph, max_tokens, self._ranks)
        if sizer.least(self.budget)[0] is not self.budget:
            return first
        rows = sizer.fastest(self.budget)
        return first if rows.tokens > most or rows.passes > first.passes else rows


def _layout_of(layout: Layout, *phases: Phase) -> tuple[Kind, str]:
    if layout.kind != "tree":
        return layout.kind, f"The model cannot take a tree: {layout.reason}."
    if any(phase.on_tree for phase in phases):
        return "tree", "The model takes a tree."
    return "rows", "A tree would save nothing over padded rows, so the model's own attention ran."


def _why_ties_train(
    table: Table, packing: Packing, objective: Objective, layout: Layout
) -> str | None:
    reasons = {
        "packing.ties is 'train'": packing.ties == "train",
        "the objective does not declare zero_at_ties": not objective.zero_at_ties,
        "the objective has batch scope": objective.scope == "batch",
        "the model has a router loss": layout.router is not None,
        "extras need a gradient": any(x.requires_grad for x in table.extras.values()),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def plan_scoring(
    table: Table, packing: Packing, layout: Layout, ranks: int, budget: Budget
) -> Plan:
    cutter = _Cutter(table, packing, layout, ranks, budget)
    scoring, none = cutter.phase(cutter.entries(), has_graph=False), Phase([], False)
    kind, reason = _layout_of(layout, scoring)
    return Plan(len(table.ids), scoring, False, none, frozenset(), kind, reason, cutter.budget)


def plan_step(
    table: Table,
    packing: Packing,
    objective: Objective,
    layout: Layout,
    ranks: int,
    budget: Budget | None = None,
) -> Plan:
    cutter = _Cutter(table, packing, layout, ranks, budget)
    entries = cutter.entries(every_token=layout.router is not None)
    advantages = table.columns.get("advantages", torch.zeros_like(table.targets))
    has_advantage = table.last_where(table.live & (advantages != 0)) >= 0
    # Under sequence scope, a turn with no advantage gets a gradient through its episode's others.
    joins_turns = table.joins_turns(objective.scope)
    teaches = (table.any_in_sequence(has_advantage) if joins_turns else has_advantage).tolist()
    why_ties_train = _why_ties_train(table, packing, objective, layout)
    ties = [] if why_ties_train else [x for x in entries if not teaches[x.owner]]
    training = cutter.phase([x for x in entries if why_ties_train or teaches[x.owner]], True)
    scoring = cutter.phase(ties if packing.ties == "score" else [], False)
    skipped = frozenset(x.owner for x in ties if packing.ties == "skip")
    # These two depend on every token of the step, which no single pass may hold.
    needs_all = objective.scope == "batch" or bool(layout.router and layout.router.joins_rollouts)
    previews = needs_all and (training.passes > 1 or ranks > 1)
    if joins_turns and not previews and training.passes > 1:
        held = (one.pack().entries for passes in training.dealt for one in passes if one)
        previews = table.splits_a_sequence([x.owner for x in entries] for entries in held)

    kind, reason = _layout_of(layout, scoring, training)
    verb = "scored without a graph" if packing.ties == "score" else "skipped"
    of_ties = f"Ties {verb}: {len(ties)}."
    if why_ties_train:
        of_ties = f"Every rollout was trained, since {why_ties_train}."
    reason = f"{reason} {of_ties}"
    return Plan(len(table.ids), scoring, previews, training, skipped, kind, reason, cutter.budget)
