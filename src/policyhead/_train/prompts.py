"""The rows of a source as prompts, each with its columns for the rewards."""

import bisect
import dataclasses
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from policyhead._train import messages, tables
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, note, reason
from policyhead._train.messages import Messages, OverlongPrompt
from policyhead._train.rows import Shard, Source, check_width, plain, repeated
from policyhead._train.values import scalars

# So many rows are checked, and so many tokenised, before the model loads. That shows most faults at
# once, and takes under a second. The others wait until a step needs them.
_ROWS_CHECKED_FIRST, ROWS_TRIED_FIRST = 10_000, 256

# A file's prompts are in the first of these that it has: our own columns, which its rows may mix,
# and then those of ShareGPT, GSM8K, MATH and Alpaca.
_OWN_COLUMNS = ("prompt", "prompts", "messages")
_OTHER_COLUMNS = ("conversations", "question", "problem", "instruction")


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    columns: dict[str, Any]  # for the rewards; a column that the row lacks is None
    where: str
    is_raw: bool  # text from a `prompt` column, which is taken to be ready for the model
    template_options: dict[str, Any]  # the row's own, its tools among them
    had_answer: bool  # the row ended with an assistant's message, which `content` lacks


class Prompts:
    """The prompts of one source. A row becomes a `Prompt` only when it is asked for."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source = source
        self._spellings: dict[str, str] = {}  # each column as it was first written
        self._shards: list[tuple[Shard, Sequence[str]]] = []  # each with its prompt columns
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
        is_in_lists = not any(shard.is_table for shard in shards)
        for index in range(
            min(len(self), _ROWS_CHECKED_FIRST if is_in_lists else ROWS_TRIED_FIRST)
        ):
            try:
                self._prompt(index)
            except OverlongPrompt:
                if not config.skip_overlong_prompts:
                    raise

    def _add(self, shard: Shard) -> None:
        if len(shard.rows):
            candidates = self._prompt_columns(shard.columns, shard.where(0))
            own = set(candidates).intersection(_OWN_COLUMNS)
            names = (x for x in map(plain, shard.columns) if x not in own)
            self.columns |= {self._spellings[name]: None for name in names}
            self._shards.append((shard, candidates))
            self._ends.append(len(self) + len(shard.rows))

    def _prompt_columns(self, names: Collection[Any], where: str) -> Sequence[str]:
        for name in names:
            self._spellings.setdefault(plain(name), str(name).strip())
        check_width(self._spellings, f"{where} and on")
        present = set(map(plain, names))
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
        shard, candidates = self._shards[number]
        place = index - self._ends[number] + len(shard.rows)
        where = shard.where(place)
        try:
            row = shard.rows[place]
        except Exception as error:  # a table decodes a row only now
            raise TrainError(f"{where}: {reason(error)}") from error
        row = row if isinstance(row, Mapping) else {"prompt": row}
        for _ in scalars(row, where):  # which checks the nesting
            pass
        cells = {plain(name): value for name, value in row.items()}
        if len(cells) < len(row):
            raise TrainError(f"{where}: two columns are called {repeated(map(plain, row))}")
        messages.refuse_media(cells, where)
        if not cells.keys() & candidates:
            raise TrainError(f"{where}: this row has no {' or '.join(candidates)}, as others do")
        column = next((name for name in candidates if cells.get(name) is not None), candidates[0])
        written = {name: cells.get(name) for name in (column, *messages.TEMPLATE_COLUMNS)}
        if shard.is_table:
            written = messages.without_nulls(written)
        content, answer = messages.content_of(written.get(column), where)
        if column in _OWN_COLUMNS:
            cells.pop(column)
            for name in {"prompt", "prompts"}.intersection(candidates):
                if cells.pop(name, None) is not None:
                    raise TrainError(f"{where}: prompt and prompts are both columns; keep one")
        else:
            content = messages.with_companions(content, column, cells, where)
        columns = {self._spellings[name]: value for name, value in cells.items()}
        columns |= self._answers(cells, answer, where)
        self.columns.update(dict.fromkeys(columns))
        options = messages.template_options(written, where)
        return Prompt(content, columns, where, column in _OWN_COLUMNS, options, answer is not None)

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


def read(config: Config) -> tuple[Prompts, Prompts | None]:
    """The prompts to train on, and those to evaluate on."""
    chosen = config.prompt_column
    columns = (plain(chosen),) if chosen else _OWN_COLUMNS + _OTHER_COLUMNS
    source = Source("prompts", config.prompts, config.dataset_config, config.split, columns)
    training = Prompts(source, config)
    if config.eval_prompts is None and config.eval_split is None:
        return training, None
    location = config.prompts if config.eval_prompts is None else config.eval_prompts
    is_same = isinstance(location, str) and location == config.prompts
    name = config.eval_dataset_config or (config.dataset_config if is_same else None)
    source = Source("eval_prompts", location, name, config.eval_split, columns)
    return training, Prompts(source, config)
