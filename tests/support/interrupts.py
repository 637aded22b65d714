"""A Ctrl-C at a chosen moment, and a picture of all that one might leave changed."""

import contextlib
import itertools
import sys

import torch


def interrupted(work, moment=None):
    """Run `work`, and raise KeyboardInterrupt in it as its `moment`-th call starts or returns.

    Those are the places at which Python looks for a signal. Returns the count of those passed, and
    the interrupt. That keeps its frames alive, as an `except` block that retries would.
    """
    count = itertools.count()

    def profile(frame, event, argument):
        is_outermost = frame.f_back is here or frame is here
        if event in ("call", "c_return") and not is_outermost and next(count) == moment:
            raise KeyboardInterrupt

    here, error = sys._getframe(), None
    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as caught:
        error = caught
    except Exception as caught:  # some libraries turn it into an error of their own
        if moment is None:
            raise
        error = caught
    finally:
        sys.setprofile(None)
    return next(count), error


def picture(model):
    """The model's parts, their settings and hooks, its family's functions, and torch's modes."""
    parts = [
        (type(x), sorted(vars(x)), x.training, len(x._forward_hooks), len(x._forward_pre_hooks))
        for x in model.modules()
    ]
    file = sys.modules[type(model.base_model).__module__]
    functions = {name: x for name, x in vars(file).items() if callable(x)}
    with contextlib.ExitStack() as stack:
        nesting = torch.autocast_increment_nesting()
        stack.callback(torch.autocast_decrement_nesting)
    modes = (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_cache_enabled(),
        nesting,
        torch._C._len_torch_function_stack(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )
    return parts, type(model.config), model.config._attn_implementation, functions, modes
