"""Replaces RL-Kernel's loss and log-probability ops, which neither shift nor take a temperature.

RL-Kernel hands these out as callable objects; here they are functions with the same arguments.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from policyhead import _checks, _ranks
from policyhead._eager import eager
from policyhead._head.linear import linear_logprobs
from policyhead._head.logits import token_logprobs
from policyhead._head.records import Head
from policyhead._loss import aggregate
from policyhead.advantages import group_relative
from policyhead.compat._arguments import renaming
from policyhead.objectives._penalties import ESTIMATORS
from policyhead.objectives._ratios import safe_exp

__all__ = ["grpo_loss", "linear_logp", "ratio_clip_aggregate", "ratio_kl"]


@eager
def ratio_kl(
    policy_logits: Tensor,
    ref_logits: Tensor,
    action_ids: Tensor,
    attention_mask: Tensor,
    old_logps: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each token's ratio and k3 KL, in fp32: 1 and 0 where masked.

    Args:
        policy_logits: `[..., V]`. Only they get a gradient.
        ref_logits: `[..., V]`.
        action_ids: `[...]`.
        attention_mask: `[...]`, not 0 where a token counts.
        old_logps: `[...]`.
    """
    device = _checks.floats("policy_logits", policy_logits).device
    shape = _checks.integers("action_ids", action_ids, device).shape
    for name, value in (("attention_mask", attention_mask), ("old_logps", old_logps)):
        _checks.shaped(name, _checks.tensor(name, value, device), shape, like="action_ids")
    live = attention_mask.bool()
    with renaming(logits="policy_logits", targets="action_ids"):
        logp = token_logprobs(policy_logits, action_ids, mask=live).logp
    with renaming(logits="ref_logits", targets="action_ids"), torch.no_grad():
        ref_logp = token_logprobs(ref_logits, action_ids, mask=live).logp
    old_logp = old_logps.detach().to(logp.dtype).where(live, 0.0)
    return safe_exp(logp - old_logp), ESTIMATORS["k3"](logp - ref_logp.to(logp.dtype))


def _groups(
    count: int, samples_per_prompt: int | None, boundaries: Sequence[int] | Tensor | None
) -> int | list[int]:
    if (samples_per_prompt is None) == (boundaries is None):
        raise ValueError("give exactly one of samples_per_prompt and group_boundaries")
    if boundaries is None:
        size = _checks.count("samples_per_prompt", samples_per_prompt, at_least=2)
        if count % size:
            raise ValueError(f"samples_per_prompt={size} does not divide the {count} rewards")
        return size
    listed = _checks.integers("group_boundaries", torch.as_tensor(boundaries))
    offsets = listed.tolist() if listed.dim() == 1 else []
    sizes = [end - start for start, end in itertools.pairwise(offsets)]
    if not sizes or min(sizes) < 1 or (offsets[0], offsets[-1]) != (0, count):
        raise ValueError(f"group_boundaries must rise from 0 to {count}, got {listed.tolist()}")
    return [group for group, size in enumerate(sizes) for _ in range(size)]


def _advantages(rewards: Tensor, groups: int | list[int], eps: float) -> Tensor:
    """The deviation over `max(sd, eps)`: the smaller of its two quotients."""
    rewards = rewards.detach().cpu().double()
    deviation = group_relative(rewards, groups, scale="none")
    standard = group_relative(rewards, groups, unbiased=False, eps=0.0)
    return torch.where(deviation.abs() < eps * standard.abs(), deviation / eps, standard)


@eager
def grpo_loss(
    policy_logits: Tensor,
    ref_logits: Tensor,
    action_ids: Tensor,
    old_logps: Tensor,
    rewards: Tensor,
    completion_mask: Tensor,
    *,
    clip_eps: float = 0.2,
    beta: float = 0.0,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(policy_loss + beta * kl, policy_loss, kl)`, as means over this call's live tokens.

    Args:
        policy_logits: `[B, T, V]`.
        ref_logits: `[B, T, V]`.
        action_ids: `[B, T]`.
        old_logps: `[B, T]`.
        rewards: `[B]`. An advantage is `(reward - mean) / max(sd, eps)` within its group, where
            the variance divides by n.
        completion_mask: `[B, T]`, not 0 where a token counts.
        clip_eps: the ratio is clipped to within this of 1.
        beta: the weight of the k3 KL.
        samples_per_prompt: the size of each run of rows that is a group; at least 2.
        group_boundaries: or else where the groups start, and then B.
        eps: the least standard deviation.
    """
    if _checks.tensor("action_ids", action_ids).dim() != 2:
        raise ValueError(f"action_ids must be [B, T], got {tuple(action_ids.shape)}")
    _checks.shaped("rewards", _checks.tensor("rewards", rewards), action_ids.shape[:1], "[B]")
    clip_eps = _checks.number("clip_eps", clip_eps, at_least=0)
    beta, eps = _checks.number("beta", beta), _checks.number("eps", eps, at_least=0)
    groups = _groups(len(rewards), samples_per_prompt, group_boundaries)
    advantages = _advantages(rewards, groups, eps)
    with renaming(attention_mask="completion_mask"):
        ratio, kl = ratio_kl(policy_logits, ref_logits, action_ids, completion_mask, old_logps)
    return aggregate.ratio_clip_aggregate(
        ratio,
        advantages.to(ratio.dtype).to(ratio.device, non_blocking=ratio.is_cuda),
        completion_mask,
        clip_low=min(clip_eps, 1.0),
        clip_high=clip_eps,
        penalty_terms=kl,
        penalty_coef=beta,
    )[:3]


def linear_logp(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    tp_group: "_ranks.ProcessGroup | None" = None,
    vocab_start_index: int = 0,
    global_vocab_size: int | None = None,
) -> Tensor:
    """Log-probabilities in fp32, in the shape of `target_ids`, without the logits.

    Args:
        hidden: `[..., H]`.
        lm_head_weight: `[V, H]`, or this rank's rows of it.
        target_ids: `[...]`, in the whole vocabulary. No id is ignored.
        bias: one for each row of `lm_head_weight`.
        tp_group: the ranks that share the vocabulary.
        vocab_start_index: the id of this rank's first row.
        global_vocab_size: the real rows of all ranks together; all their rows if None.
    """
    start = _checks.count("vocab_start_index", vocab_start_index, at_least=0)
    if global_vocab_size is not None:
        _checks.count("global_vocab_size", global_vocab_size)
    _ranks.check("tp_group", tp_group, local=False)
    if tp_group is None:
        if start:
            raise ValueError(f"vocab_start_index={start} needs tp_group")
        rows = len(_checks.tensor("lm_head_weight", lm_head_weight))
        if global_vocab_size not in (None, rows):
            raise ValueError(
                f"global_vocab_size={global_vocab_size} needs tp_group, as lm_head_weight has "
                f"{rows} rows"
            )
    every = torch.ones_like(_checks.integers("target_ids", target_ids), dtype=torch.bool)
    with renaming(
        weight="lm_head_weight",
        targets="target_ids",
        vocab_start="vocab_start_index",
        vocab_size="global_vocab_size",
    ):
        head = Head(
            lm_head_weight,
            bias=bias,
            vocab_size=global_vocab_size,
            group=tp_group,
            vocab_start=start,
        )
        return linear_logprobs(hidden, head, target_ids, mask=every).logp


def ratio_clip_aggregate(
    ratio: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    penalty_terms: Tensor | None = None,
    penalty_coef: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`policyhead.ratio_clip_aggregate` under RL-Kernel's rules for the arguments.

    `ratio` is not empty, `mask` is bool or integer, `advantages` are detached and `clip_low` is
    below 1. Without `penalty_terms` the penalty is 0 at any `penalty_coef`.

    Returns:
        `(total, policy_loss, mean_penalty, clip_fraction)`.
    """
    if not _checks.tensor("ratio", ratio).numel():
        raise ValueError(f"ratio must not be empty, got {tuple(ratio.shape)}")
    if _checks.tensor("mask", mask).is_floating_point():
        raise TypeError(f"mask must be bool or integer, got {mask.dtype}")
    if _checks.tensor("advantages", advantages).requires_grad:
        raise ValueError("advantages get no gradient; pass advantages.detach()")
    if _checks.number("clip_low", clip_low) >= 1:
        raise ValueError(f"clip_low must be below 1, got {clip_low}")
    coef = _checks.number("penalty_coef", penalty_coef)
    return aggregate.ratio_clip_aggregate(
        ratio,
        advantages,
        mask,
        clip_low=clip_low,
        clip_high=clip_high,
        penalty_terms=penalty_terms,
        penalty_coef=0.0 if penalty_terms is None else coef,
    )
