"""PPO's clip."""

import torch
from torch import Tensor


def clip(
    x: Tensor, advantages: Tensor, low: float, high: float, dual: float | None = None
) -> Tensor:
    """Bound a ratio, or its logarithm, on the side where moving further would lower the loss."""
    return torch.where(advantages < 0, x.clamp(low, dual), x.clamp(max=high))
