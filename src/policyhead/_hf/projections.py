"""Linear layers that take the same input, and their LoRA adapters, as one operation.

It keeps nothing for a frozen weight, and no 16-bit copy for the backward. A weight's gradient
leaves the matmul in the weight's own dtype. The adapters take two matmuls in all, in the dtype of
the activations, and are never merged into 16-bit weights, which would round a small update away.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from policyhead._backends.matmul import sums_in_fp32
from policyhead._hf import adapters, wrappers
from policyhead._hf.overrides import own_class
from policyhead._runtime import graphs
from policyhead._runtime.torch_modes import (
    autocast_dtype,
    autocast_in_force,
    first_order,
    without_autocast,
)

PLAIN_TENSORS = (Tensor, nn.Parameter)  # a DTensor, for one, must keep to its own operators
_FOUR_BITS = "bitsandbytes.nn.modules.Linear4bit.forward"


def _is_plain(layer: Any) -> bool:
    is_linear = own_class(layer).forward is nn.Linear.forward
    return is_linear and not layer._modules and wrappers.is_bare(layer)


def _is_in_four_bits(layer: Any) -> bool:
    return adapters.forward_of(layer) == _FOUR_BITS and wrappers.is_bare(layer)


def is_linear(layer: Any, four_bits: bool) -> bool:
    """Whether it is a linear layer, by itself or under plain LoRA, that we may run uncalled."""
    base = layer._modules.get("base_layer", layer)
    if not (_is_plain(base) or (four_bits and _is_in_four_bits(base))):
        return False
    if base is layer:
        return True
    if not (adapters.is_plain_lora(layer) and wrappers.is_bare(layer)):
        return False
    factors = (x for name in ("lora_A", "lora_B") for x in layer._modules[name]._modules.values())
    return all(map(_is_plain, factors))


def _has_lora(module: Any) -> bool:
    return module is not None and "lora_A" in module._modules and adapters.is_plain_lora(module)


def joined_adapter_size(modules: list[Any]) -> int:
    """The most elements in the joint copies of their adapters, which `Projections` keep.

    It takes all of a parent's linear layers for siblings.
    """
    size = 0
    for children in (x._modules.values() for x in modules):
        if rank := sum(sum(x.r.values()) for x in children if _has_lora(x)):
            linears = [x for x in children if getattr(x, "out_features", None)]
            inputs = max((getattr(x, "in_features", None) or 0 for x in linears), default=0)
            size += rank * (inputs + sum(x.out_features for x in linears))
    return size


class _Adapter(NamedTuple):
    down: Any  # these three are modules, since FSDP gives them other weights in each forward
    up: Any
    dropout: Any
    scale: float
    outputs: slice  # its part of the joint result
    ranks: slice  # and of the joint low-rank states


def _product(left: Tensor, right: Any, dtype: torch.dtype) -> Tensor:
    """The matmul's fp32 sums are rounded only if `dtype` asks for it."""
    if dtype == torch.float32 and sums_in_fp32(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right)


def _multiply(x: Tensor, weight: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    if bias is None:
        torch.mm(x, weight.T, out=out)
    else:
        torch.addmm(bias, x, weight.T, out=out)


class _Project(torch.autograd.Function):
    """Its forward leaves the result unwritten, for the caller to fill.

    Checkpointing ends a layer's replay once the last tensor has been saved. So the last matmul,
    whose result the backward does not need, is never made again.
    """

    @staticmethod
    def forward(ctx: Any, owner: "Projections", x: Tensor, low: Any, *parameters: Any) -> Tensor:
        count, needs = len(owner.bases), ctx.needs_input_grad[3:]
        reads_x = any(needs[:count]) or any(needs[2 * count + len(owner.adapters) :])
        ctx.save_for_backward(x if reads_x else None, low, *parameters[:count])
        ctx.owner, ctx.dtypes = owner, [getattr(x, "dtype", None) for x in parameters]
        return x.new_empty(*x.shape[:-1], owner.width)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        with without_autocast(d_out.device):
            return None, *ctx.owner.gradients(ctx, d_out)


class Projections:
    """It reads the layers when it is first called, and must not outlast a change of their weights.

    Args:
        layers: for which `is_linear` holds.
        keeps_copy: keep the 16-bit copy of wider weights. Otherwise it is made for each use.
        decodes: there are few tokens, so the matmuls only read their weights, and can overlap.
    """

    def __init__(self, layers: Sequence[Any], keeps_copy: bool, decodes: bool) -> None:
        self.layers, self._decodes, self.keeps_copy = layers, decodes, keeps_copy
        self._kept: list[Tensor] = []
        self._dtype: torch.dtype | None = None  # of the matmuls, once the layers have been read
        self._input: Tensor | None = None
        self._left: dict[int, Tensor] = {}

    def _read_layers(self, device: torch.device) -> bool:
        """False if a weight is not a plain matrix just now, as under tensor parallelism."""
        self.bases = [x._modules.get("base_layer", x) for x in self.layers]
        # This comes before any copy, since it unmerges an adapter that has been disabled.
        active = list(map(adapters.active_loras, self.layers))
        weights = [base.weight for base in self.bases]
        self._four_bits: list[Any] = [getattr(x, "quant_state", None) for x in weights]
        if any(self._four_bits):
            if any(x is None or hasattr(x, "packing_format_for_cpu") for x in self._four_bits):
                return False
            self._weight_dtype = self.bases[0].compute_dtype or self._four_bits[0].dtype
            shapes = [x.shape for x in self._four_bits]
        elif all(type(x) in PLAIN_TENSORS and x.dtype == weights[0].dtype for x in weights):
            self._weight_dtype, shapes = weights[0].dtype, [x.shape for x in weights]
        else:
            return False
        if any(len(x) != 2 or x[1] != shapes[0][1] for x in shapes):
            return False
        self.widths, self.adapters = [x[0] for x in shapes], list[_Adapter]()
        self.width, rank = sum(self.widths), 0
        bounds = itertools.pairwise([0, *itertools.accumulate(self.widths)])
        for layer, names, outputs in zip(self.layers, active, bounds, strict=True):
            for name in names:
                parts = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
                ranks = slice(rank, rank := rank + len(parts[0].weight))
                self.adapters.append(_Adapter(*parts, layer.scaling[name], slice(*outputs), ranks))
        factors = [part.weight for x in self.adapters for part in (x.down, x.up)]
        dtype = autocast_dtype(self._weight_dtype, device)
        # Without autocast, PEFT keeps an adapter's arithmetic in fp32, and fp16 lacks its range.
        lacks_range = dtype == torch.float16 and not torch.is_autocast_enabled(device.type)
        if any(type(x) not in PLAIN_TENSORS or (lacks_range and x.dtype != dtype) for x in factors):
            return False
        with torch.no_grad():
            self._join(factors, rank, dtype, device)
        return True

    def _join(
        self, factors: list[Tensor], rank: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._dtype, self._bias = dtype, None
        empty = functools.partial(torch.empty, dtype=dtype, device=device)
        if any(base.bias is not None for base in self.bases):
            self._bias = empty(self.width).zero_()
            for part, base in zip(self._bias.split(self.widths), self.bases, strict=True):
                if base.bias is not None:
                    part.copy_(base.bias)
        if self.adapters:
            self._down, self._up = empty(rank, factors[0].shape[1]), empty(self.width, rank)
            if len(self.layers) > 1:
                self._up.zero_()
            torch.cat(factors[::2], out=self._down)
            for adapter, up in zip(self.adapters, factors[1::2], strict=True):
                torch.mul(up, adapter.scale, out=self._up[adapter.outputs, adapter.ranks])

    def _operands(self, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The weights as the matmuls take them. If they must be copied anyway, they are joined."""
        if self._kept:
            return self._kept
        if any(self._four_bits):
            from bitsandbytes.functional import dequantize_4bit

            pairs = zip(weights, self._four_bits, strict=True)
            return [dequantize_4bit(x.data, state).to(self._dtype) for x, state in pairs]
        if self._weight_dtype == self._dtype:
            return weights
        joint = weights[0].new_empty(self.width, weights[0].shape[1], dtype=self._dtype)
        for part, weight in zip(joint.split_with_sizes(self.widths), weights, strict=True):
            part.copy_(weight)
        if self.keeps_copy:
            self._kept = [joint]
        return [joint]

    def _suits(self, states: Any) -> bool:
        if type(states) is not Tensor or not states.numel():
            return False
        if self._dtype is None and not self._read_layers(states.device):
            return False
        # A router may turn autocast off, to compute in fp32.
        if (dtype := autocast_in_force(states.device)) is None:
            return states.dtype == self._weight_dtype == self._dtype
        return dtype == self._dtype and states.dtype != torch.float64

    def joint(self, states: Tensor) -> Tensor | None:
        """All the layers' results side by side, or None if they must run as they are."""
        if not self._suits(states):
            return None
        x = states if states.dtype == self._dtype else states.to(self._dtype)
        weights, low = [base.weight for base in self.bases], self._dropped_out(x)
        if not torch.is_grad_enabled():
            out = x.new_empty((*x.shape[:-1], self.width))
            self._fill(out.view(-1, self.width), x.reshape(-1, x.shape[-1]), low, weights)
            return out
        flat = x.detach().reshape(-1, x.shape[-1])
        downs = [adapter.down.weight for adapter in self.adapters if low is None]
        low = torch.mm(flat, self._down.T) if downs else low
        biases, ups = [base.bias for base in self.bases], [x.up.weight for x in self.adapters]
        out = _Project.apply(self, x, low, *weights, *biases, *ups, *downs)
        with torch.no_grad():
            self._fill(out.detach().view(-1, self.width), flat, low, weights)
        return out

    def _dropped_out(self, x: Tensor) -> Tensor | None:
        """The low-rank states, if each adapter has an input of its own. Autograd follows these."""
        if not self.adapters or not any(
            x.dropout.training and type(x.dropout) is not nn.Identity for x in self.adapters
        ):
            return None
        parts = [F.linear(one.dropout(x), one.down.weight.to(x.dtype)) for one in self.adapters]
        return torch.cat(parts, -1).flatten(0, -2)

    def _fill(self, out: Tensor, x: Tensor, low: Tensor | None, weights: Sequence[Tensor]) -> None:
        weights = self._operands(weights)
        if len(weights) == 1 and not self.adapters:
            _multiply(x, weights[0], out, self._bias)
            return
        widths = self.widths if len(weights) > 1 else None
        parts = out.split_with_sizes(widths, 1) if widths else [out]
        if self.adapters and (low is not None or not self._decodes):
            low = x @ self._down.T if low is None else low
            # The large matmuls then hide the reading of what the small one has written.
            _multiply(low, self._up, out, self._bias)
            for part, weight in zip(parts, weights, strict=True):
                part.addmm_(x, weight.T)
            return
        biases = self._bias.split(widths) if widths and self._bias is not None else None
        products = list(zip(weights, parts, biases or [self._bias] * len(parts), strict=True))
        if self.adapters:
            products.append((self._down, low := x.new_empty(len(x), len(self._down)), None))
        graphs.side_by_side(
            [functools.partial(_multiply, x, *each) for each in products], x.is_cuda
        )
        if low is not None:
            out.addmm_(low, self._up.T)

    def gradients(self, ctx: Any, d_out: Tensor) -> list[Tensor | None]:
        """Of `_Project`'s tensors, in their order."""
        (x, low, *weights), count = ctx.saved_tensors, len(self.bases)
        by_x, by_low, *needs = ctx.needs_input_grad[1:]
        grad, grads = d_out.reshape(-1, self.width), list[Any]([None] * len(needs))
        parts = grad.split_with_sizes(self.widths, 1) if count > 1 else [grad]
        x = x if x is None else x.flatten(0, -2)
        first_down = 2 * count + len(self.adapters)
        d_x = d_low = None
        if self.adapters:
            d_low = grad @ self._up
            if any(needs[2 * count : first_down]):
                d_up = _product(grad.T, low, ctx.dtypes[2 * count])
                grads[2 * count : first_down] = (
                    d_up[one.outputs, one.ranks] * one.scale for one in self.adapters
                )
            if any(needs[first_down:]):
                d_down = _product(d_low.T, x, ctx.dtypes[first_down])
                grads[first_down:] = (d_down[one.ranks] for one in self.adapters)
            if by_x and len(needs) > first_down:
                d_x = d_low @ self._down
        if by_x:
            operands = self._operands(weights)
            for part, weight in zip(parts if len(operands) > 1 else [grad], operands, strict=True):
                d_x = part @ weight if d_x is None else d_x.addmm_(part, weight)
            del operands, weight
        if all(needs[:count]):
            grads[:count] = _product(grad.T, x, ctx.dtypes[0]).split_with_sizes(self.widths)
        for number, part in enumerate(parts):
            if needs[number] and grads[number] is None:
                grads[number] = _product(part.T, x, ctx.dtypes[number])
            if needs[count + number]:
                grads[count + number] = part.sum(0, dtype=torch.float32)
        d_x = d_x if d_x is None else d_x.view(*d_out.shape[:-1], -1)
        return [d_x, d_low if by_low else None, *grads]

    def one(self, number: int, states: Tensor) -> Tensor | None:
        """That layer's result. The first to be asked for computes them all."""
        if len(self.layers) == 1:
            return self.joint(states)
        if states is not self._input or number not in self._left:
            if (joint := self.joint(states)) is None:
                return None
            # Not as views, which autograd would forbid a model to change in place.
            self._left = dict(enumerate(joint.unsafe_split_with_sizes(self.widths, -1)))
        result = self._left.pop(number)
        self._input = states if self._left else None
        return result

    def has_results_left(self) -> bool:
        return bool(self._left)

    def release(self) -> None:
        self._kept, self._left, self._input = [], {}, None
