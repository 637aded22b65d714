"""A loss of contiguous `[B, T + 1, V]` logits in two large kernels, with no wait between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._first_order import first_order
from policyhead._head import backend as backends
from policyhead._head import softmax
from policyhead._loss import evaluate
from policyhead._operands import LogitRows, Slopes, Sums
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

        with backends.working_on(logits.device):
            return cls(*score_rows(logits, ids, mask, scale))

    @property
    def table(self) -> Tensor:
        """`[6, B, T]`: scales, the four `Sums`, and 1 where live."""
        return self.floats[:, :, :-1]

    def faulty(self) -> bool:
        """Whether an id or the mask may be wrong. The call's one host sync."""
        return bool(self.floats[2].isnan().any())


@dataclass(frozen=True)
class _WithSlopes:
    """The loss's results, then `[differentiable, 2, B, T]`: each one's `Slopes`."""

    loss: Loss

    def __call__(self, table: Tensor) -> list[Tensor]:
        scales, shift, gap, others, moment, live, *inputs = table
        sums = Sums(shift, gap, others, moment)
        scores = softmax.Scores(softmax.scores(sums, False)[0].requires_grad_())
        with torch.enable_grad(), evaluate.private_graph():
            results = self.loss(scores.logp, live != 0, inputs)
            totals = [result.sum() for result in results[: self.loss.differentiable]]
        grads = torch.stack([evaluate.differentiate(total, scores).logp for total in totals])
        constant, _, target = softmax.slopes(sums, scales, softmax.Upstream(grads, None))
        return [*(result.detach() for result in results), torch.stack([constant, target], 1)]


class Fused(torch.autograd.Function):
    """Takes the call's `check`, which raises for wrong values, and returns the loss's results."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        scored: Scored,
        loss: Loss,
        inputs: Sequence[Tensor],
        overwrite: bool,
        check: Callable[[], None],
    ) -> tuple[Tensor, ...]:
        with backends.working_on(logits.device):
            *results, slopes = _replay.call(_WithSlopes(loss), scored.table, inputs)
        ctx.overwrite, ctx.check = overwrite, check
        ctx.save_for_backward(logits, slopes, *scored)
        ctx.mark_non_differentiable(*results[loss.differentiable :])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, slopes, integers, floats = ctx.saved_tensors
        terms = [slopes[i] * grad for i, grad in enumerate(grads) if grad is not None]
        if not terms:
            return (None,) * 6
        constant, target = F.pad(sum(terms[1:], terms[0]), (0, 1)).unbind()
        places, targets, slots = integers.unbind()
        out, vocab = logits.detach() if ctx.overwrite else torch.empty_like(logits), logits.shape[2]
        # `floats` starts with the scales, and the kernel reads every vector as flat.
        rows = LogitRows(logits.view(-1, vocab), places, targets, floats)
        with backends.working_on(logits.device):
            backends.create("triton", 0).logit_grads(
                rows, floats[1], Slopes(constant, None, target), slots, out.view(-1, vocab), places
            )
        if ctx.overwrite:  # a kernel's writes are invisible to autograd
            torch.autograd.graph.increment_version(logits)
        if Scored(integers, floats).faulty():  # only now, when the GPU has its last large kernel
            ctx.check()
        return out, *(None,) * 5
