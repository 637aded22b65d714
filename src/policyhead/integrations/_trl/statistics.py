"""What TRL's SFT, DPO and KTO trainers ask of their head beside log-probabilities and entropies.

None has a gradient. Each is found from the head's own results where it can be, and else from
chunks of logits.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._head.api import linear_logprobs
from policyhead._head.problem import adapted
from policyhead._head.records import Head, LogProbs
from policyhead._runtime.live import IGNORE_INDEX
from policyhead._runtime.torch_modes import autocast_dtype

STATISTICS = {"is_top1", "mean_logits", "log_sum_sq_probs"}
_LOGITS_AT_ONCE = 1 << 26


def _from_logits(hidden: Tensor, head: Head, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """`reduce` of each row's logits, before the scale and the soft cap."""
    dtype = autocast_dtype(head.weight.dtype, hidden.device)
    weight = head.weight[: head.vocab_size].to(dtype)
    bias = None if head.bias is None else head.bias[: head.vocab_size].to(dtype)
    chunks = hidden.split(max(1, _LOGITS_AT_ONCE // len(weight)))
    return torch.cat([reduce(F.linear(chunk.to(dtype), weight, bias)) for chunk in chunks])


def _is_top1(hidden: Tensor, head: Head, targets: Tensor, scores: LogProbs) -> Tensor:
    """A token with p > 1/2 is the likeliest, and one with p < exp(-entropy) cannot be."""
    live = targets != IGNORE_INDEX
    found = live & (scores.logp > -math.log(2))
    in_doubt = live & ~found
    if scores.entropy is not None:
        in_doubt &= scores.logp >= -scores.entropy - 1e-3  # less their rounding
    likeliest = _from_logits(hidden[in_doubt], head, lambda logits: logits.argmax(1))
    return found.masked_scatter(in_doubt, likeliest == targets[in_doubt])


def _mean_logits(hidden: Tensor, head: Head, live: Tensor) -> Tensor:
    cap, scale, real = head.softcap, head.logit_scale, slice(head.vocab_size)
    if cap is None:  # the mean of a linear map is the map's mean
        means = (hidden[live] * head.weight[real].mean(0, dtype=torch.float32)).sum(1)
        means = scale * (means if head.bias is None else means + head.bias[real].float().mean())
    else:
        means = _from_logits(
            hidden[live], head, lambda logits: cap * (logits.float() * scale / cap).tanh().mean(1)
        )
    return means.new_zeros(live.shape).masked_scatter(live, means)


@torch.no_grad()
def statistics(
    names: frozenset[str],
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    temperature: float,
    scores: LogProbs,
) -> dict[str, Tensor]:
    """In the shape of `targets`, and 0 where those are -100."""
    found = {}
    if head.adapter is not None and names:  # two of these read the weight themselves
        hidden, up = adapted(hidden, head.weight, head.adapter, targets != IGNORE_INDEX)
        head = replace(head, weight=torch.cat([head.weight, up.to(head.weight)], 1), adapter=None)
    if "is_top1" in names:
        found["is_top1"] = _is_top1(hidden, head, targets, scores)
    if "mean_logits" in names:
        found["mean_logits"] = _mean_logits(hidden, head, targets != IGNORE_INDEX) / temperature
    if "log_sum_sq_probs" in names:
        # At half the temperature, the target's probability is its square over the sum of squares.
        squared = linear_logprobs(hidden, head, targets, temperature=temperature / 2)
        found["log_sum_sq_probs"] = 2 * scores.logp - squared.logp
    return found
