"""Refuses second derivatives of a backward that is written by hand."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def first_order(backward: Callable[P, R]) -> Callable[P, R]:
    """`once_differentiable` would drop the second-order term in silence if the loss is linear."""

    @functools.wraps(backward)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "policyhead has no second derivatives; use create_graph=False, or plain PyTorch "
                "for this term"
            )
        return backward(*args, **kwargs)

    return call
