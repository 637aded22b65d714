"""Spares tiny training runs the work around them that takes longer than the training."""

import contextlib
import functools
import importlib.metadata
from unittest import mock

_metadata = functools.cache(importlib.metadata.metadata)


@contextlib.contextmanager
def skipped():
    """Accelerate parses packages' metadata on every unwrap, and it and DeepSpeed force full GCs."""
    with mock.patch("importlib.metadata.metadata", _metadata), mock.patch("gc.collect"):
        yield
