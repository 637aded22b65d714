"""Liger's eight loss types as objectives, and its normalisers."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead import objectives
from policyhead._loss.objective import Level, Objective, Reduction, Terms, Tokens, loss_of, terms_of
from policyhead._loss.static import padded_terms
from policyhead._runtime import checks, collectives
from policyhead.objectives._clipped import Clipped
from policyhead.objectives._modified import Modifier, reporting

_CLIPPED: dict[str, Reduction] = {
    "grpo": "sequence_mean",
    "bnpo": "microbatch_mean",
    "dr_grpo": "fixed_length",
    "dapo": "token_mean",
    "luspo": "sequence_sum",
}


@dataclass(frozen=True)
class _TwoSided(Clipped):
    """`delta` caps the ratio in the unclipped branch only, and never counts as a clip."""

    delta: float = math.inf

    def caps(self, high: float, dtype: torch.dtype) -> tuple[float, float]:
        # Where A < 0 the larger branch wins, so a delta below the upper bound leaves that bound.
        return min(math.log(self.delta), high), max(math.log(self.delta), high)


@dataclass(frozen=True)
class _RewardedClips(Modifier):
    """Liger counts a capped CISPO ratio only where the advantage is positive."""

    def __call__(self, tokens: Tokens) -> Terms:
        terms = terms_of(self.inner, tokens)
        capped = (terms.metrics or {})["clip_high"]
        return reporting(terms, clip_fraction=capped & (tokens.advantages > 0))


def check_shared(tau_pos: float, tau_neg: float, delta: float | None) -> None:
    checks.number("sapo_temperature_pos", tau_pos, above=0)
    checks.number("sapo_temperature_neg", tau_neg, above=0)
    if delta is not None:
        checks.number("delta", delta, above=0)


def _vespo(k_pos: float, lambda_pos: float, k_neg: float, lambda_neg: float) -> Objective:
    return objectives.vespo(
        k_pos=checks.number("vespo_k_pos", k_pos, at_least=0),
        lambda_pos=max(checks.number("vespo_lambda_pos", lambda_pos), 1e-4),
        k_neg=checks.number("vespo_k_neg", k_neg, at_least=0),
        lambda_neg=max(checks.number("vespo_lambda_neg", lambda_neg), 1e-4),
    )


@functools.lru_cache(maxsize=32, typed=True)  # equal options give one object, and so one graph
def objective_for(
    loss_type: str,
    importance_sampling_level: str,
    *,
    epsilons: tuple[tuple[str, float], tuple[str, float]],
    delta: float | None,
    sapo: tuple[float, float],
    vespo: tuple[float, float, float, float],
    beta: float,
    use_bias_correction_kl: bool,
) -> Objective:
    """`epsilons` holds the low one and the high one, under the caller's names for them."""
    checks.choice("loss_type", loss_type, [*_CLIPPED, "cispo", "sapo", "vespo"])
    checks.choice("importance_sampling_level", importance_sampling_level, ("token", "sequence"))
    check_shared(*sapo, delta)
    (low_name, low), (high_name, high) = epsilons
    by_sequence = importance_sampling_level == "sequence"
    level: Level = "sequence" if by_sequence else "token"
    if loss_type in _CLIPPED:
        low = min(checks.number(low_name, low, at_least=0), 1.0)
        high = checks.number(high_name, high, at_least=0)
        bounds = (low, high, None, level)
        fn = Clipped(*bounds) if delta is None else _TwoSided(*bounds, delta)
        objective = fn.reduced_by(_CLIPPED[loss_type])
    elif by_sequence:
        raise ValueError(
            f"loss_type={loss_type!r} has no sequence-level ratio; "
            "use importance_sampling_level='token'"
        )
    elif delta is not None:
        raise ValueError(f"loss_type={loss_type!r} has no clip for delta to act on; use delta=None")
    elif loss_type == "cispo":
        objective = objectives.cispo(max_ratio=checks.number(high_name, high, above=0))
        objective = replace(objective, fn=_RewardedClips(objective.fn))
    elif loss_type == "sapo":
        objective = objectives.sapo(tau_pos=sapo[0], tau_neg=sapo[1])
    else:
        objective = _vespo(*vespo)
    if not checks.number("beta", beta, at_least=0):
        return objective
    if not use_bias_correction_kl:
        return objectives.with_kl(objective, beta)
    return objectives.with_kl(objective, beta, ratio="sequence" if by_sequence else "token")


def policy_weights(ratio: Tensor, live: Tensor, loss_type: str) -> Tensor:
    """`vllm_is_ratio` as `[B, T]`."""
    (rows, length), shape = live.shape, checks.floats("vllm_is_ratio", ratio, live.device).shape
    if shape not in ((rows,), (rows, 1), (rows, length)):
        raise ValueError(
            f"vllm_is_ratio must be ({rows},), ({rows}, 1) or ({rows}, {length}), "
            f"got {tuple(shape)}"
        )
    each = (ratio.unsqueeze(1) if len(shape) == 1 else ratio).expand(live.shape)
    if loss_type != "vespo":
        return each
    # Liger floors a weight where the core would drop its token, and counts a row's weight once.
    each = each.to(checks.accum_dtype(each.dtype)).clamp(min=1e-8)
    return each if shape == live.shape else each.where(live.cumsum(1) == 1, 1.0)


def mask_decides(reduction: Reduction, num_items_in_batch: Tensor | float | None) -> bool:
    """Whether `divisors` needs only this call's mask, however that is padded."""
    if reduction == "token_mean":
        return num_items_in_batch is None and collectives.world_size() == 1
    return reduction != "fixed_length"


def _tokens_per_rank(live: Tensor, given: Tensor | float | None, dtype: torch.dtype) -> Tensor:
    ranks = collectives.world_size()
    if given is None:
        count = live.sum()
        if ranks > 1:
            dist.all_reduce(count)
    elif not isinstance(given, Tensor):
        number = checks.number("num_items_in_batch", given, at_least=0)
        count = live.new_full((), number, dtype=dtype)
    elif given.numel() == 1:
        count = given.detach().reshape(()).to(live.device, non_blocking=live.is_cuda)
    else:
        raise ValueError(f"num_items_in_batch must be one number, got shape {tuple(given.shape)}")
    count = count.to(dtype)
    return count / ranks if ranks > 1 else count


def divisors(
    reduction: Reduction,
    live: Tensor,
    dtype: torch.dtype,
    max_completion_length: int | None,
    num_items_in_batch: Tensor | float | None,
) -> Tensor:
    """What each token's loss is divided by: a scalar, or `[B, 1]`.

    Unlike `loss_weights`, which counts an optimizer step on the host, these stay on the device,
    and all but the token mean's are local to the call.
    """
    rows, length = live.shape
    if reduction == "token_mean":
        count = _tokens_per_rank(live, num_items_in_batch, dtype)
    elif reduction == "microbatch_mean":
        count = live.sum(dtype=dtype)
    elif reduction == "sequence_mean":
        count = live.sum(1, keepdim=True, dtype=dtype) * rows
    elif reduction == "fixed_length":
        if max_completion_length is not None:
            length = checks.count("max_completion_length", max_completion_length)
        count = live.new_full((), rows * length, dtype=dtype)
    else:
        count = live.new_full((), rows, dtype=dtype)
    return count.clamp(min=1)


@dataclass(frozen=True)
class Padded:
    """A `PaddedLoss`: the loss, the KL if there is one, and the clips; per token or reduced."""

    objective: Objective
    names: tuple[str, ...]  # of the inputs: fields of `Batch`, and perhaps "divisors"
    reduce: bool
    differentiable: int = 1

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        fields = dict(zip(self.names, inputs, strict=True))
        by = fields.pop("divisors", None)
        terms = padded_terms(self.objective, logp, live, fields)
        loss = loss_of(terms)
        metrics = {"clip_fraction": torch.zeros_like(loss), **(terms.metrics or {})}
        names = [name for name in ("kl", "clip_fraction") if name in metrics]
        reports = [metrics[name].detach().to(loss.dtype).view(live.shape) for name in names]
        loss = loss.view(live.shape)
        if not self.reduce:
            return [loss, *reports]
        reduction = self.objective.reduction
        by = (
            divisors(reduction, live, loss.dtype, None, None) if by is None else by.where(live, 1.0)
        )
        count = live.sum().clamp(min=1)
        return [(loss / by).sum(), *(report.sum() / count for report in reports)]
