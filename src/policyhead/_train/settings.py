"""Settings outside a `Config`: in a TOML file, as paths, and in the JSON that a run saves."""

import copy
import dataclasses
import glob
import json
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from policyhead._train import files, tables, user_code
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, did_you_mean, reason, require
from policyhead._train.values import check_limits, checked, too_deep

# Raise it only with a change that older releases would misread, and go on reading the old ones.
FORMAT = 1
OBJECT = "<a Python object>"  # stands for a setting that JSON cannot hold
FIELDS = {field.name: field for field in dataclasses.fields(Config)}
_INPUTS = ("model", "teacher", "prompts", "eval_prompts", "reward", "objective")
_NOT_SAVED = ("output_dir", "resume", "overwrite")
_MAX_TOML_BYTES = 100_000
_MAX_DOTS = 1000  # on a line of TOML: a key a.b.c... takes memory by the square of its parts

# What format 1 means by a setting that it leaves out. These values are released, so they stay when
# a default of `Config` changes. A new setting joins them with the value that acts as its lack did.
_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "steps": 100, "seed": 0, "dataset_config": None,
    "split": None, "prompt_column": None, "text_prompts": "auto", "system_prompt": None,
    "chat_template_kwargs": {}, "max_prompt_length": None, "skip_overlong_prompts": False,
    "reward_weights": [], "reward_timeout": None, "keep_special_tokens": False, "batch_size": 16,
    "group_size": 8, "max_completion_length": 256, "temperature": 1.0, "top_k": None, "top_p": None,
    "sample_batch_size": 64, "objective": "dapo", "objective_options": {},
    "advantage_scale": "group", "reduction": None, "denominator": None, "mask_truncated": False,
    "old_logp": "policy", "sampler_correction": None, "reference": False, "kl_coef": 0.0,
    "kl_estimator": "k3", "kl_options": {}, "reference_tau": 0.0, "reference_every": 1,
    "teacher": None, "teacher_coef": None, "teacher_options": {}, "epochs": 1, "mini_batches": 1,
    "micro_batch_size": None, "pack_length": None, "activation_checkpointing": False,
    "learning_rate": 1e-6, "lr_schedule": "constant", "warmup_steps": 0, "warmup_ratio": 0.0,
    "weight_decay": 0.0, "decay_biases_and_norms": True, "fused_adamw": False, "max_grad_norm": 1.0,
    "dtype": "auto", "lora_rank": None, "lora_alpha": None, "lora_modules": [],
    "eval_prompts": None, "eval_dataset_config": None, "eval_split": None, "eval_every": 0,
    "eval_on_start": False, "log_entropy": False, "log_samples": 16, "log_samples_every": 10,
    "log_with": [], "checkpoint_every": 50, "keep_checkpoints": 2, "export_every": 0,
    "push_to_hub": None, "load_in_4bit": False,
}  # fmt: skip
# A setting that is removed or renamed moves here from the table above, with a function from its
# value to the settings that now say the same.
_RETIRED: dict[str, Callable[[Any], Mapping[str, Any]]] = {}


class NewerFormat(TrainError):
    """A whole file, which must not be passed over as a damaged one is."""


def migrate(settings: Mapping[str, Any], *, fill: bool = True) -> dict[str, Any]:
    """Format 1's settings in today's terms, with `fill` also those that it left out.

    A name that was never a setting is kept, so that the caller can say where it stood.
    """
    current = {name: value for name, value in settings.items() if name not in _RETIRED}
    for name, replace in _RETIRED.items():
        if name in settings:
            current.update(replace(settings[name]))
    return copy.deepcopy(_FORMAT_1_DEFAULTS) | current if fill else current


def found_in(folder: Path, name: str, value: Any) -> Any:
    """The setting with its whole path, if it names an input that exists as seen from `folder`."""
    if name == "reward" and isinstance(value, tuple | list):
        return tuple(found_in(folder, name, one) for one in value)
    is_preset = name == "objective" and not user_code.is_users_code(value)
    if name not in _INPUTS or not isinstance(value, str) or is_preset:
        return value
    is_code = name in ("reward", "objective")
    file = user_code.split(value)[0] if is_code else value
    path = folder / os.path.expanduser(file)
    if os.path.isfile(path):
        # A link keeps its own name: in the Hub's cache, the file behind it has no extension.
        return str(path.parent.resolve() / path.name) + value[len(file) :]
    if os.path.isdir(path) and not is_code:
        return str(path.resolve())
    pattern = os.path.join(glob.escape(str(folder.resolve())), os.path.expanduser(file))
    is_glob = name.endswith("prompts") and tables.is_glob(file)
    return pattern if is_glob and any(glob.iglob(pattern, recursive=True)) else value


def with_whole_paths(config: Config) -> Config:
    """The same config, wherever a reward later moves the working directory."""
    whole = {name: found_in(Path.cwd(), name, getattr(config, name)) for name in _INPUTS}
    whole["output_dir"] = str(Path(config.output_dir).expanduser().absolute())
    return dataclasses.replace(config, **whole)


def _check_format(number: object, path: Path) -> None:
    if type(number) is not int or number < 1:
        raise TrainError(f"{path}: format must be a whole number from 1, got {number!r:.80}")
    if number > FORMAT:
        raise NewerFormat(
            f"{path} has format {number}, but this policyhead reads up to {FORMAT}; upgrade it"
        )


def _parse_toml(path: Path) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        require("tomli")
        import tomli as tomllib
    with files.opened(path, _MAX_TOML_BYTES) as file:
        text = "".join(files.lines(file, path))
    if any(line.count(".") > _MAX_DOTS for line in text.split("\n")):
        raise TrainError(f"{path}: a line may hold at most {_MAX_DOTS:,} dots")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = "; it holds no-break spaces, so retype them" * ("\N{NO-BREAK SPACE}" in text)
        raise TrainError(f"{path} is not valid TOML: {reason(error)}{hint}") from error
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError:
        raise TrainError(f"{path}: a number may have at most 308 digits") from None


def read_toml(path: Path) -> dict[str, Any]:
    """The settings that the file states; `migrate` has those that it leaves out.

    An input is looked for next to the file first, and then in the working directory.
    """
    content = _parse_toml(path)
    check_limits(str(path), content)
    _check_format(content.pop("format", 1), path)  # first, as a newer file has unknown keys
    keys: dict[str, str] = {}  # as the file spells each name
    for key in content:
        if keys.setdefault(name := key.replace("-", "_"), key) != key:
            raise TrainError(f"{path}: {name} is given twice")
    settings = migrate({name: content[key] for name, key in keys.items()}, fill=False)
    for name, value in settings.items():
        if name not in FIELDS:
            hint = "; settings go under no [heading]" if isinstance(value, dict) else ""
            raise TrainError(
                f"{path}: unknown key {keys[name]}{did_you_mean(name.lower(), FIELDS) or hint}"
            )
        try:
            value = checked(FIELDS[name], value, from_python=False)
        except TrainError as error:
            raise TrainError(f"{path}: {error}") from None
        settings[name] = found_in(path.parent, name, value)
    return settings


def as_json(config: Config) -> dict[str, Any]:
    settings = {name: getattr(config, name) for name in FIELDS if name not in _NOT_SAVED}
    for name in _INPUTS:
        value = settings[name]
        parts = value if name == "reward" and isinstance(value, tuple) else [value]
        if not all(isinstance(part, str | None) for part in parts):
            settings[name] = OBJECT
    return json.loads(json.dumps(settings, default=repr))


def changes(before: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    """The old and new value of each setting that differs."""
    pairs = {name: (before.get(name), now) for name, now in as_json(config).items()}
    return {name: (then, now) for name, (then, now) in pairs.items() if then != now}


def saved_text(config: Config, **more: Any) -> str:
    return json.dumps({"format": FORMAT, **more, "settings": as_json(config)}, indent=2) + "\n"


def read_saved(path: Path) -> dict[str, Any]:
    """What `saved_text` wrote, in this release or an earlier one, with its settings migrated."""
    try:
        content = json.loads(path.read_text("utf-8"))
        _check_format(content["format"], path)
        if not isinstance(content["settings"], dict):
            raise TypeError("its settings are not a table")
        content["settings"] = migrate(content["settings"])
    except TrainError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise TrainError(f"{path} is damaged or not policyhead's ({reason(error)})") from error
    return content
