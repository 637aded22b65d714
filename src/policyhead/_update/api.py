"""`forward_backward` and `score`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from policyhead._head.records import Compute, LogProbs
from policyhead._loss.objective import Objective, check_teacher
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, collectives
from policyhead._runtime.torch_modes import eager
from policyhead._update.passes import Passes
from policyhead._update.rollouts import Rollouts
from policyhead._update.step import Step, StepOutput
from policyhead.integrations._accumulation import Accumulation


@eager
def forward_backward(
    model: nn.Module,
    rollouts: Rollouts,
    objective: Objective,
    *,
    temperature: float = 1.0,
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

    Args:
        model: a Hugging Face causal model, bare or inside PEFT, DDP, FSDP, DeepSpeed or
            `torch.compile`. It need not be patched, and is left as it was.
        rollouts: this rank's rollouts for the step. Another rank may run them.
        objective: from `policyhead.objectives`, or your own.
        temperature: the one that the rollouts were sampled at.
        entropy: report the entropy even if the objective does not need it.
        max_length: for the `"fixed_length"` reduction, as in Dr. GRPO.
        group: the data-parallel ranks, whose gradients the wrapper averages. They must pass equal
            settings. Required in a job of several ranks; `"local"` opts out.
        backward: called on each pass's loss in place of its own `backward`, such as
            `accelerator.backward` or `lambda loss: scaler.scale(loss).backward()`. Backpropagate
            other checkpointed graphs outside this call, since their layers would be replayed fused.
        packing: the size of a pass, sharing, and what becomes of ties.
        compute: backend and memory settings.
        teacher: for `objectives.distill` and `objectives.with_teacher`: a second model with the
            same vocabulary, bare or wrapped, in eval mode. It runs the same trees, with no graph.

    Raises:
        ValueError: for a bad rollout, which it names, before any gradient is touched.

    Warns:
        UserWarning: once for each model, if the rollouts have no `old_logp`, and a `sampler_logp`
            that is far from the model's and that the objective ignores.
    """
    checks.instance("objective", objective, Objective)
    checks.flag("entropy", entropy)
    check_teacher(objective, teacher)
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "forward_backward cannot run under no_grad or inference_mode. For log-probabilities "
            "alone, call score"
        )
    passes = Passes(
        model, rollouts, temperature=temperature, entropy=entropy or objective.needs_entropy,
        group=group, packing=packing, compute=compute, teacher=teacher,
        divergence=objective._divergence,
    )  # fmt: skip
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(
            "no parameter of the model requires a gradient; to only run it, call score"
        )
    accumulation = Accumulation(model, backward, passes.group)
    # The ranks' gradients must add up, but their wrapper takes the mean.
    return Step(passes, objective, max_length, scale=passes.ranks).run(accumulation)


@eager
def score(
    model: nn.Module,
    rollouts: Rollouts,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    group: collectives.Group = None,
    packing: Packing | None = None,
    compute: Compute | None = None,
) -> list[LogProbs]:
    """Each completion's log-probabilities, without a graph: for `old_logp` or `ref_logp`.

    Results run along each completion, are 0 where masked, and come in the order of `rollouts`.
    Ties are scored too. The arguments are those of `forward_backward`.
    """
    return Passes(
        model, rollouts, temperature=temperature, entropy=entropy, group=group, packing=packing,
        compute=compute,
    ).score()  # fmt: skip
