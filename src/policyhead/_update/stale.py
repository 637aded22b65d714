"""Refuses rollouts that come from another policy, if nothing in the step makes up for that."""

from collections.abc import Callable

import torch
from torch import Tensor

# In nats a token. Rounding to bf16 leaves gaps of 0.03 to 0.06, and so a KL of 0.001 to 0.003.
# Other weights or another temperature give ten times the limit with gaps of about half a nat.
_MOST_KL = 0.02


class StaleRollouts(ValueError):
    def __init__(self, kl: float) -> None:
        super().__init__(
            f"sampler_logp is an estimated KL of {kl:.2g} nats a token from the model's "
            "log-probabilities, but there is no old_logp and this objective does not use "
            "sampler_logp, so these rollouts would be trained as if they were on-policy. Pass "
            "those values as old_logp too, or use objectives.with_sampler_correction. If the "
            "weights are the same, check the temperature, and start vLLM with "
            "logprobs_mode='processed_logprobs'"
        )
        self.kl = kl


def check_sampler(
    logp: Tensor, sampler_logp: Tensor, counted: Tensor, gradient: Callable[[Tensor], Tensor]
) -> None:
    """For a step with no `old_logp`, whose ratio is 1 however far the sampler is from the model.

    Args:
        logp: the model's, for each token. 0 stands for one that has not been run yet, and that
            adds nothing to the estimate.
        sampler_logp: NaN where it is unknown.
        counted: flags the live tokens that the step runs.
        gradient: the objective's for `logp`, as a function of the sampler's log-probabilities. It
            is tried and not declared, so that this holds for a user's own objective too.
    """
    known = counted & ~sampler_logp.isnan()
    # Half the mean square of the gaps. Unlike estimates that take their exponential, it is not
    # ruled by one token that the sampler drew against long odds.
    gaps = (logp - sampler_logp).where(known & (logp != 0), 0.0)
    kl = float(gaps.square().sum() / known.sum().clamp(min=1) / 2)  # a host sync
    if kl > _MOST_KL:
        as_given, on_policy = gradient(sampler_logp), gradient(logp)
        if as_given.any() and torch.allclose(as_given, on_policy, atol=0):
            raise StaleRollouts(kl)
