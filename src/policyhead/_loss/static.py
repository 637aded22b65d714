"""The fixed-shape path: a loss of padded logits, with no wait for the device between its kernels.

The usual path counts the live tokens first, and sizes everything by that count. Here every tensor
keeps its `[B, T]` shape. One kernel scores all positions and reads the mask itself, the objective
and its derivative replay as one CUDA graph, and one more kernel writes the gradient. The price is
that a wrong id is found late: under autograd, it raises in the backward.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._head import softmax
from policyhead._loss.batch import Sequences
from policyhead._loss.objective import Objective, Terms, terms_of
from policyhead._loss.tokens import objective_grad, private_graph, tokens_of
from policyhead._runtime import graphs
from policyhead._runtime.live import AsyncScalar
from policyhead._runtime.operands import SoftmaxStats
from policyhead._runtime.torch_modes import first_order, without_autocast, working_on


class PaddedLoss(Protocol):
    """Hashable and pure. Each of its first `differentiable` results is a scalar, or is `[B, T]`
    and depends on each token's own logp alone.
    """

    @property
    def differentiable(self) -> int: ...

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """All are `[B, T]`. Where masked, `logp` is 0 and `inputs` may hold anything."""


class _RowSequences(Sequences):
    """Each row is a sequence. What is summed must be 0 where masked."""

    def __init__(self, live: Tensor) -> None:
        self._live = live

    def _across(self, values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True).expand(self._live.shape).reshape(-1)

    @cached_property
    def lengths(self) -> Tensor:
        return self._across(self._live).clamp(min=1)

    def sum(self, values: Tensor) -> Tensor:
        return self._across(values.view(self._live.shape))


def padded_terms(
    objective: Objective, logp: Tensor, live: Tensor, fields: Mapping[str, Tensor]
) -> Terms:
    """The objective on every position, flat. `fields` are `[B, T]`, under their names in `Batch`.

    A masked token gets a weight of 1 and 0 for the rest. That suits only an objective under which
    such a token has terms of 0 and adds nothing to its sequence's sums.
    """
    given = {
        name: x.where(live, float(name == "policy_weights")).reshape(-1)
        for name, x in fields.items()
    }
    outputs = softmax.RowOutputs(logp.reshape(-1))
    tokens = tokens_of(outputs, given, {}, _RowSequences(live), "local")
    with without_autocast(logp.device):
        return terms_of(objective.fn, tokens)


def _has_faults(stats: SoftmaxStats) -> Tensor:
    """The first kernel marks a live position whose id or mask is wrong with a NaN."""
    return stats.target_exponent.isnan().any()


class StaticScores(NamedTuple):
    """What the first kernel found, by position; see `score_positions`."""

    integers: Tensor
    floats: Tensor

    @classmethod
    def of(
        cls, logits: Tensor, ids: Tensor, mask: Tensor | None, scale: float
    ) -> "StaticScores | None":
        """Start that kernel on `[B, T + 1, V]` logits, or give None if this path cannot run."""
        on_triton = backends.choose("auto", logits.device, logits.dtype) == "triton"
        if not (on_triton and logits.is_contiguous() and ids.numel()):
            return None
        from policyhead._backends.triton import score_positions

        with working_on(logits.device):
            return cls(*score_positions(logits, ids, mask, scale))

    @property
    def table(self) -> Tensor:
        """`[6, B, T]`: scales, the four `SoftmaxStats`, and 1 where live."""
        return self.floats[:, :, :-1]

    def logp(self, check: Callable[[], None]) -> Tensor:
        """With no graph. If an id or the mask may be wrong, `check` is called to say how."""
        stats = SoftmaxStats(*self.table[1:5].unbind())
        logp = softmax.outputs(stats, False).logp
        if _has_faults(stats):  # the call's one host sync
            check()
        return logp


@dataclass(frozen=True)
class _WithDerivatives:
    """All the small work of a call, as one function that a CUDA graph can replay.

    It returns whether an id or the mask is wrong; then the loss's results; and then, for each
    differentiable one, the `[B, T, 2]` coefficients of its gradient for the logits.
    """

    loss: PaddedLoss

    def __call__(self, table: Tensor) -> list[Tensor]:
        scales, stats, (live, *inputs) = table[0], SoftmaxStats(*table[1:5]), table[5:]
        outputs = softmax.RowOutputs(softmax.outputs(stats, False).logp.requires_grad_())
        with torch.enable_grad(), private_graph():
            results = self.loss(outputs.logp, live != 0, inputs)
            totals = [result.sum() for result in results[: self.loss.differentiable]]
        grads = torch.stack([objective_grad(total, outputs).logp for total in totals])
        constant, _, target = softmax.logit_grad_coefs(stats, scales, softmax.RowGrads(grads, None))
        coefs = torch.stack([constant, target], -1)
        return [_has_faults(stats), *(result.detach() for result in results), *coefs]


class StaticLoss(torch.autograd.Function):
    """`check` raises for wrong values: in the forward, or with `defer` in the backward."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        scored: StaticScores,
        loss: PaddedLoss,
        inputs: Sequence[Tensor],
        overwrite: bool,
        check: Callable[[], None],
        defer: bool,
    ) -> tuple[Tensor, ...]:
        with working_on(logits.device):
            fault, *rest = graphs.call(_WithDerivatives(loss), scored.table, inputs)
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
        from policyhead._backends.triton import write_position_grads

        logits, integers, floats, *coefs = ctx.saved_tensors
        terms = [(each, grad) for each, grad in zip(coefs, grads, strict=False) if grad is not None]
        if not terms:
            return (None,) * 7
        if len(terms) > 1:
            parts = [each[:, : logits.shape[1] - 1] * grad[..., None] for each, grad in terms]
            terms = [(torch.stack(parts).sum(0), floats.new_ones(()))]
        out = logits.detach() if ctx.overwrite else torch.empty_like(logits)
        with working_on(logits.device):
            write_position_grads(logits, (integers, floats), *terms[0], out)
        if ctx.overwrite:  # a kernel's writes are invisible to autograd
            torch.autograd.graph.increment_version(logits)
        if ctx.fault.wait():  # only now, when the GPU has its last large kernel
            ctx.check()
        return out, *(None,) * 6
