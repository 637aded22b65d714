"""What a loss's inputs may hold at a live token. `Batch` and `Rollouts` share these rules."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._loss.batch import Batch, extra_name
from policyhead._loss.objective import largest_exponent
from policyhead._runtime.live import DeviceChecks

LOGP_FIELDS = ("old_logp", "ref_logp", "sampler_logp")
NUMBER_FIELDS = ("weights", "advantages", "policy_weights", *LOGP_FIELDS)
# The extras that built-in objectives read: another model's log-probabilities of `extra_ids`.
_LISTED_LOGPS = ("teacher_top_logp", "sampler_top_logp")
LISTED_RULE = "must hold log-probabilities (give -inf or NaN for an unknown one)"


def without_gaps(name: str, values: Tensor) -> Tensor:
    """A field's values that must be finite. Only the sampler may report none, as NaN."""
    return values.nan_to_num(0.0, torch.inf, -torch.inf) if name == "sampler_logp" else values


def listed_faults(
    extras: Mapping[str, Tensor | None], ids: Tensor | None, axes: int, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each listed extra's name, its values, and those whose probability is not finite.

    `axes` counts the tokens' axes. A wrong shape is left for the objective to explain.
    """
    for key in _LISTED_LOGPS:
        values = extras.get(key)
        if values is None or values.dim() != axes + 1:
            continue
        wrong = values > largest_exponent(dtype)
        if ids is None or ids.shape == values.shape:
            yield extra_name(key), values, wrong if ids is None else wrong & (ids >= 0)


class CheckedFields(NamedTuple):
    """The tensors of a batch whose values are checked. It is flat, as a custom op needs."""

    targets: Tensor
    mask: Tensor | None
    seq_ids: Tensor | None
    extra_ids: Tensor | None
    weights: Tensor
    advantages: Tensor | None
    policy_weights: Tensor | None
    old_logp: Tensor | None
    ref_logp: Tensor | None
    sampler_logp: Tensor | None
    teacher_top_logp: Tensor | None
    sampler_top_logp: Tensor | None

    def _per_token(self, values: Tensor) -> Tensor:
        shape = self.targets.shape
        if values.shape == shape:
            return values
        if self.seq_ids is None:
            return values.reshape(-1, 1).expand(shape)
        if not len(values):  # too few entries, here and below, get an error of their own
            return values.new_zeros(shape)
        return values.reshape(-1)[self.seq_ids.long().clamp(0, len(values) - 1)]

    def device_checks(self, dtype: torch.dtype) -> DeviceChecks:
        """What a loss that is computed in `dtype` must read from the device."""
        pending, shape = DeviceChecks.of(self.targets, self.mask), self.targets.shape
        if self.seq_ids is not None:
            pending.order_by(self.seq_ids)
        for name in NUMBER_FIELDS:
            if (values := getattr(self, name)) is not None:
                values = without_gaps(name, self._per_token(values))
                pending.require_finite(name, values, dtype, is_logp=name in LOGP_FIELDS)
        for name, values, wrong in listed_faults(self._asdict(), self.extra_ids, len(shape), dtype):
            if values.shape[:-1] == shape:
                pending.reject(wrong.any(-1), values, f"{name} {LISTED_RULE}")
        return pending


_OWN_FIELDS = CheckedFields._fields[: -len(_LISTED_LOGPS)]


def checked_fields(batch: Batch) -> list[Tensor | None]:
    """The fields of `CheckedFields`, detached."""
    extras = batch.extras or {}
    given = [getattr(batch, name) for name in _OWN_FIELDS] + [extras.get(x) for x in _LISTED_LOGPS]
    return [x.detach() if x is not None and x.requires_grad else x for x in given]


def device_checks(batch: Batch, dtype: torch.dtype) -> DeviceChecks:
    return CheckedFields._make(checked_fields(batch)).device_checks(dtype)
