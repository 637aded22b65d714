"""The tokens' side of a call, which `linear_logprobs` and `token_logprobs` share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from policyhead._backends.interface import Backend
from policyhead._head import listed
from policyhead._head.listed import Lists
from policyhead._head.shards import Shard
from policyhead._runtime import checks
from policyhead._runtime.live import IGNORE_INDEX, DeviceChecks, LiveIndex


class Query(NamedTuple):
    """What the caller asks of each position, as it was passed."""

    targets: Tensor
    mask: Tensor | None
    temperature: float | Tensor
    entropy: bool
    support: Tensor | None
    extra_ids: Tensor | None

    def check_shapes(self, name: str, source: Tensor) -> None:
        targets = checks.integers("targets", self.targets, source.device)
        if source.dim() == 0 or targets.shape != source.shape[:-1]:
            raise ValueError(
                f"targets must have one id for each row of {name}, but has shape "
                f"{tuple(targets.shape)} against {tuple(source.shape)}. Shift and slice both "
                f"alike: row t of {name} scores targets[t]"
            )
        checks.flag("entropy", self.entropy)
        listed.check_shapes(targets, self.support, self.extra_ids)
        temperature = self.temperature
        if isinstance(temperature, Tensor):
            checks.floats("temperature", temperature, source.device if temperature.dim() else None)
            if temperature.requires_grad and torch.is_grad_enabled():
                raise ValueError("temperature gets no gradient; pass temperature.detach()")
            if temperature.dim():
                checks.shaped("temperature", temperature, targets.shape)
        else:
            checks.number("temperature", temperature, above=0)

    def check_values(self, device_checks: DeviceChecks, vocab: int, backend: Backend) -> None:
        ids = self.targets
        rule = (
            f"targets must lie in [0, {vocab}) at live positions (mask the others, or with "
            f"mask=None set them to {IGNORE_INDEX})"
        )
        device_checks.require_ids(ids, vocab, rule, backend.partition)
        listed.check_values(device_checks, ids, self.support, self.extra_ids, vocab)
        if isinstance(self.temperature, Tensor):
            each = self.temperature.to(ids.device).expand(ids.shape)
            wrong = ~((each > 0) & each.isfinite())
            device_checks.reject(wrong, each, "temperature must be finite and above 0")

    def request(
        self,
        live: LiveIndex,
        backend: Backend,
        dtype: torch.dtype,
        logit_scale: float = 1.0,
        shard: Shard | None = None,
    ) -> "Request":
        targets = live.ids
        if targets is None:  # a copy, so that the caller may reuse its tensor before the backward
            targets = live.take(self.targets).to(
                torch.int64, memory_format=torch.contiguous_format, copy=True
            )
        if isinstance(self.temperature, Tensor):
            each = self.temperature.detach().to(live.device, dtype).expand(live.shape)
            scales = (logit_scale / live.take(each)).contiguous()
        else:
            scales = targets.new_full(targets.shape, logit_scale / self.temperature, dtype=dtype)
        lists = Lists.of(live, targets, self.support, self.extra_ids)
        owned = None
        if shard is not None:
            # Any column will do for a row whose target is elsewhere: it only sets the shift.
            targets = shard.local(targets)
            targets, owned = targets.clamp(min=0), targets >= 0
        return Request(live, targets, scales, self.entropy, backend, lists, shard, owned)


@dataclass(frozen=True)
class Request:
    """A checked query. Rows are live rows, and targets count from this rank's first column."""

    live: LiveIndex
    targets: Tensor
    scales: Tensor
    entropy: bool
    backend: Backend
    lists: Lists | None
    shard: Shard | None
    owned: Tensor | None  # which targets lie in this shard

    @property
    def plain(self) -> bool:
        """Whether logp and entropy are all that is asked, of a whole vocabulary."""
        return self.lists is None and self.shard is None

    @property
    def restricted(self) -> bool:
        return self.lists is not None and self.lists.support_width > 0


def check_rounding(round_logits: bool, dtype: torch.dtype) -> None:
    if round_logits and dtype.itemsize != 2:
        raise ValueError(
            f"round_logits rounds logits to their inputs' 16-bit dtype, but here that is {dtype}; "
            "cast the inputs to the sampler's dtype"
        )
