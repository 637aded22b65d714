"""A layer's elementwise kernels and their gradients, against their definitions in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.support import models
from tests.support.marks import cases

pytest.importorskip("triton")

from policyhead._backends import triton_layers
from policyhead._backends.triton_layers import Gain

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
# On a GPU, so many that each program of a backward takes several. The interpreter has 3 processors.
TOKENS = 3001 if models.DEVICE.type == "cuda" else 5


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=models.DEVICE).to(dtype)


def assert_same(ours, exact, inputs):
    """Each result and gradient is one rounding from the exact one."""
    ours, upstream = list(ours), [randn(*x.shape, dtype=x.dtype) for x in ours]
    ours += torch.autograd.grad(ours, inputs, upstream)
    exact = [*exact, *torch.autograd.grad(exact, inputs, [x.double() for x in upstream])]
    for found, expected in zip(ours, exact, strict=True):
        error = (found.double() - expected).norm() / expected.double().norm()
        assert error < max(torch.finfo(found.dtype).eps / 2, 2e-6)


def normed(x, weight, gain):
    x = x.double()
    return x / (x.square().mean(-1, True) + gain.eps).sqrt() * (weight.double() + gain.offset)


@cases(
    ("heads", "width", "rotated", "angle_rows"),
    {
        "whole heads": ((16, 8), 128, 128, 1),
        "odd sizes": ((9, 1), 20, 20, 2),
        "a quarter of each head": ((3, 3), 40, 10, 2),
    },
)
@dtypes
@pytest.mark.parametrize("has_norms", [False, True])
def test_the_rotary_embedding(heads, width, rotated, angle_rows, dtype, has_norms):
    # The query is a slice of a joint projection, and the key's features are not adjacent.
    query = randn(2, TOKENS, heads[0], 2 * width, dtype=dtype)[..., width:].transpose(1, 2)
    inputs = [
        query.requires_grad_(),
        randn(2, heads[1], width, TOKENS, dtype=dtype).mT.requires_grad_(),
    ]
    (cos, sin), gain = randn(2, angle_rows, TOKENS, rotated, dtype=dtype), Gain(1, 0.3)
    weights = [randn(width).requires_grad_() for _ in range(2 * has_norms)]

    def turned(x):
        first, second, rest = x.split([rotated // 2, rotated // 2, width - rotated], -1)
        ahead = torch.cat([-second, first], -1)
        return torch.cat([x[..., :rotated] * cos[:, None] + ahead * sin[:, None], rest], -1)

    ours = triton_layers.rotate(*inputs, (cos, sin), dtype, (*weights, gain) if weights else None)
    wide = map(normed, inputs, weights, [gain] * 2) if weights else map(torch.Tensor.double, inputs)
    assert_same(ours, list(map(turned, wide)), inputs + weights)


@pytest.mark.parametrize("shape", [(2, TOKENS, 2048), (TOKENS, 37), (2, TOKENS, 3, 20)], ids=str)
@dtypes
@pytest.mark.parametrize("has_branch", [False, True])
def test_the_norm_of_a_residual_stream(shape, dtype, has_branch):
    states, weight, gain = (
        randn(*shape[:-1], shape[-1] + 8)[..., 8:],
        randn(shape[-1]),
        Gain(0, 0.3),
    )
    branch = randn(*shape, dtype=dtype) if has_branch else None
    inputs = [x.requires_grad_() for x in (states, weight, branch) if x is not None]
    total = states.double() + (branch if has_branch else 0)
    ours = triton_layers.rms_norm(states, branch, weight, gain, dtype)
    assert [x.dtype for x in ours] == [dtype, torch.float32]
    assert_same(ours, [normed(total, weight, gain), total], inputs)


def test_a_norms_weight_sums_over_more_tokens_than_there_are_programs():
    states, weight = randn(20 * TOKENS + 1, 8).requires_grad_(), randn(8).requires_grad_()
    ours = triton_layers.rms_norm(states, None, weight, Gain(1, 0.1), torch.float32)[0]
    assert_same([ours], [normed(states, weight, Gain(1, 0.1))], [states, weight])


@cases(
    ("coefficients", "activation"),
    {
        "silu": ((1.0, 0.0), F.silu),
        "gelu": ((1.59576912, 0.07135482), functools.partial(F.gelu, approximate="tanh")),
    },
)
@dtypes
def test_the_gate(coefficients, activation, dtype):
    joint = (3 * randn(TOKENS, 2 * 1031)).to(dtype)
    joint[0, :2] = torch.tensor([-200.0, 200.0])
    gate, up = joint.requires_grad_().double().chunk(2, -1)
    assert_same([triton_layers.gate(joint, coefficients)], [activation(gate) * up], [joint])
