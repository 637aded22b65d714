"""The Triton backend: launches the kernels. `Backend` specifies each method."""

import functools
import math

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from policyhead._kernels import divergence, indexing, prune, tuning
from policyhead._kernels import logits as logit_kernels
from policyhead._kernels import stats as stat_kernels
from policyhead._kernels.matmul import GRADS, MAXIMA, ODDS, tile_kernel
from policyhead._kernels.tuning import cdiv, launch
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import (
    Comparison,
    LogitGradCoefs,
    LogitRows,
    Partition,
    SoftmaxStats,
    TokenOperand,
    VocabOperand,
)

_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_ROWS, _ROW_BLOCK = 16, 256
_STREAM_BLOCK = 4096
_MASS = {"ROWS": 32, "BLOCK": 128, "num_warps": 4}
_KEEP = {"ROWS": 2, "BLOCK": 1024, "num_warps": 4}
_PICK = {"IDS": 16, "BLOCK": 256, "num_warps": 4}
# Of ten settings on an H200, these came within 3% of the fastest for both the KL and the JSD.
_DIVERGENCE = {"BLOCK": 2048, "num_warps": 8}
_PAIR_SUMS = {"BLOCK": 2048, "num_warps": 8}
_DIVERGENCE_GRADS = {"BLOCK": 4096, "num_warps": 8}
_SUM_ROWS = {"TERMS": 8, "BLOCK": 256, "num_warps": 1}


class _Matmul:
    """`tile_kernel`, set up for one pair of operands."""

    def __init__(self, rows: TokenOperand, vocab: VocabOperand) -> None:
        self.rows, self.vocab = rows, vocab
        weight = vocab.weight
        self.gpu = tuning.describe(weight.device)
        size = weight.element_size()
        alignments = (weight.data_ptr(), weight.stride(0) * size, weight.shape[1] * size)
        self.tma = self.gpu.has_tma and math.gcd(*alignments) % 16 == 0
        self.tiling = tuning.tiling(self.gpu, weight.dtype, self.tma)
        self.row_tiles = cdiv(rows.hidden.shape[0], self.tiling.rows)
        self.column_tiles = cdiv(weight.shape[0], self.tiling.columns)

    def _operand(self, matrix: Tensor, *block: int) -> Tensor | TensorDescriptor:
        return TensorDescriptor.from_tensor(matrix, list(block)) if self.tma else matrix

    def run(
        self,
        mode: tl.constexpr,
        shift: Tensor,
        *,
        partials: Tensor | None = None,
        out: Tensor | None = None,
        coefs: LogitGradCoefs | None = None,
        overflows: Tensor | None = None,
        needs_mask: Tensor | None = None,
        entropy: bool = False,
    ) -> None:
        (hidden, targets, scales), (weight, bias, cap, rounded) = self.rows, self.vocab
        t = self.tiling
        programs = self.row_tiles * self.column_tiles
        if t.persistent:
            programs = min(programs, self.gpu.processors)
        elif overflows is not None:  # most such launches find nothing to do
            programs = min(programs, 2 * self.gpu.processors)
        stored_columns = t.columns // 2 if t.split else t.columns
        group = tuning.group(t.rows * weight.shape[1] * weight.element_size())
        per_row = (targets, scales, shift, *(coefs or (None, None, None)))
        options = {"EPILOGUE": mode.value, "ENTROPY": entropy, "ROUNDED": rounded, "GROUP": group}
        if t.overlapped and overflows is None:
            from policyhead._kernels import matmul_hopper

            matmul_hopper.run(
                programs, hidden, weight, out, bias, cap, per_row, needs_mask, partials, options
            )
            return
        launch(tile_kernel, (programs,))(
            self._operand(hidden, t.rows, t.depth), self._operand(weight, t.columns, t.depth),
            bias, *per_row, overflows, needs_mask, partials,
            None if out is None else self._operand(out, t.rows, stored_columns),
            hidden.shape[0], *weight.shape, weight.stride(0), 0 if out is None else out.stride(0),
            cap, DTYPE=_DTYPES[weight.dtype], PRECISION=tuning.precision(self.gpu, weight.dtype),
            TMA=self.tma, BM=t.rows, BN=t.columns, BK=t.depth, SPLIT=t.split, **options,
            num_warps=t.warps, num_stages=t.stages,
        )  # fmt: skip


def _odds(matmul: _Matmul, entropy: bool, out: Tensor | None) -> SoftmaxStats:
    rows = matmul.rows
    n, k = rows.hidden.shape
    weight, bias, cap, rounded = matmul.vocab
    stats = SoftmaxStats(*rows.scales.new_empty(4, n).unbind())
    softcap_grad = None if cap is None else torch.empty_like(stats.shift)
    marks = weight.new_zeros(1 + matmul.row_tiles * (1 + matmul.column_tiles), dtype=torch.int32)
    overflows, needs_mask = marks.tensor_split([1 + matmul.row_tiles])
    launch(stat_kernels.target_kernel, (cdiv(n, _ROWS),))(
        rows.hidden, weight, bias, rows.targets, stats.shift, stats.target_exponent, softcap_grad,
        needs_mask, n, k, matmul.column_tiles, weight.stride(0), cap, ROUNDED=rounded,
        BM=matmul.tiling.rows, BN=matmul.tiling.columns, ROWS=_ROWS, BLOCK=_ROW_BLOCK, num_warps=8,
    )  # fmt: skip
    partials = stats.shift.new_empty(1 + entropy, matmul.column_tiles, n)
    run = functools.partial(matmul.run, shift=stats.shift, partials=partials, needs_mask=needs_mask)
    run(ODDS, out=out, entropy=entropy)

    def fold(stage: tl.constexpr, out: Tensor | None = None) -> None:
        launch(stat_kernels.fold_kernel, (cdiv(n, _ROWS),))(
            partials, overflows, rows.targets, rows.scales, *stats, softcap_grad, out,
            n, matmul.column_tiles, 0 if out is None else out.stride(0),
            STAGE=stage.value, ENTROPY=entropy, BM=matmul.tiling.rows, ROWS=_ROWS, TILES=128,
        )  # fmt: skip

    fold(stat_kernels.FIRST_SUMS)
    # The fallback is always launched and leaves at once if no row needs it: the host never waits.
    run(MAXIMA, overflows=overflows)
    fold(stat_kernels.NEW_SHIFTS)
    run(ODDS, out=out, entropy=entropy, overflows=overflows)
    fold(stat_kernels.LAST_SUMS, out)
    return stats


class TritonBackend:
    def __init__(self, spare_bytes: int) -> None:
        self.spare_bytes = spare_bytes

    def partition(
        self, flags: Tensor, ids: Tensor | None = None, vocab: int = 0, values: Tensor | None = None
    ) -> Partition:
        n = flags.shape[0]
        sizes = (2, n, 0 if ids is None else n)
        table = flags.new_empty(sum(sizes), dtype=torch.int64)
        launch(indexing.partition_kernel, (1,))(
            flags, ids, values, table, n, vocab, 0 if values is None else values.shape[0],
            BLOCK=_STREAM_BLOCK, num_warps=16,
        )  # fmt: skip
        return Partition(*table.split_with_sizes(sizes))

    def odds(
        self, rows: TokenOperand, vocab: VocabOperand, entropy: bool, out: Tensor | None
    ) -> SoftmaxStats:
        matmul = _Matmul(rows, vocab)
        n, step = rows.hidden.shape[0], max(1, self.spare_bytes // (8 * matmul.column_tiles))
        if n <= step:
            return _odds(matmul, entropy, out)
        pieces = (slice(start, start + step) for start in range(0, n, step))
        return SoftmaxStats.joined(
            [
                self.odds(rows.part(p), vocab, entropy, None if out is None else out[p])
                for p in pieces
            ]
        )

    def recompute_grads(
        self,
        rows: TokenOperand,
        vocab: VocabOperand,
        shift: Tensor,
        coefs: LogitGradCoefs,
        out: Tensor,
    ) -> None:
        _Matmul(rows, vocab).run(
            GRADS, shift, out=out, coefs=coefs, entropy=coefs.linear is not None
        )

    def odds_to_grads(self, odds: Tensor, targets: Tensor, coefs: LogitGradCoefs) -> None:
        n, v = odds.shape
        launch(stat_kernels.odds_to_grads_kernel, (n, cdiv(v, _STREAM_BLOCK)))(
            odds, targets, *coefs, v, odds.stride(0), BLOCK=_STREAM_BLOCK, num_warps=8
        )

    def gather_logits(
        self,
        hidden: Tensor,
        vocab: VocabOperand,
        ids: Tensor,
        out: Tensor,
        softcap_grad: Tensor | None,
    ) -> None:
        (weight, bias, cap, rounded), (n, width) = vocab, ids.shape
        launch(stat_kernels.pick_kernel, (n * cdiv(width, _PICK["IDS"]),))(
            hidden, weight, bias, ids, out, softcap_grad, width, weight.shape[1], weight.stride(0),
            cap, ROUNDED=rounded, **_PICK,
        )  # fmt: skip

    def sum_rows(
        self,
        source: Tensor,
        index: Tensor,
        weights: Tensor,
        starts: Tensor,
        out: Tensor,
        out_rows: Tensor | None = None,
    ) -> None:
        segments, width = len(starts) - 1, source.shape[1]
        launch(indexing.sum_rows_kernel, (segments * cdiv(width, _SUM_ROWS["BLOCK"]),))(
            source, index, weights, starts, out, out_rows, segments, width, *source.stride(),
            out.stride(0), **_SUM_ROWS,
        )  # fmt: skip

    def copy_rows(
        self,
        source: Tensor,
        out: Tensor,
        *,
        factors: Tensor | None = None,
        source_rows: Tensor | None = None,
        out_rows: Tensor | None = None,
        add: bool = False,
    ) -> None:
        n, width = len(source if source_rows is None else source_rows), source.shape[1]
        launch(indexing.copy_rows_kernel, (cdiv(n, _ROWS) * cdiv(width, _ROW_BLOCK),))(
            source, out, factors, source_rows, out_rows, n, width, *source.stride(), out.stride(0),
            0 if factors is None else factors.expand(n).stride(0),
            ADD=add, ROWS=_ROWS, BLOCK=_ROW_BLOCK, num_warps=8,
        )  # fmt: skip

    def rescale(self, tensor: Tensor, factor: Tensor) -> None:
        n, width = tensor.numel(), tensor.shape[-1]
        programs = min(cdiv(n, _STREAM_BLOCK), 8 * tuning.describe(tensor.device).processors)
        launch(indexing.rescale_kernel, (programs,))(
            tensor, factor, n // width, width, BLOCK=_STREAM_BLOCK, num_warps=8
        )

    def column_mass(self, matrix: Tensor, factors: Tensor | None) -> Tensor:
        n, v = matrix.shape
        out = matrix.new_empty(v, dtype=torch.float32)
        launch(prune.mass_kernel, (cdiv(v, _MASS["BLOCK"]),))(
            matrix, factors, out, n, v, matrix.stride(0), **_MASS
        )
        return out

    def keep_columns(self, matrix: Tensor, places: Tensor, count: Tensor) -> Tensor:
        n, v = matrix.shape
        rest = matrix.new_empty(n, dtype=torch.float32)
        launch(prune.keep_kernel, (cdiv(n, _KEEP["ROWS"]),))(
            matrix, places, count, rest, n, v, matrix.stride(0), **_KEEP
        )
        return rest

    def logit_stats(self, rows: LogitRows, entropy: bool) -> SoftmaxStats:
        stats = SoftmaxStats(*rows.scales.new_empty(4, len(rows.places)))
        launch(logit_kernels.sums_kernel, (len(rows.places),))(
            *rows, *stats, rows.logits.shape[1], *rows.logits.stride(),
            ENTROPY=entropy, BLOCK=_STREAM_BLOCK, num_warps=8,
        )  # fmt: skip
        return stats

    def logit_grads(
        self,
        rows: LogitRows,
        shift: Tensor,
        coefs: LogitGradCoefs,
        slots: Tensor,
        out: Tensor,
        out_rows: Tensor,
    ) -> None:
        v, options = rows.logits.shape[1], logit_kernels.GRADS_LAUNCH
        launch(logit_kernels.grads_kernel, (len(slots) * cdiv(v, options["BLOCK"]),))(
            *rows, shift, *coefs, slots, out, out_rows, v, *rows.logits.stride(), out.stride(0),
            **options,
        )  # fmt: skip

    def paired_stats(
        self, student: LogitRows, teacher: LogitRows, how: Divergence, entropy: bool
    ) -> tuple[SoftmaxStats, SoftmaxStats, Tensor | None]:
        if how.kind == "jsd":  # whose mixture needs both normalisers first
            return self.logit_stats(student, entropy), self.logit_stats(teacher, False), None
        (n, v), sums = student.logits.shape, student.scales.new_empty(10, len(student.logits))
        launch(divergence.pair_sums_kernel, (n,))(
            student.logits, student.scales, teacher.logits, teacher.scales, student.targets, sums,
            v, student.logits.stride(0), KIND=how.kind, ENTROPY=entropy, **_PAIR_SUMS,
        )  # fmt: skip
        return SoftmaxStats(*sums[:4]), SoftmaxStats(*sums[4:8]), sums

    def divergence(self, compared: Comparison, sums: Tensor | None) -> tuple[Tensor, Tensor]:
        student, teacher, how = compared
        n, v = student.logits.shape
        values, centres = student.shift.new_empty(2, n)
        launch(divergence.divergence_kernel, (n,))(
            *student, *teacher, values, centres, sums, float(how.beta), v, student.logits.stride(0),
            KIND=how.kind, **_DIVERGENCE,
        )  # fmt: skip
        return values, centres

    def divergence_grads(
        self,
        compared: Comparison,
        targets: Tensor,
        coefs: LogitGradCoefs,
        weights: Tensor,
        centres: Tensor,
        cap: float | None,
        out: Tensor,
    ) -> None:
        (student, teacher, how), (n, v) = compared, out.shape
        launch(divergence.divergence_grads_kernel, (n * cdiv(v, _DIVERGENCE_GRADS["BLOCK"]),))(
            *student, *teacher, targets, *coefs, weights, centres, out, float(how.beta), cap, v,
            student.logits.stride(0), out.stride(0), KIND=how.kind, **_DIVERGENCE_GRADS,
        )  # fmt: skip


def score_positions(
    logits: Tensor, ids: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Two tables, with a column for each position of the contiguous `logits`.

    The first holds places and targets, and the second scales, `SoftmaxStats`, and 1 where live.
    A masked position gets sums of 0. A live one with a wrong id or mask gets a NaN exponent.
    """
    rows, positions, vocab = logits.shape
    n = rows * positions
    integers = logits.new_empty(2, n, dtype=torch.int64)
    floats = logits.new_empty(6, rows, positions, dtype=torch.float32)
    launch(logit_kernels.completions_kernel, (n,))(
        logits, ids, mask, integers, floats, scale, vocab, n, positions - 1, *ids.stride(),
        *((0, 0) if mask is None else mask.stride()), BLOCK=4096, num_warps=8,
    )  # fmt: skip
    return integers, floats


def write_position_grads(
    logits: Tensor, tables: tuple[Tensor, Tensor], coefs: Tensor, upstream: Tensor, out: Tensor
) -> None:
    """`coefs` is `[B, at least T, 2]`: constant and target. `upstream`, a scalar or `[B, T]`,
    multiplies them.
    """
    rows, positions, vocab = logits.shape
    blocks = cdiv(vocab, logit_kernels.GRADS_LAUNCH["BLOCK"])
    launch(logit_kernels.completion_grads_kernel, (rows * positions * blocks,))(
        logits, *tables, coefs, upstream, out, vocab, rows * positions, positions - 1,
        coefs.shape[1], *(upstream.stride() or (0, 0)), **logit_kernels.GRADS_LAUNCH,
    )  # fmt: skip
