"""The code in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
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
    grads = [x.grad for x in names.values() if isinstance(x, torch.Tensor) and x.is_leaf]
    assert any(grad is not None and grad.isfinite().all() and grad.any() for grad in grads)


@pytest.mark.parametrize("page", FRAGMENTS)
def test_a_fragment_uses_only_names_that_exist(page):
    for node in (node for block in FRAGMENTS[page] for node in ast.walk(ast.parse(block))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("ph", "policyhead"):
            assert node.attr in policyhead.__all__


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_line_is_understood(command):
    assert build_parser().parse_args(shlex.split(command, comments=True)).run


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted
    assert not result.failed
