"""What DDP, FSDP, DeepSpeed and device maps keep about a model, and how to reset it."""

import dataclasses
import sys
from typing import Any

import torch
import torch.distributed as dist

from policyhead._hf.wrappers import find, parameters, token_embedding, trained_parameters, unwrapped
from policyhead._runtime import checks, collectives

_MOST_FOR_WHOLE_GRADIENTS = 0.25  # of a GPU's memory


def engine_of(wrapper: Any) -> Any:
    return next(iter(find(wrapper, "deepspeed.runtime.engine", "DeepSpeedEngine")), None)


def replicas(wrapper: Any) -> list[Any]:
    return find(wrapper, "torch.nn.parallel", "DistributedDataParallel")


def fsdp1_units(wrapper: Any) -> list[Any]:
    return find(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel")


def fsdp2_units(wrapper: Any) -> list[Any]:
    return find(wrapper, "torch.distributed.fsdp", "FSDPModule")


def shards_gradients(wrapper: Any) -> bool:
    """As FSDP and ZeRO from stage 2 do. The ranks must then make their passes together."""
    engine = engine_of(wrapper)
    by_zero = engine is not None and engine.zero_optimization_stage() >= 2
    return bool(by_zero or fsdp1_units(wrapper) or fsdp2_units(wrapper))


def shards_weights(wrapper: Any) -> bool:
    """Whether a forward needs the other ranks."""
    return bool(fsdp1_units(wrapper) or fsdp2_units(wrapper)) or any(
        hasattr(x, "ds_status") and is_shard(x) for x in parameters(wrapper)
    )


def device_of(wrapper: Any) -> torch.device:
    """Where the model's first layer computes. Offloaded weights lie somewhere else."""
    for unit in fsdp2_units(wrapper):
        return unit._get_fsdp_state()._device
    for unit in fsdp1_units(wrapper):
        return unit.compute_device
    if (engine := engine_of(wrapper)) is not None:
        return engine.device
    embedding = token_embedding(model := unwrapped(wrapper))
    for holder in embedding, model:
        device = getattr(vars(holder).get("_hf_hook"), "execution_device", None)
        if device is not None:
            return torch.device(device)
    return next(embedding.parameters(), model).device


def check_group(wrapper: Any, group: "collectives.ProcessGroup | None") -> None:
    """Its ranks get different rollouts, and make equally many passes."""
    if collectives.world_size() == 1:
        return
    if group is None:
        if shards_gradients(wrapper):
            raise ValueError(
                "the ranks of a sharded model must make the same passes, so group cannot be "
                "'local'; pass the ranks that it is sharded over"
            )
        return
    members = set(dist.get_process_group_ranks(group))
    for peers in map(dist.get_process_group_ranks, tensor_parallel_groups(wrapper)):
        if len(members.intersection(peers)) > 1:
            raise ValueError(
                "group holds ranks that are tensor-parallel, which must run the same rollouts; "
                "pass the data-parallel group, or 'local' if there is none"
            )


def tensor_parallel_groups(wrapper: Any) -> list["collectives.ProcessGroup"]:
    """Those of this rank's groups that split its layers between them, and run the same passes."""
    if collectives.world_size() == 1:
        return []
    groups, by_fsdp = [], bool(fsdp2_units(wrapper))
    for mesh in {x.device_mesh: None for x in parameters(wrapper) if checks.is_dtensor(x)}:
        axis = "tp" if "tp" in (mesh.mesh_dim_names or ()) else None if by_fsdp else mesh.ndim - 1
        groups += [] if axis is None else [mesh.get_group(axis)]
    return list(dict.fromkeys(groups))


def unreduced_parameters(wrapper: Any) -> list[Any]:
    """The trained ones whose gradients no wrapper averages over the ranks."""
    if engine_of(wrapper) is not None:
        return []
    trained = trained_parameters(wrapper)
    if any(hasattr(x, "ds_id") for x in trained):
        raise ValueError("this model's weights are sharded by ZeRO-3, so pass its engine")
    served = {
        id(x) for part in replicas(wrapper) + fsdp1_units(wrapper) for x in trained_parameters(part)
    }
    by_fsdp = bool(fsdp2_units(wrapper))
    return [x for x in trained if id(x) not in served and not (by_fsdp and checks.is_dtensor(x))]


def whole_shape(weight: Any) -> torch.Size:
    """ZeRO-3 empties the weight itself."""
    return getattr(weight, "ds_shape", weight.shape)


def whole_size(weight: Any) -> int:
    return whole_shape(weight).numel()


def whole_gradient_bytes(wrapper: Any) -> int:
    """Of a sharded model's gradients in fp32, before they are reduced."""
    count = sum(map(whole_size, trained_parameters(wrapper)))
    # FSDP1's parameters know only their shards.
    return 4 * count * (collectives.world_size() if fsdp1_units(wrapper) else 1)


def may_hold_whole(wrapper: Any, size: int) -> bool:
    """Whether gradients of this size may wait for the step's end, and be reduced only once."""
    device = device_of(wrapper)
    if device.type != "cuda":
        return True
    return size <= _MOST_FOR_WHOLE_GRADIENTS * torch.cuda.get_device_properties(device).total_memory


def whole_gradients_fit(wrapper: Any, group: "collectives.ProcessGroup | None") -> bool:
    """`may_hold_whole` for this model's, on every rank. All of them must ask."""
    device = device_of(wrapper)
    if device.type != "cuda" or not shards_gradients(wrapper):
        return True
    fit = may_hold_whole(wrapper, whole_gradient_bytes(wrapper))
    return all(collectives.gather(fit, group, device))


def is_shard(weight: Any) -> bool:
    """Whether this rank holds only a part of it just now, under FSDP2 or ZeRO-3."""
    status = getattr(weight, "ds_status", None)
    return checks.is_dtensor(weight) or (status is not None and status.name != "AVAILABLE")


def gathered(weight: Any, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """A whole copy of such a weight, in `dtype` if it is floating. All its ranks must ask."""
    dtype = dtype if weight.is_floating_point() else weight.dtype
    if checks.is_dtensor(weight):
        return weight.detach().to(device, dtype).full_tensor()
    with sys.modules["deepspeed"].zero.GatheredParameters([weight]):
        return weight.detach().to(device, dtype, copy=True)


def reshard(wrapper: Any) -> None:
    """After a forward with no backward, FSDP's root keeps weights that the optimizer never sees."""
    for unit in fsdp2_units(wrapper):
        unit.reshard()
    for root in fsdp1_units(wrapper)[:1]:
        if root._handle is not None and root._is_root and root._handle.uses_sharded_strategy:
            root._handle.reshard(True)


def _fsdp2_roots(wrapper: Any) -> list[Any]:
    states = {unit._get_fsdp_state(): None for unit in fsdp2_units(wrapper)}
    return [state for state in states if state._is_root]


def _fsdp2_groups(root: Any) -> list[Any]:
    """A unit has one group of parameters or none, and in newer releases of torch several."""
    each = (vars(state).get("_fsdp_param_groups") for state in root._state_ctx.all_states)
    pairs = zip(each, root._state_ctx.all_states, strict=True)
    return [x for groups, state in pairs for x in groups or [state._fsdp_param_group] if x]


def end_forward(wrapper: Any) -> None:
    """Make FSDP forget a forward that was broken off. Every gradient stays."""
    for root in _fsdp2_roots(wrapper):
        states, groups = root._state_ctx.all_states, _fsdp2_groups(root)
        for part in *states, *groups:
            part._training_state = type(part._training_state).IDLE
        for state in states:
            state._modules_to_run_forward.clear()
        for group in groups:
            group.wait_for_unshard()  # weights that were fetched ahead would go stale
            group.reshard()
        root._state_ctx.iter_forward_root = None
    for unit in fsdp1_units(wrapper):
        unit.training_state = type(unit.training_state).IDLE
        if (handle := unit._handle) is not None and unit._is_root is not None:
            handle._training_state = type(handle._training_state).IDLE
            handle._prefetched = False
            if handle.flat_param.data_ptr() != handle.flat_param._local_shard.data_ptr():
                handle.reshard(True)
                handle.post_reshard()


def end_backward(wrapper: Any) -> None:
    """Make the wrappers forget the backwards of a step that failed.

    That drops the gradients whose reduction they were holding back, which `zero_grad` cannot reach.
    """
    for part in replicas(wrapper):
        part.reducer._reset_state()
    for unit in fsdp1_units(wrapper):  # as FSDP does when a backward ends, but for its reductions
        unit._post_backward_callback_queued = False
        if unit._is_root:
            unit._exec_order_data.next_iter()
        if (handle := unit._handle) is not None:
            flat = handle.flat_param
            handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
            handle._post_forward_index, flat._post_backward_called, flat.grad = None, False, None
            vars(flat).pop("_saved_grad_shard", None)
            for hook in vars(flat).pop("_post_backward_hook_state", ())[-1:]:
                hook.remove()
    for root in _fsdp2_roots(wrapper):
        groups = _fsdp2_groups(root)
        for weight in (weight for group in groups for weight in group.fsdp_params):
            vars(weight)["unsharded_accumulated_grad"] = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None
        if hasattr(root, "_reset_iter_state"):  # newer releases do the rest themselves
            root._reset_iter_state()
            continue
        for group in groups:
            group._partial_reduce_output = None
            group.finalize_backward()
        root._comm_ctx.post_forward_order.clear()
        root._state_ctx.post_backward_final_callback_queued = False
    end_forward(wrapper)


class _SparingOneOutput:
    """An FSDP2 unit's policy of precision until the unit asks for its output's dtype, once."""

    def __init__(self, state: Any) -> None:
        self._state, self._policy = state, state._mp_policy
        vars(self).update(dataclasses.asdict(self._policy))

    @property
    def output_dtype(self) -> None:
        self._state._mp_policy = self._policy


def spare_output() -> None:
    """Keep the FSDP2 units that are in mid-forward from rounding what that forward returns.

    They would cast log-probabilities to 16 bits along with everything else, after our call ends.
    """
    known = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    for reference in list(known.values()):
        state = reference()
        is_running = getattr(getattr(state, "_training_state", None), "name", "") == "FORWARD"
        policy = state._mp_policy if is_running else None
        if dataclasses.is_dataclass(policy) and state._mp_policy.output_dtype is not None:
            state._mp_policy = _SparingOneOutput(state)
