"""Applies an objective to a batch's live tokens, all at once or a chunk at a time."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.plan import KnownLoss
from policyhead._head.softmax import RowOutputs
from policyhead._loss import batch as batches
from policyhead._loss.batch import Batch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, Tokens, loss_of, terms_of
from policyhead._loss.sequences import Sequences
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex
from policyhead._runtime.torch_modes import without_autocast

LOGP_FIELDS = ("old_logp", "ref_logp", "sampler_logp")


def device_checks(
    targets: Tensor, mask: Tensor | None, seq_ids: Tensor | None, *logps: Tensor | None
) -> DeviceChecks:
    """What a loss must read from the device. `logps` are the batch's `LOGP_FIELDS`."""
    pending = DeviceChecks.of(targets, mask)
    if seq_ids is not None:
        pending.order_by(seq_ids)
    for name, logp in zip(LOGP_FIELDS, logps, strict=True):
        if logp is not None:
            rule = f"{name} {checks.unknown_logp_rule(name)}"
            pending.reject(checks.marks_unknown(logp), logp, rule)
    return pending


def checked_fields(batch: Batch) -> tuple[Any, ...]:
    """The arguments of `device_checks`."""
    return tuple(getattr(batch, name) for name in ("targets", "mask", "seq_ids", *LOGP_FIELDS))


def check_entries(name: str, entries: int, sequences: int) -> None:
    if entries < sequences:
        raise ValueError(
            f"{name} has {entries} entries, one per sequence, but seq_ids reaches "
            f"{sequences - 1}; seq_ids count from 0 in every micro-batch"
        )


def _part(values: Tensor | None, rows: slice) -> Tensor | None:
    return None if values is None else values[rows]


class Evaluation(NamedTuple):
    loss: Tensor
    metrics: dict[str, Tensor]  # per token, detached


class TokenInputs(NamedTuple):
    """A batch's tensors, with one row for each live token."""

    weights: Tensor
    advantages: Tensor | None
    policy_weights: Tensor | None
    old_logp: Tensor | None
    ref_logp: Tensor | None
    sampler_logp: Tensor | None
    extra_ids: Tensor | None
    extras: dict[str, Tensor]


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
        self._inputs: TokenInputs | None = None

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
    def inputs(self) -> TokenInputs:
        if self._inputs is not None:
            return self._inputs
        per_sequence = batches.per_sequence(self.batch)

        def gathered(name: str, values: Tensor) -> Tensor:
            if name not in per_sequence or self.sequences is None:
                return self.live.gather(values)
            self._check_entries(name, values.shape[0])
            return values.reshape(-1)[self.sequences.ids]

        def constant(name: str) -> Any:
            values = getattr(self.batch, name)
            return None if values is None else gathered(name, values.detach()).to(self.dtype)

        extra_ids, extras = self.batch.extra_ids, (self.batch.extras or {}).items()
        self._inputs = TokenInputs(
            **{name: constant(name) for name in TokenInputs._fields[:-2]},
            extra_ids=None if extra_ids is None else self.live.gather(extra_ids),
            extras={key: gathered(batches.extra_name(key), x) for key, x in extras},
        )
        return self._inputs

    def _sequences_of(self, rows: slice) -> Sequences | str:
        if self.objective.scope == "token":
            return "an objective with scope='token' cannot sum over sequences; use scope='sequence'"
        if self.sequences is None:
            return "this objective sums over sequences, so a batch that is not 2-D needs seq_ids"
        return self.sequences.part(rows)

    def evaluate(self, rows: slice, outputs: RowOutputs) -> Evaluation:
        inputs, logp = self.inputs, outputs.logp
        advantages, ones = _part(inputs.advantages, rows), None
        policy_weights = _part(inputs.policy_weights, rows)
        if policy_weights is None:
            policy_weights = ones = torch.ones_like(logp)
        tokens = Tokens(
            logp=logp,
            old_logp=logp.detach() if inputs.old_logp is None else inputs.old_logp[rows],
            ref_logp=_part(inputs.ref_logp, rows),
            sampler_logp=_part(inputs.sampler_logp, rows),
            advantages=torch.zeros_like(logp) if advantages is None else advantages,
            entropy=outputs.entropy,
            extra_logp=outputs.extra_logp,
            divergence=outputs.divergence,
            policy_weights=policy_weights,
            extras={key: values[rows] for key, values in inputs.extras.items()},
            _sequences=self._sequences_of(rows),
            _group=self.batch.group,
            _ones=ones,
            _extra_ids=_part(inputs.extra_ids, rows),
            _has_support=self.batch.support is not None,
        )
        with without_autocast(logp.device):
            terms = terms_of(self.objective.fn, tokens)
            loss = (inputs.weights[rows] * loss_of(terms)).sum()
        return Evaluation(loss, {name: x.detach() for name, x in (terms.metrics or {}).items()})

    def metrics(
        self, own: dict[str, Tensor], outputs: RowOutputs, nonzero: Tensor | None
    ) -> Metrics:
        """The metrics that every objective has, and its `own`. All arguments are detached."""
        logp, entropy = outputs.logp, outputs.entropy
        old_logp, sampler_logp = self.inputs.old_logp, self.inputs.sampler_logp
        old_logp = logp if old_logp is None else old_logp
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
        loss = torch.stack([result.loss for result in results]).sum()
        names = dict.fromkeys(name for result in results for name in result.metrics)
        metrics = {
            name: torch.cat([result.metrics[name] for result in results if name in result.metrics])
            for name in names
        }
        nonzero = torch.cat([each.has_gradient() for each in grads])
        return Evaluation(loss, metrics), RowOutputs.joined(outputs), nonzero
