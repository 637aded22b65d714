"""Importance ratios, kept as logarithms until the last moment."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from policyhead._loss.objective import Tokens

Level = Literal["token", "sequence", "sequence_token"]
LEVELS: tuple[Level, ...] = get_args(Level)


def log_ratio(tokens: Tokens, level: Level = "token") -> Tensor:
    """Per token; or the sequence's mean; or that mean's value with the token's own gradient."""
    own = tokens.logp - tokens.old_logp
    if level == "token":
        return own
    if level == "sequence":
        return tokens.sequence_mean(own)
    return tokens.sequence_mean(own.detach()) + (own - own.detach())


def largest_exponent(dtype: torch.dtype) -> int:
    """Past this, exp gives inf, and a gradient of 0 through it gives NaN."""
    return math.floor(math.log(torch.finfo(dtype).max))


def safe_exp(x: Tensor) -> Tensor:
    limit = largest_exponent(x.dtype)
    return x.masked_fill(x > limit, limit).exp()  # clamp would give a NaN a gradient of 0
