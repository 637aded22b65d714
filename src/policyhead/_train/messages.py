"""What the cells of one row say of its prompt: text or messages, and the template's arguments."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any

from policyhead._train.errors import TrainError, listed
from policyhead._train.rows import is_blank, plain
from policyhead._train.values import scalars

MAX_CHARACTERS = 1_000_000  # in a prompt; a tokenizer takes 300 bytes of memory for each
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"
)
ROLES = ("system", "user", "assistant", "tool")
_QUOTED_CHAT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from["']\s*:\s*["'](?i:human|gpt|system|user))["']"""
)
_MEDIA_COLUMNS = {f"{kind}{end}" for kind in ("image", "video", "audio") for end in ("", "s")}
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|webm|wav|flac)\b", re.I)
TEMPLATE_COLUMNS = ("chat_template_kwargs", "tools")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Messages = list[dict[str, Any]]


class OverlongPrompt(TrainError):
    def __init__(self, where: str, fault: str) -> None:
        super().__init__(f"{where}: {fault}; add --skip-overlong-prompts to leave such prompts out")


def _check_text(content: Any, where: str) -> None:
    texts = [x for x in scalars(content, where) if isinstance(x, str)]
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        fault = f"the prompt has {size:,} characters, and the most is {MAX_CHARACTERS:,}"
        raise OverlongPrompt(where, fault)
    if half := next(filter(None, map(_SURROGATE.search, texts)), None):
        raise TrainError(f"{where}: the prompt holds {half[0]}, which is half of a character")


def _parsed(value: Any, name: str, where: str) -> Any:
    """A CSV holds a list or a mapping as JSON text, and so do many datasets."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise TrainError(f"{where}: {name} must be JSON, got {value!r:.80}") from None


def without_nulls(value: Any) -> Any:
    """In a table, every mapping has the keys of all in its column, with None for those it lacks."""
    if isinstance(value, Mapping):
        return {key: without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def template_options(cells: Mapping[str, Any], where: str) -> dict[str, Any]:
    options, tools = (
        None if is_blank(cells.get(name)) else _parsed(cells[name], name, where)
        for name in TEMPLATE_COLUMNS
    )
    if options is not None and not isinstance(options, Mapping):
        raise TrainError(f"{where}: chat_template_kwargs must be a mapping, got {options!r:.80}")
    options = {**(options or {}), **({"tools": tools} if tools else {})}
    _check_text(options, where)
    return options


def _message(given: Any, where: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all of them, with None for those it lacked.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {plain(key): value for key, value in items if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message["from"].strip().lower()
        if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in ROLES:
            known = listed([*_SHAREGPT_ROLES, *ROLES])
            raise TrainError(f"{where}: a message is from {speaker!r:.80}; use one of {known}")
        message = {"role": role, "content": message.get("value")}
        if speaker == "function_call":
            calls = _parsed(message["content"], "a function_call", where)
            calls = calls if isinstance(calls, list) else [calls]
            message |= {
                "content": "",
                "tool_calls": [{"type": "function", "function": x} for x in calls],
            }
    has_body = isinstance(message.get("content"), str | list) or "tool_calls" in message
    if not (isinstance(message.get("role"), str) and has_body):
        raise TrainError(f"{where}: a message needs a role and text as content, got {given!r:.80}")
    if isinstance(message.get("content"), list):
        message["content"] = "".join(_text_of(part, where) for part in message["content"])
    return message | {"role": message["role"].strip().lower()}


def _text_of(part: Any, where: str) -> str:
    """Of a part of a message. A template that expects plain text would drop a list in silence."""
    text = (
        part.get("text")
        if isinstance(part, Mapping) and part.get("type") in ("text", None)
        else part
    )
    if not isinstance(text, str):
        raise TrainError(f"{where}: only text can be trained on, but a message holds {part!r:.80}")
    return text


def refuse_media(cells: Mapping[str, Any], where: str) -> None:
    """Text in such a column may be something else, such as a container's image."""
    for name in _MEDIA_COLUMNS.intersection(cells):
        value = cells[name]
        if (
            _MEDIA_FILE.search(value)
            if isinstance(value, str)
            else not is_blank(value) and value != []
        ):
            raise TrainError(
                f"{where}: only text can be trained on, but this row has {name}. If the prompts "
                "are whole without that column, remove or rename it"
            )


def _unquoted(text: str, where: str) -> Any:
    """Text may hold messages as JSON or, from pandas, as Python prints them."""
    if not _QUOTED_CHAT.match(text):
        return text
    _check_text(text, where)
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise TrainError(f"{where}: the prompt starts like a list of messages, but is not valid JSON")


def content_of(value: Any, where: str) -> tuple[str | Messages, Any]:
    """The prompt, and the assistant's last message if it ends with one."""
    if isinstance(value, str):
        value = _unquoted(value, where)
    _check_text(value, where)
    if is_blank(value) or value == []:
        raise TrainError(f"{where}: the prompt is empty")
    if isinstance(value, str):
        return value, None
    if not isinstance(value, list | tuple):
        raise TrainError(f"{where}: a prompt is text or a list of messages, got {value!r:.80}")
    messages, answer = [_message(message, where) for message in value], None
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = last.get("content") or last.get("tool_calls", "")
    if all(is_blank(message.get("content")) for message in messages):
        but = "" if answer is None else ", but for the assistant's answer"
        raise TrainError(f"{where}: the prompt is empty{but}")
    return messages, answer


def with_system(content: str | Messages, system: str | None) -> Messages:
    """As messages. A system message of their own follows `system`: many templates take only one."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if not system:
        return messages
    first, *rest = messages
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [first | {"content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]


def with_companions(
    content: str | Messages, column: str, cells: dict[str, Any], where: str
) -> str | Messages:
    """Alpaca keeps part of a prompt in `input`, and both it and ShareGPT may have `system`."""
    if column == "instruction" and isinstance(content, str) and not is_blank(cells.get("input")):
        content = f"{content}\n\n{cells['input']}"
    if column in ("instruction", "conversations") and not is_blank(cells.get("system")):
        content = with_system(content, str(cells["system"]))
    _check_text(content, where)
    return content
