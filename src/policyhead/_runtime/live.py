"""Finds a call's live tokens and checks their values, in one read from the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from policyhead._runtime import checks
from policyhead._runtime.operands import Partition

IGNORE_INDEX = -100


@dataclass(frozen=True)
class LiveIndex:
    """The live tokens of a batch, in the order in which they are worked on."""

    shape: torch.Size  # of the batch's token tensors
    device: torch.device
    chosen: Tensor | None  # their flat positions; None if all are live and in their own place
    ids: Tensor | None = None  # their token ids, if the census has gathered them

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


class DeviceChecks:
    """Collects what the host must know of a batch, so that it waits for the device only once."""

    def __init__(self, mask: Tensor, name: str = "mask") -> None:
        self._given, self._name = mask, name
        self._rules: list[tuple[Tensor, Tensor, str]] = []
        self._questions: dict[str, Tensor] = {}
        self._ids: tuple[Tensor, int, str] | None = None
        self._partition: Callable[[Tensor, Tensor, int], Partition] | None = None
        self.answers: dict[str, int] = {}

    @cached_property
    def mask(self) -> Tensor:
        return self._given.bool()

    @classmethod
    def of(cls, targets: Tensor, mask: Tensor | None) -> "DeviceChecks":
        if mask is None:
            return cls(targets.long() != IGNORE_INDEX)
        return cls(
            checks.shaped("mask", checks.tensor("mask", mask, targets.device), targets.shape)
        )

    def reject(self, wrong: Tensor, values: Tensor, rule: str) -> None:
        """Raise from `finish` if `wrong` is set at a live token."""
        self._rules.append((wrong & self.mask, values, rule))

    def fetch(self, name: str, integer: Tensor) -> None:
        """Have `finish` put this scalar in `answers`."""
        self._questions[name] = integer

    def require_ids(
        self,
        ids: Tensor,
        vocab: int,
        rule: str,
        partition: Callable[[Tensor, Tensor, int], Partition] | None = None,
    ) -> None:
        """Live `ids` must lie in `[0, vocab)`. A backend's `partition` checks that faster."""
        self._ids, self._partition = (ids, vocab, rule), partition

    def _add_own_rules(self) -> None:
        others, self._rules = self._rules, []
        if self._given.dtype != torch.bool:
            self.reject(self._given != 1, self._given, f"{self._name} must hold only 0 and 1")
        if self._ids is not None:
            ids, vocab, rule = self._ids
            self.reject(ids.long().clamp(0, vocab - 1) != ids, ids, rule)
        self._rules += others

    def _read(self, first: Tensor) -> list[int]:
        """The count in `first`, and any faults after it, which take precedence over the rules."""
        numbers = [first]
        if self._rules:
            sets = torch.stack([wrong for wrong, _, _ in self._rules])
            numbers.append(sets.reshape(len(sets), self._given.numel()).sum(1))
        if self._questions:
            numbers.append(torch.stack(list(self._questions.values())))
        # The call's one host sync: the count sizes the work, and a wrong id must raise.
        values = (torch.cat(numbers) if len(numbers) > 1 else first).tolist()
        own, rest = values[: first.shape[0]], values[first.shape[0] :]
        for (wrong, found, rule), faults in zip(self._rules, rest, strict=False):
            if faults and not any(own[1:]):
                where = tuple(wrong.nonzero()[0].tolist())
                raise ValueError(f"{rule}; found {found[where].tolist()} at position {where}")
        self.answers = dict(zip(self._questions, rest[len(self._rules) :], strict=True))
        return own

    def sync(self) -> LiveIndex:
        shape, device, total = self._given.shape, self._given.device, self._given.numel()
        if self._partition is not None and self._ids is not None and total:
            found = self._partition(self._given.ravel(), self._ids[0].ravel(), self._ids[1])
            count, faults = self._read(found.numbers)
            if not faults:  # otherwise, the rules below say what is wrong
                if count == total:
                    return LiveIndex(shape, device, None, found.ids)
                return LiveIndex(shape, device, found.order[:count], found.ids[:count])
        self._add_own_rules()
        (count,) = self._read(self.mask.sum().view(1))
        if count == total:
            chosen = None
        elif self.mask.is_cuda:
            chosen = torch.nonzero_static(self.mask.reshape(-1), size=count)[:, 0]
        else:
            chosen = self.mask.reshape(-1).nonzero()[:, 0]
        return LiveIndex(shape, device, chosen)


class AsyncScalar:
    """An integer on its way to the host. Work queued meanwhile hides the wait."""

    def __init__(self, number: Tensor) -> None:
        self._number = number.to("cpu", non_blocking=number.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if number.is_cuda else None

    def wait(self) -> int:
        if self._arrival is not None:
            self._arrival.synchronize()  # a host sync, which each caller accounts for
        return int(self._number)
