"""PEFT's adapters: which a model has, and a head under one as a weight and a low-rank term."""

from typing import Any

import torch
from torch import Tensor, nn

from policyhead._head.records import Adapter
from policyhead._hf.overrides import own_class
from policyhead._hf.transform import UnsupportedModel
from policyhead._runtime import checks

_LORA = "peft.tuners.lora.layer.Linear.forward"
_LORA_ON_FOUR_BITS = "peft.tuners.lora.bnb.Linear4bit.forward"
_TOKENS = "peft.tuners.trainable_tokens.layer.TrainableTokensLayer.forward"
REMEDY = "Take the head out of target_modules; to train it, list it in modules_to_save"
_SPLIT_MESSAGE = (
    "the parts of its head's adapter are gathered or moved one by one, as under ZeRO-3, tensor "
    f"parallelism or offloading. {REMEDY}"
)


def configs_of(modules: list[Any]) -> list[Any]:
    """PEFT keeps them on its own model, and on the one that it has changed."""
    holders = [x for x in modules if "peft_config" in x.__dict__ or "_peft_config" in x.__dict__]
    return [config for holder in holders for config in holder.peft_config.values()]


def is_activated(config: Any) -> bool:
    """Whether it is Activated LoRA, which acts only after certain tokens of a row."""
    return bool(getattr(config, "alora_invocation_tokens", None))


def _is_row_hook(hook: object) -> bool:
    return bool(getattr(hook, "keywords", {}).keys() & {"alora_offsets", "adapter_names"})


def is_chosen_by_row(modules: list[Any]) -> bool:
    """Whether PEFT has told the layers something of each row of the call that it is making."""
    return any(_is_row_hook(x) for module in modules for x in module._forward_pre_hooks.values())


def drop_replay_hooks(modules: list[Any]) -> None:
    """Activated LoRA hooks checkpointed layers in a forward, and only a backward unhooks them.

    After a forward with no backward, the next one would raise.
    """
    # While checkpointing is off, any such hooks are those of an earlier forward, which needs them.
    for module in (x for x in modules if vars(x).get("gradient_checkpointing")):
        for handle in vars(module).pop("_peft_gradient_checkpointing_forward_hooks", ()):
            handle.remove()


def drop_row_hooks(modules: list[Any]) -> None:
    """After a pass. If its forward raised, PEFT has left its rows' offsets on the layers too."""
    drop_replay_hooks(modules)
    for hooks in (module._forward_pre_hooks for module in modules):
        for key in [key for key, hook in hooks.items() if _is_row_hook(hook)]:
            del hooks[key]


def forward_of(layer: nn.Module) -> str:
    """By name, since PEFT may not be installed. FSDP2 changes a layer's class, but not this."""
    forward = own_class(layer).forward
    return f"{forward.__module__}.{forward.__qualname__}"


def base_of(layer: Any) -> Any:
    """The linear layer inside LoRA or trainable tokens, or else `layer` itself."""
    return layer.base_layer if forward_of(layer) in (_LORA, _TOKENS) else layer


def is_plain_lora(layer: Any) -> bool:
    """Whether it is LoRA on a linear layer, with no bias and no variant such as DoRA."""
    is_lora = forward_of(layer) in (_LORA, _LORA_ON_FOUR_BITS)
    return is_lora and not (layer.lora_variant or any(layer.lora_bias.values()))


def _active(layer: Any, parts: Any) -> list[str]:
    """The adapters among `parts` that the layer's forward would add."""
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its forward does
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in parts]


def active_loras(layer: Any) -> list[str]:
    """The names of those that a linear layer, by itself or under plain LoRA, adds."""
    return _active(layer, layer.lora_A) if "lora_A" in layer._modules else []


def check(layer: Any) -> None:
    """Raise unless `operands_of` can read this adapter's weights without calling its parts."""
    parts = [layer.base_layer]
    if forward_of(layer) == _LORA:
        if not is_plain_lora(layer):
            raise UnsupportedModel(
                f"its head carries a LoRA adapter with a bias or a variant, such as DoRA. {REMEDY}"
            )
        parts += layer.lora_B.values()
    for part in parts:
        hooked = part._forward_pre_hooks or part._forward_hooks or "forward" in vars(part)
        if hooked or own_class(part).forward is not nn.Linear.forward:
            raise UnsupportedModel(_SPLIT_MESSAGE)


def operands_of(layer: Any) -> tuple[Tensor, Adapter | None]:
    """The weight and the adapter of a `Head` that gives what the layer's forward would give."""
    base, kind = base_of(layer), forward_of(layer)
    if base is layer:
        return layer.weight, None
    names = _active(layer, layer.lora_A if kind == _LORA else layer.trainable_tokens_delta)
    if not names:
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
