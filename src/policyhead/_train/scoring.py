"""Shares the scoring of completions among the ranks, and sums up the rewards."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from policyhead._train.devices import Devices
from policyhead._train.encoding import Problem
from policyhead._train.rewards import Reward
from policyhead._train.sampling import Completion


def score(
    reward: Reward,
    problems: Sequence[Problem],
    completions: Sequence[Completion],
    tokenizer: Any,
    devices: Devices,
    group_size: int,
) -> Tensor:
    """All rewards, on every rank. A group is never split between calls of the function."""
    share = math.ceil(len(problems) / group_size / devices.size) * group_size
    mine = slice(devices.rank * share, (devices.rank + 1) * share)

    def work() -> list[float]:
        if not (ids := [completion.ids for completion in completions[mine]]):
            return []
        truncated = [completion.truncated for completion in completions[mine]]
        # The end token is no part of the text, even where the tokenizer does not call it special.
        spoken = [
            tokens if cut else tokens[:-1] for tokens, cut in zip(ids, truncated, strict=True)
        ]
        texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in spoken]
        return reward([problem.prompt for problem in problems[mine]], texts, ids, truncated)

    return torch.tensor([x for part in devices.on_all(work) for x in part], dtype=torch.float64)


def summary(completions: Sequence[Completion], rewards: Tensor) -> dict[str, float]:
    scored, count = rewards[~rewards.isnan()], len(completions)
    return {
        "reward": float(scored.mean()),
        "reward_std": float((scored - scored.mean()).square().mean().sqrt()),
        "unscored_fraction": 1 - len(scored) / count,
        "completion_length": sum(len(completion.ids) for completion in completions) / count,
        "truncated_fraction": sum(completion.truncated for completion in completions) / count,
    }
