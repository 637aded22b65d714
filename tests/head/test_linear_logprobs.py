"""`linear_logprobs` against float64: every option, dtype and schedule."""

import math

import pytest
import torch

import policyhead as ph
from tests.support import reference
from tests.support.helpers import DTYPES, Place, Problem, assert_grads, assert_values

HEADS = {
    "plain": {},
    "bias": {"bias": True, "logit_scale": 0.7},
    "softcap": {"softcap": 3.0},
    "everything": {"bias": True, "logit_scale": 1.5, "softcap": 5.0, "vocab_size": 270},
}
# From all odds kept, through some and none, to two recomputations.
WORKSPACES = [None, 60_000, 30_000, 12_000]


@pytest.mark.parametrize("entropy_grad", [False, True])
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(place, dtype, head, entropy_grad):
    problem = Problem.random(place, dtype, **HEADS[head])
    problem.check(place.compute(), temperature=0.8, entropy_grad=entropy_grad)


@pytest.mark.parametrize("workspace", WORKSPACES[1:])
@pytest.mark.parametrize(("head", "entropy_grad"), [("plain", False), ("everything", True)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_workspaces(place, small_chunks, dtype, head, entropy_grad, workspace):
    problem = Problem.random(place, dtype, **HEADS[head])
    problem.check(place.compute(workspace_bytes=workspace), entropy_grad=entropy_grad)


@pytest.mark.parametrize("entropy_grad", [False, True])
@pytest.mark.parametrize("trained", ["hidden", "weight", "bias", "hidden bias", "weight bias"])
@pytest.mark.parametrize("workspace", [None, 30_000])
def test_each_input_may_be_frozen(place, small_chunks, workspace, trained, entropy_grad):
    problem = Problem.random(place, torch.bfloat16, bias=True, softcap=8.0)
    for name in ("hidden", "weight", "bias"):
        getattr(problem, name).requires_grad_(name in trained)
    problem.check(place.compute(workspace_bytes=workspace), entropy_grad=entropy_grad)


@pytest.mark.parametrize("workspace", [None, 30_000])
def test_rows_with_a_zero_upstream_gradient(place, small_chunks, workspace):
    problem = Problem.random(place, bias=True)
    upstream = problem.noise() * (problem.noise() > 0)
    problem.check(place.compute(workspace_bytes=workspace), upstream=upstream)


@pytest.mark.parametrize(
    ("shape", "H", "V"),
    [((1,), 1, 2), ((49,), 7, 123), ((2, 3, 4), 64, 256), ((131,), 72, 507), ((), 8, 9)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_awkward_sizes(place, dtype, shape, H, V):
    problem = Problem.random(place, dtype, shape, H, V)
    problem.mask.fill_(True)
    problem.check(place.compute(), entropy_grad=True)


def test_temperature_per_token(place, small_chunks):
    problem = Problem.random(place, softcap=6.0)
    temperature = 0.5 + problem.noise().abs()
    problem.check(place.compute(workspace_bytes=40_000), temperature, entropy_grad=True)


def test_temperature_as_a_scalar_tensor(place):
    problem = Problem.random(place)
    assert_values(
        problem.ours(place.compute(), temperature=torch.tensor(0.5)).logp, problem.exact(0.5)[0]
    )


def test_float64_stays_float64():
    problem = Problem.random(
        Place("torch", torch.device("cpu")), torch.float64, **HEADS["everything"]
    )
    assert problem.ours(None).logp.dtype == torch.float64
    problem.check(None, temperature=0.7, entropy_grad=True, tolerance=1e-12)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_outputs_are_fp32_and_entropy_is_optional(place, dtype):
    problem = Problem.random(place, dtype)
    full, bare = problem.ours(place.compute()), problem.ours(place.compute(), entropy=False)
    assert full.logp.dtype == full.entropy.dtype == torch.float32
    assert bare.entropy is None
    assert torch.equal(bare.logp, full.logp)


@pytest.mark.parametrize("workspace", [None, 30_000])
@pytest.mark.parametrize("entropy_grad", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_very_unlikely_targets(place, small_chunks, dtype, entropy_grad, workspace):
    """Logits from about -178 to 52, with targets on both sides of the fallback's threshold."""
    problem = Problem.random(place, dtype, bias=True)
    with torch.no_grad():
        problem.bias.copy_(torch.linspace(52, -178, 301))
    problem.targets[0, :4] = place.tensor([300, 0, 55, 62])
    problem.mask[0, :4] = True
    assert problem.exact()[0].min() < -200
    compute = place.compute(workspace_bytes=workspace)
    problem.check(compute, entropy_grad=entropy_grad, tolerance=1e-4)


def test_one_unlikely_target_in_a_later_row_tile(place):
    problem = Problem.random(place, shape=(300,), H=8, V=70, bias=True)
    with torch.no_grad():
        problem.bias[69] = -150
    problem.targets.clamp_(max=68)[200] = 69
    problem.mask.fill_(True)
    problem.check(place.compute())


@pytest.mark.parametrize("entropy_grad", [False, True])
def test_a_bias_of_minus_infinity_bans_tokens(place, entropy_grad):
    problem = Problem.random(place, bias=True)
    with torch.no_grad():
        problem.bias[:260] = -torch.inf
    problem.targets.clamp_(min=260)
    problem.check(place.compute(), entropy_grad=entropy_grad)


def test_a_near_certain_target_keeps_its_relative_accuracy(place):
    hidden = place.tensor([[1.0]], grad=True)
    weight = place.tensor([[30.0], [0.0]])
    out = ph.linear_logprobs(hidden, weight, place.tensor([0]), compute=place.compute())
    out.logp.backward()
    assert out.logp.item() == pytest.approx(-math.exp(-30), rel=1e-5, abs=0)
    assert hidden.grad.item() == pytest.approx(30 * math.exp(-30), rel=1e-5, abs=0)


def test_a_wide_softcap_loses_no_accuracy(place):
    Problem.random(place, softcap=1e5).check(place.compute())


def test_padded_rows_are_never_read_and_get_zero_gradients(place):
    problem = Problem.random(place, bias=True, vocab_size=290)
    logp, _, twins = problem.exact()
    with torch.no_grad():
        problem.weight[290:] = problem.bias[290:] = torch.nan
    out = problem.ours(place.compute())
    assert_values(out.logp, logp)
    grads = torch.autograd.grad(out.logp.sum(), problem.leaves)
    assert_grads(grads, torch.autograd.grad(logp.sum(), twins))
    assert not grads[1][290:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_round_logits_matches_a_16_bit_head(place, dtype):
    """Inputs on a coarse grid make the fp32 sums exact, so both sides round the same numbers."""
    problem = Problem.random(place, dtype, bias=True)
    with torch.no_grad():
        for leaf in problem.leaves:
            leaf.mul_(64).round_().div_(64)
    twins = [reference.wide(leaf) for leaf in problem.leaves]
    z = reference.logits(*twins)
    z = z + (z.to(dtype).double() - z).detach()
    logp, _ = reference.logprobs(z, problem.targets, problem.mask)
    out = problem.ours(place.compute(round_logits=True))
    assert_values(out.logp, logp)
    assert (logp - problem.exact()[0]).abs().max() > 5e-4
    assert_grads(
        torch.autograd.grad(out.logp.sum(), problem.leaves), torch.autograd.grad(logp.sum(), twins)
    )


@pytest.mark.parametrize("scale", [1.0, 65_536.0])
def test_fp16_gradients_survive_a_small_loss_and_its_scale(place, scale):
    problem = Problem.random(place, torch.float16, V=2000, shape=(12,), bias=True)
    tokens_in_step = 2**20 if scale > 1 else 2**4
    problem.check(place.compute(), upstream=problem.noise() * scale / tokens_in_step)


def test_an_fp16_overflow_reaches_the_loss_scaler(place):
    problem = Problem.random(place, torch.float16)
    logp = problem.ours(place.compute()).logp
    for grad in torch.autograd.grad(logp.sum() * 1e9, problem.leaves):
        assert not grad.isfinite().all()


def test_nan_in_a_live_row_is_not_hidden_and_stays_in_its_row(place):
    problem = Problem.random(place, shape=(5,))
    problem.mask.fill_(True)
    logp = problem.exact()[0]
    with torch.no_grad():
        problem.hidden[2, 0] = torch.nan
    out = problem.ours(place.compute())
    assert out.logp[2].isnan()
    assert_values(out.logp[[0, 1, 3, 4]], logp[[0, 1, 3, 4]])
