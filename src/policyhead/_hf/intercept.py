"""Runs a caller's function in place of the head's forward, where every wrapper has gathered it.

FSDP2 and ZeRO-3 gather a module's weights for the backward when its output gets a gradient, and
FSDP2 may round that output to 16 bits. So the head returns one row of stand-in logits, and the
function's results go around the rest of the model. Two autograd nodes make the stand-in's backward
run before the results'.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from policyhead._head.records import Compute, Head
from policyhead._hf import adapters, outputs, overrides
from policyhead._hf.head import forward_slot, is_cut_by_transformers
from policyhead._hf.transform import LogitTransform, UnsupportedModel, probe_logits
from policyhead._runtime import checks
from policyhead._runtime.leaves import leaves
from policyhead._runtime.torch_modes import eager

Fn = Callable[[Tensor, Head], Any]
_BUSY = (
    "the model or its head was called while the function passed as policyhead= was running. Score "
    "a reference before that call"
)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, *results: Tensor) -> Tensor:
        return stand_in.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        grad.clone()  # under tensor parallelism, a gather stays pending until its result is read
        return (None,) * len(ctx.needs_input_grad)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # an unused entropy must not cost a backward
        ctx.zeros = torch.zeros_like(stand_in)
        return tuple(result.clone() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.zeros, *grads


def _vocabulary_of(layer: nn.Linear) -> int:
    """PEFT's copy of a head that it ties to the embedding declares its sizes in the wrong order."""
    shape = getattr(layer._parameters.get("weight"), "shape", None)
    is_swapped = shape == (layer.in_features, layer.out_features)
    return layer.in_features if is_swapped else layer.out_features


def head_from(
    layer: nn.Linear,
    transform: LogitTransform,
    compute: Compute | None = None,
    tensor_parallel: bool = False,
) -> Head:
    """The `Head` that gives the model's logits. Call it where the layer's weights are whole."""
    weight: Any
    weight, adapter = adapters.operands_of(layer)
    if len(weight) != (rows := _vocabulary_of(layer)):
        raise UnsupportedModel(
            f"its head's weight has {len(weight)} of {rows} rows inside the "
            "head's own call. Call a sharded model through its outermost wrapper"
        )
    group = None
    if tensor_parallel and checks.is_dtensor(weight):
        if weight.device_mesh.ndim != 1 or not weight.placements[0].is_shard(0):
            raise UnsupportedModel(
                f"its head is placed as {tuple(weight.placements)}; make it column-wise "
                "parallel, over a mesh of one dimension"
            )
        group = weight.device_mesh.get_group()
    scale, softcap, vocab = transform
    return Head(
        weight,
        bias=adapters.base_of(layer).bias,
        logit_scale=scale,
        softcap=softcap,
        vocab_size=vocab if vocab < rows else None,
        group=group,
        adapter=adapter,
        _compute=compute,
    )


class HeadInterceptor:
    """One forward's worth of state. Making one puts it in the place of these layers' forwards."""

    def __init__(
        self,
        holder: overrides.Overrides,
        layers: list[nn.Linear],
        fn: Fn,
        transform: LogitTransform,
        compute: Compute | None,
    ) -> None:
        self.fn, self.transform, self.compute = fn, transform, compute
        self.tensor_parallel, self.running = any(map(is_cut_by_transformers, layers)), False
        self._results: list[Any] = []
        self._fork: object = None
        for layer in layers:
            member = overrides.redirect(forward_slot(layer))
            if any(outer.func.__self__.running for outer in overrides.current(layer, member)):
                raise RuntimeError(_BUSY)
            holder.set(layer, member, functools.partial(self._instead, layer))

    @eager
    def _instead(self, layer: nn.Linear, own_forward: object, hidden: Any) -> Tensor:
        if self.running:
            raise RuntimeError(_BUSY)
        # FSDP's storage is a DTensor too, but only tensor parallelism makes the input one.
        mesh = hidden.device_mesh if checks.is_dtensor(hidden) else None
        if mesh is not None:
            from torch.distributed.tensor import DTensor, Replicate

            self.tensor_parallel, everywhere = True, [Replicate()] * mesh.ndim
            hidden = hidden.redistribute(placements=everywhere).to_local()
        self.running = True
        result = self.fn(
            hidden, head_from(layer, self.transform, self.compute, self.tensor_parallel)
        )
        self.running = False
        outputs.check(result)
        self._results.append(result)
        logits = probe_logits(_vocabulary_of(layer), hidden.device)
        stand_in = _Fork.apply(logits, *outputs.tensors(result))
        self._fork = stand_in.grad_fn
        return stand_in if mesh is None else DTensor.from_local(stand_in, mesh, everywhere)

    def release(self) -> None:
        """Let go of the function, whose closure holds the pass's tensors and often our holder."""
        self.fn = lambda *_: None

    def collect(self, stand_in: Any, expected: LogitTransform | None) -> Any:
        """`fn`'s result, given what has become of the head's output, and what should have."""
        if len(self._results) != 1:
            raise UnsupportedModel(
                f"its forward called its head {len(self._results)} times, not once"
            )
        if checks.is_dtensor(stand_in):
            stand_in = stand_in.full_tensor()
        if self.tensor_parallel:
            stand_in = stand_in.clone()  # a gather stays pending until its result is read
        left_in_shards = self.tensor_parallel and stand_in.shape[-1] < self.transform.vocab_size
        if expected is not None and not left_in_shards:
            expected.confirm(stand_in)  # a host sync
            if leaves([stand_in], stops=[self._fork]):  # whose value may be neutral for now
                raise UnsupportedModel("a trained tensor acts on its logits after its head")
        result, self._fork = self._results.pop(), None
        tensors = outputs.tensors(result)
        return outputs.with_tensors(result, _Join.apply(stand_in, *tensors)) if tensors else result
