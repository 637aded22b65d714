"""A check for objectives of your own."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from policyhead._head.records import LogProbs
from policyhead._loss.batch import Batch
from policyhead._loss.losses import policy_loss
from policyhead._loss.objective import Objective, ScopeError
from policyhead._runtime import checks

__all__ = ["check_objective"]

_SHAPE = torch.Size([6, 9])
_ADVANTAGES = (1.0, -0.7, 0.0, 0.4, -1.5, 0.9)
_MakeExtras = Callable[[torch.Size], Mapping[str, Tensor]]


@dataclass(frozen=True)
class _Case:
    objective: Objective
    logp: Tensor
    entropy: Tensor
    extra_logp: Tensor
    batch: Batch

    @classmethod
    def random(
        cls, objective: Objective, extras: _MakeExtras | None, num_extra_ids: int, drift: float
    ) -> "_Case":
        logp = -4 * torch.rand(_SHAPE) - 0.5
        old_logp, ref_logp, sampler_logp = logp + drift * torch.randn(3, *_SHAPE)
        mask = torch.arange(_SHAPE[1]) < torch.tensor([9, 5, 7, 1, 8, 0])[:, None]
        batch = Batch(
            targets=torch.zeros(_SHAPE, dtype=torch.int64),
            mask=mask,
            advantages=torch.tensor(_ADVANTAGES),
            weights=mask * (0.5 + torch.rand(_SHAPE)) / mask.sum(),
            old_logp=old_logp,
            ref_logp=ref_logp,
            sampler_logp=sampler_logp,
            group="local",
            extras=None if extras is None else extras(_SHAPE),
        )
        extra_logp = -4 * torch.rand(*_SHAPE, num_extra_ids) - math.log1p(num_extra_ids)
        return cls(objective, logp, 3 * torch.rand(_SHAPE), extra_logp, batch)

    def run(self, dtype: torch.dtype = torch.float64, **changes: Tensor | None) -> Tensor:
        """The loss, then its gradients for the head's results, as one vector."""
        given = (self.logp, self.entropy, self.extra_logp, self.entropy.flip(0))
        logp, entropy, extra, divergence = inputs = [
            x.to(dtype, copy=True).requires_grad_() for x in given
        ]
        logprobs = LogProbs(
            logp,
            entropy if self.objective.needs_entropy else None,
            extra if extra.numel() else None,
            divergence=None if self.objective._divergence is None else divergence,
        )
        batch = replace(self.batch, **changes)  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):  # the same draws for an objective that samples
            loss = policy_loss(logprobs, batch, self.objective).loss
        grads = torch.autograd.grad(loss, inputs, materialize_grads=True)
        return torch.cat([loss.detach()[None], *(grad.flatten() for grad in grads)])


def _require(holds: Tensor | bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-5, atol=1e-8)


def _check_finite(case: _Case) -> None:
    ordinary = {
        "an ordinary batch": case.run(torch.float32),
        "an on-policy batch": case.run(torch.float32, old_logp=None, ref_logp=case.logp),
        "zero advantages": case.run(torch.float32, advantages=torch.zeros(_SHAPE[0])),
        "a batch with no live token": case.run(torch.float32, mask=torch.zeros(_SHAPE)),
    }
    for name, result in ordinary.items():
        _require(result.isfinite().all(), f"non-finite loss or gradient on {name}")
    for name, row, gap in itertools.product(("old_logp", "ref_logp"), (0, 1), (100, -100)):
        other = case.logp.clone()
        other[row] -= gap
        result = case.run(torch.float32, **{name: other})
        _require(
            result.isfinite().all() | ~result[0].isfinite(),
            f"non-finite gradient, though the loss is finite, where logp - {name} is {gap}. "
            "Clamp the difference before exp, not the result after it",
        )


def _check_scope(case: _Case) -> None:
    """The single pass may cut wherever the scope allows, and adds up the pieces."""
    if case.objective.scope == "batch" or case.batch.mask is None:
        return
    rows, columns = torch.meshgrid(*map(torch.arange, _SHAPE), indexing="ij")
    cuts = {"batch": rows < 2}
    if case.objective.scope == "token":
        cuts["sequence"] = (rows + columns) % 3 == 0
    for needed, piece in cuts.items():
        pieces = case.run(mask=case.batch.mask & piece) + case.run(mask=case.batch.mask & ~piece)
        _require(
            _same(pieces, case.run()),
            f"wrong scope: it is {case.objective.scope!r}, but the result changes when the tokens "
            f"are cut into chunks. Use scope={needed!r}",
        )


def _check_masks(case: _Case) -> None:
    padding = case.batch.weights == 0
    dirty = {
        name: getattr(case.batch, name).masked_fill(padding, torch.nan)
        for name in ("old_logp", "ref_logp", "sampler_logp", "weights")
    }
    poisoned = replace(case, logp=case.logp.masked_fill(padding, torch.nan))
    _require(
        _same(poisoned.run(**dirty), case.run()),
        "mask leak: the result changes with what lies at masked positions, or between equal calls",
    )
    silenced = torch.zeros(_SHAPE)
    _require(
        _same(
            case.run(policy_weights=silenced),
            case.run(policy_weights=silenced, advantages=-2 * torch.tensor(_ADVANTAGES)),
        ),
        "mask leak: advantages still act where policy_weights are 0, so masks and corrections "
        "would not hold. Keep them in the policy term, and with weighted=True apply the weights",
    )


def _check_promises(case: _Case) -> None:
    _require(
        case.objective.needs_advantages or _same(case.run(advantages=None), case.run()),
        "false promise: it has needs_advantages=False, but the advantages change its result",
    )
    if case.objective.zero_at_ties:
        tie = (case.batch.weights > 0) & (torch.tensor(_ADVANTAGES) == 0)[:, None]
        for old_logp in case.batch.old_logp, None:
            _require(
                not case.run(mask=tie, old_logp=old_logp)[1:].any(),
                "false promise: it has zero_at_ties=True, but a sequence whose advantage is 0 has "
                "a gradient, as under a KL or an entropy bonus",
            )


def check_objective(
    objective: Objective, *, extras: _MakeExtras | None = None, num_extra_ids: int = 0
) -> None:
    """Raise AssertionError if an objective has a wrong scope, a mask leak or a non-finite gradient.

    It also verifies `zero_at_ties=True` and `needs_advantages=False`.
    It runs small seeded batches on the CPU, and leaves torch's generator as it was.

    Args:
        objective: the one to check.
        extras: if it reads `Tokens.extras`: makes them, given the shape of `targets`.
        num_extra_ids: if it reads `Tokens.extra_logp`: how many ids each token has.

    Example:
        >>> from policyhead import objectives
        >>> check_objective(objectives.gspo())
    """
    checks.instance("objective", objective, Objective)
    checks.count("num_extra_ids", num_extra_ids, at_least=0)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for drift in (0.3, 1e-4):  # most tokens are clipped at one, and few at the other
            case = _Case.random(objective, extras, num_extra_ids, drift)
            try:
                case.run()
            except ScopeError as error:
                raise AssertionError(f"wrong scope: {error}") from error
            _check_finite(case)
            _check_masks(case)
            _check_scope(case)
            _check_promises(case)
