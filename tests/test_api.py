"""What is public stays: names, signatures, defaults, fields and flags are as in `api.txt`.

After adding to them on purpose, run `python -m tests.test_api` to write that file anew.
"""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest

import policyhead
from policyhead._cli import build_parser

SNAPSHOT = Path(__file__).with_name("api.txt")
PACKAGE = Path(policyhead.__file__).parent
FOLDERS = ("policyhead.compat", "policyhead.integrations")  # hold modules and no names
PLUGIN = "policyhead.integrations.verl"  # importing it needs verl, and changes it


def is_public(name):
    return not name.startswith("_")


def public_modules():
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if all(map(is_public, parts)):
            yield ".".join(parts), ast.parse(file.read_text("utf-8"))


MODULES = dict(sorted(public_modules()))


def exports(module):
    for node in MODULES[module].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return sorted(ast.literal_eval(node.value))
    return []


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def signature(name, function):
    """One parameter a line, so that a change reads well in a diff."""
    yield name
    starred = False
    for p in inspect.signature(function).parameters.values():
        if p.name == "self" or (dataclasses.is_dataclass(function) and not is_public(p.name)):
            continue
        if p.kind is p.KEYWORD_ONLY and not starred:
            yield "    *"
        starred |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
        options = (
            "  # " + ", ".join(map(str, choices(p.annotation))) if choices(p.annotation) else ""
        )
        yield f"    {p.replace(annotation=p.empty)}{options}"


def describe_class(name, cls):
    if issubclass(cls, enum.Enum):
        yield f"{name}: enum of {', '.join(member.name for member in cls)}"
        return
    if issubclass(cls, Exception):
        yield f"{name}: {cls.__base__.__name__}"
        return
    kind = f"class of {cls.__base__.__name__}"
    if dataclasses.is_dataclass(cls):
        kind = "frozen record" if cls.__dataclass_params__.frozen else "record"
    yield from signature(f"{name}: {kind}", cls)
    for member, value in vars(cls).items():
        if is_public(member) and isinstance(value, property):
            yield f"{name}.{member}: property"
        elif is_public(member) and isinstance(value, classmethod | staticmethod):
            yield from signature(f"{name}.{member}", getattr(cls, member))
        elif is_public(member) and inspect.isfunction(value):
            yield from signature(f"{name}.{member}", value)


def describe(module, name):
    full = f"{module}.{name}"
    if module == PLUGIN:
        (node,) = (x for x in MODULES[module].body if getattr(x, "name", None) == name)
        for argument in ast.walk(node.args):
            argument.annotation = None
        return [f"{full}({ast.unparse(node.args)})"]
    value = getattr(importlib.import_module(module), name)
    if inspect.ismodule(value):
        return [f"{full}: module"]
    if inspect.isclass(value):
        return describe_class(full, value)
    return signature(full, value) if callable(value) else [f"{full} = {value!r}"]


def parsers():
    parser = build_parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    return parser, commands


def flags(parser):
    yield f"$ {parser.prog}"
    for action in parser._actions:
        if action.option_strings and action.dest != "help":
            line = "    " + " ".join(action.option_strings)
            line += "" if action.nargs == 0 else " VALUE" + "..." * (action.nargs == "+")
            line += "" if action.default in (None, argparse.SUPPRESS) else f"={action.default!r}"
            yield line + ("  # " + ", ".join(map(str, action.choices)) if action.choices else "")


def surface():
    lines = [
        line for module in MODULES for name in exports(module) for line in describe(module, name)
    ]
    parser, commands = parsers()
    return lines + [line for x in (parser, *commands.choices.values()) for line in flags(x)]


def test_the_surface_is_the_snapshots():
    assert surface() == SNAPSHOT.read_text("utf-8").splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_a_module_exports_all_that_it_defines_under_a_public_name(module):
    defined = set()
    for node in MODULES[module].body:
        targets = getattr(node, "targets", [node.target] if type(node) is ast.AnnAssign else [])
        defined |= {getattr(node, "name", "_"), *map(ast.unparse, targets)}
    assert set(filter(is_public, defined)) <= set(exports(module))
    assert bool(exports(module)) != (module in FOLDERS)


def test_the_reference_shows_the_public_modules_and_no_other():
    pages = "".join(x.read_text("utf-8") for x in SNAPSHOT.parents[1].glob("docs/api*.md"))
    assert set(re.findall(r"^::: (\S+)$", pages, re.MULTILINE)) == MODULES.keys() - FOLDERS


def test_help_explains_every_command_and_flag():
    parser, commands = parsers()
    assert [x.dest for x in commands._choices_actions if x.help] == list(commands.choices)
    for each in (parser, *commands.choices.values()):
        assert each.description
        for action in (x for x in each._actions if x is not commands):
            assert action.help not in (None, "", argparse.SUPPRESS)
            assert action.option_strings[-1] in each.format_help()


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n", "utf-8")
