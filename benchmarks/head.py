"""From hidden states: log-probabilities alone, or a loss and its gradients."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers
from benchmarks.inputs import CLIP_HIGH, CLIP_LOW, ENTROPY_COEF, KL_COEF, Inputs, Shape
from benchmarks.timing import Contest, Run

Mode = Literal["train", "frozen", "lora", "score"]
# From flat hidden states, the weight and flat targets, to logp and perhaps the entropy.
Head = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor | None]]


class Contenders:
    def __init__(self, data: Inputs, mode: Mode, compute: ph.Compute, entropy: bool = True) -> None:
        self.data, self.mode, self.compute, self.entropy = data, mode, compute, entropy
        data.hidden.requires_grad_(mode != "score")
        data.weight.requires_grad_(mode == "train")
        self.head = ph.Head(data.weight, softcap=data.shape.softcap)
        self.adapter: dict[str, Tensor] = {}
        if mode == "lora":  # as LoRA starts: `up` is 0, so the truth is the frozen head's
            down = (
                torch.randn(16, data.shape.width, device=data.weight.device) / data.shape.width**0.5
            )
            up = down.new_zeros(data.shape.vocab, 16)
            self.adapter = {"d down": down.requires_grad_(), "d up": up.requires_grad_()}
            self.head = dataclasses.replace(self.head, adapter=(down, up))

    def plain(
        self, hidden: Tensor, weight: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        logits = self.data.capped((hidden @ weight.T).float())
        if not self.data.shape.gspo:
            return -F.cross_entropy(logits, targets, reduction="none"), None
        log_p = logits.log_softmax(-1)
        return log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)

    def grads(self, loss: Tensor) -> dict[str, Tensor]:
        inputs = {"d hidden": self.data.hidden, "d weight": self.data.weight} | self.adapter
        inputs = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        return dict(zip(inputs, torch.autograd.grad(loss, list(inputs.values())), strict=True))

    def finish(self, logp: Tensor, entropy: Tensor | None) -> dict[str, Tensor]:
        if self.mode == "score":
            return {"logp": logp}
        return {"logp": logp} | self.grads(self.data.loss(logp, entropy))

    def through(self, head: Head) -> Run:
        """The caller drops masked rows first, as TRL and verl do."""
        data = self.data

        def run() -> dict[str, Tensor]:
            if data.dense:
                scores = head(data.hidden.flatten(0, 1), data.weight, data.targets.flatten())
                return self.finish(*(x if x is None else x.view_as(data.mask) for x in scores))
            logp = head(data.hidden[data.mask], data.weight, data.targets[data.mask])[0]
            spread = torch.zeros_like(data.old_logp).masked_scatter(data.mask, logp)
            return self.finish(spread, None)

        return run

    def floor(self) -> Run:
        hidden, weight = self.data.hidden.detach()[self.data.mask], self.data.weight.detach()
        if len(weight) % 64:  # cuBLAS is several times slower on an odd vocabulary
            weight = F.pad(weight, (0, 0, 0, -len(weight) % 64))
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
        data, level = self.data, "sequence" if self.data.shape.gspo else "token"
        objective = ph.objectives.dapo(clip_low=CLIP_LOW, clip_high=CLIP_HIGH, level=level)
        fields = ["targets", "mask", "advantages", "weights", "old_logp", "support"]
        if data.shape.gspo:
            objective = ph.objectives.with_kl(objective, KL_COEF)
            objective = ph.objectives.with_entropy(objective, ENTROPY_COEF)
            fields.append("ref_logp")
        batch = ph.Batch(**{name: getattr(data, name) for name in fields})

        def run() -> dict[str, Tensor]:
            out = ph.linear_policy_loss(
                data.hidden, self.head, batch, objective, entropy=self.entropy, compute=self.compute
            )
            return {"logp": out.logprobs.logp} | self.grads(out.loss)

        return run

    def logprobs(self) -> Run:
        data = self.data

        def run() -> dict[str, Tensor]:
            out = ph.linear_logprobs(
                data.hidden, self.head, data.targets, mask=data.mask, entropy=self.entropy,
                support=data.support, compute=self.compute,
            )  # fmt: skip
            return self.finish(out.logp, out.entropy)

        return run

    def compiled(self) -> Run:
        torch.compiler.reset()
        return self.through(torch.compile(self.plain, dynamic=False))

    def trl(self) -> Run:
        op, data = peers.load("trl.kernels.chunked_logprob", "ChunkedLogProbFunction"), self.data
        support = None if data.support is None else data.support.flatten(0, 1)
        options = (1.0, 32768, data.shape.softcap, 1.0, ("entropy",) * self.entropy, support)
        return self.through(lambda h, w, t: op.apply(h, w, None, t, *options)[:2])

    def verl(self) -> Run:
        op = peers.load("verl.utils.kernel.linear_cross_entropy", "linear_cross_entropy")
        return self.through(lambda h, w, t: op(h, w, t, 1.0, "none"))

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
    entropy: bool = True,
    workspace_bytes: int | None = None,
    tolerances: tuple[float, ...] = (),
) -> Contest:
    """Peers that lack one of the shape's options are left out."""
    data = Inputs(shape, device)
    them = Contenders(data, mode, ph.Compute(workspace_bytes=workspace_bytes), entropy)
    contenders = {"floor": them.floor}
    if mode != "score":
        contenders["policyhead"] = them.one_call
    contenders |= {"policyhead, linear_logprobs": them.logprobs, "TRL": them.trl}
    if mode == "lora":  # which no peer has
        del contenders["TRL"]
        return Contest(f"{title} ({shape})", contenders, data.truth)
    for tolerance in tolerances:
        thinned = Contenders(data, mode, ph.Compute(tolerance=tolerance))
        contenders[f"policyhead, tolerance={tolerance}"] = thinned.one_call
    if not shape.top_k:
        contenders |= {"eager": lambda: them.through(them.plain), "torch.compile": them.compiled}
    if device.type == "cuda" and not (shape.top_k or shape.softcap):
        if mode != "score" and not shape.gspo:
            contenders["matmul + Liger"] = them.liger
        contenders["verl"] = them.verl
    return Contest(f"{title} ({shape})", contenders, data.truth)
