"""Calls a user's reward function as TRL would, and checks what it returns."""

import asyncio
import copy
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from policyhead._train import user_code
from policyhead._train.errors import TrainError
from policyhead._train.prompts import Prompt
from policyhead._train.tables.columns import plain

_OURS = ("prompts", "completions", "completion_ids", "truncated")


def _reply(text: str) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": text}]


class Reward:
    def __init__(self, given: str | Callable[..., Any]) -> None:
        self.function = user_code.load("reward", given) if isinstance(given, str) else given
        self.name = getattr(self.function, "__name__", type(self.function).__name__)
        if not callable(self.function):
            raise TrainError(f"reward: {given} is not a function")
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        self.file = code and code.co_filename
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def _sources(self, columns: Iterable[str]) -> dict[str, str]:
        """For each keyword to pass, the column that it comes from."""
        by_plain_name = {plain(name): name for name in (*_OURS, *columns)}
        sources = by_plain_name | {name: name for name in columns} if self.takes_any else {}
        for parameter in self.named:
            if source := by_plain_name.get(plain(parameter.name)):
                sources[parameter.name] = source
        return sources

    def check(self, prompt: Prompt) -> None:
        """That the function can be called with the columns of this prompt's file."""
        for name in prompt.columns:
            if plain(name) in _OURS:
                raise TrainError(
                    f"{prompt.where}: the column {name} has the name of an argument that the "
                    "reward function gets anyway; rename it"
                )
        sources = self._sources(prompt.columns)
        for parameter in self.named:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TrainError(f"reward {self.name} must take {parameter.name} by keyword")
            if parameter.name not in sources and parameter.default is parameter.empty:
                raise TrainError(
                    f"reward {self.name} needs {parameter.name}, which is not a column at "
                    f"{prompt.where}; it can have {', '.join((*_OURS, *prompt.columns))}"
                )

    def __call__(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        truncated: Sequence[bool],
    ) -> list[float]:
        """A reward for each completion, or NaN where the function gave none."""
        values: dict[str, list[Any]] = {
            "prompts": [prompt.content for prompt in prompts],
            "completions": [
                text if isinstance(prompt.content, str) else _reply(text)
                for prompt, text in zip(prompts, texts, strict=True)
            ],
            "completion_ids": list(ids),
            "truncated": list(truncated),
            **{name: [prompt.columns[name] for prompt in prompts] for name in prompts[0].columns},
        }
        # Copies, one per completion, since the function may edit what it is given.
        arguments = {
            keyword: [copy.deepcopy(value) for value in values[source]]
            for keyword, source in self._sources(prompts[0].columns).items()
        }
        try:
            result = self.function(**arguments)
            if inspect.iscoroutine(result):
                with ThreadPoolExecutor(1) as pool:  # a notebook's thread has a loop already
                    result = pool.submit(asyncio.run, result).result()
            if hasattr(result, "tolist"):
                result = result.tolist()
            if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set):
                result = list(result)
        except (Exception, SystemExit) as error:
            failure = user_code.failure(error, self.file)
            raise TrainError(f"reward {self.name} raised {failure}") from error
        if not isinstance(result, list) or len(result) != len(prompts):
            got = f"{len(result)} values" if isinstance(result, list) else f"{result!r:.60}"
            raise TrainError(
                f"reward {self.name} returned {got} for {len(prompts)} completions; it must return "
                "a list with a number for each"
            )
        return list(map(self._number, result, prompts))

    def _number(self, value: Any, prompt: Prompt) -> float:
        if value is None:
            return math.nan
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, numbers.Real) or math.isinf(value):
            raise TrainError(
                f"reward {self.name} returned {value!r:.60} for the prompt at {prompt.where}; it "
                "must be a finite number, or None for no reward"
            )
        return float(value)
