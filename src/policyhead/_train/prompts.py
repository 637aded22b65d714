"""From rows to prompts and their tokens, in the order that a run takes them."""

import ast
import bisect
import dataclasses
import functools
import inspect
import itertools
import json
import math
import random
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from policyhead._train import tables
from policyhead._train.config import MAX_NESTING, Config, scalars
from policyhead._train.errors import TrainError, listed, note, reason
from policyhead._train.tables import Shard, Source

MAX_COLUMNS = 1000
MAX_CHARACTERS = 1_000_000  # in a prompt; a tokenizer takes 300 bytes of memory for each
# So many rows are checked, and so many tokenised, before the model loads. That shows most faults at
# once, and takes under a second. The others wait until a step needs them.
_ROWS_CHECKED_FIRST, ROWS_TRIED_FIRST = 10_000, 256
_MAX_SKIPPED_IN_A_ROW = 1000

# A file's prompts are in the first of these that it has: our own columns, which its rows may mix,
# and then those of ShareGPT, GSM8K, MATH and Alpaca.
_OWN_COLUMNS = ("prompt", "prompts", "messages")
_OTHER_COLUMNS = ("conversations", "question", "problem", "instruction")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"
)
_ROLES = ("system", "user", "assistant", "tool")
_QUOTED_CHAT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from["']\s*:\s*["'](?i:human|gpt|system|user))["']"""
)
_MEDIA_COLUMNS = {f"{kind}{end}" for kind in ("image", "video", "audio") for end in ("", "s")}
_MEDIA_FILE = re.compile(r"^data:|\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|webm|wav|flac)\b", re.I)
_TEMPLATE_COLUMNS = ("chat_template_kwargs", "tools")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Messages = list[dict[str, Any]]
_plain = functools.lru_cache(maxsize=MAX_COLUMNS)(tables.plain)  # every row asks again


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    columns: dict[str, Any]  # for the rewards; a column that the row lacks is None
    where: str
    is_raw: bool  # text from a `prompt` column, which is taken to be ready for the model
    template_options: dict[str, Any]  # the row's own, its tools among them


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]


class OverlongPrompt(TrainError):
    def __init__(self, where: str, fault: str) -> None:
        super().__init__(f"{where}: {fault}; add --skip-overlong-prompts to leave such prompts out")


def _is_blank(value: Any) -> bool:
    """pandas has NaN for an empty cell."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_blank_row(row: Any, depth: int = 0) -> bool:
    if isinstance(row, Mapping) and depth < MAX_NESTING:
        return all(_is_blank_row(value, depth + 1) for value in row.values())
    return _is_blank(row)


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


def _without_nulls(value: Any) -> Any:
    """In a table, every mapping has the keys of all in its column, with None for those it lacks."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _template_options(cells: Mapping[str, Any], where: str) -> dict[str, Any]:
    options, tools = (
        None if _is_blank(cells.get(name)) else _parsed(cells[name], name, where)
        for name in _TEMPLATE_COLUMNS
    )
    if options is not None and not isinstance(options, Mapping):
        raise TrainError(f"{where}: chat_template_kwargs must be a mapping, got {options!r:.80}")
    options = {**(options or {}), **({"tools": tools} if tools else {})}
    _check_text(options, where)
    return options


def _message(given: Any, where: str) -> dict[str, Any]:
    # Parquet gives every message the keys of all of them, with None for those it lacked.
    items = given.items() if isinstance(given, Mapping) else ()
    message = {_plain(key): value for key, value in items if value is not None}
    if "role" not in message and isinstance(message.get("from"), str):
        speaker = message["from"].strip().lower()
        if (role := _SHAREGPT_ROLES.get(speaker, speaker)) not in _ROLES:
            known = listed([*_SHAREGPT_ROLES, *_ROLES])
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


def _refuse_media(cells: Mapping[str, Any], where: str) -> None:
    """Text in such a column may be something else, such as a container's image."""
    for name in _MEDIA_COLUMNS.intersection(cells):
        value = cells[name]
        if (
            _MEDIA_FILE.search(value)
            if isinstance(value, str)
            else not _is_blank(value) and value != []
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


def _content(value: Any, where: str) -> tuple[str | Messages, Any]:
    """The prompt, and the assistant's last message if it ends with one."""
    if isinstance(value, str):
        value = _unquoted(value, where)
    _check_text(value, where)
    if _is_blank(value) or value == []:
        raise TrainError(f"{where}: the prompt is empty")
    if isinstance(value, str):
        return value, None
    if not isinstance(value, list | tuple):
        raise TrainError(f"{where}: a prompt is text or a list of messages, got {value!r:.80}")
    messages, answer = [_message(message, where) for message in value], None
    if messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = last.get("content") or last.get("tool_calls", "")
    if all(_is_blank(message.get("content")) for message in messages):
        but = "" if answer is None else ", but for the assistant's answer"
        raise TrainError(f"{where}: the prompt is empty{but}")
    return messages, answer


def _with_system(content: str | Messages, system: str | None) -> Messages:
    """As messages. A system message of their own follows `system`: many templates take only one."""
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    if not system:
        return messages
    first, *rest = messages
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [first | {"content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]


class Prompts:
    """The prompts of one source. A row becomes a `Prompt` only when it is asked for."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source = source
        self._spellings: dict[str, str] = {}  # each column as it was first written
        self._shards: list[tuple[Shard, Sequence[int], Sequence[str]]] = []
        self._ends: list[int] = []
        self._noted_answers = False
        self.columns: dict[str, None] = {}  # those that a reward can have
        shards = tables.read(source)
        for shard in shards:
            self._add(shard)
        self.digest = f"{zlib.crc32(' '.join(shard.digest for shard in shards).encode()):08x}"
        self.name = source.location if isinstance(source.location, str) else source.setting
        if not len(self):
            raise TrainError(f"{self.name} holds no prompts")
        # A table takes ten times as long as a list to give a row.
        is_in_lists = not any(hasattr(shard.rows, "column_names") for shard in shards)
        for index in range(
            min(len(self), _ROWS_CHECKED_FIRST if is_in_lists else ROWS_TRIED_FIRST)
        ):
            try:
                self._prompt(index)
            except OverlongPrompt:
                if not config.skip_overlong_prompts:
                    raise

    def _add(self, shard: Shard) -> None:
        rows = shard.rows
        kept: Sequence[int] = range(len(rows))
        if hasattr(rows, "column_names"):
            names = dict.fromkeys(rows.column_names)
        else:
            kept = [i for i in kept if not _is_blank_row(rows[i])]
            keys = (rows[i] if isinstance(rows[i], Mapping) else ["prompt"] for i in kept)
            names = dict.fromkeys(itertools.chain.from_iterable(keys))
        if kept:
            candidates = self._prompt_columns(names, shard.where(kept[0]))
            own = set(candidates).intersection(_OWN_COLUMNS)
            self.columns |= {self._spellings[x]: None for x in map(_plain, names) if x not in own}
            self._shards.append((shard, kept, candidates))
            self._ends.append(len(self) + len(kept))

    def _prompt_columns(self, names: Mapping[Any, None], where: str) -> Sequence[str]:
        for name in names:
            self._spellings.setdefault(_plain(name), str(name).strip())
            if len(self._spellings) > MAX_COLUMNS:
                raise TrainError(f"{where} and on: the rows have more than {MAX_COLUMNS:,} columns")
        present = set(map(_plain, names))
        found = [name for name in self._source.prompt_columns if name in present]
        if not found:
            raise self._source.lacks_prompts(where, names)
        return [name for name in found if name in _OWN_COLUMNS] or found[:1]

    def __len__(self) -> int:
        return self._ends[-1] if self._ends else 0

    def __getitem__(self, index: int) -> Prompt:
        prompt = self._prompt(index)
        return dataclasses.replace(prompt, columns=self.columns | prompt.columns)

    def _prompt(self, index: int) -> Prompt:
        number = bisect.bisect_right(self._ends, index)
        shard, kept, candidates = self._shards[number]
        place = kept[index - self._ends[number]]  # counted from the shard's end
        where = shard.where(place)
        try:
            row = shard.rows[place]
        except Exception as error:  # a table decodes a row only now
            raise TrainError(f"{where}: {reason(error)}") from error
        row = row if isinstance(row, Mapping) else {"prompt": row}
        for _ in scalars(row, where):  # which checks the nesting
            pass
        cells = {_plain(name): value for name, value in row.items()}
        if len(cells) < len(row):
            raise TrainError(f"{where}: two columns are called {tables.repeated(map(_plain, row))}")
        _refuse_media(cells, where)
        if not cells.keys() & candidates:
            raise TrainError(f"{where}: this row has no {' or '.join(candidates)}, as others do")
        column = next((name for name in candidates if cells.get(name) is not None), candidates[0])
        written = {name: cells.get(name) for name in (column, *_TEMPLATE_COLUMNS)}
        if hasattr(shard.rows, "column_names"):
            written = _without_nulls(written)
        content, answer = _content(written.get(column), where)
        if column in _OWN_COLUMNS:
            cells.pop(column)
            for name in {"prompt", "prompts"}.intersection(candidates):
                if cells.pop(name, None) is not None:
                    raise TrainError(f"{where}: prompt and prompts are both columns; keep one")
        else:
            content = _with_companions(content, column, cells, where)
        columns = {self._spellings[name]: value for name, value in cells.items()}
        columns |= self._answers(cells, answer, where)
        self.columns.update(dict.fromkeys(columns))
        return Prompt(
            content, columns, where, column in _OWN_COLUMNS, _template_options(written, where)
        )

    def _answers(self, cells: dict[str, Any], last_message: Any, where: str) -> dict[str, Any]:
        """Columns for the answers that verl's layout and conversations hold further in."""
        found = {}
        if isinstance(grading := cells.get("reward_model"), Mapping) and "ground_truth" in grading:
            found["ground_truth"] = grading["ground_truth"]
        if last_message is not None:
            found["answer"] = last_message
            if not self._noted_answers:
                self._noted_answers = True
                fate = "left out" if "answer" in self._spellings else "the column `answer`"
                note(f"{where} and on: a last message from the assistant is {fate}")
        return {name: value for name, value in found.items() if name not in self._spellings}


def _with_companions(
    content: str | Messages, column: str, cells: dict[str, Any], where: str
) -> str | Messages:
    """Alpaca keeps part of a prompt in `input`, and both it and ShareGPT may have `system`."""
    if column == "instruction" and isinstance(content, str) and not _is_blank(cells.get("input")):
        content = f"{content}\n\n{cells['input']}"
    if column in ("instruction", "conversations") and not _is_blank(cells.get("system")):
        content = _with_system(content, str(cells["system"]))
    _check_text(content, where)
    return content


def read(config: Config) -> tuple[Prompts, Prompts | None]:
    """The prompts to train on, and those to evaluate on."""
    chosen = config.prompt_column
    columns = (tables.plain(chosen),) if chosen else _OWN_COLUMNS + _OTHER_COLUMNS
    source = Source("prompts", config.prompts, config.dataset_config, config.split, columns)
    training = Prompts(source, config)
    if config.eval_prompts is None and config.eval_split is None:
        return training, None
    location = config.prompts if config.eval_prompts is None else config.eval_prompts
    is_same = isinstance(location, str) and location == config.prompts
    name = config.eval_dataset_config or (config.dataset_config if is_same else None)
    source = Source("eval_prompts", location, name, config.eval_split, columns)
    return training, Prompts(source, config)


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, turn: int) -> Sequence[int]:
    return random.Random(f"{seed} prompts {turn}").sample(range(size), size)


def row_at(position: int, size: int, seed: int) -> int:
    """A run takes the rows in an endless sequence, in which each turn through them is shuffled.

    A checkpoint holds only its position, so this order is part of the checkpoints' format.
    """
    return _shuffled(size, seed, position // size)[position % size]


class Encoder:
    """Turns prompts into tokens. `context` is the most tokens that the model takes."""

    def __init__(self, tokenizer: Any, config: Config, context: int | None) -> None:
        self._tokenizer, self._config, self._context = tokenizer, config, context
        template = getattr(tokenizer, "chat_template", None)
        # Mistral's own tokenizer formats a chat in code, and has no template.
        self._has_template = bool(template) or "MistralCommon" in type(tokenizer).__name__
        self._parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._template = str(template)
        self._check_options(config.chat_template_kwargs, "chat_template_kwargs")

    def _check_options(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if name not in self._parameters and not re.search(
                rf"\b{re.escape(name)}\b", self._template
            ):
                raise TrainError(f"{where}: the model's template does not use {name}")

    def first(self, prompts: Prompts, count: int) -> tuple[list[EncodedPrompt], int]:
        """The first `count` rows but for those that are skipped, and how many those are."""
        tried = [self._unless_skipped(prompts, i) for i in range(min(count, len(prompts)))]
        return [x for x in tried if x], tried.count(None)

    def take(self, prompts: Prompts, start: int, count: int) -> tuple[list[EncodedPrompt], int]:
        """The next `count` prompts from a run's position, and how many were skipped on the way."""
        taken: list[EncodedPrompt] = []
        positions, last_taken = itertools.count(start), start - 1
        while len(taken) < count:
            position = next(positions)
            row = row_at(position, len(prompts), self._config.seed)
            if encoded := self._unless_skipped(prompts, row):
                taken.append(encoded)
                last_taken = position
            # Twice as many as there are rows span a whole turn through them.
            elif position - last_taken >= min(2 * len(prompts), _MAX_SKIPPED_IN_A_ROW):
                raise self.all_too_long(prompts)
        return taken, last_taken + 1 - start - count

    def all_too_long(self, prompts: Prompts) -> TrainError:
        return TrainError(
            f"{prompts.name}: one prompt after another is too long, so none is left; raise "
            "max_prompt_length or lower max_completion_length"
        )

    def _unless_skipped(self, prompts: Prompts, index: int) -> EncodedPrompt | None:
        try:
            return self._encode(prompts[index])
        except OverlongPrompt:
            if self._config.skip_overlong_prompts:
                return None
            raise

    def _is_chat(self, prompt: Prompt) -> bool:
        config = self._config
        if not isinstance(prompt.content, str) or config.text_prompts == "chat":
            return True
        if config.system_prompt or config.chat_template_kwargs:
            return True
        return config.text_prompts == "auto" and self._has_template and not prompt.is_raw

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        if self._is_chat(prompt):
            messages = _with_system(prompt.content, self._config.system_prompt)
            prompt = dataclasses.replace(prompt, content=messages)
        elif prompt.template_options and self._config.text_prompts != "raw":
            raise TrainError(
                f"{prompt.where}: this row has {listed(prompt.template_options)} for a chat "
                "template, but its text goes through none; choose --text-prompts chat or raw"
            )
        content, options = prompt.content, prompt.template_options
        if not isinstance(content, str):
            self._check_options(options, prompt.where)
        try:
            ids = (
                self._text_ids(content)
                if isinstance(content, str)
                else self._chat_ids(content, options)
            )
        except Exception as error:  # a chat template is a program, and raises what it likes
            raise TrainError(f"{prompt.where}: {reason(error)}") from error
        if not ids:
            raise TrainError(f"{prompt.where}: the tokenizer makes no tokens of this prompt")
        most, completion = self._config.max_prompt_length, self._config.max_completion_length
        if most and len(ids) > most:
            fault = f"the prompt has {len(ids)} tokens, but max_prompt_length is {most}"
            raise OverlongPrompt(prompt.where, fault)
        if self._context and len(ids) + completion > self._context:
            raise OverlongPrompt(
                prompt.where,
                f"the prompt's {len(ids)} tokens and max_completion_length ({completion}) do not "
                f"fit the model's context ({self._context})",
            )
        return EncodedPrompt(prompt, ids)

    def _text_ids(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        ids = tokenizer(text)["input_ids"]
        # Text that went through a template already has its start token; and none should be ended.
        if ids[:2] == [tokenizer.bos_token_id] * 2:
            ids = ids[1:]
        if ids[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token):
            ids = ids[:-1]
        return ids

    def _chat_ids(self, messages: Messages, own: Mapping[str, Any]) -> list[int]:
        if not self._has_template:
            raise ValueError("the model has no chat template; use text prompts, or a chat model")

        options = {"add_generation_prompt": True, **self._config.chat_template_kwargs, **own}

        def ids_of(messages: Messages, **changes: Any) -> list[int]:
            return self._tokenizer.apply_chat_template(messages, **options | changes)["input_ids"]

        ids = ids_of(messages)
        if options.get("tools") and ids_of(messages, tools=None) == ids:
            raise ValueError("the chat template drops the row's tools")
        # Many templates skip a role that they do not know, in silence.
        for i, message in enumerate(messages):
            is_in_doubt = message["role"] not in _ROLES or (i == 0 and self._config.system_prompt)
            if is_in_doubt and isinstance(text := message.get("content"), str):
                longer = [*messages[:i], message | {"content": f"{text} a"}, *messages[i + 1 :]]
                if ids_of(longer) == ids:
                    raise ValueError(f"the chat template drops the role {message['role']!r}")
        return ids
