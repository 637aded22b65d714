"""The reference policy: a second set of the trained weights, swapped in for its forward passes.

A second model would need its own sharding. This needs none, and under LoRA it is only an adapter.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from policyhead._train.devices import Devices


class Reference:
    def __init__(self, model: Any, devices: Devices) -> None:
        self.model, self.devices = model, devices
        # In 16 bits, a small Polyak step would round to nothing.
        self.weights = {
            name: shard.to(torch.float32, copy=True)
            for name, shard in devices.shards(model).items()
        }

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The copy of the policy that this makes takes the room that gradients take later."""
        policy = {name: shard.clone() for name, shard in self.devices.shards(self.model).items()}
        try:
            for name, shard in self.devices.shards(self.model).items():
                shard.copy_(self.weights[name])
            yield
        finally:
            for name, shard in self.devices.shards(self.model).items():
                shard.copy_(policy[name])

    def follow(self, tau: float) -> None:
        for name, shard in self.devices.shards(self.model).items():
            self.weights[name].lerp_(shard.float(), tau)
