"""A loss of contiguous `[B, T + 1, V]` logits in two large kernels, with no wait between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from policyhead._head import softmax
from policyhead._loss import early
from policyhead._runtime.live import AsyncScalar
from policyhead._runtime.operands import SoftmaxStats
from policyhead._runtime.torch_modes import first_order, working_on
from policyhead.compat import _replay


class Loss(Protocol):
    """Hashable and pure. Each of its first `differentiable` results is a scalar, or is `[B, T]`
    and depends on each token's own logp alone.
    """

    @property
    def differentiable(self) -> int: ...

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All are `[B, T]`. Where masked, `logp` is 0 and `inputs` may hold anything."""


class Scored(NamedTuple):
    """What the first kernel found, by position."""

    integers: Tensor
    floats: Tensor

    @classmethod
    def of(cls, logits: Tensor, ids: Tensor, mask: Tensor | None, scale: float) -> "Scored":
        from policyhead._kernels.completions import score_rows

        with working_on(logits.device):
            return cls(*score_rows(logits, ids, mask, scale))

    @property
    def table(self) -> Tensor:
        """`[6, B, T]`: scales, the four `SoftmaxStats`, and 1 where live."""
        return self.floats[:, :, :-1]


def faulty(sums: SoftmaxStats) -> Tensor:
    """Whether an id or the mask may be wrong."""
    return sums.gap.isnan().any()


@dataclass(frozen=True)
class _WithSlopes:
    """Whether it is faulty; the loss's results; and `[B, T, 2]` slopes for each of the first."""

    loss: Loss

    def __call__(self, table: Tensor) -> list[Tensor]:
        scales, shift, gap, others, moment, live, *inputs = table
        sums = SoftmaxStats(shift, gap, others, moment)
        scores = softmax.Scores(softmax.scores(sums, False)[0].requires_grad_())
        with torch.enable_grad(), early.private_graph():
            results = self.loss(scores.logp, live != 0, inputs)
            totals = [result.sum() for result in results[: self.loss.differentiable]]
        grads = torch.stack([early.differentiate(total, scores).logp for total in totals])
        constant, _, target = softmax.slopes(sums, scales, softmax.Upstream(grads, None))
        slopes = torch.stack([constant, target], -1)
        return [faulty(sums), *(result.detach() for result in results), *slopes]


class Fused(torch.autograd.Function):
    """`check` raises for wrong values: in the forward, or with `defer` in the backward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        scored: Scored,
        loss: Loss,
        inputs: Sequence[Tensor],
        overwrite: bool,
        check: Callable[[], None],
        defer: bool,
    ) -> tuple[Tensor, ...]:
        with working_on(logits.device):
            fault, *rest = _replay.call(_WithSlopes(loss), scored.table, inputs)
            ctx.overwrite, ctx.check, ctx.fault = overwrite, check, AsyncScalar(fault)
        if not defer and ctx.fault.wait():
            check()
        results = rest[: -loss.differentiable]
        ctx.save_for_backward(logits, *scored, *rest[-loss.differentiable :])
        ctx.mark_non_differentiable(*results[loss.differentiable :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        from policyhead._kernels.completions import write_grads

        logits, integers, floats, *slopes = ctx.saved_tensors
        terms = [
            (each, grad) for each, grad in zip(slopes, grads, strict=False) if grad is not None
        ]
        if not terms:
            return (None,) * 7
        if len(terms) > 1:
            parts = [each[:, : logits.shape[1] - 1] * grad[..., None] for each, grad in terms]
            terms = [(torch.stack(parts).sum(0), floats.new_ones(()))]
        out = logits.detach() if ctx.overwrite else torch.empty_like(logits)
        with working_on(logits.device):
            write_grads(logits, (integers, floats), *terms[0], out)
        if ctx.overwrite:  # a kernel's writes are invisible to autograd
            torch.autograd.graph.increment_version(logits)
        if ctx.fault.wait():  # only now, when the GPU has its last large kernel
            ctx.check()
        return out, *(None,) * 6
