"""`policyhead train`: a flag for each field of `Config`, and the built-in task."""

import argparse
import json
import os
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import torch.distributed as dist

from policyhead._cli.errors import UserError
from policyhead._train import sums, toml
from policyhead._train.config import flag
from policyhead._train.fields import kinds
from policyhead._train.folder import OBJECT, Folder
from policyhead.train import Config, Result, TrainError, train

_FIELDS = {field.name: field for field in fields(Config)}


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float, lambda x: words[x.lower()], json.loads):
        try:
            return name.replace("-", "_"), parse(value)
        except (ValueError, KeyError):
            continue
    return name.replace("-", "_"), value


def _how_to_parse(field: "Field[Any]") -> dict[str, Any]:
    kind = kinds(field.type)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    how: dict[str, Any] = {"metavar": field.metadata["metavar"]}
    if get_origin(kind) is tuple:
        how, kind = how | {"nargs": "+", "action": "extend"}, get_args(kind)[0]
    if get_origin(kind) is Literal:
        return how | {"choices": get_args(kind)}
    if get_origin(kind) is not None:  # a mapping
        return how | {"nargs": "+", "action": "extend", "type": _option}
    return {"type": kind, **how, "metavar": how["metavar"] or {int: "N", float: "X"}.get(kind)}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a language model with GRPO, on your prompts and reward or on a built-in task",
        description="Train a language model with a GRPO-family loss. Without --prompts and "
        "--reward it learns to answer small sums briefly, with "
        + ", ".join(f"{name} = {value}" for name, value in sums.SETTINGS.items())
        + ".",
        usage="%(prog)s [--config FILE.toml] [--prompts FILE --reward FILE.py:FUNCTION] [options]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,  # a later flag would change what an abbreviation means
    )
    parser.add_argument(
        "--config",
        metavar="FILE.toml",
        help="settings by the names below, such as `max_completion_length = 64`; flags win",
    )
    for name, field in _FIELDS.items():
        is_plain = field.default in (MISSING, None, ()) or field.default is False
        default = "" if is_plain else f" (default: {field.default})"
        parser.add_argument(
            flag(name), help=field.metadata["summary"] + default, **_how_to_parse(field)
        )
    parser.set_defaults(run=run)


def config_from(options: argparse.Namespace) -> Config:
    """Flags win over the TOML file. With no file, a resumed run keeps the settings that it had."""
    flags = {name: value for name, value in vars(options).items() if name in _FIELDS}
    below: dict[str, Any] = {}
    if "config" in options:
        below = toml.read(Path(options.config).expanduser())
    elif flags.get("resume"):
        below = Folder(flags.get("output_dir", Config.output_dir)).settings()
        for name in below.keys() - _FIELDS.keys():
            raise TrainError(f"the run has the setting {name}, so it needs a newer policyhead")
        for name in (name for name in below.keys() - flags.keys() if below[name] == OBJECT):
            raise TrainError(f"the run got its {name} from Python; resume it there, or give it")
    if "objective_options" in flags:
        flags["objective_options"] = dict(flags["objective_options"])
        if flags.get("objective", below.get("objective")) == below.get("objective"):
            flags["objective_options"] = (
                below.get("objective_options", {}) | flags["objective_options"]
            )
    settings = below | flags
    if "prompts" not in settings and "reward" not in settings:
        settings = sums.TASK | sums.SETTINGS | settings
    for name, other in (("prompts", "reward"), ("reward", "prompts")):
        if name not in settings:
            raise TrainError(f"{flag(other)} needs {flag(name)}; the built-in task takes neither")
    return Config(**settings)


def _summary(result: Result) -> str:
    name = "eval_reward" if any("eval_reward" in row for row in result.metrics) else "reward"
    rows = [row for row in result.metrics if row.get(name) is not None]
    scores = [
        f"{row[name]:.3f} "
        + (
            f"{'at' if name == 'reward' else 'after'} step {row['step']}"
            if row["step"]
            else "before"
        )
        for row in rows[:1] + rows[1:][-1:]
    ]
    label = "Training reward" if name == "reward" else "Evaluation reward"
    return (
        f"{label}: {', '.join(scores) or 'none'}.\n"
        f"The model is in {result.model_dir}, next to metrics.jsonl and reward.png."
    )


def run(options: argparse.Namespace) -> None:
    is_first = os.environ.get("RANK", "0") == "0"
    try:
        config = config_from(options)
        if config.prompts == sums.TASK["prompts"] and is_first:
            print(sums.ABOUT, flush=True)
        result = train(config)
    except TrainError as error:
        raise UserError(str(error)) from error
    finally:
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
    if is_first:
        print(_summary(result))
