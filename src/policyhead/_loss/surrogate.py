"""PPO's clip."""

import torch
from torch import Tensor


def clip(
    x: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Tensor:
    """Bound a ratio, or its logarithm, on the side where moving further would lower the loss."""
    bounded = torch.where(advantages < 0, x.clamp(low, dual), x.clamp(max=high))
    return torch.where(x.isnan(), x, bounded)  # clamp would give a NaN a gradient of 0
