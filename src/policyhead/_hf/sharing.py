"""Shares prefixes within one padded or packed call that somebody else's trainer makes.

The backbone runs the call's sequences as a tree, and its hidden states are then put back where the
caller expects them. So whatever comes after the backbone sees no difference, but for zeros under
the padding.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.records import Compute, checked_compute
from policyhead._hf import adapters, outputs, overrides, parallel
from policyhead._hf.forwards import Forwards
from policyhead._hf.fusion import Fusion
from policyhead._hf.layout import Layout, dropout_note
from policyhead._hf.profile import Profile
from policyhead._hf.runner import ForeignCodeChanged, Runner
from policyhead._hf.wrappers import is_set, modules
from policyhead._packing import packs
from policyhead._packing.packs import Pack, Trie
from policyhead._packing.plan import PADDING_REPAID
from policyhead._packing.take_rows import take_rows
from policyhead._runtime import undo
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import around_a_model, compiled_as_before

Forward = Callable[..., Any]
# Gets the tokens of a call, padding included, and those that were run.
Report = Callable[[int, int], None]
_READ = ("input_ids", "attention_mask", "position_ids")
# What a packed call says again of its positions, for FlashAttention and for recurrent layers.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_HARMLESS = ("return_dict", "output_router_logits", "logits_to_keep")
# Gemma 4's backbone would cut the tree to `logits_to_keep`. The head cuts the caller's rows anyway.
_OF_ROWS = (*_BOUNDS, "logits_to_keep")


class Unshareable(ValueError):
    """A call cannot be run as a tree with the same result."""


def _sequences(
    inputs: dict[str, Any], layout: Layout, read: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Where each sequence starts in the flattened ids, and its length. This reads the device."""
    if given := [
        name
        for name, x in inputs.items()
        if name not in (*_READ, *_BOUNDS, *_HARMLESS) and is_set(x)
    ]:
        raise Unshareable(f"its calls have {', '.join(given)}")
    ids, mask, own = (inputs.get(name) for name in _READ)
    if ids is None or any(x is not None and x.dim() != 2 for x in (mask, own)):
        raise Unshareable("its calls have a mask or positions of more than two axes")
    columns = torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
    places = columns if own is None else own.cpu().expand(ids.shape)
    real = (
        torch.ones(ids.shape, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    )
    if read is not None and (read.cpu() & ~real[:, : read.shape[1]]).any():
        raise Unshareable("its labels score tokens from under the padding")
    # As in transformers, positions that start again mark packed sequences only without a mask.
    is_first = (places == 0) | (columns == 0) if mask is None else real & (real.cumsum(1) == 1)
    tokens = real.flatten().nonzero()[:, 0]
    starts = is_first.flatten().nonzero()[:, 0]
    lengths = torch.searchsorted(tokens, starts).diff(append=packs.integers([len(tokens)]))
    if not torch.equal(packs.ranges(starts, lengths), tokens):
        raise Unshareable("its attention masks have gaps")
    bounds = inputs.get("cu_seq_lens_q")  # which may end in empty sequences
    if bounds is not None and sorted(set(bounds.tolist()))[:-1] != starts.tolist():
        raise Unshareable("its cu_seq_lens_q and its position_ids disagree")
    # Left padding without positions shifts them, which changes nothing under rotary embeddings.
    offsets = places.flatten()[starts] if own is None else starts * 0
    if not torch.equal(packs.ranges(offsets, lengths), places.flatten()[tokens]):
        raise Unshareable("its sequences' positions do not count from 0")
    # Positions make up for left padding, unless a recurrent layer reads it.
    is_read = mask is not None and (own is None or layout.recurrent)
    on_the_left = is_read and bool((starts % ids.shape[1]).any())
    if reason := layout.why_padding_matters(int(places.max()) + 1, on_the_left):
        raise Unshareable(reason)
    return starts, lengths


class _Shared(NamedTuple):
    pack: Pack
    places: Tensor  # of `pack.scored` in the caller's flattened ids


def _tree(ids: Tensor, starts: Tensor, lengths: Tensor, share: bool) -> _Shared | None:
    """None if it would save nothing."""
    if not len(starts):
        return None
    flat = ids.flatten().cpu()
    entries = packs.entries_of(flat, starts.tolist(), lengths.tolist(), [0] * len(starts))
    pack = packs.as_tree(Trie.of(entries, share))
    if ids.numel() <= pack.ids.numel() * (1 + PADDING_REPAID):
        return None
    order = packs.integers(entry.owner for entry in pack.entries)
    return _Shared(pack, packs.ranges(starts[order], lengths[order]))


def _put_back(states: Tensor, shared: _Shared, size: int, backend: str) -> Tensor:
    taken = take_rows(states, shared.pack.scored, backend)
    zeros = taken.new_zeros(size, taken.shape[1])
    return zeros.index_copy_(0, upload(shared.places, taken.device), taken)


def _return_for_backward(runner: Runner, output: Any) -> None:
    """Checkpointing runs the layers again in a backward that is not ours to wrap."""

    def install(_: Tensor | None) -> None:
        # The engine calls this when the backward ends. If that raises, it only lets go of it.
        remove = functools.partial(runner.remove)
        weakref.finalize(remove, runner.remove)
        torch.autograd.Variable._execution_engine.queue_callback(remove)
        runner.install()

    for tensor in outputs.tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(install)


class Sharing:
    """For one causal model. It holds no model, so it can be copied and pickled with one.

    `is_sum` says that the caller's loss is a sum over its rows, which may then share dropout.
    """

    def __init__(
        self,
        share: bool = True,
        report: Report | None = None,
        warns: bool = True,
        is_sum: bool = False,
    ) -> None:
        self.share, self.report, self.warns, self.is_sum = share, report, warns, is_sum

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharing, (self.share,)

    def forward_for(self, model: Any, compute: Compute | None, read: Tensor | None) -> Forward:
        """A function of the backbone's own forward and its arguments.

        `read` flags the states that will be read, if that is known.
        """

        @around_a_model
        @undo.restoring
        def forward(own: Forward, /, *args: Any, **inputs: Any) -> Any:
            if model.base_model is model or len(args) > 1 or "policyhead_tree" in inputs:
                return compiled_as_before(own)(*args, **inputs)
            inputs |= dict(zip(["input_ids"], args, strict=False))
            try:
                return self._call(model, own, inputs, checked_compute(compute), read)
            except ForeignCodeChanged as error:
                Profile.of(model).distrust(error.what)
                if parallel.shards_gradients(model):  # its other ranks may have gone on
                    raise
            return self._call(model, own, inputs, checked_compute(compute), read)

        return forward

    def add_to(
        self,
        holder: overrides.Overrides,
        model: Any,
        compute: Compute | None,
        read: Tensor | None = None,
    ) -> None:
        """Share within the calls of the model's backbone that these overrides apply to."""
        forward = self.forward_for(model, compute, read)
        holder.set(model.base_model, overrides.redirect("forward"), forward)

    def _call(
        self,
        model: Any,
        own: Forward,
        inputs: dict[str, Any],
        compute: Compute,
        read: Tensor | None,
    ) -> Any:
        runner, shared = self._plan(model, own, inputs, compute, read)
        keywords = inputs | {"return_dict": True}
        if shared is not None:
            others = {name: x for name, x in keywords.items() if name not in _OF_ROWS}
            keywords = others | runner.tokens_of(shared.pack) | {"use_cache": False}
        with undo.block():
            output = runner.hold().call(keywords)
        _return_for_backward(runner, output)
        if shared is not None:
            shape = inputs["input_ids"].shape
            back = functools.partial(
                _put_back, shared=shared, size=shape.numel(), backend=compute.backend
            )
            output.last_hidden_state = back(output.last_hidden_state).unflatten(0, shape)
            if getattr(output, "router_logits", None):
                output.router_logits = tuple(map(back, output.router_logits))
        return output.to_tuple() if inputs.get("return_dict") is False else output

    def _plan(
        self,
        model: Any,
        own: Forward,
        inputs: dict[str, Any],
        compute: Compute,
        read: Tensor | None,
    ) -> tuple[Runner, _Shared | None]:
        profile, shared, ids = Profile.of(model), None, inputs.get("input_ids")
        device = parallel.device_of(model) if ids is None else ids.device
        reach, forward = None, compiled_as_before(own)
        if adapters.is_chosen_by_row(parts := modules(model)):  # so not even a trial can run now
            layout = Layout("alone", "its adapter treats each row in its own way")
            if not torch.is_grad_enabled():
                adapters.drop_replay_hooks(parts)
        else:  # whatever the inputs are, since a sharded model needs its trial on all ranks
            layout = profile.layout_of_backbone(own, device)
            if forward is own:  # or else the compiler does the fusing
                reach = profile.reach(own, layout, compute, None)
        try:
            if layout.kind != "tree":
                raise Unshareable(layout.reason)
            starts, lengths = _sequences(inputs, layout, read)
            if layout.has_dropout and self.share and not self.is_sum:
                profile.warn_once(dropout_note("the loss may compare rows, as DPO's does"))
            else:
                shared = _tree(inputs["input_ids"], starts, lengths, self.share)
        except Unshareable as reason:
            if self.warns:
                profile.warn_once(f"runs its batches as they come, with no sharing: {reason}")
        if shared is None:  # the caller's own rows, in which foreign code may do as it likes
            layout = Layout("alone")
        if self.report is not None and ids is not None and torch.is_grad_enabled():
            self.report(ids.numel(), (ids if shared is None else shared.pack.ids).numel())
        fused = None if reach is None else Forwards(Fusion(compute.backend, reach), None)
        runner = Runner(forward, model.base_model, layout, compute, device=device, forwards=fused)
        return runner, shared
