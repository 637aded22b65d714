"""Carries results from inside the head's call to the model's output.

FSDP2 and ZeRO-3 gather a module's weights for the backward when its output gets a gradient, and
FSDP2 may round that output to 16 bits. So the head returns one row of stand-in logits, and the
results go around it. Two autograd nodes make the stand-in's backward run before the results'.
"""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from policyhead._head.records import LogProbs
from policyhead._loss.losses import LossOutput

Result = TypeVar("Result", LogProbs, LossOutput)


def _show_to_wrappers(record: type[Any]) -> None:
    """FSDP2 and DDP find the tensors in a model's output by flattening it."""
    names = [field.name for field in dataclasses.fields(record)]
    pytree.register_pytree_node(
        record,
        lambda value: ([getattr(value, name) for name in names], None),
        lambda values, _: record(**dict(zip(names, values, strict=True))),
    )


_show_to_wrappers(LogProbs)
_show_to_wrappers(LossOutput)


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, *results: Tensor) -> Tensor:
        return stand_in.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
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


def _is_on_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def fork(stand_in: Tensor, result: object) -> Tensor:
    """`stand_in`, downstream of the result's tensors."""
    return _Fork.apply(stand_in, *filter(_is_on_graph, pytree.tree_leaves(result)))


def join(stand_in: Tensor, result: Result) -> Result:
    """`result`, downstream of what has become of the stand-in."""
    leaves, layout = pytree.tree_flatten(result)
    if not any(map(_is_on_graph, leaves)):
        return result
    joined = iter(_Join.apply(stand_in, *filter(_is_on_graph, leaves)))
    return pytree.tree_unflatten([next(joined) if _is_on_graph(x) else x for x in leaves], layout)
