"""Finds the linear layer inside a model's head, and checks that nothing else makes its logits."""

import inspect
from typing import Any

from torch import Tensor, nn

from policyhead._hf import adapters, foreign
from policyhead._hf.overrides import own_class
from policyhead._hf.transform import UnsupportedModel
from policyhead._hf.wrappers import is_a
from policyhead._runtime import checks


def refusal(model: Any, reason: UnsupportedModel) -> ValueError:
    return ValueError(
        f"policyhead cannot serve this {type(model).__name__}: {reason}. token_logprobs takes the "
        "logits of any model"
    )


def head_of(model: Any) -> nn.Module:
    if getattr(model.config, "is_encoder_decoder", False):
        raise UnsupportedModel("it is an encoder-decoder model, not a causal one")
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise UnsupportedModel("it has no language-model head; load it with AutoModelForCausalLM")
    return head


def forward_slot(layer: nn.Module) -> str:
    """Where the layer's own forward is looked up: Accelerate's device hooks move it."""
    return "_old_forward" if "_hf_hook" in vars(layer) else "forward"


def linear_layers(head: nn.Module) -> list[nn.Linear]:
    """The layers of which the head runs exactly one: itself, or PEFT's copies of it.

    One may be an adapter that `adapters.py` can describe, around a linear layer.
    """
    layers: list[Any] = [head]
    if is_a(head, "peft.utils.other", "ModulesToSaveWrapper"):
        copies: Any = head.modules_to_save
        layers = [head.original_module, *copies.values()]
    elif is_a(head, "peft.utils.other", "TrainableTokensWrapper"):
        layers = [head.token_adapter]
    for layer in layers:
        base = adapters.base_of(layer)
        _check_plain(base)
        if base is not layer:
            _check_forward(layer)
            adapters.check(layer)
    for part in head, *layers:
        if (hook := foreign.hook_on_output(part)) is not None:
            raise UnsupportedModel(f"a hook on the head, {hook}, needs its logits")
    return layers


def is_cut_by_transformers(layer: nn.Module) -> bool:
    """Whether a `tp_plan` has cut the vocabulary, and left every rank all the tokens."""
    forward = vars(layer).get("forward")
    if not (inspect.isfunction(forward) and forward.__name__ == "tp_forward"):
        return False
    names = inspect.getclosurevars(forward).nonlocals
    style: Any = names.get("self")
    by_columns = type(style).__name__ == "ColwiseParallel" and style.input_layouts.is_replicate()
    return by_columns and _is_linear(names.get("original_forward"))


def _is_linear(forward: object) -> bool:
    # TRL's replacement only casts to fp32, which a head with fp32 weights does here as well.
    by_trl = getattr(forward, "__name__", "") == "cast_forward_to_fp32"
    return by_trl or getattr(forward, "__func__", None) is nn.Linear.forward


def _check_forward(layer: nn.Module) -> None:
    own = vars(layer).get(forward_slot(layer))
    if not (own is None or _is_linear(own) or is_cut_by_transformers(layer)):
        raise UnsupportedModel(
            f"its head's forward was replaced by {own!r}; remove the replacement"
        )


def _check_plain(layer: nn.Module) -> None:
    kind = f"{type(layer).__module__}.{type(layer).__name__}"
    if kind.startswith("peft."):
        raise UnsupportedModel(
            f"its head carries an adapter ({kind}) other than LoRA or trainable tokens. "
            f"{adapters.REMEDY}"
        )
    if own_class(layer).forward is not nn.Linear.forward:
        raise UnsupportedModel(
            f"its head is a {kind}, not a plain torch.nn.Linear. If it is quantised, leave the "
            "head out of the quantisation"
        )
    _check_forward(layer)
    # Not `layer.weight`, which makes ZeRO-3 gather it.
    for weight in dict.values(layer._parameters):
        plain = type(weight) in (Tensor, nn.Parameter) or checks.is_dtensor(weight)
        if weight is not None and not (plain and _is_wide_float(weight)):
            raise UnsupportedModel(
                f"its head is quantised ({type(weight).__name__} of {weight.dtype}); leave the "
                "head out of the quantisation"
            )


def _is_wide_float(weight: Tensor) -> bool:
    return weight.is_floating_point() and weight.dtype.itemsize > 1
