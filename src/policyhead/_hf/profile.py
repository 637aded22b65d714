"""All that is known of one model, found when first needed and kept until the model changes."""

import dataclasses
import itertools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from policyhead._backends import interface as backends
from policyhead._head.records import Compute
from policyhead._hf import adapters, foreign, fusion_trial, parallel, trial, wrappers
from policyhead._hf.attention import own_attention
from policyhead._hf.fusion import Reach
from policyhead._hf.head import head_of, linear_layers
from policyhead._hf.layout import Layout
from policyhead._hf.overrides import own_class
from policyhead._hf.router import RouterLoss
from policyhead._hf.runner import claim
from policyhead._hf.transform import LogitTransform, UnsupportedModel, measure
from policyhead._packing.plan import KINDS
from policyhead._runtime import checks, collectives, undo
from policyhead._runtime.torch_modes import autocast_in_force

T = TypeVar("T")
_STATES_KEPT = 16  # a trainer goes back and forth between modes and adapters
_FINDINGS_KEPT = 8 * _STATES_KEPT
Measure = Callable[[Any, nn.Module, nn.Linear], LogitTransform]
_PROFILES: "weakref.WeakKeyDictionary[nn.Module, Profile]" = weakref.WeakKeyDictionary()


@dataclass
class Measured:
    """A model's transform of its logits. A weightless copy gave it, so a real call confirms it."""

    transform: LogitTransform
    is_confirmed: bool = False


def _head_state(model: Any) -> tuple[Any, ...]:
    """Wherever a model keeps its scale and its soft cap, they are among these numbers."""
    head = head_of(model)
    holders = model, model.config, getattr(model.config, "text_config", model.config)
    numbers = (item for x in holders for item in vars(x).items() if type(item[1]) in (int, float))
    forwards = own_class(model).forward, foreign.name_of(vars(model).get("forward"))
    return id(head), *head._forward_hooks, *numbers, *forwards


def _state(model: Any, modules: list[Any]) -> tuple[Any, ...]:
    """What the trial's outcome rests on: layers, hooks, adapters, flags and rates of dropout."""
    # One flat tuple, since this runs in every step, and is hashed and compared there.
    facts: list[object] = [
        x for x in vars(model.config.get_text_config()).values() if type(x) is bool
    ]
    tables: list[dict[str, Any]] = [x.__dict__ for x in modules]
    values = list(itertools.chain.from_iterable(map(dict.values, tables)))
    facts += map(own_class, modules)
    facts += itertools.compress(values, map({bool, float}.__contains__, map(type, values)))
    for number, own in enumerate(tables):
        before, after = own["_forward_pre_hooks"], own["_forward_hooks"]
        if before or after or "forward" in own:
            added = *before.values(), *after.values(), own.get("forward")
            facts += number, frozenset(map(foreign.name_of, added))
        if own["_backward_hooks"] or own["_backward_pre_hooks"]:
            facts += number, foreign.hook_on_gradients([modules[number]])
        if "_active_adapter" in own:
            facts.append(str(own["_active_adapter"]))
    return *facts, own_attention(model), model.dtype


def _why_logits_are_needed(wrapper: Any, model: Any) -> str:
    """Around the model, a hook would be handed the stand-in that takes the logits' place."""
    try:
        linear_layers(head_of(model))
    except UnsupportedModel as reason:
        return str(reason)
    hook = next(filter(None, map(foreign.hook_on_output, wrappers.nested(wrapper))), None)
    return "" if hook is None else f"a hook on the model, {hook}, needs its logits"


class Profile:
    """Get one from `Profile.of`. It holds its model weakly, and is not copied with it."""

    def __init__(self, model: Any) -> None:
        self._model: Callable[[], Any] = weakref.ref(model)
        self._measured: dict[object, Measured] = {}
        self._layouts: dict[object, Layout] = {}
        self._distrusted: dict[frozenset[str], str] = {}  # by the names of its foreign code
        self._findings: dict[object, Any] = {}
        self._notes: set[str] = set()
        # Of the default budget. It falls whenever a step runs out of memory all the same.
        self.share_of_memory = 1.0

    @classmethod
    def of(cls, model: Any) -> "Profile":
        return _PROFILES.get(model) or _PROFILES.setdefault(model, cls(model))

    def head(self, how: Measure = measure) -> tuple[list[nn.Linear], Measured]:
        """The layers of which the head runs one, and what becomes of their output.

        It is asked for each call, since PEFT, resizing and wrappers change a head at any time.

        Raises:
            UnsupportedModel: if a `Head` cannot describe the model's logits.
        """
        model = self._model()
        layers = linear_layers(head := head_of(model))
        state = _head_state(model), layers[0].out_features, how
        if (found := self._measured.get(state)) is None:
            found = Measured(how(model, head, layers[0]))
            self._measured = _with_newest(self._measured, state, found)
        return layers, found

    def layout(
        self, wrapper: Any, group: "collectives.ProcessGroup | None", evaluating: bool = False
    ) -> Layout:
        """For calls of the whole model through `wrapper`. It is the same on every rank of `group`.

        A sharded model is tried through its wrapper, so all its ranks must ask at once.
        """
        model, device = self._model(), parallel.device_of(wrapper)
        needs_logits = _why_logits_are_needed(wrapper, model)

        def find(distrusted: str) -> Layout:
            undo.on_exit(lambda: parallel.reshard(wrapper))
            undo.on_failure(lambda: parallel.end_forward(wrapper))
            subject = trial.Subject(
                wrapper, model, device, evaluating, distrusted=distrusted, group=group,
                adapters=adapters.configs_of(wrappers.modules(wrapper)),
            )  # fmt: skip
            # The ranks' passes must be alike, so none may try the head unless all can.
            reason = collectives.any_reason(needs_logits or distrusted, group, device)
            if not reason:
                try:
                    return trial.examine(subject, self.head()[1].transform)
                except UnsupportedModel as error:
                    reason = str(error)
            return dataclasses.replace(trial.examine(subject, None), why_logits=reason)

        own: Any = _head_state(model), RouterLoss.asked_for(model), needs_logits, evaluating
        own += device, autocast_in_force(device)
        return self._layout(wrappers.modules(wrapper), own, find, group, device)

    def layout_of_backbone(self, forward: Any, device: torch.device) -> Layout:
        """For use inside the model's own forward, where `forward` runs its backbone."""
        model = self._model()

        def find(distrusted: str) -> Layout:
            subject = trial.Subject(
                forward, model.base_model, device, distrusted=distrusted, is_backbone=True,
                adapters=adapters.configs_of(wrappers.modules(model)),
            )  # fmt: skip
            return trial.examine(subject, None)

        return self._layout(wrappers.modules(model), ("backbone", device), find, None, device)

    @undo.restoring
    def _layout(
        self,
        modules: list[Any],
        rest_of_state: object,
        find: Callable[[str], Layout],
        group: "collectives.ProcessGroup | None",
        device: torch.device,
    ) -> Layout:
        claim(model := self._model())
        distrusted = self._distrusted.get(self._foreign_code(), "") if self._distrusted else ""
        state = _state(model, modules), *map(type, adapters.configs_of(modules))
        key = state, rest_of_state, distrusted
        if any(collectives.gather(key not in self._layouts, group, device)):
            layout = find(distrusted)
            mine = KINDS.index(layout.kind), not layout.share, layout.reason
            kind, apart, reason = max(collectives.gather(mine, group, device))
            layout = dataclasses.replace(layout, kind=KINDS[kind], share=not apart, reason=reason)
            self._layouts = _with_newest(self._layouts, key, layout)
        return self._layouts[key]

    def finding(
        self,
        layout: Layout,
        question: object,
        find: Callable[[], T],
        group: "collectives.ProcessGroup | None",
    ) -> T:
        """What `find` gives, such as the sampler's trial, kept for as long as this layout is."""
        key = id(layout), question
        if any(collectives.gather(key not in self._findings, group, layout.device)):
            # With the layout, so that no other can take its id.
            self._findings = _with_newest(self._findings, key, (find(), layout), _FINDINGS_KEPT)
        return self._findings[key][0]

    @undo.restoring
    def reach(
        self,
        wrapper: Any,
        layout: Layout,
        compute: Compute,
        group: "collectives.ProcessGroup | None",
    ) -> dict[type, Reach] | None:
        """How far its layers can be fused, if at all. `wrapper` is as for a `Runner`."""
        model, is_whole = self._model(), isinstance(wrapper, nn.Module)
        device = parallel.device_of(wrapper) if is_whole else layout.device
        if not backends.runs_triton(compute.backend, device, model.dtype):
            return None

        def find() -> dict[type, Reach] | str:
            if not is_whole:
                return fusion_trial.examine(wrapper, model.base_model, layout, compute, device)
            undo.on_exit(lambda: parallel.reshard(wrapper))
            undo.on_exit(lambda: parallel.end_forward(wrapper))
            return fusion_trial.examine(wrapper, model, layout, compute, device)

        if isinstance(found := self.finding(layout, "reach", find, group), str):
            self.warn_once(f"runs its own layers in place of fused ones: {found}")
            return None
        return found

    def _foreign_code(self) -> frozenset[str]:
        return foreign.code_in(wrappers.modules(self._model()))

    def distrust(self, reason: str) -> None:
        """While the model has its present foreign code, run each rollout alone, to its logits."""
        self._distrusted[self._foreign_code()] = reason

    def warn_once(self, note: str) -> None:
        """For what costs speed and nothing else. `note` goes on from "this model"."""
        if note not in self._notes:
            message = (
                f"policyhead: this {type(self._model()).__name__} {note}. This costs only speed"
            )
            warnings.warn(message, stacklevel=checks.level_of_caller())
            self._notes.add(note)

    def warn_if_slow(self, layout: Layout) -> None:
        how = "in padded rows" if layout.kind == "rows" else "one rollout at a time"
        notes = [f"runs {how}, not as a prefix tree: {layout.reason}"] * (layout.kind != "tree")
        if layout.why_logits:
            cost = "forms all its logits, which takes more time and memory"
            notes.append(f"{cost}: {layout.why_logits}")
        if notes:
            self.warn_once(". It also ".join(notes))


def _with_newest(
    known: dict[object, Any], key: object, value: Any, most: int = _STATES_KEPT
) -> dict[object, Any]:
    return dict([*known.items(), (key, value)][-most:])
