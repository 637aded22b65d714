"""Next-token log-probabilities from a model, without its logits where `patch` can serve it."""

import warnings
import weakref

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._head.api import linear_logprobs, token_logprobs
from policyhead._head.records import Head, LogProbs
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager
from policyhead.compat._arguments import renaming
from policyhead.integrations._patch import patch

_warned: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


@eager
def _patched(model: torch.nn.Module) -> bool:
    try:
        patch(model)
    except TypeError:  # not a Hugging Face model
        return False
    except ValueError as refusal:
        if model not in _warned:
            _warned.add(model)
            warnings.warn(f"using the model's full logits, because {refusal}", stacklevel=2)
        return False
    return True


def next_token_scores(
    model: torch.nn.Module,
    ids: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    live: Tensor | None,
    pad_token_id: int,
    temperature: float,
    entropy: bool,
) -> LogProbs:
    """`[B, T - 1]` for `[B, T]` ids, and 0 outside `live`. A pad token is scored as id 0."""
    if checks.integers("query_responses", ids).dim() != 2 or not ids.shape[1]:
        raise ValueError(f"query_responses must be [B, T], got {tuple(ids.shape)}")
    checks.number("temperature", temperature, above=0)
    following, entropy = ids[:, 1:], bool(entropy)
    # Masking the last position, instead of slicing it off, spares autograd a copy.
    targets = F.pad(following.where(following != pad_token_id, 0), (0, 1))
    mask = F.pad(torch.ones_like(following, dtype=torch.bool) if live is None else live, (0, 1))

    def score(source: Tensor, head: Head | None = None) -> LogProbs:
        there, counted = targets.to(source.device), mask.to(source.device)
        with renaming(targets="query_responses[:, 1:]"):
            if head is None:
                return token_logprobs(
                    source, there, mask=counted, temperature=temperature, entropy=entropy
                )
            return linear_logprobs(
                source, head, there, mask=counted, temperature=temperature, entropy=entropy
            )

    inputs = {"input_ids": ids, "attention_mask": attention_mask, "position_ids": position_ids}
    if _patched(model):
        scores = model(**inputs, policyhead=score)
    else:
        output = model(**inputs)
        scores = score(checks.floats("the model's logits", getattr(output, "logits", output)))
    return LogProbs(scores.logp[:, :-1], None if scores.entropy is None else scores.entropy[:, :-1])
