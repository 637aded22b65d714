"""Measures contenders in turns, because a power-limited card's speed drifts."""

import random
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from policyhead import _measure

Run = Callable[[], Mapping[str, Tensor]]
_SETTLING_SECONDS = 0.3


@dataclass
class Contest:
    """One case. The first contender is the floor; each is built only when its turn comes."""

    title: str
    contenders: dict[str, Callable[[], Run]]
    truth: Mapping[str, Tensor]  # by the names that a run returns
    kernel_time: bool = False  # for work so short that wall time would show only the host


@dataclass
class Result:
    name: str
    milliseconds: float = 0.0
    ratio: float = 0.0  # to the floor
    spread: float = 0.0  # between rounds, as a share of the time
    peak_gib: float = 0.0
    errors: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


def _error(name: str, value: Tensor, truth: Tensor) -> float:
    if name.startswith("d "):
        return _measure.relative_error(value, truth)
    return float((value.detach() - truth).abs().max())


def _kernel_seconds(run: Run, device: torch.device, calls: int = 10) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            run()
        torch.cuda.synchronize(device)
    kernels = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.time_range.elapsed_us() for event in kernels) / 1e6 / calls


def measure(contest: Contest, device: torch.device, rounds: int, repeats: int) -> list[Result]:
    results, runs = [], []
    for name, build in contest.contenders.items():
        result = Result(name)
        try:
            run = build()
            run()  # compiles
            peak, outputs = _measure.peak_bytes(run, device)
        except ModuleNotFoundError as error:
            result.failure = f"needs {error.name}"
        except Exception as error:  # a peer's fault must not cost the others their run
            if name.startswith("policyhead") or not results:
                raise
            result.failure = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:80]}"
        else:
            result.peak_gib = peak / 2**30
            result.errors = {key: _error(key, x, contest.truth[key]) for key, x in outputs.items()}
            del outputs
            runs.append((result, run, []))
        results.append(result)
    clock = _kernel_seconds if contest.kernel_time else _measure.seconds
    for turn in range(rounds):
        # A card's clock answers to the last few tenths of a second, so no contender always
        # follows the same one, and each first runs until the clock has settled on its load.
        for _, run, times in random.Random(turn).sample(runs, len(runs)):
            warmed = 0.0
            while warmed < _SETTLING_SECONDS:
                warmed += _measure.seconds(run, device)
            times.append(statistics.median(clock(run, device) for _ in range(repeats)))
    floor = statistics.median(runs[0][2])
    for result, _, times in runs:
        median = statistics.median(times)
        result.milliseconds, result.ratio = 1000 * median, median / floor
        result.spread = (max(times) - min(times)) / median
    return results
