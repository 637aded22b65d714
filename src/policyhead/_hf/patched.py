"""A patched Hugging Face model's `forward`, and how it is put on and taken off."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from policyhead._head.records import Compute
from policyhead._hf import foreign, outputs, parallel
from policyhead._hf.head import refusal
from policyhead._hf.intercept import Fn, HeadInterceptor
from policyhead._hf.overrides import Overrides, own_class
from policyhead._hf.profile import Profile
from policyhead._hf.sharing import Sharing
from policyhead._hf.transform import UnsupportedModel
from policyhead._hf.wrappers import decorators
from policyhead._runtime import undo
from policyhead._runtime.torch_modes import around_a_model, compiled_as_before

# The model's attribute that lists its `PatchedForward`s. There are several only if another library
# hid one inside its own forward and the model was patched again.
_FORWARDS = "_policyhead_forwards"


class PatchedForward:
    """Looks like a bound method, but is an object, so that a model still copies and pickles."""

    def __init__(self, model: Any, index: int) -> None:
        self.model, self.policyhead_index = model, index
        self.previous = vars(model).get("forward")
        self.without_autocast = vars(model).get("_original_forward")  # Accelerate's
        self.active = True
        self.compute: Compute | None = None
        self.fused: Callable[[PatchedForward, tuple[Any, ...], dict[str, Any]], Any] | None = None
        self.sharing: Sharing | None = None  # for the calls that are answered here

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Stored pickles may lack `sharing`, and hold measurements that are now a `Profile`'s."""
        vars(self).update({"sharing": None} | {x: state[x] for x in state if x[0] != "_"})

    @property
    def inner(self) -> Callable[..., Any]:
        if self.without_autocast is not None and not hasattr(self.model, "_original_forward"):
            return self.without_autocast  # Accelerate has been asked to take its wrapper off
        return self.previous or functools.partial(own_class(self.model).forward, self.model)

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
            result, output = self.run(fn, args, kwargs)
        except UnsupportedModel as reason:
            raise refusal(self.model, reason) from reason.__cause__
        if isinstance(aux_loss := getattr(output, "aux_loss", None), Tensor):
            result = outputs.with_aux_loss(result, aux_loss)
        return outputs.as_deepspeed_output(result)

    @around_a_model
    @undo.restoring
    def run(
        self, fn: Fn, args: tuple[Any, ...], kwargs: dict[str, Any], read: Tensor | None = None
    ) -> tuple[Any, Any]:
        """`fn`'s result, and the model's output, whose logits mean nothing.

        `read` flags the hidden states that `fn` reads, if that is known.
        """
        layers, measured = Profile.of(self.model).head()
        kwargs = kwargs | {"return_dict": True}
        if kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False  # nobody could get at the cache
        holder = Overrides()
        head = HeadInterceptor(holder, layers, fn, measured.transform, self.compute)
        if self.sharing is not None:
            self.sharing.add_to(holder, self.model, self.compute, read)
        with undo.block():
            holder.apply()
            output = compiled_as_before(self.inner)(*args, **kwargs)
        # What a foreign forward does to the logits may change at any time.
        is_known = measured.is_confirmed and not foreign.has_foreign_forward(self.model)
        result = head.collect(output.logits, None if is_known else measured.transform)
        measured.is_confirmed = True
        parallel.spare_output()
        return result, output


def installed(model: Any) -> PatchedForward | None:
    for forward in decorators(vars(model).get("forward")):
        if (index := getattr(forward, "policyhead_index", None)) is not None:
            return vars(model)[_FORWARDS][index]
    return None


def patch(model: Any, compute: Compute | None) -> PatchedForward:
    forwards: list[PatchedForward] = vars(model).get(_FORWARDS, [])
    known = installed(model)
    forward = known or PatchedForward(model, len(forwards))
    Profile.of(model).head()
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
