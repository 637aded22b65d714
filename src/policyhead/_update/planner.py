"""Which tokens a step runs, and in which passes. It needs no model, only a few facts about one."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from policyhead._loss.objective import Objective
from policyhead._packing import packs, plan
from policyhead._packing.packs import Entry, Trie
from policyhead._packing.plan import Packing, Pass
from policyhead._update.table import Table
from policyhead.integrations._layout import PADDING_REPAID, Kind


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


class PassPlan(NamedTuple):
    mine: list[Pass | None]  # None is a pass on no rollout, which keeps the ranks in step
    tokens: int  # of all ranks
    passes: int  # of all ranks
    on_tree: bool


@dataclass(frozen=True)
class Planner:
    """The model's facts are those of its `Layout`. The defaults are a usual model on one rank."""

    table: Table
    packing: Packing
    regimes: Sequence[tuple[int, ...]]  # for each rollout, each model's `Positions.regime`
    kind: Kind = "tree"
    reason: str = ""
    share: bool = True
    own_attention_is_fast: bool = True
    has_router_loss: bool = False
    ranks: int = 1
    rank: int = 0

    def entries(self, every_token: bool = False) -> list[Entry]:
        """Each rollout as far as its last live token is predicted, if it has one.

        `every_token` is for the router loss, which counts them all.
        """
        table, last = self.table, self.table.last_where(self.table.live)
        starts = table.starts.tolist()
        if every_token:
            return packs.entries_of(table.ids, starts, table.lengths.tolist(), [0] * len(table))
        # The last token is only a target, so it is left off, unless results depend on the length.
        whole = (packs.integers(map(any, self.regimes)) > 0) | (self.kind == "alone")
        lengths = torch.where(whole, table.lengths, table.prompt_lengths + last)
        entries = packs.entries_of(
            table.ids, starts, lengths.tolist(), (table.prompt_lengths - 1).tolist()
        )
        return list(itertools.compress(entries, (last >= 0).tolist()))

    def schedule(self, entries: Sequence[Entry]) -> PassPlan:
        by_regime = dict[tuple[int, ...], list[Entry]]()
        for entry in entries:
            by_regime.setdefault(self.regimes[entry.owner], []).append(entry)
        tries = [Trie.of(x, self.packing.share and self.share) for x in by_regime.values()]
        max_tokens = 1 if self.kind == "alone" else self.packing.max_tokens

        def cut(cutter: plan.Cutter) -> PassPlan:
            parts = (plan.cut(cutter, trie, max_tokens, self.ranks) for trie in tries)
            passes = list(itertools.chain(*parts))
            mine, tokens = plan.deal(passes, self.ranks)[self.rank], sum(x.tokens for x in passes)
            return PassPlan(mine, tokens, len(passes), cutter is plan.cut_trees)

        rows = cut(plan.cut_rows)
        if self.kind != "tree":
            return rows
        trees = cut(plan.cut_trees)
        saves = rows.tokens > trees.tokens * (1 + PADDING_REPAID) or rows.passes > trees.passes
        return trees if saves or not self.own_attention_is_fast else rows


class StepPlan:
    """The passes that train, those that only score ties, and what they add up to."""

    def __init__(self, planner: Planner, objective: Objective) -> None:
        self._planner, table = planner, planner.table
        entries = planner.entries(every_token=planner.has_router_loss)
        self._why_no_ties = self._reason_to_train_ties(objective)
        advantages = table.columns.get("advantages", torch.zeros_like(table.targets))
        teaches = (table.last_where(table.live & (advantages != 0)) >= 0).tolist()
        ties = [] if self._why_no_ties else [x for x in entries if not teaches[x.owner]]
        self.ties = {entry.owner for entry in ties}
        self.trained = planner.schedule([x for x in entries if x.owner not in self.ties])
        self.scored = planner.schedule(ties if planner.packing.ties == "score" else [])
        # These two depend on every token of the step, which no single pass may hold.
        needs_all = objective.scope == "batch" or planner.has_router_loss
        self.previews = needs_all and (len(self.trained.mine) > 1 or planner.ranks > 1)

    def _reason_to_train_ties(self, objective: Objective) -> str | None:
        planner = self._planner
        reasons = {
            "packing.ties is 'train'": planner.packing.ties == "train",
            "the objective does not declare zero_at_ties": not objective.zero_at_ties,
            "the objective has batch scope": objective.scope == "batch",
            "the model has a router loss": planner.has_router_loss,
            "extras need a gradient": any(x.requires_grad for x in planner.table.extras.values()),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def work(self) -> Work:
        planner, schedules = self._planner, [self.scored, self.trained]
        if self.previews:
            schedules.append(self.trained)
        kind, reason = planner.kind, f"The model cannot take a tree: {planner.reason}."
        if kind == "tree":
            reason = "The model takes a tree."
            if not any(schedule.on_tree for schedule in schedules):
                kind = "rows"
                reason = "A tree would save nothing, so the model's own attention ran."
        verb = "scored without a graph" if planner.packing.ties == "score" else "skipped"
        ties = f"Ties {verb}: {len(self.ties)}."
        if self._why_no_ties:
            ties = f"Every rollout was trained, since {self._why_no_ties}."
        return Work(
            given=len(planner.table.ids),
            run=sum(schedule.tokens for schedule in schedules),
            backpropagated=self.trained.tokens,
            passes=sum(schedule.passes for schedule in schedules),
            layout=kind,
            reason=f"{reason} {ties}",
        )
