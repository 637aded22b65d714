"""A step of decoding as a CUDA graph, and the check that a model's layers can be held in one."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from policyhead._runtime.graphs import capture


class _NoWaiting(TorchDispatchMode):
    """Raises before an operation that would wait for the GPU, and so spoil a capture."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if name.startswith(("index_put", "_index_put")) or name == "index":
            waits = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = not tags.isdisjoint(func.tags) and kwargs.get("output_size") is None
        if waits and any(isinstance(x, Tensor) and x.is_cuda for x in args):
            raise RuntimeError(f"{name} waits for the GPU")
        return func(*args, **kwargs)


class _Capturing(threading.local):
    """For each device a stream, and an empty graph that keeps its pool of memory open.

    A new pool for each call would stay reserved after it, until the allocator ran short.
    """

    def __init__(self) -> None:
        self.of: dict[torch.device, tuple[Any, Any]] = {}


_capturing = _Capturing()


def captured(work: Callable[[], object], device: torch.device) -> Any:
    """A graph of `work`, which does not run now. Graphs share memory, so run one at a time."""
    if device not in _capturing.of:
        stream = torch.cuda.Stream(device)
        _capturing.of[device] = (
            stream,
            capture(lambda: torch.zeros(1, device=device), stream, None),
        )
    stream, keeper = _capturing.of[device]
    return capture(work, stream, keeper.pool())


def fault_in(work: Callable[[], object], device: torch.device) -> str | None:
    """Why a graph cannot hold `work`, if it cannot."""
    try:
        with _NoWaiting():
            captured(work, device)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
