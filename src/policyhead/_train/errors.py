"""What stops a run with one line instead of a traceback."""

import difflib
import importlib.util
import os
import sys
from collections.abc import Iterable


class TrainError(ValueError):
    """A setting, a file or a reward that training cannot go on with. The message is one line."""


def one_line(error: BaseException, limit: int = 300) -> str:
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" (did you mean {close[0]}?)" if close else ""


def require(*modules: str, in_extra: bool = True) -> None:
    if missing := " ".join(name for name in modules if importlib.util.find_spec(name) is None):
        extra = ', or `pip install ".[train]"` in a clone of policyhead' if in_extra else ""
        raise TrainError(f"training needs more packages: run `pip install {missing}`{extra}")


def is_first_process() -> bool:
    """Also before the processes have joined."""
    return os.environ.get("RANK", "0") == "0"


def note(message: str) -> None:
    """Tell the user, once per job, of something that is not an error."""
    if is_first_process():
        print(f"policyhead: {message}", file=sys.stderr, flush=True)
