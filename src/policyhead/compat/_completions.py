"""Liger's and FLA's layout: logits `[B, T + 1, V]`, whose last position scores nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._head.api import token_logprobs
from policyhead._head.records import Compute
from policyhead._loss.static import PaddedLoss, StaticLoss, StaticScores
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks


def scored_shape(logits: Tensor) -> torch.Size:
    """`[B, T]`."""
    if checks.floats("logits", logits).dim() != 3 or 0 in logits.shape[1:]:
        raise ValueError(f"logits must be [B, T + 1, V], got {tuple(logits.shape)}")
    return torch.Size([logits.shape[0], logits.shape[1] - 1])


def last_columns(name: str, value: Tensor, logits: Tensor) -> Tensor:
    """The last T."""
    (rows, length), shape = scored_shape(logits), checks.tensor(name, value).shape
    if len(shape) != 2 or shape[0] != rows or shape[1] < length:
        raise ValueError(f"{name} must be [{rows}, at least {length}], got {tuple(shape)}")
    return value if shape[1] == length else value[:, shape[1] - length :]


@dataclass(frozen=True)
class _Logp:
    differentiable: int = 1

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [logp]


class Completions:
    """Checks a call's tensors, under the caller's `names` for ids and mask, and scores them.

    On Triton, making one starts the forward kernel, which reads the mask itself. The device is
    then busy while the host does the rest.
    """

    def __init__(
        self,
        logits: Tensor,
        ids: Tensor,
        mask: Tensor | None,
        names: tuple[str, str],
        temperature: float = 1.0,
    ) -> None:
        self.logits, self.shape, self.device = logits, scored_shape(logits), logits.device
        self.dtype, self.temperature = checks.accum_dtype(logits.dtype), temperature
        ids = checks.integers(names[0], self.per_token(names[0], ids))
        self.mask = None if mask is None else self.per_token(names[1], mask)
        self._values = _Values(ids, self.mask, logits.shape[2], names)
        scale = 1 / checks.number("temperature", temperature, above=0)
        self._scored = StaticScores.of(logits, ids, self.mask, scale)

    def per_token(self, name: str, value: Tensor) -> Tensor:
        return checks.shaped(name, checks.tensor(name, value, self.device), self.shape, "[B, T]")

    def per_row(self, name: str, value: Tensor) -> Tensor:
        """`[B]` as `[B, T]`."""
        checks.shaped(name, checks.tensor(name, value, self.device), self.shape[:1], "[B]")
        return value.unsqueeze(1).expand(self.shape)

    @cached_property
    def live(self) -> Tensor:
        if self.mask is None:
            return torch.ones(self.shape, dtype=torch.bool, device=self.device)
        return self.mask.bool()

    @property
    def _recording(self) -> bool:
        return torch.is_grad_enabled() and self.logits.requires_grad

    def logp(self, overwrite: bool = False) -> Tensor:
        """`[B, T]`, 0 where masked. With `overwrite`, the backward may reuse the logits."""
        if self._scored is None:
            self._values.check()
            # Masking the last position, instead of slicing it off, spares autograd a copy.
            scores = token_logprobs(
                self.logits, F.pad(self._values.ids, (0, 1)), mask=F.pad(self.live, (0, 1)),
                temperature=self.temperature, compute=Compute(overwrite_logits=overwrite),
            )  # fmt: skip
            return scores.logp[:, :-1].contiguous()
        if self._recording:
            return self.results(_Logp(), [], overwrite)[0]
        return self._scored.logp(self._values.check)

    def results(
        self, loss: PaddedLoss, inputs: Sequence[Tensor], overwrite: bool, fusable: bool = True
    ) -> Sequence[Tensor]:
        """`fusable` says that the loss keeps to `PaddedLoss`'s rule for its results."""
        if self._scored is None or not fusable:
            constants = [x.detach().to(self.dtype) for x in inputs]
            return loss(self.logp(overwrite), self.live, constants)
        return StaticLoss.apply(
            self.logits, self._scored, loss, inputs, overwrite, self._values.check, self._recording
        )


@dataclass(frozen=True)
class _Values:
    """The ids and the mask to check. A graph keeps these, and so need not keep the logits."""

    ids: Tensor
    mask: Tensor | None
    vocab: int
    names: tuple[str, str]

    def check(self) -> None:
        mask = torch.ones_like(self.ids) if self.mask is None else self.mask
        device_checks = DeviceChecks(mask, self.names[1])
        rule = f"{self.names[0]} must lie in [0, {self.vocab}) at live positions"
        device_checks.require_ids(self.ids, self.vocab, rule)
        device_checks.sync()
