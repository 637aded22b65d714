"""`token_logprobs`, forward and backward, against one copy of the logits."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks.compat import _Logits
from benchmarks.inputs import Shape
from benchmarks.timing import Contest, Run


def _plain(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets)


def contest(shape: Shape, device: torch.device) -> Contest:
    data = _Logits(shape, device)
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
    title = f"token_logprobs ({str(shape).replace(f'H = {shape.width}, ', '')})"
    return Contest(title, contenders, {"logp": data.logp, "d logits": exact[0]})
