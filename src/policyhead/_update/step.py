"""One optimizer step's gradient, as a sum over passes."""

import warnings
import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import Head, LogProbs, Teacher
from policyhead._loss.batch import Batch
from policyhead._loss.losses import LossOutput, linear_policy_loss, policy_loss
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, check_advantages
from policyhead._loss.weights import loss_weights
from policyhead._packing.plan import Pass
from policyhead._runtime import checks, collectives
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import forked_random_state
from policyhead._update.passes import Passes
from policyhead._update.planner import StepPlan, Work
from policyhead._update.table import Table
from policyhead.integrations._accumulation import Accumulation
from policyhead.integrations._layout import warnings_given
from policyhead.objectives import cross_entropy

# A mean gap, in nats per token, that is taken for other weights or another temperature. It is a
# judgement: a sampler that only rounds differently in 16 bits should stay well below it.
STALE_GAP = 0.05
# The objectives that were found to read `sampler_logp`, so that no later step tries them again.
# They go by id, since a user's function need not be hashable.
_USE_SAMPLER: "weakref.WeakValueDictionary[int, Objective]" = weakref.WeakValueDictionary()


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


def _weights(table: Table, reduction: str, max_length: int | None) -> Tensor:
    """Return each token's loss weight.

    The step counts as one micro-batch, so ties are in the denominators, and how the step is cut
    into passes has no effect.
    """
    by_prompt = reduction == "prompt_mean"
    if by_prompt and table.groups is None and len(table):
        raise ValueError("reduction='prompt_mean' needs Rollouts(groups=...)")
    groups = table.owners if table.groups is None else table.groups
    return loss_weights(
        table.live.double(),
        reduction,
        seq_ids=table.owners,
        num_sequences=len(table),
        prompt_ids=groups if by_prompt else None,
        max_length=max_length,
        group="local",
    )


class _WholeObjective:
    """An objective of batch scope, evaluated on the scores that a preview found for all tokens."""

    def __init__(self, scores: dict[str, Any], batch: Batch, objective: Objective) -> None:
        leaves = {name: x.detach().requires_grad_() for name, x in scores.items()}
        self.out = policy_loss(LogProbs(**leaves), batch, objective)
        grads = torch.autograd.grad(
            self.out.loss, list(leaves.values()), retain_graph=True, allow_unused=True
        )
        self.grads = {x: grad for x, grad in zip(leaves, grads, strict=True) if grad is not None}

    def surrogate(self, scores: LogProbs, rows: Tensor) -> Tensor:
        """A loss that gives one pass's scores the gradient that they have in the whole."""
        rows = upload(rows, scores.logp.device)
        terms = [(getattr(scores, name) * grad[rows]).sum() for name, grad in self.grads.items()]
        return torch.stack(terms).sum()


class Step:
    def __init__(
        self, passes: Passes, objective: Objective, max_length: int | None, scale: float
    ) -> None:
        """`scale` multiplies the gradient."""
        table, self.router = passes.table, passes.layout.router
        declared = objective.reduction, objective.scope, objective.zero_at_ties
        passes.require_equal(objective=declared, max_length=max_length)
        weights = _weights(table, objective.reduction, max_length)
        # With no rollout at all there are no fields, which the objective might look for.
        idle = replace(cross_entropy(), _divergence=objective._divergence)
        self.passes, self.objective = passes, objective if len(table) else idle
        check_advantages(self.objective, table.columns.get("advantages"))
        self._columns = {name: x for name, x in table.columns.items() if name != "mask"}
        self._columns |= {"targets": table.targets, "weights": weights}
        self._columns.setdefault("advantages", torch.zeros_like(weights))
        self._scale = scale

        self._plan = StepPlan(passes.planner, self.objective)
        # A step that teaches nothing still makes one backward: gradients of None would stop
        # AdamW's momentum and weight decay, where gradients of 0 do not.
        self._training_passes = self._plan.trained.mine or [None]

        self._whole: _WholeObjective | None = None
        self._router_sums: Tensor | None = None
        dtype, device = checks.accum_dtype(passes.layout.dtype), passes.layout.device
        self._loss, self._metrics = torch.zeros((), dtype=dtype, device=device), Metrics()

    def run(self, accumulation: Accumulation) -> StepOutput:
        self._score_ties()
        if self._plan.previews:
            self._preview()
        with accumulation.step(len(self._training_passes)):
            for number, one in enumerate(self._training_passes, 1):
                self._train(one, accumulation, last=number == len(self._training_passes))
        self._hand_back_extras()
        return self._output()

    def _batch(self, rows: Tensor | slice, teacher: Teacher | None = None) -> Batch:
        passes = self.passes
        columns = passes.on_device(self._columns | {"mask": passes.table.live}, rows)
        if self.objective.scope != "token":
            numbers = passes.table.owners[rows].unique_consecutive(return_inverse=True)[1]
            columns["seq_ids"] = upload(numbers, passes.layout.device)
        extras = passes.on_device(passes.table.extras, rows)
        return Batch(**columns, extras=extras, group="local", teacher=teacher)

    def _loss_of(
        self, states: Tensor, head: Head | None, rows: Tensor, teacher: Teacher | None
    ) -> LossOutput:
        passes, batch = self.passes, self._batch(rows, teacher)
        if head is None:
            return policy_loss(passes.logprobs(states, None, rows, teacher), batch, self.objective)
        return linear_policy_loss(
            states, head, batch, self.objective,
            temperature=passes.temperature, entropy=passes.entropy,
        )  # fmt: skip

    def _count(self, out: LossOutput, rows: Tensor) -> None:
        self.passes.keep(out.logprobs, rows)
        self._loss += out.loss.detach()
        self._metrics += out.metrics

    @torch.no_grad()
    def _score_ties(self) -> None:
        for one in self._plan.scored.mine:
            with self.passes.running(one, self._loss_of) as ran:
                self._count(ran.result, ran.rows)
                # Without a graph the loss reports no `gradient_share`, whose mean must count ties.
                none = torch.zeros_like(ran.result.logprobs.logp)
                self._metrics += Metrics._of({"gradient_share": none})

    def _preview(self) -> None:
        """Run every pass without a graph. Dropout will draw the same numbers the second time."""
        passes, sums = self.passes, []
        with torch.no_grad(), forked_random_state(passes.layout.device):
            for one in self._training_passes:
                with passes.running(one, passes.logprobs, self.router is not None) as ran:
                    passes.keep(ran.result, ran.rows)
                    if ran.router_sums is not None:
                        sums.append(ran.router_sums)
        if sums:
            self._router_sums = collectives.summed(torch.stack(sums).sum(0), passes.group)
        if self.objective.scope == "batch":
            self._whole = _WholeObjective(
                passes.all_scores(), self._batch(slice(None)), self.objective
            )

    def _train(self, one: Pass | None, accumulation: Accumulation, last: bool) -> None:
        passes, router, whole = self.passes, self.router, self._whole
        fn = self._loss_of if whole is None else passes.logprobs
        with accumulation.one_pass(last), passes.running(one, fn, router is not None) as ran:
            if whole is None:
                self._count(ran.result, ran.rows)
                loss, scores = ran.result.loss, ran.result.logprobs
            else:
                loss, scores = whole.surrogate(ran.result, ran.rows), ran.result
                if last:  # the objective's own graph, for `extras` and any parameters that it has
                    loss = loss + whole.out.loss / passes.ranks
            if router is not None and ran.router_sums is not None:
                if self._router_sums is None:  # this is the step's only pass
                    self._router_sums = ran.router_sums.detach()
                share = router.share(ran.router_sums, self._router_sums)
                loss = loss + router.coef * share.to(loss.device)
            accumulation.backward(loss * self._scale)
        passes.note_dropped(scores)

    def _hand_back_extras(self) -> None:
        """Their gradients have gathered on copies, wherever their rollouts ran."""
        passes, own, tensors, grads = self.passes, self.passes.own_table, [], []
        first = int(passes.table.completion_lengths[: passes.own.start].sum())
        for key, copy in passes.table.extras.items():
            if copy.requires_grad:
                grad = torch.zeros_like(copy) if copy.grad is None else copy.grad
                grad = collectives.summed(grad, passes.group)[first : first + len(own.targets)]
                if len(own) and own.extras[key].requires_grad:
                    tensors.append(own.extras[key])
                    grads.append(grad)
        torch.autograd.backward(tensors, grads)

    def _output(self) -> StepOutput:
        passes, loss, metrics = self.passes, self._loss, self._metrics
        if self._whole is not None:
            loss, metrics = self._whole.out.loss.detach(), self._whole.out.metrics
        elif passes.ranks > 1:
            loss, metrics = collectives.summed(loss, passes.group), metrics.all_reduce(passes.group)
        if self.router is not None and self._router_sums is not None:
            balance = self.router.share(self._router_sums, self._router_sums).to(loss.device)
            loss = loss + self.router.coef * balance
            metrics += Metrics._of({"router_loss": balance[None]})
        skipped = self._plan.ties if passes.packing.ties == "skip" else set()
        scores = passes.all_scores()
        self._warn_if_stale(scores, metrics)
        numbered = enumerate(passes.by_rollout(scores), passes.own.start)
        logprobs = [None if number in skipped else x for number, x in numbered]
        return StepOutput(loss, metrics, logprobs, self._plan.work())

    def _warn_if_stale(self, scores: dict[str, Any], metrics: Metrics) -> None:
        """Without `old_logp` the ratio is 1, however far the sampler is from the model."""
        given = warnings_given(self.passes.runner.model)
        if "old_logp" in self._columns or not self.objective.needs_advantages or "stale" in given:
            return
        gap = float(metrics.get("sampler_gap", 0.0))  # a host sync, only with a `sampler_logp`
        if gap > STALE_GAP and self._ignores_sampler(scores):
            given.add("stale")
            warnings.warn(
                f"policyhead: sampler_logp is {gap:.2g} nats per token from the model's "
                "log-probabilities, but there is no old_logp and this objective does not use "
                "sampler_logp, so these rollouts are trained as if they were on-policy. Pass "
                "those values as old_logp too, or use objectives.with_sampler_correction. If the "
                "weights are the same, check the temperature, and start vLLM with "
                "logprobs_mode='processed_logprobs'",
                stacklevel=6,
            )

    def _ignores_sampler(self, scores: dict[str, Any]) -> bool:
        """Whether a sampler equal to the model would have given the same gradient.

        It is tried, not declared, so that it holds for a user's own objective too.
        """
        if id(self.objective) in _USE_SAMPLER:
            return False
        batch, grads = self._batch(slice(None)), []
        for sampler_logp in batch.sampler_logp, scores["logp"]:
            with forked_random_state(self.passes.layout.device):
                whole = _WholeObjective(
                    scores, replace(batch, sampler_logp=sampler_logp), self.objective
                )
            grads.append(whole.grads.get("logp", torch.zeros_like(scores["logp"])))
        if not torch.allclose(grads[0], grads[1], atol=0):
            _USE_SAMPLER[id(self.objective)] = self.objective
            return False
        return bool(grads[0].any())
