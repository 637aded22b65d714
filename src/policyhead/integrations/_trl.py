"""Answers the call that TRL's trainers make for log-probabilities. The loss stays TRL's."""

import contextlib
import dataclasses
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from policyhead._head.linear import linear_logprobs
from policyhead._head.records import Compute, Head, LogProbs
from policyhead._live import IGNORE_INDEX
from policyhead.integrations import _layers, _model
from policyhead.integrations._finish import Unservable

# TRL's side of the contract, as of 1.20. It is no public API, so anything new is left to TRL.
_OPTIONS = {"temperature", "cast_lm_head_to_fp32", "outputs"}
_KEYWORDS = {
    "fused_lm_head",
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "support_ids",
    "score_ids",
    "router_aux_loss_coef",
}
_FIELDS = {"loss", "log_probs", "entropy", "score_log_probs", "label_mask", "aux_loss"}


def is_trainer(value: object) -> bool:
    return any(
        _layers.is_a(value, f"trl.trainer.{name.lower()}_trainer", f"{name}Trainer")
        for name in ("GRPO", "RLOO")
    )


@dataclasses.dataclass(frozen=True)
class FusedHead:
    """Stands in for the forward that `add_fused_lm_head` installed, with the same options."""

    temperature: float
    in_fp32: bool
    entropy: bool
    output: type[Any]

    def __call__(
        self, forward: _model.Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return self._answer(forward, args, kwargs)
        except Unservable as reason:
            forward.fused = None
            _warn([str(reason)], stacklevel=2)
        return forward.inner(*args, **kwargs)

    def _answer(
        self, forward: _model.Forward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        inputs = {name: x for name, x in kwargs.items() if name not in _KEYWORDS}
        inputs["use_cache"] = False
        config = forward.model.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            inputs.setdefault("output_router_logits", True)
        shift = kwargs.get("shift_labels") is None
        ids = map(kwargs.get, ("labels" if shift else "shift_labels", "support_ids", "score_ids"))
        targets, support, extra_ids = (x[:, 1:] if shift and x is not None else x for x in ids)
        if targets is None:
            raise ValueError("fused_lm_head=True needs labels or shift_labels")

        def score(hidden: Tensor, head: Head) -> LogProbs:
            hidden, device = hidden[:, :-1] if shift else hidden, hidden.device
            plainly = torch.autocast(device.type, enabled=False)
            with plainly if self.in_fp32 else contextlib.nullcontext():
                return linear_logprobs(
                    hidden.float() if self.in_fp32 else hidden,
                    head,
                    targets.to(device),
                    temperature=self.temperature,
                    entropy=self.entropy,
                    support=None if support is None else support.to(device),
                    extra_ids=None if extra_ids is None else extra_ids.to(device),
                )

        scores, outputs = forward.run(score, args, inputs)
        mask = targets.to(scores.logp.device) != IGNORE_INDEX
        count = kwargs.get("num_items_in_batch")
        loss = -scores.logp.sum() / (mask.sum().clamp(min=1) if count is None else count)
        aux_loss = None
        if inputs.get("output_router_logits"):
            aux_loss = _router_loss(outputs, config, inputs.get("attention_mask"), loss)
            coef = kwargs.get("router_aux_loss_coef")
            coef = getattr(config, "router_aux_loss_coef", 0.0) if coef is None else coef
            loss = loss + coef * aux_loss
        return self.output(
            loss=loss,
            log_probs=scores.logp,
            entropy=scores.entropy,
            score_log_probs=scores.extra_logp,
            label_mask=mask,
            aux_loss=aux_loss,
        )


def _router_loss(outputs: Any, config: Any, attention_mask: Tensor | None, like: Tensor) -> Tensor:
    """TRL gives every family Mixtral's, whatever the model itself would compute."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not hasattr(outputs, "router_logits"):
        raise Unservable("its output leaves out the router's logits")
    if not (logits := outputs.router_logits):
        return like.new_zeros(())
    experts, chosen = logits[0].shape[-1], config.num_experts_per_tok
    return load_balancing_loss_func(logits, experts, chosen, attention_mask)


def _trls_forward(model: Any) -> Any:
    ours = _model.installed(model)
    for forward in _model.decorators(vars(model).get("forward") if ours is None else ours.inner):
        function = getattr(forward, "__func__", forward)
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            return function
    raise Unservable(
        "the model's forward is not the one that TRL's add_fused_lm_head installs. Either this "
        "TRL is not one that policyhead knows (1.20), or something has replaced that forward"
    )


def _read_contract(model: Any) -> FusedHead:
    """The options come from TRL's forward itself, so they are the ones that it would use."""
    function = _trls_forward(model)
    options, module = inspect.getclosurevars(function).nonlocals, function.__globals__
    installer, output = module.get("add_fused_lm_head"), module.get("FusedCausalLMOutput")
    accepted = set(inspect.signature(installer).parameters) if installer else set()
    fields = set(getattr(output, "__dataclass_fields__", ()))
    changes = (
        (set(inspect.getfullargspec(function).kwonlyargs) ^ _KEYWORDS)
        | ((accepted - {"model"}) ^ _OPTIONS)
        | (_OPTIONS - set(options))
        | (_FIELDS - fields)
    )
    if changes:
        raise Unservable(f"this TRL's fused head differs from 1.20's in {sorted(changes)}")
    if unknown := set(options["outputs"]) - {"log_probs", "entropy"}:
        raise Unservable(f"the trainer asks its head for {sorted(unknown)}")
    return FusedHead(
        temperature=options["temperature"],
        in_fp32=options["cast_lm_head_to_fp32"],
        entropy="entropy" in options["outputs"],
        output=module["FusedCausalLMOutput"],
    )


def _warn(reasons: list[str], stacklevel: int) -> None:
    message = f"policyhead leaves a model to TRL's own head: {'; '.join(dict.fromkeys(reasons))}"
    warnings.warn(message, stacklevel=stacklevel + 1)


def _models(trainer: Any) -> list[Any]:
    return [model for model in (trainer.model, trainer.ref_model) if model is not None]


def patch(trainer: Any, compute: Compute | None) -> None:
    reasons = []
    for wrapped in _models(trainer):
        try:
            if (model := _layers.unwrapped(wrapped)) is None:
                raise Unservable(f"a {type(wrapped).__name__} is not a Hugging Face model")
            fused = _read_contract(model)
            _model.patch(model, compute).fused = fused
        except Unservable as reason:
            reasons.append(str(reason))
    if reasons:
        _warn(reasons, stacklevel=3)


def unpatch(trainer: Any) -> None:
    for model in map(_layers.unwrapped, _models(trainer)):
        if model is not None:
            _model.unpatch(model)
