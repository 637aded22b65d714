"""Serves verl's fused head from inside the head module's own call.

verl's forwards hand over a bare weight. That leaves out bias, scale, soft cap and adapters, and
the weight of a head that is its own FSDP2 unit is either still sharded, or gathered in a way that
keeps only this rank's share of its gradient. So the weight is ignored, and the model is asked.
"""

from typing import Any

from torch import Tensor, nn
from verl.models.transformers import dense_common
from verl.utils.experimental.torch_functional import FusedLinearForPPO

from policyhead._head.api import linear_logprobs
from policyhead._head.problem import as_head
from policyhead._head.records import Head, LogProbs, lean_compute
from policyhead._hf.head import head_of
from policyhead._hf.intercept import Fn, HeadInterceptor
from policyhead._hf.overrides import Overrides, own_class
from policyhead._hf.profile import Profile
from policyhead._hf.transform import LogitTransform, UnsupportedModel, measure
from policyhead._runtime import undo
from policyhead._runtime.torch_modes import eager
from policyhead.integrations._verl.model import own_forward

_verls_head = FusedLinearForPPO.forward


class _Backend(str):
    """The backend's name, which is all that verl passes from a model to its fused head."""

    model: Any

    @undo.restoring
    def run(self, fn: Fn, hidden: Tensor) -> LogProbs:
        layers, measured = Profile.of(self.model).head(_measure)
        holder = Overrides()
        call = HeadInterceptor(holder, layers, fn, measured.transform, None)
        holder.apply()
        # The head alone is called, so nothing should become of its output.
        expected = None if measured.is_confirmed else LogitTransform.none(layers[0])
        result = call.collect(head_of(self.model)(hidden), expected)
        measured.is_confirmed = True
        return result


def _measure(model: Any, head: nn.Module, layer: nn.Linear) -> LogitTransform:
    if own_class(model).forward is not dense_common.forward_with_torch_backend:
        # verl wrote this forward for the model's family, which has no scale and no soft cap.
        return LogitTransform.none(layer)
    return measure(model, head, layer, own_forward(model))


def serve(model: Any) -> None:
    """Tell the fused head which model its calls come from."""
    backend = model._verl_fused_kernels_backend = _Backend("torch")
    backend.model = model


@eager
def _head(
    self: Any,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    backend = self.impl_backend
    if backend != "torch":
        return _verls_head(self, hidden_states, vocab_weights, input_ids, temperature)

    def score(hidden: Tensor, head: Head | Tensor) -> LogProbs:
        compute = lean_compute(as_head(head))
        return linear_logprobs(
            hidden, head, input_ids, temperature=temperature, entropy=True, compute=compute
        )

    if not isinstance(backend, _Backend):  # called directly, with no model behind it
        out = score(hidden_states, vocab_weights)
        return out.logp, out.entropy
    try:
        out = backend.run(score, hidden_states)
    except UnsupportedModel as reason:
        raise ValueError(
            f"policyhead cannot serve this {type(backend.model).__name__}: {reason}. With "
            "use_fused_kernels=False, verl takes the model's own logits"
        ) from reason.__cause__
    return out.logp, out.entropy


def install() -> None:
    if not hasattr(FusedLinearForPPO(), "impl_backend"):
        raise ImportError("policyhead's plug-in needs verl 0.9.1 or newer")
    FusedLinearForPPO.forward = _head
