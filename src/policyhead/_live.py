"""Finds a call's live tokens and checks their values, in one read from the device."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from policyhead import _checks

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Live:
    """The live tokens of a batch, in the order in which they are worked on."""

    shape: torch.Size  # of the batch's token tensors
    device: torch.device
    chosen: Tensor | None  # their flat positions; None if all are live and in their own place

    def __len__(self) -> int:
        return self.shape.numel() if self.chosen is None else self.chosen.shape[0]

    @property
    def dense(self) -> bool:
        return self.chosen is None

    @cached_property
    def index(self) -> Tensor:
        return torch.arange(len(self), device=self.device) if self.chosen is None else self.chosen

    def take(self, values: Tensor) -> Tensor:
        """`[*shape, ...]` to `[live, ...]`."""
        flat = values.reshape(self.shape.numel(), *values.shape[len(self.shape) :])
        # Autograd cannot save a tensor that was made under inference_mode, but can save a copy.
        if self.dense and not flat.is_inference():
            return flat
        return flat.index_select(0, self.index)

    def spread(self, values: Tensor) -> Tensor:
        """`[live, ...]` to `[*shape, ...]`, with 0 where masked."""
        if not self.dense:
            zeros = values.new_zeros(self.shape.numel(), *values.shape[1:])
            values = zeros.index_copy(0, self.index, values)
        return values.reshape((*self.shape, *values.shape[1:]))


class Census:
    """Collects what the host must know of a batch, so that it waits for the device only once."""

    def __init__(self, mask: Tensor, name: str = "mask") -> None:
        self.mask = mask.bool()
        self._rules: list[tuple[Tensor, Tensor, str]] = []
        self._questions: dict[str, Tensor] = {}
        self.answers: dict[str, int] = {}
        if mask.dtype != torch.bool:
            self.forbid(mask != 1, mask, f"{name} must hold only 0 and 1")

    @classmethod
    def of(cls, targets: Tensor, mask: Tensor | None) -> "Census":
        if mask is None:
            return cls(targets.long() != IGNORE_INDEX)
        return cls(
            _checks.shaped("mask", _checks.tensor("mask", mask, targets.device), targets.shape)
        )

    def forbid(self, wrong: Tensor, values: Tensor, rule: str) -> None:
        """Raise from `finish` if `wrong` is set at a live token."""
        self._rules.append((wrong & self.mask, values, rule))

    def ask(self, name: str, integer: Tensor) -> None:
        """Have `finish` put this scalar in `answers`."""
        self._questions[name] = integer

    def finish(self) -> Live:
        sets = torch.stack([self.mask, *(wrong for wrong, _, _ in self._rules)])
        numbers = sets.reshape(len(sets), self.mask.numel()).sum(1)
        if self._questions:
            numbers = torch.cat([numbers, torch.stack(list(self._questions.values()))])
        # The call's one host sync: the count sizes the work, and a wrong id must raise.
        count, *rest = numbers.tolist()
        for (wrong, values, rule), faults in zip(self._rules, rest, strict=False):
            if faults:
                where = tuple(wrong.nonzero()[0].tolist())
                raise ValueError(f"{rule}; found {values[where].tolist()} at position {where}")
        self.answers = dict(zip(self._questions, rest[len(self._rules) :], strict=True))
        if count == self.mask.numel():
            chosen = None
        elif self.mask.is_cuda:
            chosen = torch.nonzero_static(self.mask.reshape(-1), size=count)[:, 0]
        else:
            chosen = self.mask.reshape(-1).nonzero()[:, 0]
        return Live(self.mask.shape, self.mask.device, chosen)
