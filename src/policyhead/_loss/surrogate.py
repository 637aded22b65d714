"""PPO's clip."""

import torch
from torch import Tensor


def clip(
    x: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Tensor:
    """Bound a ratio, or its logarithm, on the side where moving further would lower the loss."""
    value = x.detach()
    bounded = torch.where(advantages < 0, value.clamp(low, dual), value.clamp(max=high))
    # One select has a far shorter backward than two clamps, which give a NaN a gradient of 0.
    return torch.where((bounded < value) | (bounded > value), bounded, x)
