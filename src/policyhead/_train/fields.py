"""A setting's declaration, and the checks that follow from its annotation."""

import dataclasses
import math
import numbers
import os
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin

from policyhead import Objective
from policyhead._train.errors import TrainError

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Mapping: "a table of names and values",
    Sequence: "a list of rows",
    Callable: "a function",
    Objective: "an Objective",
}


def setting(default: Any, summary: str, *, metavar: str | None = None, **bounds: float) -> Any:
    """A config field. `bounds` are `above`, `at_least` and `at_most`."""
    metadata = {"summary": summary, "metavar": metavar, "bounds": bounds}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def kinds(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows. Flags and TOML files give the first."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, kind: Any) -> bool:
    origin = get_origin(kind)
    if origin is Literal:
        return isinstance(value, str) and value in get_args(kind)
    if origin is tuple:
        return isinstance(value, list | tuple) and all(_fits(x, get_args(kind)[0]) for x in value)
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return is_number and math.isfinite(value) and (kind is float or value == int(value))
    if kind is str:
        return isinstance(value, str) and bool(value.strip())
    return isinstance(value, origin or kind) and not isinstance(value, str)


def _words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "one of " + ", ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"a list in which each is {_words(get_args(kind)[0])}"
    return _WORDS.get(get_origin(kind) or kind, "")


def checked(field: "dataclasses.Field[Any]", value: Any, *, from_python: bool = True) -> Any:
    """The value in the field's own type: 1 for a float becomes 1.0, and a list a tuple."""
    # In a file, a list of prompts is more likely a list of file names.
    allowed = kinds(field.type) if from_python else kinds(field.type)[:1]
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(allowed[0]) is tuple and isinstance(value, str):
        value = (value,)
    kind = next((kind for kind in allowed if _fits(value, kind)), None)
    if kind is None:
        wanted, got = " or ".join(filter(None, map(_words, allowed))), " ".join(repr(value).split())
        raise TrainError(f"{field.name} must be {wanted}, got {got:.80}")
    if kind in (int, float):
        _check_bounds(field.name, value, **field.metadata["bounds"])
    convert = {int: int, float: float, tuple: tuple, Mapping: dict}.get(get_origin(kind) or kind)
    return value if convert is None else convert(value)


def _check_bounds(
    name: str,
    value: float,
    above: float = -math.inf,
    at_least: float = -math.inf,
    at_most: float = math.inf,
) -> None:
    for broken, rule in (
        (value <= above, "positive" if above == 0 else f"above {above}"),
        (value < at_least, f"at least {at_least}"),
        (value > at_most, f"at most {at_most}"),
    ):
        if broken:
            raise TrainError(f"{name} must be {rule}, got {value}")
