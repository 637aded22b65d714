"""A batch with targets drawn from its own logits, its loss in plain PyTorch, and an fp32 truth."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import sampled

CLIP_LOW, CLIP_HIGH = 0.2, 0.28
KL_COEF, ENTROPY_COEF = 0.04, 0.01


@dataclass(frozen=True)
class Shape:
    width: int
    sequences: int = 8
    length: int = 2048
    vocab: int = 151_936
    dtype: torch.dtype = torch.bfloat16
    rollout: bool = False  # lengths from a quarter to full; two sequences have zero advantage
    softcap: float | None = None
    top_k: int | None = None  # the size of each token's support
    gspo: bool = False  # sequence ratios with a KL and an entropy bonus, instead of DAPO
    # Of standard deviation 4; a real model's, padded with zeros; or `sampled.enlarged`.
    logits: Literal["normal", "real", "skewed"] = "normal"

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"N = {self.sequences * self.length:,}, H = {self.width}, V = {self.vocab:,}, {dtype}"
        )


def surrogate(ratio: Tensor, advantages: Tensor) -> Tensor:
    clipped = ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH)
    return -torch.minimum(ratio * advantages, clipped * advantages)


def _operands(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens, width = shape.sequences * shape.length, shape.width
    if shape.logits == "normal":
        hidden, weight = (torch.randn(n, width, device=device) for n in (tokens, shape.vocab))
        return hidden, weight * (4 / width**0.5)
    real = sampled.sample(tokens, device)
    if shape.logits == "skewed":
        return sampled.enlarged(real, width, shape.vocab)
    padding = (0, width - real.weight.shape[1])
    return F.pad(real.hidden, padding), F.pad(real.weight, padding)


class Inputs:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape, rows, length = shape, shape.sequences, shape.length
        hidden, weight = _operands(shape, device)
        self.hidden = hidden.view(rows, length, -1).to(shape.dtype).requires_grad_()
        self.weight = weight.to(shape.dtype).requires_grad_()
        with device:
            self.advantages = torch.randn(rows)
            self.mask = torch.ones(rows, length, dtype=torch.bool)
            if shape.rollout:
                lengths = torch.linspace(length / 4, length, rows, device=device)
                self.mask = torch.arange(length) < lengths[:, None]
                self.advantages[[1, -2]] = 0
            self.targets = torch.empty(rows, length, dtype=torch.int64)
            self.old_logp, self.ref_logp = (0.03 * torch.randn(2, rows, length)).clamp(-0.08, 0.08)
            self.support = shape.top_k and torch.empty(rows, length, shape.top_k, dtype=torch.int64)
        self.dense = not shape.rollout
        self.weights = self.mask / self.mask.sum()
        self.truth = self._draw_targets()

    def capped(self, logits: Tensor) -> Tensor:
        cap = self.shape.softcap
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def _draw_targets(self) -> dict[str, Tensor]:
        hidden, weight = (t.detach().float().requires_grad_() for t in (self.hidden, self.weight))
        logp = torch.empty_like(self.old_logp)
        for row in range(len(hidden)):
            logits = self.capped(hidden[row] @ weight.T)
            if self.support is not None:
                logits, self.support[row] = logits.topk(self.shape.top_k)
            log_p = logits.log_softmax(-1)
            drawn = torch.multinomial(log_p.detach().exp(), 1)
            own = log_p.gather(1, drawn)[:, 0]
            if self.support is not None:
                drawn = self.support[row].gather(1, drawn)
            self.targets[row], logp[row] = drawn[:, 0], own.detach()
            self.old_logp[row] += logp[row]
            self.ref_logp[row] += logp[row]
            entropy = -(log_p.exp() * log_p).sum(-1) if self.shape.gspo else None
            self.loss(own, entropy, row).backward()
        return {"logp": logp * self.mask, "d hidden": hidden.grad, "d weight": weight.grad}

    def loss(self, logp: Tensor, entropy: Tensor | None, rows: int | slice = slice(None)) -> Tensor:
        log_ratio, advantages = logp - self.old_logp[rows], self.advantages[rows, None]
        ratio = (log_ratio.mean(-1, keepdim=True) if self.shape.gspo else log_ratio).exp()
        losses = surrogate(ratio, advantages)
        if self.shape.gspo:
            gap = self.ref_logp[rows] - logp
            losses = losses + KL_COEF * (gap.expm1() - gap) - ENTROPY_COEF * entropy
        return (losses * self.weights[rows]).sum()
