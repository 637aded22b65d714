"""Takes back temporary changes, wherever an exception or a Ctrl-C lands.

A `with` block alone is not enough. An interrupt can arrive inside its `__enter__` or `__exit__`,
and the change then stays. So each change is written in this thread's journal before it is made,
and is struck out only after it has been taken back. A `block` takes back its own changes, and the
`restoring` function around it takes back whatever an interrupted block has missed. An action may
therefore run twice, or before its change was made, and must do no harm then.
"""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from policyhead._runtime.torch_modes import ThreadModes

P = ParamSpec("P")
R = TypeVar("R")
Action = Callable[[], object]


class _Journal(threading.local):
    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.repairs: list[Action] | None = None  # those of the innermost `restoring` function


_journal = _Journal()


def on_exit(action: Action) -> None:
    """Run `action` when the innermost block or `restoring` function ends, however it ends."""
    _journal.actions.append(action)


def on_failure(action: Action) -> None:
    """Run `action` if a `restoring` function that is now running raises, after all `on_exit`."""
    if _journal.repairs is None:
        raise RuntimeError("on_failure belongs inside a restoring function")
    _journal.repairs.append(action)


def replace(target: Any, **attributes: Any) -> None:
    """Give one object these attributes, past its `__setattr__`, until the block ends."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}

    def put_back() -> None:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)

    on_exit(put_back)
    own.update(attributes)


def enter(manager: Any) -> None:
    """Enter another library's `contextlib.contextmanager` until the block ends.

    Closing its generator runs its `finally` clauses, and is safe at any time.
    """
    on_exit(manager.gen.close)
    manager.__enter__()


def _run_down(actions: list[Action], depth: int) -> None:
    """The newest first. An action that raises gets a second try, and holds up no other."""
    while len(actions) > depth:
        size = len(actions)
        try:
            actions[-1]()
        except BaseException:
            try:
                actions[size - 1]()
            finally:
                del actions[size - 1 :]
                _run_down(actions, depth)
            raise
        del actions[size - 1 :]


class block:
    """A context that takes back the changes made inside it."""

    def __enter__(self) -> None:
        self._depth = len(_journal.actions)

    def __exit__(self, *error: object) -> None:
        _run_down(_journal.actions, self._depth)


def _close_interrupted_contexts(error: BaseException | None) -> None:
    """Those made from generators. Their `finally` would otherwise run when the error is dropped.

    One of torch's would then put back a function mode that we have long since removed, and its
    checkpointing would take away the hooks of another forward.
    """
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            generator = None
            if (module := frame.f_globals.get("__name__")) == "contextlib":
                generator = getattr(frame.f_locals.get("self"), "gen", None)
            elif module == "torch.utils.checkpoint":
                generator = frame.f_locals.get("gen")
            if inspect.isgenerator(generator) and not generator.gi_running:
                # It raises if its hooks were those of autograd's own thread.
                with contextlib.suppress(RuntimeError):
                    generator.close()
        error = error.__context__


def restoring(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a block that no single interrupt can break. Every way in needs one."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        actions, outer = _journal.actions, _journal.repairs
        # torch's own contexts, such as autocast and no_grad, can be interrupted just as ours can.
        depth, repairs = len(actions), list[Action]([ThreadModes().restore])
        try:
            _journal.repairs = repairs
            result = function(*args, **kwargs)
            _run_down(actions, depth)
            if outer is not None:
                outer += repairs
            _journal.repairs = outer
            return result
        except BaseException as error:
            _journal.repairs = outer
            repairs.insert(1, functools.partial(_close_interrupted_contexts, error))
            actions[depth:depth] = repairs
            del repairs  # which would make a cycle of the error and this frame
            _run_down(actions, depth)
            raise

    return call
