"""Runs a `Schedule` on hidden states: the loops over chunks, and how they reach autograd.

`HiddenScorer` serves a loss that is not known until the backward. `SinglePass` serves one that is:
it forms each chunk's gradients while that chunk's odds are still in memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from policyhead._backends.matmul import padded_empty, size, spans
from policyhead._head import backward, divergence, softmax
from policyhead._head.backward import Grads, LogitGrad, NonzeroRows
from policyhead._head.gathered import GatheredScorer
from policyhead._head.logits import LogitScorer
from policyhead._head.plan import Schedule
from policyhead._head.problem import HeadProblem, Operands
from policyhead._head.scorer import EmptyScorer, ForwardCache, Gradients, Score, Scorer, VocabScorer
from policyhead._head.sharded import ShardedScorer
from policyhead._head.softmax import Differentiate, RowGrads, RowOutputs, SparseLogitGrad
from policyhead._runtime.operands import SoftmaxStats
from policyhead._runtime.torch_modes import first_order, working_on


def compute_odds(operands: Operands, rows: slice, out: Tensor | None) -> SoftmaxStats:
    """The first matmul. With no `out`, the odds are only summed."""
    entropy = operands.problem.entropy
    return operands.backend.odds(operands.tokens(rows), operands.vocab, entropy, out)


def _gather_logits(operands: Operands, first: int, ids: Tensor) -> tuple[Tensor, Tensor | None]:
    """`VocabScorer.gather_logits` for the rows from `first` on."""
    logits = operands.accumulators(*ids.shape)
    softcap_grad = None if operands.problem.cap is None else torch.empty_like(logits)
    for part in spans(len(ids), operands.problem.budget.scoring_rows()):
        hidden = operands.tokens(slice(first + part.start, first + part.stop)).hidden
        grad_part = None if softcap_grad is None else softcap_grad[part]
        operands.backend.gather_logits(hidden, operands.vocab, ids[part], logits[part], grad_part)
    return logits, softcap_grad


class HiddenScorer(VocabScorer):
    def __init__(self, problem: HeadProblem, schedule: Schedule, *inputs: Any) -> None:
        assert schedule.kind in ("sums_only", "frozen_head", "kept_odds")
        self.problem, self.schedule, self.scales = problem, schedule, problem.scales
        self.operands = Operands(problem, *inputs)

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        operands, schedule, shape = self.operands, self.schedule, self.problem.shape
        frozen, odds, jacobian, parts = schedule.kind == "frozen_head", None, None, []
        if frozen or schedule.early_jacobian:
            jacobian = operands.accumulators(len(self.scales), shape.width)
        if frozen or schedule.kind == "kept_odds":
            odds = padded_empty(
                size(schedule.chunks[0]), shape.vocab, shape.odds_dtype, operands.device
            )
        for rows in schedule.chunks:
            out = odds[: size(rows)] if odds is not None and (frozen or not rows.start) else None
            parts.append(compute_odds(operands, rows, out))
            if jacobian is not None and out is not None:
                operands.multiply(out, operands.vocab.weight, jacobian[rows])
        stats = SoftmaxStats.joined(parts)
        cache = ForwardCache(*stats, None if frozen else odds, jacobian)
        return softmax.outputs(stats, self.problem.entropy), cache

    def gather_logits(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        return _gather_logits(self.operands, 0, ids)

    def input_grads(
        self, cache: ForwardCache, dense: RowGrads | None, sparse: SparseLogitGrad | None
    ) -> Gradients:
        operands = self.operands
        if dense is None and sparse is not None:
            return backward.sparse_backward(operands, sparse)
        if dense is None:
            grads = backward.new_grads(operands, operands.weight.dtype)
            return grads._replace(weight=None if grads.weight is None else grads.weight.zero_())
        if cache.odds is not None:
            odds = cache.odds.data  # a second backward restores them, so autograd need not object
            if odds.stride(0) % 8 or odds.stride(1) != 1:  # `save_on_cpu` drops the rows' padding
                odds = padded_empty(len(odds), odds.shape[1], odds.dtype, odds.device).copy_(odds)
            if cache.consumed:
                compute_odds(operands, slice(0, len(odds)), odds)
            cache = cache._replace(odds=odds)
        dense = cache.with_entries(dense, sparse, self.problem.targets, self.scales)
        return backward.dense_backward(operands, cache, dense)


def scorer_for(problem: HeadProblem, schedule: Schedule | None, *inputs: Any) -> Scorer:
    """The scorer that follows `schedule`, inside whichever wrappers the problem needs."""
    backend, entropy, gathered = problem.backend, problem.entropy, problem.gathered
    if not len(problem.live):
        return EmptyScorer(_no_outputs(problem), inputs, problem.shape.needs_grad)
    scorer: VocabScorer
    if schedule is None:
        scorer = LogitScorer(problem, *inputs)
    elif schedule.kind == "stored_logits":
        return divergence.TeacherScorer(problem, schedule, *inputs)
    elif problem.shard is None:
        scorer = HiddenScorer(problem, schedule, *inputs)
    else:
        own, capped = functools.partial(HiddenScorer, problem, schedule), problem.cap is not None
        scorer = ShardedScorer(own, inputs, problem.shard, backend, entropy=entropy, capped=capped)
    return scorer if gathered is None else GatheredScorer(scorer, gathered, backend, entropy)


def _no_outputs(problem: HeadProblem) -> RowOutputs:
    new, ids = problem.scales.new_empty, problem.gathered
    extra = new(ids.absent_extras.shape) if ids is not None and ids.has_extra else None
    entropy, divergence = new(0) if problem.entropy else None, new(0) if problem.teacher else None
    return RowOutputs(new(0), entropy, extra, divergence)


def score(problem: HeadProblem, schedule: Schedule | None, inputs: tuple[Any, ...]) -> RowOutputs:
    """The head's outputs for the live rows, on the graph of `inputs`. Logits have no schedule."""
    return RowOutputs(*Score.apply(functools.partial(scorer_for, problem, schedule), *inputs))


class _Chunk(VocabScorer):
    """One chunk of the single pass. Its backward adds to the gradients of the whole call."""

    def __init__(
        self,
        operands: Operands,
        schedule: Schedule,
        rows: slice,
        odds: Tensor,
        ensure_grads: Callable[[], Grads],
    ) -> None:
        self.operands, self.schedule, self.rows = operands, schedule, rows
        self.odds, self.ensure_grads = odds[: size(rows)], ensure_grads
        self.scales = operands.problem.scales[rows]
        self.jacobian: Tensor | None = None

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        stats = compute_odds(self.operands, self.rows, self.odds)
        if self.schedule.early_jacobian and not self.rows.start:  # later, the host is a chunk ahead
            self.jacobian = backward.times_weight(self.operands, self.odds)
        self.ensure_grads()  # allocated and zeroed only now, when the GPU has work
        return softmax.outputs(stats, self.operands.problem.entropy), ForwardCache(*stats)

    def gather_logits(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        return _gather_logits(self.operands, self.rows.start, ids)

    def input_grads(
        self, cache: ForwardCache, dense: RowGrads | None, sparse: SparseLogitGrad | None
    ) -> Gradients:
        """Adds to the gradients of the whole call, which is all that the caller needs of it."""
        assert dense is not None  # only a support does without, and it never takes the single pass
        operands, rows, grads = self.operands, self.rows, self.ensure_grads()
        dense = cache.with_entries(dense, sparse, operands.problem.targets[rows], self.scales)
        nonzero = NonzeroRows(operands, dense, rows, matmuls=2 if self.jacobian is None else 1)
        grad = LogitGrad.from_odds(operands, self.odds, rows, cache.stats, dense)
        if self.jacobian is not None and grads.hidden is not None and grad.factors is not None:
            backward.put_hidden_grad(operands, self.jacobian, grad.factors, rows, grads.hidden)
            grads = grads._replace(hidden=None)
        self.jacobian = None
        overlap = self.schedule.overlap_columns
        backward.accumulate(operands, grad, nonzero, grads, overlap_columns=overlap)
        return grads


def single_pass(operands: Operands, schedule: Schedule, differentiate: Differentiate) -> Grads:
    """The gradients, with d bias and the d weight of several chunks still in their accumulators."""
    problem, shape = operands.problem, operands.shape
    if problem.teacher is not None:
        return divergence.single_pass(operands, schedule, differentiate)
    odds = padded_empty(schedule.height, shape.vocab, shape.odds_dtype, operands.device)
    direct = backward.writes_directly(operands, operands.weight, len(schedule.chunks))
    dtype = operands.weight.dtype if direct and not problem.budget.prunes else problem.scales.dtype
    ensure_grads = functools.cache(lambda: backward.new_grads(operands, dtype))
    for rows in schedule.chunks:
        chunk = _Chunk(operands, schedule, rows, odds, ensure_grads)
        scorer: Scorer = chunk
        if problem.gathered is not None:
            ids = problem.gathered._replace(ids=problem.gathered.ids[rows])
            scorer = GatheredScorer(chunk, ids, problem.backend, problem.entropy)
        outputs, cache = scorer.forward()  # the first matmul
        scorer.backward(cache, differentiate(rows, outputs))  # the loss, and the other two
    return ensure_grads()


class SinglePass:
    """Computes the gradients at once, and hands them to autograd when it asks."""

    def __init__(
        self,
        problem: HeadProblem,
        schedule: Schedule,
        inputs: tuple[Any, ...],
        differentiate: Differentiate,
    ) -> None:
        self.problem, self.schedule = problem, schedule
        self._row_grads: dict[int, RowOutputs] = {}  # by each chunk's first row

        def recorded(rows: slice, outputs: RowOutputs) -> RowOutputs:
            self._row_grads[rows.start] = differentiate(rows, outputs)
            return self._row_grads[rows.start]

        with torch.no_grad(), working_on(inputs[0].device):
            self._grads: Grads | None = single_pass(Operands(problem, *inputs), schedule, recorded)

    def attach(self, loss: Tensor, inputs: tuple[Any, ...]) -> Tensor:
        """`loss`, on the graph of the inputs."""
        return _Attach.apply(self, loss, *inputs)

    def scaled_grads(self, scale: Tensor, *inputs: Any) -> Grads:
        """The gradients times the loss's own, in the dtypes of the inputs."""
        grads, self._grads = self._grads, None
        if grads is None:  # a second backward: the first gave its buffers away
            operands = Operands(self.problem, *inputs)
            grads = single_pass(
                operands, self.schedule, lambda rows, _: self._row_grads[rows.start]
            )
        (d_hidden, d_weight, d_bias), weight = grads, inputs[1]
        scale, backend = scale.to(self.problem.scales.dtype), self.problem.backend
        if d_hidden is not None:
            backend.rescale(d_hidden, scale)
        if d_weight is not None and d_weight.dtype == weight.dtype:
            backend.rescale(d_weight, scale)
        elif (summed := d_weight) is not None:
            d_weight = weight.new_empty(weight.shape)
            backend.copy_rows(summed, d_weight, factors=scale)
        return Grads(d_hidden, d_weight, None if d_bias is None else d_bias.mul_(scale))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: SinglePass, loss: Tensor, *inputs: Any) -> Tensor:
        ctx.work = work
        ctx.save_for_backward(*inputs)
        return loss.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, scale: Tensor) -> Gradients:
        with working_on(scale.device):
            inputs = ctx.saved_tensors
            return None, scale, *ctx.work.scaled_grads(scale, *inputs), *[None] * (len(inputs) - 3)
