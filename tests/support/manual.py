"""Reads figures from the manual, so that a test holds the page and the code together."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def workloads():
    """The table of workloads in performance.md, as `{name: {heading: cell}}`."""
    page = (DOCS / "performance.md").read_text("utf-8")
    (table,) = re.findall(r"^\| Workload .* Tokens given .*\n(?:\|.*\n)+", page, re.M)
    headings, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()
    )
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}
