"""A batch's live tokens under `torch.compile(fullgraph=True)`, where their number is a symbol."""

from typing import Any

import torch
from torch import Tensor

from policyhead._loss import batch as batches
from policyhead._loss import evaluate
from policyhead._loss.batch import Batch
from policyhead._loss.evaluate import LiveBatch
from policyhead._loss.objective import Objective
from policyhead._loss.sequences import Sequences
from policyhead._runtime.live import LiveIndex

_READS_VALUES = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("policyhead::live_tokens", mutates_args=(), tags=_READS_VALUES)
def live_tokens(
    targets: Tensor, mask: Tensor | None, seq_ids: Tensor | None, entries: int | None
) -> Tensor:
    """Their flat positions. `entries` is the length of the shortest per-sequence tensor."""
    device_checks = evaluate.census_of(targets, mask, seq_ids)
    index = evaluate.finish(seq_ids, device_checks).index
    if entries is not None:
        evaluate.check_entries(
            "a per-sequence tensor", entries, device_checks.answers.get("sequences", 0)
        )
    return index.clone()


@live_tokens.register_fake
def _(targets: Tensor, mask: Tensor | None, seq_ids: Tensor | None, entries: int | None) -> Tensor:
    return targets.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("policyhead::sequence_sum", mutates_args=(), tags=_READS_VALUES)
def sequence_sum(values: Tensor, ids: Tensor, count: int | None) -> Tensor:
    if count is None:
        count = int(ids[-1]) + 1 if len(ids) else 0  # a host sync
    return Sequences(ids, count, None).summed(values).contiguous()


@sequence_sum.register_fake
def _(values: Tensor, ids: Tensor, count: int | None) -> Tensor:
    return values.new_empty(values.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.count = inputs[2]
    ctx.save_for_backward(inputs[1])


sequence_sum.register_autograd(
    lambda ctx, grad: (sequence_sum(grad, ctx.saved_tensors[0], ctx.count), None, None),
    setup_context=_keep,
)


class _Sequences(Sequences):
    def __init__(self, ids: Tensor, count: int | None) -> None:
        self.ids, self._count = ids, count

    def part(self, rows: slice) -> Sequences:
        return self

    @property
    def lengths(self) -> Tensor:
        return self.sum(torch.ones_like(self.ids))

    def sum(self, values: Tensor) -> Tensor:
        return sequence_sum(values, self.ids, self._count)


class _Live(LiveIndex):
    @property
    def index(self) -> Any:
        return self.chosen  # Dynamo cannot trace a cached property


class TracedBatch(LiveBatch):
    def __init__(self, batch: Batch, objective: Objective, dtype: torch.dtype) -> None:
        if batch.context_group is not None:
            raise ValueError("context_group needs a graph break; use fullgraph=False")
        targets = batch.targets
        entries: Any = None
        for name, values in batches.flexible(batch).items():
            if not batches.is_per_token(batch, name, values):
                length = values.shape[0]
                entries = length if entries is None else torch.sym_min(entries, length)
        index = live_tokens(targets, batch.mask, batch.seq_ids, entries)
        self.batch, self.objective, self.dtype, self.dropped = batch, objective, dtype, None
        self.live = _Live(targets.shape, targets.device, index)
        self._sequences = None
        if batch.seq_ids is not None:
            self._sequences = _Sequences(self.live.take(batch.seq_ids).long(), None)
        elif targets.dim() == 2:
            self._sequences = _Sequences(index // targets.shape[1], targets.shape[0])

    @property
    def sequences(self) -> Sequences | None:
        return self._sequences

    @property
    def columns(self) -> evaluate.Columns:
        return self._gather_columns()

    def _check_entries(self, name: str, values: Tensor, sequences: Sequences) -> None:
        """`live_tokens` has."""
