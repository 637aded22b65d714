"""What a user is told in one line: mistakes that end a command, and notes.

Messages quote column names, prompts and other people's exceptions. So all of them pass through
`printable`, and none can move the cursor or recolour the terminal.
"""

import contextlib
import difflib
import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Iterable

_MAX_MESSAGE = 1000
# Control characters but for tab and newline, line and paragraph separators, the marks that reverse
# the direction of text, and surrogates, which no encoding can write.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each character that a terminal would act on spelt out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(message: object, limit: int = _MAX_MESSAGE) -> str:
    """A long message loses its middle, since its start says where and its end what to do."""
    text = str(message)
    if len(text) > limit:
        text = f"{text[: limit * 2 // 3]} ... {text[-limit // 3 :]}"
    return printable(re.sub(r"\s*\n\s*", " ", text.strip()))


def reason(error: BaseException) -> str:
    """What another library's exception says, short enough to quote in a message of ours."""
    return one_line(error, 300) or type(error).__name__


class TrainError(ValueError):
    """A setting, a file or a reward that a command cannot go on with. The message is one line."""

    def __init__(self, message: object = "") -> None:
        super().__init__(one_line(message))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def listed(names: Iterable[object], most: int = 20) -> str:
    shown = [one_line(name, 60) for name in itertools.islice(names, most + 1)]
    return ", ".join(shown[:most]) + ", ..." * (len(shown) > most)


def require(*modules: str, extra: str | None = "train") -> None:
    """Raises unless the modules are installed. `extra` is the one of ours that brings them."""
    missing = [x for x in modules if importlib.util.find_spec(x) is None]
    if missing:
        other = f', or `pip install ".[{extra}]"` in a clone of policyhead' if extra else ""
        raise TrainError(f"this needs more packages: run `pip install {' '.join(missing)}`{other}")


def is_first_process() -> bool:
    """It also holds before the processes have joined."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    """Tell the user, once per job, of something that is not an error."""
    if is_first_process():
        with contextlib.suppress(OSError):  # after a SIGHUP the terminal is gone
            print(f"policyhead: {one_line(message)}", file=sys.stderr, flush=True)
