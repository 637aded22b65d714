"""The JSON in which a run saves its settings, and the version of all that it saves."""

import json
from dataclasses import fields
from pathlib import Path
from typing import Any

from policyhead._train import locations
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, one_line

# Raise it only with a change that older releases would misread, and go on reading the old ones.
FORMAT = 1
OBJECT = "<a Python object>"  # stands for a setting that JSON cannot hold
_NOT_SAVED = ("output_dir", "resume", "overwrite")


def check_format(number: object, path: Path) -> None:
    if type(number) is not int or number < 1:
        raise TrainError(f"{path}: format must be a whole number from 1, got {number!r:.80}")
    if number > FORMAT:
        raise TrainError(
            f"{path} has format {number}, but this policyhead reads up to {FORMAT}; upgrade it"
        )


def settings_of(config: Config) -> dict[str, Any]:
    """As JSON, with absolute paths."""
    settings = {}
    for name in (field.name for field in fields(config) if field.name not in _NOT_SAVED):
        value = getattr(config, name)
        is_object = name in locations.INPUTS and not isinstance(value, str | None)
        settings[name] = OBJECT if is_object else locations.found_in(Path.cwd(), name, value)
    return json.loads(json.dumps(settings, default=repr))


def text(config: Config, **more: Any) -> str:
    return json.dumps({"format": FORMAT, **more, "settings": settings_of(config)}, indent=2) + "\n"


def read(path: Path, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text("utf-8"))
        check_format(content["format"], path)
        return {key: content[key] for key in keys}
    except TrainError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TrainError(
            f"{path} is damaged or not policyhead's ({one_line(error)}); move it away"
        ) from error
