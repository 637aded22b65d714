"""How our functions meet `torch.compile`, autograd, autocast and the current device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, applied late because it imports Dynamo and Triton."""

    # Not `P.args`, which is a new object each time, so a guard of Dynamo's on it would fail.
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def eager_unless_fullgraph(function: Callable[P, R]) -> Callable[P, R]:
    """As `eager`, which is the fastest. Where no graph break is allowed, `function` is traced."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            from policyhead._runtime.fullgraph import is_required

            if not is_required():
                return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def first_order(backward: Callable[P, R]) -> Callable[P, R]:
    """Refuse second derivatives of a backward that is written by hand.

    `once_differentiable` would drop the second-order term in silence if the loss is linear.
    """

    @functools.wraps(backward)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "policyhead has no second derivatives; use create_graph=False, or plain PyTorch "
                "for this term"
            )
        return backward(*args, **kwargs)

    return call


def working_on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Autocast would round our sums, and Triton launches on the current GPU, not the tensor's."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return _on_another_gpu(device)
    return without_autocast(device)


@contextlib.contextmanager
def _on_another_gpu(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device), without_autocast(device):
        yield


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which a matmul would take operands of this one."""
    is_cast = dtype != torch.float64 and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def forked_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Whatever is drawn inside, on the host or on this device, is drawn again afterwards."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    return torch.random.fork_rng(devices, device_type=device.type if devices else "cpu")
