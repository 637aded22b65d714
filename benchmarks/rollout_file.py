"""Reads a file of real rollouts for `python -m benchmarks --rollouts`.

The file is JSON Lines in UTF-8, and each line is one rollout, in one of two forms:

    {"prompt_ids": [5, 6], "completion_ids": [7, 8], "group": "question 1", "reward": 1.0}
    {"prompt_ids": [5, 6], "completion_ids": [7, 8], "advantage": 0.7}

Rewards become GRPO's advantages within each group. Every token of a completion is scored.
"""

import json
import reprlib
import sys
from pathlib import Path
from typing import Any

import policyhead as ph
from benchmarks.workloads import Sample
from policyhead._train.errors import TrainError, listed, note, reason


def _field(row: dict[str, Any], name: str) -> Any:
    if name not in row:
        raise ValueError(f"it has no {name}; its keys are {listed(map(repr, row)) or 'none'}")
    return row[name]


def _ids(row: dict[str, Any], name: str, vocab: int) -> list[int]:
    ids = _field(row, name)
    if not isinstance(ids, list) or not ids:
        raise ValueError(f"{name} must be a list of one or more token ids, not {reprlib.repr(ids)}")
    for token in ids:
        if type(token) is not int or token < 0:
            raise ValueError(f"{name} holds {reprlib.repr(token)}, which is not a token id")
        if token >= vocab:
            raise ValueError(f"{name} holds {token}, but ids end at {vocab - 1}; raise --vocab")
    return ids


def _number(row: dict[str, Any], name: str) -> float:
    value = _field(row, name)
    if not isinstance(value, int | float) or not abs(value) <= sys.float_info.max:
        raise ValueError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def _group(row: dict[str, Any]) -> int | str:
    if type(group := _field(row, "group")) not in (int, str):
        raise ValueError(f"group must be a string or an integer, not {reprlib.repr(group)}")
    return group


def _row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        fault = f"{error.msg} at column {error.pos + 1}"
        raise ValueError(
            f"each line must be one whole JSON object, but this is {reprlib.repr(line)} ({fault})"
        ) from None
    if not isinstance(row, dict):
        raise ValueError(f"it must be one JSON object, not {reprlib.repr(row)}")
    return row


def read(path: Path, vocab: int) -> list[Sample]:
    """The file's rollouts, whose ids must lie below `vocab`. A fault raises `TrainError`."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise TrainError(f"cannot read {path} as UTF-8 text: {reason(error)}") from None
    samples, groups, keys, signal = [], [], set[str](), ""
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = _row(line)
            ids = _ids(row, "prompt_ids", vocab), _ids(row, "completion_ids", vocab)
            own = "advantage" if "advantage" in row else "reward"
            if own != (signal := signal or own):
                raise ValueError("either every line must have an advantage, or none")
            samples.append(Sample(*ids, _number(row, signal)))
            groups.append(_group(row) if signal == "reward" else None)
        except ValueError as error:
            raise TrainError(f"{path}, line {number}: {error}") from None
        keys.update(row)
    if not samples:
        raise TrainError(f"{path} holds no rollouts")
    if signal == "reward":
        keys.remove("group")
        advantages = ph.advantages.group_relative([x.advantage for x in samples], groups).tolist()
        samples = [x._replace(advantage=a) for x, a in zip(samples, advantages, strict=True)]
    if not any(x.advantage for x in samples):
        cause = "no group has two different rewards" if signal == "reward" else "all are ties"
        raise TrainError(f"{path} gives no gradient to time: every advantage is 0, as {cause}")
    if unread := sorted(keys - {"prompt_ids", "completion_ids", signal}):
        note(f"these keys of {path} are not read: {listed(unread)}")
    return samples


def describe(samples: list[Sample]) -> str:
    lengths = [len(x.prompt) + len(x.completion) for x in samples]
    tied = [n for n, x in zip(lengths, samples, strict=True) if not x.advantage]
    return (
        f"{len(samples):,} rollouts, {sum(lengths):,} tokens, {max(lengths):,} in the longest; "
        f"ties are {len(tied) / len(samples):.0%} of the rollouts and "
        f"{sum(tied) / sum(lengths):.0%} of the tokens"
    )
