"""Prompts: checked, with their other columns, and in the order that a run takes them."""

import ast
import functools
import json
import os
import random
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyhead._train import tables
from policyhead._train.config import Prompts
from policyhead._train.errors import TrainError
from policyhead._train.tables.columns import PROMPT_COLUMNS, plain


@dataclass(frozen=True)
class Prompt:
    content: str | list[dict[str, Any]]
    columns: dict[str, Any]  # every prompt of a file has the same keys
    where: str


def _is_blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_blank, value.values()))
    return value is None or (isinstance(value, str) and not value.strip())


def _message(given: Any, where: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all of them, with None for those it lacked.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {plain(str(key)): value for key, value in items if value is not None}
    has_body = isinstance(message.get("content"), str | list) or "tool_calls" in message
    if not (isinstance(message.get("role"), str) and has_body):
        raise TrainError(f"{where}: a message needs a role and text as content, got {given!r:.80}")
    return message | {"role": message["role"].strip().lower()}


def _unquoted(text: str, where: str) -> Any:
    """Text may hold messages as JSON or, from pandas, as Python prints them."""
    if not re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", text):
        return text
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError):
            continue
    raise TrainError(f"{where}: the prompt starts like a list of messages, but is not valid JSON")


def _content(value: Any, where: str) -> str | list[dict[str, Any]]:
    if isinstance(value, str):
        value = _unquoted(value, where)
    if _is_blank(value) or value == []:
        raise TrainError(f"{where}: the prompt is empty")
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise TrainError(f"{where}: a prompt is text or a list of messages, got {value!r:.80}")
    messages = [_message(message, where) for message in value]
    if all(_is_blank(message.get("content")) for message in messages):
        raise TrainError(f"{where}: the prompt is empty")
    if messages[-1]["role"] == "assistant":
        raise TrainError(
            f"{where}: the messages end with the assistant's, which is for the model to write; "
            "move it to a column of its own"
        )
    return messages


def _prompt(row: Any, where: str, spellings: dict[str, str]) -> Prompt:
    """`spellings` remembers how the file first wrote each column's name."""
    if not isinstance(row, Mapping):
        row = {"prompt": row}
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if (key := plain(str(name))) in cells:
            raise TrainError(f"{where}: two columns are called {key}")
        cells[key] = value
        spellings.setdefault(key, str(name).strip())
    present = [key for key in PROMPT_COLUMNS if key in cells]
    if not present:
        raise TrainError(f"{where}: no column is called prompt; found {', '.join(map(str, row))}")
    chosen = next((key for key in present if cells[key] is not None), present[0])
    content = _content(cells.pop(chosen), where)
    for key in ("prompt", "prompts"):  # at most a blank beside `messages`
        if cells.pop(key, None) is not None:
            raise TrainError(f"{where}: prompt and prompts are both columns; keep one")
    return Prompt(content, {spellings[key]: value for key, value in cells.items()}, where)


def read(source: Prompts, setting: str = "prompts") -> list[Prompt]:
    if isinstance(source, str | os.PathLike):
        name, rows = os.fspath(source), tables.read(Path(source).expanduser())
    else:
        name, rows = setting, ((f"{setting}[{i}]", row) for i, row in enumerate(source))
    spellings: dict[str, str] = {}
    found = [_prompt(row, where, spellings) for where, row in rows if not _is_blank(row)]
    if not found:
        raise TrainError(f"{name} holds no prompts")
    absent = dict.fromkeys(column for prompt in found for column in prompt.columns)
    return [Prompt(p.content, absent | p.columns, p.where) for p in found]


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, turn: int) -> Sequence[int]:
    return random.Random(f"{seed} prompts {turn}").sample(range(size), size)


def order(size: int, seed: int, start: int, count: int) -> list[int]:
    """Part of an endless sequence of row numbers, in which each turn through them is shuffled."""
    return [_shuffled(size, seed, i // size)[i % size] for i in range(start, start + count)]
