"""Finds the Hugging Face model inside its wrappers, and looks through its parts."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from torch import nn
from torch.nn.modules import module as every_module

from policyhead._hf.overrides import own_class
from policyhead._runtime import undo

P = ParamSpec("P")
R = TypeVar("R")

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
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks = operator.itemgetter(*_HOOKS)
_global_hooks = operator.itemgetter(*(f"_global{name}" for name in _HOOKS))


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


def generating(wrapper: Any) -> Any:
    """The object whose `generate` is called. PEFT's brings in its prompts and its rows' offsets."""
    kinds = (
        ("peft.peft_model", "PeftModel"),
        ("peft.mixed_model", "PeftMixedModel"),
        ("transformers.modeling_utils", "PreTrainedModel"),
    )
    found = (x for x in nested(wrapper) if any(is_a(x, *kind) for kind in kinds))
    return next(found, None)


class _Walks(threading.local):
    known: dict[tuple[Any, ...], Any] | None = None


_walks = _Walks()


def walking_once(function: Callable[P, R]) -> Callable[P, R]:
    """For a step, during which no model gains or loses a module, and each is asked for often."""

    @functools.wraps(function)
    @undo.restoring
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if _walks.known is None:
            undo.on_exit(functools.partial(setattr, _walks, "known", None))
            _walks.known = {}
        return function(*args, **kwargs)

    return call


def remembered(walk: Callable[P, R]) -> Callable[P, R]:
    """Inside `walking_once` its result is kept, so no caller may change that."""

    @functools.wraps(walk)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if (known := _walks.known) is None:
            return walk(*args, **kwargs)
        if (key := (walk, *args)) not in known:
            known[key] = walk(*args, **kwargs)
        return known[key]

    return call


@remembered
def modules(root: nn.Module, apart: frozenset[Any] = frozenset(), /) -> list[Any]:
    """What `root.modules()` yields, with parents before their children, in a quarter of the time.

    The GPU waits meanwhile, and torch's own walk builds each module's dotted name. The walk goes
    round the modules in `apart`, and so round all that only they hold.
    """
    found, seen = list[Any]([root]), {root, None, *apart}
    for parent in found:
        for child in parent._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def is_bare(module: nn.Module) -> bool:
    """Whether a call of it does nothing but run its class's forward."""
    own = module.__dict__
    return not (any(_hooks(own)) or any(_global_hooks(vars(every_module))) or "forward" in own)


@remembered
def _parameter_tables(root: nn.Module) -> list[dict[str, Any]]:
    return [x._parameters for x in modules(root) if x._parameters]


def parameters(root: nn.Module) -> list[Any]:
    """As they are now, since FSDP swaps them. A tied one is listed wherever it stands."""
    # By `dict.values`, since ZeRO-3 gathers a weight that is asked for by name.
    return [x for table in _parameter_tables(root) for x in dict.values(table) if x is not None]


def trained_parameters(root: nn.Module) -> list[nn.Parameter]:
    return list({id(x): x for x in parameters(root) if x.requires_grad}.values())


@remembered
def _classes(root: nn.Module) -> set[type]:
    return set(map(type, modules(root)))


def find(root: nn.Module, module: str, name: str) -> list[Any]:
    """The parts of `root` that are of that class, the outermost first."""
    kind = imported(module, name)
    is_there = kind and any(issubclass(x, kind) for x in _classes(root))
    return [part for part in modules(root) if isinstance(part, kind)] if is_there else []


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
