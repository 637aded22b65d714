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
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from policyhead._head.records import Compute
from policyhead._runtime import collectives
from policyhead._runtime.torch_modes import forked_random_state
from policyhead.integrations import _accumulation, _layers, _model, _probe, _recurrent
from policyhead.integrations._finish import LogitTransform, UnsupportedModel
from policyhead.integrations._packed import Runner, own_attention
from policyhead.integrations._router import RouterLoss
from policyhead.integrations._trial import Trial

Kind = Literal["tree", "rows", "alone"]
_KINDS: tuple[Kind, ...] = ("tree", "rows", "alone")  # each is safer than the one before
# Where padded rows add at most this share of tokens, the model's own attention repays them: on an
# H200, cuDNN's forward takes two thirds of the time of the tree's.
PADDING_REPAID = 0.01
_PLAIN = Compute(backend="torch")  # so that the trial compiles no kernel
_RANDOM = (
    "it draws random numbers, as dropout does, so equal prompts get different results. To share "
    "them, call model.eval() or set its dropout to 0"
)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


@dataclass(frozen=True)
class Layout:
    kind: Kind
    reason: str  # why it is not the tree
    share: bool  # False if equal tokens get different results
    transform: LogitTransform | None
    recurrent: bool
    own_attention_is_fast: bool  # on rows that need no mask
    router: RouterLoss | None
    outputs: int  # the size of the vocabulary that it predicts
    device: torch.device  # of the head
    dtype: torch.dtype  # of its hidden states


def _structure(model: Any, adapters: list[Any]) -> tuple[str | None, bool]:
    """What speaks against the tree before anything is run, and whether it has recurrent layers."""
    config = model.config.get_text_config()
    parameters = inspect.signature(type(model).forward).parameters.values()
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not (takes_keywords and any(p.name == "position_ids" for p in parameters)):
        return "its forward takes no position_ids, or hands no keywords to its layers", False
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' AttentionInterface", False
    if any(adapter.is_prompt_learning for adapter in adapters):
        return "its adapter puts tokens in front of each row", False
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if unknown := sorted(others - _recurrent.LAYER_TYPES):
        return f"it has {' and '.join(unknown)} layers", False
    if others and not _recurrent.is_available():
        return "its recurrent layers need the package tree-recurrence to follow a tree", False
    return None, bool(others)


def _against_rows(model: Any, adapters: list[Any]) -> str | None:
    """What is known to make a result depend on the whole row, unseen by a short trial."""
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
        return "its adapter searches each row for the tokens that turn it on"
    if hasattr(model.config, "keep_window_size"):  # Doge
        return "the keys that its attention keeps depend on the row's length"
    return None


def adapters_of(module: Any) -> list[Any]:
    """PEFT's configs, which it keeps on its own model and on the one that it has changed."""
    holders = [
        x
        for x in _layers.modules(module)
        if "peft_config" in x.__dict__ or "_peft_config" in x.__dict__
    ]
    return [config for holder in holders for config in holder.peft_config.values()]


def _random_states(device: torch.device) -> list[Tensor]:
    others = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *others]


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(_layers.replaced(module, training=False))
        yield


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


def _examine(runner: Runner, adapters: list[Any]) -> Layout:
    """Raises UnsupportedModel if `runner` has a transform that the model does not bear out."""
    model, device = runner.model, runner.wrapper.device
    if getattr(model.config, "attention_type", None) == "block_sparse":  # BigBird
        raise ValueError("block-sparse attention is not causal; set attention_type='original_full'")
    not_tree, recurrent = _structure(model, adapters)
    trial = Trial(dataclasses.replace(runner, recurrent=recurrent))
    with torch.no_grad(), forked_random_state(device), torch.compiler.set_stance("force_eager"):
        router, before = RouterLoss.asked_for(model), _random_states(device)
        alone = trial.run(trial.alone, routers=router is not None)
        router = _confirmed_router(trial, router, alone.outputs)
        is_random = not all(map(torch.equal, before, _random_states(device)))
        with _evaluating(model) if is_random else contextlib.nullcontext():
            if is_random:
                alone, not_tree = trial.run(trial.alone), _RANDOM
            not_rows = _against_rows(model, adapters) or trial.fault_in_rows(alone)
            not_tree = not_tree or trial.fault_in_tree(alone)
    return Layout(
        kind="alone" if not_rows else "rows" if not_tree else "tree",
        reason=not_rows or not_tree or "",
        share=not (is_random or not_rows),
        transform=runner.transform,
        recurrent=recurrent,
        own_attention_is_fast=not (trial.has_window or "eager" in own_attention(model)),
        router=router,
        outputs=alone.states.shape[1] if runner.transform is None else runner.transform.vocab_size,
        device=alone.states.device,
        dtype=alone.states.dtype,
    )


def _state(model: Any, adapters: list[Any]) -> tuple[Any, ...]:
    """What the trial's outcome rests on: layers, hooks, adapters, flags and rates of dropout."""
    # One flat tuple, since this runs in every step, and is hashed and compared there.
    facts: list[object] = [
        x for x in vars(model.config.get_text_config()).values() if type(x) is bool
    ]
    for module in _layers.modules(model):
        own = module.__dict__
        facts.append(type(module))
        facts += [x for x in own.values() if type(x) is bool or type(x) is float]
        before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
        if before or after or "forward" in own:
            # By name, since a TRL trainer adds the same hook to the embedding in every step.
            added = *before.values(), *after.values(), own.get("forward")
            facts.append(frozenset(getattr(x, "__qualname__", type(x)) for x in added))
        if "_active_adapter" in own:
            facts.append(str(own["_active_adapter"]))
    return *facts, own_attention(model), model.dtype, *map(type, adapters)


@dataclass
class _Memory:
    layouts: dict[object, Layout] = dataclasses.field(default_factory=dict)
    warnings: set[str] = dataclasses.field(default_factory=set)

    def keep(self, state: object, layout: Layout) -> None:
        self.layouts = dict([*self.layouts.items(), (state, layout)][-_STATES_KEPT:])


_MEMORIES: "weakref.WeakKeyDictionary[nn.Module, _Memory]" = weakref.WeakKeyDictionary()
_STATES_KEPT = 8  # a trainer goes back and forth between modes and adapters


def warnings_given(model: Any) -> set[str]:
    """What has been said about this model, so that it is said once. The caller adds to it."""
    return _MEMORIES.setdefault(model, _Memory()).warnings


def warn_once(model: Any, note: str, stacklevel: int = 1) -> None:
    """For what costs speed and nothing else. `note` goes on from "this model"."""
    if note not in warnings_given(model):
        message = f"policyhead: this {type(model).__name__} {note}. This costs only speed"
        warnings.warn(message, stacklevel=stacklevel + 1)
        warnings_given(model).add(note)


def _fallback_note(layout: Layout) -> list[str]:
    how = "in padded rows" if layout.kind == "rows" else "one rollout at a time"
    return [] if layout.kind == "tree" else [f"runs {how}, not as a prefix tree: {layout.reason}"]


def layout_of(wrapper: Any, model: Any, group: "collectives.ProcessGroup | None") -> Layout:
    """The same on every rank of `group`."""
    head, adapters = _layers.head_of(model), adapters_of(wrapper)
    of_head = id(head), *head._forward_hooks, *_model.numbers(model), RouterLoss.asked_for(model)
    memory, state = (
        _MEMORIES.setdefault(model, _Memory()),
        (_state(model, adapters), wrapper.device, of_head),
    )
    if not any(collectives.gather(state not in memory.layouts, group, wrapper.device)):
        return memory.layouts[state]
    notes = []
    try:
        transform = _probe.measure(model, head, _layers.linear_layers(head)[0])
        layout = _examine(Runner(wrapper, model, _PLAIN, transform), adapters)
    except UnsupportedModel as reason:
        notes.append(f"forms all its logits, which takes more time and memory: {reason}")
        layout = _examine(Runner(wrapper, model, _PLAIN, None), adapters)
    finally:
        _accumulation.reshard(wrapper)
    verdicts = collectives.gather(
        (_KINDS.index(layout.kind), not layout.share, layout.reason), group, wrapper.device
    )
    kind, apart, why = max(verdicts)
    layout = dataclasses.replace(layout, kind=_KINDS[kind], share=not apart, reason=why)
    if notes := _fallback_note(layout) + notes:
        warn_once(model, ". It also ".join(notes), stacklevel=5)
    memory.keep(state, layout)
    return layout


def for_both(student: Layout, teacher: Layout) -> Layout:
    """The student's layout, held back to what its teacher can run too."""
    both = dataclasses.replace(
        student,
        share=student.share and teacher.share,
        own_attention_is_fast=student.own_attention_is_fast and teacher.own_attention_is_fast,
    )
    if _KINDS.index(teacher.kind) <= _KINDS.index(student.kind):
        return both
    return dataclasses.replace(both, kind=teacher.kind, reason=f"for its teacher, {teacher.reason}")


def layout_of_backbone(call: Any, model: Any) -> Layout:
    """For use inside the model's own forward, where `call` runs its backbone."""
    backbone, adapters = model.base_model, adapters_of(model)
    memory, state = (
        _MEMORIES.setdefault(backbone, _Memory()),
        (_state(backbone, adapters), call.device),
    )
    if state not in memory.layouts:
        memory.keep(state, _examine(Runner(call, backbone, _PLAIN, None), adapters))
    return memory.layouts[state]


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
        if rope or most is None:
            return cls(None, None, False)
        words = _layers.token_embedding(model)
        sizes = {
            x.num_embeddings
            for x in _layers.modules(model)
            if isinstance(x, nn.Embedding) and x is not words
        }
        return cls(most if sizes & {most, most + 2} else None, None, False)

    def regime(self, length: int) -> int:
        """The shortest call that has the same frequencies as one of this length; 0 for the usual.

        Rollouts may be in one pass only if this is equal.
        """
        if self.rescaled_above is None or length <= self.rescaled_above:
            return 0
        return length if self.per_length else self.rescaled_above + 1
