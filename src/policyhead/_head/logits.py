"""`token_logprobs`: log-probabilities from logits that exist already."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager
from policyhead._first_order import first_order
from policyhead._head import backend as backends
from policyhead._head import plan, request, softmax
from policyhead._head.matrices import as_rows
from policyhead._head.records import Compute, LogProbs, checked_compute, spread
from policyhead._live import Census, Live
from policyhead._operands import LogitRows, Sums


class _Job(NamedTuple):
    live: Live
    targets: Tensor
    scales: Tensor
    entropy: bool
    overwrite: bool
    backend: backends.Backend

    def rows(self, logits: Tensor) -> LogitRows:
        return LogitRows(*as_rows(logits.detach(), self.live.index), self.targets, self.scales)


def _rows_are_distinct(logits: Tensor) -> bool:
    """Whether each row is contiguous and shares no memory with another."""
    reach = logits.shape[-1]
    for stride, length in sorted(zip(logits.stride()[:-1], logits.shape[:-1], strict=True)):
        if length > 1:
            if stride < reach:
                return False
            reach += stride * (length - 1)
    return logits.stride(-1) == 1


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        with backends.working_on(logits.device):
            sums = Sums(*job.scales.new_empty(4, 0))
            if len(job.live):
                sums = job.backend.logit_sums(job.rows(logits), job.entropy)
            ctx.job = job
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(logits, *sums)
            return softmax.scores(sums, job.entropy)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, logp_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[None, Tensor]:
        job: _Job = ctx.job
        logits, *vectors = ctx.saved_tensors
        if job.overwrite and _rows_are_distinct(logits):
            grad = logits.detach()
            # A kernel's writes are invisible to autograd, and other users of the logits must know.
            torch.autograd.graph.increment_version(logits)
        else:
            grad = logits.new_empty(logits.shape)
        if not len(job.live):
            return None, grad.zero_()
        with backends.working_on(logits.device):
            sums = Sums(*vectors)
            upstream = softmax.Upstream.of(logp_grad, entropy_grad, sums)
            positions = torch.arange(job.live.shape.numel(), device=logits.device)
            slots = torch.where(upstream.active(), positions[: len(job.live)], -1)
            if not job.live.dense:
                slots = torch.full_like(positions, -1).index_copy_(0, job.live.index, slots)
            slopes = softmax.slopes(sums, job.scales, upstream)
            out, out_rows = as_rows(grad, positions)
            job.backend.logit_grads(job.rows(logits), sums.shift, slopes, slots, out, out_rows)
        return None, grad


@eager
def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    compute: Compute | None = None,
) -> LogProbs:
    """`log_softmax(logits / temperature)` at `targets`, with no copy of the logits.

    Args:
        logits: `[..., V]`, with any strides. Row t scores `targets[t]`. Entries may be -inf.
        targets: `[...]` token ids.
        mask: `[...]`, 1 where a token counts. None means `targets != -100`.
        temperature: a number, or one per token.
        entropy: also return the entropy, which is differentiable too.
        compute: backend and memory settings. With `overwrite_logits`, the backward writes its
            gradient over the logits, unless their rows overlap or are not contiguous.

    Example:
        >>> token_logprobs(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), temperature=2.0).logp
        tensor([-0.3133])
    """
    _checks.floats("logits", logits)
    _checks.flag("entropy", entropy)
    request.check_targets(targets, "logits", logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one column, got {tuple(logits.shape)}")
    compute = checked_compute(compute)
    request.check_rounding(compute.round_logits, logits.dtype)
    plan.require_workspace(compute.workspace_bytes, 256)
    spare = plan.limits_for(logits.device).spare
    name = backends.choose(compute.backend, logits.device, logits.dtype)
    backend = backends.create(name, min(spare, compute.workspace_bytes or spare))
    census = Census.of(targets, mask)
    request.check_values(census, targets, logits.shape[-1], temperature)
    live = census.finish()
    scales = request.live_scales(live, 1.0, temperature, _checks.wide(logits.dtype))
    ids = request.live_targets(live, targets)
    job = _Job(live, ids, scales, entropy, compute.overwrite_logits, backend)
    return spread(live, *_Score.apply(job, logits))
