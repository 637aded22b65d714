"""The code in the README, the manual and the docstrings runs."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_code_ends_in_a_gradient(page):
    names = {}
    for block in BLOCKS[page]:
        exec(block, names)
    grads = [x.grad for x in names.values() if isinstance(x, torch.Tensor) and x.is_leaf]
    assert any(grad is not None and grad.isfinite().all() and grad.any() for grad in grads)


@pytest.mark.parametrize(
    "name",
    [
        "_head.linear",
        "_head.logits",
        "_loss.aggregate",
        "_loss.objective",
        "_loss.weights",
        "advantages",
        "testing",
    ],
)
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"policyhead.{name}"))
    assert result.attempted
    assert not result.failed
