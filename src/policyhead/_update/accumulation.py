"""Sums a step's backwards into one gradient, which is averaged over the ranks once."""

import abc
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from policyhead._hf import parallel, wrappers
from policyhead._runtime import collectives, undo
from policyhead._runtime.torch_modes import without_autocast
from policyhead._update.gradients import Gradients, check_usable, local

Backward = Callable[[Tensor], object]

_ACCELERATOR = "accelerate.accelerator", "Accelerator"


class Accumulation(abc.ABC):
    """Call `begin`; then `prepare` and `backward` in a block for each pass; and last `finish`."""

    def __init__(self, wrapper: Any, backward: Backward) -> None:
        check_usable(wrapper)
        self.wrapper, self._backward = wrapper, backward

    def begin(self, passes: int) -> None:
        """From here on, an exception takes the step's gradient back."""
        self.gradients = Gradients(self.wrapper)

    @abc.abstractmethod
    def prepare(self, last: bool) -> None:
        """Before a pass's forward, tell the wrappers whether its backward is to reduce."""

    def backward(self, loss: Tensor) -> None:
        with without_autocast(loss.device):  # which the caller's would otherwise reach
            self.gradients.begin()
            self._backward(loss)

    def finish(self) -> None:
        """The gradient is complete."""
        return


def _refuse_division(steps: int) -> None:
    if steps != 1:
        raise ValueError(
            f"gradient_accumulation_steps is {steps}, which would divide the gradient. One call "
            "makes a whole step: set it to 1, and bound the memory with memory_bytes"
        )


def _calling_accelerator(thread: int) -> Any:
    """The Accelerator whose `backward` that thread is in, however the call was spelt."""
    frame, kind = sys._current_frames().get(thread), wrappers.imported(*_ACCELERATOR)
    while kind and frame is not None:
        if frame.f_code is inspect.unwrap(kind.backward).__code__:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


class ByWrappers(Accumulation):
    """For a caller's own loop. What no wrapper reduces, as in a bare model, is reduced here."""

    def __init__(
        self, wrapper: Any, backward: Backward | None, group: "collectives.ProcessGroup | None"
    ) -> None:
        if not (backward is None or callable(backward)):
            raise TypeError(f"backward must be a function of the loss, got {backward!r}")
        if not wrappers.trained_parameters(wrapper):
            raise ValueError(
                "no parameter of the model requires a gradient; to only run it, call score"
            )
        self._group, self._engine = group, parallel.engine_of(wrapper)
        is_several = group is not None and group.size() > 1
        self._unreduced = parallel.unreduced_parameters(wrapper) if is_several else []
        self._steps_engine = False
        owner: Any = getattr(backward, "__self__", None)
        by_accelerate = wrappers.is_a(owner, *_ACCELERATOR)
        if self._engine is not None:
            _refuse_division(self._engine.gradient_accumulation_steps())
            if backward is None or by_accelerate:  # which may not know this engine
                backward = self._engine.backward
                self._steps_engine = by_accelerate and owner.sync_gradients
        elif by_accelerate:
            _refuse_division(owner.gradient_accumulation_steps)
        super().__init__(wrapper, backward or Tensor.backward)

    def begin(self, passes: int) -> None:
        super().begin(passes)
        engine = self._engine
        self._defers = passes > 1 and parallel.whole_gradients_fit(self.wrapper, self._group)
        by_zero = engine is not None and engine.zero_optimization_stage() >= 2
        # An older DeepSpeed cannot hold ZeRO's reductions back.
        if self._defers and by_zero and hasattr(engine.optimizer, "_coalesce_grad_reduction"):
            undo.enter(engine.coalesce_grad_reduction())

    def prepare(self, last: bool) -> None:
        wrapper, engine = self.wrapper, self._engine
        if engine is not None:
            set_boundary = engine.set_gradient_accumulation_boundary
            undo.on_exit(lambda: set_boundary(True))
            set_boundary(last)
            # Accelerate's backward steps the engine, and so may a caller's. That must wait.
            undo.replace(
                engine,
                set_gradient_accumulation_boundary=lambda is_boundary: None,
                step=lambda: setattr(self, "_steps_engine", True),
            )
        elif self._defers and not last:
            # With a static graph, DDP fails unless it reduces every pass.
            replicas = [x for x in parallel.replicas(wrapper) if not x.static_graph]
            for part in replicas + parallel.fsdp1_units(wrapper)[:1]:
                undo.enter(part.no_sync())
            units = parallel.fsdp2_units(wrapper)
            undo.on_exit(lambda: [x.set_requires_gradient_sync(True, recurse=False) for x in units])
            for unit in units:
                unit.set_requires_gradient_sync(False, recurse=False)

    def backward(self, loss: Tensor) -> None:
        """A loss scaler and a division look alike from here, so we see who is calling."""
        thread, calls = threading.get_ident(), list[None]()

        def at_the_start(_: Tensor) -> None:
            accelerator = _calling_accelerator(thread)
            if accelerator is not None and accelerator.distributed_type != "DEEPSPEED":
                _refuse_division(accelerator.gradient_accumulation_steps)
            calls.append(None)
            self.gradients.begin()

        loss.register_hook(at_the_start)
        with without_autocast(loss.device):  # which the caller's would otherwise reach
            self._backward(loss)
        if not calls:
            raise ValueError(
                "backward must backpropagate the loss that it is given before it returns"
            )

    def finish(self) -> None:
        if self._unreduced:
            self._average()
        if self._steps_engine:
            self._engine.step()

    @torch.no_grad()
    def _average(self) -> None:
        """As DDP does, gradients that were there before the step included."""
        group, device = self._group, parallel.device_of(self.wrapper)
        everyone = collectives.gather([x.grad is not None for x in self._unreduced], group, device)
        for parameter, *has_grad in zip(self._unreduced, *everyone, strict=True):
            if any(has_grad):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                grad = local(parameter.grad)
                grad.copy_(collectives.summed(grad / len(everyone), group))
