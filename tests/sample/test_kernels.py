"""The sampler's small kernels against formulas. Its attention is tested through whole models."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.models import DEVICE

kernels = pytest.importorskip("policyhead._backends.triton_sampling")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def close(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("tokens", "repeats"), [(1, False), (90, False), (2, True)])
def test_each_choice_goes_through_its_own_expert(tokens, repeats):
    weight, bias, states = randn(4, 70, 75).mT, randn(4, 75), randn(tokens, 70)
    chosen = randn(tokens, 3).topk(2).indices
    chosen = torch.ones_like(chosen) if repeats else chosen  # as LongCat's tokens may choose
    weight[3] = math.nan  # no token chooses it
    expected = torch.einsum("ti,tcoi->tco", states.double(), weight.double()[chosen]) + bias[chosen]
    close(kernels.Routes(chosen, 4).linear(states, weight, bias), expected.flatten(0, 1))


def test_a_draw_inverts_the_distribution_of_chunks_and_then_that_within_one():
    logits = 3 * randn(12, 100)
    logits[:, 16:32] = logits[:, ::3] = -math.inf
    uniforms = torch.special.ndtr(randn(12, 2))
    uniforms[0], uniforms[1] = 0, 1 - 2**-24
    tokens, logp = kernels.draw_tokens(logits, 0.5, uniforms, 16)
    table = (logits.double() / 2).log_softmax(1)
    close(logp, table.gather(1, tokens[:, None])[:, 0])
    for p, token, (first, second) in zip(table.exp(), tokens.tolist(), uniforms, strict=True):
        start = token // 16 * 16
        assert p[:start].sum() - 1e-6 <= first <= p[: start + 16].sum() + 1e-6
        within = second * p[start : start + 16].sum()
        assert p[start:token].sum() - 1e-6 <= within <= p[start : token + 1].sum() + 1e-6


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_logit_shows_in_its_row_alone(bad):
    logits = randn(3, 100)
    logits[1, 77] = bad
    tokens, logp = kernels.draw_tokens(logits, 1.0, torch.full((3, 2), 0.1, device=DEVICE), 16)
    assert logp.isfinite().tolist() == [True, False, True]
    assert tokens.max() < 100  # the next step looks its embedding up


@pytest.mark.parametrize("decays", [1, 12])
def test_a_step_of_the_delta_rule_changes_only_its_own_slots(decays):
    query, key, value = randn(2, 4, 12)[:, :2], randn(2, 2, 12), randn(2, 4, 40)
    decay, beta, states = -randn(2, 4, decays).abs(), randn(2, 4, 1).sigmoid(), randn(5, 4, 12, 40)
    slots, expected = torch.tensor([3, 1], device=DEVICE), states.double()
    q, k = (F.normalize(x.double(), dim=2).repeat_interleave(2, 1)[..., None] for x in (query, key))
    kept = torch.eye(12, device=DEVICE) - beta[..., None] * k @ k.mT
    expected[slots] = kept @ (decay.exp()[..., None] * expected[slots])
    expected[slots] += beta[..., None] * k * value[:, :, None]
    out = kernels.delta_step([query, key, value, decay, beta], states, slots, True)
    close(states, expected)
    close(out, (q.mT @ expected[slots])[:, :, 0] / 12**0.5)
