"""Reads settings from a TOML file whose keys are the fields of `Config`."""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from policyhead._train import locations, saved, text
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, did_you_mean, one_line, require
from policyhead._train.fields import checked


def _parse(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        require("tomli")
        import tomli as tomllib
    content = text.decode(text.read_bytes(path), path)
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        hint = "; it holds no-break spaces, so retype them" * ("\N{NO-BREAK SPACE}" in content)
        raise TrainError(f"{path} is not valid TOML: {one_line(error)}{hint}") from error


def read(path: Path) -> dict[str, Any]:
    """An input is looked for next to the file first, and then in the working directory."""
    content = _parse(path)
    saved.check_format(content.pop("format", 1), path)  # first: a newer file has unknown keys
    known = {field.name: field for field in fields(Config)}
    settings: dict[str, Any] = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        if name not in known:
            hint = "; settings go under no [heading]" if isinstance(value, dict) else ""
            raise TrainError(
                f"{path}: unknown key {key}{did_you_mean(name.lower(), known) or hint}"
            )
        if name in settings:
            raise TrainError(f"{path}: {name} is given twice")
        try:
            value = checked(known[name], value, from_python=False)
        except TrainError as error:
            raise TrainError(f"{path}: {error}") from None
        settings[name] = locations.found_in(path.parent, name, value)
    return settings
