"""Applies an objective to a padded `[B, T]` batch as it stands, so that the host never waits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from policyhead._loss.objective import Objective, Tokens, loss_of, terms_of
from policyhead._loss.sequences import Sequences
from policyhead._runtime.torch_modes import without_autocast
from policyhead.compat._liger_losses import divisors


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


@dataclass(frozen=True)
class PaddedLoss:
    """A `_fused.Loss`: the loss, the KL if there is one, and the clips; per token or reduced.

    A masked token gets a weight of 1 and 0 for the rest. It then adds nothing to its sequence's
    sums, and its terms are 0, under every objective that Liger has.
    """

    objective: Objective
    names: tuple[str, ...]  # of the inputs
    reduce: bool
    differentiable: int = 1

    def __call__(self, logp: Tensor, live: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = {
            name: x.where(live, float(name in ("policy_weights", "divisors"))).reshape(-1)
            for name, x in zip(self.names, inputs, strict=True)
        }
        logp = logp.reshape(-1)
        ones = None if "policy_weights" in given else torch.ones_like(logp)
        tokens = Tokens(
            logp=logp,
            old_logp=given.get("old_logp", logp.detach()),
            ref_logp=given.get("ref_logp"),
            sampler_logp=None,
            advantages=given["advantages"],
            entropy=None,
            extra_logp=None,
            policy_weights=given["policy_weights"] if ones is None else ones,
            extras={},
            _sequences=_Rows(live),
            _group="local",
            _ones=ones,
        )
        with without_autocast(logp.device):
            terms = terms_of(self.objective.fn, tokens)
        loss = loss_of(terms)
        metrics = {"clip_fraction": torch.zeros_like(loss), **(terms.metrics or {})}
        names = [name for name in ("kl", "clip_fraction") if name in metrics]
        reports = [metrics[name].detach().to(loss.dtype).view(live.shape) for name in names]
        loss = loss.view(live.shape)
        if not self.reduce:
            return [loss, *reports]
        if "divisors" in given:
            by = given["divisors"].view(live.shape)
        else:
            by = divisors(self.objective.reduction, live, loss.dtype, None, None)
        count = live.sum().clamp(min=1)
        return [(loss / by).sum(), *(report.sum() / count for report in reports)]
