"""The sampler's own path: a twin of the model, on a paged cache. A trial comes first."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.records import Compute, Head
from policyhead._hf import parallel, trial, wrappers
from policyhead._hf.fusion import Reach
from policyhead._hf.layout import Layout
from policyhead._hf.profile import Profile
from policyhead._hf.recurrent import FollowingTrees
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._hf.twin import Twin, why_no_twin
from policyhead._packing import packs
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, collectives, memory, undo
from policyhead._runtime.operands import upload
from policyhead._sample import budget, forest, graphs, schedule
from policyhead._sample.budget import Sizes, Weights
from policyhead._sample.cache import Cache, Shapes
from policyhead._sample.decode import Decoder
from policyhead._sample.draw import Distribution, Drawn
from policyhead._sample.job import Completion, Job

# The trial's prompts share a start, take two passes, and are followed by these many tokens.
_SHARED, _OWN, _PASS, _STEPS = 5, (4, 7), 8, 3
Fused = Mapping[type, Reach] | None  # how far the twin is fused, if it is


class Path(NamedTuple):
    """How a model in one state takes the fast path."""

    shapes: Shapes
    reach: Fused
    why_no_graph: str | None  # on a GPU, what keeps its steps out of a CUDA graph


def _why_not(job: Job, wrapper: Any, layout: Layout, hooks: list[str]) -> str | None:
    """What speaks against it before anything is run."""
    if layout.kind != "tree":
        return layout.reason
    if layout.why_logits:
        return layout.why_logits
    if hooks:
        return f"a hook of your own, {hooks[0]}, changes its states"
    if layout.effects:
        return "a hook or a layer of your own changes its states"
    if any(layout.regime(max((len(x.prompt) + x.limit for x in job.completions), default=0))):
        return "its rows may grow long enough to change its rotary frequencies"
    gathered = Weights.of(wrappers.unwrapped(wrapper), layout).gathered
    if 2 * gathered > budget.memory_for(job, layout.device):
        return "a whole copy of its sharded weights would take over half the memory"
    return why_no_twin(wrapper)


def path_for(
    job: Job,
    wrapper: Any,
    layout: Layout,
    hooks: list[str],
    backend: str,
    group: "collectives.ProcessGroup | None",
) -> Path | str:
    """A string says why there is none. If one rank of `group` has none, then none has.

    Args:
        hooks: the names of those that change the model's states.
    """
    if reason := collectives.any_reason(
        _why_not(job, wrapper, layout, hooks), group, layout.device
    ):
        return reason
    profile = Profile.of(wrappers.unwrapped(wrapper))
    # Without the kernels only linear layers are fused, which the twin's own trial covers.
    fused = {} if backend == "torch" else profile.reach(wrapper, layout, job.compute, group)
    find = functools.partial(find_path, wrapper, layout, backend, fused)
    path = profile.finding(layout, ("twin", backend), find, group)
    fault = path if isinstance(path, str) else None
    return collectives.any_reason(fault, group, layout.device) or path


def _has_graphs(layout: Layout, backend: str) -> bool:
    return backend == "triton" and layout.device.type == "cuda"


def _twin(model: Any, layout: Layout, backend: str, reach: Fused, copies: bool) -> Twin:
    """It lasts until the block ends."""
    trees = FollowingTrees(wrappers.modules(model) if layout.recurrent else [])
    undo.on_exit(trees.remove)
    trees.install()
    return Twin(model, layout, backend, reach, copies)


class _Forced(Decoder):
    """For the trial: it keeps the hidden states, and draws the same token in every step."""

    token: int
    states: list[Tensor]

    def draw(self, hidden: Tensor, head: Head, uniforms: Tensor) -> Drawn:
        self.states.append(hidden[: len(_OWN)])
        zeros = hidden.new_zeros(len(hidden), dtype=checks.accum_dtype(self._layout.dtype))
        return Drawn(zeros.long() + self.token, zeros, None)


def _own_states(wrapper: Any, layout: Layout, rows: list[list[int]]) -> Tensor:
    """`[rows, _STEPS, H]`: what the model itself gives its head for each row's last tokens."""
    model, found = wrappers.unwrapped(wrapper), []
    with undo.block():
        undo.on_exit(lambda: parallel.reshard(wrapper))
        runner = Runner(wrapper, model, layout, Compute(backend="torch"), evaluating=True).hold()
        for row in rows:
            states, _ = runner.run(packs.one_row(packs.integers(row)))
            found.append(states[0, -_STEPS:])
    return torch.stack(found)


def find_path(wrapper: Any, layout: Layout, backend: str, fused: Fused) -> Path | str:
    """Try the twin against the model. A string says why neither kind of twin will do."""
    model = wrappers.unwrapped(wrapper)
    token, *ids = ordinary_ids(model, 1 + _SHARED + sum(_OWN)).tolist()
    prompts = sorted([ids[: _SHARED + _OWN[0]], ids[:_SHARED] + ids[-_OWN[1] :]])
    expected = _own_states(wrapper, layout, [x + [token] * (_STEPS - 1) for x in prompts])
    if not expected.isfinite().all():
        return "its own states are not finite, so nothing can be compared with them"
    has_graphs = _has_graphs(layout, backend)

    def attempt(reach: Fused) -> Path | str:
        twin, shapes = _twin(model, layout, backend, reach, copies=False), Shapes()
        first = upload(packs.integers(prompts[0]), layout.device)
        twin(first, torch.arange(len(first), device=layout.device), shapes)
        completions = [Completion(i, x, _STEPS, 0) for i, x in enumerate(prompts)]
        job = Job(completions, Distribution(), frozenset(), Packing(), Compute())
        leaves = forest.own_segments(completions, share=True)
        sizes = Sizes(copies=False, rows=len(leaves), prefill=_PASS, pages=8, slots=8, depth=3)
        cache = Cache(shapes, sizes.pages, sizes.slots, layout.device)
        decoder = _Forced(
            twin, layout, cache, job, backend, sizes.rows, sizes.depth, captures=False
        )
        decoder.token, decoder.states = token, []
        schedule.complete(job, leaves, twin, decoder, sizes, backend)
        found = torch.stack(decoder.states, 1)
        own = torch.stack([expected[x.completion.group] for x in leaves if x.completion])
        if not trial.agree(found.flatten(0, 1), own.flatten(0, 1), layout.is_rounded):
            return "its layers give other results on our cache"
        step = functools.partial(decoder.step, sizes.rows)
        return Path(shapes, reach, graphs.fault_in(step, layout.device) if has_graphs else None)

    outcome: Path | str = ""
    for reach in (fused, None) if fused is not None else (None,):
        try:
            with undo.block():
                outcome = attempt(reach)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            outcome = f"its forward fails on our cache ({error!r})"
        if isinstance(outcome, Path):
            break
    return outcome


def _divided(
    job: Job, model: Any, layout: Layout, shapes: Shapes, backend: str
) -> tuple[list[forest.Segment], Sizes]:
    """The completions' own segments, and how the memory is divided for them."""

    def plan(share: bool) -> tuple[list[forest.Segment], Sizes]:
        leaves, weights = forest.own_segments(job.completions, share), Weights.of(model, layout)
        return leaves, budget.sizes_for(job, leaves, layout, shapes, weights, backend)

    # Each branch starts a new page, so a prompt with very many may fit only by itself.
    if job.packing.share:
        with contextlib.suppress(ValueError):
            return plan(share=True)
    return plan(share=False)


def complete(
    job: Job,
    model: Any,
    layout: Layout,
    path: Path,
    backend: str,
    group: "collectives.ProcessGroup | None",
) -> None:
    """Run all the job's completions to their ends. A rank with none only lends its shards."""
    with collectives.failing_together(group, layout.device):
        leaves, sizes = (
            _divided(job, model, layout, path.shapes, backend) if job.completions else ([], None)
        )
    with undo.block():
        twin = _twin(model, layout, backend, path.reach, sizes is not None and sizes.copies)
        if sizes is None:
            return
        captures = _has_graphs(layout, backend) and path.why_no_graph is None
        # An exception's traceback would keep their tensors alive through whatever handles it.
        cache = Cache(path.shapes, sizes.pages, sizes.slots, layout.device)
        undo.on_exit(vars(cache).clear)
        memory.leave_room(layout.device)  # while it captures a graph, the allocator frees nothing
        decoder = Decoder(twin, layout, cache, job, backend, sizes.rows, sizes.depth, captures)
        undo.on_exit(vars(decoder).clear)
        schedule.complete(job, leaves, twin, decoder, sizes, backend)
