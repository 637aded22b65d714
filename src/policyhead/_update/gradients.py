"""Makes a step all or nothing: no part of a failed step's gradient reaches an optimizer.

A gradient that was None when the step began is None again. One that was there cannot be told from
what was added to it, so it is filled with NaN, and steps and optimizers refuse it until it is
cleared. A second copy to go back to would cost as much memory as the weights do.
"""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from policyhead._hf import parallel, wrappers
from policyhead._runtime import checks, undo
from policyhead._runtime.leaves import leaves

_spoilt = WeakIdKeyDictionary()  # as a set of tensors, whose gradients were filled with NaN


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if checks.is_dtensor(tensor) else tensor


def _refuse_spoilt(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if _spoilt else ():
        if tensor in _spoilt:
            if tensor.grad is not None and local(tensor.grad).isnan().any():
                raise RuntimeError(
                    "an earlier step failed after it had added to gradients that were already "
                    "there, so they are lost. Clear them with zero_grad(), and start that "
                    "optimizer step again"
                )
            del _spoilt[tensor]


@functools.cache  # once, and only in a process in which a step has failed so
def _guard_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        _refuse_spoilt(x for group in optimizer.param_groups for x in group["params"])

    register_optimizer_step_pre_hook(check)


def _refuse_engine(*_: Any, **__: Any) -> None:
    raise RuntimeError(
        "an earlier step failed after its backward had begun, and DeepSpeed has no way to drop a "
        "part of a gradient. Build the engine again, from the last checkpoint"
    )


def check_usable(wrapper: Any) -> None:
    """Raise if an earlier step has left the model a gradient that is neither all nor nothing."""
    if _spoilt:
        _refuse_spoilt(wrappers.trained_parameters(wrapper))
    if getattr(parallel.engine_of(wrapper), "step", None) is _refuse_engine:
        _refuse_engine()


def is_usable(wrapper: Any) -> bool:
    try:
        check_usable(wrapper)
    except RuntimeError:
        return False
    return True


class Gradients:
    """The gradients that a step may add to. Make one inside an `undo.restoring` function."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._has_begun = wrapper, False
        parallel.reshard(wrapper)  # so that these are the parameters that the optimizer has
        self._own = {id(x): (x, x.grad) for x in wrappers.trained_parameters(wrapper)}
        # Weakly, since under PEFT each pass's embeddings are a leaf too.
        self._others = WeakIdKeyDictionary()
        undo.on_failure(self._discard)

    def include(self, outputs: Iterable[Tensor], stops: Collection[object] = ()) -> None:
        """Tensors outside the model, such as an objective's own, that a backward will reach."""
        _refuse_spoilt(found := leaves(outputs, stops))
        for tensor in found:
            if id(tensor) not in self._own:
                self._others.setdefault(tensor, tensor.grad)

    def begin(self) -> None:
        """A backward is about to add to them."""
        self._has_begun = True

    @torch.no_grad()
    def _discard(self) -> None:
        if not self._has_begun:
            parallel.end_forward(self._wrapper)
            return
        parallel.end_backward(self._wrapper)
        if (engine := parallel.engine_of(self._wrapper)) is not None:
            engine.step = _refuse_engine
        for tensor, grad in *self._own.values(), *self._others.items():
            if grad is not None:
                _guard_optimizers()
                _spoilt[tensor] = True
                local(grad).fill_(math.nan)
            if tensor.grad is not grad:
                tensor.grad = grad
