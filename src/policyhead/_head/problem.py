"""A call as a problem on its live rows.

`prepare` makes the call's one host sync, and turns `HeadArgs` into a `HeadProblem`, which holds
nothing large. `Operands` puts the hidden states and the head beside it again, for the length of one
forward or one backward.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._backends.interface import Backend
from policyhead._backends.matmul import (
    Selection,
    as_rows,
    multiply,
    padded_width,
    size,
    sums_in_fp32,
)
from policyhead._head import gathered, plan, sharded
from policyhead._head.args import HeadArgs
from policyhead._head.gathered import GatheredIds
from policyhead._head.plan import Budget, NeedsGrad, Schedule, Shape
from policyhead._head.sharded import Shard
from policyhead._runtime import checks
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.live import IGNORE_INDEX, DeviceChecks, LiveIndex
from policyhead._runtime.operands import TokenOperand, VocabOperand
from policyhead._runtime.torch_modes import working_on


@dataclass(frozen=True)
class HeadProblem:
    """Everything about a call except its hidden states and weights. Its rows are the live ones."""

    live: LiveIndex
    targets: Tensor  # counted from this rank's first column
    scales: Tensor  # logit_scale / temperature, in the dtype of all sums
    entropy: bool
    cap: float | None  # softcap / logit_scale
    rounded: bool
    dtype: torch.dtype  # of the matmul's operands
    backend: Backend
    budget: Budget
    gathered: GatheredIds | None
    shard: Shard | None
    overwrite_logits: bool
    tolerance: float
    dropped_share: Tensor | None  # the largest so far, if there is a tolerance
    teacher: "HeadProblem | None" = None  # on the same rows
    divergence: Divergence | None = None

    @property
    def shape(self) -> Shape:
        return self.budget.shape

    def schedule(self) -> Schedule | None:
        """That of a call whose loss is unknown. None for logits, which leave nothing to plan."""
        return None if self.shape.from_logits else plan.plan(self.budget, len(self.live))


def _usable(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can read this weight as it lies."""
    return weight.dtype == dtype and weight.stride(1) == 1 and weight.stride(0) >= weight.shape[1]


def _copied_bytes(args: HeadArgs) -> int:
    """Of the copy of the weight that `Operands` will make, if it makes one."""
    if args.weight is None or (args.base_weight is None and _usable(args.weight, args.dtype)):
        return 0
    return len(args.weight) * args.source.shape[-1] * args.dtype.itemsize


def _storing_logits(shape: Shape, teacher: HeadArgs | None) -> Shape:
    """No schedule stores logits without the accumulators and one row, so those are fixed bytes."""
    # The second matrix is the teacher's, or the copy that a top-k makes of padded rows.
    logits, fixed = padded_width(shape.vocab) * shape.sum_size, shape.fixed_bytes
    row = 2 * logits + logits // plan.SPARE_ROW_EVERY + 2 * shape.summed_row
    if teacher is not None:
        row += teacher.source.shape[-1] * teacher.dtype.itemsize
        fixed += _copied_bytes(teacher)
    if shape.odds_dtype == torch.float16:  # whose range would need one scale for all chunks
        shape = replace(shape, odds_dtype=torch.float32)
    fixed += shape.accumulators + row + logits  # the spare rows are rounded up
    return replace(shape, logit_row_bytes=row, fixed_bytes=fixed, accumulators=0)


def _budget(args: HeadArgs, vocab: int, on_triton: bool) -> Budget:
    hidden, weight, bias, needs = args.source, args.weight, args.bias, NeedsGrad(*args.needs_grad)
    limits, sum_dtype = plan.limits_for(hidden.device), checks.accum_dtype(args.dtype)
    if weight is None:
        shape = Shape(vocab, 0, needs, sum_dtype, from_logits=True)
        return Budget.for_logits(shape, limits, args.workspace_bytes)
    sum_size = sum_dtype.itemsize
    fixed = _copied_bytes(args)
    if bias is not None:
        fixed += len(bias) * sum_size * (needs.bias + (not bias.is_contiguous()))
    if args.group is not None and needs.hidden:
        fixed += hidden.numel() * sum_size
    shape = Shape(
        vocab,
        hidden.shape[-1],
        needs,
        odds_dtype=args.dtype
        if on_triton or sums_in_fp32(hidden.device, args.dtype)
        else sum_dtype,
        sum_size=sum_size,
        fixed_bytes=fixed,
        accumulators=weight.numel() * sum_size * (needs.weight and weight.dtype != sum_dtype),
        on_triton=on_triton,
        fp16_hidden=hidden.dtype == torch.float16,
        support=args.support is not None,
        extra_ids=args.extra_ids is not None,
        sharded=args.group is not None,
    )
    if args.teacher is not None or args.top_k:
        shape = _storing_logits(shape, args.teacher)
    return Budget.of(shape, limits, args.workspace_bytes, bool(args.tolerance), args.lean)


def prepare(args: HeadArgs, pending: DeviceChecks | None = None) -> HeadProblem:
    """Check the tensors' values and find the live rows. `pending` may bring a loss's checks."""
    pending = pending or DeviceChecks.of(args.targets, args.mask)
    device, sum_dtype, shard = args.source.device, checks.accum_dtype(args.dtype), None
    vocab = args.vocab
    if args.group is not None and args.weight is not None:
        masked = args.targets.long().where(pending.mask, -1)
        shard = sharded.locate(
            args.group, args.vocab_start, len(args.weight), args.vocab_size, masked
        )
        vocab = shard.vocab
    name = backends.choose(args.backend, device, args.dtype)
    budget = _budget(args, vocab if shard is None else shard.rows, on_triton=name == "triton")
    backend = backends.create(name, budget.backend_bytes)

    rule = (
        f"targets must lie in [0, {vocab}) at live positions (mask the others, or with "
        f"mask=None set them to {IGNORE_INDEX})"
    )
    pending.require_ids(args.targets, vocab, rule, backend.partition)
    if gathers := args.support is not None or args.extra_ids is not None:
        gathered.check_values(pending, args.targets, args.support, args.extra_ids, vocab)
    if args.temperatures is not None:
        each = args.temperatures.detach().to(device).expand(args.targets.shape)
        pending.reject(
            ~((each > 0) & each.isfinite()), each, "temperature must be finite and above 0"
        )
    with working_on(device):
        live = pending.sync()

    targets = live.ids
    if targets is None:  # a copy, so that the caller may reuse its tensor before the backward
        targets = live.gather(args.targets)
        targets = targets.to(torch.int64, memory_format=torch.contiguous_format, copy=True)

    def scales_of(model: HeadArgs) -> Tensor:
        if args.temperatures is not None:
            return (model.logit_scale / live.gather(each).to(sum_dtype)).contiguous()
        scale = model.logit_scale / args.temperature
        return torch.full((len(live),), scale, dtype=sum_dtype, device=device)

    scales = scales_of(args)
    ids = GatheredIds.of(live, targets, args.support, args.extra_ids) if gathers else None
    if shard is not None:
        # Any column will do for a row whose target is elsewhere: it only sets the shift.
        targets = shard.local(targets)
        targets, shard = targets.clamp(min=0), shard._replace(owned=targets >= 0)
    problem = HeadProblem(
        live, targets, scales, entropy=args.entropy, cap=args.cap, rounded=args.round_logits,
        dtype=args.dtype, backend=backend, budget=budget, gathered=ids, shard=shard,
        overwrite_logits=args.overwrite_logits, tolerance=args.tolerance,
        dropped_share=scales.new_zeros(()) if args.tolerance else None,
    )  # fmt: skip
    if (theirs := args.teacher) is None:
        return problem
    # A float64 teacher follows a narrower student, since the kernels sum in one dtype.
    dtype = sum_dtype if theirs.dtype == torch.float64 else theirs.dtype
    teacher = replace(problem, scales=scales_of(theirs), cap=theirs.cap, dtype=dtype)
    return replace(problem, teacher=teacher, divergence=args.divergence)


class Operands:
    """A problem with its hidden states and its head, in the form that a backend takes."""

    def __init__(
        self,
        problem: HeadProblem,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        base_weight: Tensor | None = None,
        *teacher: Any,
    ) -> None:
        self.problem, self.backend, self.shape = problem, problem.backend, problem.shape
        self.hidden, self.weight, self.device = hidden, weight, hidden.device
        vocab, dtype = self.shape.vocab, problem.dtype
        real = weight.detach() if vocab == weight.shape[0] else weight.detach()[:vocab]
        self.width = hidden.shape[-1]
        self.teacher = None if problem.teacher is None else Operands(problem.teacher, *teacher)
        if base_weight is not None:
            joined = real.new_empty(vocab, self.width, dtype=dtype)
            joined[:, : base_weight.shape[1]] = base_weight[:vocab]
            joined[:, base_weight.shape[1] :] = real
            real = joined
        elif not _usable(real, dtype):
            real = real.new_empty(real.shape, dtype=dtype).copy_(real)
        real_bias = None if bias is None else bias.detach()[:vocab].contiguous()
        self.vocab = VocabOperand(real, real_bias, problem.cap, problem.rounded)
        # Triton picks its loads, and with them its order of summation, by a pointer's alignment.
        ready = hidden.dtype == dtype and hidden.is_contiguous() and hidden.data_ptr() % 16 == 0
        self.in_place = ready and problem.live.dense

    @cached_property
    def hidden_rows(self) -> tuple[Tensor, Tensor]:
        """A matrix over the hidden states' memory, and the row of it for each live row."""
        return as_rows(self.hidden.detach(), self.problem.live.positions)

    def scaled_hidden(self, rows: Selection, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        as_it_is = factors is None and dtype == self.problem.dtype
        if as_it_is and self.in_place and isinstance(rows, slice):
            return self.hidden.detach().view(-1, self.width)[rows]
        matrix, places = self.hidden_rows
        out = torch.empty(size(rows), self.width, dtype=dtype, device=self.device)
        self.backend.copy_rows(matrix, out, factors=factors, source_rows=places[rows])
        return out

    def trained(self, hidden: Tensor) -> Tensor:
        """The columns of some hidden states that d weight is formed for."""
        first = self.width - self.weight.shape[1]
        return hidden[:, first:] if first else hidden

    def tokens(self, rows: Selection) -> TokenOperand:
        hidden = self.scaled_hidden(rows, None, self.problem.dtype)
        return TokenOperand(hidden, self.problem.targets[rows], self.problem.scales[rows])

    def accumulators(self, *shape: int) -> Tensor:
        return self.problem.scales.new_empty(shape)

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        multiply(left, right, out, self.backend.spare_bytes, add)
