"""Calls users' reward functions as TRL would, checks what they return, and weighs them."""

import asyncio
import copy
import decimal
import functools
import inspect
import math
import numbers
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import policyhead as ph
from policyhead._train import user_code
from policyhead._train.config import MAX_REWARD, Config, rewards_of
from policyhead._train.deadline import BrokenOff, can_time_out
from policyhead._train.errors import TrainError, listed, note
from policyhead._train.interrupts import Interrupts
from policyhead._train.messages import Messages
from policyhead._train.prompts import Prompt, Prompts
from policyhead._train.rows import plain

_PER_COMPLETION = ("prompts", "completions", "completion_texts", "completion_ids", "truncated")
# TRL has no such arguments, so a reward that was written for it means a column by these names.
_OURS_ALONE = ("completion_texts", "truncated")
_PER_CALL = ("trainer_state", "log_metric", "log_extra")
# Datasets and rewards disagree on what the right answer is called.
_ANSWERS = ("answer", "solution", "ground_truth", "output")


class Reply(NamedTuple):
    """A completion as a reward sees it."""

    prompt: Prompt
    text: str
    ids: list[int]
    truncated: bool

    @property
    def completion(self) -> str | Messages:
        """As in TRL, it has the prompt's form: text, or a list of messages."""
        is_text = isinstance(self.prompt.content, str)
        return self.text if is_text else [{"role": "assistant", "content": self.text}]


@dataclass
class Score:
    """What the rewards made of one completion. NaN stands for no reward."""

    total: float = math.nan
    parts: dict[str, float] = field(default_factory=dict)  # by reward, before the weights
    extras: dict[str, str] = field(default_factory=dict)  # from `log_extra`
    timed_out: list[str] = field(default_factory=list)  # the rewards that did, on its group


@dataclass
class Scores:
    """Those of a batch of completions."""

    each: list[Score]
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since a semaphore or a client binds itself to the first that uses it.

    It has a thread of its own, because a notebook's main thread runs a loop already.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="policyhead rewards", daemon=True).start()
    return loop


def _awaited(pending: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await pending, None
        except BaseException as error:  # a SystemExit would end the loop, and leave us waiting
            return None, error

    future = asyncio.run_coroutine_threadsafe(outcome(), _event_loop())
    try:
        result, error = future.result()
    finally:
        future.cancel()  # if the wait was broken off
    if error is not None:
        raise error
    return result


class Reward:
    """One function."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.name = function, name
        code = getattr(inspect.unwrap(function), "__code__", None)
        self._file = code and code.co_filename
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # as for some compiled functions
            raise TrainError(f"reward {name} has no signature; wrap it in a function") from None
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def _sources(self, columns: Iterable[str]) -> dict[str, str]:
        """For each keyword to pass, the column or the argument of ours that it comes from."""
        columns = [name for name in columns if plain(name) not in _PER_COMPLETION]
        by_plain_name = {plain(name): name for name in (*_PER_COMPLETION, *_PER_CALL, *columns)}
        sources = by_plain_name | {name: name for name in columns} if self._takes_any else {}
        for parameter in self._named:
            names = [plain(parameter.name)]
            if names[0] in _ANSWERS and parameter.default is parameter.empty:
                names += _ANSWERS
            if found := [by_plain_name[name] for name in names if name in by_plain_name]:
                sources[parameter.name] = found[0]
        return sources

    def check(self, prompts: Prompts) -> None:
        """Raises unless the function can be called with the columns of these prompts."""
        sources, columns = self._sources(prompts.columns), set(map(plain, prompts.columns))
        for parameter in self._named:
            source = sources.get(parameter.name)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TrainError(f"reward {self.name} must take {parameter.name} by keyword")
            if source is None and parameter.default is parameter.empty:
                raise TrainError(
                    f"reward {self.name} needs {parameter.name}, which is not a column of "
                    f"{prompts.name}; it can have {listed([*_PER_COMPLETION, *prompts.columns])}"
                )
            if plain(parameter.name) in _OURS_ALONE and plain(parameter.name) in columns:
                raise TrainError(
                    f"reward {self.name} takes {parameter.name}, which is both the trainer's "
                    f"argument and a column of {prompts.name}; rename the column"
                )
            if source and plain(source) != plain(parameter.name):
                if len(answers := [name for name in _ANSWERS if name in columns]) > 1:
                    raise TrainError(
                        f"reward {self.name} needs {parameter.name}, which in {prompts.name} could "
                        f"be {' or '.join(answers)}; give the argument and the column one name"
                    )
                note(f"reward {self.name} gets the column {source} as {parameter.name}")

    def arguments(self, replies: Sequence[Reply], per_call: Mapping[str, Any]) -> dict[str, Any]:
        columns = dict.fromkeys(name for reply in replies for name in reply.prompt.columns)
        values: dict[str, list[Any]] = {
            **{name: [reply.prompt.columns.get(name) for reply in replies] for name in columns},
            "prompts": [reply.prompt.content for reply in replies],
            "completions": [reply.completion for reply in replies],
            "completion_texts": [reply.text for reply in replies],
            "completion_ids": [reply.ids for reply in replies],
            "truncated": [reply.truncated for reply in replies],
        }
        # Copies, one per completion, since the function may edit what it is given.
        return {
            keyword: list(map(copy.deepcopy, values[name])) if name in values else per_call[name]
            for keyword, name in self._sources(columns).items()
        }

    def __call__(self, arguments: Mapping[str, Any], replies: Sequence[Reply]) -> list[float]:
        """A reward for each completion, or NaN where the function gave none."""
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = _awaited(result)
            if hasattr(result, "tolist"):
                result = result.tolist()
            if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set):
                result = list(result)
        except BrokenOff:
            raise
        except BaseException as error:  # SystemExit and CancelledError must not lose a run either
            failure = user_code.failure(error, self._file)
            raise TrainError(f"reward {self.name} raised {failure}") from error
        if not isinstance(result, list) or len(result) != len(replies):
            got = f"{len(result)} values" if isinstance(result, list) else f"{result!r:.60}"
            raise TrainError(
                f"reward {self.name} returned {got} for {len(replies)} completions; it must return "
                "a list with a number for each"
            )
        return list(map(self._number, result, replies))

    def _number(self, value: Any, reply: Reply) -> float:
        value = value.tolist() if hasattr(value, "tolist") else value
        # NaN is the only value that differs from itself.
        if value is None or (isinstance(value, numbers.Number) and value != value):
            return math.nan
        is_number = isinstance(value, numbers.Real | decimal.Decimal)
        if not is_number or abs(value) > MAX_REWARD:
            got = f"a number beyond {MAX_REWARD:g}" if is_number else f"{value!r:.60}"
            raise TrainError(
                f"reward {self.name} returned {got} for the prompt at {reply.prompt.where}; it "
                "must be a finite number, or None for no reward"
            )
        return float(value)


class Rewards:
    """All the rewards of a run."""

    def __init__(self, config: Config, load: user_code.Loader) -> None:
        self._timeout, self._weights = config.reward_timeout, config.reward_weights or None
        if self._timeout and not can_time_out():
            raise TrainError("reward_timeout works only in the main thread, and not on Windows")
        self._rewards: dict[str, Reward] = {}
        for spec in rewards_of(config):
            function = load("reward", spec) if isinstance(spec, str) else spec
            if not callable(function):
                raise TrainError(f"reward: {spec} is not a function")
            inner = getattr(function, "func", function)  # that of a `functools.partial`
            name = getattr(inner, "__name__", type(inner).__name__)
            name = user_code.split(spec)[1] if isinstance(spec, str) else name
            if name in self._rewards:
                name = f"{name}-{len(self._rewards) + 1}"
            self._rewards[name] = Reward(function, name)

    def check(self, prompts: Prompts) -> None:
        for name in prompts.columns:
            if plain(name) in _PER_COMPLETION:
                note(f"{prompts.name}: the column {name} is hidden by the argument of that name")
        for reward in self._rewards.values():
            reward.check(prompts)

    def __call__(
        self, replies: Sequence[Reply], group_size: int, trainer_state: Any, signals: Interrupts
    ) -> Scores:
        """A call that times out is made again for each group, so a slow one costs only itself.

        The first call has all groups, since many rewards work on their completions at once.
        """
        scores = Scores([Score() for _ in replies])
        if not (replies and self._rewards):
            return scores

        def has_finished(reward: Reward, part: slice) -> bool:
            logged = Scores([Score() for _ in replies[part]])  # dropped if the call is broken off
            per_call = {
                "trainer_state": trainer_state,
                "log_metric": functools.partial(_log_metric, logged, reward.name),
                "log_extra": functools.partial(_log_extra, logged),
            }
            arguments = reward.arguments(replies[part], per_call)
            try:
                values = signals.call(lambda: reward(arguments, replies[part]), self._timeout)
            except BrokenOff:
                return False
            scores.metrics += logged.metrics
            for score, own, value in zip(scores.each[part], logged.each, values, strict=True):
                score.parts[reward.name] = value
                score.extras |= own.extras
            return True

        groups = [slice(i, i + group_size) for i in range(0, len(replies), group_size)]
        for reward in self._rewards.values():
            if has_finished(reward, slice(None)):
                continue
            for group in groups:
                if len(groups) == 1 or signals.stop_asked or not has_finished(reward, group):
                    for score in scores.each[group]:
                        score.parts[reward.name] = math.nan
                        score.timed_out.append(reward.name)
        table = torch.tensor([list(x.parts.values()) for x in scores.each], dtype=torch.float64)
        totals = ph.advantages.weighted_sum(table, self._weights).tolist()
        for score, total in zip(scores.each, totals, strict=True):
            # The rewards that did finish are not the goal alone, so a time-out leaves no total.
            score.total = math.nan if score.timed_out else total
        return scores


def _log_metric(scores: Scores, reward: str, name: str, value: float) -> None:
    scores.metrics.append((f"reward/{reward}/{name}", float(value)))


def _log_extra(scores: Scores, column: str, values: Iterable[Any]) -> None:
    for score, value in zip(scores.each, values, strict=False):
        score.extras[str(column)] = str(value)
