"""Plans a request, runs its passes and collects their results. Every trainer enters here."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from policyhead._head.records import LogProbs
from policyhead._hf import foreign, outputs, parallel, recomputation
from policyhead._hf.profile import Profile
from policyhead._hf.runner import ForeignCodeChanged
from policyhead._hf.wrappers import modules, unwrapped, walking_once
from policyhead._loss.losses import LossOutput
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective
from policyhead._packing.plan import Pass
from policyhead._runtime import undo
from policyhead._runtime.torch_modes import RandomState
from policyhead._update import dropout
from policyhead._update.accumulation import Accumulation
from policyhead._update.gradients import check_usable, is_usable
from policyhead._update.loss import StepLoss
from policyhead._update.models import Live, Models, Ran
from policyhead._update.plan import Plan, Work, plan_scoring, plan_step
from policyhead._update.request import Request
from policyhead._update.scores import Scores
from policyhead._update.sizer import Setting

R = TypeVar("R")
_log = logging.getLogger("policyhead.update")
# The shares of its budget with which a call tries again. With 0, it takes the least that it can.
_SMALLER_BUDGETS = 0.6, 0.25, 0.0
_RECOVERY = 0.005  # of that share, for each call that goes well, since the shortage may have passed


@dataclass(frozen=True, eq=False)
class StepOutput:
    """What `forward_backward` learnt on the way. Everything is detached.

    Attributes:
        loss: the step's loss, the same on every rank. It includes a weighted router loss.
        metrics: over the live tokens that were run, on all ranks.
        logprobs: one for each of this rank's rollouts, along its completion and 0 where masked.
            None for a tie that was skipped.
        work: the counts of tokens.
    """

    loss: Tensor
    metrics: Metrics
    logprobs: list[LogProbs | None]
    work: Work


Planned = Callable[[Plan], None]  # is told each attempt's plan, before that runs


def _can_start_again(request: Request) -> bool:
    if request.ranks > 1 or request.tensor_parallel_groups():
        return False  # the other ranks have gone on, and cannot be called back
    model, parts = unwrapped(request.wrapper), modules(request.wrapper)
    # A model's own checkpointing may hide a hook's trained tensor, whose gradient then stays.
    if foreign.code_in(parts) and any(map(recomputation.is_flagged, parts)):
        layers = recomputation.decoder_layers(model)
        if not recomputation.is_ours_to_choose(model, parts, layers):
            return False
    return is_usable(request.wrapper)


@walking_once
def _with_retries(request: Request, attempt: Callable[[Planned], R]) -> R:
    """After an exception all is as it was. So a call can start again if foreign code has upset it,
    or with a smaller budget if it has run out of memory.
    """
    profile, plans = Profile.of(unwrapped(request.wrapper)), list[Plan]()
    share, is_distrusted = profile.share_of_memory, False
    smaller = iter([share * x for x in _SMALLER_BUDGETS])
    while True:
        try:
            result = attempt(plans.append)
        except ForeignCodeChanged as error:
            if is_distrusted:
                raise
            Profile.of(error.model).distrust(error.what)
            check_usable(request.wrapper)
            is_distrusted = True
        except torch.OutOfMemoryError as error:
            profile.share_of_memory = share * _SMALLER_BUDGETS[0]
            if not (plans and _can_start_again(request)):
                raise
            if (less := next(smaller, None)) is None:
                raise torch.OutOfMemoryError(
                    f"even its smallest passes did not fit. They need about "
                    f"{plans[-1].budget.size:,} bytes beside the weights and their gradients. "
                    f"Free some memory, or shorten the longest rollouts. {error}"
                ) from error
            profile.share_of_memory = less
            _log.warning(
                "policyhead ran out of memory, and starts the call again with smaller passes. "
                "Later calls take more again by degrees"
            )
        else:
            profile.share_of_memory = min(1.0, profile.share_of_memory + _RECOVERY)
            return result


def _follow(plan: Plan, models: Models, planned: Planned) -> None:
    _log.debug("%s", plan)
    planned(plan)
    models.follow(plan.budget)


def run_scoring(request: Request) -> tuple[list[LogProbs], Work]:
    return _with_retries(request, functools.partial(_score, request))


def run_step(
    request: Request, objective: Objective, max_length: int | None, accumulation: Accumulation
) -> StepOutput:
    attempt = functools.partial(_step, request, objective, max_length, accumulation)
    return _with_retries(request, attempt)


@undo.restoring
def _score(request: Request, planned: Planned) -> tuple[list[LogProbs], Work]:
    models = Models(request, trains=False)
    undo.on_exit(lambda: parallel.reshard(request.wrapper))
    plan = plan_scoring(request.table, request.packing, models.layout, request.ranks, models.budget)
    _follow(plan, models, planned)
    scores = Scores(request, models.layout)
    for one in plan.scoring.of_rank(request.rank):
        with torch.no_grad(), undo.block():
            ran = models.run(*one, scores.of)
            scores.keep(ran.result, ran.rows)
    return scores.by_rollout(scores.of_all_ranks()), plan.work()


@undo.restoring
def _step(
    request: Request,
    objective: Objective,
    max_length: int | None,
    accumulation: Accumulation,
    planned: Planned,
) -> StepOutput:
    # Plan.
    models = Models(request, trains=True)
    loss = StepLoss(request, models.layout, objective, max_length)
    layout = dropout.layout_for(request, models.layout, loss.objective)
    plan = plan_step(
        request.table, request.packing, loss.objective, layout, request.ranks, models.budget
    )
    _follow(plan, models, planned)
    # A step that teaches nothing still makes one backward: gradients of None would stop AdamW's
    # momentum and weight decay, where gradients of 0 do not.
    training = plan.training.of_rank(request.rank) or [(None, Setting())]

    def at_the_head(live: Live) -> LossOutput | LogProbs:
        result = loss.at_the_head(live)
        # A hook may use a trained tensor that is not the model's, such as a steering vector.
        stops = () if models.has_foreign_code else live.model_nodes()
        accumulation.gradients.include(outputs.tensors(result), stops)
        return result

    # Run.
    for one in plan.scoring.of_rank(request.rank):
        with torch.no_grad(), undo.block():
            loss.add_ties(models.run(*one, loss.at_the_head))
    previewed = _preview(training, models, loss) if plan.previews else None
    with undo.block():
        accumulation.begin(len(training))
        accumulation.gradients.include(loss.own_graph())
        for number, one in enumerate(training, 1):
            with undo.block():
                accumulation.prepare(last := number == len(training))
                forward = functools.partial(models.run, *one, routers=True)
                if previewed is None:
                    ran = forward(at_the_head)
                else:
                    ran = _repeat(previewed[number - 1], forward, at_the_head, loss.is_evaluated)
                part = loss.add_trained(ran, last)
                # Before any backward if that is enough to tell, and else once all is known.
                if number == 1 or last:
                    loss.check_sampler(plan.skipped)
                accumulation.backward(part)
            loss.scores.note_dropped(getattr(ran.result, "logprobs", ran.result))
            del ran, part  # whose graph holds the head's gradients
    loss.hand_back_extras()

    # Collect.
    scores = loss.scores.of_all_ranks()
    numbered = enumerate(loss.scores.by_rollout(scores), request.own.start)
    logprobs = [None if number in plan.skipped else x for number, x in numbered]
    output = StepOutput(*loss.totals(), logprobs, plan.work())
    accumulation.finish()
    return output


def _preview(
    passes: list[tuple[Pass | None, Setting]], models: Models, loss: StepLoss
) -> list[RandomState]:
    """Run every pass without a graph. From the states returned, dropout draws the same masks."""
    states, results, devices = [], [], models.devices()
    for one in passes:
        states.append(RandomState(*devices))
        with torch.no_grad(), undo.block():
            results.append(models.run(*one, loss.scores.of, routers=True))
    loss.add_preview(results)
    return states


def _repeat(
    preview: RandomState,
    forward: Callable[[Callable[[Live], Any]], Ran],
    at_the_head: Callable[[Live], Any],
    only_scores: bool,
) -> Ran:
    """Make a forward with its preview's dropout. An objective at its head draws new numbers."""
    latest = preview.now()

    def with_new_draws(live: Live) -> Any:
        nonlocal latest
        latest.restore()
        result, latest = at_the_head(live), latest.now()
        return result

    try:
        preview.restore()
        return forward(at_the_head if only_scores else with_new_draws)
    finally:
        latest.restore()
