"""Reads settings from a TOML file whose keys are the fields of `Config`."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from policyhead._train import objective, text, user_code
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, did_you_mean, one_line, require
from policyhead._train.fields import checked


def _parse(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        require("tomli")
        import tomli as tomllib
    try:
        return tomllib.loads(text.decode(text.read_bytes(path), path))
    except tomllib.TOMLDecodeError as error:
        raise TrainError(f"{path} is not valid TOML: {one_line(error)}") from error


def _beside(folder: Path, name: str, value: Any) -> Any:
    """An input is looked for next to the TOML file first, and then in the working directory."""
    is_code = name == "reward" or (name == "objective" and objective.is_in_a_file(value))
    if not isinstance(value, str) or not (is_code or name in ("model", "prompts", "eval_prompts")):
        return value
    file = user_code.split(value)[0] if is_code else value
    return str(folder / file) + value[len(file) :] if (folder / file).exists() else value


def read(path: Path) -> dict[str, Any]:
    known = {field.name: field for field in fields(Config)}
    settings: dict[str, Any] = {}
    for key, value in _parse(path).items():
        name = key.replace("-", "_")
        if name not in known:
            hint = "; settings go under no [heading]" if isinstance(value, dict) else ""
            raise TrainError(
                f"{path}: unknown key {key}{did_you_mean(name.lower(), known) or hint}"
            )
        if name in settings:
            raise TrainError(f"{path}: {name} is given twice")
        try:
            settings[name] = _beside(path.parent, name, checked(known[name], value))
        except TrainError as error:
            raise TrainError(f"{path}: {error}") from None
    return settings
