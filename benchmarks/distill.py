"""The mean divergence from a teacher over the whole vocabulary, and both of its gradients."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers
from benchmarks.timing import Contest, Run


@dataclass(frozen=True)
class Shape:
    tokens: int = 8192
    width: int = 2048
    teacher_width: int = 4096
    gap: float = 1.0  # the standard deviation of the teacher's logit less the student's
    vocab: int = 151_936
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        sizes = (
            f"N = {self.tokens:,}, H = {self.width} and {self.teacher_width}, V = {self.vocab:,}"
        )
        return f"{sizes}, logits {self.gap} apart"


def plain(kind: str, hidden: Tensor, weight: Tensor, taught: Tensor, theirs: Tensor) -> Tensor:
    """The sum over rows of the reverse KL, or of the JSD with beta = 0.5."""
    log_p, log_q = (
        (x @ w.T).float().log_softmax(-1) for x, w in ((hidden, weight), (taught, theirs))
    )
    if kind == "reverse_kl":
        return (log_p.exp() * (log_p - log_q)).sum()
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2


class Contenders:
    def __init__(self, shape: Shape, kind: str, device: torch.device) -> None:
        torch.manual_seed(0)
        self.kind, self.tokens, more = kind, shape.tokens, shape.teacher_width - shape.width
        self.beta = 1.0 if kind == "reverse_kl" else 0.5  # as the peers choose a divergence
        randn = functools.partial(torch.randn, device=device)
        hidden = randn(shape.tokens, shape.width).to(shape.dtype)
        weight = (randn(shape.vocab, shape.width) * (4 / shape.width**0.5)).to(shape.dtype)
        noise = randn(shape.vocab, shape.teacher_width) * (shape.gap / shape.teacher_width**0.5)
        self.teacher = (
            torch.cat([hidden, randn(shape.tokens, more).to(shape.dtype)], 1),
            (F.pad(weight, (0, more)) + noise).to(shape.dtype),
        )
        self.student = (hidden.requires_grad_(), weight.requires_grad_())

    def grads(self, loss: Tensor) -> dict[str, Tensor]:
        grads = torch.autograd.grad(loss, self.student)
        return dict(zip(("d hidden", "d weight"), grads, strict=True))

    def truth(self) -> dict[str, Tensor]:
        """In fp32, a thousand rows at a time."""
        hidden, weight = (x.detach().float().requires_grad_() for x in self.student)
        taught, theirs = (x.float() for x in self.teacher)
        for rows in torch.arange(self.tokens).split(1024):
            (plain(self.kind, hidden[rows], weight, taught[rows], theirs) / self.tokens).backward()
        return {"d hidden": hidden.grad, "d weight": weight.grad}

    def floor(self) -> Run:
        """Four matmuls, on as many rows at a time as leave room for their results."""
        (hidden, weight), (taught, theirs) = (x.detach() for x in self.student), self.teacher
        # Operands change a power-limited card's speed, so this looks like a real gradient.
        grad = (hidden[:8192] @ weight.T).softmax(-1).mul_(1e-4)

        def run() -> dict[str, Tensor]:
            for ours, other in zip(hidden.split(8192), taught.split(8192), strict=True):
                torch.mm(ours, weight.T)
                torch.mm(other, theirs.T)
                torch.mm(grad[: len(ours)], weight)
                torch.mm(grad[: len(ours)].T, ours)
            return {}

        return run

    def one_call(self) -> Run:
        targets = torch.zeros(self.tokens, dtype=torch.int64, device=self.teacher[0].device)
        batch = ph.Batch(
            targets=targets, mask=None, advantages=None, teacher=ph.Teacher(*self.teacher),
            weights=torch.ones_like(targets) / self.tokens,
        )  # fmt: skip
        objective = ph.objectives.distill(kind=self.kind)
        return lambda: self.grads(ph.linear_policy_loss(*self.student, batch, objective).loss)

    def divergence(self) -> Run:
        teacher = ph.Teacher(*self.teacher)
        return lambda: self.grads(
            ph.linear_divergence(*self.student, teacher, kind=self.kind).mean()
        )

    def trl(self) -> Run:
        op = peers.load("trl.kernels.chunked_divergence", "ChunkedDivergenceFunction")
        return lambda: self.grads(
            op.apply(*self.student, None, *self.teacher, None, self.beta)[0].mean()
        )

    def liger(self) -> Run:
        op = peers.load("liger_kernel.ops.fused_linear_jsd", "LigerFusedLinearJSDFunction")
        options = (None, self.beta, -100, 1.0, torch.float32)
        return lambda: self.grads(op.apply(*self.student, *self.teacher, *options))

    def compiled(self) -> Run:
        torch.compiler.reset()
        function = torch.compile(functools.partial(plain, self.kind), dynamic=False)
        return lambda: self.grads(function(*self.student, *self.teacher) / self.tokens)


def contest(shape: Shape, kind: str, device: torch.device) -> Contest:
    them = Contenders(shape, kind, device)
    contenders = {
        "floor": them.floor,
        "policyhead": them.one_call,
        "policyhead, linear_divergence": them.divergence,
        "TRL": them.trl,
        "torch.compile": them.compiled,
    }
    if device.type == "cuda":
        contenders["Liger"] = them.liger
    return Contest(f"Distillation, {kind} ({shape})", contenders, them.truth())


CASES = {
    "distill-kl": functools.partial(contest, Shape(), "reverse_kl"),
    "distill-jsd": functools.partial(contest, Shape(), "jsd"),
    "distill-near": functools.partial(contest, Shape(teacher_width=2048, gap=0.05), "reverse_kl"),
    "distill-long": functools.partial(contest, Shape(tokens=65_536), "reverse_kl"),
}
