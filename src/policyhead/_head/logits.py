"""The scorer of logits that exist already. It reads them in place, whatever their strides."""

import torch
from torch import Tensor

from policyhead._backends.matmul import as_rows
from policyhead._head import softmax
from policyhead._head.problem import HeadProblem
from policyhead._head.scorer import ForwardCache, Gradients, VocabScorer
from policyhead._head.softmax import RowGrads, RowOutputs, SparseLogitGrad
from policyhead._runtime.operands import LogitRows


def _rows_are_distinct(logits: Tensor) -> bool:
    """Whether each row is contiguous and shares no memory with another."""
    reach = logits.shape[-1]
    for stride, length in sorted(zip(logits.stride()[:-1], logits.shape[:-1], strict=True)):
        if length > 1:
            if stride < reach:
                return False
            reach += stride * (length - 1)
    return logits.stride(-1) == 1


class LogitScorer(VocabScorer):
    def __init__(self, problem: HeadProblem, logits: Tensor) -> None:
        self.problem, self.logits, self.scales = problem, logits, problem.scales
        matrix = as_rows(logits.detach(), problem.live.positions)
        self.rows = LogitRows(*matrix, problem.targets, problem.scales)

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        stats = self.problem.backend.logit_stats(self.rows, self.problem.entropy)
        return softmax.outputs(stats, self.problem.entropy), ForwardCache(*stats)

    def gather_logits(self, ids: Tensor) -> tuple[Tensor, None]:
        picked = self.rows.logits[self.rows.places[:, None], ids.clamp(min=0)]
        return picked.to(self.scales.dtype).masked_fill_(ids < 0, 0.0), None

    def _new_grad(self) -> Tensor:
        if self.problem.overwrite_logits and _rows_are_distinct(self.logits):
            # A kernel's writes are invisible to autograd, and other users of the logits must know.
            torch.autograd.graph.increment_version(self.logits)
            return self.logits.detach()
        return self.logits.new_empty(self.logits.shape)

    def input_grads(
        self, cache: ForwardCache, dense: RowGrads | None, sparse: SparseLogitGrad | None
    ) -> Gradients:
        live, grad = self.problem.live, self._new_grad()
        if dense is None:
            grad.zero_()
            entries = None if sparse is None else sparse.merged()[0]
        else:
            dense = cache.with_entries(dense, sparse, self.problem.targets, self.scales)
            self._write_dense(grad, cache, dense)
            entries = dense.entries
        if entries is not None:
            entries.write(*as_rows(grad, live.positions))
        return (grad,)

    def _write_dense(self, grad: Tensor, cache: ForwardCache, dense: RowGrads) -> None:
        """One launch writes every position: a live one its row's gradient, and the others zeros."""
        live = self.problem.live
        positions = rows = live.positions
        if not live.dense:
            positions = torch.arange(live.shape.numel(), device=grad.device)
            rows = torch.full_like(positions, -1).index_copy_(0, rows, positions[: len(live)])
        coefs = softmax.logit_grad_coefs(cache.stats, self.scales, dense)
        self.problem.backend.logit_grads(
            self.rows, cache.shift, coefs, rows, *as_rows(grad, positions)
        )
