"""Checks a value's nesting, and a setting's value against its field's annotation and bounds."""

import dataclasses
import numbers
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, Union, get_args, get_origin

from policyhead import Objective
from policyhead._runtime import checks
from policyhead._train.errors import TrainError

MAX_NESTING = 64  # Python copies and prints a value by recursion, and runs out at a few hundred
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Mapping: "a table of names and values",
    Sequence: "a list of rows",
    Callable: "a function",
    Objective: "an Objective",
}


def scalars(value: Any, where: str, depth: int = 0) -> Iterator[Any]:
    """All that lists and tables hold at any depth. Raises if they are nested too deeply."""
    if not isinstance(value, dict | list | tuple):
        yield value
    elif depth == MAX_NESTING:
        raise too_deep(where)
    else:
        for part in value.values() if isinstance(value, dict) else value:
            yield from scalars(part, where, depth + 1)


def too_deep(where: str) -> TrainError:
    return TrainError(f"{where}: values may be nested at most {MAX_NESTING} levels deep")


def check_limits(name: str, value: Any) -> None:
    """Refuses a setting that Python could not even print, or turn into a float."""
    if any(isinstance(x, int) and abs(x) > sys.float_info.max for x in scalars(value, name)):
        raise TrainError(f"{name}: a number may have at most 308 digits")


def kinds(annotation: Any) -> tuple[Any, ...]:
    """The types that an annotation allows. A flag gives the first."""
    is_union = get_origin(annotation) in (Union, types.UnionType)
    return get_args(annotation) if is_union else (annotation,)


def _fits(value: Any, kind: Any) -> bool:
    origin = get_origin(kind)
    if origin is Literal:
        return isinstance(value, str) and value in get_args(kind)
    if origin in (tuple, list):
        members = kinds(get_args(kind)[0])
        is_list = isinstance(value, list | tuple)
        return is_list and all(any(_fits(x, member) for member in members) for x in value)
    if kind in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        is_finite = is_number and abs(value) <= sys.float_info.max
        return is_finite and (kind is float or value == int(value))
    if kind is str:
        return isinstance(value, str) and bool(value.strip())
    if origin is Sequence and hasattr(value, "column_names"):  # a `datasets.Dataset`
        return isinstance(value, Sized) and not isinstance(value, Mapping)  # one whole split
    return isinstance(value, origin or kind) and not isinstance(value, str)


def _in_words(allowed: Sequence[Any]) -> str:
    words = []
    for kind in allowed:
        if get_origin(kind) is Literal:
            words.append("one of " + ", ".join(get_args(kind)))
        elif get_origin(kind) is tuple:
            words.append(f"a list in which each is {_in_words(kinds(get_args(kind)[0]))}")
        elif name := _TYPE_NAMES.get(get_origin(kind) or kind):
            words.append(name)
    return " or ".join(words)


def checked(field: "dataclasses.Field[Any]", value: Any, *, from_python: bool = True) -> Any:
    """The value in the field's own type: 1 for a float becomes 1.0, and a list a tuple."""
    # In a file, a list of prompts is more likely a list of file names.
    allowed = [x for x in kinds(field.type) if from_python or get_origin(x) is not Sequence]
    if all(get_origin(x) is not Sequence for x in allowed):  # rows are checked as they are read
        check_limits(field.name, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(allowed[0]) is tuple and isinstance(value, str | int | float):
        value = (value,)
    kind = next((kind for kind in allowed if _fits(value, kind)), None)
    if kind is None:
        raise TrainError(f"{field.name} must be {_in_words(allowed)}, got {value!r:.80}")
    if kind in (int, float):
        try:
            checks.number(field.name, value, **field.metadata["bounds"])
        except ValueError as error:
            raise TrainError(error) from None
    convert = {int: int, float: float, tuple: tuple, Mapping: dict}.get(get_origin(kind) or kind)
    return value if convert is None else convert(value)
