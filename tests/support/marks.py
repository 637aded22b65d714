"""Shorthands for parametrised tests."""

import pytest


def cases(names, table):
    """Parametrises a test by a table from each case's name to its arguments."""
    return pytest.mark.parametrize(names, list(table.values()), ids=list(table))


def older_trl(*arguments):
    """One case of a parametrised test, which runs on older releases of TRL too."""
    return pytest.param(*arguments, marks=pytest.mark.older_trl)


def slow(*arguments):
    """One case of a parametrised test, left out of the quick set."""
    return pytest.param(*arguments, marks=pytest.mark.slow)
