"""The exact divergence from a teacher over the whole vocabulary, and a head's most likely ids.

These need a row's logits side by side, so here a chunk of them is stored, in fp32. Two bf16
matrices would cancel as the student nears its teacher. A chunk takes four matmuls: the logits of
both models, d hidden and d weight. The gradients of logp and the entropy ride in the same four.

Derivation. Let p be the student, q the teacher, and m = beta * q + (1 - beta) * p. For two
distributions a and b,

    KL(a || b) = sum of a * log(a / b) - a + b

since the added terms sum to 0. In this form no term is negative, so nothing cancels in the sum,
and an error in a normaliser enters only squared. Each divergence's gradient for the student's final
logits is `u - p * sum(u)`, with

    reverse_kl   KL(p || q)                                     u = p * log(p / q)
    forward_kl   KL(q || p)                                     u = p - q
    jsd          beta KL(q || m) + (1 - beta) KL(p || m)        u = (1 - beta) * p * log(p / m)

The code multiplies p by the row's *centre*, `sum(u) / sum(p)`. On paper `sum(p)` is 1, and for the
forward KL `sum(u)` is 0. As computed they hold the rounding of the normalisers, which then cancels.

The kernels find a KL in the same read as the normalisers. Let a and b be the two models' odds
against the target, A and B their sums, and r = B / A. The same terms, taken on the odds, give

    KL = sum(a * log(a / b) - a + b) / A - (r - 1 - log r)

Both parts shrink with the square of the models' difference. Where they nearly cancel all the same,
because the models differ at the target alone, the row is read again with its normalisers known.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import multiply, padded_width, size, spans
from policyhead._backends.torch import transform_logits
from policyhead._head import backward, softmax
from policyhead._head.backward import Grads, LogitGrad, NonzeroRows
from policyhead._head.plan import SPARE_ROW_EVERY, Schedule
from policyhead._head.problem import HeadProblem, Operands
from policyhead._head.scorer import ForwardCache, Gradients
from policyhead._head.softmax import Differentiate, RowGrads, RowOutputs
from policyhead._runtime.operands import Comparison, Distribution, LogitRows, SoftmaxStats


class StoredLogits:
    """A buffer for one model's logits, a chunk of rows at a time."""

    def __init__(self, operands: Operands, height: int, spare_rows: int = 0) -> None:
        """The spare rows come first in `memory`."""
        self.operands, self.spare_rows, vocab = operands, spare_rows, operands.shape.vocab
        self.memory = operands.accumulators(spare_rows + height, padded_width(vocab))
        self.buffer = self.memory[spare_rows:, :vocab]
        self.places = torch.arange(height, device=operands.device)

    def compute(self, rows: slice) -> LogitRows:
        operands, vocab, backend = self.operands, self.operands.vocab, self.operands.backend
        (hidden, targets, scales), logits = operands.tokens(rows), self.buffer[: size(rows)]
        multiply(hidden, vocab.weight.T, logits, backend.spare_bytes)
        if vocab.bias is not None or vocab.cap is not None or vocab.rounded:
            for part in spans(len(logits), max(1, backend.spare_bytes // logits[0].nbytes)):
                transform_logits(logits[part], vocab.bias, vocab, derivative=False)
        return LogitRows(logits, self.places[: len(logits)], targets, scales)


def _normalised(rows: LogitRows, stats: SoftmaxStats) -> Distribution:
    return Distribution(rows.logits, stats.shift, rows.scales, softmax.log_total(stats))


class _Compared(NamedTuple):
    """One chunk of both models' logits, and what its backward needs."""

    outputs: RowOutputs
    comparison: Comparison
    stats: SoftmaxStats  # the student's
    centres: Tensor


class _Pair:
    """The student and its teacher, on one chunk after another."""

    def __init__(self, operands: Operands, height: int) -> None:
        assert operands.teacher is not None
        assert operands.problem.divergence is not None
        self.problem, self.divergence = operands.problem, operands.problem.divergence
        self.student = StoredLogits(operands, height, spare_rows=-(-height // SPARE_ROW_EVERY))
        self.teacher = StoredLogits(operands.teacher, height)

    def compare(self, rows: slice) -> _Compared:
        """It holds until the next call, which writes over the logits."""
        backend, how = self.problem.backend, self.divergence
        student, teacher = self.student.compute(rows), self.teacher.compute(rows)
        stats, theirs, sums = backend.paired_stats(student, teacher, how, self.problem.entropy)
        comparison = Comparison(_normalised(student, stats), _normalised(teacher, theirs), how)
        values, centres = backend.divergence(comparison, sums)
        outputs = softmax.outputs(stats, self.problem.entropy)._replace(divergence=values)
        return _Compared(outputs, comparison, stats, centres)

    def logit_grad(self, rows: slice, chunk: _Compared, grads: RowOutputs) -> LogitGrad:
        """It takes the place of the student's logits, so that a chunk can have more rows.

        Each launch writes only over the spare rows, and over rows that an earlier one has read.
        """
        problem, scales = self.problem, chunk.comparison.student.scales
        coefs = softmax.logit_grad_coefs(chunk.stats, scales, RowGrads(grads.logp, grads.entropy))
        weights = scales * (0 if grads.divergence is None else grads.divergence)
        memory, targets, done = self.student.memory, problem.targets[rows], 0
        out = memory.view(problem.shape.odds_dtype).view(-1, memory.shape[1])
        rows_in_one = len(out) // len(memory)
        out = out[: size(rows), : problem.shape.vocab]
        while done < len(out):
            part = slice(done, (self.student.spare_rows + done) * rows_in_one)
            problem.backend.divergence_grads(
                chunk.comparison.part(part), targets[part], coefs.part(part), weights[part],
                chunk.centres[part], problem.cap, out[part],
            )  # fmt: skip
            done = part.stop
        return LogitGrad(out, None, rows)


def single_pass(operands: Operands, schedule: Schedule, differentiate: Differentiate) -> Grads:
    """`execute.single_pass` with a teacher."""
    pair = _Pair(operands, schedule.height)
    grads = backward.new_grads(operands, operands.problem.scales.dtype)
    for rows in schedule.chunks:
        chunk = pair.compare(rows)
        grad = pair.logit_grad(rows, chunk, differentiate(rows, chunk.outputs))
        # With a teacher, rows with no gradient are too rare to be worth the host's wait.
        backward.accumulate(operands, grad, NonzeroRows(operands, None, rows), grads)
    return grads


class TeacherScorer:
    """For a loss that is not known until the backward, which forms both models' logits again."""

    def __init__(self, problem: HeadProblem, schedule: Schedule, *inputs: Tensor) -> None:
        self.operands, self.schedule = Operands(problem, *inputs), schedule

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        pair = _Pair(self.operands, self.schedule.height)
        parts = [pair.compare(rows).outputs for rows in self.schedule.chunks]
        return RowOutputs.joined(parts), ForwardCache()

    def backward(self, cache: ForwardCache, grads: RowOutputs) -> Gradients:
        return single_pass(
            self.operands, self.schedule, lambda rows, _: grads.map(lambda x: x[rows])
        )


def top_k(operands: Operands, schedule: Schedule, k: int) -> tuple[Tensor, Tensor]:
    """Each live row's `k` most likely ids and their log-probabilities. A banned id becomes -1."""
    n, stored = len(operands.problem.live), StoredLogits(operands, schedule.height)
    logp = operands.accumulators(n, k)
    ids = torch.empty_like(logp, dtype=torch.int64)
    for rows in schedule.chunks:
        given = stored.compute(rows)
        distribution = _normalised(given, operands.backend.logit_stats(given, False))
        logits, ids[rows] = distribution.logits.topk(k)
        logp[rows] = distribution._replace(logits=logits).logp(slice(None), slice(None))
    return ids.masked_fill_(logp == -torch.inf, -1), logp
