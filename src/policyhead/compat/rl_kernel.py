"""Replaces RL-Kernel's loss and log-probability ops, which neither shift nor take a temperature.

RL-Kernel hands these out as callable objects; here they are functions with the same arguments.
The methods of its GRPO object are functions too, and also attributes of `grpo_loss`.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from policyhead._head.api import linear_logprobs, token_logprobs
from policyhead._head.records import Head
from policyhead._loss import ratio_clip
from policyhead._loss.objective import safe_exp
from policyhead._runtime import checks, collectives
from policyhead._runtime.torch_modes import eager
from policyhead.advantages import group_relative
from policyhead.compat._arguments import renaming
from policyhead.objectives._penalties import ESTIMATORS

__all__ = [
    "apply",
    "expand_advantages",
    "group_advantages",
    "grpo_loss",
    "linear_logp",
    "ratio_clip_aggregate",
    "ratio_kl",
]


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
    device = checks.floats("policy_logits", policy_logits).device
    shape = checks.integers("action_ids", action_ids, device).shape
    for name, value in (("attention_mask", attention_mask), ("old_logps", old_logps)):
        checks.shaped(name, checks.tensor(name, value, device), shape, like="action_ids")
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
        size = checks.count("samples_per_prompt", samples_per_prompt, at_least=2)
        if count % size:
            raise ValueError(f"samples_per_prompt={size} does not divide the {count} rewards")
        return size
    listed = checks.integers("group_boundaries", torch.as_tensor(boundaries, device="cpu"))
    offsets = listed.tolist() if listed.dim() == 1 else []
    sizes = [end - start for start, end in itertools.pairwise(offsets)]
    if not sizes or min(sizes) < 1 or (offsets[0], offsets[-1]) != (0, count):
        raise ValueError(f"group_boundaries must rise from 0 to {count}, got {listed.tolist()}")
    return [group for group, size in enumerate(sizes) for _ in range(size)]


def _per_row(name: str, values: Tensor, ids_name: str, ids: Tensor) -> Tensor:
    """`[B]`, from B values in any shape, such as `[B, 1]` or `[prompts, samples]`."""
    if checks.tensor(ids_name, ids).dim() != 2:
        raise ValueError(f"{ids_name} must be [B, T], got {tuple(ids.shape)}")
    if checks.tensor(name, values).numel() != len(ids):
        raise ValueError(
            f"{name} must hold one value for each of the {len(ids)} rows of {ids_name}, got "
            f"{tuple(values.shape)}"
        )
    return values.reshape(-1)


@eager
def group_advantages(
    rewards: Tensor,
    *,
    samples_per_prompt: int | None = None,
    group_boundaries: Sequence[int] | Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """`(reward - mean) / max(sd, eps)` within each group, where the variance divides by n.

    Args:
        rewards: B values in any shape, which are read row by row.
        samples_per_prompt: the size of each run of rewards that is a group; at least 2.
        group_boundaries: or else where the groups start, and then B.
        eps: the least standard deviation.

    Returns:
        `[B]` in fp32, detached.
    """
    values = checks.tensor("rewards", rewards).detach().reshape(-1).cpu().double()
    eps = checks.number("eps", eps, at_least=0)
    groups = _groups(len(values), samples_per_prompt, group_boundaries)
    deviation = group_relative(values, groups, scale="none")
    standard = group_relative(values, groups, unbiased=False, eps=0.0)
    # Dividing by the larger of sd and eps gives the smaller of the two quotients.
    result = torch.where(deviation.abs() < eps * standard.abs(), deviation / eps, standard)
    return result.to(rewards.device, checks.accum_dtype(rewards.dtype))


def expand_advantages(sample_advantages: Tensor, completion_mask: Tensor) -> Tensor:
    """Each row's advantage at its live tokens, and 0 at the others: `[B, T]`."""
    advantages = _per_row(
        "sample_advantages", sample_advantages, "completion_mask", completion_mask
    )
    return advantages[:, None].where(completion_mask.bool(), 0)


@eager
def apply(
    policy_logits: Tensor,
    ref_logits: Tensor,
    action_ids: Tensor,
    old_logps: Tensor,
    sample_advantages: Tensor,
    completion_mask: Tensor,
    *,
    clip_eps: float = 0.2,
    beta: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`grpo_loss` from one advantage for each row, in place of rewards. They get no gradient."""
    advantages = _per_row("sample_advantages", sample_advantages, "action_ids", action_ids)
    clip_eps, beta = checks.number("clip_eps", clip_eps, at_least=0), checks.number("beta", beta)
    with renaming(attention_mask="completion_mask"):
        ratio, kl = ratio_kl(policy_logits, ref_logits, action_ids, completion_mask, old_logps)
    return ratio_clip.ratio_clip_aggregate(
        ratio,
        advantages.to(ratio.dtype).to(ratio.device, non_blocking=ratio.is_cuda),
        completion_mask,
        clip_low=min(clip_eps, 1.0),
        clip_high=clip_eps,
        penalty_terms=kl,
        penalty_coef=beta,
    )[:3]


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
        rewards: B values, as `[B]`, `[B, 1]` or `[prompts, samples]`. See `group_advantages`.
        completion_mask: `[B, T]`, not 0 where a token counts.
        clip_eps: the ratio is clipped to within this of 1.
        beta: the weight of the k3 KL.
        samples_per_prompt: the size of each run of rows that is a group; at least 2.
        group_boundaries: or else where the groups start, and then B.
        eps: the least standard deviation.
    """
    advantages = group_advantages(
        _per_row("rewards", rewards, "action_ids", action_ids).cpu().double(),
        samples_per_prompt=samples_per_prompt,
        group_boundaries=group_boundaries,
        eps=eps,
    )
    return apply(
        policy_logits, ref_logits, action_ids, old_logps, advantages, completion_mask,
        clip_eps=clip_eps, beta=beta,
    )  # fmt: skip


def linear_logp(
    hidden: Tensor,
    lm_head_weight: Tensor,
    target_ids: Tensor,
    bias: Tensor | None = None,
    *,
    tp_group: "collectives.ProcessGroup | None" = None,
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
    start = checks.count("vocab_start_index", vocab_start_index, at_least=0)
    if global_vocab_size is not None:
        checks.count("global_vocab_size", global_vocab_size)
    collectives.check("tp_group", tp_group, local=False)
    if tp_group is None:
        if start:
            raise ValueError(f"vocab_start_index={start} needs tp_group")
        rows = len(checks.tensor("lm_head_weight", lm_head_weight))
        if global_vocab_size not in (None, rows):
            raise ValueError(
                f"global_vocab_size={global_vocab_size} needs tp_group, as lm_head_weight has "
                f"{rows} rows"
            )
    every = torch.ones_like(checks.integers("target_ids", target_ids), dtype=torch.bool)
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
    if not checks.tensor("ratio", ratio).numel():
        raise ValueError(f"ratio must not be empty, got {tuple(ratio.shape)}")
    if checks.tensor("mask", mask).is_floating_point():
        raise TypeError(f"mask must be bool or integer, got {mask.dtype}")
    if checks.tensor("advantages", advantages).requires_grad:
        raise ValueError("advantages get no gradient; pass advantages.detach()")
    if checks.number("clip_low", clip_low) >= 1:
        raise ValueError(f"clip_low must be below 1, got {clip_low}")
    coef = checks.number("penalty_coef", penalty_coef)
    return ratio_clip.ratio_clip_aggregate(
        ratio,
        advantages,
        mask,
        clip_low=clip_low,
        clip_high=clip_high,
        penalty_terms=penalty_terms,
        penalty_coef=0.0 if penalty_terms is None else coef,
    )


# The methods of RL-Kernel's objects, so that code which holds one as `op` needs no other change.
vars(grpo_loss).update(
    forward=grpo_loss,
    apply=apply,
    group_advantages=group_advantages,
    expand_advantages=expand_advantages,
)
vars(ratio_kl).update(forward=ratio_kl)
vars(ratio_clip_aggregate).update(forward=ratio_clip_aggregate)
vars(linear_logp).update(apply=linear_logp)
