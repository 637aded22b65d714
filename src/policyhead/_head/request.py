"""Checks the arguments that `linear_logprobs` and `token_logprobs` share."""

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._live import IGNORE_INDEX, Census, Live


def check_targets(targets: Tensor, name: str, source: Tensor) -> None:
    _checks.integers("targets", targets, source.device)
    if source.dim() == 0 or targets.shape != source.shape[:-1]:
        raise ValueError(
            f"targets must have one id for each row of {name}, but has shape "
            f"{tuple(targets.shape)} against {tuple(source.shape)}. Shift and slice both alike: "
            f"row t of {name} scores targets[t]"
        )


def check_rounding(round_logits: bool, dtype: torch.dtype) -> None:
    if round_logits and dtype.itemsize != 2:
        raise ValueError(
            f"round_logits rounds logits to their inputs' 16-bit dtype, but here that is {dtype}; "
            "cast the inputs to the sampler's dtype"
        )


def check_values(census: Census, targets: Tensor, vocab: int, temperature: float | Tensor) -> None:
    """Add the rules for live targets and temperatures."""
    ids = targets.long()
    census.forbid(
        ids.clamp(0, vocab - 1) != ids,
        ids,
        f"targets must lie in [0, {vocab}) at live positions (mask the others, or with mask=None "
        f"set them to {IGNORE_INDEX})",
    )
    if not isinstance(temperature, Tensor):
        _checks.number("temperature", temperature, above=0)
        return
    _checks.floats("temperature", temperature, targets.device if temperature.dim() else None)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient; pass temperature.detach()")
    if temperature.dim():
        _checks.shaped("temperature", temperature, targets.shape)
    each = temperature.to(targets.device).expand(targets.shape)
    census.forbid(~((each > 0) & each.isfinite()), each, "temperature must be finite and above 0")


def live_targets(live: Live, targets: Tensor) -> Tensor:
    """A copy, so that the caller may reuse its tensor before the backward."""
    return live.take(targets).to(torch.int64, memory_format=torch.contiguous_format, copy=True)


def live_scales(
    live: Live, logit_scale: float, temperature: float | Tensor, dtype: torch.dtype
) -> Tensor:
    device = live.device
    if isinstance(temperature, Tensor):
        each = temperature.detach().to(device, dtype).expand(live.shape)
        return (logit_scale / live.take(each)).contiguous()
    return torch.full((len(live),), logit_scale / temperature, dtype=dtype, device=device)
