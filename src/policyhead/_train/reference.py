"""The policy that a KL is measured from."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from policyhead._train.distributed import Distributed


class Reference:
    """The reference policy: a second set of the trained weights, swapped in for its passes.

    A second model would need its own sharding. This needs none, and under LoRA is only an adapter.
    """

    def __init__(self, model: Any, ranks: Distributed) -> None:
        self._shards = functools.partial(ranks.shards, model)
        # In 16 bits, a small Polyak step would round to nothing.
        self.weights = {name: x.to(torch.float32, copy=True) for name, x in self._shards().items()}

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The copy of the policy that this makes takes the room that gradients take later."""
        policy = {name: shard.clone() for name, shard in self._shards().items()}
        try:
            for name, shard in self._shards().items():
                shard.copy_(self.weights[name])
            yield
        finally:
            for name, shard in self._shards().items():
                shard.copy_(policy[name])

    def follow(self, tau: float) -> None:
        for name, shard in self._shards().items():
            self.weights[name].lerp_(shard.float(), tau)
