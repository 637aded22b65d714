"""A call too short to hide the host's work multiplies for d hidden in its forward."""

import pytest
import torch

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
