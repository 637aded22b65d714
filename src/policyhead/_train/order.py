"""The order in which a run takes its prompts."""

import functools
import random
from collections.abc import Sequence


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, turn: int) -> Sequence[int]:
    return random.Random(f"{seed} prompts {turn}").sample(range(size), size)


def row_at(position: int, size: int, seed: int) -> int:
    """A run takes the rows in an endless sequence, in which each turn through them is shuffled.

    A checkpoint holds only its position, so this order is part of the checkpoints' format.
    """
    return _shuffled(size, seed, position // size)[position % size]
