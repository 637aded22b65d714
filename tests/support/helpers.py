"""Inputs and comparisons that the test modules share."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

import policyhead as ph
from tests.support import reference

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# A gradient's relative error in norm. Rounding once to bf16 costs 0.17% and to fp16 0.021%. Stored
# odds, scaled hidden states and the result are rounded once each, and a small matrix whose norm
# rests on a few entries can be off by up to 0.39% (0.049%) in each.
GRAD_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 6e-4}

ATTENTION_KERNELS = {f"attention.{x}_kernel" for x in ("forward", "query_grad", "key_grad")}


class Place(NamedTuple):
    backend: str
    device: torch.device

    def compute(self, **options):
        return ph.Compute(backend=self.backend, **options)

    def tensor(self, values, dtype=None, grad=False):
        return torch.tensor(values, dtype=dtype, device=self.device, requires_grad=grad)


def assert_values(actual, expected, tolerance=2e-5):
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    torch.testing.assert_close(
        actual.detach().double().cpu(), expected, atol=tolerance, rtol=tolerance / 10
    )


def assert_grad(actual, expected, dtype=None):
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm() / expected.norm()
    assert error <= GRAD_ERROR[dtype or actual.dtype], f"relative error {error:.3g}"


def assert_grads(actual, expected, dtype=None):
    for ours, exact in zip(actual, expected, strict=True):
        assert_grad(ours, exact, dtype)


@dataclass
class Problem:
    """A random head, and the float64 truth about it."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    targets: torch.Tensor
    mask: torch.Tensor
    options: dict = field(default_factory=dict)

    @classmethod
    def random(cls, place, dtype=torch.float32, shape=(3, 15), H=24, V=301, bias=False, **options):
        def leaf(*size, scale=1.0):
            return (torch.randn(size) * scale).to(place.device, dtype).requires_grad_()

        targets = torch.randint(options.get("vocab_size", V), shape).to(place.device)
        mask = (torch.rand(shape) < 0.85).to(place.device)
        hidden, weight = leaf(*shape, H), leaf(V, H, scale=2 / H**0.5)
        return cls(hidden, weight, leaf(V) if bias else None, targets, mask, options)

    @property
    def head(self):
        return ph.Head(self.weight, bias=self.bias, **self.options)

    @property
    def leaves(self):
        return [t for t in (self.hidden, self.weight, self.bias) if is_trained(t)]

    def noise(self):
        return torch.randn(self.targets.shape).to(self.targets.device)

    def ours(self, compute, **options):
        options = {"mask": self.mask, "entropy": True} | options
        return ph.linear_logprobs(self.hidden, self.head, self.targets, compute=compute, **options)

    def exact(self, temperature=1.0):
        """logp, entropy, and the float64 twins of `leaves`."""
        inputs = (self.hidden, self.weight, self.bias)
        twins = [reference.wide(t) for t in inputs]
        z = reference.logits(*twins, **self.options)
        leaves = [twin for twin, t in zip(twins, inputs, strict=True) if is_trained(t)]
        return *reference.logprobs(z, self.targets, self.mask, temperature), leaves

    def check(self, compute, temperature=1.0, entropy_grad=False, upstream=None, tolerance=2e-5):
        """Values and gradients under a random upstream gradient."""
        out = self.ours(compute, temperature=temperature)
        logp, entropy, twins = self.exact(temperature)
        assert_values(out.logp, logp, tolerance)
        assert_values(out.entropy, entropy, tolerance)
        a, b = self.noise() if upstream is None else upstream, self.noise()

        def grads(logp, entropy, leaves):
            loss = (logp * a).sum() + ((entropy * b).sum() if entropy_grad else 0)
            return torch.autograd.grad(loss, leaves)

        ours = grads(out.logp, out.entropy, self.leaves)
        assert [g.dtype for g in ours] == [t.dtype for t in self.leaves]
        assert_grads(ours, grads(logp, entropy, twins))

    def lists(self, K=7, M=3):
        """A support and extra ids, with padding, repeats, and the target at any column."""
        vocab, device = self.options.get("vocab_size", len(self.weight)), self.targets.device
        support, extra_ids = (
            torch.randint(vocab, (*self.targets.shape, k)).to(device) for k in (K, M)
        )
        support[..., 1] = support[..., 0]
        extra_ids[..., ::2, -1] = extra_ids[..., ::2, 0]
        extra_ids[..., ::3, 1] = self.targets[..., ::3]
        extra_ids[..., ::5, 0] = 0
        for ids in (support, extra_ids):
            ids[torch.rand(ids.shape) < 0.2] = -1
        column = torch.randint(K, (*self.targets.shape, 1)).to(device)
        return support.scatter(-1, column, self.targets[..., None]), extra_ids

    def batch(self, reduction="token_mean", drift=0.2, **fields):
        """Old log-probabilities that clip some tokens, and a reference near them."""
        logp = self.exact()[0].detach().float()
        defaults = {
            "targets": self.targets,
            "mask": self.mask,
            "advantages": torch.randn(len(self.targets)).to(logp.device),
            "weights": ph.loss_weights(self.mask, reduction, group="local"),
            "old_logp": logp + drift * self.noise(),
            "ref_logp": logp + 0.3 * self.noise(),
        }
        return ph.Batch(**defaults | fields)


def is_trained(tensor):
    return tensor is not None and tensor.requires_grad
