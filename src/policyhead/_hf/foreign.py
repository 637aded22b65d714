"""Hooks and forwards that no library of our acquaintance wrote, and what they do to a pass.

One trial proves nothing about such code: its gate may start at 0, or its flag may be off. So it is
judged by the operations that it runs and not by their values, and it is watched in every pass.
Code that only looks at a pass, or treats all tokens alike, costs the model nothing of its layout.
"""

import collections
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as every_module
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from policyhead._hf.overrides import own_class
from policyhead._hf.wrappers import decorators
from policyhead._runtime import undo

# These define architectures, adapters, kernels and wrappers. `transformers_modules` is the code of
# models on the Hub. What they do does not change while they train, so the trial can judge it.
_KNOWN = {
    *("torch", "transformers", "transformers_modules", "peft", "accelerate", "deepspeed"),
    *("trl", "verl", "liger_kernel", "kernels", "fla", "tree_recurrence", "bitsandbytes"),
    *("torchao", "policyhead", "contextlib", "functools"),
}
_FORWARDS = ("forward", "_old_forward")
_IN_BACKWARD = ("_backward_hooks", "_backward_pre_hooks")


def _package(names: dict[str, Any]) -> str:
    """Of a function, by its globals, which `functools.wraps` cannot disguise."""
    return names.get("__name__", "").partition(".")[0]


def is_foreign(code: Any) -> bool:
    """For any callable, and all that it declares that it wraps."""
    for part in decorators(code):
        if isinstance(part, functools.partial):
            return is_foreign(part.func)
        if inspect.ismethod(part):
            return is_foreign(part.__func__)
        if hasattr(part, "policyhead_index"):  # a patched forward, around the model's earlier one
            return is_foreign(getattr(part, "previous", None))
        if not inspect.isfunction(part):
            part = type(part).__call__
        if inspect.isfunction(part) and _package(part.__globals__) not in _KNOWN:
            return True
    return False


def name_of(code: Any) -> str:
    """It stays the same when a trainer registers a hook anew in every step."""
    code = code.func if isinstance(code, functools.partial) else code
    return getattr(code, "__qualname__", type(code).__qualname__)


def _global_hooks(*tables: str) -> list[Any]:
    return [hook for name in tables for hook in vars(every_module)[name].values()]


def code_in(modules: list[Any]) -> frozenset[str]:
    """The names of the foreign code that a forward of these modules would run."""
    found = [kind.forward for kind in set(map(own_class, modules))]
    for module in modules:
        own = module.__dict__
        if own["_forward_pre_hooks"] or own["_forward_hooks"] or "forward" in own:
            found += *own["_forward_pre_hooks"].values(), *own["_forward_hooks"].values()
            found += map(own.get, _FORWARDS)
    found += _global_hooks("_global_forward_pre_hooks", "_global_forward_hooks")
    return frozenset(map(name_of, filter(is_foreign, found)))


def hook_on_output(module: Any) -> str | None:
    """The name of a foreign hook that is given this module's output, or its gradient."""
    hooks = [*module._forward_hooks.values(), *_global_hooks("_global_forward_hooks")]
    return next(map(name_of, filter(is_foreign, hooks)), None) or hook_on_gradients([module])


def hook_on_gradients(modules: list[Any]) -> str | None:
    """The name of a foreign hook in the backward, which no trial can watch."""
    hooks = [x for module in modules for name in _IN_BACKWARD for x in vars(module)[name].values()]
    hooks += _global_hooks(*(f"_global{name}" for name in _IN_BACKWARD))
    return next(map(name_of, filter(is_foreign, hooks)), None)


def has_foreign_forward(module: Any) -> bool:
    own = vars(module)
    return any(map(is_foreign, (own_class(module).forward, *map(own.get, _FORWARDS))))


def _is_same(result: Any, given: Any) -> bool:
    if isinstance(result, tuple) and isinstance(given, tuple):
        return len(result) == len(given) and all(map(_is_same, result, given))
    if isinstance(result, dict) and isinstance(given, dict):
        return result.keys() == given.keys() and all(_is_same(result[x], given[x]) for x in given)
    return result is given


def note_replacing_hooks(modules: list[Any], names: list[str]) -> None:
    """Until the block ends, list the foreign hooks that return something else than they were given.

    One that skips a layer, or returns a stored tensor, runs no operation that could be watched.
    """

    def watched(hook: Any, is_before: bool, module: Any, *given: Any) -> Any:
        result = hook(module, *given)
        usual = (given, given[0], *given[0][:1]) if is_before else given[-1:]
        if result is not None and not any(_is_same(result, x) for x in usual):
            names.append(name_of(hook))
        return result

    for module in modules:
        for table, is_before in ("_forward_pre_hooks", True), ("_forward_hooks", False):
            if any(map(is_foreign, (hooks := vars(module)[table]).values())):
                own = collections.OrderedDict(
                    (key, functools.partial(watched, x, is_before) if is_foreign(x) else x)
                    for key, x in hooks.items()
                )
                undo.replace(module, **{table: own})


class Site(NamedTuple):
    """An operation of foreign code."""

    file: str
    line: int
    # Of a slice, the axes that it leaves whole. One that spans a short row may not span a long one.
    whole_axes: tuple[bool, ...] = ()


class _Origin(NamedTuple):
    """How foreign code came by a tensor."""

    sites: frozenset[Site]
    is_picked: bool  # it holds some of the row's tokens, or a sum over them
    is_routed: bool  # which tokens, their own values decided, as with experts


# The functions whose results say which tokens go where.
_ROUTING = {"where", "nonzero", "topk", "sort", "argsort", "argmax", "unique", "bincount", "histc"}
_SLICING = {"__getitem__", "__setitem__", "narrow", "split"}
# These take nothing but a dtype, a device or a shape from the tensors after their first.
_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _storages(tensors: list[Tensor]) -> list[Any]:
    return [x.untyped_storage() for x in tensors if x.layout == torch.strided]


def _foreign_caller(frame: FrameType | None) -> Site | None:
    """The line that asked torch for an operation, if it is foreign."""
    while frame is not None:
        package, module = _package(frame.f_globals), frame.f_globals.get("__name__", "")
        if module.startswith("torch._inductor") or "<eval_with_key>" in frame.f_code.co_filename:
            return None  # a compiled graph, which tells nothing of who wrote what
        if package != "torch" and frame.f_code.co_name != "__torch_function__":
            return None if package in _KNOWN else Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


class Watcher(TorchFunctionMode):
    """Finds the lines of foreign code whose results go on into the model.

    Attributes:
        effects: those lines.
        picks_tokens: with `length`, whether one treats the tokens of a row of that length by their
            place. Only a length that no other size in the model is a multiple of can tell.
    """

    def __init__(self, length: int | None = None) -> None:
        super().__init__()
        self.effects: set[Site] = set()
        self.picks_tokens, self._length, self._has_ended = False, length, False
        self._made = WeakIdKeyDictionary()
        self._written: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or self._has_ended:
            return result
        operands = list(_tensors((*args, *kwargs.values())))
        origins = self._origins(operands)
        if (site := _foreign_caller(sys._getframe(1))) is None:
            self._note(origins)
            return result
        name = getattr(func, "__name__", "")
        given = args[0][args[1]] if name == "__setitem__" else result
        if name in _SLICING and len(operands) == 1 + (
            name == "__setitem__" and isinstance(args[2], Tensor)
        ):
            part = next(_tensors([given]))
            if part.dim() == args[0].dim():
                site = site._replace(whole_axes=tuple(map(operator.eq, part.shape, args[0].shape)))
        if name == "register_hook" and args[0].grad_fn is not None:  # what it will do is unknown
            self._note([_Origin(frozenset([site]), True, False)])
        origin = _Origin(
            frozenset([site]).union(*(x.sites for x in origins)),
            any(x.is_picked for x in origins) or self._picks(name, operands, given),
            any(x.is_routed for x in origins) or (name in _ROUTING and len(operands) == 1),
        )
        if name in ("__setitem__", "__set__") or _works_in_place(name):
            written = operands[:1]
        else:
            written = list(_tensors([kwargs.get("out")]))
        self._written.update(dict.fromkeys(_storages(written), origin))
        for tensor in _tensors([result]):
            if not any(tensor is x for x in operands):
                self._made[tensor] = origin
        return result

    def end_with(self, states: Tensor) -> None:
        """The model has made these. What follows is the caller's own function, and not watched."""
        if not self._has_ended:
            self._has_ended = True
            self._note(self._origins([states]))

    def _origins(self, tensors: list[Tensor]) -> list[_Origin]:
        found = [self._made.get(x) for x in tensors] if self._made else []
        if self._written:
            found += map(self._written.get, _storages(tensors))
        return [origin for origin in found if origin is not None]

    def _note(self, origins: list[_Origin]) -> None:
        for origin in origins:
            self.effects |= origin.sites
            self.picks_tokens |= origin.is_picked and not origin.is_routed

    def _picks(self, name: str, operands: list[Tensor], result: Any) -> bool:
        def has_tokens(tensor: Tensor) -> bool:
            return any(size and size % (self._length or 1) == 0 for size in tensor.shape)

        if self._length is None or name.startswith("new_"):
            return False
        if not any(map(has_tokens, operands[:1] if name in _FIRST_ONLY else operands)):
            # A value for each place in the row, unless it is the same value everywhere.
            is_uniform = name.startswith(
                ("zeros", "ones", "full", "empty", "rand", "expand", "repeat")
            )
            return not is_uniform and any(map(has_tokens, _tensors([result])))
        # These change some of the row's tokens, and return them all.
        by_index = name.startswith(
            ("index_add", "index_copy", "index_fill", "index_put", "scatter")
        )
        if by_index or name.endswith("_scatter"):
            return not all(map(has_tokens, operands[1:]))
        return not all(map(has_tokens, _tensors([result])))


def _works_in_place(name: str) -> bool:
    operators = ("add", "sub", "mul", "truediv", "div", "pow", "mod", "and", "or", "xor")
    by_operator = name.removeprefix("__i").removesuffix("__") in operators and name[:3] == "__i"
    return by_operator or (name.endswith("_") and name[-2:] != "__" and name != "requires_grad_")
