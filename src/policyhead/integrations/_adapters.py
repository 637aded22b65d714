"""Describes a head under PEFT's LoRA or trainable tokens as a frozen weight and a low-rank term."""

from typing import Any

import torch
from torch import Tensor, nn

from policyhead._head.records import Adapter
from policyhead._runtime import checks
from policyhead.integrations._finish import UnsupportedModel

_LORA = "peft.tuners.lora.layer.Linear.forward"
_TOKENS = "peft.tuners.trainable_tokens.layer.TrainableTokensLayer.forward"
REMEDY = "Take the head out of target_modules; to train it, list it in modules_to_save"
_SPLIT_MESSAGE = (
    "the parts of its head's adapter are gathered or moved one by one, as under ZeRO-3, tensor "
    f"parallelism or offloading. {REMEDY}"
)


def _forward_of(layer: nn.Module) -> str:
    """By name, since PEFT may not be installed. FSDP2 changes a layer's class, but not this."""
    forward = type(layer).forward
    return f"{forward.__module__}.{forward.__qualname__}"


def base_of(layer: Any) -> Any:
    """The linear layer inside LoRA or trainable tokens, or else `layer` itself."""
    return layer.base_layer if _forward_of(layer) in (_LORA, _TOKENS) else layer


def check(layer: Any) -> None:
    """Raise unless `operands_of` can read this adapter's weights without calling its parts."""
    parts = [layer.base_layer]
    if _forward_of(layer) == _LORA:
        if layer.lora_variant or any(layer.lora_bias.values()):
            raise UnsupportedModel(
                f"its head carries a LoRA adapter with a bias or a variant, such as DoRA. {REMEDY}"
            )
        parts += layer.lora_B.values()
    for part in parts:
        hooked = part._forward_pre_hooks or part._forward_hooks or "forward" in vars(part)
        if hooked or type(part).forward is not nn.Linear.forward:
            raise UnsupportedModel(_SPLIT_MESSAGE)


def operands_of(layer: Any) -> tuple[Tensor, Adapter | None]:
    """The weight and the adapter of a `Head` that gives what the layer's forward would give."""
    base, kind = base_of(layer), _forward_of(layer)
    if base is layer:
        return layer.weight, None
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its forward does
    parts = layer.lora_A if kind == _LORA else layer.trainable_tokens_delta
    names = [name for name in layer.active_adapters if name in parts]
    if layer.disable_adapters or layer.merged or not names:
        return base.weight, None
    if any(checks.is_dtensor(x) or not x.numel() for x in layer.parameters()):
        raise UnsupportedModel(_SPLIT_MESSAGE)
    if kind == _LORA:
        return base.weight, _lora(layer, names)
    return _trainable_tokens(layer, names)


def _lora(layer: Any, names: list[str]) -> Adapter:
    def down(hidden: Tensor) -> Tensor:
        parts = []
        for name in names:
            first, dropout = layer.lora_A[name], layer.lora_dropout[name]
            parts.append(first(dropout(hidden.to(first.weight.dtype))) * layer.scaling[name])
        return torch.cat(parts, -1)

    return down, torch.cat([layer.lora_B[name].weight for name in names], 1)


def _trainable_tokens(layer: Any, names: list[str]) -> tuple[Tensor, Adapter]:
    """The trained rows enter the frozen weight as constants, so their logits are exact.

    The adapter then adds 0 to those rows, and is there only to carry their gradient.
    """
    layer._check_overlapping_tokens(names)
    weight = layer.base_layer.weight
    ids = torch.tensor(
        [i for name in names for i in layer.token_indices[name]], device=weight.device
    )
    rows = torch.cat([layer.trainable_tokens_delta[name] for name in names]).to(weight)
    up = weight.new_zeros(len(weight), len(ids))
    up[ids, torch.arange(len(ids), device=ids.device)] = 1
    return weight.index_copy(0, ids, rows.detach()), (rows - rows.detach(), up)
