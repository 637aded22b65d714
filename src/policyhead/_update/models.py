"""A request's model and its teacher, held for the length of a step, and one pass through them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.records import Compute, Head, Teacher
from policyhead._hf import parallel, wrappers
from policyhead._hf.forwards import Forwards
from policyhead._hf.fusion import Fusion
from policyhead._hf.profile import Profile
from policyhead._hf.recomputation import Recompute
from policyhead._hf.runner import ForeignCodeChanged, Runner, refuse_repacked
from policyhead._packing import packs
from policyhead._packing.packs import Pack
from policyhead._packing.plan import Pass
from policyhead._packing.take_rows import take_rows
from policyhead._runtime import checks, collectives, memory, undo
from policyhead._runtime.torch_modes import without_autocast
from policyhead._update.budget import Budget
from policyhead._update.find_budget import budget_for
from policyhead._update.request import Request
from policyhead._update.sizer import Setting
from policyhead._update.table import Table
from policyhead._update.teacher import TeacherModel


class Live(NamedTuple):
    """A pass's live tokens, as they reach the head."""

    states: Tensor  # their hidden states, or their logits if there is no head
    head: Head | None
    rows: Tensor  # of the table's columns
    teacher: Teacher | None
    compute: Compute  # with the workspace that the budget leaves

    def model_nodes(self) -> list[object]:
        """The autograd nodes at which a loss's graph enters the model."""
        head = self.head
        parts: list[Any] = [self.states] if head is None else [self.states, head.weight, head.bias]
        parts += head.adapter if head is not None and head.adapter else ()
        trained = [x for x in parts if isinstance(x, Tensor) and x.requires_grad]
        return [torch.autograd.graph.get_gradient_edge(x).node for x in trained]


class Ran(NamedTuple):
    result: Any
    rows: Tensor
    router_sums: Tensor | None


def _live_tokens(table: Table, pack: Pack) -> tuple[Tensor, Tensor]:
    """Their rows in the table, and the places in the pack that predict them."""
    owners = packs.integers(entry.owner for entry in pack.entries)
    counts = packs.integers(entry.length - entry.first_scored for entry in pack.entries)
    firsts = packs.integers(entry.first_scored for entry in pack.entries)
    predicted = packs.ranges(firsts + 1 - table.prompt_lengths[owners], counts)
    owners = owners.repeat_interleave(counts)
    inside = (predicted >= 0) & (predicted < table.completion_lengths[owners])
    rows, places = (table.first_rows[owners] + predicted)[inside], pack.scored[inside]
    if table.has_turns:  # an objective gets an episode's turns in the caller's order
        rows, order = rows.sort()
        places = places[order]
    return rows[table.live[rows]], places[table.live[rows]]


class Models:
    """Making one checks the rollouts against the models, and holds those until the block ends.

    Attributes:
        layout: what both models can run.
        has_foreign_code: whether the student has.
        budget: the least of any rank's.
    """

    def __init__(self, request: Request, trains: bool) -> None:
        device = parallel.device_of(request.wrapper)
        if trains and device.type == "cpu":
            refuse_repacked(request.wrapper)
        # Once the copies of the weights have been freed.
        undo.on_exit(functools.partial(memory.leave_room, device, request.engine_sleeps))
        self._request, self._runners = request, [_hold(request, request.wrapper)]
        self._student, self._teacher = self._runners[0], None
        layout, table = self._student.layout, request.table
        if request.teacher is not None:
            is_training = any(x.training for x in wrappers.modules(request.teacher))
            self._runners.append(_hold(request, request.teacher, evaluating=is_training))
            self._teacher = TeacherModel(self._runners[1], layout)
            layout = layout.with_teacher(self._runners[1].layout)
        router = request.router_loss
        self.layout = layout if router == "config" else replace(layout, router=router)
        for runner, positions in zip(self._runners, layout.positions, strict=True):
            inputs = wrappers.token_embedding(runner.model).num_embeddings
            table.check_against(inputs, layout.outputs, positions.table)
        table.check_finite(checks.accum_dtype(layout.dtype))
        self.has_foreign_code = self._student.has_foreign_code
        may_change = any(runner.may_change for runner in self._runners)
        self._may_change = any(collectives.gather(may_change, request.group, layout.device))
        self.budget = budget_for(request, self._runners, trains)
        self._longest = int(table.lengths.max()) if len(table) else 0

    def devices(self) -> list[torch.device]:
        """Those that the student may compute on. A device map has several."""
        return [self.layout.device, *{x.device for x in wrappers.parameters(self._student.wrapper)}]

    def follow(self, budget: Budget) -> None:
        """Keep the copies of weights that the plan's budget has counted."""
        for runner, needs in zip(self._runners, (budget.model, budget.teacher), strict=False):
            if needs and runner.fusion is not None:
                runner.fusion.keep_copies(budget.keeps_copies and bool(needs.shape.copies))

    def run(
        self, one: Pass | None, setting: Setting, fn: Callable[[Live], Any], routers: bool = False
    ) -> Ran:
        """Make a forward pass. Its backward belongs in the same `undo.block`."""
        request, student = self._request, self._student
        compute = replace(request.compute, workspace_bytes=setting.workspace)
        assert student.forwards is not None
        student.forwards.recompute = setting.recompute
        for runner, positions in zip(self._runners, self.layout.positions, strict=True):
            if positions.is_dynamic and positions.regime(self._longest):
                with torch.no_grad():  # a short call resets the frequencies that the last one left
                    runner.run(runner.empty_pack())
        pack = student.empty_pack() if one is None else one.pack()
        rows, places = _live_tokens(request.table, pack)
        teacher = None if self._teacher is None else self._in_step(self._teacher.run, pack, places)

        def on_live_tokens(states: Tensor, head: Head | None) -> Any:
            head = head and replace(head, _compute=compute)
            states = take_rows(states, places, request.compute.backend)
            if not request.fp32_head:
                return fn(Live(states, head, rows, teacher, compute))
            with without_autocast(states.device):
                return fn(Live(states.float(), head, rows, teacher, compute))

        router = self.layout.router if routers else None
        result, outputs = self._in_step(
            student.run, pack, on_live_tokens, routers=router is not None
        )
        return Ran(result, rows, None if router is None else router.sums(pack, outputs))

    def _in_step(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """If foreign code upsets one rank's forward, all raise, so that all can start again."""
        if not self._may_change:
            return forward(*args, **options)
        group, device = self._request.group, self.layout.device
        try:
            result = forward(*args, **options)
        except ForeignCodeChanged as error:
            collectives.any_reason(error.what, group, device)
            raise
        if what := collectives.any_reason(None, group, device):
            raise ForeignCodeChanged(self._student.model, f"on another rank, {what}")
        return result


def _hold(request: Request, wrapper: Any, evaluating: bool = False) -> Runner:
    model = wrappers.unwrapped(wrapper)
    profile = Profile.of(model)
    layout = profile.layout(wrapper, request.group, evaluating)
    profile.warn_if_slow(layout)
    undo.on_failure(lambda: parallel.end_forward(wrapper))
    reach = profile.reach(wrapper, layout, request.compute, request.group)
    fusion = None if reach is None else Fusion(request.compute.backend, reach)
    runner = Runner(
        wrapper, model, layout, request.compute, evaluating=evaluating,
        forwards=Forwards(fusion, Recompute()),
    )  # fmt: skip
    return runner.hold()
