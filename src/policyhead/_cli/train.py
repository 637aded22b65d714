"""`policyhead train`: a flag for each field of `Config`, and the built-in task."""

import argparse
import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import torch.distributed as dist

from policyhead._train import sums
from policyhead._train.config import flag
from policyhead._train.errors import is_first_process, listed, note, printable
from policyhead._train.folder import Folder
from policyhead._train.settings import FIELDS, OBJECT, found_in, migrate, read_toml
from policyhead._train.values import kinds
from policyhead.train import Config, Result, TrainError, train

# Whoever gives one of these twice may well mean both, and would train on only the second.
_GIVEN_ONCE = {
    **dict.fromkeys(("prompts", "eval_prompts"), "name several files with a glob"),
    **dict.fromkeys(("split", "eval_split"), "give one, which on the Hub may be a sum such as a+b"),
    **dict.fromkeys(("dataset_config", "eval_dataset_config", "prompt_column"), "give only one"),
    "config": "put the settings in one file",
}


class _LastWins(argparse.Action):
    """Stores a flag's value, as argparse does, but says so if that drops an earlier one."""

    def __call__(self, _: object, options: argparse.Namespace, value: Any, *__: object) -> None:
        if self.dest in options and (earlier := getattr(options, self.dest)) != value:
            if advice := _GIVEN_ONCE.get(self.dest):
                raise argparse.ArgumentError(self, f"given twice; {advice}")
            note(f"{flag(self.dest)} is given twice, so {value} replaces {earlier}")
        setattr(options, self.dest, value)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    words = {"true": True, "false": False, "none": None}
    for parse in (int, float, lambda x: words[x.lower()], json.loads):
        try:
            return name.replace("-", "_"), parse(value)
        except (ValueError, KeyError, RecursionError):
            continue
    return name.replace("-", "_"), value


def _or_none(kind: Any) -> Callable[[str], Any]:
    """So that a flag can unset what a file or a resumed run has set."""

    @functools.wraps(kind, updated=())  # argparse names the type in its message
    def parse(text: str) -> Any:
        return None if text.lower() == "none" else kind(text)

    return parse


def _how_to_parse(field: "Field[Any]") -> dict[str, Any]:
    kind, metavar = kinds(field.type)[0], field.metadata["metavar"]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    several = {"nargs": "+", "action": "extend"}
    if get_origin(kind) is Mapping:
        return several | {"type": _option, "metavar": metavar}
    how: dict[str, Any] = {"action": "append" if field.name == "reward" else _LastWins}
    if get_origin(kind) is tuple:
        how, kind = several, get_args(kind)[0]
    if get_origin(kind) is Literal:
        how["choices"] = get_args(kind) + (None,) * (field.default is None)
        kind, metavar = str, "{" + ",".join(get_args(kind)) + "}"
    metavar = metavar or {int: "N", float: "X"}.get(kind)
    return how | {"type": _or_none(kind) if field.default is None else kind, "metavar": metavar}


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
    )
    parser.add_argument(
        "--config",
        action=_LastWins,
        metavar="FILE.toml",
        help="settings by the names below, such as `max_completion_length = 64`; flags win",
    )
    for name, field in FIELDS.items():
        is_plain = field.default in (MISSING, None, ()) or field.default is False
        default = "" if is_plain else f" (default: {field.default})"
        parser.add_argument(
            flag(name), help=field.metadata["summary"] + default, **_how_to_parse(field)
        )
    parser.set_defaults(run=run)


def _resumed(flags: dict[str, Any]) -> dict[str, Any]:
    out = Folder(flags.get("output_dir", Config.output_dir))
    settings = out.settings()
    if not {"prompts", "reward"} & (settings | flags).keys():  # or the built-in task would start
        raise TrainError(f"{out.path} holds no run to resume; check --output-dir")
    if unknown := settings.keys() - FIELDS.keys():
        raise TrainError(f"the run has the setting {min(unknown)}, so it needs a newer policyhead")
    if lost := [name for name in settings.keys() - flags.keys() if settings[name] == OBJECT]:
        raise TrainError(f"the run got its {min(lost)} from Python; resume it there, or give it")
    return settings


def _objective_options(below: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Flags add to the options of an objective, but another objective starts from none."""
    objective, options = below.get("objective", Config.objective), below.get("objective_options")
    chosen = found_in(Path.cwd(), "objective", flags.get("objective", objective))
    if options and chosen != found_in(Path.cwd(), "objective", objective):
        note(f"{chosen} replaces {objective}, whose options ({listed(options)}) are left out")
        options = None
    return (options or {}) | dict(flags.get("objective_options", ()))


def _config(options: argparse.Namespace) -> Config:
    """Flags win over the TOML file. With no file, a resumed run keeps the settings that it had."""
    flags = {name: value for name, value in vars(options).items() if name in FIELDS}
    below: dict[str, Any] = {}
    left_out: dict[str, Any] = {}  # kept apart, since the built-in task's settings win over these
    if "config" in options:
        below, left_out = read_toml(Path(options.config).expanduser()), migrate({})
    elif flags.get("resume"):
        below = _resumed(flags)
    if len(flags.get("reward", ())) == 1:
        (flags["reward"],) = flags["reward"]
    settings, below = below | flags, left_out | below
    for name in ("chat_template_kwargs", "kl_options", "teacher_options"):
        settings[name] = below.get(name, {}) | dict(flags.get(name, ()))
    settings["objective_options"] = _objective_options(below, flags)
    if "prompts" not in settings and "reward" not in settings:
        settings = sums.TASK | sums.SETTINGS | settings
    if settings.get("teacher"):  # distillation needs no reward, and `Config` checks the rest
        settings.setdefault("reward", ())
    for name, other in (("prompts", "reward"), ("reward", "prompts")):
        if name not in settings:
            raise TrainError(f"{flag(other)} needs {flag(name)}; the built-in task takes neither")
    return Config(**left_out | settings)


def _score(row: Mapping[str, Any], name: str) -> str:
    when = "after" if name == "eval_reward" else "at"
    return f"{row[name]:.3f} " + (f"{when} step {row['step']}" if row["step"] else "before")


def _first_and_last(result: Result, name: str) -> str:
    rows = [row for row in result.metrics if row.get(name) is not None]
    return ", ".join(_score(row, name) for row in rows[:1] + rows[1:][-1:])


def _summary(result: Result) -> str:
    lines = []
    if scores := _first_and_last(result, "eval_reward"):
        lines.append(f"Evaluation reward: {scores}.")
    elif scores := _first_and_last(result, "reward"):
        lines.append(f"Training reward: {scores}.")
    if scores := _first_and_last(result, "divergence"):
        lines.append(f"Divergence from the teacher: {scores}.")
    if skipped := sum(row.get("skipped_prompts", 0) for row in result.metrics):
        lines.append(f"Prompts skipped as too long: {skipped}.")
    samples = "samples/, " * Folder(result.model_dir.parent).samples.exists()
    lines.append(
        f"The model is in {result.model_dir}, next to {samples}metrics.jsonl and reward.png."
    )
    return printable("\n".join(lines))


def run(options: argparse.Namespace) -> None:
    config = _config(options)
    if config.prompts == sums.TASK["prompts"] and is_first_process():
        print(sums.ABOUT, flush=True)
    try:
        result = train(config)
    finally:
        if dist.is_available() and dist.is_initialized():
            dist.destroy_process_group()
    if is_first_process():
        print(_summary(result))
