"""Small inputs that have broken other libraries' heads, with answers worked in float64."""

import itertools
import math

import pytest
import torch

import policyhead as ph
from tests.support import reference
from tests.support.helpers import assert_grad, assert_values

SLOPE = 0.268941  # 1 - sigmoid(1)


def close(actual, expected):
    assert_values(actual, expected, 2e-6)


def from_logits(place, logits, targets, **options):
    return ph.token_logprobs(logits, place.tensor(targets), compute=place.compute(), **options)


ROUTES = ["logits", "hidden", "support", "extra id", "tolerance", "one pass"]


@pytest.fixture(params=ROUTES)
def score(request, place, one_row_chunks):
    """One row of logits to `a * logp + b * entropy` and its gradient, by each route there is."""
    route = request.param

    def run(logits, target, a=1.0, b=0.0, temperature=1.0):
        z = torch.as_tensor(logits).to(place.device).requires_grad_()
        targets, ids = place.tensor([target] * 2), torch.arange(len(z), device=place.device)
        compute = place.compute(tolerance=1e-9 if route == "tolerance" else 0.0)
        options = {"temperature": temperature, "entropy": True, "compute": compute}
        bans = torch.zeros_like(z).masked_fill(z.isinf(), -torch.inf)
        inputs = place.tensor([[1.0]] * 2), ph.Head(z.nan_to_num(neginf=0)[:, None], bias=bans)
        if route == "one pass":
            halves = place.tensor([0.5, 0.5])
            batch = ph.Batch(targets=targets, mask=None, advantages=halves, weights=halves)
            objective = ph.Objective(
                lambda t: a * t.logp + b * t.entropy if b else a * t.logp,
                reduction="sum", scope="token", needs_entropy=bool(b),
            )  # fmt: skip
            value = ph.linear_policy_loss(*inputs, batch, objective, **options).loss
            return value, torch.autograd.grad(value, z)[0]
        if route == "support":
            options["support"] = ids[z.isfinite() | (ids < 5)].expand(2, -1)
        if route == "extra id":
            options["extra_ids"], targets = targets[:, None], z.argmax().expand(2)
        if route == "logits":
            out = ph.token_logprobs(z.expand(2, -1), targets, **options)
        else:
            out = ph.linear_logprobs(*inputs, targets, **options)
        logp = out.extra_logp[:, 0] if route == "extra id" else out.logp
        value = (a * logp + b * out.entropy if b else a * logp).mean()
        return value, torch.autograd.grad(value, z)[0]

    return run


def check(result, value, grad):
    close(result[0], value)
    close(result[1], grad)


@pytest.mark.parametrize(("train_h", "train_w"), list(itertools.product([False, True], repeat=2)))
def test_only_the_wanted_gradients_are_given(place, train_h, train_w):
    h = place.tensor([[1.0, 0.0]], grad=train_h)
    w = place.tensor([[1.0, 0.0], [0.0, 0.0]], grad=train_w)
    logp = ph.linear_logprobs(h, w, place.tensor([0]), compute=place.compute()).logp
    close(logp, [-0.313262])
    assert logp.requires_grad == (train_h or train_w)
    with torch.no_grad():
        unrecorded = ph.linear_logprobs(h, w, place.tensor([0]), compute=place.compute()).logp
    assert torch.equal(unrecorded, logp)
    assert not unrecorded.requires_grad
    if logp.requires_grad:
        logp.sum().backward()
    for leaf, expected in ((h, [[SLOPE, 0]]), (w, [[SLOPE, 0], [-SLOPE, 0]])):
        if leaf.requires_grad:
            close(leaf.grad, expected)
        else:
            assert leaf.grad is None


def test_entropy_with_a_logit_of_minus_infinity(score):
    check(score([1.0, 0.0, -torch.inf], 0, a=0.0, b=1.0), 0.582203, [-0.196612, 0.196612, 0])
    check(score([1.0, 0.0, -torch.inf], 0, b=1.0), 0.268941, [0.072330, -0.072330, 0])


@pytest.mark.parametrize("case", ["a long run of minus infinity", "a target at -200"])
def test_extreme_logits(score, case):
    z, target = torch.linspace(52, -178, 116), 100
    if "infinity" in case:
        z, target = torch.cat([torch.full((128,), -torch.inf), torch.randn(33)]), 160
    value, grad = score(z, target, b=0.5)
    twin = reference.wide(z)
    logp, entropy = reference.logprobs(twin, torch.tensor(target))
    assert_values(value, logp + 0.5 * entropy)
    assert_grad(grad.cpu(), torch.autograd.grad(logp + 0.5 * entropy, twin)[0])


def test_only_the_last_logit_is_finite(place):
    logits = torch.full((1, 131_072), -torch.inf, device=place.device)
    logits[0, -1] = 3
    V = 131_072 if torch.cuda.is_available() else 1024  # the interpreter's matmul is slow
    ones = torch.ones(V, 8, dtype=torch.bfloat16, device=place.device)
    linear = ph.linear_logprobs(
        ones[:1], ph.Head(ones, bias=logits[0, -V:]), place.tensor([V - 1]), entropy=True,
        compute=place.compute(),
    )  # fmt: skip
    for out in (from_logits(place, logits, [131_071], entropy=True), linear):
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


def test_temperature(score):
    check(score([2.0, 0.0], 0, temperature=0.5), -0.018150, [0.035972, -0.035972])
    check(score([2.0, 0.0], 0, temperature=2), -0.313262, [SLOPE / 2, -SLOPE / 2])


def test_an_adapter_trains_through_the_merged_weight(place):
    h, down = place.tensor([[1.0, 0.0]]), place.tensor([[1.0, 0.0]])
    up = place.tensor([[1.0], [0.0]], grad=True)
    logp = ph.linear_logprobs(h, up @ down, place.tensor([0]), compute=place.compute()).logp
    check((logp, torch.autograd.grad(logp, up)[0]), [-0.313262], [[SLOPE], [-SLOPE]])


@pytest.mark.parametrize("lists", [{}, {"support": [[0, 1]]}, {"extra_ids": [[1]]}], ids=str)
def test_a_weight_that_is_released_and_gathered_again_before_the_backward(place, lists):
    """As ZeRO-3 does: the backward must read the parameter, not its old memory."""
    h, values = place.tensor([[1.0, 0.0]], grad=True), [[1.0, 0.0], [0.0, 0.0]]
    w, lists = place.tensor(values, grad=True), {k: place.tensor(x) for k, x in lists.items()}
    logp = ph.linear_logprobs(h, w, place.tensor([0]), compute=place.compute(), **lists).logp
    w.data.fill_(torch.nan)
    w.data = place.tensor(values)
    logp.backward()
    check((logp, h.grad), [-0.313262], [[SLOPE, 0]])
    close(w.grad, [[SLOPE, 0], [-SLOPE, 0]])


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


@pytest.mark.gpu
def test_listed_ids_past_32_bit_offsets():
    V, cuda = 151_936, torch.device("cuda")
    logits = torch.zeros(16, 1024, V, dtype=torch.bfloat16, device=cuda)
    logits[-1, -1, -1] = 10
    logits.requires_grad_()
    targets = torch.full((16, 1024), V - 1, device=cuda)
    ids = torch.stack([targets, targets - 1], -1)
    extra = ph.token_logprobs(logits, targets, extra_ids=ids).extra_logp
    assert_values(extra[-1, -2:], [[-11.931215] * 2, [-2.066589, -12.066589]])
    grad = torch.autograd.grad(extra[..., 1].sum(), logits)[0][-1, -1, -2:].clone()
    assert_grad(grad, torch.tensor([1, -math.exp(-2.066589)], dtype=torch.float64, device=cuda))
    logp = ph.token_logprobs(logits, targets, support=ids).logp
    assert_values(logp[-1, -2:], [-0.693147, -0.000045])
    assert_values(torch.autograd.grad(logp.sum(), logits)[0][-1, -2, -3:], [0, -0.5, 0.5])
