"""What `score` and `forward_backward` share: a model's planner, running a pass, and the results.

Every rank holds the rollouts of all ranks and makes the same plan. So a rank may run any rollout,
the work can be balanced, and a prompt is shared even if its completions came from several ranks.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.api import logprobs_of
from policyhead._head.problem import add_teacher, check_args
from policyhead._head.records import Compute, Head, LogProbs, Teacher, checked_compute
from policyhead._packing import packs
from policyhead._packing.packs import Pack
from policyhead._packing.plan import Packing, Pass
from policyhead._runtime import checks, collectives
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import without_autocast
from policyhead._update import table as tables
from policyhead._update.planner import Planner
from policyhead._update.rollouts import Rollouts
from policyhead._update.table import ID_LISTS
from policyhead._update.teacher import TeacherModel
from policyhead.integrations import _accumulation, _layers, _layout, _model
from policyhead.integrations._finish import UnsupportedModel
from policyhead.integrations._packed import Runner
from policyhead.integrations._trial import ordinary_ids

# Takes the live tokens' hidden states and the head, or their logits and None; then their rows in
# the table, and the teacher at those tokens.
Fn = Callable[[Tensor, Head | None, Tensor, Teacher | None], Any]


class Ran(NamedTuple):
    result: Any
    rows: Tensor  # of the table's columns
    router_sums: Tensor | None


def _causal_model(wrapper: object, name: str = "model") -> Any:
    model = _layers.unwrapped(wrapper)
    if model is None:
        raise TypeError(
            f"{name} must be a Hugging Face causal model, got {type(wrapper).__name__}. With any "
            "other model, call linear_logprobs or linear_policy_loss on its hidden states"
        )
    try:
        _layers.head_of(model)
    except UnsupportedModel as reason:
        raise _model.refusal(model, reason) from None
    return model


class Passes:
    """One call's model, rollouts and results. Making one checks every rank's rollouts."""

    def __init__(
        self,
        wrapper: Any,
        rollouts: Rollouts,
        *,
        temperature: float,
        entropy: bool,
        group: collectives.Group,
        packing: Packing | None,
        compute: Compute | None,
        fp32_head: bool = False,
        router_loss: bool = True,
        teacher: Any = None,
        divergence: Divergence | None = None,
    ) -> None:
        """Without `router_loss`, the step has none even if the model's config asks for one."""
        model = _causal_model(wrapper)
        checks.instance("rollouts", rollouts, Rollouts)
        checks.flag("entropy", entropy)
        self.temperature, self.entropy = (
            checks.number("temperature", temperature, above=0),
            entropy,
        )
        self.packing = Packing() if packing is None else packing
        checks.instance("packing", self.packing, Packing)
        if compute is None and (patched := _model.installed(model)) is not None:
            compute = patched.compute
        self.compute, self._fp32_head = checked_compute(compute), fp32_head
        self.group = collectives.resolve(group, "that share this step's work")
        _accumulation.check_group(wrapper, self.group)
        self.ranks, self.rank = (
            (1, 0) if self.group is None else (self.group.size(), self.group.rank())
        )

        self._near = next(model.parameters()).device  # where the ranks exchange
        self.require_equal(
            packing=self.packing,
            temperature=self.temperature,
            entropy=entropy,
            divergence=divergence,
        )

        self.own_table = rollouts._table  # unlike the others', its `extras` are on their graphs
        self.table = table = tables.gathered(rollouts._table, self.group, self._near)
        first = sum(table.rank_sizes[: self.rank])
        self.own = slice(first, first + len(rollouts))
        self.runner, layout = self._serve(wrapper, model)
        self._models = [(self.runner, _layout.Positions.of(model))]
        self._teacher: TeacherModel | None = None
        self._divergence = divergence
        if teacher is not None:
            _accumulation.check_group(teacher, self.group)
            runner, theirs = self._serve(teacher, _causal_model(teacher, "teacher"))
            self._teacher = TeacherModel(runner, theirs, layout)
            self._models.append((runner, _layout.Positions.of(runner.model)))
            layout = _layout.for_both(layout, theirs)
        self.layout = layout = layout if router_loss else replace(layout, router=None)
        for runner, positions in self._models:
            inputs = _layers.token_embedding(runner.model).num_embeddings
            table.check_against(inputs, layout.outputs, positions.table)
        lengths = table.lengths.tolist()
        regimes = list(zip(*(map(x.regime, lengths) for _, x in self._models), strict=True))
        self.planner = Planner(
            table, self.packing, regimes, kind=layout.kind, reason=layout.reason,
            share=layout.share, own_attention_is_fast=layout.own_attention_is_fast,
            has_router_loss=layout.router is not None, ranks=self.ranks, rank=self.rank,
        )  # fmt: skip

        self._dropped: Tensor | None = None
        shapes = {"logp": (), "entropy": ()} if entropy else {"logp": ()}
        if teacher is not None:
            shapes["divergence"] = ()
        if "extra_ids" in table.columns:
            shapes["extra_logp"] = table.columns["extra_ids"].shape[1:]  # type: ignore[assignment]
        dtype, rows = checks.accum_dtype(layout.dtype), len(table.targets)
        self._scores = {
            name: torch.zeros(rows, *shape, dtype=dtype, device=layout.device)
            for name, shape in shapes.items()
        }

    def _serve(self, wrapper: Any, model: Any) -> tuple[Runner, _layout.Layout]:
        if (patched := _model.installed(model)) is not None and patched.sharing is not None:
            patched.sharing.recover()  # or its forward would, in the middle of one of our passes
        layout = _layout.layout_of(wrapper, model, self.group)
        return Runner(wrapper, model, self.compute, layout.transform, layout.recurrent), layout

    def require_equal(self, **settings: object) -> None:
        """Raise unless these settings are equal on all ranks.

        Otherwise their plans would differ, and some rollouts would run twice and others never.
        """
        mine = {name: repr(x) for name, x in settings.items()}
        everyone = collectives.gather(mine, self.group, self._near)
        for name in settings:
            if len(values := dict.fromkeys(theirs[name] for theirs in everyone)) > 1:
                raise ValueError(
                    f"{name} must be the same on all ranks, but is {' and '.join(values)}"
                )

    def _empty_pack(self) -> Pack:
        """Two tokens, since some models take a single one for a step of generation."""
        ids = ordinary_ids(self.runner.model, 2)
        pack = packs.as_rows([packs.entries_of(ids, [0], [2], [2])])
        return pack._replace(entries=[])

    def _live_tokens(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """Their rows in the table, and the places in the pack that predict them."""
        table, owners = self.table, packs.integers(entry.owner for entry in pack.entries)
        counts = packs.integers(entry.length - entry.first_scored for entry in pack.entries)
        firsts = packs.integers(entry.first_scored for entry in pack.entries)
        predicted = packs.ranges(firsts + 1 - table.prompt_lengths[owners], counts)
        owners = owners.repeat_interleave(counts)
        inside = (predicted >= 0) & (predicted < table.completion_lengths[owners])
        rows, places = (table.first_rows[owners] + predicted)[inside], pack.scored[inside]
        return rows[table.live[rows]], places[table.live[rows]]

    @contextlib.contextmanager
    def running(self, one: Pass | None, fn: Fn, routers: bool = False) -> Iterator[Ran]:
        """Make a forward pass. Its backward belongs inside the block."""
        for runner, positions in self._models:
            if positions.per_length and any(map(any, self.planner.regimes)):
                with torch.no_grad():  # a short call resets the frequencies that the last one left
                    runner.run(self._empty_pack(), lambda states, _: LogProbs(states))
        pack = self._empty_pack() if one is None else one.pack()
        rows, places = self._live_tokens(pack)
        teacher = None if self._teacher is None else self._teacher.run(pack, places)

        def on_live_tokens(states: Tensor, head: Head | None) -> Any:
            states = packs.take_rows(states, places, self.compute.backend)
            if not self._fp32_head:
                return fn(states, head, rows, teacher)
            with without_autocast(states.device):
                return fn(states.float(), head, rows, teacher)

        with self.runner.set_up_for(pack):
            result, outputs = self.runner.run(pack, on_live_tokens, routers=routers)
            router = self.layout.router if routers else None
            sums = None if router is None else router.sums(pack, outputs)
            del outputs
            yield Ran(result, rows, sums)

    def on_device(self, columns: Mapping[str, Tensor], rows: Tensor | slice) -> dict[str, Any]:
        device, widest = self.layout.device, checks.float64_if_supported(self.layout.device)
        parts = ((name, column[rows]) for name, column in columns.items())
        return {
            name: upload(x.to(widest) if x.dtype == torch.float64 else x, device)
            for name, x in parts
        }

    def logprobs(
        self, states: Tensor, head: Head | None, rows: Tensor, teacher: Teacher | None
    ) -> LogProbs:
        lists = {name: x for name, x in self.table.columns.items() if name in ID_LISTS}
        ids = self.on_device(lists | {"targets": self.table.targets}, rows)
        args = check_args(
            states, head, ids["targets"], None, self.temperature, self.entropy, ids.get("support"),
            ids.get("extra_ids"), self.compute,
        )  # fmt: skip
        if teacher is not None and self._divergence is not None:
            args = add_teacher(args, teacher, self._divergence)
        return logprobs_of(args)

    @torch.no_grad()
    def score(self) -> list[LogProbs]:
        try:
            for one in self.planner.schedule(self.planner.entries()).mine:
                with self.running(one, self.logprobs) as ran:
                    self.keep(ran.result, ran.rows)
        finally:
            _accumulation.reshard(self.runner.wrapper)
        return self.by_rollout(self.all_scores())

    def keep(self, logprobs: LogProbs, rows: Tensor) -> None:
        rows = upload(rows, self.layout.device)
        for name, scores in self._scores.items():
            scores[rows] = getattr(logprobs, name).detach().to(scores.dtype)

    def note_dropped(self, logprobs: LogProbs) -> None:
        """Call it after the backward, which is when a `tolerance` drops anything."""
        if (share := logprobs.dropped_share) is not None:
            self._dropped = share if self._dropped is None else self._dropped.maximum(share)

    def all_scores(self) -> dict[str, Any]:
        """What all ranks have kept, by the fields of `LogProbs`. Every rank must call it."""
        return {name: collectives.summed(x, self.group) for name, x in self._scores.items()}

    def by_rollout(self, scores: dict[str, Any]) -> list[LogProbs]:
        """From `all_scores`, those of the rollouts that this rank gave, in order."""
        lengths = self.table.completion_lengths.tolist()
        parts = zip(*(x.split(lengths)[self.own] for x in scores.values()), strict=True)
        shared: dict[str, Any] = {
            "dropped_share": self._dropped,
            "_unrestricted": "support" not in self.table.columns,
        }
        return [LogProbs(**dict(zip(scores, own, strict=True)) | shared) for own in parts]
