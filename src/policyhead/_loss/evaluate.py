"""Applies an objective to a batch's live tokens, all at once or a chunk at a time."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.softmax import Scores
from policyhead._loss import batch as batches
from policyhead._loss.batch import Batch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, Tokens, loss_of, terms_of
from policyhead._loss.sequences import Sequences, check_ids
from policyhead._runtime.live import DeviceChecks, LiveIndex
from policyhead._runtime.torch_modes import without_autocast


class Evaluation(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # per token, detached


def census_of(targets: Tensor, mask: Tensor | None, seq_ids: Tensor | None) -> DeviceChecks:
    """What a loss must read from the device."""
    device_checks = DeviceChecks.of(targets, mask)
    if seq_ids is not None and targets.numel():
        check_ids(device_checks, seq_ids)
        ids = torch.where(device_checks.mask, seq_ids.long(), -1).reshape(-1)
        highest = ids.cummax(0).values
        device_checks.fetch("sequences", highest[-1] + 1)
        device_checks.fetch("out of order", ((highest != ids) & (ids >= 0)).sum())
    return device_checks


def finish(seq_ids: Tensor | None, device_checks: DeviceChecks) -> LiveIndex:
    """The live tokens, with each sequence's together."""
    live = device_checks.sync()
    if seq_ids is None or not device_checks.answers.get("out of order"):
        return live
    return replace(live, chosen=live.index[live.take(seq_ids).argsort(stable=True)], ids=None)


def check_entries(name: str, entries: int, sequences: int) -> None:
    if entries < sequences:
        raise ValueError(
            f"{name} has {entries} entries, one per sequence, but seq_ids reaches "
            f"{sequences - 1}; seq_ids count from 0 in every micro-batch"
        )


def _part(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


class Columns(NamedTuple):
    weights: Tensor
    advantages: Tensor | None
    policy_weights: Tensor | None
    old_logp: Tensor | None
    ref_logp: Tensor | None
    sampler_logp: Tensor | None
    extras: dict[str, Tensor]


class LiveBatch:
    """A batch's live tokens, flat and in the order of their sequences.

    Its tensors are gathered on first use, by when the head has given the GPU work.
    """

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        device_checks: DeviceChecks,
        live: LiveIndex,
        dtype: torch.dtype,
        dropped: Tensor | None,
    ) -> None:
        self.batch, self.objective, self.live, self.dtype = batch, objective, live, dtype
        self.dropped = dropped  # the head's report, passed on to the result
        self._sequence_count = device_checks.answers.get("sequences", 0)

    @cached_property
    def sequences(self) -> Sequences | None:
        batch, live = self.batch, self.live
        if batch.seq_ids is not None:
            ids = live.take(batch.seq_ids).long().contiguous()
            return Sequences(ids, self._sequence_count, batch.context_group)
        if len(live.shape) == 2:
            rows, length = live.shape
            return Sequences(live.index // max(length, 1), rows, batch.context_group)
        return None

    def _check_entries(self, name: str, values: Tensor, sequences: Sequences) -> None:
        check_entries(name, len(values), sequences.count)
        seq_ids, entries, positions = self.batch.seq_ids, len(values), self.live.shape.numel()
        if seq_ids is None or sequences.group is not None or abs(entries - positions) > 1:
            return
        if 0 < sequences.count < entries:
            # A host sync, for this rare shape alone. Sequences with no position have spare entries,
            # which cannot be told from a flattened per-token tensor, shifted or not.
            count = int(seq_ids.max()) + 1
            if entries > (count if entries == positions else 2 * count):
                raise ValueError(
                    f"{name} has {entries} entries for {count} sequences. If it is per token, give "
                    f"it the shape of targets, {tuple(self.live.shape)}; if it is per sequence, "
                    f"pass its first {count}"
                )

    def _gathered(self, name: str, values: Tensor) -> Tensor:
        if batches.is_per_token(self.batch, name, values) or self.sequences is None:
            return self.live.take(values)
        self._check_entries(name, values, self.sequences)
        return values.reshape(-1)[self.sequences.ids]

    @cached_property
    def columns(self) -> Columns:
        return self._gather_columns()

    def _gather_columns(self) -> Columns:
        def constant(name: str) -> Any:
            values = getattr(self.batch, name)
            return None if values is None else self._gathered(name, values.detach()).to(self.dtype)

        extras = (self.batch.extras or {}).items()
        return Columns(
            **{name: constant(name) for name in Columns._fields if name != "extras"},
            extras={key: self._gathered(batches.extra_name(key), x) for key, x in extras},
        )

    def _sequences_of(self, rows: slice) -> Sequences | str:
        if self.objective.scope == "token":
            return "an objective with scope='token' cannot sum over sequences; use scope='sequence'"
        if self.sequences is None:
            return "this objective sums over sequences, so a batch that is not 2-D needs seq_ids"
        return self.sequences.part(rows)

    def evaluate(self, rows: slice, scores: Scores) -> Evaluation:
        columns, logp = self.columns, scores.logp
        advantages, ones = _part(columns.advantages, rows), None
        policy_weights = _part(columns.policy_weights, rows)
        if policy_weights is None:
            policy_weights = ones = torch.ones_like(logp)
        tokens = Tokens(
            logp=logp,
            old_logp=logp.detach() if columns.old_logp is None else columns.old_logp[rows],
            ref_logp=_part(columns.ref_logp, rows),
            sampler_logp=_part(columns.sampler_logp, rows),
            advantages=torch.zeros_like(logp) if advantages is None else advantages,
            entropy=scores.entropy,
            extra_logp=scores.extra_logp,
            policy_weights=policy_weights,
            extras={key: values[rows] for key, values in columns.extras.items()},
            _sequences=self._sequences_of(rows),
            _group=self.batch.group,
            _ones=ones,
        )
        with without_autocast(logp.device):
            terms = terms_of(self.objective.fn, tokens)
            loss = (columns.weights[rows] * loss_of(terms)).sum()
        return Evaluation(loss, {name: x.detach() for name, x in (terms.metrics or {}).items()})

    def metrics(self, own: dict[str, Tensor], scores: Scores, active: Tensor | None) -> Metrics:
        """The metrics that every objective has, and its `own`. All arguments are detached."""
        logp, entropy, _ = scores
        old_logp, sampler_logp = self.columns.old_logp, self.columns.sampler_logp
        old_logp = logp if old_logp is None else old_logp
        shared = {"ratio": (logp - old_logp).exp()}
        if entropy is not None:
            shared["entropy"] = entropy
        if active is not None:
            shared["gradient_share"] = active
        if sampler_logp is not None:
            shared["sampler_missing"] = sampler_logp.isnan()
            gap = (old_logp - sampler_logp).abs().masked_fill(shared["sampler_missing"], 0.0)
            shared |= {"sampler_gap": gap, "sampler_gap_max": gap}
        return Metrics._of(shared | own)
