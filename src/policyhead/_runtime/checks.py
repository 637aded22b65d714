"""Argument checks that never wait for a device. Each error names the argument."""

import math
import numbers
import sys
from collections.abc import Collection

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"  # by name: importing it costs a second


def level_of_caller() -> int:
    """The `stacklevel` at which a warning names the line that called into this package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("policyhead."):
        level, frame = level + 1, frame.f_back
    return level


def tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor, which holds only this rank's shard. Under FSDP2, make this call "
            "inside the forward of the module that owns the weight, as policyhead.patch does. "
            "For a tensor-parallel head, pass Head(weight, group=...)"
        )
    if device is not None and value.device != device:
        raise ValueError(
            f"{name} is on {value.device} but the other inputs are on {device}; "
            "move them to one device"
        )
    return value


def floats(name: str, value: object, device: torch.device | None = None) -> Tensor:
    checked = tensor(name, value, device)
    if checked.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be bfloat16, float16, float32 or float64, got {checked.dtype}"
        )
    return checked


def integers(name: str, value: object, device: torch.device | None = None) -> Tensor:
    checked = tensor(name, value, device)
    if checked.is_floating_point() or checked.is_complex() or checked.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {checked.dtype}")
    return checked


def shaped(name: str, value: Tensor, shape: torch.Size, like: str = "targets") -> Tensor:
    if value.shape != shape:
        raise ValueError(
            f"{name} must have the shape of {like}, {tuple(shape)}, got {tuple(value.shape)}"
        )
    return value


def number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
) -> float:
    """`value` as a float, which must be finite and within the bounds."""
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    result = float(value)
    if not -math.inf < result < math.inf:  # torch.compile cannot trace math.isfinite
        raise ValueError(f"{name} must be finite, got {value}")
    if above is not None and result <= above:
        raise ValueError(f"{name} must be above {above:g}, got {value}")
    if at_least is not None and result < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, got {value}")
    if at_most is not None and result > at_most:
        raise ValueError(f"{name} must be at most {at_most:g}, got {value}")
    return result


def count(name: str, value: object, *, at_least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    return int(value)


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: object, options: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a policyhead.{kind.__name__}, got {type(value).__name__}")


# Servers report an unknown log-probability as -9999, which 16 bits round to within these bounds.
UNKNOWN_LOGP = (-10000, -9984)


def marks_unknown(logp: Tensor) -> Tensor:
    return logp.clamp(*UNKNOWN_LOGP) == logp


def unknown_logp_rule(name: str) -> str:
    remedy = "give NaN there" if name == "sampler_logp" else "mask that token"
    return f"must not be a server's mark for an unknown log-probability ({remedy})"


def finite_rule(dtype: torch.dtype) -> str:
    narrow = "" if dtype == torch.float64 else " in float32, in which the loss is computed"
    return f"must be finite{narrow}"


def float64_if_supported(device: torch.device) -> torch.dtype:
    """The dtype for a few long sums, where its cost does not show."""
    return torch.float32 if device.type == "mps" else torch.float64


def accum_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype of sums and outputs."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
