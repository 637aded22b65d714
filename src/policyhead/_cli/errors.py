"""Mistakes that end a command with one line instead of a traceback."""

import importlib.util


class UserError(Exception):
    pass


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(
            f"this command needs {module}. Install it with `pip install {module}`, or with "
            f'`pip install ".[{extra}]"` in a clone of policyhead'
        )


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
