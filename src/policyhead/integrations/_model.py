"""A patched Hugging Face model's `forward`, and how it is put on and taken off."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from policyhead._head.records import Compute
from policyhead._runtime.torch_modes import eager
from policyhead.integrations import _layers, _outputs, _probe
from policyhead.integrations._finish import LogitTransform, UnsupportedModel
from policyhead.integrations._head_call import Fn, HeadInterceptor

# The model's attribute that lists its `PatchedForward`s. There are several only if another library
# hid one inside its own forward and the model was patched again.
_FORWARDS = "_policyhead_forwards"


class PatchedForward:
    """Looks like a bound method, but is an object, so that a model still copies and pickles."""

    # A `Sharing`, for the calls that are answered here. The default serves older pickles.
    sharing: Any = None

    def __init__(self, model: Any, index: int) -> None:
        self.model, self.policyhead_index = model, index
        self.previous = vars(model).get("forward")
        self.without_autocast = vars(model).get("_original_forward")  # Accelerate's
        self.active = True
        self.compute: Compute | None = None
        self.fused: Callable[[PatchedForward, tuple[Any, ...], dict[str, Any]], Any] | None = None
        self._measured: tuple[object, LogitTransform] | None = None
        self._confirmed = False

    @property
    def inner(self) -> Callable[..., Any]:
        if self.without_autocast is not None and not hasattr(self.model, "_original_forward"):
            return self.without_autocast  # Accelerate has been asked to take its wrapper off
        return self.previous or functools.partial(type(self.model).forward, self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` choose their arguments by it."""
        return inspect.signature(self.inner)

    @property
    def __func__(self) -> Callable[..., Any]:
        """Accelerate wraps this and binds it anew. It holds no model, or a copy would run ours."""
        index, bound = self.policyhead_index, self.__signature__

        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return vars(model)[_FORWARDS][index](*args, **kwargs)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        signature = bound.replace(parameters=[first, *bound.parameters.values()])
        vars(forward).update(__signature__=signature, policyhead_index=index)
        return forward

    __wrapped__ = __func__  # where Accelerate's unwrapping ends, so that it leaves the patch on

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        fn = kwargs.pop("policyhead", None) if self.active else None
        if self.sharing is not None:
            self.sharing.recover()
        if fn is not None:
            return self._answer(fn, args, kwargs)
        if self.fused is not None and kwargs.get("fused_lm_head"):
            return self.fused(self, args, kwargs)
        return self.inner(*args, **kwargs)

    def _answer(self, fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not callable(fn):
            raise TypeError(f"policyhead must be a function of (hidden, head), got {fn!r}")
        if kwargs.get("labels") is not None:
            raise ValueError(
                "labels and policyhead cannot go together, since there are no logits to score; "
                "give the targets to the function instead"
            )
        try:
            result, outputs = self.run(fn, args, kwargs)
        except UnsupportedModel as reason:
            raise refusal(self.model, reason) from reason.__cause__
        if isinstance(aux_loss := getattr(outputs, "aux_loss", None), Tensor):
            result = _outputs.with_aux_loss(result, aux_loss)
        return _outputs.as_deepspeed_output(result)

    @eager
    def examine(self) -> tuple[list[nn.Linear], LogitTransform]:
        """On every call, since PEFT, resizing and wrappers change the head after patching."""
        head = _layers.head_of(self.model)
        layers = _layers.linear_layers(head)
        state = id(head), layers[0].out_features, [*head._forward_hooks], numbers(self.model)
        if self._measured is None or self._measured[0] != state:
            self._measured = state, _probe.measure(self.model, head, layers[0])
            self._confirmed = False  # hooks and replaced forwards show only in a real call
        return layers, self._measured[1]

    def run(
        self, fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any], read: Tensor | None = None
    ) -> tuple[Any, Any]:
        """`fn`'s result, and the model's output, whose logits mean nothing.

        `read` flags the hidden states that `fn` reads, if that is known.
        """
        layers, transform = self.examine()
        kwargs = kwargs | {"return_dict": True}
        if kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False  # nobody could get at the cache
        call = HeadInterceptor(fn, transform, self.compute)
        shared = self.sharing and self.sharing.installed(self.model, self.compute, read)
        with call.installed(layers), shared or contextlib.nullcontext():
            outputs = self.inner(*args, **kwargs)
        result = call.collect(outputs.logits, None if self._confirmed else transform)
        self._confirmed = True
        return result, outputs


Forward = PatchedForward  # its name in the pickles of format 1


def numbers(model: Any) -> list[tuple[str, float]]:
    """Wherever a model keeps its scale and its soft cap, they are among these."""
    holders = model, model.config, getattr(model.config, "text_config", model.config)
    return [item for x in holders for item in vars(x).items() if type(item[1]) in (int, float)]


def refusal(model: Any, reason: UnsupportedModel) -> ValueError:
    return ValueError(
        f"policyhead cannot serve this {type(model).__name__}: {reason}. token_logprobs takes the "
        "logits of any model"
    )


def decorators(forward: object) -> Iterator[Any]:
    """`forward`, and then whatever it declares that it wraps."""
    while forward is not None:
        yield forward
        forward = getattr(forward, "__wrapped__", None)


def installed(model: Any) -> PatchedForward | None:
    for forward in decorators(vars(model).get("forward")):
        if (index := getattr(forward, "policyhead_index", None)) is not None:
            return vars(model)[_FORWARDS][index]
    return None


def patch(model: Any, compute: Compute | None) -> PatchedForward:
    forwards: list[PatchedForward] = vars(model).get(_FORWARDS, [])
    known = installed(model)
    forward = known or PatchedForward(model, len(forwards))
    forward.examine()
    if known is None:
        forward.compute = forwards[-1].compute if forwards else None
        vars(model).update({"forward": forward, _FORWARDS: [*forwards, forward]})
    forward.active = True
    if compute is not None:
        forward.compute = compute
    return forward


def unpatch(model: Any) -> None:
    forwards: list[PatchedForward] = vars(model).get(_FORWARDS, [])
    # One that lies under another library's decorator has to stay, and only passes calls on.
    for forward in forwards:
        forward.active, forward.compute, forward.fused, forward.sharing = False, None, None, None
    while forwards and vars(model).get("forward") is forwards[-1]:
        del model.forward
        if (previous := forwards.pop().previous) is not None:
            model.forward = previous
    if not forwards:
        vars(model).pop(_FORWARDS, None)
