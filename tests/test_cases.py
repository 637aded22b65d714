"""Small inputs that have broken other libraries' heads, with answers worked in float64."""

import itertools
import math

import pytest
import torch

import policyhead as ph
from tests.helpers import assert_values

SLOPE = 0.268941  # 1 - sigmoid(1)


def close(actual, expected):
    assert_values(actual, expected, 2e-6)


def from_logits(place, logits, targets, **options):
    return ph.token_logprobs(logits, place.tensor(targets), compute=place.compute(), **options)


@pytest.mark.parametrize(("train_h", "train_w"), list(itertools.product([False, True], repeat=2)))
def test_only_the_wanted_gradients_are_given(place, train_h, train_w):
    h = place.tensor([[1.0, 0.0]], grad=train_h)
    w = place.tensor([[1.0, 0.0], [0.0, 0.0]], grad=train_w)
    logp = ph.linear_logprobs(h, w, place.tensor([0]), compute=place.compute()).logp
    close(logp, [-0.313262])
    assert logp.requires_grad == (train_h or train_w)
    if logp.requires_grad:
        logp.sum().backward()
    for leaf, expected in ((h, [[SLOPE, 0]]), (w, [[SLOPE, 0], [-SLOPE, 0]])):
        if leaf.requires_grad:
            close(leaf.grad, expected)
        else:
            assert leaf.grad is None


def test_entropy_with_a_logit_of_minus_infinity(place):
    logits = place.tensor([[1.0, 0.0, -torch.inf]], grad=True)
    entropy = from_logits(place, logits, [0], entropy=True).entropy
    entropy.sum().backward()
    close(entropy, [0.582203])
    close(logits.grad, [[-0.196612, 0.196612, 0]])


def test_only_the_last_logit_is_finite(place):
    logits = torch.full((1, 131_072), -torch.inf, device=place.device)
    logits[0, -1] = 3
    out = from_logits(place, logits, [131_071], entropy=True)
    assert out.logp == 0
    assert out.entropy == 0


@pytest.mark.parametrize(("V", "expected"), [(129_920, 11.774674), (1025, 6.932448)])
def test_columns_past_the_vocabulary_stay_out_of_the_sum(place, V, expected):
    h = torch.eye(1, 64, dtype=torch.bfloat16, device=place.device)
    w = torch.zeros(V, 64, dtype=torch.bfloat16, device=place.device)
    w[:, 0] = -20
    out = ph.linear_logprobs(h, w, place.tensor([7]), entropy=True, compute=place.compute())
    close(out.logp, [-expected])
    close(out.entropy, [expected])


def test_each_row_has_its_own_upstream_gradient(place):
    w = place.tensor([[0.0, 0.0], [0.0, 0.0]], grad=True)
    h = torch.eye(2, device=place.device)
    logp = ph.linear_logprobs(h, w, place.tensor([0, 1]), compute=place.compute()).logp
    logp.backward(place.tensor([0.0, 2.0]))
    close(w.grad, [[0, -1], [0, 1]])


@pytest.mark.parametrize("train_w", [True, False])
def test_a_sliced_hidden_state_gets_its_gradient(place, train_w):
    leaf = place.tensor([[[1.0, 0.0]] * 4] * 2, grad=True)
    w = place.tensor([[1.0, 0.0], [0.0, 0.0]], grad=train_w)
    targets = place.tensor([[0] * 3] * 2)
    ph.linear_logprobs(leaf[:, :-1], w, targets, compute=place.compute()).logp.sum().backward()
    close(leaf.grad, [[[SLOPE, 0]] * 3 + [[0, 0]]] * 2)


def test_two_users_of_the_same_logits(place):
    logits = place.tensor([[1.0, 0.0]], grad=True)
    logp = from_logits(place, logits, [0]).logp
    loss = (logp + from_logits(place, logits, [0], entropy=True).entropy).sum()
    for _ in range(2):
        close(torch.autograd.grad(loss, logits, retain_graph=True)[0], [[0.072330, -0.072330]])
    close(logits, [[1, 0]])


def test_temperature(place):
    logits = place.tensor([[2.0, 0.0]], grad=True)
    logp = from_logits(place, logits, [0], temperature=0.5).logp
    logp.sum().backward()
    close(logp, [-0.018150])
    close(logits.grad, [[0.035972, -0.035972]])
    close(from_logits(place, logits, [0], temperature=2).logp, [-0.313262])


def test_bias(place):
    bias = place.tensor([math.log(3), 0.0], grad=True)
    head = ph.Head(place.tensor([[0.0, 0.0]] * 2), bias=bias)
    h = place.tensor([[1.0, 0.0]])
    logp = ph.linear_logprobs(h, head, place.tensor([0]), compute=place.compute()).logp
    logp.sum().backward()
    close(logp, [-0.287682])
    close(bias.grad, [0.25, -0.25])


def test_a_shifted_sequence_split_in_two(place):
    hidden, weight = torch.eye(8, device=place.device), 10 * torch.eye(8, device=place.device)
    weight, targets = weight.roll(1, 0), torch.arange(1, 8, device=place.device)
    for part in (slice(0, 4), slice(4, 7)):
        logp = ph.linear_logprobs(hidden[part], weight, targets[part], compute=place.compute()).logp
        close(logp, [-0.000318] * len(logp))
    with pytest.raises(ValueError, match="targets must have one id for each row of hidden"):
        ph.linear_logprobs(hidden[:4], weight, torch.arange(8, device=place.device))


@pytest.mark.parametrize(("rounded", "expected"), [(False, -0.632599), (True, -0.693147)])
def test_logits_are_rounded_only_if_asked(place, rounded, expected):
    h = place.tensor([[1.0, 1.0]], torch.bfloat16)
    w = place.tensor([[32.0, 0.125], [32.0, 0.0]], torch.bfloat16)
    compute = place.compute(round_logits=rounded)
    close(ph.linear_logprobs(h, w, place.tensor([0]), compute=compute).logp, [expected])
