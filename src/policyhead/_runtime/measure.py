"""Time, peak memory and error, for the command line and the benchmarks."""

import itertools
import os
import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def seconds(run: Callable[[], object], device: torch.device) -> float:
    """Wall time from an idle device to an idle device, so that host overhead counts."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    start = time.perf_counter()
    run()
    wait(device)
    return time.perf_counter() - start


def peak_bytes(run: Callable[[], T], device: torch.device) -> tuple[int, T]:
    """The most tensor memory that `run` holds at once, its result included; and that result."""
    if device.type == "cuda":
        # A cached block may be 1 MiB larger than was asked for, depending on what ran before.
        kind = "requested" if torch.cuda.get_allocator_backend() == "native" else "allocated"
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)[f"{kind}_bytes.all.current"]
        result = run()
        return torch.cuda.memory_stats(device)[f"{kind}_bytes.all.peak"] - before, result
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = run()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0)), result


def relative_error(value: Tensor, exact: Tensor) -> float:
    """In the Euclidean norm."""
    return float((value.to(exact.dtype) - exact).norm() / exact.norm())
