"""Hidden states and a head as a `scoring.Source`."""

import torch
from torch import Tensor

from policyhead._backends.matmul import padded_empty, spans
from policyhead._head import shards, stored, two_pass
from policyhead._head.job import Job, Operands
from policyhead._head.scoring import Gradients, Swept
from policyhead._head.softmax import Entries, Upstream


class HiddenSource:
    def __init__(self, job: Job, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.request = self.job = job
        self.operands = Operands(job, hidden, weight, bias)
        self.offset: Tensor | None = None
        projection = self.operands.projection
        if job.shard is not None and job.vocab and job.cap is None and projection.bias is not None:
            bias, self.offset = shards.lifted(projection.bias, job.scales.dtype)
            self.operands.projection = projection._replace(bias=bias)

    def sweep(self) -> Swept:
        return two_pass.forward(self.operands)

    def pick(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        operands, job = self.operands, self.job
        logits = operands.accumulators(*ids.shape)
        slopes = None if job.cap is None else torch.empty_like(logits)
        for rows in spans(len(ids), job.plan.scoring_rows()):
            job.backend.pick(
                operands.rows(rows).hidden, operands.projection, ids[rows], logits[rows],
                None if slopes is None else slopes[rows],
            )  # fmt: skip
        if self.offset is not None:
            logits += self.offset.where(ids >= 0, 0.0)
        return logits, slopes

    def dense(self, swept: Swept, upstream: Upstream, again: bool) -> Gradients:
        if swept.odds is not None:
            odds = swept.odds.data  # we restore what we overwrite, so autograd need not object
            if odds.stride(0) % 8 or odds.stride(1) != 1:  # `save_on_cpu` drops the rows' padding
                odds = padded_empty(len(odds), odds.shape[1], odds.dtype, odds.device).copy_(odds)
            swept = swept._replace(odds=odds)
            if again:
                two_pass.refill(self.operands, odds)
        return two_pass.backward(self.operands, swept, upstream)

    def sparse(self, entries: Entries) -> Gradients:
        """Each gradient is a weighted sum of gathered rows, so no other row is read."""
        operands, job = self.operands, self.job
        grads, sum_rows = stored.new_grads(operands, operands.weight.dtype), job.backend.sum_rows
        (n, width), device = entries.ids.shape, operands.device
        ids, values = entries.ids.flatten(), entries.values.flatten()
        if grads.hidden is not None:
            starts = torch.arange(0, (n + 1) * width, width, device=device)
            flat = grads.hidden.view(-1, operands.width)
            sum_rows(operands.projection.weight, ids, values, starts, flat, job.live.index)
        if job.wanted.head:
            ids, order = ids.sort(stable=True)
            every_id = torch.arange(job.vocab + 1, dtype=ids.dtype, device=device)
            starts, values, rows = torch.searchsorted(ids, every_id), values[order], order // width
            if grads.weight is not None:
                matrix, places = operands.hidden_rows
                sum_rows(matrix, places[rows], values, starts, grads.weight)
            if grads.bias is not None:
                sum_rows(values.new_ones(n, 1), rows, values, starts, grads.bias[:, None])
        return grads

    def zeros(self) -> Gradients:
        return stored.zero_grads(self.operands)

    def finish(self, gradients: Gradients) -> Gradients:
        hidden, *head = gradients
        if hidden is not None and self.job.shard is not None:
            hidden = self.job.shard.summed(hidden).to(self.operands.hidden.dtype)
        return hidden, *head
