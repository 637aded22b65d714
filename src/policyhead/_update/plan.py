"""Which tokens a step runs, and in which passes. It needs no model, only a model's `Layout`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from policyhead._hf.layout import Layout
from policyhead._loss.objective import Objective
from policyhead._packing import packs, plan
from policyhead._packing.packs import Entry, Trie
from policyhead._packing.plan import PADDING_REPAID, Kind, Packing, Pass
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
    """

    given: int
    run: int
    backpropagated: int
    passes: int
    layout: Literal["tree", "rows", "alone"]
    reason: str


class Phase(NamedTuple):
    """Passes of one kind, on all ranks."""

    dealt: list[list[Pass | None]]  # None is a pass on no rollout, which keeps the ranks in step
    on_tree: bool

    def of_rank(self, rank: int) -> list[Pass | None]:
        return self.dealt[rank] if self.dealt else []

    @property
    def passes(self) -> int:
        return sum(one is not None for passes in self.dealt for one in passes)

    @property
    def tokens(self) -> int:
        return sum(one.tokens for passes in self.dealt for one in passes if one is not None)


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
    """

    given: int
    scoring: Phase
    previews: bool
    training: Phase
    skipped: frozenset[int]
    layout: Kind
    reason: str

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
        return "\n".join(lines)


class _Cutter:
    """Lays a table's rollouts out as entries, and cuts entries into passes."""

    def __init__(self, table: Table, packing: Packing, layout: Layout, ranks: int) -> None:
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

    def phase(self, entries: Sequence[Entry]) -> Phase:
        layout, ranks = self._layout, self._ranks
        by_regime = dict[tuple[int, ...], list[Entry]]()
        for entry in entries:
            by_regime.setdefault(self._regimes[entry.owner], []).append(entry)
        tries = [Trie.of(x, self._packing.share and layout.share) for x in by_regime.values()]
        max_tokens = 1 if layout.kind == "alone" else self._packing.max_tokens

        def cut(cutter: plan.Cutter) -> Phase:
            parts = (plan.cut(cutter, trie, max_tokens, ranks) for trie in tries)
            return Phase(plan.deal(list(itertools.chain(*parts)), ranks), cutter is plan.cut_trees)

        rows = cut(plan.cut_rows)
        if layout.kind != "tree":
            return rows
        trees = cut(plan.cut_trees)
        saves = rows.tokens > trees.tokens * (1 + PADDING_REPAID) or rows.passes > trees.passes
        return trees if saves or not layout.own_attention_is_fast else rows


def _layout_of(layout: Layout, *phases: Phase) -> tuple[Kind, str]:
    if layout.kind != "tree":
        return layout.kind, f"The model cannot take a tree: {layout.reason}."
    if any(phase.on_tree for phase in phases):
        return "tree", "The model takes a tree."
    return "rows", "A tree would save nothing, so the model's own attention ran."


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


def plan_scoring(table: Table, packing: Packing, layout: Layout, ranks: int) -> Plan:
    cutter = _Cutter(table, packing, layout, ranks)
    scoring, none = cutter.phase(cutter.entries()), Phase([], False)
    return Plan(len(table.ids), scoring, False, none, frozenset(), *_layout_of(layout, scoring))


def plan_step(
    table: Table, packing: Packing, objective: Objective, layout: Layout, ranks: int
) -> Plan:
    cutter = _Cutter(table, packing, layout, ranks)
    entries = cutter.entries(every_token=layout.router is not None)
    advantages = table.columns.get("advantages", torch.zeros_like(table.targets))
    teaches = (table.last_where(table.live & (advantages != 0)) >= 0).tolist()
    why_ties_train = _why_ties_train(table, packing, objective, layout)
    ties = [] if why_ties_train else [x for x in entries if not teaches[x.owner]]
    training = cutter.phase([x for x in entries if why_ties_train or teaches[x.owner]])
    scoring = cutter.phase(ties if packing.ties == "score" else [])
    skipped = frozenset(x.owner for x in ties if packing.ties == "skip")
    # These two depend on every token of the step, which no single pass may hold.
    needs_all = objective.scope == "batch" or layout.router is not None
    previews = needs_all and (training.passes > 1 or ranks > 1)

    kind, reason = _layout_of(layout, scoring, training)
    verb = "scored without a graph" if packing.ties == "score" else "skipped"
    of_ties = f"Ties {verb}: {len(ties)}."
    if why_ties_train:
        of_ties = f"Every rollout was trained, since {why_ties_train}."
    return Plan(len(table.ids), scoring, previews, training, skipped, kind, f"{reason} {of_ties}")
