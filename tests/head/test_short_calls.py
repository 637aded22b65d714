"""A call too short to hide the host's work starts its backward's matmuls in its forward."""

import pytest
import torch

import policyhead as ph
from tests.support import reference
from tests.support.helpers import Problem, assert_grads


@pytest.fixture
def overlap_work():
    return 1 << 30


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_its_gradients_are_right_with_and_without_the_entropys(place, frozen, softcap, schedules):
    problem = Problem.random(place, shape=(2, 7), bias=not frozen, softcap=softcap)
    problem.weight.requires_grad_(not frozen)
    out, upstream = problem.ours(place.compute()), problem.noise()
    assert [(x.kind, x.early_jacobian) for x in schedules] == [("kept_odds", True)]
    upstream[0, :3] = 0
    logp, entropy, twins = problem.exact()
    ours = [x for x in problem.leaves if x.requires_grad]
    for mine, exact in (out.logp, logp), (out.logp + out.entropy, logp + entropy), (out.logp, logp):
        assert_grads(
            torch.autograd.grad(mine, ours, upstream, retain_graph=True),
            torch.autograd.grad(exact, twins[: len(ours)], upstream.double(), retain_graph=True),
        )


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("advantages", [[1.0, -2.0], [0.0, 1.0], [0.0, 0.0]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_known_loss_takes_one_chunk_and_is_scaled_later(place, dtype, advantages, schedules):
    problem = Problem.random(place, dtype, shape=(2, 7), bias=True)
    batch = problem.batch(advantages=place.tensor(advantages), old_logp=None)
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, ph.objectives.reinforce(), compute=place.compute()
    )
    assert [(x.kind, len(x.chunks)) for x in schedules] == [("single_pass", 1)]
    logp, _, twins = problem.exact()
    loss = reference.token_mean(-batch.advantages[:, None] * logp, batch.mask)
    for scale in 1.0, 1 / 3, 0.0:
        ours = torch.autograd.grad(out.loss * scale, problem.leaves, retain_graph=True)
        if scale and any(advantages):
            assert_grads(ours, torch.autograd.grad(loss * scale, twins, retain_graph=True))
        else:
            assert not any(x.any() for x in ours)
