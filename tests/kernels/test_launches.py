"""Each call runs on the backend that it is given, which the other tests take on trust."""

import pytest
import torch

import policyhead as ph
from tests.support.helpers import Problem


def linear_logprobs(x, compute):
    return x.ours(compute).logp


def linear_policy_loss(x, compute):
    dapo = ph.objectives.dapo()
    return ph.linear_policy_loss(x.hidden, x.head, x.batch(), dapo, compute=compute).loss


def linear_divergence(x, compute):
    teacher = ph.Teacher(x.hidden.flip(0), x.head)
    return ph.linear_divergence(x.hidden, x.head, teacher, compute=compute)


def token_logprobs(x, compute):
    return ph.token_logprobs(x.hidden @ x.weight.T, x.targets, compute=compute).logp


def ratio_clip_aggregate(x, compute):
    ratio = x.hidden[..., 0].float().exp()
    return ph.ratio_clip_aggregate(ratio, x.noise(), x.mask, compute=compute).total


@pytest.mark.parametrize(
    ("call", "module"),
    [
        (linear_logprobs, "matmul"),
        (linear_policy_loss, "matmul"),
        (linear_divergence, "divergence"),
        (token_logprobs, "logits"),
        (ratio_clip_aggregate, "ratio_clip"),
    ],
)
def test_only_triton_launches_its_kernels(place, launches, call, module):
    call(Problem.random(place, torch.bfloat16), place.compute()).sum().backward()
    if place.backend == "triton":
        assert any(name.startswith(module) for name in launches), launches
    else:
        assert not launches
