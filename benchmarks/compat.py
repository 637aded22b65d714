"""Each drop-in for Liger and FLA beside its original."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import head, peers
from benchmarks.inputs import CLIP_HIGH, CLIP_LOW, Inputs, Shape
from benchmarks.logits import Logits
from benchmarks.timing import Contest, Run
from policyhead import Compute
from policyhead.compat import fla, liger

BETA = 0.04


def linear(shape: Shape, device: torch.device) -> Contest:
    data = Inputs(shape, device)
    mask, them = data.mask.int(), head.Contenders(data, "train", Compute())

    def through(make: Any, compiled: bool = True) -> Run:
        module = make(0.0, compiled, False, epsilon_low=CLIP_LOW, epsilon_high=CLIP_HIGH)

        def run() -> dict[str, Tensor]:
            loss, _ = module(
                data.hidden, data.weight, data.targets, mask, data.advantages,
                old_per_token_logps=data.old_logp,
            )  # fmt: skip
            return them.grads(loss)

        return run

    def theirs(compiled: bool) -> Run:
        source = "liger_kernel.chunked_loss.grpo_loss"
        return through(peers.load(source, "LigerFusedLinearGRPOLoss"), compiled)

    contenders = {
        "floor": them.floor,
        "policyhead": lambda: through(liger.LigerFusedLinearGRPOLoss),
        "Liger, compiled=True": lambda: theirs(True),
        "Liger, compiled=False": lambda: theirs(False),
    }
    return Contest(f"LigerFusedLinearGRPOLoss ({shape})", contenders, data.truth)


class _Logits(Logits):
    def exact_grad(self, old: Tensor, divisor: Tensor | int) -> dict[str, Tensor]:
        """Of `(BETA * k3 - A * ratio) / divisor`: no ratio here reaches a clip."""
        logits = self.logits.detach()[self.checked].float().requires_grad_()
        logp = logits.log_softmax(-1).gather(1, self.ids[self.checked][:, None])[:, 0]
        gap, ratio = self.ref[self.checked] - logp, (logp - old[self.checked]).exp()
        loss = (BETA * (gap.expm1() - gap) - self.advantages[-1] * ratio).sum() / divisor
        return {"d logits": torch.autograd.grad(loss, logits)[0]}

    def contest(
        self,
        ours: Callable[..., Any],
        peer: str,
        source: str,
        call: Callable[[Any], dict[str, Tensor]],
        truth: dict[str, Tensor],
    ) -> Contest:
        name, shape = ours.__name__, self.shape
        contenders = {
            "floor": self.floor,
            "policyhead": lambda: functools.partial(call, ours),
            peer: lambda: functools.partial(call, peers.load(source, name)),
        }
        return Contest(f"{name}{', ragged' * shape.rollout} ({self.sizes})", contenders, truth)


def liger_loss(shape: Shape, device: torch.device) -> Contest:
    data = _Logits(shape, device)

    def call(function: Any) -> dict[str, Tensor]:
        # Not in place, since the logits must last from one call to the next.
        loss, _ = function(
            data.logits, data.old, data.ref, data.ids, data.advantages, data.mask,
            temperature=1.0, beta=BETA, inplace=False, reduce=True,
        )  # fmt: skip
        return data.grad(loss)

    source, truth = (
        "liger_kernel.transformers.grpo_loss",
        data.exact_grad(data.old, data.mask.sum()),
    )
    return data.contest(liger.triton_grpo_loss, "Liger", source, call, truth)


def liger_logp(shape: Shape, device: torch.device) -> Contest:
    data = _Logits(shape, device)

    def call(function: Any) -> dict[str, Tensor]:
        return {"logp": function(data.logits, data.ids, 1.0, data.mask)}

    source, truth = "liger_kernel.ops.grpo_loss", {"logp": data.logp * data.mask}
    return data.contest(liger.fused_selective_log_softmax, "Liger", source, call, truth)


def fla_loss(ours: Callable[..., Any], shape: Shape, device: torch.device) -> Contest:
    data = _Logits(shape, device)

    def call(function: Any) -> dict[str, Tensor]:
        loss = function(data.logits, data.ref, data.ids, data.advantages, BETA, data.mask)
        return data.grad(loss.sum())

    truth = data.exact_grad(data.logp, 1)
    return data.contest(ours, "FLA", "fla.modules.grpo.ops", call, truth)


_DENSE, _RAGGED = Shape(4096), Shape(4096, rollout=True)
CASES: dict[str, Callable[[torch.device], Contest]] = {
    "liger-linear": functools.partial(linear, _DENSE),
    "liger-loss": functools.partial(liger_loss, _DENSE),
    "liger-loss-ragged": functools.partial(liger_loss, _RAGGED),
    "liger-logp": functools.partial(liger_logp, _DENSE),
    "fla-loss": functools.partial(fla_loss, fla.fused_grpo_loss, _DENSE),
    "fla-torch": functools.partial(fla_loss, fla.grpo_loss_torch, _DENSE),
}
