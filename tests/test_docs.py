"""The code in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest
import torch

import policyhead
from policyhead._cli import build_parser

ROOT = Path(__file__).parents[1]
PACKAGE = Path(policyhead.__file__).parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```(?:{language})\n(.*?)^```", re.M | re.S)
    return {p.name: found for p in PAGES if (found := pattern.findall(p.read_text("utf-8")))}


# A `python` block stands alone, with those above it. A `py` block needs the reader's own objects.
BLOCKS, FRAGMENTS = blocks("python"), blocks("py")
COMMANDS = [
    command
    for page in blocks("sh|bash").values()
    for block in page
    for command in re.findall(r"(?:^|-m )policyhead (.*)", block.replace("\\\n", " "), re.M)
]
WITH_EXAMPLES = [
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for file in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in file.read_text("utf-8")
]


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_code_ends_in_a_gradient(page):
    names = {}
    for block in BLOCKS[page]:
        exec(block, names)
    leaves = [x for x in names.values() if isinstance(x, torch.Tensor) and x.is_leaf]
    leaves += [p for x in names.values() if isinstance(x, torch.nn.Module) for p in x.parameters()]
    grads = [x.grad for x in leaves]
    assert any(grad is not None and grad.isfinite().all() and grad.any() for grad in grads)


def public(module, name):
    assert name in module.__all__, f"{module.__name__} has no public {name}"
    return getattr(module, name)


def resolve(node, names):
    """The object of ours that a name or a dotted name stands for, or None for the reader's own."""
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, names)):
        return (public if inspect.ismodule(owner) else getattr)(owner, node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None


@pytest.mark.parametrize("page", FRAGMENTS)
def test_a_fragment_calls_public_names_with_arguments_that_they_take(page):
    names, calls = {"ph": policyhead, "policyhead": policyhead}, 0
    for node in (node for block in FRAGMENTS[page] for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("policyhead"):
            if node.module == "policyhead.integrations.verl":
                pytest.importorskip("verl")
            module = importlib.import_module(node.module)
            names |= {x.asname or x.name: public(module, x.name) for x in node.names}
        elif isinstance(node, ast.Call) and (function := resolve(node.func, names)):
            inspect.signature(function).bind(*node.args, **{x.arg: x for x in node.keywords})
            calls += 1
        else:
            resolve(node, names)
    assert calls, "the page's fragments call nothing of ours, so nothing was checked"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_line_is_understood(command):
    assert build_parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted
    assert not result.failed
