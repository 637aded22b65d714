"""A call on its way to the kernels: as it was made, and then as a problem on its live rows.

`HeadArgs` has checked shapes and options, and has read no tensor's values. `prepare` makes the
call's one host sync and gives a `HeadProblem`, which holds nothing large. `Operands` puts the
hidden states and the head beside it again, for the length of one forward or one backward.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._backends.interface import Backend
from policyhead._backends.matmul import Selection, as_rows, multiply, size, sums_in_fp32
from policyhead._head import gathered, plan, sharded
from policyhead._head.gathered import GatheredIds
from policyhead._head.plan import Budget, NeedsGrad, Shape
from policyhead._head.records import Compute, Head, checked_compute
from policyhead._head.sharded import Shard
from policyhead._runtime import checks
from policyhead._runtime.live import IGNORE_INDEX, DeviceChecks, LiveIndex
from policyhead._runtime.operands import TokenOperand, VocabOperand
from policyhead._runtime.torch_modes import working_on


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
    group: Any = None
    vocab_start: int | None = 0  # None if the ranks' rows lie in the ranks' order

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The large tensors, which can get a gradient."""
        return (self.source,) if self.weight is None else (self.source, self.weight, self.bias)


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
    each, one = (temperature, 1.0) if isinstance(temperature, Tensor) else (None, temperature)
    recording = torch.is_grad_enabled()
    args = HeadArgs(
        source, weight, bias, targets, mask, each, support, extra_ids, one, entropy,
        compute.backend, compute.workspace_bytes, compute.round_logits, dtype,
        [recording and x is not None and x.requires_grad for x in (source, weight, bias)],
        tolerance=compute.tolerance, overwrite_logits=compute.overwrite_logits,
    )  # fmt: skip
    if head is None:
        return args
    start = None if checks.is_dtensor(head.weight) else head.vocab_start
    return args._replace(
        logit_scale=head.logit_scale, softcap=head.softcap, vocab_size=head.vocab_size,
        group=head.group, vocab_start=start,
    )  # fmt: skip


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
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype


@dataclass(frozen=True)
class HeadProblem:
    """A call but for its large inputs. Its rows are the live ones."""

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

    @property
    def shape(self) -> Shape:
        return self.budget.shape


def _usable(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can read this weight as it lies."""
    return weight.dtype == dtype and weight.stride(1) == 1 and weight.stride(0) >= weight.shape[1]


def _budget(args: HeadArgs, vocab: int, fused: bool) -> Budget:
    hidden, weight, bias, needs = args.source, args.weight, args.bias, NeedsGrad(*args.needs_grad)
    limits, sum_dtype = plan.limits_for(hidden.device), checks.accum_dtype(args.dtype)
    if weight is None:
        shape = Shape(vocab, 0, needs, sum_dtype, from_logits=True)
        return Budget.for_logits(shape, limits, args.workspace_bytes)
    sum_size = sum_dtype.itemsize
    copies = 0 if _usable(weight, args.dtype) else weight.numel() * args.dtype.itemsize
    if bias is not None:
        copies += len(bias) * sum_size * (needs.bias + (not bias.is_contiguous()))
    if args.group is not None and needs.hidden:
        copies += hidden.numel() * sum_size
    shape = Shape(
        vocab,
        weight.shape[1],
        needs,
        odds_dtype=args.dtype if fused or sums_in_fp32(hidden.device, args.dtype) else sum_dtype,
        sum_size=sum_size,
        copies=copies,
        accumulators=weight.numel() * sum_size * (needs.weight and weight.dtype != sum_dtype),
        fused=fused,
        fp16_hidden=hidden.dtype == torch.float16,
        support=args.support is not None,
        extra_ids=args.extra_ids is not None,
        sharded=args.group is not None,
    )
    return Budget.of(shape, limits, args.workspace_bytes, bool(args.tolerance))


def prepare(args: HeadArgs, pending: DeviceChecks | None = None) -> HeadProblem:
    """Check the tensors' values and find the live rows. `pending` may bring a loss's checks."""
    pending = pending or DeviceChecks.of(args.targets, args.mask)
    device, sum_dtype, shard = args.source.device, checks.accum_dtype(args.dtype), None
    vocab = args.vocab_size or (args.source.shape[-1] if args.weight is None else len(args.weight))
    if args.group is not None:
        masked = args.targets.long().where(pending.mask, -1)
        rows = len(args.inputs[1])
        shard = sharded.locate(args.group, args.vocab_start, rows, args.vocab_size, masked)
        vocab = shard.vocab
    name = backends.choose(args.backend, device, args.dtype)
    budget = _budget(args, vocab if shard is None else shard.rows, fused=name == "triton")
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
    if args.temperatures is None:
        scales = targets.new_full(
            targets.shape, args.logit_scale / args.temperature, dtype=sum_dtype
        )
    else:
        scales = (args.logit_scale / live.gather(each).to(sum_dtype)).contiguous()
    ids = GatheredIds.of(live, targets, args.support, args.extra_ids) if gathers else None
    if shard is not None:
        # Any column will do for a row whose target is elsewhere: it only sets the shift.
        targets = shard.local(targets)
        targets, shard = targets.clamp(min=0), shard._replace(owned=targets >= 0)
    return HeadProblem(
        live, targets, scales, args.entropy,
        None if args.softcap is None else args.softcap / args.logit_scale,
        args.round_logits, args.dtype, backend, budget, ids, shard, args.overwrite_logits,
        args.tolerance, scales.new_zeros(()) if args.tolerance else None,
    )  # fmt: skip


class Operands:
    """A problem with its hidden states and its head, in the form that a backend takes."""

    def __init__(
        self, problem: HeadProblem, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> None:
        self.problem, self.backend, self.shape = problem, problem.backend, problem.shape
        self.hidden, self.weight, self.device = hidden, weight, hidden.device
        vocab, dtype = self.shape.vocab, problem.dtype
        real = weight.detach() if vocab == weight.shape[0] else weight.detach()[:vocab]
        if not _usable(real, dtype):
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
            return self.hidden.detach().view(-1, self.shape.width)[rows]
        matrix, places = self.hidden_rows
        out = torch.empty(size(rows), self.shape.width, dtype=dtype, device=self.device)
        self.backend.copy_rows(matrix, out, factors=factors, source_rows=places[rows])
        return out

    def tokens(self, rows: Selection) -> TokenOperand:
        hidden = self.scaled_hidden(rows, None, self.problem.dtype)
        return TokenOperand(hidden, self.problem.targets[rows], self.problem.scales[rows])

    def accumulators(self, *shape: int) -> Tensor:
        return self.problem.scales.new_empty(shape)

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        multiply(left, right, out, self.backend.spare_bytes, add)
