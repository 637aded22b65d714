"""Mamba 2's scan on the cache's states. The operands are those of `mamba2_chunk_scan`."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from policyhead._runtime import checks

# With these options, the scan takes its step sizes as they are.
GIVEN_STEPS = {"dt_bias": None, "dt_softplus": False, "dt_limit": (0.0, math.inf)}


def step_sizes(raw: Tensor, options: dict[str, Any]) -> Tensor:
    """What the scan would make of them, so that padding can have a step of exactly 0."""
    sizes = raw.to(checks.accum_dtype(raw.dtype))
    if options.get("dt_bias") is not None:
        sizes = sizes + options["dt_bias"]
    sizes = F.softplus(sizes) if options.get("dt_softplus") else sizes
    return sizes.clamp(*options.get("dt_limit", (0.0, math.inf)))


def step(states: Tensor, slots: Tensor, *operands: Tensor, **options: Any) -> Tensor:
    """One token for each slot. The model has laid them out as one sequence."""
    inputs, raw, decay, *writes_and_reads = operands
    x, sizes = inputs[0].to(states.dtype), step_sizes(raw[0], options)
    writes, reads = (
        y[0].repeat_interleave(x.shape[1] // y.shape[2], 1)[:, :, None] for y in writes_and_reads
    )
    state = states[slots] * (sizes * decay).exp()[..., None, None]
    state += (x * sizes[..., None])[..., None] * writes
    states[slots] = state
    out = (state * reads).sum(3)
    if options.get("D") is not None:
        out += x * options["D"][:, None]
    return out[None]
