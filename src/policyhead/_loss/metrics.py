"""Metrics that merge exactly over micro-batches and ranks."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._runtime import checks, collectives


class _Tally(NamedTuple):
    value: Tensor  # the sum, or the extreme; 0 if there are no tokens
    tokens: int


def _is_extreme(name: str) -> bool:
    return name.endswith(("_max", "_min"))


def _fold(name: str, values: Tensor) -> Tensor:
    dtype = checks.float64_if_supported(values.device)
    if not _is_extreme(name):
        return values.sum(dtype=dtype)
    # With no branch on the number of values, which torch.compile does not know.
    sign = 1 if name.endswith("_max") else -1
    extreme = sign * F.pad(sign * values.to(dtype), (0, 1), value=-torch.inf).max()
    return extreme.where(torch.ones_like(values, dtype=torch.bool).any(), 0.0)


def _merge(name: str, a: _Tally, b: _Tally) -> _Tally:
    if not (a.tokens and b.tokens):
        return a if a.tokens else b
    return _Tally(_fold(name, torch.stack([a.value, b.value.to(a.value)])), a.tokens + b.tokens)


class Metrics(Mapping[str, Tensor]):
    """A mapping of names to detached scalars. `float(metrics[name])` reads one.

    A value is the mean over live tokens, or their extreme if its name ends in `_max` or `_min`;
    with no tokens it is 0. `a + b` and `sum(...)` give the metrics of the batches taken together,
    and `Metrics()` is the empty start.
    """

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}

    @classmethod
    def _of(cls, per_token: Mapping[str, Tensor]) -> "Metrics":
        metrics = cls()
        for name, values in per_token.items():
            metrics._tallies[name] = _Tally(_fold(name, values.detach()), len(values))
        return metrics

    def _add(self, name: str, tally: _Tally) -> None:
        known = self._tallies.get(name)
        self._tallies[name] = tally if known is None else _merge(name, known, tally)

    def __getitem__(self, name: str) -> Tensor:
        value, tokens = self._tallies[name]
        return value / (1 if _is_extreme(name) else max(tokens, 1))

    def __iter__(self) -> Iterator[str]:
        return iter(self._tallies)

    def __len__(self) -> int:
        return len(self._tallies)

    def __add__(self, other: "Metrics") -> "Metrics":
        if not isinstance(other, Metrics):
            return NotImplemented
        total = Metrics()
        for name, tally in (*self._tallies.items(), *other._tallies.items()):
            total._add(name, tally)
        return total

    def __radd__(self, other: int) -> "Metrics":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={float(x):.4g}' for name, x in self.items())})"

    def all_reduce(self, group: collectives.Group = None) -> "Metrics":
        """The metrics of all ranks in `group` together, on the CPU. Every rank must call it.

        The ranks may hold different names, or none.
        """
        mine = [(name, float(value), tokens) for name, (value, tokens) in self._tallies.items()]
        near = next((value.device for value, _ in self._tallies.values()), None)
        ranks, total = collectives.resolve(group, "whose metrics are merged"), Metrics()
        for theirs in collectives.gather(mine, ranks, near):
            for name, value, tokens in theirs:
                on_host = torch.tensor(value, dtype=torch.float64, device="cpu")
                total._add(name, _Tally(on_host, tokens))
        return total
