"""`forward_backward` and `score` give what each rollout gives alone, and run no token twice."""

import copy
import dataclasses
import logging
import pickle

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from tests.support import alone, models
from tests.support.alone import FIXTURE
from tests.support.architectures import DATA, check
from tests.support.helpers import ATTENTION_KERNELS
from tests.support.models import assert_same

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:policyhead")
SMALL = ph.Packing(max_tokens=12)


@pytest.fixture(scope="module")
def shared_model():
    model = models.build("llama", num_hidden_layers=2, num_key_value_heads=1)
    ph.score(model, ph.Rollouts(**FIXTURE))  # so that no test counts the trial's tokens
    return model


@pytest.fixture
def model(shared_model):
    shared_model.zero_grad()
    return shared_model


def step(model, data, objective=None, **options):
    return ph.forward_backward(
        model, ph.Rollouts(**data), objective or objectives.dapo(), **options
    )


@pytest.mark.parametrize(
    ("packing", "passes"),
    [
        (ph.Packing(), [11]),  # the prompt; 11, 12, 13; 14, 15, 16. An end token is only a target.
        (ph.Packing(share=False), [31]),
        (ph.Packing(max_tokens=10), [10, 8]),
        (ph.Packing(max_tokens=1), [10, 8]),  # each runs alone, with those that begin it
    ],
)
def test_the_fixture_runs_each_shared_token_once(model, packing, passes):
    truth = alone.update(model, FIXTURE)
    check(model, truth, FIXTURE, 1e-5, packing=packing)  # a GPU's first call measures the layers
    with alone.watching(model) as seen:
        work = check(model, truth, FIXTURE, 1e-5, packing=packing).work
    assert seen == [(tokens, True) for tokens in passes]
    assert (work.given, work.run, work.backpropagated) == (35, sum(passes), sum(passes))
    assert work.passes == len(passes)


@pytest.mark.parametrize("seed", range(12))
def test_random_trees(model, seed):
    data = alone.random_rollouts(seed)
    packing = ph.Packing(max_tokens=[None, 9, 25][seed % 3], ties=["score", "train"][seed % 2])
    check(model, alone.update(model, data, 0.7), data, 1e-5, temperature=0.7, packing=packing)


def test_the_kernels_give_the_plain_paths_gradient(model, place, launches):
    truth = torch.cat([x.flatten() for x in alone.update(model, DATA)[1]])
    with torch.autocast(place.device.type, torch.float16):
        step(model, DATA, compute=place.compute())
    ours = torch.cat([x.flatten() for x in alone.taken(model)])
    assert (ours - truth).norm() < 5e-3 * truth.norm()  # ten roundings to fp16
    assert launches > ATTENTION_KERNELS if place.backend == "triton" else not launches


EDGES = {
    "an empty completion": ([[6, 7], [6, 7]], [[], [8, 2]], [1.0, 1.0]),
    "a one-token prompt": ([[6], [6], [7]], [[2], [8, 9, 2], [2]], [1.0, -1.0, 2.0]),
    "a prefix of another": ([[6, 7], [6, 7], [6]], [[8], [8, 9, 2], [7]], [1.0, -2.0, 0.5]),
    "opposite duplicates": ([[6, 7]] * 3, [[8, 2], [8, 2], [9]], [1.0, -1.0, 0.5]),
    "advantages per token": ([[6, 7]] * 2, [[8, 9, 2], [8, 2]], [[0.0, 1.0, -2.0], [0.0, 0.0]]),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge(model, name):
    data = dict(zip(FIXTURE, EDGES[name], strict=True))
    check(model, alone.update(model, data), data, 1e-5)


def test_ten_thousand_rollouts(model):
    """They are 2,500 copies of the fixture, so they have its gradient and its tokens."""
    out = step(model, {name: values * 2500 for name, values in FIXTURE.items()})
    assert_same(alone.taken(model), alone.update(model, FIXTURE)[1], 1e-5)
    assert (len(out.logprobs), out.work.run) == (10_000, 11)


def test_an_episodes_turns_are_one_branch_and_trailing_tool_output_is_not_run(model):
    first, tool, second = [11, 12, 2], [20, 21], [13, 2]
    turns = {
        "prompt_ids": [alone.PROMPT, alone.PROMPT + first + tool],
        "completion_ids": [first, second],
        "advantages": [1.0, 1.0],
    }
    masked = {
        "prompt_ids": [alone.PROMPT],
        "completion_ids": [first + tool + second + tool],
        "advantages": [1.0],
        "mask": [[1, 1, 1, 0, 0, 1, 1, 0, 0]],
    }
    truth = alone.update(model, turns)[1]
    for data in turns, masked:
        assert step(model, data).work.run == 11
        assert_same(alone.taken(model), truth, 1e-5)


TIED = {
    "prompt_ids": [*FIXTURE["prompt_ids"], [20, 21], [20, 21]],
    "completion_ids": [*FIXTURE["completion_ids"], [22, 23, 2], [24, 2]],
    "advantages": [*FIXTURE["advantages"], 0.0, 0.0],
}


@pytest.mark.parametrize(
    ("ties", "passes"),
    [("train", [(16, True)]), ("score", [(5, False), (11, True)]), ("skip", [(11, True)])],
)
def test_ties_get_no_backward_and_still_count_in_the_denominator(model, ties, passes):
    step(model, TIED, packing=ph.Packing(ties=ties))  # a GPU's first call measures the layers
    model.zero_grad()
    with alone.watching(model) as seen:
        out = step(model, TIED, packing=ph.Packing(ties=ties))
    assert seen == passes
    assert_same(alone.taken(model), alone.update(model, TIED)[1], 1e-5)
    assert float(out.loss) == pytest.approx(-(4 - 2 + 3 + 12) / 20)
    assert [x is None for x in out.logprobs] == [False] * 4 + [ties == "skip"] * 2
    assert float(out.metrics["gradient_share"]) == (1 if ties == "skip" else 15 / 20)


def test_scoring_ties_leaves_every_metric_as_it_was(model):
    data = TIED | {"old_logp": [[-4.0] * len(ids) for ids in TIED["completion_ids"]]}
    trained, scored = (
        {name: float(x) for name, x in step(model, data, entropy=True, packing=way).metrics.items()}
        for way in (ph.Packing(ties="train"), None)
    )
    assert scored == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (objectives.with_kl(objectives.dapo(), 0.1), "does not declare"),
        (objectives.with_entropy(objectives.dapo(), 0.1), "does not declare"),
        (ph.Objective(objectives.dapo().fn, reduction="sum", scope="token"), "does not declare"),
        (objectives.with_top_entropy(objectives.dapo(), 0.5), "batch scope"),
    ],
)
def test_an_objective_that_may_teach_a_tie_trains_it(model, objective, reason):
    data = TIED | {"ref_logp": [[-4.0] * len(ids) for ids in TIED["completion_ids"]]}
    work = step(model, data, objective, packing=ph.Packing(ties="skip")).work
    assert work.backpropagated == 16
    assert reason in work.reason


@pytest.mark.parametrize("ties", ["score", "skip"])
@pytest.mark.parametrize("chosen", [slice(4, 6), slice(0)])
def test_a_step_that_teaches_nothing_leaves_zeros_not_none(model, ties, chosen):
    rollouts = ph.Rollouts(**TIED)[chosen]
    out = ph.forward_backward(model, rollouts, objectives.grpo(), packing=ph.Packing(ties=ties))
    assert (float(out.loss), out.work.backpropagated, len(out.logprobs)) == (0, 0, len(rollouts))
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_a_step_with_no_rollout_asks_for_no_field(model):
    out = ph.forward_backward(
        model, ph.Rollouts(**TIED)[:0], objectives.with_kl(objectives.dapo(), 0.1)
    )
    assert (float(out.loss), out.logprobs) == (0, [])


def test_the_default_device_does_not_matter(model):
    truth = alone.update(model, DATA)
    with torch.device("meta"):
        ph.forward_backward(model, ph.Rollouts(**DATA), objectives.gspo(), packing=SMALL)
        model.zero_grad()
        step(model, DATA)
    assert_same(alone.taken(model), truth[1], 1e-5)


def off_policy(model):
    """Rollouts with every per-token field, and each one's live values as a dict of tensors."""
    data, rows = alone.random_rollouts(3), []
    each = zip(alone.distributions(model, data), alone.masks(data), strict=True)
    for i, (table, live) in enumerate(each):
        logp = table[range(len(live)), data["completion_ids"][i]]
        row = {"logp": logp, "entropy": -(table.exp() * table).sum(1)}
        for name in "old_logp", "ref_logp", "sampler_logp":
            row[name] = logp.detach() + 0.3 * torch.randn_like(logp)
            data.setdefault(name, []).append(row[name])
        row["advantages"] = torch.full_like(logp, data["advantages"][i])
        rows.append({name: x[live] for name, x in row.items()})
    return data | {"groups": [i % 3 for i in range(len(rows))]}, rows


def clipped(row, log_ratio=None):
    ratio = (row["logp"] - row["old_logp"] if log_ratio is None else log_ratio).exp()
    return -torch.minimum(ratio * row["advantages"], ratio.clamp(0.8, 1.2) * row["advantages"])


def joined(rows):
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def mean(values):
    return values.sum() / max(len(values), 1)


def with_kl_and_entropy(row):
    gap = row["ref_logp"] - row["logp"]
    return clipped(row) + 0.1 * (gap.exp() - gap - 1) - 0.05 * row["entropy"]


def top_entropy(row):
    return clipped(row) * (row["entropy"] >= row["entropy"].quantile(0.6))


def kl_cov(row):
    logp, advantages, gap = row["logp"].detach(), row["advantages"], row["logp"] - row["old_logp"]
    chosen = ((advantages - advantages.mean()) * (logp - logp.mean())).topk(len(logp) // 4).indices
    return (-advantages * gap.exp()).sum() + 0.1 * gap[chosen].abs().sum()


GRPO = objectives.grpo()
FORMULAS = {
    "sequence_mean": (GRPO, lambda rows: sum(mean(clipped(x)) for x in rows) / len(rows)),
    "fixed_length": (
        objectives.dr_grpo(),
        lambda rows: clipped(joined(rows)).sum() / len(rows) / 8,
    ),
    "microbatch_mean": (objectives.bnpo(), lambda rows: clipped(joined(rows)).mean()),
    "sum": (dataclasses.replace(GRPO, reduction="sum"), lambda rows: clipped(joined(rows)).sum()),
    "prompt_mean": (
        dataclasses.replace(GRPO, reduction="prompt_mean"),
        lambda rows: sum(mean(clipped(joined(rows[group::3]))) for group in range(3)) / 3,
    ),
    "sequence ratios, summed": (
        objectives.luspo(clip_low=0.2, clip_high=0.2),
        lambda rows: (
            sum(clipped(x, mean(x["logp"] - x["old_logp"])).sum() for x in rows) / len(rows)
        ),
    ),
    "a KL and an entropy bonus": (
        objectives.with_entropy(objectives.with_kl(objectives.bnpo(), 0.1), 0.05),
        lambda rows: with_kl_and_entropy(joined(rows)).mean(),
    ),
    "a sampler's correction": (
        objectives.with_sampler_correction(objectives.bnpo(), high=None),
        lambda rows: (
            clipped(x := joined(rows)) * (x["old_logp"] - x["sampler_logp"]).exp()
        ).mean(),
    ),
    "the step's entropy quantile": (
        objectives.with_top_entropy(objectives.bnpo(), 0.4),
        lambda rows: top_entropy(joined(rows)).mean(),
    ),
    "the step's covariance": (
        objectives.kl_cov(fraction=0.25),
        lambda rows: kl_cov(joined(rows)) / len(joined(rows)["logp"]),
    ),
    "cross entropy": (objectives.cross_entropy(), lambda rows: -joined(rows)["logp"].mean()),
}


def check_formula(model, name, update=step, **options):
    (objective, formula), (data, rows) = FORMULAS[name], off_policy(model)
    expected = formula(rows)
    expected.backward()
    truth = alone.taken(model)
    if name == "cross entropy":
        del data["advantages"]
    out = update(
        model, data, objective, max_length=8 if name == "fixed_length" else None, **options
    )
    assert float(out.loss) == pytest.approx(float(expected.detach()), rel=1e-5)
    assert_same(alone.taken(model), truth, 1e-5)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("packing", [None, SMALL])
def test_a_loss_is_its_formula_over_the_whole_step(model, name, packing):
    check_formula(model, name, packing=packing)


@pytest.mark.parametrize("name", [x for x in objectives.__all__ if not x.startswith("with_")])
def test_no_objective_depends_on_the_packing(model, name):
    objective = objectives.with_off_policy_mask(getattr(objectives, name)(), 0.05)
    key = "teacher_top_logp" if name == "distill_top_k" else "sampler_top_logp"
    listed = {"num_extra_ids": 2, "extras": lambda x: {key: -1 - torch.rand(*x, 2)}}
    ph.testing.check_objective(objective, **listed)
    if name == "clip_cov":  # drop every token that is eligible, so that its draws decide nothing
        objective = objectives.clip_cov(fraction=1.0, cov_low=0.1)
    data, results = off_policy(model)[0], []
    options = {"teacher": models.build("phi").eval()} if name == "distill" else {}
    if name in ("score_centering", "distill_top_k"):
        ids = [[[40, 41]] * len(x) for x in data["completion_ids"]]
        top = {key: [-3 - 3 * torch.rand(len(x), 2) for x in ids]}
        data = data | {"sampler_logp": data["old_logp"], "extra_ids": ids, "extras": top}
    for packing in ph.Packing(share=False, ties="train"), SMALL:
        length = 8 if objective.reduction == "fixed_length" else None
        loss = step(model, data, objective, packing=packing, max_length=length, **options).loss
        results.append([loss, *alone.taken(model)])
    assert_same(*results, 1e-5)


@pytest.mark.parametrize("packing", [None, SMALL])
@pytest.mark.parametrize("scope", ["token", "batch"])
def test_supports_extra_ids_weights_and_trained_extras(model, packing, scope):
    support = [[[token, 30, 31] for token in ids] for ids in DATA["completion_ids"]]
    extra_ids = [[[40, 41]] * len(ids) for ids in DATA["completion_ids"]]
    weights, scale = torch.rand(len(support)), torch.ones(len(support), requires_grad=True)
    own, expected = torch.ones((), requires_grad=True), 0
    for i, table in enumerate(alone.distributions(model, DATA)):
        kept = table.gather(1, torch.tensor(support[i]))
        scores = (
            kept[:, 0] + scale[i].square() * table[:, 41] - kept.logsumexp(1) * (1 + scale[i] ** 2)
        )
        expected = expected + own * weights[i] * scores.sum()
    expected.backward()
    truth, scale.grad, own.grad = [*alone.taken(model), scale.grad, own.grad], None, None

    def fn(tokens):
        return own * (tokens.logp + tokens.extras["square"] * tokens.extra_logp[:, 1])

    fields = {"support": support, "extra_ids": extra_ids, "policy_weights": weights}
    data = DATA | fields | {"extras": {"square": scale.square()}}
    step(model, data, ph.Objective(fn, reduction="sum", scope=scope), packing=packing)
    assert_same([*alone.taken(model), scale.grad, own.grad], truth, 1e-5)


def test_score_builds_no_graph_and_keeps_the_callers_order(model):
    data = alone.random_rollouts(1)
    with alone.watching(model) as seen:
        found = ph.score(model, ph.Rollouts(**data), temperature=0.7, entropy=True, packing=SMALL)
    assert len(seen) > 1
    assert not any(has_graph for _, has_graph in seen)
    tables, logps = alone.distributions(model, data, 0.7), alone.logps(model, data, 0.7)
    for ours, table, logp, live in zip(found, tables, logps, alone.masks(data), strict=True):
        expected = torch.stack([logp, -(table.exp() * table).sum(1) * live]).float()
        torch.testing.assert_close(torch.stack([ours.logp, ours.entropy]).cpu(), expected)


def test_a_batch_with_nothing_to_save_is_left_to_the_models_own_attention(model):
    data = {"prompt_ids": [[6, 7], [8, 9]], "completion_ids": [[3, 2]] * 2, "advantages": [1, -1]}
    work = check(model, alone.update(model, data), data, 1e-5).work
    assert (work.layout, work.run) == ("rows", 6)


def test_the_plan_is_logged(model, monkeypatch):
    lines = []
    monkeypatch.setattr(
        logging.getLogger("policyhead.update"),
        "debug",
        lambda form, plan: lines.append(form % plan),
    )
    step(model, TIED, packing=ph.Packing(max_tokens=10))
    assert lines[0].splitlines() == [
        "23 of 44 tokens run. The model takes a tree. Ties scored without a graph: 2.",
        "  score: 5 in trees",
        "  train: 10 + 8 in rows",
    ]


def test_backward_gets_each_passes_loss_outside_autocast(model):
    calls = []

    def scaled(loss):
        calls.append(torch.is_autocast_enabled(loss.device.type))
        (8 * loss).backward()

    grads = []
    for backward in None, scaled:
        with torch.autocast(models.DEVICE.type, torch.bfloat16):
            out = step(model, DATA, backward=backward, packing=SMALL)
        grads.append(alone.taken(model))
    assert calls == [False] * (out.work.passes - 1) != []
    assert_same(grads[1], [8 * x for x in grads[0]], 1e-6)


def test_the_model_is_left_as_it_was_even_after_an_error():
    model = models.build("llama")
    before, state = pickle.dumps(model), torch.get_rng_state()
    with pytest.raises(ValueError, match="with_kl needs"):
        step(model, FIXTURE, objectives.with_kl(GRPO, 0.1))
    step(model, FIXTURE)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.config._attn_implementation == "sdpa"
    assert "forward" not in vars(model.lm_head)
    ids = torch.tensor([alone.PROMPT], device=models.DEVICE)
    assert torch.equal(copy.deepcopy(model)(ids).logits, pickle.loads(before)(ids).logits)


def test_a_patched_models_compute_is_the_default():
    model = ph.patch(models.build("llama"), compute=ph.Compute(workspace_bytes=1))
    with pytest.raises(ValueError, match="workspace_bytes=1 is too small"):
        step(model, FIXTURE)
    assert step(model, FIXTURE, compute=ph.Compute(tolerance=0.1)).logprobs[0].dropped_share <= 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 8}, "max_length is for reduction='fixed_length' only"),
        ({"objective": objectives.dr_grpo()}, "needs max_length"),
        ({"objective": FORMULAS["prompt_mean"][0]}, r"needs Rollouts\(groups=...\)"),
        ({"objective": objectives.dapo}, "objective must be a policyhead.Objective"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"packing": False}, "packing must be a policyhead.Packing"),
        ({"backward": True}, "backward must be a function"),
    ],
)
def test_a_bad_argument_is_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step(model, FIXTURE, **options)


def test_it_says_what_to_call_instead(model):
    with pytest.raises(TypeError, match="must be a Hugging Face causal model"):
        step(model.lm_head, FIXTURE)
    with torch.no_grad(), pytest.raises(RuntimeError, match="call score"):
        step(model, FIXTURE)
    with pytest.raises(ValueError, match="no parameter of the model requires a gradient"):
        step(copy.deepcopy(model).requires_grad_(False), FIXTURE)


@pytest.mark.parametrize(
    ("objective", "promise"),
    [
        (objectives.with_kl(GRPO, 0.1), {"zero_at_ties": True}),
        (objectives.with_entropy(GRPO, 1e-6), {"zero_at_ties": True}),
        (objectives.cross_entropy(), {"zero_at_ties": True}),
        (GRPO, {"needs_advantages": False}),
    ],
)
def test_check_objective_finds_a_false_promise(objective, promise):
    ph.testing.check_objective(objective)
    with pytest.raises(AssertionError, match=f"false promise: it has {next(iter(promise))}"):
        ph.testing.check_objective(dataclasses.replace(objective, **promise))
