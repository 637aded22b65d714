"""One call's completions as they grow, each with a random stream of its own."""

import hashlib
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from policyhead._head.records import Compute
from policyhead._packing.packs import integers
from policyhead._packing.plan import Packing
from policyhead._sample.draw import Distribution
from policyhead._update.ragged import RaggedIds

Progress = Callable[[int, int], object]  # gets the completions that are done, and all of them


@dataclass(eq=False)
class Completion:
    group: int  # the number of its prompt
    prompt: list[int]
    limit: int
    stream: int
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    support: list[RaggedIds] = field(default_factory=list)  # in pieces
    has_stopped: bool = False

    @property
    def remaining(self) -> int:
        return 0 if self.has_stopped else self.limit - len(self.ids)


@dataclass(frozen=True)
class Job:
    completions: list[Completion]
    distribution: Distribution
    stop_ids: frozenset[int]
    packing: Packing
    compute: Compute
    progress: Progress | None = None
    most_rows: int | None = None  # completions at once; None leaves it to the memory

    def extend(
        self, completion: Completion, ids: list[int], logp: list[float], support: RaggedIds | None
    ) -> None:
        """Add the tokens that were drawn for it. None of them but the last may be a stop id."""
        if any(value != value for value in logp):
            raise ValueError(
                f"prompt {completion.group}: the model's logits are NaN or infinite, within "
                f"{len(completion.ids) + len(ids)} new tokens. Its weights may have diverged, or "
                "its dtype may be too narrow"
            )
        completion.ids += ids
        completion.logp += logp
        completion.has_stopped = ids[-1] in self.stop_ids
        if support is not None:
            completion.support.append(support)

    def report(self) -> None:
        if self.progress is not None:
            self.progress(sum(not x.remaining for x in self.completions), len(self.completions))


def prompt_digest(seed: int, prompt: Sequence[int]) -> bytes:
    return hashlib.blake2b(f"{seed} ".encode() + array("q", prompt).tobytes()).digest()


def stream_of(digest: bytes, number: int) -> int:
    """That of a prompt's completion of this number. No place in the batch goes into it."""
    mixed = hashlib.blake2b(digest + str(number).encode(), digest_size=8).digest()
    return int.from_bytes(mixed, "little", signed=True)


def uniforms(completions: Sequence[Completion], steps: int) -> Tensor:
    """`[steps, completions, 2]` in [0, 1): two numbers for each of their next tokens.

    They are a function of the stream and the token's number, by SplitMix64 (Steele, Lea and Flood,
    2014), so a completion that is set aside and taken up again goes on as it would have.
    """

    def mixed(x: Tensor, bits: int) -> Tensor:
        return x ^ ((x >> bits) & ((1 << 64 - bits) - 1))  # torch's own shift keeps the sign

    drawn = integers(len(x.ids) for x in completions)[:, None]
    counts = 2 * drawn + torch.arange(2 * steps, device="cpu").view(steps, 1, 2)
    x = integers(x.stream for x in completions)[:, None] + counts * (0x9E3779B97F4A7C15 - (1 << 64))
    x = mixed(x, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
    x = mixed(x, 27) * (0x94D049BB133111EB - (1 << 64))
    return ((mixed(x, 31) >> 40) & 0xFFFFFF).float() / (1 << 24)
