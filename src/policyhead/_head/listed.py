"""`support` and `extra_ids`: the few ids per token whose logits are needed one by one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._head.softmax import Entries
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex


def check_shapes(targets: Tensor, support: Tensor | None, extra_ids: Tensor | None) -> None:
    for name, ids in (("support", support), ("extra_ids", extra_ids)):
        if ids is not None:
            checks.integers(name, ids, targets.device)
            if ids.dim() == 0 or ids.shape[:-1] != targets.shape:
                raise ValueError(
                    f"{name} must have the shape of targets, {tuple(targets.shape)}, and one more "
                    f"axis of ids padded with -1; got {tuple(ids.shape)}"
                )


def check_values(
    device_checks: DeviceChecks,
    targets: Tensor,
    support: Tensor | None,
    extra_ids: Tensor | None,
    vocab: int,
) -> None:
    for name, ids in (("support", support), ("extra_ids", extra_ids)):
        if ids is not None:
            ids = ids.long()
            rule = f"{name} must lie in [0, {vocab}), or be -1 for none, at live positions"
            device_checks.reject((ids.clamp(-1, vocab - 1) != ids).any(-1), ids, rule)
    if support is not None:
        device_checks.reject(
            (support != targets[..., None]).all(-1),
            targets,
            "support must hold each live position's target, which the sampler could not have "
            "drawn otherwise (align support with targets, or mask the position)",
        )


def _repeats(ordered: Tensor) -> Tensor:
    """Which ids equal the next in their row."""
    return ordered == F.pad(ordered, (0, 1), value=-1)[:, 1:]


class Lists(NamedTuple):
    """Per live row: its target, the rest of its support, then its extra ids. -1 is none."""

    ids: Tensor
    support_width: int  # the columns before the extra ids; without a support, 0
    has_extra: bool

    @classmethod
    def of(
        cls, live: LiveIndex, targets: Tensor, support: Tensor | None, extra_ids: Tensor | None
    ) -> "Lists | None":
        if support is None and extra_ids is None:
            return None
        parts = []
        if support is not None:
            # Sorted and padded to whole vectors, so that no bit of a sum depends on the padding.
            ids = live.take(support).int().sort(descending=True).values
            ids = ids.masked_fill(_repeats(ids) | (ids == targets[:, None]), -1)
            parts += [targets[:, None].int(), F.pad(ids, (0, -(1 + ids.shape[1]) % 16), value=-1)]
        width = sum(part.shape[1] for part in parts)
        if extra_ids is not None:
            parts.append(live.take(extra_ids).int())
        return cls(torch.cat(parts, 1), width, extra_ids is not None)

    @property
    def absent_extras(self) -> Tensor:
        return self.ids[:, self.support_width :] < 0


def merged(entries: Entries) -> tuple[Entries, Tensor]:
    """Each id once in its row, with its values' sum; and the column that each one came from."""
    ids, order = entries.ids.sort(stable=True)
    repeats = _repeats(ids)
    running = entries.values.gather(1, order).cumsum(
        1, dtype=checks.float64_if_supported(ids.device)
    )
    columns = torch.arange(1, ids.shape[1] + 1, device=ids.device)
    starts = F.pad(columns * ~repeats, (1, 0)).cummax(1).values[:, :-1]
    sums = running - F.pad(running, (1, 0)).gather(1, starts)
    return Entries(ids.masked_fill(repeats, -1), sums.to(entries.values.dtype)), order
