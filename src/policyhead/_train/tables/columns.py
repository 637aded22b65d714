"""Column names, however they are spelt."""

import re
from collections.abc import Iterator
from typing import Any

Rows = Iterator[tuple[str, Any]]  # each with its place in the file
PROMPT_COLUMNS = ("prompt", "prompts", "messages")  # the first that a row has is its prompt


def plain(name: str) -> str:
    """A column's name as a Python argument: ` Ground Truth` is `ground_truth`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_prompt_column(name: str) -> bool:
    return plain(name) in PROMPT_COLUMNS
