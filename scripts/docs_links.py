"""A MkDocs hook. The site holds only `docs/`, so a link to another file becomes plain text."""

import re
from pathlib import Path

_OUTWARD = re.compile(r"\[([^\]]+)\]\((\.\./[^)#]+)[^)]*\)")


def on_page_markdown(markdown, page, **_):
    folder = Path(page.file.abs_src_path).parent
    # A link to a missing file stays, for the strict build to report.
    return _OUTWARD.sub(lambda m: m[1] if (folder / m[2]).exists() else m[0], markdown)
