"""Changes what a model's parts do in our own calls, and for nobody else.

An object that is overridden gets a subclass of its class for a while, and nothing else: its
attributes, hooks and weights stay as they are. The subclass asks at each use whether the call is
ours, and otherwise does what the class does. So a forward in another thread is a plain one, a copy
or a pickle comes out with the object's own class, and two runners may hold one object, as they do
when two models were built from one config.

A call is ours if this thread is inside `Overrides.calling`. Checkpointing also replays layers
during the backward, in a thread of autograd's. Autograd numbers its nodes in order, so a replay is
ours if the node that asks for it was made during our call.
"""

import copyreg
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from policyhead._runtime import undo
from policyhead._runtime.torch_modes import eager

_OWN_CLASS, _SUBCLASSES = "_policyhead_own_class", "_policyhead_subclasses"


class Member(NamedTuple):
    """What a subclass gains. It finds its values for the present call with `current`."""

    name: str
    definition: Any


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calling: tuple[Overrides, ...] = ()  # the innermost first


_thread = _Thread()
_installed: tuple["Overrides", ...] = ()
_subclasses: dict[type, dict[frozenset[Member], type]] = {}
_lock = threading.RLock()


def own_class(target: object) -> Any:
    """The class that `target` has when it is not overridden."""
    return type(target).__dict__.get(_OWN_CLASS) or type(target)


def _reduce(target: Any, protocol: int) -> Any:
    kind = own_class(target)
    make, arguments, *rest = kind.__reduce_ex__(target, max(protocol, 2))
    if make is vars(copyreg)["__newobj__"]:
        make, arguments = vars(copyreg)["_reconstructor"], (kind, object, None)
    return make, arguments, *rest


def _subclass(kind: type, members: frozenset[Member]) -> type:
    """It is made once, or torch.compile would meet a new class in every step."""
    if (known := _subclasses.get(kind) or vars(kind).get(_SUBCLASSES)) is None:
        known = {}
        if getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind:
            _subclasses[kind] = known
        else:  # a class made for one module, as by a parametrization, must be freed with it
            setattr(kind, _SUBCLASSES, known)
    return known.get(members) or known.setdefault(members, _new_subclass(kind, members))


def _new_subclass(kind: type, members: frozenset[Member]) -> type:
    # transformers and PEFT know some layers by these names.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": "."}
    subclass = type(kind.__name__, (kind,), names | {_OWN_CLASS: kind, "__reduce_ex__": _reduce})
    for name, definition in members:  # only now, so that no `__init_subclass__` wraps them
        setattr(subclass, name, definition)
    return subclass


class Overrides:
    """One runner's members and their values, by the object that they are for."""

    def __init__(self) -> None:
        self._targets: dict[int, Any] = {}
        self._values: dict[int, dict[Member, Any]] = {}
        self._nodes = range(0)  # the numbers of the autograd nodes that the last call made

    def set(self, target: Any, member: Member, value: Any) -> None:
        """It takes effect at once if these overrides are installed. None takes it away."""
        values = self._values.setdefault(id(target), {})
        is_new = (member in values) != (value is not None)
        self._targets[id(target)] = target
        if value is None:
            values.pop(member, None)
        else:
            values[member] = value
        if is_new and self in _installed:
            with _lock:
                _give_class(target)

    def install(self) -> None:
        """Give the objects their subclasses. The caller must see to `remove`."""
        global _installed
        with _lock:
            _installed = (*(x for x in _installed if x is not self), self)
            for target in self._targets.values():
                _give_class(target)

    def remove(self) -> None:
        global _installed
        with _lock:
            _installed = tuple(x for x in _installed if x is not self)
            for target in self._targets.values():
                _give_class(target)

    def calling(self) -> None:
        """Make all that this thread runs a call of ours, until the block ends."""
        before, first = _thread.calling, torch._C._autograd._get_sequence_nr()

        def leave() -> None:
            _thread.calling = before
            self._nodes = range(first, torch._C._autograd._get_sequence_nr())

        undo.on_exit(leave)
        _thread.calling = (self, *before)

    def apply(self) -> None:
        """Install them for all that this thread runs until the block ends."""
        undo.on_exit(self.remove)
        self.install()
        self.calling()


def _give_class(target: Any) -> None:
    """The class that the installed overrides ask for between them."""
    key, kind = id(target), own_class(target)
    members = frozenset(member for x in _installed for member in x._values.get(key, ()))
    object.__setattr__(target, "__class__", _subclass(kind, members) if members else kind)


def current(target: object, member: Member) -> list[Any]:
    """The member's values for `target` in the present call, the innermost first."""
    holders, key = _thread.calling, id(target)
    if (node := torch._C._current_autograd_node()) is not None:
        number = node._sequence_nr()
        holders += tuple(x for x in _installed if number in x._nodes and x not in holders)
    return [x._values[key][member] for x in holders if member in x._values.get(key, ())]


@functools.cache
def method(name: str) -> Member:
    """Wraps a method of the class. A value is called with the object's own, and the arguments.

    Code that torch.compile traces cannot ask whose call it is, and gets the object's own.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = getattr(own_class(self), name)
        if torch.compiler.is_compiling() or not (ours := current(self, member)):
            return own(self, *args, **kwargs)
        return ours[0](functools.partial(own, self), *args, **kwargs)

    member = Member(name, call)
    return member


def _attribute(name: str, get: Callable[[Any], Any]) -> Member:
    """A property, since only that comes before an attribute of the object itself."""

    def put(self: Any, value: Any) -> None:
        # Code that copies the attribute, as PEFT's `generate` does, must not make ours the own.
        if not torch.compiler.is_compiling() and any(value is x for x in current(self, member)):
            return
        if isinstance(own := getattr(own_class(self), name, None), property):
            own.__set__(self, value)
        else:
            vars(self)[name] = value

    member = Member(name, property(get, put))
    return member


def _own_attribute(target: Any, name: str) -> Any:
    """What `target` has under this name when it is not overridden."""
    if name in target.__dict__:
        return target.__dict__[name]
    found = getattr(own_class(target), name)
    return found.__get__(target) if hasattr(found, "__get__") else found


def constant(name: str, when_compiled: Any) -> Member:
    """Replaces an attribute. Code that torch.compile traces gets the same value in any call."""

    def get(self: Any) -> Any:
        if torch.compiler.is_compiling():
            return when_compiled
        values = current(self, member)
        return values[0] if values else _own_attribute(self, name)

    member = _attribute(name, get)
    return member


@functools.cache
def redirect(name: str) -> Member:
    """As `method`, for a forward that the object itself may hold. It breaks a compiled graph."""

    @eager
    def get(self: Any) -> Any:
        forward = _own_attribute(self, name)
        for ours in current(self, member):
            forward = functools.partial(ours, forward)
        return forward

    member = _attribute(name, get)
    return member
