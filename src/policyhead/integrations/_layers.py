"""Finds the Hugging Face model inside its wrappers, and the linear layer inside its head."""

import contextlib
import inspect
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from policyhead._runtime import checks
from policyhead.integrations import _adapters
from policyhead.integrations._finish import UnsupportedModel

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
BUSY = (
    "the model or its head was called while the function passed as policyhead= was running. Score "
    "a reference before that call, and sample from another thread only between calls"
)


def _imported(module: str, name: str) -> Any:
    """A class for `isinstance`, without the import: one never imported has no instances."""
    return getattr(sys.modules.get(module), name, ())


def is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, _imported(module, name))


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


def find(root: nn.Module, module: str, name: str) -> list[Any]:
    """The parts of `root` that are of that class, the outermost first."""
    kind = _imported(module, name)
    return [part for part in modules(root) if isinstance(part, kind)] if kind else []


def modeling_files(layers: list[Any]) -> list[ModuleType]:
    """transformers' modules that define these layers, and so the functions that they call."""
    names = {base.__module__ for kind in set(map(type, layers)) for base in kind.__mro__}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]


def unwrapped(value: object) -> Any:
    """The `PreTrainedModel` that `value` is or wraps, or None."""
    for module, name, attribute in _WRAPPERS:
        if is_a(value, module, name):
            return unwrapped(getattr(value, attribute))
    return value if is_a(value, "transformers.modeling_utils", "PreTrainedModel") else None


def head_of(model: Any) -> nn.Module:
    if getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedModel("it is an encoder-decoder model, not a causal one")
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise UnsupportedModel("it has no language-model head; load it with AutoModelForCausalLM")
    return head


def token_embedding(model: Any) -> Any:
    """The table of input ids, inside whatever adapter it has."""
    outer = model.get_input_embeddings()
    return next((part for part in outer.modules() if isinstance(part, nn.Embedding)), outer)


@contextlib.contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    """Give one object these attributes for the length of a block, past its `__setattr__`."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            del own[name]
        own.update(before)


def is_set(option: object) -> bool:
    return option is not None and option is not False


def forward_slot(layer: nn.Module) -> str:
    """Where the layer's own forward is looked up: Accelerate's device hooks move it."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def linear_layers(head: nn.Module) -> list[nn.Linear]:
    """The layers of which the head runs exactly one: itself, or PEFT's copies of it.

    One may be an adapter that `_adapters.py` can describe, around a linear layer.
    """
    layers: list[Any] = [head]
    if is_a(head, "peft.utils.other", "ModulesToSaveWrapper"):
        copies: Any = head.modules_to_save
        layers = [head.original_module, *copies.values()]
    elif is_a(head, "peft.utils.other", "TrainableTokensWrapper"):
        layers = [head.token_adapter]
    for layer in layers:
        base = _adapters.base_of(layer)
        _check_plain(base)
        if base is not layer:
            _check_forward(layer)
            _adapters.check(layer)
    return layers


def is_cut_by_transformers(layer: nn.Module) -> bool:
    """Whether a `tp_plan` has cut the vocabulary, and left every rank all the tokens."""
    forward = vars(layer).get("forward")
    if not (inspect.isfunction(forward) and forward.__name__ == "tp_forward"):
        return False
    names = inspect.getclosurevars(forward).nonlocals
    style: Any = names.get("self")
    by_columns = type(style).__name__ == "ColwiseParallel" and style.input_layouts.is_replicate()
    return by_columns and _is_linear(names.get("original_forward"))


def _is_linear(forward: object) -> bool:
    # TRL's replacement only casts to fp32, which a head with fp32 weights does here as well.
    by_trl = getattr(forward, "__name__", "") == "cast_forward_to_fp32"
    return by_trl or getattr(forward, "__func__", None) is nn.Linear.forward


def _check_forward(layer: nn.Module) -> None:
    own = vars(layer).get(forward_slot(layer))
    if getattr(own, "is_head_call", False):
        raise RuntimeError(BUSY)
    if not (own is None or _is_linear(own) or is_cut_by_transformers(layer)):
        raise UnsupportedModel(
            f"its head's forward was replaced by {own!r}; remove the replacement"
        )


def _check_plain(layer: nn.Module) -> None:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind.startswith("peft."):
        raise UnsupportedModel(
            f"its head carries an adapter ({kind}) other than LoRA or trainable tokens. "
            f"{_adapters.REMEDY}"
        )
    if type(layer).forward is not nn.Linear.forward:
        raise UnsupportedModel(
            f"its head is a {kind}, not a plain torch.nn.Linear. If it is quantised, leave the "
            "head out of the quantisation"
        )
    _check_forward(layer)
    # Not `layer.weight`, which makes ZeRO-3 gather it.
    for weight in dict.values(layer._parameters):
        plain = type(weight) in (Tensor, nn.Parameter) or checks.is_dtensor(weight)
        if weight is not None and not (plain and _is_wide_float(weight)):
            raise UnsupportedModel(
                f"its head is quantised ({type(weight).__name__} of {weight.dtype}); leave the "
                "head out of the quantisation"
            )


def _is_wide_float(weight: Tensor) -> bool:
    return weight.is_floating_point() and weight.dtype.itemsize > 1
