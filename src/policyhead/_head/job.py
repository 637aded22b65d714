"""A checked call on hidden states, and its operands in the form that a backend takes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._backends.matmul import Selection, as_rows, multiply, size, sums_in_fp32
from policyhead._head import plan, request, shards
from policyhead._head.plan import Costs, Plan, Wanted
from policyhead._head.records import Compute, Head, checked_compute
from policyhead._head.request import Query, Request
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex
from policyhead._runtime.operands import TokenOperand, VocabOperand
from policyhead._runtime.torch_modes import working_on


def _check_head(head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Sharding can change these shapes between calls."""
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


def _usable(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype and weight.stride(1) == 1 and weight.stride(0) >= weight.shape[1]


class Call:
    """A call whose shapes and options are checked. Making one reads no tensor's values."""

    def __init__(
        self,
        hidden: Tensor,
        head: Head | Tensor,
        query: Query,
        compute: Compute | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(head, (Head, Tensor)):
            raise TypeError(
                f"head must be a [V, H] tensor or a policyhead.Head, got {type(head).__name__}. "
                "For a plain linear layer pass Head(layer.weight, bias=layer.bias); that leaves "
                "out any adapter or quantisation on the layer"
            )
        self.head = head = head if isinstance(head, Head) else Head(head)
        self.query = query
        self.compute = checked_compute(head._compute if compute is None else compute)
        weight, bias = head.weight, head.bias
        if head.group is not None:
            hidden = shards.local_part("hidden", hidden, head.group, cut=False)
            weight = shards.local_part("head weight", weight, head.group)
            bias = shards.local_part("bias", bias, head.group)
        query.check_shapes("hidden", checks.floats("hidden", hidden))
        _check_head(head, hidden, weight, bias)
        self.inputs = (hidden, weight, bias)
        recording = torch.is_grad_enabled()
        self.wanted = Wanted(
            *(recording and t is not None and t.requires_grad for t in self.inputs)
        )
        self.dtype = dtype or _matmul_dtype(hidden, weight)
        request.check_rounding(self.compute.round_logits, self.dtype)

    def _costs(self, vocab: int, odds_dtype: torch.dtype, fused: bool) -> Costs:
        (hidden, weight, bias), sum_dtype = self.inputs, checks.accum_dtype(self.dtype)
        sum_size = sum_dtype.itemsize
        copies = 0 if _usable(weight, self.dtype) else weight.numel() * self.dtype.itemsize
        if bias is not None:
            copies += len(bias) * sum_size * (self.wanted.bias + (not bias.is_contiguous()))
        if self.head.group is not None and self.wanted.hidden:
            copies += hidden.numel() * sum_size
        summed_apart = self.wanted.weight and weight.dtype != sum_dtype
        accumulators = weight.numel() * sum_size * summed_apart
        return Costs(
            vocab, weight.shape[1], odds_dtype.itemsize, sum_size, copies, accumulators, fused
        )

    def _shard(self, device_checks: DeviceChecks) -> shards.Shard | None:
        head, rows = self.head, self.inputs[1].shape[0]
        if head.group is None:
            return None
        start = None if checks.is_dtensor(head.weight) else head.vocab_start
        targets = self.query.targets.long().where(device_checks.mask, -1)
        return shards.locate(head.group, start, rows, head.vocab_size, targets)

    def job(
        self,
        device_checks: DeviceChecks,
        finish: Callable[[DeviceChecks], LiveIndex] = DeviceChecks.sync,
    ) -> "Job":
        """Add the head's rules to `device_checks`, and have `finish` read it from the device."""
        head, compute, device = self.head, self.compute, self.inputs[0].device
        shard, sum_dtype = self._shard(device_checks), checks.accum_dtype(self.dtype)
        vocab = (head.vocab_size or self.inputs[1].shape[0]) if shard is None else shard.rows
        name = backends.choose(compute.backend, device, self.dtype)
        narrow = name == "triton" or sums_in_fp32(device, self.dtype)
        odds_dtype = self.dtype if narrow else sum_dtype
        costs = self._costs(vocab, odds_dtype, fused=name == "triton")
        schedule = Plan(
            costs, plan.limits_for(device), compute.workspace_bytes, bool(compute.tolerance)
        )
        backend = backends.create(name, schedule.spare)
        self.query.check_values(device_checks, vocab if shard is None else shard.vocab, backend)
        with working_on(device):
            live = finish(device_checks)
        return Job(
            **vars(self.query.request(live, backend, sum_dtype, head.logit_scale, shard)),
            vocab=vocab,
            cap=None if head.softcap is None else head.softcap / head.logit_scale,
            rounded=compute.round_logits,
            dtype=self.dtype,
            odds_dtype=odds_dtype,
            wanted=self.wanted,
            plan=schedule,
            tolerance=compute.tolerance,
            dropped=torch.zeros((), dtype=sum_dtype, device=device) if compute.tolerance else None,
        )


@dataclass(frozen=True)
class Job(Request):
    """All of a call but its three large inputs, which autograd holds."""

    vocab: int  # on this rank
    cap: float | None
    rounded: bool
    dtype: torch.dtype  # of the matmul's operands
    odds_dtype: torch.dtype
    wanted: Wanted
    plan: Plan
    tolerance: float
    dropped: Tensor | None  # the largest share dropped so far, if there is a tolerance

    @property
    def stores_odds(self) -> bool:
        return self.odds_dtype != torch.float16  # whose range cannot hold them


class Operands:
    """A job with its inputs, for the length of one forward or one backward."""

    def __init__(self, job: Job, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.job, self.backend = job, job.backend
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.width, self.device = hidden.shape[-1], hidden.device
        real = weight.detach() if job.vocab == weight.shape[0] else weight.detach()[: job.vocab]
        if not _usable(real, job.dtype):
            real = real.new_empty(real.shape, dtype=job.dtype).copy_(real)
        real_bias = None if bias is None else bias.detach()[: job.vocab].contiguous()
        self.projection = VocabOperand(real, real_bias, job.cap, job.rounded)
        # Triton picks its loads, and with them its order of summation, by a pointer's alignment.
        ready = hidden.dtype == job.dtype and hidden.is_contiguous() and hidden.data_ptr() % 16 == 0
        self.in_place = ready and job.live.dense

    @cached_property
    def hidden_rows(self) -> tuple[Tensor, Tensor]:
        return as_rows(self.hidden.detach(), self.job.live.index)

    def scaled_hidden(self, rows: Selection, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        as_it_is = factors is None and dtype == self.job.dtype
        if as_it_is and self.in_place and isinstance(rows, slice):
            return self.hidden.detach().view(-1, self.width)[rows]
        matrix, places = self.hidden_rows
        out = torch.empty(size(rows), self.width, dtype=dtype, device=self.device)
        self.backend.copy_rows(matrix, out, factors=factors, source_rows=places[rows])
        return out

    def rows(self, rows: Selection) -> TokenOperand:
        hidden = self.scaled_hidden(rows, None, self.job.dtype)
        return TokenOperand(hidden, self.job.targets[rows], self.job.scales[rows])

    def accumulators(self, *shape: int) -> Tensor:
        return self.job.scales.new_empty(shape)

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        multiply(left, right, out, self.backend.spare_bytes, add)
