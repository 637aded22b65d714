"""Makes the core's errors name the arguments that the caller knows."""

import contextlib
import re
from collections.abc import Iterator

# Advice that a drop-in's caller cannot follow.
_CORE_ADVICE = re.compile(r" \(mask the others[^)]*\)")


@contextlib.contextmanager
def renaming(**names: str) -> Iterator[None]:
    """In a `ValueError` or `TypeError`, turn each keyword into its value."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            pattern = rf"\b(?:head )?({'|'.join(names)})\b(?! size| states)"
            message = _CORE_ADVICE.sub("", str(error))
            error.args = (re.sub(pattern, lambda found: names[found[1]], message),)
        raise
