"""`Compute(tolerance=...)` drops no more of the gradient than it may, and says how much."""

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from policyhead._runtime import measure
from tests.head.test_schedules import Matmuls
from tests.support import reference
from tests.support.helpers import Place, Problem, assert_grad, assert_grads, assert_values

V, LIKELY = 400, 60


@pytest.fixture
def overlap_work():
    return 0


def skewed(place, dtype=torch.float32, shape=(4, 12), H=24, V=V, **options):
    """Few tokens are likely, and the weight's rows share a mean, as in a trained model."""
    problem = Problem.random(place, dtype, shape, H, V, bias=True, **options)
    likely = torch.randperm(V)[:LIKELY].to(place.device)
    problem.bias.data[likely] += 7
    problem.weight.data.mul_(0.5).add_(0.5)
    problem.targets = likely[torch.randint(LIKELY, shape)]
    return problem


def run(problem, compute, one_call, **fields):
    """The result, its gradients, and the float64 gradients for the logits and the leaves."""
    batch = problem.batch(drift=0.0, **fields)
    if one_call:
        out = ph.linear_policy_loss(
            problem.hidden, problem.head, batch, objectives.dapo(), compute=compute
        )
    else:
        out = ph.policy_loss(problem.ours(compute), batch, objectives.dapo())
    twins = [reference.wide(leaf) for leaf in problem.leaves]
    raw = twins[0] @ twins[1].T + twins[2]
    cap = problem.options.get("softcap")
    z = raw if cap is None else cap * torch.tanh(raw / cap)
    logp = reference.logprobs(z, problem.targets, problem.mask)[0]
    assert_values(out.logprobs.logp, logp)
    per_token = -batch.advantages[:, None] * (logp - batch.old_logp).exp()
    exact = torch.autograd.grad(reference.token_mean(per_token, problem.mask), [raw, *twins])
    return out, torch.autograd.grad(out.loss, problem.leaves), exact[0], exact[1:]


@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.usefixtures("small_chunks")
def test_one_chunk_drops_what_it_reports(place, dtype, options):
    problem = skewed(place, dtype, shape=(2, 8), **options)
    out, ours, logit_grad, exact = run(problem, place.compute(tolerance=0.005), True)
    dropped = ~ours[1].any(1)
    assert V / 2 < dropped.sum() <= V - LIKELY
    share = logit_grad[..., dropped].abs().sum() / logit_grad.abs().sum()
    assert 0.002 < out.logprobs.dropped_share <= 0.005
    assert_values(out.logprobs.dropped_share, share, 2e-5)
    assert_grad(ours[1][~dropped], exact[1][~dropped])
    assert_grad(ours[2], exact[2])
    if dtype == torch.float32:
        left_out = logit_grad[..., dropped] @ problem.weight.detach().double()[dropped]
        assert (ours[0] - exact[0]).norm() < 0.25 * left_out.norm()


@pytest.mark.parametrize(("one_call", "workspace"), [(True, None), (False, None), (False, 120_000)])
@pytest.mark.usefixtures("small_chunks")
def test_every_schedule_stays_near_the_exact_gradient(place, one_call, workspace):
    problem = skewed(place)
    compute = place.compute(tolerance=0.005, workspace_bytes=workspace)
    advantages = place.tensor([1.0, 0.0, -2.0, 0.5])
    out, ours, _, exact = run(problem, compute, one_call, advantages=advantages)
    assert 0 < out.logprobs.dropped_share <= 0.005
    for a, b in zip(ours, exact, strict=True):
        assert (a - b).norm() < 0.005 * b.norm()


@pytest.mark.parametrize("one_call", [False, True])
@pytest.mark.usefixtures("small_chunks")
def test_a_flat_distribution_stays_exact(place, one_call):
    problem = Problem.random(place, bias=True)
    problem.weight.data.mul_(0.1)
    out, ours, _, exact = run(problem, place.compute(tolerance=0.005), one_call)
    assert out.logprobs.dropped_share == 0
    assert_grads(ours, exact)


@pytest.mark.usefixtures("small_chunks")
def test_an_infinite_gradient_reaches_the_loss_scaler(place):
    problem = skewed(place, shape=(1, 8))
    logp = problem.ours(place.compute(tolerance=0.005)).logp
    grads = torch.autograd.grad(logp.sum() * torch.inf, problem.leaves)
    assert not any(grad.isfinite().all() for grad in grads)


@pytest.mark.usefixtures("small_chunks")
def test_the_backward_matmuls_shrink():
    problem = skewed(Place("torch", torch.device("cpu")))
    problem.mask.fill_(True)
    batch, compute = problem.batch(drift=0.0), ph.Compute(tolerance=0.02)
    with Matmuls() as counter:
        out = ph.linear_policy_loss(
            problem.hidden, problem.head, batch, objectives.dapo(), compute=compute
        )
        out.loss.backward()
    assert counter.work / (48 * 24 * V) < 1.5


@pytest.mark.parametrize("workspace", [4 << 20, 28 << 20])
def test_scratch_stays_within_the_workspace(real_place, workspace):
    problem = skewed(real_place, torch.bfloat16, shape=(3, 1024), H=128, V=6000)
    batch = problem.batch()
    compute = real_place.compute(tolerance=0.02, workspace_bytes=workspace)

    def step():
        out = ph.linear_policy_loss(
            problem.hidden, problem.head, batch, objectives.dapo(), compute=compute
        )
        return torch.autograd.grad(out.loss, problem.leaves)

    step()
    peak, grads = measure.peak_bytes(step, real_place.device)
    assert peak <= workspace + sum(grad.nbytes for grad in grads) + 128 * problem.targets.numel()


def test_it_is_off_by_default_and_checked():
    logits, targets = torch.ones(1, 2), torch.tensor([0])
    assert ph.linear_logprobs(logits, torch.eye(2), targets).dropped_share is None
    assert ph.token_logprobs(logits, targets, compute=ph.Compute(tolerance=0.1)).dropped_share == 0
    with pytest.raises(ValueError, match="tolerance must be at least 0"):
        ph.Compute(tolerance=-0.1)
