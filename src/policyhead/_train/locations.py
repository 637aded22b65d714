"""Finds the files and folders that settings name."""

import os
from pathlib import Path
from typing import Any

from policyhead._train import objective, user_code

INPUTS = ("model", "prompts", "eval_prompts", "reward", "objective")


def found_in(folder: Path, name: str, value: Any) -> Any:
    """The setting with its whole path, if it names an input that exists as seen from `folder`."""
    is_preset = name == "objective" and not objective.is_in_a_file(value)
    if name not in INPUTS or not isinstance(value, str) or is_preset:
        return value
    file = user_code.split(value)[0] if name in ("reward", "objective") else value
    path = folder / os.path.expanduser(file)
    if not os.path.exists(path):
        return value
    # A link keeps its own name: in the Hub's cache, the file behind it has no extension.
    whole = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return str(whole) + value[len(file) :]
