"""Decides which completions run. Finished ones leave, and waiting ones enter as room allows."""

import collections
from collections.abc import Sequence

from policyhead._hf.twin import Twin
from policyhead._sample.budget import Sizes
from policyhead._sample.cache import Cache, pages_for
from policyhead._sample.decode import Decoder
from policyhead._sample.forest import Segment
from policyhead._sample.job import Job
from policyhead._sample.prefill import prefill


def _will_grow(leaf: Segment) -> bool:
    return len(leaf.pages) < pages_for(leaf.final_length)


class _Queue:
    """Both lists keep the forest's order, in which the running come before the waiting."""

    def __init__(self, leaves: Sequence[Segment], cache: Cache, rows: int, steps: int) -> None:
        self._cache, self._rows, self._steps = cache, rows, steps
        self.waiting, self.running = collections.deque(leaves), list[Segment]()
        self._prompts: set[Segment] = set()  # the shared segments that have room in the cache

    def _free_prompts(self, needed_by: Sequence[Segment]) -> None:
        needed = {x for leaf in needed_by for x in leaf.path}
        for segment in self._prompts - needed:
            self._cache.release(segment)
        self._prompts &= needed

    def retire(self) -> None:
        """In this order, a prompt that any waiting completion needs is needed by the first."""
        finished = {x for x in self.running if not (x.completion and x.completion.remaining)}
        for leaf in finished:
            self._cache.release(leaf)
        if finished:
            self.running = [x for x in self.running if x not in finished]
            self._free_prompts([*self.running, *([self.waiting[0]] if self.waiting else [])])

    def make_room(self) -> None:
        """For the next round. If the cache is full, the last completions are set aside."""
        while not self._cache.reserve(self.running, self._steps):
            held = len(self._prompts)
            self._free_prompts(self.running)
            if len(self._prompts) == held:
                self._cache.release(leaf := self.running.pop())
                self.waiting.appendleft(leaf)

    def admit(self) -> list[Segment]:
        """A pass over prompts costs several steps, so it waits until it is worth one."""
        before = len(self.running)
        if self._rows - before < min(len(self.waiting), self._rows // 8):
            return []
        # A page is kept for each that is growing, or the newcomer would soon be set aside.
        growing = sum(map(_will_grow, self.running))
        if not self.running:
            self._free_prompts(list(self.waiting)[:1])
        while self.waiting and len(self.running) < self._rows:
            leaf = self.waiting[0]
            if not self._cache.reserve((*leaf.path, leaf), self._steps, growing):
                break
            self._prompts.update(leaf.path)
            self.running.append(self.waiting.popleft())
            growing += _will_grow(leaf)
        return self.running[before:]


def complete(
    job: Job, leaves: Sequence[Segment], twin: Twin, decoder: Decoder, sizes: Sizes, backend: str
) -> None:
    """Run all the job's completions to their ends."""
    queue = _Queue(leaves, decoder.cache, sizes.rows, decoder.steps)
    while queue.waiting or queue.running:
        queue.make_room()
        prefill(twin, decoder.cache, queue.admit(), sizes.prefill, backend)
        for leaf, drawn in zip(queue.running, decoder.run(queue.running), strict=True):
            assert leaf.completion is not None
            job.extend(leaf.completion, *drawn)
            leaf.stored += len(drawn.ids)
        queue.retire()
        job.report()
