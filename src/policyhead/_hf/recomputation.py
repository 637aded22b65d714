"""Which of a model's decoder layers keep their activations, and which run again in the backward."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from policyhead._hf import adapters, wrappers
from policyhead._packing.attention import KeptOutputs

Function = Callable[..., Any]
_LAYER = "transformers.modeling_layers", "GradientCheckpointingLayer"


class Recompute(NamedTuple):
    layers: int = 0  # the first so many
    attention: bool = False  # theirs too. Its output is small, and costs the most to make again.


@wrappers.remembered
def decoder_layers(model: Any) -> list[Any]:
    """In order. A model that does not mark them has them in its longest list."""
    decoder = model.get_decoder() if hasattr(model.config, "text_config") else model
    modules, layers = wrappers.modules(decoder), wrappers.find(decoder, *_LAYER)
    if layers and all(type(x) is type(layers[0]) for x in layers):
        return layers
    inner = {x for layer in layers for x in wrappers.modules(layer)[1:]}
    lists = [list(x) for x in modules if isinstance(x, nn.ModuleList)]
    return [x for x in layers if x not in inner] or max(lists, key=len, default=[model.base_model])


def is_compiled(modules: list[Any]) -> bool:
    """Then the compiler does the fusing, and cannot ask whose call it is in."""
    for module in modules:
        own = module.__dict__
        if "dynamo_ctx" in own or own.get("_compiled_call_impl") is not None:
            return True
        forwards = wrappers.decorators(own["forward"]) if "forward" in own else ()
        if any(hasattr(x, "_torchdynamo_orig_callable") for x in forwards):
            return True
    return False


def can_recompute(model: Any) -> bool:
    """Whether it declares that its layers may run twice."""
    kind, layers = wrappers.imported(*_LAYER), decoder_layers(model)
    return model.supports_gradient_checkpointing and all(isinstance(x, kind) for x in layers)


def is_ours_to_choose(model: Any, modules: list[Any], layers: list[Any]) -> bool:
    """Whether we may replace these layers' forwards. Otherwise the model's own flags decide."""
    return (
        can_recompute(model)
        and all("forward" not in vars(x) for x in layers)
        and not is_compiled(modules)
        # PEFT hooks the layers whose flag is set, to replay each row's offsets.
        and not any(map(adapters.is_activated, adapters.configs_of(modules)))
        and not adapters.is_chosen_by_row(modules)
    )


def is_flagged(module: Any) -> bool:
    """Whether the user has asked for it to be checkpointed."""
    return bool(vars(module).get("gradient_checkpointing") and module.training)


def run(
    choice: Recompute | None, number: int, layer: Any, forward: Function, /, *args: Any, **rest: Any
) -> Any:
    """That layer's forward, in place of transformers' checkpointing, which would not reach it.

    With no `choice`, the layer's own flag and function decide.
    """
    if not torch.is_grad_enabled():
        return forward(*args, **rest)
    bound = functools.partial(forward, **rest)
    if choice is None:
        # A replay would write to a cache a second time.
        cache = wrappers.imported("transformers.cache_utils", "Cache")
        if is_flagged(layer) and not any(isinstance(x, cache) for x in rest.values()):
            return layer._gradient_checkpointing_func(bound, *args)
    elif number < choice.layers:
        if not choice.attention:
            bound = functools.partial(KeptOutputs().run, bound)
        return checkpoint(bound, *args, use_reentrant=False)
    return bound(*args)
