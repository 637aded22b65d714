"""What `torch.compile` does with functions whose work depends on values read from the device."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def eager(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, applied late because it imports Dynamo and Triton."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def eager_unless_fullgraph(function: Callable[P, R]) -> Callable[P, R]:
    """As `eager`, which is the fastest. Where no graph break is allowed, `function` is traced."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            from policyhead._fullgraph import is_required

            if not is_required():
                return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call
