"""Breaks off a reward that has run out of time.

A reward runs in the main thread, as it does in TRL, because graders such as math-verify use
`signal.alarm`. So the only way to break one off is to raise an exception in a signal's handler.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

IS_POSIX = os.name == "posix"
_TICK = 0.1  # seconds between tries to break a reward off, since it may catch the exception


class BrokenOff(BaseException):
    """Raised inside a reward. It is not an `Exception`, so that few graders catch it."""


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()  # only it may set handlers


def can_time_out() -> bool:
    return IS_POSIX and is_main_thread()


class Deadline:
    """Its owner installs `on_tick` as the handler of SIGVTALRM."""

    def __init__(self) -> None:
        self._time: float | None = None  # None unless a reward is running
        self._has_broken_off = False

    def expire(self) -> None:
        """Breaks off the reward that is running, if one is. Call it from a signal's handler."""
        if self._time is not None:
            self._set(0.0)
            self.on_tick()

    def on_tick(self, *_: object) -> None:
        if self._is_overdue():
            self._has_broken_off = True
            raise BrokenOff

    def _is_overdue(self) -> bool:
        deadline = self._time
        return deadline is not None and time.monotonic() >= deadline

    def _set(self, seconds: float) -> None:
        self._time = time.monotonic() + seconds
        # This timer counts processor time. It catches a reward that keeps other threads from
        # running, as a runaway regular expression does, and it leaves `signal.alarm` to the reward.
        if IS_POSIX and seconds < math.inf:
            signal.setitimer(signal.ITIMER_VIRTUAL, max(seconds, _TICK), _TICK)

    def _watch(self, done: threading.Event, thread: int) -> None:
        """Catches a reward that waits, and so uses no processor time."""
        while not done.wait(_TICK):
            if IS_POSIX and self._is_overdue():
                signal.pthread_kill(thread, signal.SIGVTALRM)

    def call(self, reward: Callable[[], T], seconds: float | None) -> T:
        """Raises BrokenOff if the reward takes longer than `seconds`, or `expire` is called."""
        done, self._has_broken_off = threading.Event(), False
        watcher = threading.Thread(
            target=self._watch, args=(done, threading.get_ident()), daemon=True
        )
        watcher.start()
        try:
            try:
                self._set(seconds or math.inf)
                return reward()
            finally:
                self._time = None
        finally:
            self._time = None  # again, as a tick may have cut the line above short
            if IS_POSIX:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            done.set()
            watcher.join()
            if self._has_broken_off:  # whatever a reward made of the exception is no score
                raise BrokenOff
