"""A checked call on hidden states, and its operands in the form that a backend takes."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._head import backend as backends
from policyhead._head import plan, request
from policyhead._head.matrices import Selection, as_rows, multiply, size, sums_in_fp32
from policyhead._head.plan import Costs, Plan, Wanted
from policyhead._head.records import Compute, Head, checked_compute
from policyhead._live import Census, Live
from policyhead._operands import Projection, Rows


def _real_rows(head: Head, hidden: Tensor) -> int:
    """Check the head's shapes, which sharding can change between calls, and return V."""
    weight = _checks.tensor("head weight", head.weight, hidden.device)
    if weight.dim() != 2 or weight.numel() == 0:
        raise ValueError(
            f"head weight must be [V, H], got shape {tuple(weight.shape)}. If ZeRO-3 or FSDP has "
            "sharded it, make this call inside the forward of the module that owns it, where it "
            "is gathered"
        )
    if weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"head weight must be [V, H] with H = {hidden.shape[-1]}, the last axis of hidden; "
            f"got {tuple(weight.shape)}"
        )
    if head.bias is not None:
        bias = _checks.tensor("bias", head.bias, hidden.device)
        _checks.shaped("bias", bias, weight.shape[:1], like="the weight's first axis")
    if head.vocab_size is not None and head.vocab_size > len(weight):
        raise ValueError(f"vocab_size={head.vocab_size} exceeds the weight's {len(weight)} rows")
    return head.vocab_size or len(weight)


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype


def _usable(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype and weight.stride(1) == 1 and weight.stride(0) >= weight.shape[1]


class Call:
    """The checks and choices that come before the host reads anything from the device."""

    def __init__(
        self, hidden: Tensor, head: Head | Tensor, targets: Tensor, compute: Compute | None
    ) -> None:
        if not isinstance(head, Head | Tensor):
            raise TypeError(
                f"head must be a [V, H] tensor or a policyhead.Head, got {type(head).__name__}. "
                "For a plain linear layer pass Head(layer.weight, bias=layer.bias); that leaves "
                "out any adapter or quantisation on the layer"
            )
        self.hidden = _checks.floats("hidden", hidden)
        self.head = head if isinstance(head, Head) else Head(head)
        self.targets = targets
        self.compute = checked_compute(self.head._compute if compute is None else compute)
        request.check_targets(targets, "hidden", hidden)
        self.vocab = _real_rows(self.head, hidden)
        self.inputs = (hidden, self.head.weight, self.head.bias)
        recording = torch.is_grad_enabled()
        self.wanted = Wanted(
            *(recording and t is not None and t.requires_grad for t in self.inputs)
        )
        self.dtype = _matmul_dtype(hidden, self.head.weight)
        request.check_rounding(self.compute.round_logits, self.dtype)
        self.sum_dtype = _checks.wide(self.dtype)
        name = backends.choose(self.compute.backend, hidden.device, self.dtype)
        narrow = name == "triton" or sums_in_fp32(hidden.device, self.dtype)
        self.odds_dtype = self.dtype if narrow else self.sum_dtype
        self.plan = Plan(
            self._costs(), plan.limits_for(hidden.device), self.compute.workspace_bytes
        )
        self.backend = backends.create(name, self.plan.spare)

    def _costs(self) -> Costs:
        weight, bias, sum_size = self.head.weight, self.head.bias, self.sum_dtype.itemsize
        copies = 0 if _usable(weight, self.dtype) else weight.numel() * self.dtype.itemsize
        if bias is not None:
            copies += len(bias) * sum_size * (self.wanted.bias + (not bias.is_contiguous()))
        summed_apart = self.wanted.weight and weight.dtype != self.sum_dtype
        accumulators = weight.numel() * sum_size * summed_apart
        width = weight.shape[1]
        return Costs(self.vocab, width, self.odds_dtype.itemsize, sum_size, copies, accumulators)

    def check_values(self, census: Census, temperature: float | Tensor) -> None:
        request.check_values(census, self.targets, self.vocab, temperature)

    def job(self, live: Live, temperature: float | Tensor, entropy: bool) -> "Job":
        head = self.head
        return Job(
            live=live,
            targets=request.live_targets(live, self.targets),
            scales=request.live_scales(live, head.logit_scale, temperature, self.sum_dtype),
            entropy=entropy,
            vocab=self.vocab,
            cap=None if head.softcap is None else head.softcap / head.logit_scale,
            rounded=self.compute.round_logits,
            dtype=self.dtype,
            odds_dtype=self.odds_dtype,
            wanted=self.wanted,
            plan=self.plan,
            backend=self.backend,
        )


@dataclass(frozen=True)
class Job:
    """All of a call but its three large inputs, which autograd holds. Rows are live rows."""

    live: Live
    targets: Tensor
    scales: Tensor
    entropy: bool
    vocab: int
    cap: float | None
    rounded: bool
    dtype: torch.dtype  # of the matmul's operands
    odds_dtype: torch.dtype
    wanted: Wanted
    plan: Plan
    backend: backends.Backend

    @property
    def stores_odds(self) -> bool:
        return self.odds_dtype != torch.float16  # whose range cannot hold them


class Operands:
    """A job with its inputs, for the length of one forward or one backward."""

    def __init__(self, job: Job, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.job, self.backend = job, job.backend
        self.hidden, self.weight, self.bias = hidden, weight, bias
        self.width, self.device = hidden.shape[-1], hidden.device
        real = weight.detach()[: job.vocab]
        if not _usable(real, job.dtype):
            real = real.new_empty(real.shape, dtype=job.dtype).copy_(real)
        real_bias = None if bias is None else bias.detach()[: job.vocab].contiguous()
        self.projection = Projection(real, real_bias, job.cap, job.rounded)
        # Triton picks its loads, and with them its order of summation, by a pointer's alignment.
        ready = hidden.dtype == job.dtype and hidden.is_contiguous() and hidden.data_ptr() % 16 == 0
        self._in_place = ready and job.live.dense

    @cached_property
    def _hidden_rows(self) -> tuple[Tensor, Tensor]:
        return as_rows(self.hidden.detach(), self.job.live.index)

    def scaled_hidden(self, rows: Selection, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
        as_it_is = factors is None and dtype == self.job.dtype
        if as_it_is and self._in_place and isinstance(rows, slice):
            return self.hidden.detach().view(-1, self.width)[rows]
        matrix, places = self._hidden_rows
        out = torch.empty(size(rows), self.width, dtype=dtype, device=self.device)
        self.backend.copy_rows(matrix, out, factors=factors, source_rows=places[rows])
        return out

    def rows(self, rows: Selection) -> Rows:
        hidden = self.scaled_hidden(rows, None, self.job.dtype)
        return Rows(hidden, self.job.targets[rows], self.job.scales[rows])

    def accumulators(self, *shape: int) -> Tensor:
        return self.job.scales.new_empty(shape)

    def multiply(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        multiply(left, right, out, self.backend.spare_bytes, add)
