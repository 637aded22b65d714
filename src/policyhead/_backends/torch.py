"""The PyTorch backend: the kernels' method, tile by tile. `Backend` specifies each method."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._backends.matmul import Selection, multiply, size, spans, within
from policyhead._runtime import checks
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import (
    LOWEST_EXPONENT,
    SAFE_SUM,
    Comparison,
    LogitGradCoefs,
    LogitRows,
    Partition,
    SoftmaxStats,
    TokenOperand,
    VocabOperand,
    put_in_rows,
)


class _Source(NamedTuple):
    """Where logits come from. `tile` makes fresh ones, and the soft cap's derivative if any."""

    tile: Callable[[Selection, slice], tuple[Tensor, Tensor | None]]
    targets: Tensor
    scales: Tensor
    width: int

    def exponents(
        self, rows: Selection, columns: slice, shift: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        x, cap_grad = self.tile(rows, columns)
        x.sub_(shift[rows, None]).mul_(self.scales[rows, None])
        return x.clamp_(min=LOWEST_EXPONENT), cap_grad


def transform_logits(
    raw: Tensor, bias: Tensor | None, how: VocabOperand, derivative: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Bias, rounding and soft cap, in place; and the cap's derivative, if any is wanted."""
    if bias is not None:
        raw += bias
    if how.rounded:
        raw.copy_(raw.to(how.weight.dtype))
    if how.cap is None:
        return raw, None
    raw /= how.cap
    cap_grad = raw.cosh().pow_(-2) if derivative else None
    return raw.tanh_().mul_(how.cap), cap_grad


class TorchBackend:
    def __init__(self, spare_bytes: int) -> None:
        self.spare_bytes = spare_bytes

    def _tiles(
        self, rows: Selection, width: int, like: Tensor, copies: int = 8
    ) -> Iterator[tuple[Selection, slice]]:
        # By default half of the spare memory holds four tiles, and the rest widened operands.
        elements = max(1, self.spare_bytes // (copies * like.element_size()))
        columns = min(width, elements, max(elements // min(size(rows), 512), 64))
        for part in spans(size(rows), elements // columns):
            for slab in spans(width, columns):
                yield within(rows, part), slab

    def _projected(self, rows: TokenOperand, vocab: VocabOperand) -> _Source:
        def tile(which: Selection, columns: slice) -> tuple[Tensor, Tensor | None]:
            slab = vocab.slab(columns)
            raw = rows.scales.new_empty(size(which), size(columns))
            multiply(rows.hidden[which], slab.weight.T, raw, self.spare_bytes // 2)
            return transform_logits(raw, slab.bias, vocab)

        return _Source(tile, rows.targets, rows.scales, len(vocab.weight))

    def _given(self, rows: LogitRows) -> _Source:
        def tile(which: Selection, columns: slice) -> tuple[Tensor, None]:
            return rows.logits[:, columns][rows.places[which]].to(rows.scales.dtype), None

        return _Source(tile, rows.targets, rows.scales, rows.logits.shape[1])

    def _stats(
        self, source: _Source, at_target: Tensor, entropy: bool, out: Tensor | None
    ) -> SoftmaxStats:
        shift = at_target.clone()
        odds_sum, weighted_sum = torch.zeros_like(shift), torch.zeros_like(shift)

        def add(rows: Selection, columns: slice) -> None:
            x, cap_grad = source.exponents(rows, columns, shift)
            odds = x.exp()
            put_in_rows(odds, source.targets[rows] - columns.start, 0.0)
            odds_sum[rows] += odds.sum(1)
            if entropy:
                weighted_sum[rows] += x.mul_(odds).sum(1)
            if out is not None:
                out[rows, columns] = (odds if cap_grad is None else odds.mul_(cap_grad)).to(
                    out.dtype
                )

        for tile in self._tiles(slice(0, len(shift)), source.width, shift):
            add(*tile)
        # A host sync on a GPU, which this backend cannot avoid.
        unsafe = (~(odds_sum <= SAFE_SUM)).nonzero()[:, 0]
        if len(unsafe):
            for rows, columns in self._tiles(unsafe, source.width, shift):
                shift[rows] = torch.maximum(shift[rows], source.tile(rows, columns)[0].amax(1))
            odds_sum[unsafe] = weighted_sum[unsafe] = 0.0
            for tile in self._tiles(unsafe, source.width, shift):
                add(*tile)
        return SoftmaxStats(shift, (at_target - shift) * source.scales, odds_sum, weighted_sum)

    def _grad_tile(
        self,
        source: _Source,
        rows: Selection,
        columns: slice,
        shift: Tensor,
        coefs: LogitGradCoefs,
    ) -> Tensor:
        x, cap_grad = source.exponents(rows, columns, shift)
        grad = coefs.part(rows).gradient(x.exp(), x, source.targets[rows] - columns.start)
        return grad if cap_grad is None else grad.mul_(cap_grad)

    def partition(
        self, flags: Tensor, ids: Tensor | None = None, vocab: int = 0, values: Tensor | None = None
    ) -> Partition:
        on, off = flags.nonzero()[:, 0], (flags == 0).nonzero()[:, 0]  # host syncs on a GPU
        chosen, numbers = on[:0], on.new_tensor([len(on), 0])
        if ids is not None:
            chosen = ids[on].long()
            numbers[1] = ((chosen < 0) | (chosen >= vocab) | (flags[on] != 1)).sum()
            if values is not None:
                live = values[:, on]
                numbers[1] += (checks.marks_unknown(live) | ~live.isfinite()).sum()
        return Partition(numbers, torch.cat([on, off.flip(0)]), chosen)

    def odds(
        self, rows: TokenOperand, vocab: VocabOperand, entropy: bool, out: Tensor | None
    ) -> SoftmaxStats:
        at_target = torch.empty_like(rows.scales)
        cap_grad = None if vocab.cap is None else torch.empty_like(at_target)
        self.gather_logits(rows.hidden, vocab, rows.targets[:, None], at_target, cap_grad)
        stats = self._stats(self._projected(rows, vocab), at_target, entropy, out)
        if out is not None:
            entries = -stats.odds_sum if cap_grad is None else -stats.odds_sum * cap_grad
            out.scatter_(1, rows.targets[:, None], entries[:, None].to(out.dtype))
        return stats

    def recompute_grads(
        self,
        rows: TokenOperand,
        vocab: VocabOperand,
        shift: Tensor,
        coefs: LogitGradCoefs,
        out: Tensor,
    ) -> None:
        source = self._projected(rows, vocab)
        for tile in self._tiles(slice(0, len(out)), source.width, shift):
            out[tile] = self._grad_tile(source, *tile, shift, coefs)

    def odds_to_grads(self, odds: Tensor, targets: Tensor, coefs: LogitGradCoefs) -> None:
        for rows, columns in self._tiles(slice(0, len(odds)), odds.shape[1], coefs.constant):
            tile = odds[rows, columns].to(coefs.constant.dtype)
            x = tile.log().clamp_(min=LOWEST_EXPONENT)
            local = targets[rows] - columns.start
            odds[rows, columns] = coefs.part(rows).gradient(tile, x, local)

    def gather_logits(
        self,
        hidden: Tensor,
        vocab: VocabOperand,
        ids: Tensor,
        out: Tensor,
        softcap_grad: Tensor | None,
    ) -> None:
        real, raw = ids.clamp(min=0), out.view(ids.shape)
        most = max(1, self.spare_bytes // (4 * hidden.shape[1] * out.element_size()))
        for rows in spans(len(ids), max(1, most // ids.shape[1])):
            for columns in spans(ids.shape[1], most):
                picked = vocab.weight[real[rows, columns]].to(out.dtype)
                raw[rows, columns] = picked.mul_(hidden[rows, None]).sum(2)
        bias = None if vocab.bias is None else vocab.bias[real]
        cap_grad = transform_logits(raw, bias, vocab)[1]
        raw.masked_fill_(ids < 0, 0.0)
        if softcap_grad is not None and cap_grad is not None:
            softcap_grad.view(ids.shape).copy_(cap_grad)

    def sum_rows(
        self,
        source: Tensor,
        index: Tensor,
        weights: Tensor,
        starts: Tensor,
        out: Tensor,
        out_rows: Tensor | None = None,
    ) -> None:
        step = max(1, self.spare_bytes // (4 * source.shape[1] * weights.element_size()))
        bounds = starts.tolist()  # a host sync on a GPU
        for part in spans(len(bounds) - 1, step):
            total = weights.new_zeros(size(part), source.shape[1])
            for first in range(bounds[part.start], bounds[part.stop], step):
                terms = slice(first, min(first + step, bounds[part.stop]))
                total += F.embedding_bag(
                    torch.arange(size(terms), device=out.device),
                    source[index[terms].clamp(min=0)].to(weights.dtype).contiguous(),
                    (starts[part] - first).clamp(0, size(terms)),
                    mode="sum",
                    per_sample_weights=weights[terms],
                )
            out[part if out_rows is None else out_rows[part]] = total.to(out.dtype)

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
        n = len(source if source_rows is None else source_rows)
        like = source.new_empty(0, dtype=checks.accum_dtype(source.dtype, out.dtype))
        for part, columns in self._tiles(slice(0, n), source.shape[1], like):
            values = source[:, columns][part if source_rows is None else source_rows[part]]
            if factors is not None:
                values = values * factors.expand(n)[part, None]
            written = part if out_rows is None else out_rows[part]
            if add:
                values = values.to(like.dtype) + out[:, columns][written]
            out[:, columns][written] = values.to(out.dtype)

    def rescale(self, tensor: Tensor, factor: Tensor) -> None:
        rows = tensor.view(-1, tensor.shape[-1])
        self.copy_rows(rows, rows, factors=factor)  # `mul_` may round the factor to 16 bits first

    def column_mass(self, matrix: Tensor, factors: Tensor | None) -> Tensor:
        mass = matrix.new_zeros(matrix.shape[1], dtype=checks.accum_dtype(matrix.dtype))
        for rows, columns in self._tiles(slice(0, len(matrix)), len(mass), mass):
            tile = matrix[rows, columns].abs().to(mass.dtype)
            mass[columns] += (
                tile if factors is None else tile.mul_(factors[rows, None].abs())
            ).sum(0)
        return mass

    def keep_columns(self, matrix: Tensor, places: Tensor, count: Tensor) -> Tensor:
        rest = matrix.new_zeros(len(matrix), dtype=checks.accum_dtype(matrix.dtype))
        if count == len(places):  # a host sync on a GPU
            return rest
        for rows, columns in self._tiles(slice(0, len(matrix)), len(places), rest):
            tile, kept = matrix[rows, columns], places[columns] >= 0
            rest[rows] += tile.masked_fill(kept, 0.0).sum(1, dtype=rest.dtype)
            matrix[rows, places[columns][kept]] = tile[:, kept]
        return rest

    def logit_stats(self, rows: LogitRows, entropy: bool) -> SoftmaxStats:
        at_target = rows.logits[rows.places, rows.targets].to(rows.scales.dtype)
        return self._stats(self._given(rows), at_target, entropy, None)

    def logit_grads(
        self,
        rows: LogitRows,
        shift: Tensor,
        coefs: LogitGradCoefs,
        slots: Tensor,
        out: Tensor,
        out_rows: Tensor,
    ) -> None:
        source = self._given(rows)
        live = (slots >= 0).nonzero()[:, 0]  # a host sync on a GPU
        out[out_rows[slots < 0]] = 0
        if len(live):
            for positions, columns in self._tiles(live, source.width, shift):
                grad = self._grad_tile(source, slots[positions], columns, shift, coefs)
                out[:, columns][out_rows[positions]] = grad.to(out.dtype)

    def _compared_tiles(
        self, compared: Comparison
    ) -> Iterator[tuple[Selection, slice, tuple[Tensor, Tensor, Tensor]]]:
        student, teacher, divergence = compared
        n, width = student.logits.shape
        for tile in self._tiles(slice(0, n), width, student.logits, copies=24):
            yield *tile, divergence.compare(student.logp(*tile), teacher.logp(*tile))

    def paired_stats(
        self, student: LogitRows, teacher: LogitRows, how: Divergence, entropy: bool
    ) -> tuple[SoftmaxStats, SoftmaxStats, None]:
        return self.logit_stats(student, entropy), self.logit_stats(teacher, False), None

    def divergence(self, compared: Comparison, sums: Tensor | None) -> tuple[Tensor, Tensor]:
        values, centres, mass = (torch.zeros_like(compared.student.shift) for _ in range(3))
        for rows, _, (terms, u, p) in self._compared_tiles(compared):
            values[rows] += terms.sum(1)
            centres[rows] += u.sum(1)
            mass[rows] += p.sum(1)
        return values, centres / mass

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
        logits, shift, scales, _ = compared.student
        source = _Source(lambda *tile: (logits[tile].clone(), None), targets, scales, out.shape[1])
        for rows, columns, (_, u, p) in self._compared_tiles(compared):
            own = (u - p * centres[rows, None]) * weights[rows, None]
            grad = self._grad_tile(source, rows, columns, shift, coefs)
            grad += own.masked_fill_(weights[rows, None] == 0, 0.0)  # the divergence may be inf
            if cap is not None:
                tanh = logits[rows, columns] / cap
                grad *= (1 - tanh) * (1 + tanh)
            out[rows, columns] = grad
