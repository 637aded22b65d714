"""From hidden states: log-probabilities alone, or a DAPO loss and its gradients."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers
from benchmarks.inputs import CLIP_HIGH, CLIP_LOW, Inputs, Shape
from benchmarks.timing import Contest, Run

Mode = Literal["train", "frozen", "score"]
Head = Callable[[Tensor, Tensor, Tensor], Tensor]  # flat hidden states, weight, targets -> logp


def _plain(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


class _Contenders:
    def __init__(self, data: Inputs, mode: Mode, compute: ph.Compute) -> None:
        self.data, self.mode, self.compute = data, mode, compute
        data.hidden.requires_grad_(mode != "score")
        data.weight.requires_grad_(mode == "train")

    def grads(self, loss: Tensor) -> dict[str, Tensor]:
        inputs = {"d hidden": self.data.hidden, "d weight": self.data.weight}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        return dict(zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True))

    def finish(self, logp: Tensor) -> dict[str, Tensor]:
        return {"logp": logp} | ({} if self.mode == "score" else self.grads(self.data.loss(logp)))

    def through(self, head: Head) -> Run:
        """The caller drops masked rows first, as TRL and verl do."""
        data = self.data

        def run() -> dict[str, Tensor]:
            if data.dense:
                logp = head(data.hidden.flatten(0, 1), data.weight, data.targets.flatten())
                return self.finish(logp.view_as(data.targets))
            logp = head(data.hidden[data.mask], data.weight, data.targets[data.mask])
            return self.finish(torch.zeros_like(data.old_logp).masked_scatter(data.mask, logp))

        return run

    def floor(self) -> Run:
        hidden, weight = self.data.hidden.detach()[self.data.mask], self.data.weight.detach()
        if self.mode != "score":
            # Operands change a power-limited card's speed, so these look like real gradients.
            grad = torch.cat([(part @ weight.T).softmax(-1) for part in hidden.split(4096)])
            grad *= 1e-4

        def run() -> dict[str, Tensor]:
            torch.mm(hidden, weight.T)
            if self.mode != "score":
                torch.mm(grad, weight)
            if self.mode == "train":
                torch.mm(grad.T, hidden)
            return {}

        return run

    def one_call(self) -> Run:
        data, objective = self.data, ph.objectives.dapo(clip_low=CLIP_LOW, clip_high=CLIP_HIGH)
        fields = ("targets", "mask", "advantages", "weights", "old_logp")
        batch = ph.Batch(**{name: getattr(data, name) for name in fields})

        def run() -> dict[str, Tensor]:
            out = ph.linear_policy_loss(
                data.hidden, data.weight, batch, objective, entropy=True, compute=self.compute
            )
            return {"logp": out.logprobs.logp} | self.grads(out.loss)

        return run

    def logprobs(self) -> Run:
        data = self.data
        options = {"mask": data.mask, "entropy": True, "compute": self.compute}
        return lambda: self.finish(
            ph.linear_logprobs(data.hidden, data.weight, data.targets, **options).logp
        )

    def compiled(self) -> Run:
        torch.compiler.reset()
        return self.through(torch.compile(_plain, dynamic=False))

    def trl(self) -> Run:
        op = peers.load("trl.kernels.chunked_logprob", "ChunkedLogProbFunction")
        return self.through(
            lambda h, w, t: op.apply(h, w, None, t, 1.0, 32768, None, 1.0, ("entropy",))[0]
        )

    def verl(self) -> Run:
        op = peers.load("verl.utils.kernel.linear_cross_entropy", "linear_cross_entropy")
        return self.through(lambda h, w, t: op(h, w, t, 1.0, "none")[0])

    def liger(self) -> Run:
        op, data = peers.load("liger_kernel.transformers.grpo_loss", "triton_grpo_loss"), self.data

        def run() -> dict[str, Tensor]:
            logits = F.pad(data.hidden, (0, 0, 0, 1)) @ data.weight.T  # it wants T + 1 positions
            loss, _ = op(
                logits, data.old_logp, None, data.targets, data.advantages, data.mask.int(),
                temperature=1.0, beta=0.0, eps_low=CLIP_LOW, eps_high=CLIP_HIGH, reduce=True,
            )  # fmt: skip
            return self.grads(loss)

        return run


def contest(
    title: str,
    shape: Shape,
    device: torch.device,
    mode: Mode = "train",
    workspace_bytes: int | None = None,
) -> Contest:
    data = Inputs(shape, device)
    them = _Contenders(data, mode, ph.Compute(workspace_bytes=workspace_bytes))
    contenders = {"floor": them.floor}
    if mode != "score":
        contenders["policyhead"] = them.one_call
    contenders |= {
        "policyhead, linear_logprobs": them.logprobs,
        "eager": lambda: them.through(_plain),
        "torch.compile": them.compiled,
        "TRL": them.trl,
    }
    if device.type == "cuda":
        if mode != "score":
            contenders["matmul + Liger"] = them.liger
        contenders["verl"] = them.verl
    return Contest(f"{title} ({shape})", contenders, data.truth)
