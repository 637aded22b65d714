"""`torch.compile(fullgraph=True)`: one graph across lengths, with eager's results."""

import dataclasses
import weakref

import pytest
import torch
import torch._functorch.config

import policyhead as ph
from policyhead import objectives
from policyhead._head import custom_ops as ops
from policyhead._head.execute import HiddenScorer
from policyhead._loss import traced
from tests.support import steps
from tests.support.helpers import Place, Problem, assert_grad, assert_values

pytestmark = pytest.mark.compile
CPU = Place("torch", torch.device("cpu"))
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _one_compilation():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def assert_same(ours, eager, leaves):
    assert_values(ours.loss, eager.loss, 1e-6)
    assert_values(ours.logprobs.logp, eager.logprobs.logp, 1e-6)
    assert set(ours.metrics) == set(eager.metrics) - {"gradient_share"}
    for name, value in ours.metrics.items():
        assert_values(value, eager.metrics[name], 1e-6)
    grads = (torch.autograd.grad(x.loss, leaves, materialize_grads=True) for x in (ours, eager))
    for grad, expected in zip(*grads, strict=True):
        if expected.any():
            assert_grad(grad, expected.double())
        else:
            assert not grad.any()


def check_lengths(place, route, backend):
    objective, compute = objectives.with_kl(objectives.dapo(), 0.1), place.compute()

    def loss(hidden, weight, bias, batch):
        head = ph.Head(weight, bias=bias, softcap=9.0)
        options = {"temperature": 0.8, "entropy": True, "compute": compute}
        if route == "one call":
            return ph.linear_policy_loss(hidden, head, batch, objective, **options)
        if route == "logits":
            logits = hidden @ weight.T + bias
            scores = ph.token_logprobs(logits, batch.targets, mask=batch.mask, **options)
        else:
            scores = ph.linear_logprobs(hidden, head, batch.targets, mask=batch.mask, **options)
        return ph.policy_loss(scores, batch, objective)

    whole = compiled(loss, backend)
    for length, live in (7, 0.8), (49, 1.1), (257, 0.05), (10, -1):
        problem = Problem.random(place, shape=(3, length), H=16, V=40, bias=True)
        problem.mask = torch.rand_like(problem.noise()) < live
        arguments = (*problem.leaves, problem.batch(sampler_logp=problem.noise()))
        assert_same(whole(*arguments), loss(*arguments), problem.leaves)


@pytest.mark.parametrize("route", ["one call", "logits"])
def test_one_graph_serves_every_length(route):
    """The backend is chosen inside an opaque op, and `opcheck` below runs that on both."""
    check_lengths(Place("auto", DEVICE), route, "aot_eager")


@pytest.mark.slow
def test_two_calls_under_inductor(real_place):
    check_lengths(real_place, "two calls", "inductor")


OBJECTIVES = {
    **{name: steps.OBJECTIVES[name] for name in ("gspo-token", "cispo", "sapo", "vespo", "gmpo")},
    **{name: steps.OBJECTIVES[name] for name in ("dppo kl", "every modifier")},
    "kl_cov": objectives.kl_cov(fraction=0.2),
    "top entropy": objectives.with_top_entropy(objectives.grpo(dual_clip=2), 0.4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_kind_of_objective(name):
    problem, objective = Problem.random(CPU), OBJECTIVES[name]
    seq_ids = torch.randint(3, (3, 15)) if name in ("vespo", "every modifier") else None
    batch = problem.batch(drift=1e-4, seq_ids=seq_ids, sampler_logp=problem.exact()[0].detach())

    def loss(scores):
        return ph.policy_loss(scores, batch, objective)

    scores = problem.ours(None, entropy=objective.needs_entropy)
    leaves = [x.detach().requires_grad_() for x in (scores.logp, scores.entropy) if x is not None]
    scores = ph.LogProbs(*leaves)
    assert_same(compiled(loss)(scores), loss(scores), leaves)


def test_a_value_that_is_not_finite_raises_inside_a_graph():
    ones = torch.ones(2, 3)
    batch = ph.Batch(targets=ones.long(), mask=None, advantages=ones[:, 0] / 0, weights=ones)
    objective = objectives.dapo()
    with pytest.raises(ValueError, match="advantages must be finite"):
        compiled(lambda logp: ph.policy_loss(logp, batch, objective).loss)(-ones)


def test_everything_may_be_made_inside_the_graph_and_under_autocast():
    problem = Problem.random(CPU, V=60, vocab_size=50)
    support, extra_ids = problem.lists()
    fields = vars(problem.batch(support=support, extra_ids=extra_ids))
    temperature = 1 + problem.noise().abs()

    def objective():
        own = ph.Objective(lambda t: t.extra_logp.sum(1) - t.logp.mean(), reduction="sum")
        return objectives.with_entropy(own, 0.1)

    # An older Dynamo hashes what it calls, even a record that it has only half built.
    ready = objective() if torch.__version__ < "2.13" else None

    def loss(hidden, weight):
        compute = ph.Compute(round_logits=True, workspace_bytes=1 << 20)
        with torch.autocast("cpu", torch.bfloat16):
            return ph.linear_policy_loss(
                hidden, ph.Head(weight, vocab_size=50), ph.Batch(**fields),
                ready or objective(), temperature=temperature, compute=compute,
            )  # fmt: skip

    assert_same(compiled(loss)(*problem.leaves), loss(*problem.leaves), problem.leaves)


def test_wrong_values_still_raise():
    problem, gspo = Problem.random(CPU), objectives.gspo()
    whole = compiled(lambda batch: ph.linear_policy_loss(problem.hidden, problem.head, batch, gspo))
    batch = problem.batch(seq_ids=torch.zeros(3, 15, dtype=torch.int64))
    with pytest.raises(ValueError, match="targets must lie"):
        whole(dataclasses.replace(batch, targets=batch.targets + 301))
    with pytest.raises(ValueError, match="seq_ids reaches 3"):
        whole(dataclasses.replace(batch, seq_ids=batch.seq_ids + 3))


@torch._functorch.config.patch(donated_buffer=False)  # for a second backward
def test_the_backward_uses_the_kept_odds_once_and_nothing_outlives_the_graph(monkeypatch):
    problem, kept, forward = Problem.random(CPU), [], HiddenScorer.forward

    def recorded(scorer):
        outputs, cache = forward(scorer)
        kept.append(weakref.ref(cache.odds))
        return outputs, cache

    monkeypatch.setattr(HiddenScorer, "forward", recorded)
    whole = compiled(lambda: problem.ours(None).logp.sum())
    loss = whole()
    first = torch.autograd.grad(loss, problem.leaves, retain_graph=True)
    assert [odds() for odds in kept] == [None]
    assert all(map(torch.equal, torch.autograd.grad(loss, problem.leaves), first))
    loss = whole()
    assert kept[-1]() is not None
    del loss
    assert kept[-1]() is None


@pytest.mark.parametrize("from_logits", [False, True])
def test_the_heads_ops_pass_opcheck(place, from_logits):
    problem = Problem.random(place, shape=(2, 3), H=16, V=16, bias=True)
    inputs = (problem.hidden, None, None) if from_logits else problem.leaves
    arguments = (
        *inputs, problem.targets, problem.mask, None, None, problem.lists()[1], 0.8, True,
        place.backend, None, False, torch.float32, [x is not None for x in inputs], 1.0, None, None,
    )  # fmt: skip
    assert set(torch.library.opcheck(ops.score, arguments).values()) == {"SUCCESS"}
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    logp, entropy, extra, ticket = ops.score(*arguments)
    results = torch.library.opcheck(ops.score_backward, (ticket, logp, entropy, extra, *arguments))
    assert set(results.values()) == {"SUCCESS"}


def test_the_losss_ops_pass_opcheck():
    ids, values = torch.tensor([0, 0, 2]), torch.randn(3, 2, requires_grad=True)
    rest = None, torch.ones(3), *[None] * 7  # only the weights
    for op, arguments in [
        (traced.live_tokens, (3, torch.float32, ids, ids == 0, ids.flip(0), *rest)),
        (traced.sequence_sum, (values, ids, None)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
