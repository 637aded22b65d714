"""Counts the tokens, sequences and prompts of an optimizer step, over micro-batches and ranks."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

from policyhead._runtime import checks, collectives
from policyhead._runtime.live import DeviceChecks


@dataclass
class MicroBatch:
    """One micro-batch, on the host."""

    live: Tensor
    ids: Tensor  # each position's sequence, or -1
    lengths: list[int]  # each sequence's live tokens
    real: list[bool]  # whether each sequence counts
    prompts: list[int] | None
    has_sequences: bool  # False for a flat mask without seq_ids, which is taken as one piece

    @cached_property
    def tokens(self) -> int:
        return sum(self.lengths)


def read(
    mask: Tensor, seq_ids: Tensor | None, num_sequences: int | None, prompt_ids: Tensor | None
) -> MicroBatch:
    """Count on the host. Once per optimizer step, a copy costs less than several device reads."""
    device_checks = DeviceChecks(checks.tensor("masks", mask).detach().cpu(), "masks")
    has_sequences = seq_ids is not None or mask.dim() == 2
    if seq_ids is not None:
        ids = checks.integers("seq_ids", seq_ids).cpu().long()
        device_checks.order_by(checks.shaped("seq_ids", ids, mask.shape, like="its mask"))
        real = (torch.bincount(ids[ids >= 0]) > 0).tolist()
    elif mask.dim() == 2:
        ids, real = (
            torch.arange(len(mask), device="cpu")[:, None].expand(mask.shape),
            [True] * len(mask),
        )
    else:
        ids, real = torch.zeros(mask.shape, dtype=torch.int64, device="cpu"), [mask.numel() > 0]
    live = device_checks.sync()
    lengths = torch.bincount(live.gather(ids), minlength=len(real)).tolist()
    if num_sequences is not None:
        count = checks.count("num_sequences", num_sequences, at_least=0)
        if not has_sequences:
            raise ValueError("num_sequences needs seq_ids, unless the mask is 2-D")
        # Rows past the count may pad a 2-D mask, but an id past it is a mistake.
        if any(lengths[count:]) or (seq_ids is not None and len(real) > count):
            raise ValueError(
                f"num_sequences is {count}, but the micro-batch has positions in sequence "
                f"{len(real) - 1 if seq_ids is not None else live.gather(ids).max()}"
            )
        lengths, real = (lengths + [0] * count)[:count], [True] * count
    prompts = None
    if prompt_ids is not None:
        if checks.integers("prompt_ids", prompt_ids).shape[1:] not in ((), (1,)):
            raise ValueError(
                f"prompt_ids must be [S], one per sequence, got {tuple(prompt_ids.shape)}"
            )
        prompts = prompt_ids.reshape(-1).tolist()
    return MicroBatch(device_checks.mask, ids, lengths, real, prompts, has_sequences)


def join_shards(
    batches: list[MicroBatch], context_group: "collectives.ProcessGroup", near: collectives.Device
) -> None:
    """Make each sequence's length, and whether it counts, span the ranks that share it."""
    everyone = collectives.gather(
        [(batch.lengths, batch.real) for batch in batches], context_group, near
    )
    if any(len(theirs) != len(batches) for theirs in everyone):
        raise ValueError(
            "the ranks of context_group must pass equally many masks, but passed "
            f"{[len(theirs) for theirs in everyone]}"
        )
    for batch, shards in zip(batches, zip(*everyone, strict=True), strict=True):
        lengths, real = zip(*shards, strict=True)
        batch.lengths = list(map(sum, zip_longest(*lengths, fillvalue=0)))
        batch.real = list(map(any, zip_longest(*real, fillvalue=False)))


@dataclass
class Totals:
    tokens: int
    sequences: int
    micro_batches: int
    prompt_tokens: Counter[int]


def _prompt_lengths(batch: MicroBatch) -> list[tuple[int, int]]:
    if batch.prompts is None:
        return []
    if len(batch.prompts) < len(batch.real):
        raise ValueError(
            f"prompt_ids must have one id for each of the {len(batch.real)} sequences, "
            f"got {len(batch.prompts)}"
        )
    entries = zip(batch.prompts, batch.lengths, batch.real, strict=False)
    return [(prompt, length) for prompt, length, real in entries if real]


def total(
    batches: list[MicroBatch],
    group: "collectives.ProcessGroup | None",
    owner: bool,
    near: collectives.Device,
) -> Totals:
    """Of the ranks that share sequences, only the `owner` reports them."""
    mine = (
        sum(batch.tokens for batch in batches),
        sum(sum(batch.real) for batch in batches),
        sum(any(batch.real) for batch in batches),
        [entry for batch in batches for entry in _prompt_lengths(batch)],
    )
    reports = [
        report for report in collectives.gather(mine if owner else None, group, near) if report
    ]
    tokens, sequences, micro_batches, prompts = zip(*reports, strict=True)
    prompt_tokens: Counter[int] = Counter()
    for entries in prompts:
        for prompt, length in entries:
            prompt_tokens[prompt] += length
    return Totals(sum(tokens), sum(sequences), sum(micro_batches), prompt_tokens)
