"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop, and breaks off a reward.

A reward runs in the main thread, as it does in TRL, because graders such as math-verify use
`signal.alarm`. So the only way to break one off is to raise an exception in a signal's handler.
"""

import contextlib
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# Windows has only the first two.
_STOPS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
_IS_POSIX = os.name == "posix"
# People press twice when nothing seems to happen, and launchers pass a Ctrl-C on once more.
_PRESSES_TO_ABORT = 3
_TICK = 0.1  # seconds between tries to break a reward off, since it may catch the exception

_replaced: dict[int, Any] = {}  # the handlers that ours stand in for
_forking = threading.local()


class BrokenOff(BaseException):
    """Raised inside a reward. It is not an `Exception`, so that few graders catch it."""


def can_time_out() -> bool:
    return _IS_POSIX and _is_main_thread()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # only it may set handlers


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
        self._deadline: float | None = None  # None unless a reward is running
        self._has_broken_off = False

    def __enter__(self) -> "Interrupts":
        if _is_main_thread():
            for number in _STOPS:
                is_under_nohup = (
                    number.name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN
                )
                if not is_under_nohup:
                    _replaced[number] = signal.signal(number, self._on_stop)
            if _IS_POSIX:
                _spare_forked_children()
                _replaced[signal.SIGVTALRM] = signal.signal(signal.SIGVTALRM, self._on_tick)
        return self

    def __exit__(self, *_: object) -> None:
        if _is_main_thread():
            _restore_handlers()

    def _on_stop(self, number: int, _: object) -> None:
        self._presses += number == signal.SIGINT
        if self._presses >= _PRESSES_TO_ABORT:
            raise KeyboardInterrupt
        self.stop_asked = True
        with contextlib.suppress(OSError):  # not `print`, which this may have interrupted
            os.write(2, b"\npolicyhead: saving a checkpoint; a third Ctrl-C stops without one\n")
        if self._deadline is not None:
            self._set_deadline(0.0)
            self._on_tick()

    def _on_tick(self, *_: object) -> None:
        if self._is_overdue():
            self._has_broken_off = True
            raise BrokenOff

    def _is_overdue(self) -> bool:
        deadline = self._deadline
        return deadline is not None and time.monotonic() >= deadline

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        # This timer counts processor time. It catches a reward that keeps other threads from
        # running, as a runaway regular expression does, and it leaves `signal.alarm` to the reward.
        if _IS_POSIX and seconds < math.inf:
            signal.setitimer(signal.ITIMER_VIRTUAL, max(seconds, _TICK), _TICK)

    def _watch(self, done: threading.Event, thread: int) -> None:
        """Catches a reward that waits, and so uses no processor time."""
        while not done.wait(_TICK):
            if _IS_POSIX and self._is_overdue():
                signal.pthread_kill(thread, signal.SIGVTALRM)

    def call(self, reward: Callable[[], T], seconds: float | None) -> T:
        """Raises BrokenOff if the reward takes longer than `seconds`, or a stop is asked for."""
        if not (_replaced and _is_main_thread()):
            return reward()
        done, self._has_broken_off = threading.Event(), False
        watcher = threading.Thread(
            target=self._watch, args=(done, threading.get_ident()), daemon=True
        )
        watcher.start()
        try:
            try:
                self._set_deadline(seconds or math.inf)
                if self.stop_asked:
                    raise BrokenOff
                return reward()
            finally:
                self._deadline = None
        finally:
            self._deadline = None  # again, as a tick may have cut the line above short
            if _IS_POSIX:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            done.set()
            watcher.join()
            if self._has_broken_off:  # whatever a reward made of the exception is no score
                raise BrokenOff
