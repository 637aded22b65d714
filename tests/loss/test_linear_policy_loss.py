"""`linear_policy_loss` and `policy_loss` against float64, in one pass and in two."""

import dataclasses

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from tests.support import reference
from tests.support.helpers import DTYPES, Problem, assert_grads, assert_values

pytestmark = pytest.mark.usefixtures("small_chunks")


def problem_for(place, dtype=torch.float32, **options):
    """Rows enough, against H, for the single pass to be chosen."""
    return Problem.random(place, dtype, **{"shape": (6, 11), "H": 16} | options)


def exact_dapo(logp, batch, beta=0.0):
    per_token = reference.surrogate(
        (logp - batch.old_logp).exp(), batch.advantages[:, None], 0.2, 0.28
    )
    return reference.token_mean(per_token + beta * reference.k3(logp, batch.ref_logp), batch.mask)


def compare(out, problem, loss, twins, scale=1.0):
    assert_values(out.loss, loss)
    assert_grads(
        torch.autograd.grad(out.loss * scale, problem.leaves),
        torch.autograd.grad(loss * scale, twins),
    )


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize(
    "head", [{}, {"bias": True, "softcap": 5.0, "vocab_size": 280}], ids=["plain", "full"]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dapo(place, dtype, head, beta, schedules):
    problem = problem_for(place, dtype, **head)
    batch, objective = problem.batch(), objectives.with_kl(objectives.dapo(), beta)
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, entropy=True, compute=place.compute()
    )
    logp, entropy, twins = problem.exact()
    assert schedules[0].kind == "single_pass" or dtype == torch.float16
    assert not out.logprobs.logp.requires_grad
    assert_values(out.logprobs.logp, logp)
    assert_values(out.logprobs.entropy, entropy)
    compare(out, problem, exact_dapo(logp, batch, beta), twins, scale=-48.0)


@pytest.mark.parametrize(
    ("shape", "workspace", "chunks"),
    [((4, 25), None, [20] * 4), ((9, 10), None, [16] * 4 + [8]), ((4, 25), 20_000, None)],
    ids=["longer than a chunk", "two to a chunk", "longer than the workspace"],
)
def test_a_sequence_ratio_is_never_cut_by_a_chunk(place, shape, workspace, chunks, schedules):
    problem = problem_for(place, shape=shape)
    problem.mask.fill_(True)[:, ::5] = False
    batch = problem.batch("sequence_mean")
    objective = objectives.grpo(level="sequence")
    compute = place.compute(workspace_bytes=workspace)
    out = ph.linear_policy_loss(problem.hidden, problem.head, batch, objective, compute=compute)
    (schedule,) = schedules
    if chunks is None:
        assert schedule.reason.startswith("a sequence is longer than any chunk that fits")
    else:
        assert schedule.kind == "single_pass"
        assert [rows.stop - rows.start for rows in schedule.chunks] == chunks
    logp, _, twins = problem.exact()
    ratio = reference.row_mean(logp - batch.old_logp, batch.mask).exp()
    loss = reference.surrogate(ratio, batch.advantages[:, None]).mean()
    compare(out, problem, loss, twins)


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_extra_ids_take_the_single_pass(place, softcap, schedules):
    problem = problem_for(place, bias=True, softcap=softcap)
    extra_ids = problem.lists()[1]
    objective = ph.Objective(
        lambda t: -t.advantages * (t.logp - t.extra_logp.sin().sum(1)),
        reduction="token_mean", scope="token",
    )  # fmt: skip
    batch = problem.batch(extra_ids=extra_ids)
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, compute=place.compute()
    )
    assert [x.kind for x in schedules] == ["single_pass"]
    twins = [reference.wide(x) for x in problem.leaves]
    z = reference.logits(*twins, softcap=softcap)
    logp, _, extra = reference.listed_logprobs(z, batch.targets, batch.mask, extra_ids=extra_ids)
    assert_values(out.logprobs.extra_logp, extra)
    per_token = -batch.advantages[:, None] * (logp - extra.sin().sum(-1))
    compare(out, problem, reference.token_mean(per_token, batch.mask), twins)


def test_an_objective_is_given_the_whole_batch_unless_it_says_otherwise(place):
    problem = problem_for(place)
    centred = ph.Objective(lambda t: (t.logp - t.logp.mean()).square(), reduction="token_mean")
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, problem.batch(), centred, compute=place.compute()
    )
    logp, _, twins = problem.exact()
    compare(out, problem, logp[problem.mask].var(correction=0), twins)


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_objective_that_uses_the_entropy(place, dtype, softcap):
    problem = problem_for(place, dtype, bias=True, softcap=softcap)
    batch = problem.batch()
    objective = ph.Objective(
        lambda t: ph.Terms(-t.advantages * t.logp, penalty=-0.5 * t.entropy),
        reduction="token_mean", scope="token", needs_entropy=True,
    )  # fmt: skip
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, temperature=0.8, compute=place.compute()
    )
    logp, entropy, twins = problem.exact(0.8)
    loss = reference.token_mean(-batch.advantages[:, None] * logp - 0.5 * entropy, batch.mask)
    compare(out, problem, loss, twins)


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_a_frozen_input(place, frozen):
    problem = problem_for(place, torch.bfloat16)
    getattr(problem, frozen).requires_grad_(False)
    batch = problem.batch()
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objectives.dapo(), compute=place.compute()
    )
    logp, _, twins = problem.exact()
    compare(out, problem, exact_dapo(logp, batch), twins)


def test_all_advantages_zero_give_zero_gradients_and_keep_the_metrics(place):
    problem = problem_for(place, torch.bfloat16, bias=True)
    batch = problem.batch(advantages=torch.zeros(6, device=place.device))
    out = ph.linear_policy_loss(
        problem.hidden,
        problem.head,
        batch,
        objectives.dapo(),
        entropy=True,
        compute=place.compute(),
    )
    assert not any(grad.any() for grad in torch.autograd.grad(out.loss, problem.leaves))
    assert out.metrics["gradient_share"] == 0
    assert_values(out.metrics["entropy"], problem.exact()[1][problem.mask].mean())


def test_a_parameter_of_the_objective_is_trained_too(place):
    """A value head that reads the same hidden states, through `extras`."""
    problem = problem_for(place)
    probe = torch.randn(16, device=place.device, requires_grad=True)
    batch = problem.batch(extras={"value": problem.hidden @ probe})
    objective = ph.Objective(
        lambda t: (t.logp - t.extras["value"]).square(), reduction="token_mean", scope="token"
    )
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, compute=place.compute()
    )
    logp, _, twins = problem.exact()
    twin = reference.wide(probe)
    loss = reference.token_mean((logp - twins[0] @ twin).square(), problem.mask)
    assert_grads(
        torch.autograd.grad(3 * out.loss, [*problem.leaves, probe]),
        torch.autograd.grad(3 * loss, [*twins, twin]),
    )


def test_metrics_are_the_same_in_one_pass_and_in_two(place):
    problem = problem_for(place)
    batch, objective = problem.batch(), objectives.with_kl(objectives.dapo(), 0.0)
    one = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, entropy=True, compute=place.compute()
    )
    two = ph.policy_loss(problem.ours(place.compute()), batch, objective)
    logp, entropy, _ = problem.exact()
    ratio, advantages = (logp - batch.old_logp).exp(), batch.advantages[:, None]
    low, high = (ratio < 0.8) & (advantages < 0), (ratio > 1.28) & (advantages > 0)
    expected = {
        "ratio": ratio,
        "entropy": entropy,
        "kl": reference.k3(logp, batch.ref_logp),
        "clip_low": low,
        "clip_high": high,
        "clip_fraction": low | high,
        "gradient_share": ~(low | high),
    }
    for out in (one, two):
        assert set(out.metrics) == set(expected)
        for name, values in expected.items():
            assert not out.metrics[name].requires_grad
            assert_values(out.metrics[name], values[problem.mask].double().mean())


def test_on_policy_the_ratio_is_exactly_one(place):
    problem = problem_for(place, torch.bfloat16)
    batch = dataclasses.replace(problem.batch(), old_logp=None)
    objective = objectives.dapo(clip_low=0.0, clip_high=0.0)
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objective, compute=place.compute()
    )
    assert out.metrics["ratio"] == 1
    assert out.metrics["clip_fraction"] == 0
    logp, _, twins = problem.exact()
    per_token = -batch.advantages[:, None] * (logp - logp.detach()).exp()
    compare(out, problem, reference.token_mean(per_token, batch.mask), twins)


def test_fp16_with_a_loss_scale_and_a_million_tokens_in_the_step(place):
    problem = problem_for(place, torch.float16)
    batch = problem.batch(weights=ph.loss_weights(problem.mask, "token_mean", denominator=2**20))
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objectives.dapo(), compute=place.compute()
    )
    logp, _, twins = problem.exact()
    loss = exact_dapo(logp, batch) * problem.mask.sum() / 2**20
    compare(out, problem, loss, twins, scale=65_536.0)
