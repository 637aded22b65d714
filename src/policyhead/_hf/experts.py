"""A mixture of experts in the sampler's twin, where no operation may wait for the device."""

import functools
from typing import Any

from torch import Tensor, nn

from policyhead._runtime.torch_modes import autocast_dtype


def _is_experts(module: Any) -> bool:
    """Whether it follows transformers' interface for experts, with nothing that we do not apply."""
    own = vars(module)
    is_usual = (
        "is_transposed" in own and not own.get("has_post_expert_norm") and "forward" not in own
    )
    weight: Any = module._parameters.get("down_proj") if is_usual else None
    return type(weight) in (Tensor, nn.Parameter) and weight.dtype.itemsize in (2, 4)


def _experts(
    module: Any, weights: list[Tensor], states: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    from policyhead._backends import triton_sampling

    first = "gate_up_proj" if module.has_gate else "up_proj"
    biases = [
        getattr(module, f"{x}_bias") if module.has_bias else None for x in (first, "down_proj")
    ]
    routes = triton_sampling.Routes(chosen, len(weights[0]))
    dtype = autocast_dtype(weights[0].dtype, states.device)
    inner = routes.linear(states.to(dtype), weights[0], biases[0])
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    each = routes.linear(inner.to(dtype), weights[1], biases[1]).unflatten(0, chosen.shape)
    return (each * shares[..., None]).sum(1, dtype=states.dtype)


def fuse(modules: list[Any], copy_as: Any) -> None:
    """`copy_as` is the dtype in which to keep their weights, or None to read them as they are."""
    inside_adapters = {x._modules.get("base_layer") for x in modules}
    for module in filter(_is_experts, set(modules) - inside_adapters):
        weights = [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]
        weights = [x.to(copy_as or x.dtype) for x in weights]
        weights = [x.mT if module.is_transposed else x for x in weights]
        module.forward = functools.partial(_experts, module, weights)
