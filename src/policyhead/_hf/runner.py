"""Owns a model for the length of a step, and runs its passes. The model need not be patched."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import Compute, Head
from policyhead._hf import (
    adapters,
    attention,
    foreign,
    overrides,
    parallel,
    wrappers,
)
from policyhead._hf.attention import TREE_ATTENTION, Attention
from policyhead._hf.forwards import Forwards, offloading_only_graphs, offloads_activations
from policyhead._hf.head import head_of, linear_layers
from policyhead._hf.intercept import HeadInterceptor
from policyhead._hf.layout import Layout
from policyhead._hf.recurrent import FollowingTrees
from policyhead._hf.transform import UnsupportedModel
from policyhead._packing import attention as trees
from policyhead._packing import packs
from policyhead._packing.packs import Pack
from policyhead._runtime import undo
from policyhead._runtime.operands import upload

# Takes `[rows, width, H]` hidden states and the head, or logits and None.
Fn = Callable[[Tensor, Head | None], Any]

_TRAINING = overrides.constant("training", when_compiled=False)
# With this flag, a 4-bit layer of bitsandbytes that runs in eval mode on a CPU repacks its weight
# for good, for a kernel that has no backward.
REPACKS = "support_avx512bf16_for_cpu"
_REPACKS = overrides.constant(REPACKS, when_compiled=False)
_owners: dict[int, int] = {}  # from the id of each backbone that is in use, to its thread's


class ForeignCodeChanged(RuntimeError):
    """Foreign code has done something to a pass that it did not do in the trial."""

    def __init__(self, model: Any, what: str) -> None:
        super().__init__(
            f"{what}, which it did not do when this {type(model).__name__} was first tried. The "
            "pass was dropped. From the next call on, nothing is shared"
        )
        self.model, self.what = model, what


def claim(model: Any) -> None:
    """Keep other threads' steps off the model until the block ends. Their plain calls may go on."""
    key, me = id(model.base_model), threading.get_ident()
    if _owners.get(key) != me:
        undo.on_exit(lambda: _owners.get(key) == me and _owners.pop(key))
        if _owners.setdefault(key, me) != me:
            raise RuntimeError(
                f"policyhead is running this {type(model).__name__} in another thread. Wait for "
                "that call to end, or give each thread a model of its own"
            )


def refuse_repacked(wrapper: Any) -> None:
    """No gradient would pass such a layer, and bitsandbytes cannot undo the repacking exactly."""
    for module in wrappers.modules(wrapper):
        if module.__dict__.get(REPACKS):
            state = getattr(module.weight, "quant_state", None)
            if getattr(state, "packing_format_for_cpu", False):
                raise ValueError(
                    "bitsandbytes has repacked this model's 4-bit weights for a CPU kernel that "
                    "has no backward, as it does at a plain call or `generate` in eval mode. Load "
                    "the model again, and make such calls in train mode or with `policyhead.sample`"
                )


def ordinary_ids(model: Any, count: int) -> Tensor:
    """Not the lowest. One may be padding, whose embedding of 0 some norms turn into NaN."""
    size = wrappers.token_embedding(model).num_embeddings
    return (torch.arange(count, device="cpu") * 7 + 11) % size


class Runner:
    """Makes every temporary change to a model once, in `hold`, and takes them all back.

    That must last through the backward, in which checkpointing runs the layers again, and belongs
    inside an `undo.restoring` function. `docs/architecture.md` lists what it changes.

    Args:
        wrapper: what to call: the model in its wrappers, or a backbone's own forward.
        model: the `PreTrainedModel`, or the backbone, that this runs.
        layout: what is known of it.
        compute: for the head, attention and the fused layers.
        device: where the ids go. None means where the model computes.
        evaluating: run it in eval mode, whatever mode it is in.
        forwards: for its layers. None leaves them as they are.
    """

    def __init__(
        self,
        wrapper: Any,
        model: Any,
        layout: Layout,
        compute: Compute,
        *,
        device: torch.device | None = None,
        evaluating: bool = False,
        forwards: Forwards | None = None,
    ) -> None:
        self.wrapper, self.model, self.layout, self.compute = wrapper, model, layout, compute
        self.device = device or parallel.device_of(wrapper)
        self.overrides = overrides.Overrides()
        is_module = isinstance(wrapper, torch.nn.Module)
        self._modules = modules = wrappers.modules(wrapper if is_module else model)
        self._configs = attention.configs_in(modules)
        self._trees = FollowingTrees(modules if layout.recurrent else [])
        self._is_activated = any(map(adapters.is_activated, adapters.configs_of(modules)))
        self.has_foreign_code = bool(foreign.code_in(modules))
        self._is_watched = layout.is_tried and layout.kind != "alone" and self.has_foreign_code
        self._watcher: foreign.Watcher | None = None
        # What a foreign forward does to the logits is confirmed in every pass.
        self._confirms = not layout.is_tried or any(
            map(foreign.has_foreign_forward, wrappers.nested(wrapper if is_module else model))
        )
        self.may_change = self._is_watched or self._confirms  # and raise `ForeignCodeChanged`
        self._layers = [] if layout.transform is None else linear_layers(head_of(model))
        self.forwards = forwards
        on_cpu = self.device.type == "cpu"
        for module in modules:
            if on_cpu and module.__dict__.get(REPACKS):
                self.overrides.set(module, _REPACKS, False)
            if evaluating and module.training:
                self.overrides.set(module, _TRAINING, False)
            if "forward" in module.__dict__ and offloads_activations(module):
                self.overrides.set(module, overrides.redirect("forward"), offloading_only_graphs)
        if forwards is not None:
            forwards.add_to(self.overrides, model, modules)
        self.fusion = None if forwards is None else forwards.fusion

    def hold(self) -> "Runner":
        """Own the model, and make the changes, until the present `undo.block` ends."""
        claim(self.model)
        undo.on_exit(self.remove)
        self.install()
        return self

    def install(self) -> None:
        """Make the changes. A caller whose backward comes after the block makes them again."""
        self.overrides.install()
        self._trees.install()

    def remove(self) -> None:
        self._trees.remove()
        self.overrides.remove()
        if self.forwards is not None:
            self.forwards.release()

    def tokens_of(self, pack: Pack) -> dict[str, Any]:
        """The model's keywords for a pack."""
        ids = upload(pack.ids, self.device)
        if pack.tree is None:
            return {"input_ids": ids}
        return {
            "input_ids": ids,
            "position_ids": upload(pack.tree.positions.long()[None], self.device),
            # Without a mask, transformers waits for the device to look for packed sequences.
            "attention_mask": torch.ones_like(ids),
            "policyhead_tree": pack.tree,
            "policyhead_backend": self.compute.backend,
        }

    def empty_pack(self) -> Pack:
        """Two tokens of no rollout, since some models take one for a step of generation."""
        entries = packs.entries_of(ordinary_ids(self.model, 2), [0], [2], [2])
        return packs.as_rows([entries])._replace(entries=[])

    def run(
        self,
        pack: Pack,
        fn: Fn = lambda states, _: states,
        *,
        routers: bool = False,
        tree_attention: Attention = TREE_ATTENTION,
        **keywords: Any,
    ) -> tuple[Any, Any]:
        """Make one forward pass, and return `fn`'s result and the model's output.

        The default `fn` gives the states themselves. The pass's backward belongs in the same
        `undo.block`.
        """
        inputs = self.tokens_of(pack) | keywords | {"use_cache": False, "return_dict": True}
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = routers
        if self._is_activated:
            undo.on_exit(lambda: adapters.drop_row_hooks(self._modules))
        width, transform = pack.ids.shape[1], self.layout.transform

        def on_own_tokens(states: Tensor, head: Head | None) -> Any:
            torch.clear_autocast_cache()  # which Accelerate's own autocast has filled all the same
            if self._watcher is not None:
                self._watcher.end_with(states)
            # Prompt tuning puts tokens of its own in front.
            return fn(states if states.shape[1] == width else states[:, -width:], head)

        # The caller's autocast spans the whole step, and would keep a 16-bit copy of every weight.
        was_enabled = torch.is_autocast_cache_enabled()
        with undo.block():
            undo.on_exit(lambda: torch.set_autocast_cache_enabled(was_enabled))
            torch.set_autocast_cache_enabled(False)
            if transform is None:
                outputs = self.call(inputs, tree_attention)
                return on_own_tokens(outputs[0], None), outputs
            head = HeadInterceptor(
                self.overrides, self._layers, on_own_tokens, transform, self.compute
            )
            undo.on_exit(head.release)
            outputs = self.call(inputs, tree_attention)
        try:
            return head.collect(outputs.logits, transform if self._confirms else None), outputs
        except UnsupportedModel as reason:
            if not self.layout.is_tried:
                raise
            raise ForeignCodeChanged(self.model, "its forward changes its logits") from reason

    def call(self, inputs: dict[str, Any], tree_attention: Attention = TREE_ATTENTION) -> Any:
        """The model's output for these keywords, once it is sure that they had their effect."""
        wrapper, on_tree = self.wrapper, "policyhead_tree" in inputs
        if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel):
            # Without a graph, DDP would still wait for the other ranks, to broadcast buffers.
            wrapper = wrapper if torch.is_grad_enabled() else wrapper.module
        self._choose_attention(tree_attention if on_tree else None)
        watcher = self._watcher = foreign.Watcher() if self._is_watched else None
        before = trees.reads()
        with undo.block(), watcher or contextlib.nullcontext():
            self.overrides.calling()
            outputs = wrapper(**inputs)
            if watcher is not None:
                watcher.end_with(outputs[0])
        self._confirm(trees.reads() - before if on_tree else None, watcher)
        return outputs

    def _choose_attention(self, choice: Attention | None) -> None:
        """Rows need the model's own attention, so this alone may change from pass to pass."""
        if choice is not None:
            choice.register()
        for config in self._configs:
            self.overrides.set(config, attention.CHOICE, choice and choice.name)

    def _confirm(self, reads: int | None, watcher: foreign.Watcher | None) -> None:
        layout = self.layout
        if reads is not None and reads < layout.tree_layers:
            raise RuntimeError(
                f"only {reads} of this {type(self.model).__name__}'s {layout.tree_layers} layers "
                "that mix tokens followed the prefix tree, so the pass was dropped. Something has "
                "replaced their attention since the model was tried"
            )
        if watcher is not None and (unforeseen := watcher.effects - layout.effects):
            file, line, _ = min(unforeseen)
            raise ForeignCodeChanged(self.model, f"the code at {file}:{line} changes its states")
