"""The built-in task's reward."""

import re

MAX_TOKENS = 12


def brief_and_right(
    completions: list[list[dict[str, str]]],
    completion_ids: list[list[int]],
    truncated: list[bool],
    answer: list[int],
) -> list[float]:
    """1 if the reply ends within 12 tokens and its last number is the sum."""
    rewards = []
    for reply, ids, cut, total in zip(completions, completion_ids, truncated, answer, strict=True):
        numbers = re.findall(r"-?\d+(?:\.\d+)?", reply[0]["content"])
        is_right = bool(numbers) and float(numbers[-1]) == total
        rewards.append(float(is_right and not cut and len(ids) <= MAX_TOKENS))
    return rewards
