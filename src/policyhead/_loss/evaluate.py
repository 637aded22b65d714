"""Applies an objective to a batch's live tokens, all at once or a chunk at a time."""

import contextlib
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._head.softmax import Upstream
from policyhead._live import Census
from policyhead._loss import batch as batches
from policyhead._loss.batch import Batch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, Tokens, terms_of
from policyhead._loss.sequences import Sequences, check_ids


class Evaluation(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # per token, detached


def start(batch: Batch, objective: Objective) -> Census:
    """Check what can be checked without the device, and list what must be read from it."""
    _checks.instance("batch", batch, Batch)
    _checks.instance("objective", objective, Objective)
    census = Census.of(batch.targets, batch.mask)
    if batch.seq_ids is not None and batch.targets.numel():
        check_ids(census, batch.seq_ids)
        ids = torch.where(census.mask, batch.seq_ids.long(), -1).reshape(-1)
        highest = ids.cummax(0).values
        census.ask("sequences", highest[-1] + 1)
        census.ask("out of order", ((highest != ids) & (ids >= 0)).sum())
    return census


class LiveBatch:
    """A batch's live tokens, flat and in the order of their sequences."""

    def __init__(
        self, batch: Batch, objective: Objective, census: Census, dtype: torch.dtype
    ) -> None:
        self.batch, self.objective, self.dtype = batch, objective, dtype
        self.live = census.finish()
        self.sequences = self._find_sequences(census.answers)
        self.weights = self._constant(batch.weights)
        self.old_logp, self.ref_logp, self.sampler_logp = (
            None if values is None else self._constant(values)
            for values in (batch.old_logp, batch.ref_logp, batch.sampler_logp)
        )
        flat = {name: self._either(name, x) for name, x in batches.flexible(batch).items()}
        self.advantages = flat["advantages"].detach().to(dtype)
        self.policy_weights = self.weights.new_ones(()).expand(len(self.live))
        if batch.policy_weights is not None:
            self.policy_weights = flat["policy_weights"].detach().to(dtype)
        self.extras = {key: flat[batches.extra_name(key)] for key in batch.extras or {}}

    def _find_sequences(self, answers: dict[str, int]) -> Sequences | None:
        batch, live = self.batch, self.live
        if batch.seq_ids is not None:
            ids = live.take(batch.seq_ids).long().contiguous()
            if answers.get("out of order"):
                ids, order = ids.sort(stable=True)
                self.live = replace(live, index=live.index[order], dense=False)
            return Sequences(ids, answers.get("sequences", 0), batch.context_group)
        if len(live.shape) == 2:
            rows, length = live.shape
            return Sequences(live.index // max(length, 1), rows, batch.context_group)
        return None

    def _constant(self, values: Tensor) -> Tensor:
        return self.live.take(values.detach()).to(self.dtype)

    def _either(self, name: str, values: Tensor) -> Tensor:
        if self.sequences is None or batches.is_per_token(self.batch, name, values):
            return self.live.take(values)
        if len(values) < self.sequences.count:
            raise ValueError(
                f"{name} has {len(values)} entries, one per sequence, but seq_ids reaches "
                f"{self.sequences.count - 1}; seq_ids count from 0 in every micro-batch"
            )
        return values.reshape(-1)[self.sequences.ids]

    def _sequences_of(self, rows: slice) -> Sequences | str:
        if self.objective.scope == "token":
            return "an objective with scope='token' cannot sum over sequences; use scope='sequence'"
        if self.sequences is None:
            return "this objective sums over sequences, so a batch that is not 2-D needs seq_ids"
        return self.sequences.part(rows)

    def evaluate(self, rows: slice, logp: Tensor, entropy: Tensor | None) -> Evaluation:
        def part(values: Tensor | None) -> Tensor | None:
            return None if values is None else values[rows]

        policy_weights = self.policy_weights[rows]
        tokens = Tokens(
            logp=logp,
            old_logp=logp.detach() if self.old_logp is None else self.old_logp[rows],
            ref_logp=part(self.ref_logp),
            sampler_logp=part(self.sampler_logp),
            advantages=self.advantages[rows],
            entropy=entropy,
            policy_weights=policy_weights,
            extras={key: values[rows] for key, values in self.extras.items()},
            _sequences=self._sequences_of(rows),
            _group=self.batch.group,
            _ones=policy_weights if self.batch.policy_weights is None else None,
        )
        with torch.autocast(logp.device.type, enabled=False):
            terms = terms_of(self.objective.fn, tokens)
            per_token = terms.policy if terms.penalty is None else terms.policy + terms.penalty
            loss = (self.weights[rows] * per_token).sum()
        return Evaluation(loss, {name: x.detach() for name, x in (terms.metrics or {}).items()})

    def metrics(
        self, own: dict[str, Tensor], logp: Tensor, entropy: Tensor | None, active: Tensor | None
    ) -> Metrics:
        """The metrics that every objective has, and its `own`. All arguments are detached."""
        old_logp = logp if self.old_logp is None else self.old_logp
        shared = {"ratio": (logp - old_logp).exp()}
        if entropy is not None:
            shared["entropy"] = entropy
        if active is not None:
            shared["gradient_share"] = active
        if self.sampler_logp is not None:
            shared["sampler_missing"] = self.sampler_logp.isnan()
            gap = (old_logp - self.sampler_logp).abs().masked_fill(shared["sampler_missing"], 0.0)
            shared |= {"sampler_gap": gap, "sampler_gap_max": gap}
        return Metrics._of(shared | own)


def private_graph() -> contextlib.AbstractContextManager[object]:
    """For a graph that is differentiated at once, so that checkpointing must not drop it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)


def differentiate(loss: Tensor, logp: Tensor, entropy: Tensor | None) -> Upstream:
    """The loss's gradient for the head's outputs. Leaves the graph as it is."""
    inputs = [x for x in (logp, entropy) if x is not None and x.requires_grad]
    grads: dict[int, Tensor | None] = {}
    if inputs and loss.requires_grad:
        found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
        grads = dict(zip(map(id, inputs), found, strict=True))
    logp_grad = grads.get(id(logp))
    if logp_grad is None:
        logp_grad = torch.zeros_like(logp)
    return Upstream(logp_grad, grads.get(id(entropy)))
