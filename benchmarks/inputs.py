"""A DAPO batch with logits of standard deviation 4, targets drawn from them, and an fp32 truth."""

from dataclasses import dataclass

import torch
from torch import Tensor

CLIP_LOW, CLIP_HIGH = 0.2, 0.28


@dataclass(frozen=True)
class Shape:
    width: int
    sequences: int = 8
    length: int = 2048
    vocab: int = 151_936
    dtype: torch.dtype = torch.bfloat16
    rollout: bool = False  # lengths from a quarter to full; two sequences have zero advantage

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"N = {self.sequences * self.length:,}, H = {self.width}, V = {self.vocab:,}, {dtype}"
        )


class Inputs:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        rows, length, width = shape.sequences, shape.length, shape.width
        with device:
            self.hidden = torch.randn(rows, length, width).to(shape.dtype).requires_grad_()
            weight = torch.randn(shape.vocab, width) * (4 / width**0.5)
            self.weight = weight.to(shape.dtype).requires_grad_()
            self.advantages = torch.randn(rows)
            self.mask = torch.ones(rows, length, dtype=torch.bool)
            if shape.rollout:
                self.mask = torch.arange(length) < torch.linspace(length / 4, length, rows)[:, None]
                self.advantages[[1, -2]] = 0
            self.targets = torch.empty(rows, length, dtype=torch.int64)
            self.old_logp = (0.03 * torch.randn(rows, length)).clamp(-0.08, 0.08)
        self.dense = not shape.rollout
        self.weights = self.mask / self.mask.sum()
        self.truth = self._draw_targets()

    def _draw_targets(self) -> dict[str, Tensor]:
        hidden, weight = (t.detach().float().requires_grad_() for t in (self.hidden, self.weight))
        logp = torch.empty_like(self.old_logp)
        for row in range(len(hidden)):
            log_p = (hidden[row] @ weight.T).log_softmax(-1)
            drawn = torch.multinomial(log_p.detach().exp(), 1)
            own = log_p.gather(1, drawn)[:, 0]
            self.targets[row], logp[row] = drawn[:, 0], own.detach()
            self.old_logp[row] += logp[row]
            self.loss(own, row).backward()
        return {"logp": logp * self.mask, "d hidden": hidden.grad, "d weight": weight.grad}

    def loss(self, logp: Tensor, rows: int | slice = slice(None)) -> Tensor:
        """DAPO in plain PyTorch."""
        ratio, advantages = (logp - self.old_logp[rows]).exp(), self.advantages[rows, None]
        clipped = ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH)
        return -(torch.minimum(ratio * advantages, clipped * advantages) * self.weights[rows]).sum()
