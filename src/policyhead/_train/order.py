"""The order in which a run takes its prompts."""

import functools
import random
from array import array
from collections.abc import Sequence


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, turn: int) -> Sequence[int]:
    """What `Random.sample(range(size), size)` gives, in a twelfth of its memory."""
    order = array("I", range(size))
    random.Random(f"{seed} prompts {turn}").shuffle(order)
    order.reverse()
    return order


def row_at(position: int, size: int, seed: int) -> int:
    """A run takes the rows in an endless sequence, in which each turn through them is shuffled.

    A checkpoint holds only its position, so this order is part of the checkpoints' format.
    """
    return _shuffled(size, seed, position // size)[position % size]
