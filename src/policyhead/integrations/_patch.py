"""`patch` and `unpatch`."""

from typing import Any, TypeVar

from policyhead._head.records import Compute, checked_compute
from policyhead.integrations import _layers, _model, _trl
from policyhead.integrations._finish import Unservable

T = TypeVar("T")


def _model_in(value: object) -> Any:
    model = _layers.unwrapped(value)
    if model is None:
        raise TypeError(
            "expected a Hugging Face causal model, or TRL's GRPOTrainer or RLOOTrainer, got "
            f"{type(value).__name__}. With any other model, call linear_logprobs or "
            "linear_policy_loss on its hidden states"
        )
    return model


def patch(trainer_or_model: T, *, compute: Compute | None = None) -> T:
    """Give this library's head to one Hugging Face causal model, or to one TRL trainer.

    A `GRPOTrainer` or `RLOOTrainer` then gets its policy's and its reference's log-probabilities
    from here, and keeps its own loss and metrics. A model that cannot be served stays with TRL's
    head, and a warning says why.

    A model is called as before. With the keyword `policyhead=fn` it forms no logits and returns
    `fn(hidden, head)`, which must be a `LogProbs` or a `LossOutput`.

    Args:
        trainer_or_model: a model may be inside PEFT, DDP, FSDP2, DeepSpeed or `torch.compile`.
        compute: the default for calls on that head. None keeps what an earlier `patch` set.

    Returns:
        Its argument.

    Raises:
        ValueError: for a model whose logits a `Head` cannot describe, such as one with an adapter
            or quantisation on its head.
    """
    checked_compute(compute)
    if _trl.is_trainer(trainer_or_model):
        _trl.patch(trainer_or_model, compute)
        return trainer_or_model
    model = _model_in(trainer_or_model)
    try:
        _model.patch(model, compute)
    except Unservable as reason:
        raise _model.refusal(model, reason) from reason.__cause__
    return trainer_or_model


def unpatch(trainer_or_model: T) -> T:
    """Undo `patch`, if it was applied, and return the argument."""
    if _trl.is_trainer(trainer_or_model):
        _trl.unpatch(trainer_or_model)
    else:
        _model.unpatch(_model_in(trainer_or_model))
    return trainer_or_model
