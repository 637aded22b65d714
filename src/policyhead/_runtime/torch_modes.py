"""How our functions meet `torch.compile`, autograd, autocast and the current device."""

import contextlib
import functools
import operator
import threading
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


class _Paused(threading.local):
    compiler: Any = None  # what Python called for each new frame before `around_a_model` began


_paused = _Paused()


def _pausing(function: Callable[..., R], compiler_is_on: bool, *args: Any, **kwargs: Any) -> R:
    outer, set_compiler = _paused.compiler, torch._C._dynamo.eval_frame.set_eval_frame
    compiler = set_compiler(None) if compiler_is_on else None
    try:
        _paused.compiler = compiler
        return function(*args, **kwargs)
    finally:
        _paused.compiler = outer
        if compiler_is_on:
            set_compiler(compiler)


def around_a_model(function: Callable[P, R]) -> Callable[P, R]:
    """As `eager`, for a function that calls a model. `compiled_as_before` lets the compiler in."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            pausing: Any = torch.compiler.disable(_pausing, recursive=False)
            return pausing(function, True, *args, **kwargs)
        return _pausing(function, False, *args, **kwargs)

    return call


def compiled_as_before(function: Callable[P, R]) -> Callable[P, R]:
    """Inside `around_a_model`: `function`, under whichever compiler was on outside."""
    if (compiler := _paused.compiler) is None:
        return function

    def call(*args: Any, **kwargs: Any) -> R:
        set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
        before = set_compiler(compiler)
        try:
            return function(*args, **kwargs)
        finally:
            set_compiler(before)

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


def on_gpu_of(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """For a launch alone, which autocast does not touch."""
    index = tensor.get_device()
    is_another = tensor.is_cuda and index != torch.cuda.current_device()
    return torch.cuda.device(index) if is_another else contextlib.nullcontext()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def autocast_in_force(device: torch.device) -> torch.dtype | None:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def autocast_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype in which a matmul would take operands of this one."""
    is_cast = dtype != torch.float64 and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_cast else dtype


def forked_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Whatever is drawn inside, on the host or on this device, is drawn again afterwards."""
    devices = [] if device.type in ("cpu", "meta") else [device]
    return torch.random.fork_rng(devices, device_type=device.type if devices else "cpu")


class RandomState:
    """Of torch's generators for the host and these devices: as they are now, or from a seed."""

    def __init__(self, *devices: torch.device, seed: int | None = None) -> None:
        self._devices = [x for x in dict.fromkeys(devices) if x.type not in ("cpu", "meta")]
        if seed is None:
            others = [torch.get_device_module(x).get_rng_state(x) for x in self._devices]
            self._states = [torch.get_rng_state(), *others]
        else:
            generators = map(torch.Generator, [torch.device("cpu"), *self._devices])
            self._states = [x.manual_seed(seed).get_state() for x in generators]

    def now(self) -> "RandomState":
        """Of the same generators."""
        return RandomState(*self._devices)

    def has_moved(self) -> bool:
        """Whether anything has been drawn since."""
        return not all(map(torch.equal, self._states, self.now()._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for device, state in zip(self._devices, self._states[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)


class ThreadModes:
    """The settings that torch's contexts change for this thread, as they are now."""

    def __init__(self) -> None:
        self._grad, self._cache = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        accelerator = torch.accelerator.current_accelerator()
        self._autocast = {
            kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
            for kind in {"cpu", accelerator.type if accelerator else "cpu"}
        }
        self._nesting, self._function_modes = _autocast_nesting(), _function_modes()
        self._saved_tensors_hooks = _saved_tensors_hooks()

    def restore(self) -> None:
        while _function_modes() > self._function_modes:
            torch._C._pop_torch_function_stack()
        while _saved_tensors_hooks() not in (None, self._saved_tensors_hooks):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch._C._set_grad_enabled(self._grad)
        torch.set_autocast_cache_enabled(self._cache)
        for kind, (enabled, dtype) in self._autocast.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        # Autocast drops its copies of the weights only when this count returns to 0.
        while (excess := _autocast_nesting() - self._nesting) != 0:
            (torch.autocast_decrement_nesting if excess > 0 else torch.autocast_increment_nesting)()
        torch.clear_autocast_cache()


def _autocast_nesting() -> int:
    """torch tells it only on changing it. Both calls are made in one step of the interpreter."""
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return list(map(operator.methodcaller("__call__"), steps))[1]


def _function_modes() -> int:
    return torch._C._len_torch_function_stack()


def _saved_tensors_hooks() -> object:
    """The innermost pair, such as those of a checkpointed layer's forward, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)
