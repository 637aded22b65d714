"""A batch's live tokens under `torch.compile(fullgraph=True)`, where their number is a symbol."""

from typing import Any

import torch
from torch import Tensor

from policyhead._loss import batch as batches
from policyhead._loss import tokens
from policyhead._loss.batch import Batch, Sequences
from policyhead._loss.objective import Objective
from policyhead._loss.tokens import TokenBatch
from policyhead._loss.values import CheckedFields, checked_fields
from policyhead._runtime.live import LiveIndex

_READS_VALUES = (torch.Tag.cudagraph_unsafe,)
_FIELDS = ", ".join(f"Tensor? {name}" for name in CheckedFields._fields)


@torch.library.custom_op(
    "policyhead::live_tokens",
    mutates_args=(),
    schema=f"(SymInt? entries, ScalarType dtype, {_FIELDS}) -> Tensor",
    tags=_READS_VALUES,
)
def live_tokens(entries: int | None, dtype: torch.dtype, *fields: Any) -> Tensor:
    """Their flat positions. `entries` is the length of the shortest per-sequence tensor."""
    live = CheckedFields(*fields).device_checks(dtype).sync()
    if entries is not None:
        tokens.check_entries("a per-sequence tensor", entries, live.sequence_count or 0)
    return live.positions.clone()


@live_tokens.register_fake
def _(entries: int | None, dtype: torch.dtype, targets: Tensor, *rest: Tensor | None) -> Tensor:
    return targets.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


@torch.library.custom_op("policyhead::sequence_sum", mutates_args=(), tags=_READS_VALUES)
def sequence_sum(values: Tensor, ids: Tensor, count: int | None) -> Tensor:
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


class _TracedSequences(Sequences):
    """Its sums are one op, since they depend on values. A graph never cuts its tokens."""

    def part(self, rows: slice) -> Sequences:
        return self

    @property
    def lengths(self) -> Tensor:
        return self.sum(torch.ones_like(self.ids))

    def sum(self, values: Tensor) -> Tensor:
        return sequence_sum(values, self.ids, self.count)


def token_batch(batch: Batch, objective: Objective, dtype: torch.dtype) -> TokenBatch:
    if batch.context_group is not None:
        raise ValueError("context_group needs a graph break; use fullgraph=False")
    entries: Any = None
    for values in batches.per_sequence(batch).values():
        entries = values.shape[0] if entries is None else torch.sym_min(entries, values.shape[0])
    positions = live_tokens(entries, dtype, *checked_fields(batch))
    live = LiveIndex(batch.targets.shape, batch.targets.device, positions)
    return TokenBatch(batch, objective, live, dtype, _TracedSequences)
