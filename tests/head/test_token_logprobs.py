"""`token_logprobs` against float64."""

import pytest
import torch

import policyhead as ph
from tests.support import reference
from tests.support.helpers import DTYPES, assert_grad, assert_values

VIEWS = {
    "contiguous": lambda z: z,
    "shifted": lambda z: z[:, :-1],
    "transposed": lambda z: z.transpose(0, 1),
    "narrowed": lambda z: z[..., 3:-2],
    "every other column": lambda z: z[..., ::2],
    "expanded": lambda z: z[:1].expand(2, -1, -1),
}


def check(place, base, view=VIEWS["contiguous"], targets=None, tolerance=2e-5, **compute):
    logits, twin = view(base), reference.wide(base)
    shape = logits.shape[:-1]
    mask = (torch.rand(shape) < 0.8).to(place.device) | (targets is not None)
    if targets is None:
        targets = torch.randint(logits.shape[-1], shape).to(place.device)
    a, b, temperature = torch.rand(3, *shape).to(place.device) + 0.5
    logp, entropy = reference.logprobs(view(twin), targets, mask, temperature)
    out = ph.token_logprobs(
        logits, targets, mask=mask, temperature=temperature, entropy=True,
        compute=place.compute(**compute),
    )  # fmt: skip
    assert out.logp.dtype == torch.float32
    assert_values(out.logp, logp, tolerance)
    assert_values(out.entropy, entropy, tolerance)
    (ours,) = torch.autograd.grad((out.logp * a + out.entropy * b).sum(), base)
    assert_grad(ours, torch.autograd.grad((logp * a + entropy * b).sum(), twin)[0])


def random_logits(place, *shape, dtype=torch.float32):
    return (3 * torch.randn(shape)).to(place.device, dtype).requires_grad_()


@pytest.mark.parametrize("V", [2, 507, 4096, 9001])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(place, dtype, V):
    check(place, random_logits(place, 3, 5, V, dtype=dtype))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(place, view, overwrite):
    check(place, random_logits(place, 3, 5, 64), VIEWS[view], overwrite_logits=overwrite)


def test_a_small_workspace(place):
    check(place, random_logits(place, 3, 5, 301), workspace_bytes=4096)


def test_a_long_run_of_minus_infinity(place):
    logits = random_logits(place, 2, 33_001)
    with torch.no_grad():
        logits[:, :32_768] = -torch.inf
    check(place, logits, targets=place.tensor([32_768, 33_000]))


def test_very_unlikely_targets(place):
    logits = torch.linspace(52, -178, 5000).repeat(4, 1).to(place.device).requires_grad_()
    check(place, logits, targets=place.tensor([0, 500, 1500, 4999]), tolerance=1e-4)


def test_a_banned_target_has_logp_minus_infinity_and_a_finite_entropy(place):
    logits = place.tensor([[1.0, 0.0, -torch.inf]])
    out = ph.token_logprobs(logits, place.tensor([2]), entropy=True, compute=place.compute())
    assert out.logp.item() == -torch.inf
    assert_values(out.entropy, [0.582203], 1e-6)


def test_overwrite_logits_puts_the_gradient_in_their_memory(place):
    leaf = random_logits(place, 4, 50)
    logits, targets = leaf * 1, place.tensor([1, -100, 3, 4])
    other_user = logits.square().sum()
    out = ph.token_logprobs(logits, targets, compute=place.compute(overwrite_logits=True))
    assert torch.equal(logits, leaf)
    (grad,) = torch.autograd.grad(out.logp.sum(), logits)
    assert grad.data_ptr() == logits.data_ptr()
    twin = reference.wide(leaf)
    assert_grad(grad, torch.autograd.grad(reference.logprobs(twin, targets)[0].sum(), twin)[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other_user.backward()


def test_float64_passes_gradcheck():
    logits = torch.randn(2, 3, 7, dtype=torch.float64, requires_grad=True)
    targets = torch.tensor([[0, 6, -100], [3, 3, 1]])

    def both(z):
        out = ph.token_logprobs(z, targets, temperature=0.7, entropy=True)
        return out.logp, out.entropy

    assert torch.autograd.gradcheck(both, logits)
