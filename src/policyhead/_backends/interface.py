"""What the schedules ask of a backend, and which backend serves a call."""

import functools
import importlib.util
from typing import Literal, Protocol

import torch
from torch import Tensor

from policyhead._backends.torch import TorchBackend
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import (
    Comparison,
    LogitGradCoefs,
    LogitRows,
    Partition,
    SoftmaxStats,
    TokenOperand,
    VocabOperand,
)

BackendName = Literal["triton", "torch"]


class Backend(Protocol):
    """Every method gets at least one row, and keeps its own temporaries within `spare_bytes`."""

    spare_bytes: int

    def partition(
        self, flags: Tensor, ids: Tensor | None = None, vocab: int = 0, values: Tensor | None = None
    ) -> Partition:
        """All are contiguous: `flags` and `ids` are `[n]`, and `values` is `[any, n]`.

        With `ids`, a flag must be 1, its id in `[0, vocab)`, and each of its `values` finite and
        not a server's mark for an unknown one.
        """

    def odds(
        self, rows: TokenOperand, vocab: VocabOperand, entropy: bool, out: Tensor | None
    ) -> SoftmaxStats:
        """The rows' softmax. `out` [n, V] gets the odds, with minus their sum at the target.

        Under a soft cap, each stored entry is multiplied by the cap's derivative.
        """

    def recompute_grads(
        self,
        rows: TokenOperand,
        vocab: VocabOperand,
        shift: Tensor,
        coefs: LogitGradCoefs,
        out: Tensor,
    ) -> None:
        """Repeat the matmul, and write the raw logits' gradient to `out`."""

    def odds_to_grads(self, odds: Tensor, targets: Tensor, coefs: LogitGradCoefs) -> None:
        """Turn odds stored without a soft cap into the raw logits' gradient, in place."""

    def gather_logits(
        self,
        hidden: Tensor,
        vocab: VocabOperand,
        ids: Tensor,
        out: Tensor,
        softcap_grad: Tensor | None,
    ) -> None:
        """Write each row's logits at `ids` [n, K], before the scale, and 0 at an id of -1.

        Under a soft cap, `softcap_grad` gets the cap's derivative. All three are contiguous.
        """

    def sum_rows(
        self,
        source: Tensor,
        index: Tensor,
        weights: Tensor,
        starts: Tensor,
        out: Tensor,
        out_rows: Tensor | None = None,
    ) -> None:
        """Row `out_rows[s]` is the sum of `weights * source[index]` from `starts[s]` to the next.

        It is summed in the weights' dtype. Where a weight is 0, its index may be -1.
        """

    def copy_rows(
        self,
        source: Tensor,
        out: Tensor,
        *,
        factors: Tensor | None = None,
        source_rows: Tensor | None = None,
        out_rows: Tensor | None = None,
        add: bool = False,
    ) -> None:
        """`out[out_rows] = source[source_rows] * factors`, or `+=`, rounded once.

        `factors` is one number or one per row. `source` may be `out`, if no row is written that
        another is read from.
        """

    def rescale(self, tensor: Tensor, factor: Tensor) -> None:
        """`tensor *= factor`, for a contiguous tensor and one number, which is usually 1."""

    def column_mass(self, matrix: Tensor, factors: Tensor | None) -> Tensor:
        """Each column's sum of absolute values, with each row times its factor."""

    def keep_columns(self, matrix: Tensor, places: Tensor, count: Tensor) -> Tensor:
        """Move `count` columns left to their places, and sum each row's others, placed at -1."""

    def logit_stats(self, rows: LogitRows, entropy: bool) -> SoftmaxStats:
        """The sums of logits that exist already."""

    def logit_grads(
        self,
        rows: LogitRows,
        shift: Tensor,
        coefs: LogitGradCoefs,
        slots: Tensor,
        out: Tensor,
        out_rows: Tensor,
    ) -> None:
        """Write row `slots[p]`'s gradient to `out[out_rows[p]]`, or zeros where the slot is -1."""

    def paired_stats(
        self, student: LogitRows, teacher: LogitRows, how: Divergence, entropy: bool
    ) -> tuple[SoftmaxStats, SoftmaxStats, Tensor | None]:
        """`logit_stats` of two whole matrices, and any sums that spare `divergence` its read."""

    def divergence(self, compared: Comparison, sums: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's divergence, and its centre; see `_head/divergence.py`."""

    def divergence_grads(
        self,
        compared: Comparison,
        targets: Tensor,
        coefs: LogitGradCoefs,
        weights: Tensor,
        centres: Tensor,
        cap: float | None,
        out: Tensor,
    ) -> None:
        """Write the raw logits' gradient: that of `coefs`, plus `weights * (u - p * centres)`."""


@functools.cache
def _why_not_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "its kernels do not take float64"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device)[0] < 8:
            return "it needs an Ampere GPU or a newer one"
        return None
    from policyhead._kernels.elementwise import INTERPRETED

    if device.type == "cpu" and INTERPRETED:
        return None
    return f"the inputs are on {device}, and it needs a GPU (or TRITON_INTERPRET=1 on the CPU)"


def runs_triton(requested: str, device: torch.device, dtype: torch.dtype) -> bool:
    # The kernels compile for AMD GPUs but have not run on one, so there they are opt-in.
    by_default = requested == "auto" and device.type == "cuda" and not torch.version.hip
    return (requested == "triton" or by_default) and _why_not_triton(device, dtype) is None


def choose(requested: str, device: torch.device, dtype: torch.dtype) -> BackendName:
    if requested == "triton" and (reason := _why_not_triton(device, dtype)):
        raise ValueError(f"backend='triton' cannot run: {reason}. Use backend='auto'")
    return "triton" if runs_triton(requested, device, dtype) else "torch"


@functools.lru_cache(maxsize=16)
def create(name: BackendName, spare_bytes: int) -> Backend:
    if name == "torch":
        return TorchBackend(spare_bytes)
    from policyhead._backends.triton import TritonBackend

    return TritonBackend(spare_bytes)
