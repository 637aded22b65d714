"""`ratio_clip_aggregate` against float64."""

import pytest
import torch

import policyhead as ph
from policyhead._runtime import measure
from tests.support import reference
from tests.support.helpers import DTYPES, Place, assert_grad, assert_values


def inputs(place, shape, dtype=torch.float32, advantages_shape=None):
    ratio = (0.3 * torch.randn(shape)).exp().to(place.device, dtype).requires_grad_()
    penalty = torch.rand(shape).to(place.device, dtype).requires_grad_()
    advantages = torch.randn(advantages_shape or shape).to(place.device)
    return ratio, advantages, (torch.rand(shape) < 0.8).to(place.device), penalty


def check(place, ratio, advantages, mask, penalty, denominator=None, view=lambda x: x):
    out = ph.ratio_clip_aggregate(
        view(ratio), advantages, view(mask), clip_low=0.1, clip_high=0.3,
        penalty_terms=view(penalty), penalty_coef=0.25, denominator=denominator,
        compute=place.compute(),
    )  # fmt: skip
    twins = [reference.wide(ratio), reference.wide(penalty)]
    r, p, live = view(twins[0]), view(twins[1]), view(mask).double()
    a = advantages if advantages.dim() == r.dim() else advantages[:, None]
    count = live.sum() if denominator is None else denominator
    policy, mean = ((x * live).sum() / count for x in (reference.surrogate(r, a, 0.1, 0.3), p))
    expected = (policy + 0.25 * mean, policy, mean, (((r < 0.9) | (r > 1.3)) * live).sum() / count)
    for ours, exact in zip(out, expected, strict=True):
        assert ours.dtype == torch.float32
        assert_values(ours, exact, 2e-6)
    assert not out.clip_fraction.requires_grad
    assert len({x.untyped_storage().data_ptr() for x in out}) == 4
    for a, b, c in [(4096, 0, 0), (3000, -700, 500)]:
        ours, exact = (
            torch.autograd.grad(a * x[0] + b * x[1] + c * x[2], leaves, retain_graph=True)
            for x, leaves in ((out, [ratio, penalty]), (expected, twins))
        )
        assert_grad(ours[0], exact[0])
        assert_grad(ours[1], exact[1])


@pytest.mark.parametrize(
    ("shape", "advantages"),
    [((9001,), None), ((7, 1300), None), ((9, 9), (9,)), ((5, 1703), (5, 1))],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(place, dtype, shape, advantages):
    check(place, *inputs(place, shape, dtype, advantages))


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1:], lambda x: x.T[:6]], ids=["sliced", "transposed"]
)
@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.float32], ids=str)
def test_any_strides_and_mask_dtype(place, view, mask_dtype):
    ratio, advantages, mask, penalty = inputs(place, (6, 900), advantages_shape=(6,))
    check(place, ratio, advantages, mask.to(mask_dtype), penalty, view=view)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_denominator(place, as_tensor):
    check(place, *inputs(place, (4, 50)), denominator=place.tensor(777) if as_tensor else 777)


def test_masked_values_and_an_infinite_clipped_ratio(place):
    ratio = place.tensor([[1.0, torch.inf, torch.nan], [torch.inf, 1.0, 1.0]], grad=True)
    penalty = place.tensor([[1.0, 3.0, torch.inf], [torch.nan] * 3], grad=True)
    out = ph.ratio_clip_aggregate(
        ratio, place.tensor([1.0, torch.nan]), place.tensor([[1, 1, 0], [0, 0, 0]]),
        penalty_terms=penalty, penalty_coef=0.5, compute=place.compute(),
    )  # fmt: skip
    out.total.backward()
    assert_values(torch.stack(out), [-0.1, -1.1, 2.0, 0.5])
    assert_values(ratio.grad, [[-0.5, 0, 0], [0, 0, 0]])
    assert_values(penalty.grad, [[0.25, 0.25, 0], [0, 0, 0]])


@pytest.mark.parametrize("shape", [(2, 4), (0, 4)])
def test_no_live_token(place, shape):
    ratio, advantages, mask, _ = inputs(place, shape)
    out = ph.ratio_clip_aggregate(
        ratio, advantages, mask & False, denominator=place.tensor(0), compute=place.compute()
    )
    out.total.backward()
    assert not torch.stack(out).any()
    assert torch.equal(ratio.grad, torch.zeros_like(ratio))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ratio": torch.ones(2, 3, 1)}, "ratio must be"),
        ({"advantages": torch.ones(3)}, "advantages must have"),
        ({"mask": torch.ones(2, 1)}, "mask must have"),
        ({"penalty_terms": torch.ones(3)}, "penalty_terms must have"),
        ({"penalty_coef": 0.1}, "no penalty_terms"),
        ({"clip_low": -0.1}, "clip_low"),
        ({"denominator": 0}, "denominator"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"ratio": torch.ones(2, 3), "advantages": torch.ones(2), "mask": torch.ones(2, 3)}
    with pytest.raises(ValueError, match=message):
        ph.ratio_clip_aggregate(**arguments | change)


@pytest.mark.gpu
def test_four_million_tokens_on_triton():
    place = Place("triton", torch.device("cuda"))
    ratio, advantages, mask, penalty = inputs(place, (256, 16_384), advantages_shape=(256,))
    check(place, ratio, advantages, mask, penalty)

    def forward():
        return ph.ratio_clip_aggregate(
            ratio, advantages, mask, penalty_terms=penalty, penalty_coef=1
        )

    peak, first = measure.peak_bytes(forward, place.device)
    assert peak <= 0.3 * 2**20
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = forward()
        second.total.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, first, second))
