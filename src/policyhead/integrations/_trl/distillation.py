"""Gives TRL's `DistillationTrainer` our divergence, and shared prefixes within each batch.

The trainer's `_compute_loss` runs the two backbones and hands their hidden states to a function of
its module. One trainer gets a copy of that method in which the name means our function, so TRL's
own code still chooses the rows, the teachers and the normaliser, and no other trainer changes.
"""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from policyhead import objectives
from policyhead._head.records import Compute, Head, Teacher
from policyhead._hf.overrides import Overrides
from policyhead._hf.sharing import Sharing
from policyhead._hf.wrappers import unwrapped
from policyhead._loss.batch import Batch
from policyhead._loss.losses import linear_policy_loss
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, undo
from policyhead.integrations._trl import trainers

_TRL_LOSS_NAME = "_chunked_divergence_loss"


def _head(
    hidden: Tensor, weight: Any, bias: Any, logit_scale: float, softcap: float | None
) -> Head:
    if checks.is_dtensor(weight):  # FSDP2 has not gathered it, since the head is never called
        weight, bias = weight.full_tensor(), None if bias is None else bias.full_tensor()
    if not torch.is_autocast_enabled(hidden.device.type):
        weight = weight.to(hidden.dtype)  # as in TRL; we would take the wider of the two
    return Head(weight, bias=bias, logit_scale=logit_scale, softcap=softcap)


def _divergence_loss(
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    *,
    compute: Compute | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropies, and the number of live tokens."""
    student = _head(
        student_hidden_states, student_lm_head_weight, student_lm_head_bias, student_logit_scale,
        student_final_logit_softcapping,
    )  # fmt: skip
    teacher = _head(
        teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias, teacher_logit_scale,
        teacher_final_logit_softcapping,
    )  # fmt: skip
    live = completion_mask != 0
    count = live.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    batch = Batch(
        targets=torch.zeros_like(live, dtype=torch.int64),  # the divergence reads none
        mask=live,
        advantages=None,
        weights=live / torch.as_tensor(divisor, device=live.device),
        teacher=Teacher(teacher_hidden_states, teacher),
    )
    if beta in (0, 1):
        objective = objectives.distill(kind="reverse_kl" if beta else "forward_kl")
    else:
        objective = objectives.distill(kind="jsd", beta=beta)
    out = linear_policy_loss(
        student_hidden_states, student, batch, objective, temperature=temperature, entropy=True,
        compute=compute,
    )  # fmt: skip
    assert out.logprobs.entropy is not None
    return out.loss, out.logprobs.entropy.sum(), count


def _why_not(trainer: Any, method: Any) -> str | None:
    if "_compute_loss" in vars(trainer):
        return "its _compute_loss has been replaced"
    theirs = getattr(method, "__globals__", {}).get(_TRL_LOSS_NAME)
    if theirs is None or _TRL_LOSS_NAME not in method.__code__.co_names:
        return "its _compute_loss is not the one of TRL 1.15 to 1.20"
    ours = list(inspect.signature(_divergence_loss).parameters)[:-1]
    if changes := set(inspect.signature(theirs).parameters) ^ set(ours):
        return f"this TRL's divergence differs from 1.20's in {sorted(changes)}"
    if getattr(trainer.args.deepspeed_plugin, "zero_stage", 0) == 3:
        return "under ZeRO-3 it gathers both heads itself"
    return None


@dataclass(frozen=True)
class _ComputeLoss:
    """One trainer's `_compute_loss`. It shares prefixes only here, and not in `generate`."""

    method: Callable[..., Any]
    sharing: dict[Any, Sharing]  # by model, since one may have several roles
    compute: Compute | None

    @undo.restoring
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        holder = Overrides()
        for model, sharing in self.sharing.items():
            sharing.add_to(holder, model, self.compute)
        holder.apply()
        return self.method(*args, **kwargs)


def install(trainer: Any, compute: Compute | None, packing: Packing | None) -> Compute | None:
    """Returns `compute`, or in place of None that of an earlier patch."""
    if (earlier := remove(trainer)) is not None:
        compute = compute or earlier.compute
    method = getattr(type(trainer), "_compute_loss", None)
    if reason := _why_not(trainer, method):
        trainers.warn([reason])
        return compute
    assert method is not None
    names = method.__globals__ | {
        _TRL_LOSS_NAME: functools.partial(_divergence_loss, compute=compute)
    }
    ours = types.FunctionType(
        method.__code__, names, method.__name__, method.__defaults__, method.__closure__
    )
    sharing: dict[Any, Sharing] = {}
    if packing is not None:
        several = getattr(trainer, "teacher_models", None) or {}
        teachers = [*several.values(), getattr(trainer, "teacher_model", None)]
        sharing = {unwrapped(teacher): Sharing(packing.share) for teacher in teachers}
        sharing[unwrapped(trainer.model)] = trainers.sharing_for(trainer, packing)
        sharing.pop(None, None)
    trainer._compute_loss = _ComputeLoss(types.MethodType(ours, trainer), sharing, compute)
    return compute


def remove(trainer: Any) -> _ComputeLoss | None:
    """Take our method off the trainer and return it. Somebody else's stays."""
    is_ours = isinstance(vars(trainer).get("_compute_loss"), _ComputeLoss)
    return vars(trainer).pop("_compute_loss") if is_ours else None
