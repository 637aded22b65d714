"""Turns Ctrl-C, and a scheduler's SIGTERM, into a request to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a stop was asked for. A second Ctrl-C does not wait."""
    seen: list[int] = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT and number in seen:
            raise KeyboardInterrupt
        seen.append(number)
        with contextlib.suppress(OSError):  # not `print`, which this may have interrupted
            os.write(2, b"\npolicyhead: saving a checkpoint; Ctrl-C again stops without one\n")

    is_main = threading.current_thread() is threading.main_thread()  # only it may set handlers
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield lambda: bool(seen)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
