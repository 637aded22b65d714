"""`support` and `extra_ids`, from hidden states and from logits."""

import math
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from policyhead._head.prune import PrunedColumns
from tests.support import reference
from tests.support.helpers import DTYPES, Problem, assert_grads, assert_values

FULL = {"bias": True, "softcap": 6.0, "logit_scale": 1.5, "vocab_size": 290}
# Which lists are given, and which of logp, entropy and extra logp the loss uses.
USES = {
    "support": (True, False, [0]),
    "support and entropy": (True, False, [0, 1]),
    "extra": (False, True, [0, 2]),
    "extra alone": (False, True, [2]),
    "extra unused": (False, True, [0]),
    "both": (True, True, [0, 2]),
    "everything": (True, True, [0, 1, 2]),
}


def check(problem, compute, use, from_logits=False, temperature=0.8):
    *given, used = USES[use]
    names = ("support", "extra_ids")
    lists = {k: x for k, x, on in zip(names, problem.lists(), given, strict=True) if on}
    for ids in lists.values():
        ids[~problem.mask] = 10**6
    twins = [reference.wide(t) for t in (problem.hidden, problem.weight, problem.bias)]
    z = reference.logits(*twins, **problem.options)
    if from_logits:
        leaves = [z.detach().to(problem.hidden.dtype).requires_grad_()]
        twins = [z := reference.wide(leaves[0])]
        out = ph.token_logprobs(
            leaves[0], problem.targets, mask=problem.mask, temperature=temperature, entropy=True,
            compute=compute, **lists,
        )  # fmt: skip
    else:
        inputs = (problem.hidden, problem.weight, problem.bias)
        twins = [t for t, x in zip(twins, inputs, strict=True) if x is not None and x.requires_grad]
        leaves, out = problem.leaves, problem.ours(compute, temperature=temperature, **lists)
    exact = reference.listed_logprobs(z, problem.targets, problem.mask, temperature, **lists)
    ours = [x for x in (out.logp, out.entropy, out.extra_logp) if x is not None]
    for a, b in zip(ours, exact, strict=True):
        assert_values(a, b)
    upstream = [torch.randn_like(ours[i]) for i in used]
    assert_grads(
        torch.autograd.grad([ours[i] for i in used], leaves, upstream),
        torch.autograd.grad([exact[i] for i in used], twins, [x.double() for x in upstream]),
    )


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("options", [{}, FULL], ids=["plain", "every option"])
def test_from_hidden_states(place, use, options):
    check(Problem.random(place, shape=(2, 7), **options), place.compute(), use)


@pytest.mark.parametrize("use", USES)
def test_from_logits(place, use):
    problem = Problem.random(place, shape=(2, 7))
    temperature = 0.5 + problem.noise().abs()
    check(problem, place.compute(overwrite_logits=True), use, True, temperature)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("use", ["support", "extra", "everything"])
def test_16_bit_inputs(place, use, dtype):
    check(Problem.random(place, dtype, shape=(2, 9), V=120), place.compute(), use)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("frozen", ["hidden", "weight", None])
@pytest.mark.parametrize("use", ["both", "extra", "everything"])
def test_a_small_workspace_and_frozen_inputs(place, use, frozen):
    problem = Problem.random(place, shape=(2, 11), H=16, V=150, bias=True)
    if frozen:
        getattr(problem, frozen).requires_grad_(False)
    check(problem, place.compute(workspace_bytes=14_000), use)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("use", ["extra", "extra unused"])
def test_a_tolerance_keeps_the_columns_of_unlikely_extra_ids(place, use):
    problem = Problem.random(place, shape=(2, 5), H=16, bias=True)
    problem.bias.data[30:] -= 40
    problem.targets %= 30
    multiply = PrunedColumns.times_weight
    with mock.patch.object(
        PrunedColumns, "times_weight", autospec=True, side_effect=multiply
    ) as pruned:
        check(problem, place.compute(tolerance=1e-9), use)
    assert pruned.called


def test_the_ratio_is_one_under_top_k(place):
    logits = place.tensor([[math.log(p) for p in (0.5, 0.3, 0.15, 0.05)]], grad=True)
    targets, support = place.tensor([0]), place.tensor([[1, 0, -1]])
    eye = torch.eye(4, device=place.device)
    for out in (
        ph.token_logprobs(logits, targets, support=support, compute=place.compute()),
        ph.linear_logprobs(logits, eye, targets, support=support, compute=place.compute()),
    ):
        assert_values(out.logp, [-0.470004])
        assert_values(torch.autograd.grad(out.logp, logits)[0], [[0.375, -0.375, 0, 0]])


def test_a_support_reads_no_other_row_of_the_weight(place):
    problem = Problem.random(place, shape=(4,))
    support = problem.lists()[0]
    unused = ~torch.isin(torch.arange(301, device=place.device), support)
    unused[0] = False

    def run():
        logp = problem.ours(place.compute(), entropy=False, support=support).logp
        return logp, *torch.autograd.grad(logp.sum(), problem.leaves)

    clean = run()
    problem.weight.data[unused] = torch.nan
    assert all(map(torch.equal, run(), clean))
    assert not clean[2][unused].any()


def test_a_support_far_below_the_likeliest_token_and_one_of_the_target_alone(place):
    hidden = place.tensor([[300.0, 1.0, 0.0]] * 2, grad=True)
    out = ph.linear_logprobs(
        hidden, torch.eye(3, device=place.device), place.tensor([1, 1]), entropy=True,
        support=place.tensor([[1, 2], [-1, 1]]), compute=place.compute(),
    )  # fmt: skip
    assert_values(out.logp, [-0.313262, 0])
    (grad,) = torch.autograd.grad((out.logp + out.entropy).sum(), hidden)
    assert_values(grad, [[0, 0.268941, -0.268941], [0, 0, 0]])


def test_the_gradient_of_a_nearly_certain_extra_id_does_not_cancel(place):
    hidden = place.tensor([[9.0, 0.0, 1.0]], torch.bfloat16, grad=True)
    eye = torch.eye(3, device=place.device, dtype=torch.bfloat16)
    targets, extra_ids = place.tensor([1]), place.tensor([[0]])
    out = ph.linear_logprobs(hidden, eye, targets, extra_ids=extra_ids, compute=place.compute())
    twin = reference.wide(hidden)
    twin.log_softmax(-1)[0, 0].backward()
    assert_grads(torch.autograd.grad(out.extra_logp.sum(), hidden), [twin.grad])


@pytest.mark.parametrize("live", [False, True])
def test_no_live_token_or_no_id(place, live):
    problem = Problem.random(place, shape=(2, 3))
    problem.mask.fill_(live)
    support, extra_ids = problem.lists()
    lists = (
        {"extra_ids": extra_ids[..., :0]} if live else {"support": support, "extra_ids": extra_ids}
    )
    out = problem.ours(place.compute(), **lists)
    assert out.extra_logp.shape == lists["extra_ids"].shape
    grads = torch.autograd.grad(out.extra_logp.sum(), problem.leaves)
    assert not any(x.any() for x in (out.extra_logp, *grads))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("one_call", [False, True])
def test_an_objective_reads_extra_logp(place, one_call):
    problem = Problem.random(place)
    support, extra_ids = problem.lists()
    batch = problem.batch(support=support, extra_ids=extra_ids)
    objective = ph.Objective(
        lambda t: -t.advantages * (t.logp - 0.1 * t.extra_logp.sum(1)),
        reduction="token_mean",
        scope="token",
    )
    if one_call:
        out = ph.linear_policy_loss(
            problem.hidden, problem.head, batch, objective, compute=place.compute()
        )
    else:
        logprobs = problem.ours(place.compute(), support=support, extra_ids=extra_ids)
        out = ph.policy_loss(logprobs, batch, objective)
    twins = [reference.wide(leaf) for leaf in problem.leaves]
    logp, _, extra = reference.listed_logprobs(
        reference.logits(*twins), problem.targets, problem.mask, 1.0, support, extra_ids
    )
    per_token = -batch.advantages[:, None] * (logp - 0.1 * extra.sum(-1))
    loss = reference.token_mean(per_token, problem.mask)
    assert_values(out.loss, loss)
    assert_values(out.logprobs.extra_logp, extra)
    assert_grads(torch.autograd.grad(out.loss, problem.leaves), torch.autograd.grad(loss, twins))


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"support": [[1, 2]]}, r"support must hold each live position's target.*position \(0,\)"),
        ({"support": [[-1]]}, "support must hold each live position's target"),
        ({"support": [[0, 3]]}, r"support must lie in \[0, 3\)"),
        ({"extra_ids": [[-100]]}, r"extra_ids must lie in \[0, 3\)"),
        ({"support": [0]}, "support must have the shape of targets"),
        ({"extra_ids": [[0.0]]}, "extra_ids must hold integers"),
    ],
)
def test_wrong_lists_raise(lists, message):
    lists = {name: torch.tensor(ids) for name, ids in lists.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        ph.linear_logprobs(torch.ones(1, 3), torch.eye(3), torch.tensor([0]), **lists)
    with pytest.raises((ValueError, TypeError), match=message):
        ph.token_logprobs(torch.ones(1, 3), torch.tensor([0]), **lists)


@pytest.mark.parametrize("name", ["support", "extra_ids"])
def test_a_batchs_list_that_the_logprobs_never_saw_raises(place, name):
    problem = Problem.random(place, shape=(2, 3))
    batch = problem.batch(**{name: problem.lists()[0]})
    with pytest.raises(ValueError, match=f"batch has (a )?{name}"):
        ph.policy_loss(problem.ours(None), batch, objectives.dapo())
