"""Applies an objective to a padded `[B, T]` batch as it stands, so that the host never waits."""

from functools import cached_property

import torch
from torch import Tensor

from policyhead._head.backend import without_autocast
from policyhead._loss.objective import Objective, Terms, Tokens, terms_of
from policyhead._loss.sequences import Sequences


class _Rows(Sequences):
    """Each row is a sequence. What is summed must be 0 where masked."""

    def __init__(self, live: Tensor) -> None:
        self._live = live

    def _across(self, values: Tensor) -> Tensor:
        return values.sum(1, keepdim=True).expand(self._live.shape).reshape(-1)

    @cached_property
    def lengths(self) -> Tensor:
        return self._across(self._live).clamp(min=1)

    def sum(self, values: Tensor) -> Tensor:
        return self._across(values.view(self._live.shape))


def padded_terms(
    objective: Objective,
    live: Tensor,
    logp: Tensor,
    advantages: Tensor,
    old_logp: Tensor | None,
    ref_logp: Tensor | None,
    policy_weights: Tensor | None,
) -> Terms:
    """The objective's terms, flat.

    Where masked, `policy_weights` must be 1 and the other tensors 0. Such a token adds nothing to
    its sequence's sums, and its terms are 0, under every objective that Liger has.
    """
    logp = logp.reshape(-1)
    weights = torch.ones_like(logp) if policy_weights is None else policy_weights.reshape(-1)
    tokens = Tokens(
        logp=logp,
        old_logp=logp.detach() if old_logp is None else old_logp.reshape(-1),
        ref_logp=None if ref_logp is None else ref_logp.reshape(-1),
        sampler_logp=None,
        advantages=advantages.reshape(-1),
        entropy=None,
        extra_logp=None,
        policy_weights=weights,
        extras={},
        _sequences=_Rows(live),
        _group="local",
        _ones=weights if policy_weights is None else None,
    )
    with without_autocast(logp.device):
        return terms_of(objective.fn, tokens)
