"""Finds a call's live tokens and checks their values, in one read from the device."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from policyhead._runtime import checks
from policyhead._runtime.operands import Partition

IGNORE_INDEX = -100


def live_mask(targets: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return targets.long() != IGNORE_INDEX
    return checks.shaped("mask", checks.tensor("mask", mask, targets.device), targets.shape)


class LiveIndex:
    """The live tokens of a batch, in the order in which they are worked on."""

    def __init__(
        self,
        shape: torch.Size,
        device: torch.device,
        positions: Tensor | None,
        ids: Tensor | None = None,
    ) -> None:
        """`positions` are flat; None means that all tokens are live and in their own place."""
        self.shape, self.device = shape, device  # of the batch's token tensors
        self.dense, self._positions = positions is None, positions
        self.ids = ids  # the live token ids, if the check of their range has gathered them
        self.sequence_count: int | None = None  # if there are `seq_ids` and the host has read them

    def __len__(self) -> int:
        return self.shape.numel() if self._positions is None else self._positions.shape[0]

    @property
    def positions(self) -> Tensor:
        if self._positions is None:  # by hand, since Dynamo cannot trace a cached property
            self._positions = torch.arange(len(self), device=self.device)
        return self._positions

    def gather(self, values: Tensor) -> Tensor:
        """`[*shape, ...]` to `[live, ...]`."""
        flat = values.reshape(self.shape.numel(), *values.shape[len(self.shape) :])
        # Autograd cannot save a tensor that was made under inference_mode, but can save a copy.
        if self.dense and not flat.is_inference():
            return flat
        return flat.index_select(0, self.positions)

    def scatter(self, values: Tensor) -> Tensor:
        """`[live, ...]` to `[*shape, ...]`, with 0 where masked."""
        if not self.dense:
            zeros = values.new_zeros(self.shape.numel(), *values.shape[1:])
            values = zeros.index_copy(0, self.positions, values)
        return values.reshape((*self.shape, *values.shape[1:]))


class DeviceChecks:
    """Collects what the host must know of a batch, so that it waits for the device only once."""

    def __init__(self, mask: Tensor, name: str = "mask") -> None:
        self._given, self._name = mask, name
        self._rules: list[tuple[Tensor, Tensor, str]] = []
        self._ids: tuple[Tensor, int, str] | None = None
        self._partition: Callable[..., Partition] | None = None
        self._finite: dict[str, tuple[Tensor, Tensor]] = {}  # as given, and as computed with
        self._logps: list[str] = []
        self._seq_ids: Tensor | None = None

    @cached_property
    def mask(self) -> Tensor:
        return self._given.bool()

    @classmethod
    def of(cls, targets: Tensor, mask: Tensor | None) -> "DeviceChecks":
        return cls(live_mask(targets, mask))

    def reject(self, wrong: Tensor, values: Tensor, rule: str) -> None:
        """Have `sync` raise if `wrong` is set at a live token."""
        self._rules.append((wrong & self.mask, values, rule))

    def require_ids(
        self, ids: Tensor, vocab: int, rule: str, partition: Callable[..., Partition] | None = None
    ) -> None:
        """Live `ids` must lie in `[0, vocab)`. A backend's `partition` checks that faster."""
        self._ids, self._partition = (ids, vocab, rule), partition

    def require_finite(self, name: str, values: Tensor, dtype: torch.dtype, is_logp: bool) -> None:
        """Live `values` must be finite in `dtype`, and no logp a server's mark for an unknown."""
        self._finite[name] = values, values.to(dtype)
        if is_logp:
            self._logps.append(name)

    def order_by(self, seq_ids: Tensor) -> None:
        """Have `sync` count the sequences, and put each one's tokens together."""
        rule = "seq_ids must be 0, 1, 2, ... at live positions (-1 is for positions in no sequence)"
        self.reject(seq_ids < 0, seq_ids, rule)
        self._seq_ids = seq_ids if seq_ids.numel() else None

    def sync(self) -> LiveIndex:
        """Wait for the device, since the count sizes the work and a wrong id must raise."""
        shape, device, total = self._given.shape, self._given.device, self._given.numel()
        ids, checked = None, False
        values = torch.stack([x for _, x in self._finite.values()]) if self._finite else None
        if self._partition is not None and self._ids is not None and total:
            rows = None if values is None else values.reshape(-1, total)
            found = self._partition(self._given.ravel(), self._ids[0].ravel(), self._ids[1], rows)
            (count, faults), (sequences, unordered) = self._read(found.numbers)
            positions, ids, checked = found.order[:count], found.ids[:count], not faults
        # Without a fast check these rules do its work. After one, they name the fault that it
        # found, or clear a value that only looks like a server's mark, as an advantage might.
        if not checked:
            self._add_own_rules(values)
            (count,), (sequences, unordered) = self._read(self.mask.sum().view(1))
            if count < total or unordered:
                positions = _nonzero(self.mask.reshape(-1), count)
        if unordered and self._seq_ids is not None:
            positions = positions[self._seq_ids.reshape(-1)[positions].argsort(stable=True)]
            live = LiveIndex(shape, device, positions)
        else:
            live = LiveIndex(shape, device, None if count == total else positions, ids)
        live.sequence_count = sequences
        return live

    def _add_own_rules(self, values: Tensor | None) -> None:
        others, self._rules = self._rules, []
        if self._given.dtype != torch.bool:
            self.reject(self._given != 1, self._given, f"{self._name} must hold only 0 and 1")
        if self._ids is not None:
            ids, vocab, rule = self._ids
            self.reject(ids.long().clamp(0, vocab - 1) != ids, ids, rule)
        if values is not None:
            for name, wrong in zip(self._finite, ~values.isfinite(), strict=True):
                rule = f"{name} {checks.finite_rule(values.dtype)}"
                self.reject(wrong, self._finite[name][0], rule)
        for name in self._logps:
            logp, rule = self._finite[name][0], f"{name} {checks.unknown_logp_rule(name)}"
            self.reject(checks.marks_unknown(logp), logp, rule)
        self._rules += others

    def _read(self, counts: Tensor) -> tuple[list[int], list[int]]:
        """Read `counts`, and the numbers of sequences and of tokens out of their order.

        `counts` holds the live tokens, and perhaps the faults that `partition` found. A broken rule
        raises, unless there are such faults, which may be its cause.
        """
        numbers = [counts]
        if self._rules:
            sets = torch.stack([wrong for wrong, _, _ in self._rules])
            numbers.append(sets.reshape(len(sets), self._given.numel()).sum(1))
        if self._seq_ids is not None:
            ids = torch.where(self.mask, self._seq_ids.long(), -1).reshape(-1)
            highest = ids.cummax(0).values
            numbers.append(torch.stack([highest[-1] + 1, ((highest != ids) & (ids >= 0)).sum()]))
        values = (torch.cat(numbers) if len(numbers) > 1 else counts).tolist()
        counted, rest = values[: counts.shape[0]], values[counts.shape[0] :]
        has_faults = any(counted[1:])
        for (wrong, found, rule), broken in zip(self._rules, rest, strict=False):
            if broken and not has_faults:
                where = tuple(wrong.nonzero()[0].tolist())
                raise ValueError(f"{rule}; found {found[where].tolist()} at position {where}")
        return counted, rest[len(self._rules) :] or [0, 0]


def _nonzero(flags: Tensor, count: int) -> Tensor:
    """On a GPU, plain `nonzero` would wait for the device again."""
    return (torch.nonzero_static(flags, size=count) if flags.is_cuda else flags.nonzero())[:, 0]


class AsyncScalar:
    """An integer on its way to the host. Work queued meanwhile hides the wait."""

    def __init__(self, number: Tensor) -> None:
        self._number = number.to("cpu", non_blocking=number.is_cuda)
        self._arrival = torch.cuda.current_stream().record_event() if number.is_cuda else None

    def wait(self) -> int:
        if self._arrival is not None:
            self._arrival.synchronize()  # a host sync, which each caller accounts for
        return int(self._number)
