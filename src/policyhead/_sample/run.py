"""Chooses between the sampler's own path and `generate`, and runs a job on that one."""

from typing import Any

import torch
import torch.distributed as dist

from policyhead._backends import interface as backends
from policyhead._head.records import Compute
from policyhead._hf import foreign, parallel, wrappers
from policyhead._hf.layout import Layout
from policyhead._hf.profile import Profile
from policyhead._hf.runner import ForeignCodeChanged, Runner, claim
from policyhead._runtime import collectives, undo
from policyhead._runtime.torch_modes import working_on
from policyhead._sample import fast, generate
from policyhead._sample.job import Job


def ranks_of(wrapper: Any) -> "collectives.ProcessGroup | None":
    """Those that must sample at once, since each holds only a part of the weights."""
    is_together = parallel.shards_weights(wrapper) and collectives.world_size() > 1
    return dist.group.WORLD if is_together else None


def _layout_now(wrapper: Any, group: "collectives.ProcessGroup | None") -> tuple[Layout, list[str]]:
    """The twin runs no hooks, so one pass of the model shows that they still only look.

    Returns:
        The layout, and the names of the hooks that put something else in place of what they get.
    """
    profile = Profile.of(model := wrappers.unwrapped(wrapper))
    is_training = any(module.training for module in wrappers.modules(wrapper))
    layout = profile.layout(wrapper, group, evaluating=is_training)
    runner = Runner(wrapper, model, layout, Compute(backend="torch"), evaluating=True)
    may_change = runner.may_change and layout.kind != "alone"
    if not any(collectives.gather(may_change, group, layout.device)):
        return layout, []
    change, hooks = "", list[str]()
    try:
        with undo.block():
            undo.on_exit(lambda: parallel.reshard(wrapper))
            foreign.note_replacing_hooks(wrappers.modules(model), hooks)
            runner.hold().run(runner.empty_pack())
    except ForeignCodeChanged as error:
        change = error.what
    if change := collectives.any_reason(change, group, layout.device):
        profile.distrust(change)
        layout = profile.layout(wrapper, group, evaluating=is_training)
    return layout, hooks


@undo.restoring
def run_job(wrapper: Any, job: Job, may_generate: bool = True) -> str | None:
    """Fill in the job's completions. Every way of sampling enters here.

    Returns:
        Without `may_generate`, why the model has no fast path; then nothing has been drawn.
    """
    model, group = wrappers.unwrapped(wrapper), ranks_of(wrapper)
    claim(model)
    undo.on_failure(lambda: parallel.end_forward(wrapper))
    profile = Profile.of(model)
    with torch.inference_mode(False), torch.no_grad():
        layout, hooks = _layout_now(wrapper, group)
        backend = backends.choose(job.compute.backend, layout.device, layout.dtype)
        path = fast.path_for(job, wrapper, layout, hooks, backend, group)
        if isinstance(path, fast.Path):
            # A patched trainer must go on working in a program that turns warnings into errors.
            if path.why_no_graph and may_generate:
                profile.warn_once(f"samples without CUDA graphs: {path.why_no_graph}")
            with working_on(layout.device):
                fast.complete(job, model, layout, path, backend, group)
            return None
        if not may_generate:
            return path
        profile.warn_once(f"samples through generate, and shares no prompt: {path}")
        generate.Generator(wrapper, layout, group).complete(job)
        return None
