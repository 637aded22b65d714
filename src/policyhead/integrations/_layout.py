"""Decides how a model's rollouts may be laid out, so that each gets what it would get alone.

| Layout | A pass holds | Right if |
|---|---|---|
| tree | one row, in which a shared token stands once | only our attention mixes tokens |
| rows | right-padded rows | the model is causal |
| alone | one whole rollout | always |

The model's structure says whether the tree is worth trying. The passes in `_trial.py` then put it
to the test. They go through the outermost wrapper, so a sharded model needs them on all ranks at
once. The result is kept until the model changes.
"""

import contextlib
import dataclasses
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from policyhead import _ranks
from policyhead._head.records import Compute
from policyhead.integrations import _layers, _model, _probe, _recurrent
from policyhead.integrations._finish import Finish, Unservable
from policyhead.integrations._packed import Runner, own_attention
from policyhead.integrations._router import RouterLoss
from policyhead.integrations._trial import Trial

Kind = Literal["tree", "rows", "alone"]
_KINDS: tuple[Kind, ...] = ("tree", "rows", "alone")  # each is safer than the one before
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


@dataclass(frozen=True)
class Layout:
    kind: Kind
    reason: str  # why it is not the tree
    share: bool  # False if equal tokens get different results
    finish: Finish | None
    recurrent: bool
    own_attention_is_fast: bool  # on rows that need no mask
    router: RouterLoss | None
    outputs: int  # the size of the vocabulary that it predicts
    device: torch.device  # of the head
    dtype: torch.dtype  # of its hidden states


def _structure(wrapper: Any, model: Any) -> tuple[str | None, bool]:
    """What speaks against the tree before anything is run, and whether it has recurrent layers."""
    config = model.config.get_text_config()
    parameters = inspect.signature(type(model).forward).parameters.values()
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not (takes_keywords and any(p.name == "position_ids" for p in parameters)):
        return "its forward takes no position_ids, or hands no keywords to its layers", False
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' AttentionInterface", False
    if any(getattr(x, "is_prompt_learning", False) for x in _adapters(wrapper)):
        return "its adapter puts tokens in front of each row", False
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if unknown := sorted(others - _recurrent.LAYER_TYPES):
        return f"it has {' and '.join(unknown)} layers", False
    if others and not _recurrent.is_available():
        return "its recurrent layers need the package tree-recurrence to follow a tree", False
    return None, bool(others)


def _adapters(wrapper: Any) -> list[Any]:
    """The configs of PEFT's adapters."""
    tuned = (x for x in wrapper.modules() if _layers.is_a(x, "peft.peft_model", "PeftModel"))
    return [config for model in tuned for config in model.peft_config.values()]


def _random_states(device: torch.device) -> list[Tensor]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *others]


def forked_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    devices = [] if device.type in ("cpu", "meta") else [device]
    return torch.random.fork_rng(devices, device_type=device.type if devices else "cpu")


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _confirmed_router(trial: Trial, router: RouterLoss | None, outputs: Any) -> RouterLoss | None:
    own = getattr(outputs, "aux_loss", None)
    if router is None or not isinstance(own, Tensor):
        return None
    with contextlib.suppress(RuntimeError, AttributeError):  # logits of another shape
        sums = router.sums(trial.alone, outputs)
        if abs(float(router.share(sums, sums) / own) - 1) < 0.05:
            return router
    raise ValueError(
        f"the router loss of this {type(trial.runner.model).__name__} is not the usual one, which "
        "can be summed over a step's passes. Set output_router_logits=False in its config"
    )


def _examine(runner: Runner) -> Layout:
    """Raises Unservable if `runner` has a finish that the model does not bear out."""
    model, device = runner.model, runner.wrapper.device
    structural, recurrent = _structure(runner.wrapper, model)
    trial = Trial(dataclasses.replace(runner, recurrent=recurrent))
    router, before = RouterLoss.asked_for(model), _random_states(device)
    alone = trial.run(trial.alone, routers=router is not None)
    router = _confirmed_router(trial, router, alone.outputs)
    is_random = not all(map(torch.equal, before, _random_states(device)))
    with _evaluating(model) if is_random else contextlib.nullcontext():
        if is_random:
            alone = trial.run(trial.alone)
            structural = (
                "it draws random numbers, as dropout does, so equal prompts get different results. "
                "To share them, call model.eval() or set its dropout to 0"
            )
        in_rows = trial.fault_in_rows(alone)
        in_tree = structural or trial.fault_in_tree(alone)
    if any(getattr(x, "alora_invocation_tokens", None) for x in _adapters(runner.wrapper)):
        in_rows = "its adapter searches each row for the tokens that turn it on"
    return Layout(
        kind="alone" if in_rows else "rows" if in_tree else "tree",
        reason=in_rows or in_tree or "",
        share=not (is_random or in_rows),
        finish=runner.finish,
        recurrent=recurrent,
        own_attention_is_fast=not (trial.has_window or "eager" in own_attention(model)),
        router=router,
        outputs=alone.states.shape[1] if runner.finish is None else runner.finish.vocab_size,
        device=alone.states.device,
        dtype=alone.states.dtype,
    )


def _examine_with_any_head(wrapper: Any, model: Any, warn: Callable[[str], None]) -> Layout:
    head, plain = _layers.head_of(model), Compute(backend="torch")
    with (
        torch.no_grad(),
        forked_random_state(wrapper.device),
        torch.compiler.set_stance("force_eager"),
    ):
        try:
            finish = _probe.measure(model, head, _layers.linear_layers(head)[0])
            return _examine(Runner(wrapper, model, plain, finish))
        except Unservable as reason:
            warn(f"forms all its logits, which takes more time and memory: {reason}")
        return _examine(Runner(wrapper, model, plain, None))


def _state(wrapper: Any, model: Any) -> tuple[Any, ...]:
    """It changes with whatever could change the layout: wrappers, adapters, modes and dropout."""
    modules = tuple(
        (type(module), *(x for x in vars(module).values() if type(x) in (bool, float)))
        for module in model.modules()
    )
    head, router = _layers.head_of(model), RouterLoss.asked_for(model)
    settings = own_attention(model), router, wrapper.device, model.dtype, *_model.numbers(model)
    return modules, id(head), *head._forward_hooks, *settings


@dataclass
class _Memory:
    layouts: dict[object, Layout] = dataclasses.field(default_factory=dict)
    warnings: set[str] = dataclasses.field(default_factory=set)


_MEMORIES: "weakref.WeakKeyDictionary[nn.Module, _Memory]" = weakref.WeakKeyDictionary()
_STATES_KEPT = 8


def layout_of(wrapper: Any, model: Any, group: "_ranks.ProcessGroup | None") -> Layout:
    """The same on every rank of `group`. It warns once for each reason that costs speed."""
    memory, state = _MEMORIES.setdefault(model, _Memory()), _state(wrapper, model)
    if not any(_ranks.gather(state not in memory.layouts, group)):
        return memory.layouts[state]
    notes: list[str] = []
    layout = _examine_with_any_head(wrapper, model, notes.append)
    verdicts = _ranks.gather((_KINDS.index(layout.kind), not layout.share, layout.reason), group)
    kind, apart, reason = max(verdicts)
    layout = dataclasses.replace(layout, kind=_KINDS[kind], share=not apart, reason=reason)
    if layout.kind != "tree":
        how = "in padded rows" if layout.kind == "rows" else "one rollout at a time"
        notes.insert(0, f"runs {how}, not as a prefix tree: {reason}")
    if notes and (note := ". It also ".join(notes)) not in memory.warnings:
        name = type(model).__name__
        warnings.warn(f"policyhead: this {name} {note}. The gradient is the same", stacklevel=4)
        memory.warnings.add(note)
    memory.layouts = dict([*memory.layouts.items(), (state, layout)][-_STATES_KEPT:])
    return layout


@dataclass(frozen=True)
class Positions:
    """How a model's treatment of positions depends on the length of a call."""

    table: int | None  # it has learnt embeddings for only this many
    rescaled_above: int | None  # a longer call gets other rotary frequencies, for all its tokens
    per_length: bool  # and they differ for each length, and stay until a short call resets them

    @classmethod
    def of(cls, model: Any) -> "Positions":
        config = model.config.get_text_config()
        most = getattr(config, "max_position_embeddings", None)
        rope = (
            getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        )
        for own in [rope, *(x for x in rope.values() if isinstance(x, dict))]:  # by kind of layer
            if own.get("rope_type") == "longrope":
                default = getattr(config, "original_max_position_embeddings", most)
                return cls(None, own.get("original_max_position_embeddings", default), False)
            if "dynamic" in own.get("rope_type", ""):
                return cls(None, most, True)
        words = model.get_input_embeddings()
        sizes = {
            x.num_embeddings
            for x in model.modules()
            if isinstance(x, nn.Embedding) and x is not words
        }
        has_table = most is not None and not rope and bool(sizes & {most, most + 2})
        return cls(most if has_table else None, None, False)

    def regime(self, length: int) -> int:
        """Rollouts may be in one pass only if this is equal. Above 0, they must be run whole."""
        if self.rescaled_above is None or length <= self.rescaled_above:
            return 0
        return length if self.per_length else 1
