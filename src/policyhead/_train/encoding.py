"""Prompts as tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from policyhead._train.config import Config
from policyhead._train.errors import TrainError, one_line
from policyhead._train.prompts import Prompt

_ROLES = ("system", "user", "assistant", "tool")


class Problem(NamedTuple):
    prompt: Prompt
    ids: list[int]


def _chat_ids(messages: list[dict[str, Any]], tokenizer: Any) -> list[int]:
    if tokenizer.chat_template is None:
        raise ValueError("the model has no chat template; use text prompts, or a chat model")
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    for message in messages:  # many templates skip a role that they do not know, in silence
        role, content = message["role"], message.get("content")
        if role not in _ROLES and isinstance(content, str) and content.strip() not in text:
            raise ValueError(f"the chat template drops the role {role!r}; use user or system")
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def _text_ids(text: str, tokenizer: Any) -> list[int]:
    ids = tokenizer(text)["input_ids"]
    # Text that went through a template already has its start token; and none should be ended.
    if ids[:2] == [tokenizer.bos_token_id] * 2:
        ids = ids[1:]
    if ids[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token):
        ids = ids[:-1]
    return ids


def _ids(prompt: Prompt, tokenizer: Any) -> list[int]:
    try:
        if isinstance(prompt.content, str):
            return _text_ids(prompt.content, tokenizer)
        return _chat_ids(prompt.content, tokenizer)
    except Exception as error:  # a chat template is a program, and raises what it likes
        raise TrainError(f"{prompt.where}: {one_line(error)}") from error


def encode(
    prompts: Sequence[Prompt], tokenizer: Any, config: Config, limits: dict[str, int | None]
) -> list[Problem]:
    """`limits` names the lengths that a prompt and its longest completion must fit."""
    problems = [Problem(prompt, _ids(prompt, tokenizer)) for prompt in prompts]
    for prompt, ids in problems:
        if not ids:
            raise TrainError(f"{prompt.where}: the tokenizer makes no tokens of this prompt")
        for name, limit in limits.items():
            if limit and len(ids) + config.max_completion_length > limit:
                raise TrainError(
                    f"{prompt.where}: the prompt's {len(ids)} tokens and max_completion_length "
                    f"({config.max_completion_length}) do not fit {name} ({limit})"
                )
    return problems
