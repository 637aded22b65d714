"""Runs a caller's function in place of the head's forward, where every wrapper has gathered it."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from policyhead._head.records import Compute, Head
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager
from policyhead.integrations import _adapters, _finish, _hook_bridge, _layers, _outputs
from policyhead.integrations._finish import LogitTransform, UnsupportedModel

Fn = Callable[[Tensor, Head], Any]


def _outputs_of(layer: nn.Linear) -> int:
    """PEFT's copy of a head that it ties to the embedding declares its sizes in the wrong order."""
    shape = getattr(layer._parameters.get("weight"), "shape", None)
    is_swapped = shape == (layer.in_features, layer.out_features)
    return layer.in_features if is_swapped else layer.out_features


class HeadInterceptor:
    """One forward's worth of state."""

    is_head_call = True
    # `installed` binds this object as a method, and whoever inspects a method expects a name.
    __name__ = "forward"

    def __init__(self, fn: Fn, transform: LogitTransform, compute: Compute | None) -> None:
        self.fn, self.transform, self.compute = fn, transform, compute
        self.results: list[Any] = []
        self.tensor_parallel = self.running = False

    @contextlib.contextmanager
    def installed(self, layers: list[nn.Linear]) -> Iterator[None]:
        self.tensor_parallel = any(map(_layers.is_cut_by_transformers, layers))
        with contextlib.ExitStack() as stack:
            for layer in layers:
                ours = {_layers.forward_slot(layer): types.MethodType(self, layer)}
                stack.enter_context(_layers.replaced(layer, **ours))
            yield

    @eager
    def __call__(self, layer: nn.Linear, hidden: Any) -> Tensor:
        if self.running:
            raise RuntimeError(_layers.BUSY)
        # FSDP's storage is a DTensor too, but only tensor parallelism makes the input one.
        mesh = hidden.device_mesh if checks.is_dtensor(hidden) else None
        if mesh is not None:
            from torch.distributed.tensor import DTensor, Replicate

            self.tensor_parallel, everywhere = True, [Replicate()] * mesh.ndim
            hidden = hidden.redistribute(placements=everywhere).to_local()
        self.running = True
        result = self.fn(hidden, self._head(layer))
        self.running = False
        _outputs.check(result)
        self.results.append(result)
        stand_in = _hook_bridge.fork(
            _finish.probe_logits(_outputs_of(layer), hidden.device), result
        )
        return stand_in if mesh is None else DTensor.from_local(stand_in, mesh, everywhere)

    def _head(self, layer: nn.Linear) -> Head:
        weight: Any
        weight, adapter = _adapters.operands_of(layer)
        if len(weight) != (outputs := _outputs_of(layer)):
            raise UnsupportedModel(
                f"its head's weight has {len(weight)} of {outputs} rows inside the "
                "head's own call. Call a sharded model through its outermost wrapper"
            )
        group = None
        if self.tensor_parallel and checks.is_dtensor(weight):
            if weight.device_mesh.ndim != 1 or not weight.placements[0].is_shard(0):
                raise UnsupportedModel(
                    f"its head is placed as {tuple(weight.placements)}; make it column-wise "
                    "parallel, over a mesh of one dimension"
                )
            group = weight.device_mesh.get_group()
        scale, softcap, vocab = self.transform
        return Head(
            weight,
            bias=_adapters.base_of(layer).bias,
            logit_scale=scale,
            softcap=softcap,
            vocab_size=vocab if vocab < outputs else None,
            group=group,
            adapter=adapter,
            _compute=self.compute,
        )

    @eager
    def collect(self, stand_in: Any, expected: LogitTransform | None) -> Any:
        """`fn`'s result, given what has become of the head's output, and what should have."""
        if len(self.results) != 1:
            raise UnsupportedModel(
                f"its forward called its head {len(self.results)} times, not once"
            )
        if checks.is_dtensor(stand_in):
            stand_in = stand_in.full_tensor()
        if self.tensor_parallel:
            stand_in = stand_in.clone()  # a gather stays pending until its result is read
        left_in_shards = self.tensor_parallel and stand_in.shape[-1] < self.transform.vocab_size
        if expected is not None and not left_in_shards:
            expected.confirm(stand_in)  # a host sync
        return _hook_bridge.join(stand_in, self.results.pop())
