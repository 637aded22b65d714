"""Measures contenders in turns, because a power-limited card's speed drifts."""

import contextlib
import gc
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from policyhead._runtime import measure as measuring

Run = Callable[[], Mapping[str, Tensor]]
_SETTLING_SECONDS = 0.3
_TIMED_ONCE_ABOVE = 30.0  # seconds, against which a first call's compiling does not show
_KINDS = {  # by the names of their kernels
    "attention": "^forward_kernel|(query|key)_grad_kernel|flash|cudnn|fmha",
    "matmuls": "nvjet|gemm|cutlass|xmma|splitK|overlapped_kernel|tile_kernel",
    "optimizer": "[aA]dam",
    "all else": "",
}


@dataclass
class Contest:
    """One case. The first contender is the floor or the baseline. Each is built in its turn."""

    title: str
    contenders: dict[str, Callable[[], Run]]
    truth: Mapping[str, Tensor] | None  # by the names that a run returns; None: the first's
    kernel_time: bool = False  # for work so short that wall time would show only the host
    takes_seconds: bool = False  # so the clock settles within a call, and a turn is one call
    floor: tuple[str, float] | None = None  # the name and seconds of one that is worked out
    by_kind: bool = False  # on a GPU, report policyhead's kernel time by `_KINDS`
    # For contenders that cannot be called one by one: takes the rounds, and times them itself.
    measure: "Callable[[int], list[Result]] | None" = None


@dataclass
class Result:
    name: str
    milliseconds: float = 0.0
    ratio: float = 0.0  # to the floor
    spread: float = 0.0  # between rounds, as a share of the time
    peak_gib: float = 0.0
    errors: dict[str, float] = field(default_factory=dict)
    kernels: dict[str, float] = field(default_factory=dict)  # milliseconds, by kind
    sampling: float | None = None  # the milliseconds of a whole step that went to it
    first: float | None = None  # the milliseconds of a first whole step, which builds the kernels
    failure: str | None = None


def _error(name: str, value: Tensor, truth: Tensor) -> float:
    if name.startswith("d "):
        return measuring.relative_error(value, truth)
    return float((value.detach() - truth).abs().max())


def _kernels(run: Run, device: torch.device, calls: int) -> list[tuple[str, float]]:
    """Each launch's name, and its share of one call's seconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            run()
        torch.cuda.synchronize(device)
    kernels = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return [(event.name, event.time_range.elapsed_us() / 1e6 / calls) for event in kernels]


def _kernel_seconds(run: Run, device: torch.device) -> float:
    return sum(seconds for _, seconds in _kernels(run, device, calls=10))


def _by_kind(run: Run, device: torch.device) -> dict[str, float]:
    sums = dict.fromkeys(_KINDS, 0.0)
    for name, seconds in _kernels(run, device, calls=1):
        sums[next(kind for kind, x in _KINDS.items() if re.search(x, name))] += 1000 * seconds
    return sums


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """One walks all that torch and transformers hold, and costs whoever is running 0.25 s."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@without_full_collections()
def measure(contest: Contest, device: torch.device, rounds: int, repeats: int) -> list[Result]:
    if contest.measure is not None:
        return contest.measure(rounds)
    results, runs, truth = [], [], contest.truth
    for name, build in contest.contenders.items():
        result = Result(name)
        try:
            run = build()
            if not contest.takes_seconds:
                run()  # compiles
            start = time.perf_counter()
            peak, outputs = measuring.peak_bytes(run, device)
        except ModuleNotFoundError as error:
            result.failure = f"needs {error.name}"
        except Exception as error:  # a peer's fault must not cost the others their run
            if name.startswith("policyhead") or not results:
                raise
            result.failure = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:80]}"
        else:
            result.peak_gib = peak / 2**30
            truth = outputs if truth is None else truth
            result.errors = {k: _error(k, x, truth[k]) for k, x in outputs.items() if k in truth}
            del outputs
            first = time.perf_counter() - start  # reading an error has waited for the device
            is_timed = contest.takes_seconds and first > _TIMED_ONCE_ABOVE
            runs.append((result, None if is_timed else run, [first] * is_timed))
        results.append(result)
    clock = _kernel_seconds if contest.kernel_time else measuring.seconds
    for turn in range(rounds):
        # A card's clock answers to the last few tenths of a second, so no contender always
        # follows the same one, and each first runs until the clock has settled on its load.
        for _, run, times in random.Random(turn).sample(runs, len(runs)):
            if run is None:
                continue
            warmed = 0.0
            while warmed < _SETTLING_SECONDS and not contest.takes_seconds:
                warmed += measuring.seconds(run, device)
            calls = 1 if contest.takes_seconds else repeats
            times.append(statistics.median(clock(run, device) for _ in range(calls)))
    for result, run, _ in runs if contest.by_kind and device.type == "cuda" else ():
        if run is not None and result.name.startswith("policyhead"):
            result.kernels = _by_kind(run, device)
    # Few long turns are taken, and a busy host can only add to one.
    typical = min if contest.takes_seconds else statistics.median
    if contest.floor is not None:
        results.insert(0, Result(contest.floor[0]))
        runs.insert(0, (results[0], None, [contest.floor[1]]))
    floor = typical(runs[0][2])
    for result, _, times in runs:
        seconds = typical(times)
        result.milliseconds, result.ratio = 1000 * seconds, seconds / floor
        result.spread = (max(times) - min(times)) / seconds
    return results
