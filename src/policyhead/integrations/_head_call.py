"""Runs a caller's function in place of the head's forward, where every wrapper has gathered it."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from policyhead._eager import eager
from policyhead._head.records import Compute, Head, LogProbs, with_default_compute
from policyhead._loss.losses import LossOutput
from policyhead.integrations import _detour, _finish, _layers
from policyhead.integrations._finish import Finish, Unservable

Fn = Callable[[Tensor, Head], Any]


class HeadCall:
    def __init__(self, fn: Fn, finish: Finish, compute: Compute | None) -> None:
        self.fn, self.finish, self.compute = fn, finish, compute
        self.results: list[Any] = []

    @eager
    def __call__(self, layer: nn.Linear, hidden: Tensor) -> Tensor:
        scale, softcap, vocab = self.finish
        head = Head(
            layer.weight,
            bias=layer.bias,
            logit_scale=scale,
            softcap=softcap,
            vocab_size=vocab if vocab < layer.out_features else None,
        )
        result = self.fn(hidden, with_default_compute(head, self.compute))
        if not isinstance(result, LogProbs | LossOutput):
            raise TypeError(
                "the function passed as policyhead= must return a LogProbs or a LossOutput, got "
                f"{type(result).__name__}; return what linear_logprobs or linear_policy_loss gives"
            )
        self.results.append(result)
        return _detour.fork(_finish.ramp(layer.out_features, hidden.device), result)

    @contextlib.contextmanager
    def installed(self, layers: list[nn.Linear]) -> Iterator[None]:
        slots = [(vars(layer), _layers.forward_slot(layer)) for layer in layers]
        before = [attributes.get(slot) for attributes, slot in slots]
        for layer, (attributes, slot) in zip(layers, slots, strict=True):
            attributes[slot] = types.MethodType(self, layer)
        try:
            yield
        finally:
            for own, (attributes, slot) in zip(before, slots, strict=True):
                if own is None:
                    del attributes[slot]
                else:
                    attributes[slot] = own

    @eager
    def collect(self, stand_in: Tensor, confirm: bool) -> Any:
        """`fn`'s result, given what the model returned as its logits."""
        if len(self.results) != 1:
            raise Unservable(f"its forward called its head {len(self.results)} times, not once")
        if confirm:
            # A host sync. The tolerance lets the model round to bf16 at every step.
            self.finish.check(stand_in, 2e-2)
        return _detour.join(stand_in, self.results.pop())
