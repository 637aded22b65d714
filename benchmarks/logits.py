"""`token_logprobs`, forward and backward, against one copy of the logits."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks.inputs import Shape
from benchmarks.timing import Contest, Run

_CHECKED = 128  # gradients are compared on the last sequence's first positions, to save memory


class Logits:
    """Logits of standard deviation 4 and ids drawn from them. The floor is one copy of them."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape, rows, length = shape, shape.sequences, shape.length
        with device:
            self.logits = torch.randn(rows, length + 1, shape.vocab, dtype=shape.dtype).mul_(4)
            self.ids = torch.empty(rows, length, dtype=torch.int64)
            self.logp = torch.empty(rows, length)
            for row in range(rows):
                log_p = self.logits[row, :-1].float().log_softmax(-1)
                drawn = torch.multinomial(log_p.exp(), 1)
                self.ids[row], self.logp[row] = drawn[:, 0], log_p.gather(1, drawn)[:, 0]
            self.old, self.ref = self.logp + (0.03 * torch.randn(2, rows, length)).clamp(-0.1, 0.1)
            self.advantages = torch.randn(rows)
            shortest = length / 4 if shape.rollout else length
            lengths = torch.linspace(shortest, length, rows, device=device)
            self.mask = (torch.arange(length) < lengths[:, None]).int()
        self.sizes = str(shape).replace(f"H = {shape.width}, ", "")
        self.checked = (-1, slice(min(_CHECKED, length)))
        self.logits.requires_grad_()

    def floor(self) -> Run:
        source, copy = self.logits.detach(), torch.empty_like(self.logits)

        def run() -> dict[str, Tensor]:
            copy.copy_(source)
            return {}

        return run

    def grad(self, loss: Tensor) -> dict[str, Tensor]:
        return {"d logits": torch.autograd.grad(loss, self.logits)[0][self.checked]}


def _plain(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets)


def contest(shape: Shape, device: torch.device) -> Contest:
    data = Logits(shape, device)
    targets = F.pad(data.ids, (0, 1))
    upstream = torch.randn(targets.shape, device=device)

    def call(score: Callable[[Tensor, Tensor], Tensor]) -> dict[str, Tensor]:
        logp = score(data.logits, targets)
        (grad,) = torch.autograd.grad(logp, data.logits, upstream)
        return {"logp": logp[:, :-1], "d logits": grad[data.checked]}

    def through(score: Callable[[Tensor, Tensor], Tensor]) -> Run:
        return functools.partial(call, score)

    few = data.logits.detach()[data.checked][None].float().requires_grad_()
    (exact,) = torch.autograd.grad(
        _plain(few, targets[data.checked][None]), few, upstream[data.checked][None]
    )
    contenders = {
        "floor": data.floor,
        "policyhead": lambda: through(lambda *args: ph.token_logprobs(*args).logp),
        "torch.compile": lambda: through(torch.compile(_plain, dynamic=False)),
    }
    title = f"token_logprobs ({data.sizes})"
    return Contest(title, contenders, {"logp": data.logp, "d logits": exact[0]})
