"""A call, from the arguments that it was made with to a problem on its live rows.

`check_args` checks shapes and options with no host sync, and gives `HeadArgs`. `prepare` makes the
call's one host sync, and gives a `HeadProblem`, which holds nothing large. `Operands` puts the
hidden states and the head beside that again, for the length of one forward or one backward.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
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
from policyhead._head.gathered import GatheredIds
from policyhead._head.plan import Budget, NeedsGrad, Schedule, Shape
from policyhead._head.records import Adapter, Compute, Head, Teacher, checked_compute
from policyhead._head.sharded import Shard
from policyhead._runtime import checks
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.live import IGNORE_INDEX, DeviceChecks, LiveIndex, live_mask
from policyhead._runtime.operands import TokenOperand, VocabOperand
from policyhead._runtime.torch_modes import autocast_dtype, without_autocast, working_on


class HeadArgs(NamedTuple):
    """A checked call. It is flat, since the fields before `tolerance` are a custom op's."""

    source: Tensor  # hidden states, or logits if there is no weight
    weight: Tensor | None
    bias: Tensor | None
    targets: Tensor
    mask: Tensor | None
    temperatures: Tensor | None  # a tensor of them, in place of `temperature`
    support: Tensor | None
    extra_ids: Tensor | None
    temperature: float
    entropy: bool
    backend: str
    workspace_bytes: int | None
    round_logits: bool
    dtype: torch.dtype  # of the matmul's operands, which autocast may have chosen
    needs_grad: list[bool]
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    tolerance: float = 0.0  # from here on, the fields need a graph break or only save memory
    overwrite_logits: bool = False
    lean: bool = False  # see `lean_compute`
    group: Any = None
    vocab_start: int | None = 0  # None if the ranks' rows lie in the ranks' order
    # With an adapter on a frozen weight, this is that weight. Then `weight` holds only the trained
    # columns that follow it, which are the adapter's `up`.
    base_weight: Tensor | None = None
    teacher: "HeadArgs | None" = None
    divergence: Divergence | None = None
    top_k: bool = False

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The large tensors, as `Operands` takes them. Only the first three can get a gradient.

        They are the logits alone; or hidden, weight, bias and base weight, and then a teacher's.
        """
        if self.weight is None:
            return (self.source,)
        theirs = () if self.teacher is None else self.teacher.inputs
        detached = (None if x is None else x.detach() for x in theirs)
        return self.source, self.weight, self.bias, self.base_weight, *detached

    @property
    def takes_two_calls(self) -> bool:
        """A teacher's schedules gather no ids, so those are scored by a call of their own."""
        return self.teacher is not None and not (self.support is None and self.extra_ids is None)

    @property
    def vocab(self) -> int:
        """The real ids, unless the head is sharded."""
        return self.vocab_size or (
            self.source.shape[-1] if self.weight is None else len(self.weight)
        )

    @property
    def cap(self) -> float | None:
        """The soft cap on raw logits."""
        return None if self.softcap is None else self.softcap / self.logit_scale


def as_head(head: object) -> Head:
    if not isinstance(head, (Head, Tensor)):
        raise TypeError(
            f"head must be a [V, H] tensor or a policyhead.Head, got {type(head).__name__}. "
            "For a plain linear layer pass Head(layer.weight, bias=layer.bias); that leaves "
            "out any adapter or quantisation on the layer"
        )
    return head if isinstance(head, Head) else Head(head)


def check_args(
    source: Tensor,
    head: Head | None,
    targets: Tensor,
    mask: Tensor | None,
    temperature: float | Tensor,
    entropy: bool,
    support: Tensor | None,
    extra_ids: Tensor | None,
    compute: Compute | None,
) -> HeadArgs:
    """With no `head`, `source` holds logits."""
    compute = checked_compute(head._compute if compute is None and head is not None else compute)
    name, weight, bias = (
        ("logits", None, None) if head is None else ("hidden", head.weight, head.bias)
    )
    if head is not None and head.group is not None:
        source = sharded.local_part("hidden", source, head.group, cut=False)
        weight = sharded.local_part("head weight", weight, head.group)
        bias = sharded.local_part("bias", bias, head.group)
    _check_tokens(name, checks.floats(name, source), targets, temperature)
    checks.flag("entropy", entropy)
    if support is not None or extra_ids is not None:
        gathered.check_shapes(targets, support, extra_ids)
    if head is not None and weight is not None:
        _check_head(head, source, weight, bias)
    elif source.shape[-1] == 0:
        raise ValueError(f"logits must have at least one column, got {tuple(source.shape)}")
    dtype = source.dtype if weight is None else _matmul_dtype(source, weight)
    if compute.round_logits and dtype.itemsize != 2:
        raise ValueError(
            f"round_logits rounds logits to their inputs' 16-bit dtype, but here that is {dtype}; "
            "cast the inputs to the sampler's dtype"
        )
    base_weight = None
    if head is not None and weight is not None and head.adapter is not None:
        source, up = adapted(source, weight, head.adapter, live_mask(targets, mask) != 0)
        if torch.compiler.is_compiling() or (weight.requires_grad and torch.is_grad_enabled()):
            weight = _side_by_side(weight, up)
        else:
            base_weight, weight = weight.detach(), up
    each, one = (temperature, 1.0) if isinstance(temperature, Tensor) else (None, temperature)
    recording = torch.is_grad_enabled()
    args = HeadArgs(
        source, weight, bias, targets, mask, each, support, extra_ids, one, entropy,
        compute.backend, compute.workspace_bytes, compute.round_logits, dtype,
        [recording and x is not None and x.requires_grad for x in (source, weight, bias)],
        tolerance=compute.tolerance, overwrite_logits=compute.overwrite_logits, lean=compute._lean,
    )  # fmt: skip
    if head is None:
        return args
    start = None if checks.is_dtensor(head.weight) else head.vocab_start
    return args._replace(
        logit_scale=head.logit_scale, softcap=head.softcap, vocab_size=head.vocab_size,
        group=head.group, vocab_start=start, base_weight=base_weight,
    )  # fmt: skip


def _side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """In the wider of their dtypes, whatever autocast would make of them."""
    with without_autocast(left.device):
        return torch.cat([left, right], -1)


def adapted(
    hidden: Tensor, weight: Tensor, adapter: Adapter, live: Tensor
) -> tuple[Tensor, Tensor]:
    """`[hidden, hidden @ down.T]`, and `up`: an adapter is only a few more columns of both sides.

    So every kernel serves it as it is, and d weight is formed for those columns alone.
    """
    down, up = adapter
    checks.floats("the adapter's up", up, hidden.device)
    if up.dim() != 2 or len(up) != len(weight):
        raise ValueError(f"the adapter's up must be [{len(weight)}, r], got {tuple(up.shape)}")
    # A masked NaN must not reach the gradient of `down`.
    hidden = hidden.where(live[..., None], 0.0)
    if callable(down):
        low = checks.floats("the result of the adapter's down", down(hidden), hidden.device)
        wanted = torch.Size([*hidden.shape[:-1], up.shape[1]])
        checks.shaped("the result of the adapter's down", low, wanted, like="[..., r]")
    else:
        checks.floats("the adapter's down", down, hidden.device)
        checks.shaped(
            "the adapter's down", down, torch.Size([up.shape[1], weight.shape[1]]), "[r, H]"
        )
        low = F.linear(hidden.to(down.dtype), down)
    padding = (0, -up.shape[1] % 8)  # rows of whole 16-byte words, for TMA and cuBLAS
    return _side_by_side(hidden, F.pad(low.to(hidden.dtype), padding)), F.pad(up, padding)


def add_teacher(args: HeadArgs, teacher: Teacher, divergence: Divergence) -> HeadArgs:
    checks.instance("teacher", teacher, Teacher)
    hidden, head = teacher.hidden, as_head(teacher.head)
    if (
        checks.tensor("the teacher's hidden", hidden, args.source.device).shape[:-1]
        != args.targets.shape
    ):
        raise ValueError(
            f"the teacher's hidden must have one row for each of the student's, "
            f"{tuple(args.targets.shape)}, but has shape {tuple(hidden.shape)}"
        )
    if args.group is not None or head.group is not None:
        raise ValueError("a head that is cut over a group cannot be, or have, a teacher")
    try:
        with torch.no_grad():
            theirs = check_args(
                hidden, head, args.targets, args.mask, 1.0, False, None, None, Compute()
            )
    except ValueError as error:
        raise ValueError(f"for the teacher, {error}") from None
    if theirs.vocab != args.vocab:
        raise ValueError(
            f"the student's vocabulary has {args.vocab} ids and the teacher's {theirs.vocab}, but "
            "they must be the same. If the extra rows are only padding, pass Head(vocab_size=...)"
        )
    # Autograd cannot save a tensor that was made under inference_mode, but can save a copy.
    if not torch.compiler.is_compiling() and any(args.needs_grad):
        large = {
            name: getattr(theirs, name) for name in ("source", "weight", "bias", "base_weight")
        }
        made = {name: x for name, x in large.items() if x is not None and x.is_inference()}
        theirs = theirs._replace(**{name: x.clone() for name, x in made.items()})
    return args._replace(teacher=theirs, divergence=divergence)


def _check_tokens(name: str, source: Tensor, targets: Tensor, temperature: float | Tensor) -> None:
    checks.integers("targets", targets, source.device)
    if source.dim() == 0 or targets.shape != source.shape[:-1]:
        raise ValueError(
            f"targets must have one id for each row of {name}, but has shape "
            f"{tuple(targets.shape)} against {tuple(source.shape)}. Shift and slice both "
            f"alike: row t of {name} scores targets[t]"
        )
    if isinstance(temperature, Tensor):
        checks.floats("temperature", temperature, source.device if temperature.dim() else None)
        if temperature.requires_grad and torch.is_grad_enabled():
            raise ValueError("temperature gets no gradient; pass temperature.detach()")
        if temperature.dim():
            checks.shaped("temperature", temperature, targets.shape)
    else:
        checks.number("temperature", temperature, above=0)


def _check_head(head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """`Head` cannot check these shapes once and for all, since sharding changes them."""
    checks.floats("head weight", weight, hidden.device)
    if weight.dim() != 2 or (weight.numel() == 0 and head.group is None):
        raise ValueError(
            f"head weight must be [V, H], got shape {tuple(weight.shape)}. If ZeRO-3 or FSDP has "
            "sharded it, make this call inside the forward of the module that owns it, where it "
            "is gathered, as policyhead.patch does"
        )
    if weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"head weight must be [V, H] with H = {hidden.shape[-1]}, the last axis of hidden; "
            f"got {tuple(weight.shape)}"
        )
    if bias is not None:
        checks.floats("bias", bias, hidden.device)
        checks.shaped("bias", bias, weight.shape[:1], like="the weight's first axis")
    if head.group is None and (head.vocab_size or 0) > weight.shape[0]:
        raise ValueError(f"vocab_size={head.vocab_size} exceeds the weight's {len(weight)} rows")


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    return autocast_dtype(torch.promote_types(hidden.dtype, weight.dtype), hidden.device)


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
