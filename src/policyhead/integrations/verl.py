"""The verl plug-in. Importing it is the opt-in, and affects the whole process.

verl imports it when given `actor_rollout_ref.model.external_lib=policyhead.integrations.verl`.
It then runs whole mini-batches on the tree if the model's config has `policyhead_share_prefixes`,
serves verl's fused head (`use_fused_kernels=True`, `impl_backend=torch`), and adds the loss modes
`policyhead_*`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import register_policy_loss
from verl.utils.torch_functional import masked_mean

import policyhead as ph
from policyhead import objectives
from policyhead._runtime import checks
from policyhead.integrations._verl import setup
from policyhead.integrations._verl.loss import OBJECTIVES

__all__ = ["register"]

# verl's `loss_agg_mode`: our reduction, and the global count that it divides by.
_MODES = {
    "token-mean": ("token_mean", "batch_num_tokens"),
    "token-sum": ("sum", None),
    "seq-mean-token-mean": ("sequence_mean", "global_batch_size"),
    "seq-mean-token-sum": ("sequence_sum", "global_batch_size"),
    "seq-mean-token-sum-norm": ("fixed_length", "global_batch_size"),
}
_METRIC_NAMES = {"clip_fraction": "pg_clipfrac"}  # what verl's dashboards look for


def _weights(mask: Tensor, mode: str, counts: dict[str, Any]) -> Tensor:
    """verl has counted the whole step already, so nothing is exchanged here."""
    checks.choice("loss_agg_mode", mode, tuple(_MODES))
    reduction, name = _MODES[mode]
    ranks = counts.get("dp_size", 1)
    count = 1 if name is None else counts.get(name)
    if count is None:
        if ranks > 1:
            raise ValueError(f"with {ranks} ranks, config.global_batch_info must hold {name}")
        count = mask.sum() if name == "batch_num_tokens" else mask.any(-1).sum()
    length = counts.get("loss_scale_factor") or mask.shape[-1]
    return ph.loss_weights(
        mask,
        reduction,
        max_length=length if reduction == "fixed_length" else None,
        denominator=float(count) / ranks,  # since the ranks' gradients are averaged
        group="local",
    )


class _Call(NamedTuple):
    """What verl hands to a loss."""

    old_logp: Tensor
    logp: Tensor
    advantages: Tensor
    mask: Tensor
    mode: str
    counts: dict[str, Any]
    correction: Tensor | None


def _as_given(call: _Call) -> _Call:
    return call


def _as_verls_sapo(call: _Call) -> _Call:
    return call._replace(mode="seq-mean-token-mean")


def _as_verls_gmpo(call: _Call) -> _Call:
    """A mean over this micro-batch's rows, each weighed by the geometric mean of its correction."""
    if call.correction is not None:
        logs = (call.correction + 1e-10).log()  # verl's own guard against a weight of 0
        mean = masked_mean(logs, call.mask, axis=-1)
        call = call._replace(correction=mean.exp()[:, None].expand_as(logs))
    return call._replace(
        # verl multiplies each log-ratio by its advantage's sign twice, which erases it at 0.
        logp=call.logp.where(call.advantages != 0, call.old_logp),
        mode="seq-mean-token-mean",
        counts={"global_batch_size": len(call.mask)},
    )


def register(name: str, objective: ph.Objective | Callable[[Any], ph.Objective]) -> None:
    """Make an objective available as `actor.policy_loss.loss_mode=<name>`.

    verl's `loss_agg_mode` takes the place of the objective's reduction, and its rollout correction
    arrives as `policy_weights`. verl adds KL and entropy itself: the objective sees neither
    `ref_logp` nor `entropy`.

    Args:
        name: the loss mode.
        objective: an `Objective`, or a function from verl's actor config to one.
    """
    if not (isinstance(objective, ph.Objective) or callable(objective)):
        raise TypeError(
            "objective must be an Objective, or a function from the actor's config to one, got "
            f"{type(objective).__name__}"
        )
    _register(name, objective, _as_given)


def _register(
    name: str,
    objective: ph.Objective | Callable[[Any], ph.Objective],
    adapt: Callable[[_Call], _Call],
) -> None:
    def objective_for(config: Any) -> ph.Objective:
        return objective if isinstance(objective, ph.Objective) else objective(config)

    def loss(
        old_log_prob: Tensor,
        log_prob: Tensor,
        advantages: Tensor,
        response_mask: Tensor,
        loss_agg_mode: str,
        config: Any,
        rollout_is_weights: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        tensors = old_log_prob, log_prob, advantages, response_mask
        call = adapt(_Call(*tensors, loss_agg_mode, config.global_batch_info, rollout_is_weights))
        batch = ph.Batch(
            targets=torch.zeros_like(call.mask, dtype=torch.long),  # only their shape is read
            mask=call.mask,
            advantages=call.advantages,
            weights=_weights(call.mask, call.mode, call.counts),
            old_logp=call.old_logp,
            policy_weights=call.correction,
            group="local",
        )
        out = ph.policy_loss(call.logp, batch, objective_for(config))
        drift = masked_mean(old_log_prob - log_prob.detach(), response_mask)
        metrics = {"ppo_kl": drift, **out.metrics}
        values = torch.stack(list(metrics.values())).tolist()  # a host sync: verl wants floats
        names = (f"actor/{_METRIC_NAMES.get(key, key)}" for key in metrics)
        return out.loss, dict(zip(names, values, strict=True))

    register_policy_loss(name)(loss)
    if adapt is not _as_verls_gmpo:  # which divides by its micro-batch's rows
        OBJECTIVES[loss] = objective_for


def _or(value: float | None, default: float) -> float:
    """verl takes a setting of None for its default."""
    return default if value is None else value


def _clips(config: Any) -> dict[str, Any]:
    sides = {"clip_low": config.clip_ratio_low, "clip_high": config.clip_ratio_high}
    return {side: _or(x, config.clip_ratio) for side, x in sides.items()}


def _cispo(config: Any) -> ph.Objective:
    low, high = _clips(config).values()
    return objectives.cispo(min_ratio=max(1 - low, 0), max_ratio=1 + high)


# Each reads the settings that verl's loss of the same kind reads.
_PRESETS: dict[str, Callable[[Any], ph.Objective]] = {
    "clip": lambda c: objectives.grpo(**_clips(c), dual_clip=c.clip_ratio_c),
    "gspo": lambda c: objectives.gspo(**_clips(c), level="sequence_token"),
    "gmpo": lambda c: objectives.gmpo(**_clips(c)),
    "sapo": lambda c: objectives.sapo(tau_pos=c.tau_pos, tau_neg=c.tau_neg),
    "cispo": _cispo,
    "vespo": lambda c: objectives.vespo(),
    "reinforce": lambda c: objectives.reinforce(),
    "dppo_tv": lambda c: objectives.dppo(divergence="tv", **_clips(c), max_ratio=c.clip_ratio_c),
    "dppo_kl": lambda c: objectives.dppo(divergence="kl", **_clips(c), max_ratio=c.clip_ratio_c),
    "clip_cov": lambda c: objectives.clip_cov(
        **_clips(c),
        fraction=_or(c.policy_loss.clip_cov_ratio, 2e-4),
        cov_low=_or(c.policy_loss.clip_cov_lb, 1.0),
        cov_high=_or(c.policy_loss.clip_cov_ub, 5.0),
    ),
    "kl_cov": lambda c: objectives.kl_cov(
        fraction=_or(c.policy_loss.kl_cov_ratio, 2e-4), coef=_or(c.policy_loss.ppo_kl_coef, 1.0)
    ),
}
# verl's own losses of these two kinds ignore `loss_agg_mode`.
_ADAPTERS = {"sapo": _as_verls_sapo, "gmpo": _as_verls_gmpo}

setup.install()
for _name, _preset in _PRESETS.items():
    _register(f"policyhead_{_name}", _preset, _ADAPTERS.get(_name, _as_given))
