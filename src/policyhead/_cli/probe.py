"""The doctor's check: one small DAPO loss through each of the three calls, against float64."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import policyhead as ph
from policyhead._backends.interface import BackendName
from policyhead._cli import plain
from policyhead._runtime import measure

LOGP_LIMIT = 1e-4  # logits rounded to 16 bits would miss it
GRADIENT_LIMITS = {"bfloat16": 5e-3, "float16": 6e-4, "float32": 1e-5}
_LOSS_SCALE = 1024.0  # as in fp16 training, where a mean's gradients would underflow


class Shape(NamedTuple):
    sequences: int
    length: int
    width: int
    vocab: int

    def __str__(self) -> str:
        return f"{self.sequences} x {self.length} tokens, H = {self.width}, V = {self.vocab:,}"


# Ragged last tiles, more tiles than Hopper has processors, and more steps than pipeline stages.
SHAPE = Shape(4, 100, 320, 12_301)


def _batch(logits: Tensor, random: torch.Generator, device: torch.device) -> ph.Batch:
    targets = torch.multinomial(logits.softmax(-1).flatten(0, 1), 1, generator=random)
    targets = targets.view(logits.shape[:2])
    logp = logits.log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)
    # Some tokens clip, and none is so near the edge that rounding could tip it.
    drifts = torch.tensor([-0.5, -0.1, 0.1, 0.5])[torch.randint(4, logp.shape, generator=random)]
    mask = (torch.rand(logp.shape, generator=random) < 0.9).to(device)
    return ph.Batch(
        targets=targets.to(device).where(mask, -100),
        mask=mask,
        advantages=torch.linspace(-1, 1, len(logp), device=device),
        weights=ph.loss_weights(mask, "token_mean", group="local"),
        old_logp=(logp + drifts).float().to(device),
    )


def _exact(inputs: dict[str, Tensor], batch: ph.Batch) -> tuple[Tensor, ...]:
    """logp and the gradients. On the CPU, since not every device has float64."""
    leaves = [x.double().requires_grad_() for x in inputs.values()]
    logits = leaves[0] if len(leaves) == 1 else leaves[0] @ leaves[1].T
    moved: dict[str, Any] = {name: x.cpu() for name, x in vars(batch).items() if x is not None}
    loss, logp = plain.dapo(logits[moved["mask"]], ph.Batch(**moved))
    return logp.detach(), *torch.autograd.grad(_LOSS_SCALE * loss, leaves)


def errors(
    device: torch.device, dtype: str, backend: BackendName
) -> Iterator[tuple[str, str, float, float]]:
    """For each call and each of its results: their names, the error and its limit."""
    random, narrow = torch.Generator().manual_seed(0), getattr(torch, dtype)
    hidden = torch.randn(SHAPE[:3], generator=random).to(narrow)
    weight = torch.randn(SHAPE.vocab, SHAPE.width, generator=random) * 3 / SHAPE.width**0.5
    weight = weight.to(narrow)
    logits = hidden.float() @ weight.float().T
    batch = _batch(logits, random, device)
    objective, compute = ph.objectives.dapo(), ph.Compute(backend=backend)

    def linear_policy_loss(hidden: Tensor, weight: Tensor) -> ph.LossOutput:
        return ph.linear_policy_loss(hidden, weight, batch, objective, compute=compute)

    def linear_logprobs(hidden: Tensor, weight: Tensor) -> ph.LossOutput:
        scores = ph.linear_logprobs(hidden, weight, batch.targets, compute=compute)
        return ph.policy_loss(scores, batch, objective)

    def token_logprobs(logits: Tensor) -> ph.LossOutput:
        scores = ph.token_logprobs(logits, batch.targets, compute=compute)
        return ph.policy_loss(scores, batch, objective)

    for inputs, calls in (
        ({"hidden": hidden, "weight": weight}, (linear_policy_loss, linear_logprobs)),
        ({"logits": logits.to(narrow)}, (token_logprobs,)),
    ):
        exact_logp, *exact_grads = _exact(inputs, batch)
        for call in calls:
            leaves = [x.detach().to(device).requires_grad_() for x in inputs.values()]
            out = call(*leaves)
            logp = out.logprobs.logp[batch.mask].cpu()
            yield call.__name__, "logp", float((logp - exact_logp).abs().max()), LOGP_LIMIT
            grads = torch.autograd.grad(_LOSS_SCALE * out.loss, leaves)
            for name, grad, exact in zip(inputs, grads, exact_grads, strict=True):
                error = measure.relative_error(grad.cpu(), exact)
                yield call.__name__, f"d {name}", error, GRADIENT_LIMITS[dtype]
