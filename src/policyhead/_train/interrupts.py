"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from policyhead._train.deadline import IS_POSIX, BrokenOff, Deadline, is_main_thread

T = TypeVar("T")

# Windows has only the first two.
_STOPS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
# People press twice when nothing seems to happen, and launchers pass a Ctrl-C on once more.
_PRESSES_TO_ABORT = 3

_replaced: dict[int, Any] = {}  # the handlers that ours stand in for
_forking = threading.local()


def _restore_handlers() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _block_for_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _replaced)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_child() -> None:
    _restore_handlers()
    _unblock()


@functools.cache  # since such hooks cannot be taken back
def _spare_forked_children() -> None:
    """A child that a reward forks would inherit our handlers, and then outlive `terminate()`.

    Signals are held back during the fork, as one may arrive before the child has dropped them.
    """
    os.register_at_fork(
        before=_block_for_fork, after_in_parent=_unblock, after_in_child=_start_child
    )


class Interrupts(contextlib.AbstractContextManager["Interrupts"]):
    """While it is entered, a signal only sets `stop_asked`, unless a reward is running."""

    def __init__(self) -> None:
        self.stop_asked, self._presses = False, 0
        self._deadline = Deadline()

    def __enter__(self) -> "Interrupts":
        if is_main_thread():
            for number in _STOPS:
                is_under_nohup = (
                    number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
                )
                if not is_under_nohup:
                    _replaced[number] = signal.signal(number, self._on_stop)
            if IS_POSIX:
                _spare_forked_children()
                _replaced[signal.SIGVTALRM] = signal.signal(
                    signal.SIGVTALRM, self._deadline.on_tick
                )
        return self

    def __exit__(self, *_: object) -> None:
        if is_main_thread():
            _restore_handlers()

    def _on_stop(self, number: int, _: object) -> None:
        self._presses += number == signal.SIGINT
        if self._presses >= _PRESSES_TO_ABORT:
            raise KeyboardInterrupt
        self.stop_asked = True
        with contextlib.suppress(OSError):  # not `print`, which this may have interrupted
            os.write(2, b"\npolicyhead: saving a checkpoint; a third Ctrl-C stops without one\n")
        self._deadline.expire()

    def call(self, reward: Callable[[], T], seconds: float | None) -> T:
        """Raises BrokenOff if the reward takes longer than `seconds`, or a stop is asked for."""
        if not (_replaced and is_main_thread()):
            return reward()

        def unless_stopped() -> T:
            if self.stop_asked:
                raise BrokenOff
            return reward()

        return self._deadline.call(unless_stopped, seconds)
