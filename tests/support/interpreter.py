"""Halves the time of Triton's interpreter, by leaving out two things that affect no result."""

import dataclasses
import importlib.util
import os


def speed_up():
    """Does nothing unless kernels are interpreted.

    Both changes reach into Triton's internals. Each is left out if a release no longer has the
    names that it needs, and then the tests only take longer.
    """
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    if not all(map(importlib.util.find_spec, ["triton", "numpy"])):
        return
    from triton.runtime import interpreter

    if hasattr(interpreter, "_patch_lang") and hasattr(interpreter, "GridExecutor"):
        _patch_the_language_once_in_a_launch(interpreter)
    _skip_the_unread_overflow_check(getattr(interpreter, "interpreter_builder", None))


def _patch_the_language_once_in_a_launch(interpreter):
    """The interpreter swaps `tl`'s functions for its own again at every call of a helper."""
    tl, patch, launch = interpreter.tl, interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()

    def patch_once(function):
        modules = frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)
        if modules not in patched:
            patched.add(modules)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()  # a launch ends by putting `tl`'s own functions back
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _skip_the_unread_overflow_check(builder):
    """It repeats each 32-bit operation in 64 bits, for an assertion that only `debug` makes."""
    options = getattr(builder, "options", None)
    if hasattr(options, "sanitize_overflow") and not getattr(options, "debug", True):
        builder.options = dataclasses.replace(options, sanitize_overflow=False)
