"""CUDA graphs: branches within one, and a small function of `[B, T]` tensors as one.

A loss and its derivative are about a hundred operations. Launched one by one, they take the host
longer than the GPU takes to read the logits.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from policyhead._runtime import undo

Function = Callable[[Tensor], Sequence[Tensor]]  # must be pure and hashable, and never wait


@functools.cache
def _branch(stream: torch.cuda.Stream, number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)


def side_by_side(jobs: Sequence[Callable[[], object]], may_branch: bool) -> None:
    """Run independent jobs, which allocate nothing. In a capture, each gets a branch of the graph.

    A small matmul leaves most of the GPU idle, and so hides behind a larger one.
    """
    if not (may_branch and len(jobs) > 1 and torch.cuda.is_current_stream_capturing()):
        for job in jobs:
            job()
        return
    main = torch.cuda.current_stream()
    with undo.block():
        undo.on_exit(lambda: torch.cuda.set_stream(main))
        for number, job in enumerate(jobs[1:]):
            (branch := _branch(main, number)).wait_stream(main)
            undo.on_exit(functools.partial(main.wait_stream, branch))
            torch.cuda.set_stream(branch)
            job()
        torch.cuda.set_stream(main)
        jobs[0]()


def capture(work: Callable[[], object], stream: Any, pool: Any = None) -> Any:
    """A graph of `work`, which does not run now."""
    graph, before = torch.cuda.CUDAGraph(), torch.cuda.current_stream()

    def end() -> None:
        if torch.cuda.is_current_stream_capturing():
            graph.capture_end()

    # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
    with undo.block():
        undo.on_exit(lambda: torch.cuda.set_stream(before))
        torch.cuda.set_stream(stream)
        undo.on_exit(end)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        work()
    return graph


class _Replay:
    def __init__(self, function: Function, shape: tuple[int, ...], device: torch.device) -> None:
        self.function, self.lock = function, threading.Lock()
        with torch.inference_mode(False):
            self.table = torch.zeros(shape, dtype=torch.float32, device=device)
        self.calls = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        self.results: Sequence[Tensor] = ()

    def _evaluate(self) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.results = self.function(self.table)
            self.table.zero_()  # for the next call, which may be shorter

    def run(self) -> None:
        self.calls += 1
        # Not at the first call, since with an annealed option no function ever comes back.
        if self.calls == 2 and self.table.is_cuda:
            self.graph = undo.restoring(capture)(self._evaluate, torch.cuda.Stream())
        if self.graph is None:
            self._evaluate()
        else:
            self.graph.replay()


@functools.lru_cache(maxsize=32)
def _replay_for(
    function: Function, shape: tuple[int, ...], device: torch.device, stream: object
) -> _Replay:
    return _Replay(function, shape, device)


def call(function: Function, first: Tensor, rest: Sequence[Tensor]) -> list[Tensor]:
    """`function` of one fp32 table: `first` [K, B, T], then each of `rest` [B, T].

    The table is padded with zeros along T, so that few lengths need a graph of their own. Results
    with two axes come back cut to T.
    """
    (count, rows, length), device = first.shape, first.device
    shape = (count + len(rest), rows, max(256, 1 << (length - 1).bit_length()))
    stream = torch.cuda.current_stream(device) if first.is_cuda else None
    replay = _replay_for(function, shape, device, stream)
    with replay.lock:
        try:
            replay.table[:count, :, :length] = first
            if rest:
                torch.stack(list(rest), out=replay.table[count:, :, :length])
            replay.run()
        except BaseException:
            _replay_for.cache_clear()  # the table may hold this call's values
            raise
        return [(x[..., :length] if x.dim() == 2 else x).clone() for x in replay.results]
