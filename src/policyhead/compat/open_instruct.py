"""Replaces the GRPO helpers of open-instruct.

It follows the version whose `compute_grpo_loss` takes `tis_weights` and returns four tensors.
"""

import enum
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._loss.objective import clip
from policyhead._runtime import checks, collectives
from policyhead.compat._models import next_token_scores
from policyhead.objectives._penalties import ESTIMATORS
from policyhead.objectives._reinforce import cispo_term

__all__ = [
    "INVALID_LOGPROB",
    "GRPOLossType",
    "calculate_token_counts",
    "compute_grpo_loss",
    "compute_logprobs",
    "estimate_kl",
    "forward_for_logprobs",
]

INVALID_LOGPROB = 1.0  # where there is no response token; no log-probability is positive
_ESTIMATORS = ("k1", "k2", "k3", "k1")  # the last is weighted by the ratio


class GRPOLossType(str, enum.Enum):
    dapo = "dapo"
    cispo = "cispo"

    def __str__(self) -> str:
        return self.value


def _kl(estimator: int, gap: Tensor, ratio: Tensor) -> Tensor:
    kl = ESTIMATORS[_ESTIMATORS[estimator]](gap)
    return ratio * kl if estimator == 3 else kl


def estimate_kl(ref_logprobs_diff: Tensor, ratio: Tensor) -> Tensor:
    """Of `x = logp - ref_logp`, along a new first axis: x, x**2 / 2, k3, and `ratio * x`."""
    gap = checks.floats("ref_logprobs_diff", ref_logprobs_diff)
    checks.floats("ratio", ratio, gap.device)
    checks.shaped("ratio", ratio, gap.shape, like="ref_logprobs_diff")
    return torch.stack([_kl(estimator, gap, ratio) for estimator in range(len(_ESTIMATORS))])


def _check_broadcasts(name: str, value: Tensor, like: Tensor) -> None:
    """A `[B]` would be broadcast along time whenever B equals T."""
    shape = checks.tensor(name, value, like.device).shape
    fits = len(shape) == like.dim() and all(
        mine in (1, full) for mine, full in zip(shape, like.shape, strict=True)
    )
    if shape and not fits:
        raise ValueError(
            f"{name} must have the shape of new_logprobs, {tuple(like.shape)}, or 1 in place of "
            f"a length; got {tuple(shape)}"
        )


def compute_grpo_loss(
    new_logprobs: Tensor,
    ratio: Tensor,
    advantages: Tensor,
    ref_logprobs: Tensor | None,
    config: Any,
    tis_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Per token: the unclipped loss, the clipped loss, their maximum, and the KL.

    Args:
        new_logprobs: under the policy being trained.
        ratio: `exp(new_logprobs - old_logprobs)`, on the graph.
        advantages: per token, or `[B, 1]`.
        ref_logprobs: without them the KL is 0. Their distance from `new_logprobs` is clamped to 40.
        config: any object with `loss_fn` (a `GRPOLossType` or its value), `clip_lower`,
            `clip_higher` and `kl_estimator` (a row of `estimate_kl`). CISPO caps the ratio at
            `1 + clip_higher`, and its three losses are the same.
        tis_weights: multiply the three losses, but not the KL.
    """
    logp = checks.floats("new_logprobs", new_logprobs)
    checks.shaped("ratio", checks.floats("ratio", ratio, logp.device), logp.shape, "new_logprobs")
    _check_broadcasts("advantages", advantages, logp)
    kind = getattr(config.loss_fn, "value", config.loss_fn)
    checks.choice("config.loss_fn", kind, [member.value for member in GRPOLossType])
    high = 1 + checks.number("config.clip_higher", config.clip_higher, at_least=0)
    if kind == GRPOLossType.cispo:
        losses = [cispo_term(logp, ratio, advantages, 0.0, high)] * 3
    else:
        low = 1 - checks.number("config.clip_lower", config.clip_lower, at_least=0)
        ratios = (ratio, ratio.clamp(low, high), clip(ratio, advantages, low, high))
        losses = [-advantages * each for each in ratios]
    if tis_weights is not None:
        _check_broadcasts("tis_weights", tis_weights, logp)
        losses = [loss * tis_weights for loss in losses]
    unclipped, clipped, maximum = losses
    if ref_logprobs is None:
        return unclipped, clipped, maximum, torch.zeros_like(maximum)
    checks.floats("ref_logprobs", ref_logprobs, logp.device)
    gap = logp - checks.shaped("ref_logprobs", ref_logprobs, logp.shape, "new_logprobs")
    estimator = checks.count("config.kl_estimator", config.kl_estimator, at_least=0)
    checks.number("config.kl_estimator", estimator, at_most=len(_ESTIMATORS) - 1)
    return unclipped, clipped, maximum, _kl(estimator, gap.clamp(-40.0, 40.0), ratio)


def forward_for_logprobs(
    model: torch.nn.Module,
    query_responses: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    pad_token_id: int,
    temperature: float,
    return_entropy: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Each next token's log-probability, `[B, T - 1]` in fp32, and the detached entropy or None.

    A Hugging Face causal model is left patched (see `policyhead.patch`) and builds no logits. Any
    other module must return its logits, or an object that has them as `.logits`.

    Args:
        model: called with the next three as `input_ids`, `attention_mask` and `position_ids`.
        query_responses: `[B, T]`.
        pad_token_id: such a token is scored as id 0, since it may lie outside the vocabulary.
        temperature: divides the logits.
        return_entropy: also return the entropy.
    """
    inputs = (query_responses, attention_mask, position_ids)
    scores = next_token_scores(model, *inputs, None, pad_token_id, temperature, return_entropy)
    return scores.logp, None if scores.entropy is None else scores.entropy.detach()


def _joined(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(list(parts))


def compute_logprobs(
    model: torch.nn.Module,
    data_BT: Any,
    pad_token_id: int,
    temperature: float,
    use_grad: bool = False,
    batch_size: int | None = None,
) -> list[Tensor]:
    """`forward_for_logprobs` of each sample, with `INVALID_LOGPROB` outside its response.

    Only response tokens are scored.

    Args:
        data_BT: any object with equally long lists of `[B, T]` tensors as `query_responses`,
            `attention_masks`, `position_ids` and `response_masks`.
        use_grad: keep the graph.
        batch_size: the samples in one forward; 1 if None. If their shapes differ, they run singly.
    """
    step = 1 if batch_size is None else checks.count("batch_size", batch_size)
    fields = ("query_responses", "attention_masks", "position_ids", "response_masks")
    lengths = {name: len(getattr(data_BT, name)) for name in fields}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the lists of data_BT must be equally long, got {lengths}")
    samples = list(zip(*(getattr(data_BT, name) for name in fields), strict=True))
    for ids, _, _, mask in samples:
        checks.shaped("data_BT.response_masks", mask, ids.shape, like="query_responses")
    results: list[Tensor] = []
    with torch.set_grad_enabled(bool(use_grad)):
        for start in range(0, len(samples), step):
            batch = samples[start : start + step]
            alike = len({ids.shape for ids, *_ in batch}) == 1
            for part in [batch] if alike else [[sample] for sample in batch]:
                ids, attention, positions, mask = map(_joined, zip(*part, strict=True))
                live = mask[:, 1:].bool()
                logp = next_token_scores(
                    model, ids, attention, positions, live, pad_token_id, temperature, False
                ).logp
                logp = logp.where(live.to(logp.device), INVALID_LOGPROB)
                results.extend(logp.tensor_split(len(part)))
    return results


def calculate_token_counts(
    accumulation_steps: int,
    data_BT: Any,
    device: torch.device | str,
    process_group: "collectives.ProcessGroup | None" = None,
) -> dict[int, float]:
    """The response tokens of each optimizer step on all ranks, by its first sample's index.

    Args:
        accumulation_steps: the samples in a step.
        data_BT: any object with a list of `[B, T]` tensors as `response_masks`, equally long on
            all ranks. Their first column does not count.
        device: where the ranks exchange their counts.
        process_group: None means the default group, if there is one.
    """
    step = checks.count("accumulation_steps", accumulation_steps)
    collectives.check("process_group", process_group, local=False)
    local = [mask[:, 1:].count_nonzero().to(device) for mask in data_BT.response_masks]
    if not local:
        return {}
    counts = torch.stack(local)
    if collectives.has_default_group():
        dist.all_reduce(counts, group=process_group)
    totals = counts.tolist()  # a host sync: the result is numbers
    return {i: float(sum(totals[i : i + step])) for i in range(0, len(totals), step)}
