"""Carries results from inside the head's call to the model's output.

FSDP2 and ZeRO-3 gather a module's weights for the backward when its output gets a gradient, and
FSDP2 may round that output to 16 bits. So the head returns one row of stand-in logits, and the
results go around it. Two autograd nodes make the stand-in's backward run before the results'.
"""

from typing import Any

import torch
from torch import Tensor

from policyhead.integrations import _outputs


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


def fork(stand_in: Tensor, result: object) -> Tensor:
    """`stand_in`, downstream of the result's tensors."""
    return _Fork.apply(stand_in, *_outputs.tensors(result))


def join(stand_in: Tensor, result: Any) -> Any:
    """`result`, downstream of what has become of the stand-in."""
    tensors = _outputs.tensors(result)
    return _outputs.with_tensors(result, _Join.apply(stand_in, *tensors)) if tensors else result
