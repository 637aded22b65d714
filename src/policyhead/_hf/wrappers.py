"""Finds the Hugging Face model inside its wrappers, and looks through its parts."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import nn

from policyhead._hf.overrides import own_class

# A wrapper's module, its class, and the attribute that holds what it wraps.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "module"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine", "module"),
    ("peft.peft_model", "PeftModel", "base_model"),
    ("peft.mixed_model", "PeftMixedModel", "base_model"),
    ("peft.tuners.tuners_utils", "BaseTuner", "model"),
)


def imported(module: str, name: str) -> Any:
    """A class for `isinstance`, without the import: one never imported has no instances."""
    return getattr(sys.modules.get(module), name, ())


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, imported(module, name))


def nested(value: object) -> Iterator[Any]:
    """`value`, and then whatever it wraps, from the outside in."""
    yield value
    for module, name, attribute in _WRAPPERS:
        if is_a(value, module, name):
            yield from nested(getattr(value, attribute))
            return


def unwrapped(value: object) -> Any:
    """The `PreTrainedModel` that `value` is or wraps, or None."""
    *_, model = nested(value)
    return model if is_a(model, "transformers.modeling_utils", "PreTrainedModel") else None


def modules(root: nn.Module) -> list[Any]:
    """What `root.modules()` yields, with parents before their children, in a quarter of the time.

    Every step looks through the model several times while the GPU waits, and torch's own walk
    builds each module's dotted name in nested generators.
    """
    found, seen = [root], {id(root)}
    for parent in found:
        for child in parent._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def trained_parameters(root: nn.Module) -> list[nn.Parameter]:
    # By `dict.values`, since ZeRO-3 gathers a weight that is asked for by name.
    every = (x for module in modules(root) for x in dict.values(module._parameters))
    return list({id(x): x for x in every if x is not None and x.requires_grad}.values())


def find(root: nn.Module, module: str, name: str) -> list[Any]:
    """The parts of `root` that are of that class, the outermost first."""
    kind = imported(module, name)
    return [part for part in modules(root) if isinstance(part, kind)] if kind else []


def modeling_files(layers: list[Any]) -> list[ModuleType]:
    """transformers' modules that define these layers, and so the functions that they call."""
    names = {base.__module__ for kind in set(map(own_class, layers)) for base in kind.__mro__}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]


def token_embedding(model: Any) -> Any:
    """The table of input ids, inside whatever adapter it has."""
    outer = model.get_input_embeddings()
    return next((part for part in outer.modules() if isinstance(part, nn.Embedding)), outer)


def decorators(function: object) -> Iterator[Any]:
    """`function`, and then whatever it declares that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def is_set(option: object) -> bool:
    return option is not None and option is not False
