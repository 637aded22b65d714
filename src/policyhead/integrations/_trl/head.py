"""Answers the call that TRL's trainers make for log-probabilities. The loss stays TRL's."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from policyhead._head.api import linear_logprobs
from policyhead._head.records import Head, LogProbs, lean_compute
from policyhead._hf import overrides, patched
from policyhead._hf.patched import PatchedForward
from policyhead._hf.transform import UnsupportedModel
from policyhead._hf.wrappers import decorators
from policyhead._runtime import undo
from policyhead._runtime.live import IGNORE_INDEX
from policyhead._runtime.torch_modes import around_a_model, compiled_as_before, without_autocast
from policyhead.integrations._trl.statistics import STATISTICS, statistics
from policyhead.integrations._trl.trainers import warn

# TRL's side of the contract, from 1.15 to 1.20. It is private, so anything new is left to TRL.
_OPTIONS = {"temperature", "cast_lm_head_to_fp32", "outputs"}
_FIRST_KEYWORDS = {"fused_lm_head", "labels", "shift_labels", "num_items_in_batch"}
_KEYWORDS = _FIRST_KEYWORDS | {"support_ids", "score_ids", "router_aux_loss_coef"}
_FIELDS = {"loss", "log_probs", "entropy", "label_mask", "aux_loss"}


@dataclasses.dataclass(frozen=True)
class FusedHead:
    """Stands in for the forward that `add_fused_lm_head` installed, with the same options."""

    temperature: float
    in_fp32: bool
    entropy: bool
    output: type[Any]
    statistics: frozenset[str] = frozenset()

    def __call__(
        self, forward: PatchedForward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return self._answer(forward, args, kwargs)
        except UnsupportedModel as reason:
            forward.fused = None
            warn([str(reason)])
        return forward.inner(*args, **kwargs)

    @around_a_model
    @undo.restoring
    def _answer(
        self, forward: PatchedForward, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        inputs = {name: x for name, x in kwargs.items() if name not in _KEYWORDS}
        inputs["use_cache"] = False
        config = forward.model.config.get_text_config()
        routers = inputs.get("output_router_logits", getattr(config, "output_router_logits", False))
        if routers:  # the model's own router loss is not TRL's, and some raise without experts
            inputs["output_router_logits"] = False
        shift = kwargs.get("shift_labels") is None
        ids = map(kwargs.get, ("labels" if shift else "shift_labels", "support_ids", "score_ids"))
        targets, support, extra_ids = (x[:, 1:] if shift and x is not None else x for x in ids)
        if targets is None:
            raise ValueError("fused_lm_head=True needs labels or shift_labels")

        def score(hidden: Tensor, head: Head) -> tuple[LogProbs, dict[str, Tensor]]:
            if self.statistics and (head.group is not None or support is not None):
                raise UnsupportedModel(
                    f"its trainer asks a sharded or restricted head for {min(self.statistics)}"
                )
            hidden, device = hidden[:, :-1] if shift else hidden, hidden.device
            hidden, ids = hidden.float() if self.in_fp32 else hidden, targets.to(device)
            with without_autocast(device) if self.in_fp32 else contextlib.nullcontext():
                scores = linear_logprobs(
                    hidden,
                    head,
                    ids,
                    temperature=self.temperature,
                    entropy=self.entropy,
                    support=None if support is None else support.to(device),
                    extra_ids=None if extra_ids is None else extra_ids.to(device),
                    compute=lean_compute(head),
                )
                return scores, statistics(
                    self.statistics, hidden, head, ids, self.temperature, scores
                )

        with undo.block():
            found = _router_logits(forward.model) if routers else []
            (scores, fields), _ = compiled_as_before(forward.run)(
                score, args, inputs, targets != IGNORE_INDEX
            )
        mask = targets.to(scores.logp.device) != IGNORE_INDEX
        count = kwargs.get("num_items_in_batch")
        loss = -scores.logp.sum() / (mask.sum().clamp(min=1) if count is None else count)
        aux_loss = None
        if routers:
            aux_loss = router_loss(tuple(found), config, inputs.get("attention_mask"), loss)
            coef = kwargs.get("router_aux_loss_coef")
            coef = getattr(config, "router_aux_loss_coef", 0.0) if coef is None else coef
            loss = loss + coef * aux_loss
        if scores.extra_logp is not None:
            fields["score_log_probs"] = scores.extra_logp
        return self.output(
            loss=loss,
            log_probs=scores.logp,
            entropy=scores.entropy,
            label_mask=mask,
            aux_loss=aux_loss,
            **fields,
        )


def _router_logits(model: Any) -> list[Tensor]:
    """Until the block ends, ask the backbone for them, and keep them from the model's forward."""
    found: list[Tensor] = []

    def take(own: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        outputs = own(*args, **keywords | {"output_router_logits": True})
        if not hasattr(outputs, "router_logits"):
            raise UnsupportedModel("its backbone's output leaves out the router's logits")
        found.extend(outputs.router_logits or ())
        return type(outputs)(**{name: x for name, x in outputs.items() if name != "router_logits"})

    holder = overrides.Overrides()
    holder.set(model.base_model, overrides.redirect("forward"), take)
    holder.apply()
    return found


def router_loss(
    logits: tuple[Tensor, ...], config: Any, attention_mask: Tensor | None, like: Tensor
) -> Tensor:
    """TRL gives every family Mixtral's, whatever the model itself would compute."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not logits:
        return like.new_zeros(())
    experts, chosen = logits[0].shape[-1], config.num_experts_per_tok
    return load_balancing_loss_func(logits, experts, chosen, attention_mask)


def _trls_forward(model: Any) -> Any:
    ours = patched.installed(model)
    for forward in decorators(vars(model).get("forward") if ours is None else ours.inner):
        function = getattr(forward, "__func__", forward)
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            return function
    return None


def has_fused_head(model: Any) -> bool:
    return _trls_forward(model) is not None


def temperature_of(trainer: Any, model: Any) -> float:
    """A fused head keeps the one that it was built with, whatever becomes of the trainer's."""
    forward = patched.installed(model)
    return getattr(forward and forward.fused, "temperature", trainer.temperature)


def read_contract(model: Any) -> FusedHead:
    """The options come from TRL's forward itself, so they are the ones that it would use."""
    if (function := _trls_forward(model)) is None:
        raise UnsupportedModel(
            "the model's forward is not the one that TRL's add_fused_lm_head installs. Either this "
            "TRL is not one that policyhead knows (1.15 to 1.20), or something has replaced that "
            "forward"
        )
    options, module = inspect.getclosurevars(function).nonlocals, function.__globals__
    installer, output = module.get("add_fused_lm_head"), module.get("FusedCausalLMOutput")
    accepted = set(inspect.signature(installer).parameters) if installer else set()
    fields = set(getattr(output, "__dataclass_fields__", ()))
    keywords = set(inspect.getfullargspec(function).kwonlyargs)
    changes = (
        (keywords - _KEYWORDS)
        | (_FIRST_KEYWORDS - keywords)
        | ((accepted - {"model"}) ^ _OPTIONS)
        | (_OPTIONS - set(options))
        | (_FIELDS - fields)
    )
    if changes:
        raise UnsupportedModel(f"this TRL's fused head differs from 1.20's in {sorted(changes)}")
    asked = frozenset(options["outputs"]) - {"log_probs", "entropy"}
    if unknown := asked - STATISTICS:
        raise UnsupportedModel(f"the trainer asks its head for {sorted(unknown)}")
    return FusedHead(
        temperature=options["temperature"],
        in_fp32=options["cast_lm_head_to_fp32"],
        entropy="entropy" in options["outputs"],
        output=module["FusedCausalLMOutput"],
        statistics=asked,
    )
