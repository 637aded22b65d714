"""Differentiates the objective during the forward, apart from the caller's own backward."""

import contextlib

import torch
from torch import Tensor

from policyhead._head.softmax import Scores


def _unchanged(saved: tuple[Tensor, int]) -> Tensor:
    tensor, version = saved
    if tensor._version != version:  # autograd skips this check for tensors that hooks have saved
        raise RuntimeError(
            "a tensor that the loss's backward needs has been modified by an inplace operation; "
            "leave the Batch and the log-probabilities as they are until backward has run"
        )
    return tensor


def private_graph() -> contextlib.AbstractContextManager[object]:
    """For a graph that is differentiated at once, so that checkpointing must not drop it."""
    return torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), x._version), _unchanged)


def differentiate(loss: Tensor, scores: Scores) -> Scores:
    """The loss's gradient for the head's outputs. Leaves the graph as it is."""
    inputs = [x for x in scores if x is not None and x.requires_grad]
    grads: dict[int, Tensor | None] = {}
    if inputs and loss.requires_grad:
        # Waking autograd's worker thread takes longer than this small graph does.
        with torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
        grads = dict(zip(map(id, inputs), found, strict=True))
    logp, *rest = (grads.get(id(x)) for x in scores)
    return Scores(torch.zeros_like(scores.logp) if logp is None else logp, *rest)
