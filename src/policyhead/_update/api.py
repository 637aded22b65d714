"""`forward_backward` and `score`."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from policyhead._head.records import Compute, LogProbs
from policyhead._hf import parallel
from policyhead._hf.wrappers import walking_once
from policyhead._loss.objective import Objective, check_teacher
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, collectives
from policyhead._runtime.torch_modes import eager
from policyhead._update.accumulation import ByWrappers
from policyhead._update.request import checked_request
from policyhead._update.rollouts import Rollouts
from policyhead._update.step import StepOutput, run_scoring, run_step


@eager
@walking_once
def forward_backward(
    model: nn.Module,
    rollouts: Rollouts,
    objective: Objective,
    *,
    temperature: float | None = None,
    entropy: bool = False,
    max_length: int | None = None,
    group: collectives.Group = None,
    backward: Callable[[Tensor], object] | None = None,
    packing: Packing | None = None,
    compute: Compute | None = None,
    teacher: nn.Module | None = None,
) -> StepOutput:
    """Add one optimizer step's gradient to the model's parameters. Then call `optimizer.step()`.

    The gradient is that of running each rollout alone. But a prefix that rollouts share runs once,
    nothing is padded, and a rollout whose gradient is provably 0 gets no backward. Whatever is
    defined per micro-batch, such as an objective of batch scope, takes the whole step as one.

    A step is all or nothing. After an exception, gradients that were None are None again, and any
    others must be cleared before the next call or optimizer step, which refuse them.

    Args:
        model: a Hugging Face causal model, bare or inside PEFT, DDP, FSDP, DeepSpeed or
            `torch.compile`. It need not be patched, and is left as it was.
        rollouts: this rank's rollouts for the step. Another rank may run them.
        objective: from `policyhead.objectives`, or your own.
        temperature: the one that the rollouts were sampled at. None takes theirs, or else 1.
        entropy: report the entropy even if the objective does not need it.
        max_length: for the `"fixed_length"` reduction, as in Dr. GRPO.
        group: the data-parallel ranks, over which the gradient is averaged. They must pass equal
            settings. Required in a job of several ranks; `"local"` opts out.
        backward: called on each pass's loss in place of its own `backward`, such as
            `accelerator.backward` or `lambda loss: scaler.scale(loss).backward()`.
        packing: the memory, sharing, and what becomes of ties.
        compute: backend and memory settings.
        teacher: for `objectives.distill` and `objectives.with_teacher`: a second model with the
            same vocabulary, bare or wrapped. It runs the same trees, in eval mode, with no graph.

    Raises:
        ValueError: for a bad rollout, which it names, before any gradient is touched. Also for
            rollouts with no `old_logp`, and a `sampler_logp` that is far from the model's and that
            the objective ignores.
    """

    def check() -> dict[str, object]:
        checks.instance("objective", objective, Objective)
        check_teacher(objective, teacher)
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "forward_backward cannot run under no_grad or inference_mode. For "
                "log-probabilities alone, call score"
            )
        declared = objective.reduction, objective.scope, objective.zero_at_ties
        return {
            "objective": (*declared, objective.needs_entropy),
            "divergence": objective._divergence,
            "max_length": max_length,
        }

    request = checked_request(
        model, rollouts, temperature=temperature, entropy=entropy, group=group, packing=packing,
        compute=compute, teacher=teacher, check_more=check,
    )  # fmt: skip
    request = dataclasses.replace(request, entropy=entropy or objective.needs_entropy)
    with collectives.failing_together(request.group, parallel.device_of(model)):
        accumulation = ByWrappers(model, backward, request.group)
    return run_step(request, objective, max_length, accumulation)


@eager
@walking_once
def score(
    model: nn.Module,
    rollouts: Rollouts,
    *,
    temperature: float | None = None,
    entropy: bool = False,
    group: collectives.Group = None,
    packing: Packing | None = None,
    compute: Compute | None = None,
) -> list[LogProbs]:
    """Each completion's log-probabilities, without a graph: for `old_logp` or `ref_logp`.

    Results run along each completion, are 0 where masked, and come in the order of `rollouts`.
    Ties are scored too. The arguments are those of `forward_backward`.
    """
    request = checked_request(
        model, rollouts, temperature=temperature, entropy=entropy, group=group, packing=packing,
        compute=compute,
    )  # fmt: skip
    scores, _ = run_scoring(request)
    return scores
