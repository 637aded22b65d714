"""Liger's and FLA's layout: logits `[B, T + 1, V]`, whose last position scores nothing."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead import _checks
from policyhead._first_order import first_order
from policyhead._head import backend as backends
from policyhead._head import softmax
from policyhead._head.logits import token_logprobs
from policyhead._head.records import Compute
from policyhead._live import Census
from policyhead._operands import LogitRows, Sums


def scored_shape(logits: Tensor) -> torch.Size:
    """`[B, T]`."""
    if _checks.floats("logits", logits).dim() != 3 or 0 in logits.shape[1:]:
        raise ValueError(f"logits must be [B, T + 1, V], got {tuple(logits.shape)}")
    return torch.Size([logits.shape[0], logits.shape[1] - 1])


def last_columns(name: str, value: Tensor, logits: Tensor) -> Tensor:
    """The last T."""
    (rows, length), shape = scored_shape(logits), _checks.tensor(name, value).shape
    if len(shape) != 2 or shape[0] != rows or shape[1] < length:
        raise ValueError(f"{name} must be [{rows}, at least {length}], got {tuple(shape)}")
    return value if shape[1] == length else value[:, shape[1] - length :]


class Completions:
    """Checks a call's tensors, under the caller's `names` for ids and mask, and scores them."""

    def __init__(
        self, logits: Tensor, ids: Tensor, mask: Tensor | None, names: tuple[str, str]
    ) -> None:
        self.shape, self.device = scored_shape(logits), logits.device
        self.vocab, self.dtype, self.names = logits.shape[2], _checks.wide(logits.dtype), names
        self.ids = _checks.integers(names[0], self._checked(names[0], ids))
        self.mask = None if mask is None else self._checked(names[1], mask)

    def _checked(self, name: str, value: Tensor) -> Tensor:
        return _checks.shaped(name, _checks.tensor(name, value, self.device), self.shape, "[B, T]")

    @cached_property
    def live(self) -> Tensor:
        if self.mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.device)
        return self.mask.bool()

    def per_token(self, name: str, value: Tensor, masked: float = 0.0) -> Tensor:
        """A constant `[B, T]`, with a harmless value where masked."""
        return self._filled(self._checked(name, value), masked)

    def per_row(self, name: str, value: Tensor) -> Tensor:
        """A constant `[B]` as `[B, T]`, with 0 where masked."""
        _checks.shaped(name, _checks.tensor(name, value, self.device), self.shape[:1], "[B]")
        return self._filled(value.unsqueeze(1), 0.0)

    def _filled(self, value: Tensor, masked: float) -> Tensor:
        return value.detach().to(self.dtype).where(self.live, masked)

    def check_values(self) -> None:
        census, ids = Census(self.live if self.mask is None else self.mask, self.names[1]), self.ids
        rule = f"{self.names[0]} must lie in [0, {self.vocab}) at live positions"
        census.forbid((ids < 0) | (ids.long() >= self.vocab), ids, rule)
        census.finish()

    def logp(self, logits: Tensor, temperature: float, overwrite: bool = False) -> Tensor:
        """`[B, T]`, 0 where masked. With `overwrite`, the backward may reuse the logits."""
        scale = 1 / _checks.number("temperature", temperature, above=0)
        fused = backends.choose("auto", self.device, logits.dtype) == "triton"
        if fused and logits.is_contiguous() and self.shape.numel():
            if torch.is_grad_enabled() and logits.requires_grad:
                return _Score.apply(self, scale, overwrite, logits)
            logp, _, floats = _forward(self, logits, scale)
            _raise_faults(self, Sums(*floats[1:]))
            return logp
        self.check_values()
        # Masking the last position, instead of slicing it off, spares autograd a copy.
        ids, mask = F.pad(self.ids, (0, 1)), F.pad(self.live, (0, 1))
        compute = Compute(overwrite_logits=overwrite)
        scores = token_logprobs(logits, ids, mask=mask, temperature=temperature, compute=compute)
        return scores.logp[:, :-1].contiguous()


def _forward(given: Completions, logits: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """logp, and the tables that `score_rows` fills.

    Reading the logits takes about a millisecond, and so would `token_logprobs`'s search for live
    rows before it. Here the kernel reads the mask itself, and the host does not wait.
    """
    from policyhead.compat._kernel import score_rows

    with backends.working_on(logits.device):
        integers, floats = score_rows(logits, given.ids, given.mask, scale)
        sums = Sums(*floats.view(5, *logits.shape[:2])[1:, :, :-1].unbind())
        return softmax.scores(sums, False)[0], integers, floats


def _raise_faults(given: Completions, sums: Sums) -> None:
    if sums.gap.isnan().any():  # the call's one host sync, after its last large kernel
        given.check_values()


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: Completions, scale: float, overwrite: bool, logits: Tensor
    ) -> Tensor:
        logp, *tables = _forward(given, logits, scale)
        ctx.given, ctx.overwrite = given, overwrite
        ctx.save_for_backward(logits, *tables)
        return logp

    @staticmethod
    @first_order
    def backward(ctx: Any, logp_grad: Tensor) -> tuple[None, None, None, Tensor]:
        logits, integers, floats = ctx.saved_tensors
        (places, targets, slots), (scales, *vectors) = integers.unbind(), floats.unbind()
        sums, flat = Sums(*vectors), logits.view(-1, logits.shape[2])
        with backends.working_on(logits.device):
            upstream = softmax.Upstream(F.pad(logp_grad, (0, 1)).reshape(-1), None)
            slopes = softmax.slopes(sums, scales, upstream)
            slots = slots.masked_fill(upstream.logp == 0, -1)
            out = flat if ctx.overwrite else torch.empty_like(flat)
            rows = LogitRows(flat, places, targets, scales)
            backends.create("triton", 0).logit_grads(rows, sums.shift, slopes, slots, out, places)
        if ctx.overwrite:  # a kernel's writes are invisible to autograd
            torch.autograd.graph.increment_version(logits)
        _raise_faults(ctx.given, sums)
        return None, None, None, out.view(logits.shape)
