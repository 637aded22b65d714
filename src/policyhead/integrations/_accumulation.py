"""Accumulates a step's passes under DDP, FSDP or DeepSpeed, so that gradients are reduced once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._runtime import checks, collectives
from policyhead._runtime.torch_modes import without_autocast
from policyhead.integrations._layers import find, is_a

Backward = Callable[[Tensor], object]

# Until they are reduced, a sharded model's gradients lie whole on every GPU. If they would take
# more than this share of its memory, they are reduced after every pass instead.
_MOST_FOR_WHOLE_GRADIENTS = 0.25


def _engine(wrapper: Any) -> Any:
    return next(iter(find(wrapper, "deepspeed.runtime.engine", "DeepSpeedEngine")), None)


def _fsdp1(wrapper: Any) -> list[Any]:
    return find(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel")


def _fsdp2(wrapper: Any) -> list[Any]:
    return find(wrapper, "torch.distributed.fsdp", "FSDPModule")


def is_sharded(wrapper: Any) -> bool:
    """Whether the ranks must make their passes together."""
    engine = _engine(wrapper)
    by_zero = engine is not None and engine.zero_optimization_stage() >= 2
    return bool(by_zero or _fsdp1(wrapper) or _fsdp2(wrapper))


def reshard(wrapper: Any) -> None:
    """After a forward with no backward, FSDP's root keeps weights that the optimizer never sees."""
    for unit in _fsdp2(wrapper):
        unit.reshard()
    for root in _fsdp1(wrapper)[:1]:
        if root._handle is not None and root._is_root and root._handle.uses_sharded_strategy:
            root._handle.reshard(True)


def check_group(wrapper: Any, group: "collectives.ProcessGroup | None") -> None:
    """Its ranks get different rollouts, and make equally many passes."""
    if collectives.world_size() == 1:
        return
    if group is None:
        if is_sharded(wrapper):
            raise ValueError(
                "the ranks of a sharded model must make the same passes, so group cannot be "
                "'local'; pass the ranks that it is sharded over"
            )
        return
    members, by_fsdp = set(dist.get_process_group_ranks(group)), bool(_fsdp2(wrapper))
    weights: Any = filter(checks.is_dtensor, wrapper.parameters())
    for mesh in {weight.device_mesh for weight in weights}:
        axis = "tp" if "tp" in (mesh.mesh_dim_names or ()) else None if by_fsdp else mesh.ndim - 1
        if (
            axis is not None
            and len(members & {*dist.get_process_group_ranks(mesh.get_group(axis))}) > 1
        ):
            raise ValueError(
                "group holds ranks that are tensor-parallel, which must run the same rollouts; "
                "pass the data-parallel group, or 'local' if there is none"
            )


def _whole_gradients_fit(wrapper: Any, group: "collectives.ProcessGroup | None") -> bool:
    if wrapper.device.type != "cuda" or not is_sharded(wrapper):
        return True
    count = sum(getattr(p, "ds_numel", p.numel()) for p in wrapper.parameters() if p.requires_grad)
    if _fsdp1(wrapper):  # whose parameters know only their shards
        count *= collectives.world_size()
    memory = torch.cuda.get_device_properties(wrapper.device).total_memory
    return all(
        collectives.gather(4 * count <= _MOST_FOR_WHOLE_GRADIENTS * memory, group, wrapper.device)
    )


class Accumulation:
    def __init__(
        self, wrapper: Any, backward: Backward | None, group: "collectives.ProcessGroup | None"
    ) -> None:
        if not (backward is None or callable(backward)):
            raise TypeError(f"backward must be a function of the loss, got {backward!r}")
        self._wrapper, self._group, self._engine = wrapper, group, _engine(wrapper)
        owner: Any = getattr(backward, "__self__", None)
        by_accelerate = is_a(owner, "accelerate.accelerator", "Accelerator")
        steps = owner.gradient_accumulation_steps if by_accelerate else 1
        if self._engine is not None:
            steps = self._engine.gradient_accumulation_steps()
        if steps != 1:
            raise ValueError(
                f"gradient_accumulation_steps is {steps}, which would divide the gradient. One "
                "call makes a whole step: set it to 1, and bound the memory with max_tokens"
            )
        # Accelerate steps a DeepSpeed engine in every backward. That must wait for the last one.
        self._steps_engine = by_accelerate and self._engine is not None and owner.sync_gradients
        if self._engine is not None and (backward is None or by_accelerate):
            backward = self._engine.backward
        self._backward = backward or Tensor.backward

    @contextlib.contextmanager
    def step(self, passes: int) -> Iterator[None]:
        """Around all the passes that have a backward."""
        engine = self._engine
        self._defers = passes > 1 and _whole_gradients_fit(self._wrapper, self._group)
        with contextlib.ExitStack() as stack:
            by_zero = engine is not None and engine.zero_optimization_stage() >= 2
            # An older DeepSpeed cannot hold ZeRO's reductions back.
            if self._defers and by_zero and hasattr(engine.optimizer, "_coalesce_grad_reduction"):
                stack.enter_context(engine.coalesce_grad_reduction())
            yield
        if self._steps_engine:
            engine.step()

    @contextlib.contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        """Around a forward and its backward."""
        wrapper = self._wrapper
        with contextlib.ExitStack() as stack:
            if self._engine is not None:
                self._engine.set_gradient_accumulation_boundary(last)
                stack.callback(self._engine.set_gradient_accumulation_boundary, True)
            elif self._defers and not last:
                replicas = find(wrapper, "torch.nn.parallel", "DistributedDataParallel")
                # With a static graph, DDP fails unless it reduces every pass.
                for part in [x for x in replicas if not x.static_graph] + _fsdp1(wrapper)[:1]:
                    stack.enter_context(part.no_sync())
                for unit in _fsdp2(wrapper):
                    unit.set_requires_gradient_sync(False, recurse=False)
                    stack.callback(unit.set_requires_gradient_sync, True, recurse=False)
            yield

    def backward(self, loss: Tensor) -> None:
        with without_autocast(loss.device):  # which the caller's would otherwise reach
            self._backward(loss)
