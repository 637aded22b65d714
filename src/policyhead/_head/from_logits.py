"""Logits that exist already as a `scoring.Source`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._backends.matmul import as_rows
from policyhead._head import listed, plan, request, softmax
from policyhead._head.records import Compute
from policyhead._head.request import Query, Request
from policyhead._head.scoring import Gradients, Swept
from policyhead._head.softmax import Entries, Upstream
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex
from policyhead._runtime.operands import LogitRows
from policyhead._runtime.torch_modes import working_on


def check_shapes(logits: Tensor, query: Query, compute: Compute) -> None:
    query.check_shapes("logits", checks.floats("logits", logits))
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one column, got {tuple(logits.shape)}")
    request.check_rounding(compute.round_logits, logits.dtype)
    plan.require_workspace(compute.workspace_bytes, 256)


def prepare(
    logits: Tensor, query: Query, compute: Compute
) -> tuple[LiveIndex, Callable[[Tensor], "LogitSource"]]:
    spare = plan.limits_for(logits.device).spare
    name = backends.choose(compute.backend, logits.device, logits.dtype)
    backend = backends.create(name, min(spare, compute.workspace_bytes or spare))
    device_checks = DeviceChecks.of(query.targets, query.mask)
    query.check_values(device_checks, logits.shape[-1], backend)
    with working_on(logits.device):
        live = device_checks.sync()
    checked = query.request(live, backend, checks.accum_dtype(logits.dtype))
    return live, functools.partial(LogitSource, checked, compute.overwrite_logits)


def _rows_are_distinct(logits: Tensor) -> bool:
    """Whether each row is contiguous and shares no memory with another."""
    reach = logits.shape[-1]
    for stride, length in sorted(zip(logits.stride()[:-1], logits.shape[:-1], strict=True)):
        if length > 1:
            if stride < reach:
                return False
            reach += stride * (length - 1)
    return logits.stride(-1) == 1


class LogitSource:
    offset = None

    def __init__(self, request: Request, overwrite: bool, logits: Tensor) -> None:
        self.request, self.overwrite, self.logits = request, overwrite, logits
        matrix = as_rows(logits.detach(), request.live.index)
        self.rows = LogitRows(*matrix, request.targets, request.scales)

    def sweep(self) -> Swept:
        return Swept(self.request.backend.logit_sums(self.rows, self.request.entropy))

    def pick(self, ids: Tensor) -> tuple[Tensor, None]:
        picked = self.rows.logits[self.rows.places[:, None], ids.clamp(min=0)]
        return picked.to(self.rows.scales.dtype).masked_fill_(ids < 0, 0.0), None

    def _output(self) -> Tensor:
        if self.overwrite and _rows_are_distinct(self.logits):
            # A kernel's writes are invisible to autograd, and other users of the logits must know.
            torch.autograd.graph.increment_version(self.logits)
            return self.logits.detach()
        return self.logits.new_empty(self.logits.shape)

    def dense(self, swept: Swept, upstream: Upstream, again: bool) -> Gradients:
        live, grad, sums = self.request.live, self._output(), swept.sums
        positions = slots = live.index
        if not live.dense:
            positions = torch.arange(live.shape.numel(), device=grad.device)
            slots = torch.full_like(positions, -1).index_copy_(
                0, live.index, positions[: len(live)]
            )
        slopes = softmax.slopes(sums, self.rows.scales, upstream)
        out = as_rows(grad, positions)
        self.request.backend.logit_grads(self.rows, sums.shift, slopes, slots, *out)
        if upstream.entries is not None:
            upstream.entries.write(*as_rows(grad, live.index))
        return (grad,)

    def sparse(self, entries: Entries) -> Gradients:
        grad = self._output().zero_()
        listed.merged(entries)[0].write(*as_rows(grad, self.request.live.index))
        return (grad,)

    def zeros(self) -> Gradients:
        return (self._output().zero_(),)

    def finish(self, gradients: Gradients) -> Gradients:
        return gradients
