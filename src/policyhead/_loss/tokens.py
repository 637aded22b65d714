"""Applies an objective to a batch's live tokens, all at once or a chunk at a time."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._head.plan import KnownLoss
from policyhead._head.softmax import RowOutputs
from policyhead._loss import batch as batches
from policyhead._loss.batch import Batch, Sequences
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, Tokens, loss_of, terms_of
from policyhead._loss.values import NUMBER_FIELDS
from policyhead._runtime import collectives
from policyhead._runtime.live import LiveIndex
from policyhead._runtime.torch_modes import without_autocast


def check_entries(name: str, entries: int, sequences: int) -> None:
    if entries < sequences:
        raise ValueError(
            f"{name} has {entries} entries, one per sequence, but seq_ids reaches "
            f"{sequences - 1}; seq_ids count from 0 in every micro-batch"
        )


class Evaluation(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # per token, detached


def tokens_of(
    outputs: RowOutputs,
    fields: Mapping[str, Tensor],
    extras: Mapping[str, Tensor],
    sequences: Sequences | str,
    group: collectives.Group,
    has_support: bool = False,
) -> Tokens:
    """`fields` are flat, under their names in `Batch`. One that is absent gets its default."""
    logp = outputs.logp
    ones = None if "policy_weights" in fields else torch.ones_like(logp)
    return Tokens(
        **outputs._asdict(),
        old_logp=fields.get("old_logp", logp.detach()),
        ref_logp=fields.get("ref_logp"),
        sampler_logp=fields.get("sampler_logp"),
        advantages=fields["advantages"] if "advantages" in fields else torch.zeros_like(logp),
        policy_weights=fields["policy_weights"] if ones is None else ones,
        extras=extras,
        _sequences=sequences,
        _group=group,
        _ones=ones,
        _extra_ids=fields.get("extra_ids"),
        _has_support=has_support,
    )


class TokenBatch:
    """A batch's live tokens, flat and in the order of their sequences, and their objective."""

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        live: LiveIndex,
        dtype: torch.dtype,
        sequences_type: type[Sequences] = Sequences,
    ) -> None:
        self.batch, self.objective, self.live, self.dtype = batch, objective, live, dtype
        self._sequences_type = sequences_type
        # Both are gathered on first use, by when the head has given the GPU work. They are cached
        # by hand, since Dynamo cannot trace a cached property.
        self._sequences: Sequences | None = None
        self._inputs: tuple[dict[str, Tensor], dict[str, Tensor]] | None = None

    @property
    def sequences(self) -> Sequences | None:
        batch, live = self.batch, self.live
        if self._sequences is None and batch.seq_ids is not None:
            ids = live.gather(batch.seq_ids).long().contiguous()
            self._sequences = self._sequences_type(ids, live.sequence_count, batch.context_group)
        elif self._sequences is None and len(live.shape) == 2:
            ids = live.positions // max(live.shape[1], 1)
            self._sequences = self._sequences_type(ids, live.shape[0], batch.context_group)
        return self._sequences

    def known_loss(self) -> KnownLoss:
        def bounds() -> list[int] | None:
            sequences = self.sequences  # context-parallel ranks would cut at different places
            return None if sequences is None or sequences.group else sequences.host_offsets

        return KnownLoss(self.objective.scope, not self.objective.needs_entropy, bounds)

    def _check_entries(self, name: str, entries: int) -> None:
        """Whether a per-sequence tensor of this length suits `seq_ids`."""
        seq_ids, positions, reached = (
            self.batch.seq_ids,
            self.live.shape.numel(),
            self.live.sequence_count,
        )
        if seq_ids is None or reached is None:
            return
        check_entries(name, entries, reached)
        if (
            self.batch.context_group is None
            and abs(entries - positions) <= 1
            and 0 < reached < entries
        ):
            # A host sync, for this rare shape alone. Sequences with no position have spare entries,
            # which cannot be told from a flattened per-token tensor, shifted or not.
            count = int(seq_ids.max()) + 1
            if entries > (count if entries == positions else 2 * count):
                raise ValueError(
                    f"{name} has {entries} entries for {count} sequences. If it is per token, give "
                    f"it the shape of targets, {tuple(self.live.shape)}; if it is per sequence, "
                    f"pass its first {count}"
                )

    @property
    def inputs(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The fields that the batch has, and its extras, with one row for each live token."""
        if self._inputs is not None:
            return self._inputs
        per_sequence = batches.per_sequence(self.batch)

        def gathered(name: str, values: Tensor) -> Tensor:
            if name not in per_sequence or self.sequences is None:
                return self.live.gather(values)
            self._check_entries(name, values.shape[0])
            return values.reshape(-1)[self.sequences.ids]

        batch, fields = self.batch, {}
        for name in NUMBER_FIELDS:
            if (values := getattr(batch, name)) is not None:
                fields[name] = gathered(name, values.detach()).to(self.dtype)
        if batch.extra_ids is not None:
            fields["extra_ids"] = self.live.gather(batch.extra_ids)
        extras = {k: gathered(batches.extra_name(k), x) for k, x in (batch.extras or {}).items()}
        self._inputs = fields, extras
        return self._inputs

    def _sequences_of(self, rows: slice) -> Sequences | str:
        if self.objective.scope == "token":
            return "an objective with scope='token' cannot sum over sequences; use scope='sequence'"
        if self.sequences is None:
            return "this objective sums over sequences, so a batch that is not 2-D needs seq_ids"
        return self.sequences.part(rows)

    def evaluate(self, rows: slice, outputs: RowOutputs) -> Evaluation:
        fields, extras = ({name: x[rows] for name, x in each.items()} for each in self.inputs)
        sequences, has_support = self._sequences_of(rows), self.batch.support is not None
        tokens = tokens_of(outputs, fields, extras, sequences, self.batch.group, has_support)
        with without_autocast(outputs.logp.device):
            terms = terms_of(self.objective.fn, tokens)
            loss = (fields["weights"] * loss_of(terms)).sum()
        return Evaluation(loss, {name: x.detach() for name, x in (terms.metrics or {}).items()})

    def metrics(
        self, own: dict[str, Tensor], outputs: RowOutputs, nonzero: Tensor | None
    ) -> Metrics:
        """The metrics that every objective has, and its `own`. All arguments are detached."""
        logp, entropy = outputs.logp, outputs.entropy
        fields, _ = self.inputs
        old_logp, sampler_logp = fields.get("old_logp", logp), fields.get("sampler_logp")
        shared = {"ratio": (logp - old_logp).exp()}
        if entropy is not None:
            shared["entropy"] = entropy
        if nonzero is not None:
            shared["gradient_share"] = nonzero
        if sampler_logp is not None:
            shared["sampler_missing"] = sampler_logp.isnan()
            gap = (old_logp - sampler_logp).abs().masked_fill(shared["sampler_missing"], 0.0)
            shared |= {"sampler_gap": gap, "sampler_gap_max": gap}
        return Metrics._of(shared | own)


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if tensor._version != version:  # autograd skips this check for tensors that hooks have saved
        raise RuntimeError(
            "a tensor that the loss's backward needs has been modified by an inplace operation; "
            "leave the Batch and the log-probabilities as they are until backward has run"
        )
    return tensor


def private_graph() -> contextlib.AbstractContextManager[object]:
    """For a graph that is differentiated at once, so that checkpointing must not drop it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), x._version), _unchanged)


def objective_grad(loss: Tensor, outputs: RowOutputs) -> RowOutputs:
    """The loss's gradient for the head's outputs, during the forward. The graph stays as it is."""
    inputs = [x for x in outputs if x is not None and x.requires_grad]
    grads: dict[int, Tensor | None] = {}
    if inputs and loss.requires_grad:
        # Waking autograd's worker thread takes longer than this small graph does.
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
        grads = dict(zip(map(id, inputs), found, strict=True))
    logp, *rest = (grads.get(id(x)) for x in outputs)
    return RowOutputs(torch.zeros_like(outputs.logp) if logp is None else logp, *rest)


def _has_other_leaves(loss: Tensor, known: RowOutputs) -> bool:
    """Whether the objective trains something of its own, such as a value head in `extras`."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if leaf is not None and all(leaf is not tensor for tensor in known):
            return True
        stack.extend(parent for parent, _ in node.next_functions)
    return False


class ChunkedLoss:
    """The loss's half of the single pass. The head calls `differentiate` for each chunk."""

    def __init__(self, tokens: TokenBatch) -> None:
        self.tokens = tokens
        self._parts: list[tuple[Evaluation, RowOutputs, RowOutputs]] = []

    def differentiate(self, rows: slice, outputs: RowOutputs) -> RowOutputs:
        leaves = outputs.map(lambda x: x.detach().requires_grad_())
        with torch.enable_grad(), private_graph():
            result = self.tokens.evaluate(rows, leaves)
            grads = objective_grad(result.loss, leaves)
        if not _has_other_leaves(result.loss, leaves):
            result = result._replace(loss=result.loss.detach())
        self._parts.append((result, outputs, grads))
        return grads

    def joined(self) -> tuple[Evaluation, RowOutputs, Tensor]:
        """The whole batch's evaluation and outputs, and which rows carried a gradient."""
        results, outputs, grads = zip(*self._parts, strict=True)
        if len(results) == 1:
            return results[0], outputs[0], grads[0].has_gradient()
        loss = torch.stack([result.loss for result in results]).sum()
        names = dict.fromkeys(name for result in results for name in result.metrics)
        metrics = {
            name: torch.cat([result.metrics[name] for result in results if name in result.metrics])
            for name in names
        }
        nonzero = torch.cat([each.has_gradient() for each in grads])
        return Evaluation(loss, metrics), RowOutputs.joined(outputs), nonzero
