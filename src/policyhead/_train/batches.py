"""Cuts a step's completions into mini-batches, ranks and micro-batches."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from policyhead._train.config import Config
from policyhead._train.sampling import Completion

_MICRO_BATCH_SIZE = 8


class Sample(NamedTuple):
    completion: Completion
    advantage: float
    group: int

    @property
    def width(self) -> int:
        """The last token is a target only."""
        return len(self.completion.prompt_ids) + len(self.completion.ids) - 1


@dataclass
class MicroBatch:
    """Position t of `inputs` scores `targets[t]`. All but `groups` are per token."""

    inputs: dict[str, Tensor]
    targets: Tensor
    mask: Tensor
    seq_ids: Tensor
    advantages: Tensor
    sampler_logp: Tensor
    groups: Tensor
    old_logp: Tensor | None = None
    ref_logp: Tensor | None = None


# Every rank must make as many passes as the others. This one has no live token and no sequence.
_DUMMY = Sample(Completion([0, 0, 0], [], [], truncated=False), 0.0, 0)


def collate(samples: Sequence[Sample], packed: bool, device: torch.device) -> MicroBatch:
    """A row for each sample, padded on the right, or one row for all. None gives a dummy."""
    pieces: dict[str, list[Tensor]] = {}
    for number, sample in enumerate(samples or [_DUMMY]):
        completion, width = sample.completion, sample.width
        tokens, given = completion.prompt_ids + completion.ids, len(completion.prompt_ids) - 1
        columns: dict[str, list[Any]] = {
            "input_ids": tokens[:-1],
            "position_ids": list(range(width)),
            "attention_mask": [1] * width,
            "targets": tokens[1:],
            "mask": [False] * given + [True] * len(completion.ids),
            "seq_ids": [number if samples else -1] * width,
            "advantages": [sample.advantage] * width,
            "sampler_logp": [0.0] * given + completion.sampler_logp,
        }
        for name, values in columns.items():
            pieces.setdefault(name, []).append(torch.tensor(values))

    def joined(name: str, pad: int = 0) -> Tensor:
        rows = torch.cat(pieces[name])[None] if packed else pad_sequence(pieces[name], True, pad)
        return rows.to(device)

    # transformers keeps packed sequences apart by their positions, but only if it has no mask.
    layout = "position_ids" if packed else "attention_mask"
    return MicroBatch(
        inputs={name: joined(name) for name in ("input_ids", layout)},
        targets=joined("targets"),
        mask=joined("mask"),
        seq_ids=joined("seq_ids", -1),
        advantages=joined("advantages"),
        sampler_logp=joined("sampler_logp"),
        groups=torch.tensor([sample.group for sample in samples], dtype=torch.int64, device=device),
    )


def _micro_batches(samples: Sequence[Sample], config: Config) -> list[list[Sample]]:
    """Longest first, each into the first micro-batch with room: little padding, full packs."""
    tokens = config.pack_length or math.inf
    most = config.micro_batch_size or (math.inf if config.pack_length else _MICRO_BATCH_SIZE)
    made: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda sample: -sample.width):
        for members in made:
            if len(members) < most and sum(m.width for m in members) + sample.width <= tokens:
                members.append(sample)
                break
        else:
            made.append([sample])
    return made


def deal(
    samples: Sequence[Sample], config: Config, seed: str, rank: int, ranks: int
) -> list[list[list[Sample]]]:
    """For each mini-batch, this rank's micro-batches; empty ones make up the ranks' counts."""
    shuffled = random.Random(seed).sample(samples, len(samples))
    mini_batches = []
    for i in range(config.mini_batches):
        members = sorted(shuffled[i :: config.mini_batches], key=lambda sample: sample.width)
        everyones = [_micro_batches(members[r::ranks], config) for r in range(ranks)]
        dummies = max(map(len, everyones)) - len(everyones[rank])
        mini_batches.append(everyones[rank] + [[] for _ in range(dummies)])
    return mini_batches
