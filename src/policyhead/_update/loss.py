"""A step's loss, as a sum over its passes."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import LogProbs, Teacher
from policyhead._hf.layout import Layout
from policyhead._loss.batch import Batch
from policyhead._loss.losses import LossOutput, linear_policy_loss, policy_loss
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, check_advantages
from policyhead._loss.weights import loss_weights
from policyhead._packing.packs import integers
from policyhead._runtime import checks, collectives
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import RandomState, forked_random_state
from policyhead._update import stale
from policyhead._update.models import Live, Ran
from policyhead._update.request import Request
from policyhead._update.scores import Scores
from policyhead._update.table import Table, on_device
from policyhead.objectives import cross_entropy


def _weights(table: Table, reduction: str, max_length: int | None) -> Tensor:
    """Return each token's loss weight.

    The step counts as one micro-batch, so ties are in the denominators, and how the step is cut
    into passes has no effect.
    """
    groups = None
    if reduction == "prompt_mean":
        if "groups" not in table.labels and len(table):
            raise ValueError("reduction='prompt_mean' needs Rollouts(groups=...)")
        groups = table.groups_of_sequences() if len(table) else integers([])
    return loss_weights(
        table.live.double(),
        reduction,
        seq_ids=table.sequences[table.owners],
        num_sequences=table.sequence_count,
        prompt_ids=groups,
        max_length=max_length,
        group="local",
    )


def _no_gradient(tokens: int, device: torch.device) -> Metrics:
    """Without a graph the loss reports no `gradient_share`, whose mean must count ties."""
    return Metrics._of({"gradient_share": torch.zeros(tokens, device=device)})


class _WholeObjective:
    """An objective that no single pass can evaluate, on the scores that a preview has found."""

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


class StepLoss:
    """It is given each pass at the head, and then that pass's results, and adds them up.

    Attributes:
        objective: the one that is evaluated.
        scores: what the passes have found for each token.
    """

    def __init__(
        self, request: Request, layout: Layout, objective: Objective, max_length: int | None
    ) -> None:
        table, self._request = request.table, request
        self._device, self._router = layout.device, layout.router
        weights = _weights(table, objective.reduction, max_length)
        # With no rollout at all there are no fields, which the objective might look for.
        idle = replace(cross_entropy(), _divergence=objective._divergence)
        self.objective = objective if len(table) else idle
        self.scores = Scores(request, layout, objective._divergence)
        check_advantages(self.objective, table.columns.get("advantages"))
        self._columns = table.columns | {"targets": table.targets, "weights": weights}
        self._columns |= {"mask": table.live}
        self._columns.setdefault("advantages", torch.zeros_like(weights))
        self._whole: _WholeObjective | None = None
        # An episode's turns may lie in several passes, none of which can evaluate it alone. The
        # tokens of passes with no graph are then only scored and noted, and evaluated together.
        self._joins_turns = table.joins_turns(self.objective.scope)
        self._noted = torch.zeros_like(table.targets, dtype=torch.uint8)
        self._router_sums: Tensor | None = None
        self._loss = torch.zeros((), dtype=checks.accum_dtype(layout.dtype), device=layout.device)
        self._balance = torch.zeros_like(self._loss)  # this rank's part of the router loss
        self._metrics = Metrics()

    def _batch(self, rows: Tensor | slice, teacher: Teacher | None = None) -> Batch:
        table, given = self._request.table, self._columns
        if isinstance(rows, slice) and "support" in given:
            # The whole step is scored already, so its loss only asks whether there is a support.
            given = given | {"support": table.targets[:, None]}
        columns = on_device(given, rows, self._device)
        if self.objective.scope != "token":
            numbers = table.sequences[table.owners[rows]].unique(return_inverse=True)[1]
            columns["seq_ids"] = upload(numbers, self._device)
        extras = on_device(table.extras, rows, self._device)
        return Batch(**columns, extras=extras, group="local", teacher=teacher)

    def _note(self, ran: Ran) -> None:
        self.scores.keep(ran.result, ran.rows)
        self._noted[ran.rows] = 1

    def _noted_batch(self) -> tuple[Batch, int]:
        """The step, masked to the tokens that any rank has noted, and their number.

        Every rank must call it.
        """
        mask = collectives.summed(upload(self._noted, self._device), self._request.group) != 0
        return replace(self._batch(slice(None)), mask=mask), int(mask.sum())  # a host sync

    def at_the_head(self, live: Live) -> LossOutput | LogProbs:
        """A pass's part of the loss; or only its scores, if they are evaluated with others'."""
        if self._whole is not None or (self._joins_turns and not torch.is_grad_enabled()):
            return self.scores.of(live)
        request, batch = self._request, self._batch(live.rows, live.teacher)
        if live.head is None:
            return policy_loss(self.scores.of(live), batch, self.objective)
        return linear_policy_loss(
            live.states, live.head, batch, self.objective,
            temperature=request.temperature, entropy=request.entropy,
        )  # fmt: skip

    def _count(self, out: LossOutput, rows: Tensor) -> None:
        self.scores.keep(out.logprobs, rows)
        self._loss += out.loss.detach()
        self._metrics += out.metrics

    def add_ties(self, ran: Ran) -> None:
        if self._joins_turns:
            self._note(ran)
        else:
            self._count(ran.result, ran.rows)
            self._metrics += _no_gradient(len(ran.rows), self._device)

    def add_preview(self, passes: list[Ran]) -> None:
        """From all this rank's passes, run without a graph, evaluate what needs every token."""
        for ran in passes:
            self._note(ran)
        if sums := [ran.router_sums for ran in passes if ran.router_sums is not None]:
            self._router_sums = collectives.summed(torch.stack(sums).sum(0), self._request.group)
        if self.objective.scope == "batch" or self._joins_turns:
            self._whole = self._evaluated(self.scores.of_all_ranks(), self._noted_batch()[0])

    def _evaluated(self, scores: dict[str, Any], batch: Batch) -> _WholeObjective:
        """The same on every rank, even if the objective draws random numbers, as Clip-Cov does."""
        request, before = self._request, RandomState(self._device)
        evaluate = functools.partial(_WholeObjective, scores, batch, self.objective)
        whole = evaluate()
        if request.ranks == 1:
            return whole
        own = int(torch.randint(1 << 62, (), device="cpu")) if before.has_moved() else None
        seeds = [x for x in collectives.gather(own, request.group, self._device) if x is not None]
        if not seeds:
            return whole
        with forked_random_state(self._device):
            RandomState(self._device, seed=seeds[0]).restore()
            return evaluate()

    @property
    def is_evaluated(self) -> bool:
        """Whether the objective has run, on a preview, so that `at_the_head` only scores."""
        return self._whole is not None

    def own_graph(self) -> list[Tensor]:
        """What is backpropagated outside the model, beside the results of `at_the_head`."""
        extras = list(self._request.own_table.extras.values())
        return extras if self._whole is None else [*extras, self._whole.out.loss]

    def add_trained(self, ran: Ran, last: bool) -> Tensor:
        """Return what to backpropagate for this pass."""
        router, whole, ranks = self._router, self._whole, self._request.ranks
        if whole is None:
            self._count(ran.result, ran.rows)
            loss = ran.result.loss
        else:
            loss = whole.surrogate(ran.result, ran.rows)
            if last:  # the objective's own graph, for `extras` and any parameters that it has
                loss = loss + whole.out.loss / ranks
        if router is not None and ran.router_sums is not None:
            # Without a preview, this pass holds all the rollouts that its own are balanced with.
            known = ran.router_sums if self._router_sums is None else self._router_sums
            share = router.share(ran.router_sums, known).to(loss.device)
            self._balance += share.detach()
            loss = loss + router.coef * share
        return loss * ranks  # the ranks' gradients must add up, but they will be averaged

    def hand_back_extras(self) -> None:
        """Their gradients have gathered on copies, wherever their rollouts ran."""
        request, own, tensors, grads = self._request, self._request.own_table, [], []
        first = int(request.table.completion_lengths[: request.own.start].sum())
        for key, copy in request.table.extras.items():
            if copy.requires_grad:
                grad, copy.grad = torch.zeros_like(copy) if copy.grad is None else copy.grad, None
                grad = collectives.summed(grad, request.group)[first : first + len(own.targets)]
                if len(own) and own.extras[key].requires_grad:
                    tensors.append(own.extras[key])
                    grads.append(grad)
        torch.autograd.backward(tensors, grads)

    def totals(self) -> tuple[Tensor, Metrics]:
        """The loss and the metrics of all ranks. Every rank must call it."""
        loss, metrics, group = self._loss, self._metrics, self._request.group
        if self._whole is not None:
            loss, metrics = self._whole.out.loss.detach(), self._whole.out.metrics
        elif self._request.ranks > 1:
            loss, metrics = collectives.summed(loss, group), metrics.all_reduce(group)
        if self._joins_turns and self._whole is None:
            scores, (ties, count) = LogProbs(**self.scores.of_all_ranks()), self._noted_batch()
            with torch.no_grad():
                out = policy_loss(scores, ties, self.objective)
            loss = loss + out.loss
            metrics += out.metrics + _no_gradient(count, self._device)
        if self._router is not None:
            balance = collectives.summed(self._balance, group)
            loss = loss + self._router.coef * balance
            metrics += Metrics._of({"router_loss": balance[None]})
        return loss, metrics

    def check_sampler(self, skipped: frozenset[int]) -> None:
        """On the scores so far, of a step that leaves out `skipped`. Every rank must call it."""
        columns, table = self._columns, self._request.table
        is_on_policy = "old_logp" not in columns and self.objective.needs_advantages
        if not (is_on_policy and "sampler_logp" in columns):
            return
        scores = self.scores.of_all_ranks()

        def gradient(sampler_logp: Tensor) -> Tensor:
            batch = replace(self._batch(slice(None)), sampler_logp=sampler_logp)
            with forked_random_state(self._device):
                grads = _WholeObjective(scores, batch, self.objective).grads
            return grads.get("logp", torch.zeros_like(scores["logp"]))

        was_run = ~torch.isin(table.owners, integers(skipped))
        given = {"sampler_logp": columns["sampler_logp"], "counted": table.live & was_run}
        stale.check_sampler(
            scores["logp"], **on_device(given, slice(None), self._device), gradient=gradient
        )
