"""`RaggedIds`: lists of ids of unlike lengths, such as a top-p sampler's supports."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import SupportsIndex

import torch
from torch import Tensor

from policyhead._packing.packs import integers, ranges
from policyhead._runtime.operands import upload


@dataclass(frozen=True, eq=False)
class RaggedIds:
    """One list for each token, end to end on the host, so that a long one costs only itself."""

    ids: Tensor  # int64
    counts: Tensor  # int64: each list's length

    @classmethod
    def of_lists(cls, lists: Sequence[Sequence[int]]) -> "RaggedIds":
        return cls(integers(itertools.chain.from_iterable(lists)), integers(map(len, lists)))

    @classmethod
    def of_padded(cls, matrix: Tensor) -> "RaggedIds":
        real = matrix != -1
        return cls(matrix[real], real.sum(1))

    @classmethod
    def joined(cls, parts: Sequence["RaggedIds"]) -> "RaggedIds":
        return cls(torch.cat([x.ids for x in parts]), torch.cat([x.counts for x in parts]))

    @cached_property
    def _starts(self) -> Tensor:
        return self.counts.cumsum(0) - self.counts

    def owners(self) -> Tensor:
        """Each id's list."""
        return torch.repeat_interleave(self.counts)

    def padded(
        self, rows: Tensor | slice, device: torch.device, dtype: torch.dtype = torch.int64
    ) -> Tensor:
        """Those lists as a matrix, padded with -1 to the longest of them.

        Only the ids travel to the device, where the padding is made.
        """
        counts = self.counts[rows]
        width = int(counts.max()) if len(counts) else 0
        ids = self.ids[ranges(self._starts[rows], counts)].to(dtype)
        places = ranges(torch.arange(len(counts), device="cpu") * width, counts)
        matrix = torch.full((len(counts), width), -1, dtype=dtype, device=device)
        matrix.view(-1)[upload(places, device)] = upload(ids, device)
        return matrix

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: SupportsIndex | slice | Tensor) -> Tensor:
        """One list, or several as a padded matrix."""
        if isinstance(index, slice) or (isinstance(index, Tensor) and index.dim()):
            return self.padded(index, self.ids.device)
        row = operator.index(index)
        return self.ids.narrow(0, int(self._starts[row]), int(self.counts[row])).clone()

    def tolist(self) -> list[list[int]]:
        return [self[row].tolist() for row in range(len(self))]
