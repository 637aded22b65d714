"""From prompts to their tokens, through the model's chat template if they take one."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from policyhead._train.config import Config
from policyhead._train.errors import TrainError, listed, reason
from policyhead._train.messages import ROLES, Messages, OverlongPrompt, with_system
from policyhead._train.order import row_at
from policyhead._train.prompts import Prompt, Prompts

_MAX_SKIPPED_IN_A_ROW = 1000


class EncodedPrompt(NamedTuple):
    prompt: Prompt
    ids: list[int]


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
            messages = with_system(prompt.content, self._config.system_prompt)
            prompt = dataclasses.replace(prompt, content=messages)
        elif prompt.template_options and self._config.text_prompts != "raw":
            raise TrainError(
                f"{prompt.where}: this row has {listed(prompt.template_options)} for a chat "
                "template, but its text goes through none; choose --text-prompts chat or raw"
            )
        content, options = prompt.content, prompt.template_options
        if not isinstance(content, str):
            self._check_options(options, prompt.where)
        given = {**self._config.chat_template_kwargs, **options}
        if prompt.had_answer and given.get("continue_final_message"):
            raise TrainError(
                f"{prompt.where}: a last message from the assistant is taken off as the answer, so "
                "continue_final_message cannot go on with it; give the formatted text as the prompt"
            )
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
            is_in_doubt = message["role"] not in ROLES or (i == 0 and self._config.system_prompt)
            if is_in_doubt and isinstance(text := message.get("content"), str):
                longer = [*messages[:i], message | {"content": f"{text} a"}, *messages[i + 1 :]]
                if ids_of(longer) == ids:
                    raise ValueError(f"the chat template drops the role {message['role']!r}")
        return ids
