"""`patch` and `unpatch`."""

from typing import Any, Literal, TypeVar

from policyhead._head.records import Compute, checked_compute
from policyhead._hf import patched
from policyhead._hf.head import refusal
from policyhead._hf.profile import Profile
from policyhead._hf.sharing import Sharing
from policyhead._hf.transform import UnsupportedModel
from policyhead._hf.wrappers import unwrapped
from policyhead._packing.plan import Packing
from policyhead._runtime import checks
from policyhead.integrations._trl import distillation, head, step, trainers
from policyhead.integrations._trl import sampling as trl_sampling

T = TypeVar("T")

_BY_CALL = ("SFTTrainer", "DPOTrainer", "KTOTrainer", "DistillationTrainer")
_HEAD_ONLY = ("AsyncGRPOTrainer",)  # which makes trees of its own
_TRAINERS = trainers.BY_STEP + _BY_CALL + _HEAD_ONLY


def _model_in(value: object) -> Any:
    model = unwrapped(value)
    if model is None:
        raise TypeError(
            f"expected a Hugging Face causal model, or TRL's {', '.join(_TRAINERS)}; got "
            f"{type(value).__name__}. With any other model, call linear_logprobs or "
            "linear_policy_loss on its hidden states"
        )
    return model


def _models(trainer: Any) -> list[Any]:
    return [x for x in (trainer.model, getattr(trainer, "ref_model", None)) if x is not None]


def _check_memory(packing: Packing | Literal[False] | None, is_used: bool) -> None:
    if packing and packing.memory_bytes is not None and not is_used:
        raise ValueError(
            "memory_bytes bounds the steps of a GRPOTrainer or RLOOTrainer, and policyhead's "
            "sampling for a DistillationTrainer. Here your own batches decide the memory"
        )


def _check_within_calls(packing: Packing) -> None:
    if packing != Packing(share=packing.share, memory_bytes=packing.memory_bytes):
        raise ValueError(
            "max_tokens and ties apply to GRPOTrainer and RLOOTrainer, whose steps are regrouped. "
            "Here prefixes are shared within each call, so Packing takes only share"
        )


def _patch_model(
    model: Any, compute: Compute | None, packing: Packing | Literal[False] | None
) -> None:
    _check_memory(packing, is_used=False)
    if packing:
        _check_within_calls(packing)
    forward = patched.patch(model, compute)
    if packing is not None:
        forward.sharing = Sharing(packing.share) if packing else None
    if head.has_fused_head(model):  # it belongs to a TRL trainer, which makes only fused calls
        try:
            forward.fused = head.read_contract(model)
        except UnsupportedModel as reason:
            trainers.warn([str(reason)])


def _patch_trainer(
    trainer: Any, compute: Compute | None, packing: Packing | Literal[False] | None, sampling: bool
) -> None:
    by_step = trainers.is_trainer(trainer, *trainers.BY_STEP)
    if trainers.is_trainer(trainer, *_HEAD_ONLY):
        if packing:
            raise ValueError("AsyncGRPOTrainer packs its rollouts itself; leave out packing")
        packing = False
    packing = Packing() if packing is None else packing
    if packing and not by_step:
        _check_within_calls(packing)
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    is_sliced = any(getattr(parallelism, x, False) for x in ("cp_enabled", "sp_enabled"))
    samples = sampling and trl_sampling.calls_generate(trainer)
    _check_memory(packing, (by_step or samples) and not is_sliced)
    if packing and is_sliced:
        note = "gets the head alone: each rank holds only a slice of every sequence"
        Profile.of(unwrapped(trainer.model)).warn_once(note)
        packing = False
    trl_sampling.remove(trainer)
    if trainers.is_trainer(trainer, "DistillationTrainer"):  # it never calls its models' heads
        compute = distillation.install(trainer, compute, packing or None)
    else:
        _patch_update(trainer, compute, packing or None)
    if packing and sampling and trl_sampling.has_seam(trainer):
        trl_sampling.install(trainer, packing, compute)


def _patch_update(trainer: Any, compute: Compute | None, packing: Packing | None) -> None:
    step.remove(trainer)
    by_step, reasons = trainers.is_trainer(trainer, *trainers.BY_STEP), []
    for wrapped in _models(trainer):
        try:
            if (model := unwrapped(wrapped)) is None:
                raise UnsupportedModel(f"a {type(wrapped).__name__} is not a Hugging Face model")
            if packing and by_step and trainers.predates_fused_head():
                if getattr(trainer, "loss_type", None) == "luspo":
                    raise UnsupportedModel("before TRL 1.15, its luspo loss reads the padding")
                continue  # all goes through the trainer's own methods
            fused = head.read_contract(model)
            forward = patched.patch(model, compute)
            forward.fused = fused
            compute = forward.compute  # None has kept an earlier patch's, which then serves all
            forward.sharing = trainers.sharing_for(trainer, packing) if packing else None
        except UnsupportedModel as reason:
            reasons.append(str(reason))
    if reasons:
        trainers.warn(reasons)
    elif packing and by_step:
        step.install(trainer, packing, compute)


def patch(
    trainer_or_model: T,
    *,
    compute: Compute | None = None,
    packing: Packing | Literal[False] | None = None,
    sampling: bool = True,
) -> T:
    """Make one TRL trainer's steps faster, or give one Hugging Face causal model this head.

    A trainer keeps its config, its loss, its update and its logs. `GRPOTrainer` and `RLOOTrainer`
    run each optimizer step as prefix trees, as `forward_backward` does. `SFTTrainer`, `DPOTrainer`,
    `KTOTrainer` and `DistillationTrainer` share prefixes and drop padding within each batch, and
    `AsyncGRPOTrainer` gets the head. What cannot be served stays with TRL, and a warning says why.

    Where `GRPOTrainer`, `RLOOTrainer` and `DistillationTrainer` would call `generate`, they sample
    as `sample` does. The distribution is theirs, with dropout off, but the draws are not. What
    cannot be served stays with `generate`, and the logger `policyhead` says why.

    A model is called as before. With the keyword `policyhead=fn` it forms no logits and returns
    `fn(hidden, head)`: tensors, `LogProbs` or `LossOutput`s, alone or in tuples, lists and dicts.

    Args:
        trainer_or_model: a model may be inside PEFT, DDP, FSDP2, DeepSpeed or `torch.compile`.
        compute: the default for calls on that head. None keeps what an earlier `patch` set.
        packing: False gives the head alone. For a trainer, None means `Packing()`. A model
            shares prefixes within each `policyhead=` call only if it is given a `Packing`.
        sampling: False leaves all sampling to TRL, and so keeps a seed's completions.

    Returns:
        Its argument.

    Raises:
        ValueError: for a model whose logits a `Head` cannot describe, such as one with DoRA or
            quantisation on its head.
    """
    checked_compute(compute)
    checks.flag("sampling", sampling)
    if not (packing is None or packing is False):
        checks.instance("packing", packing, Packing)
    if trainers.is_trainer(trainer_or_model, *_TRAINERS):
        _patch_trainer(trainer_or_model, compute, packing, sampling)
        return trainer_or_model
    model = _model_in(trainer_or_model)
    try:
        _patch_model(model, compute, packing)
    except UnsupportedModel as reason:
        raise refusal(model, reason) from reason.__cause__
    return trainer_or_model


def unpatch(trainer_or_model: T) -> T:
    """Undo `patch`, if it was applied, and return the argument."""
    if trainers.is_trainer(trainer_or_model, *_TRAINERS):
        trl_sampling.remove(trainer_or_model)
    if trainers.is_trainer(trainer_or_model, "DistillationTrainer"):
        distillation.remove(trainer_or_model)
    elif trainers.is_trainer(trainer_or_model, *_TRAINERS):
        step.remove(trainer_or_model)
        for model in filter(None, map(unwrapped, _models(trainer_or_model))):
            patched.unpatch(model)
    else:
        patched.unpatch(_model_in(trainer_or_model))
    return trainer_or_model
