"""The `policyhead=` keyword of a patched Hugging Face model."""

import contextlib
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from policyhead._eager import eager
from policyhead._head.records import Compute, Head, LogProbs, with_default_compute
from policyhead._loss.losses import LossOutput
from policyhead.integrations import _detour, _finish, _layers
from policyhead.integrations._finish import Finish, Unservable

Fn = Callable[[Tensor, Head], Any]


class _HeadCall:
    """Runs `fn` in place of a linear layer's forward, where every wrapper has gathered it."""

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


class Forward:
    """A patched model's `forward`. An object and no closure, so that it copies and pickles."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.inner = vars(model).get("forward")
        self.compute: Compute | None = None
        self.active = True
        self._measured: tuple[object, Finish] | None = None
        self._confirmed = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`generate` and `Trainer` read the signature through this."""
        return self.inner or types.MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.active and "policyhead" in kwargs):
            return self.__wrapped__(*args, **kwargs)
        fn = kwargs.pop("policyhead")
        if fn is None:
            return self.__wrapped__(*args, **kwargs)
        if not callable(fn):
            raise TypeError(f"policyhead must be a function of (hidden, head), got {fn!r}")
        if kwargs.get("labels") is not None:
            raise ValueError(
                "labels and policyhead cannot go together, since there are no logits to score; "
                "give the targets to the function instead"
            )
        try:
            result, outputs = self.run(fn, args, kwargs)
        except Unservable as reason:
            raise refusal(self.model, reason) from reason.__cause__
        aux_loss = getattr(outputs, "aux_loss", None)
        return replace(result, aux_loss=aux_loss) if isinstance(aux_loss, Tensor) else result

    @eager
    def examine(self) -> tuple[list[nn.Linear], Finish]:
        """On every call, since PEFT, resizing and wrappers change the head after patching."""
        head = _layers.head_of(self.model)
        layers = _layers.linear_layers(head)
        state = (id(head), layers[0].out_features, *head._forward_hooks)
        if self._measured is None or self._measured[0] != state:
            self._measured = state, _finish.measure(self.model, head, layers[0])
            self._confirmed = False
        return layers, self._measured[1]

    def run(self, fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """`fn`'s result, and the model's output, whose logits mean nothing."""
        layers, finish = self.examine()
        kwargs = kwargs | {"return_dict": True}
        if kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False  # nobody could get at the cache
        call = _HeadCall(fn, finish, self.compute)
        with call.installed(layers):
            outputs = self.__wrapped__(*args, **kwargs)
        return self._collect(call, outputs.logits), outputs

    @eager
    def _collect(self, call: _HeadCall, stand_in: Tensor) -> Any:
        if len(call.results) != 1:
            raise Unservable(f"its forward called its head {len(call.results)} times, not once")
        if not self._confirmed:
            # One host sync, once: hooks and replaced forwards show only in a real call. They may
            # round to bf16 at every step.
            call.finish.check(stand_in, 2e-2)
            self._confirmed = True
        return _detour.join(stand_in, call.results.pop())


def refusal(model: Any, reason: Unservable) -> ValueError:
    return ValueError(
        f"policyhead cannot serve this {type(model).__name__}: {reason}. token_logprobs takes the "
        "logits of any model"
    )


def installed(model: Any) -> Forward | None:
    """Our forward, however deep under other libraries' decorators it lies."""
    forward = vars(model).get("forward")
    while forward is not None and not isinstance(forward, Forward):
        forward = getattr(forward, "__wrapped__", None)
    return forward


def patch(model: Any, compute: Compute | None) -> Forward:
    known = installed(model)
    forward = known or Forward(model)
    forward.examine()
    if known is None:
        model.forward = forward
    forward.active = True
    if compute is not None:
        forward.compute = compute
    return forward


def unpatch(model: Any) -> None:
    forward = installed(model)
    if forward is None:
        return
    # Under another library's decorator it cannot be taken out, and only passes calls on.
    forward.active, forward.compute = False, None
    if vars(model)["forward"] is forward:
        del model.forward
        if forward.inner is not None:
            model.forward = forward.inner
