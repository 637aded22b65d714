"""Shares prefixes within one padded or packed call that somebody else's trainer makes.

The backbone runs the call's sequences as a tree, and its hidden states are then put back where the
caller expects them. So whatever comes after the backbone sees no difference, but for zeros under
the padding.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.records import Compute, checked_compute
from policyhead._packing import packs
from policyhead._packing.packs import Pack, Trie
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import eager
from policyhead.integrations import _layers, _layout
from policyhead.integrations._packed import Runner

# Gets the tokens of a call, padding included, and those that were run.
Report = Callable[[int, int], None]
_READ = ("input_ids", "attention_mask", "position_ids")
# What a packed call says again of its positions, for FlashAttention and for recurrent layers.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_HARMLESS = ("return_dict", "output_router_logits", "logits_to_keep")  # a backbone ignores the last


class Unshareable(ValueError):
    """A call cannot be run as a tree with the same result."""


class _Direct:
    """The backbone as a `Runner` calls it: past its hooks, which have run already."""

    def __init__(self, backbone: Any, forward: Callable[..., Any]) -> None:
        self.device, self._forward = backbone.device, forward

    def __call__(self, **inputs: Any) -> Any:
        return self._forward(**inputs)


def _sequences(
    inputs: dict[str, Any], positions: _layout.Positions, read: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Where each sequence starts in the flattened ids, and its length. This reads the device."""
    if given := [
        name
        for name, x in inputs.items()
        if name not in (*_READ, *_BOUNDS, *_HARMLESS) and _layers.is_set(x)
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
    offsets = places.flatten()[starts] if own is None and positions.table is None else starts * 0
    if not torch.equal(packs.ranges(offsets, lengths), places.flatten()[tokens]):
        raise Unshareable("its sequences' positions do not count from 0, and the model reads them")
    if positions.regime(int(places.max()) + 1):
        raise Unshareable("its calls are long enough to change the model's rotary frequencies")
    return starts, lengths


class _Shared(NamedTuple):
    pack: Pack
    places: Tensor  # of `pack.scored` in the caller's flattened ids
    runner: Runner


class _DuringBackward(torch.autograd.Function):
    """Checkpointing runs the layers again in a backward that is not ours to wrap."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, runner: Runner, stack: contextlib.ExitStack) -> Tensor:
        ctx.runner, ctx.stack = runner, stack
        return states.view_as(states)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.stack.enter_context(ctx.runner.on_trees())
        # The engine calls this when the backward ends. If that raises, it only lets go of it.
        callback = ctx.stack.close
        weakref.finalize(callback, ctx.stack.close)
        torch.autograd.Variable._execution_engine.queue_callback(callback)
        return grad, None, None


class Sharing:
    """For one causal model. It holds no model, so it can be copied and pickled with one."""

    def __init__(
        self, share: bool = True, report: Report | None = None, warns: bool = True
    ) -> None:
        self.share, self.report, self.warns = share, report, warns
        self._backward = contextlib.ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharing, (self.share,)

    def recover(self) -> None:
        """Give the model its own attention back, if a backward that raised has not yet done so.

        On a GPU, autograd's own thread may be the last to let go of such a backward.
        """
        self._backward.close()

    def forward_for(
        self, model: Any, compute: Compute | None, read: Tensor | None = None
    ) -> Callable[..., Any]:
        """A forward for the model's backbone. `read` flags the states that will be read."""
        backbone = model.base_model
        own = backbone.forward

        def forward(*args: Any, **inputs: Any) -> Any:
            if backbone is model or len(args) > 1:
                return own(*args, **inputs)
            inputs |= dict(zip(["input_ids"], args, strict=False))
            direct = _Direct(backbone, own)
            shared = self._plan(model, direct, inputs, checked_compute(compute), read)
            return own(**inputs) if shared is None else self._run(shared, inputs)

        return forward

    def installed(
        self, model: Any, compute: Compute | None, read: Tensor | None = None
    ) -> contextlib.AbstractContextManager[None]:
        return _layers.replaced(model.base_model, forward=self.forward_for(model, compute, read))

    @eager
    def _plan(
        self,
        model: Any,
        direct: _Direct,
        inputs: dict[str, Any],
        compute: Compute,
        read: Tensor | None,
    ) -> _Shared | None:
        self.recover()
        # First, since a sharded model needs its trial on all ranks, whatever their inputs are.
        layout = _layout.layout_of_backbone(direct, model)
        shared, ids = None, inputs.get("input_ids")
        try:
            if layout.kind != "tree":
                raise Unshareable(layout.reason)
            starts, lengths = _sequences(inputs, _layout.Positions.of(model), read)
            runner = Runner(direct, model.base_model, compute, None, layout.recurrent)
            shared = self._tree(inputs["input_ids"], starts, lengths, runner)
        except Unshareable as reason:
            if self.warns:
                _layout.warn_once(
                    model, f"runs its batches as they come, with no sharing: {reason}"
                )
        if self.report is not None and ids is not None and torch.is_grad_enabled():
            self.report(ids.numel(), (ids if shared is None else shared.pack.ids).numel())
        return shared

    def _tree(self, ids: Tensor, starts: Tensor, lengths: Tensor, runner: Runner) -> _Shared | None:
        if not len(starts):
            return None
        entries = packs.entries_of(
            ids.flatten().cpu(), starts.tolist(), lengths.tolist(), [0] * len(starts)
        )
        pack = packs.as_tree(Trie.of(entries, self.share))
        if ids.numel() <= pack.ids.numel() * (1 + _layout.PADDING_REPAID):
            return None
        order = packs.integers(entry.owner for entry in pack.entries)
        return _Shared(pack, packs.ranges(starts[order], lengths[order]), runner)

    def _run(self, shared: _Shared, inputs: dict[str, Any]) -> Any:
        (pack, places, runner), shape = shared, inputs["input_ids"].shape

        @eager
        def put_back(states: Tensor) -> Tensor:
            taken = packs.take_rows(states, pack.scored, runner.compute.backend)
            zeros = taken.new_zeros(shape.numel(), taken.shape[1])
            return zeros.index_copy_(0, upload(places, taken.device), taken)

        others = {name: x for name, x in inputs.items() if name not in _BOUNDS}
        with runner.on_trees():
            outputs = runner.wrapper(**others | runner.tokens_of(pack) | {"return_dict": True})
        states = eager(_DuringBackward.apply)(outputs.last_hidden_state, runner, self._backward)
        outputs.last_hidden_state = put_back(states).unflatten(0, shape)
        if getattr(outputs, "router_logits", None):
            outputs.router_logits = tuple(map(put_back, outputs.router_logits))
        return outputs.to_tuple() if inputs.get("return_dict") is False else outputs
