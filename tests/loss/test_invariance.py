"""Splitting, padding, packing and chunk size change only rounding; modifiers commute."""

import itertools
import pickle
import random

import pytest
import torch

import policyhead as ph
from policyhead import objectives as o
from tests.support import steps
from tests.support.helpers import assert_grads, assert_values

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", steps.OBJECTIVES)
def test_any_cut_of_a_step_gives_the_same_loss_gradients_and_metrics(name, seed):
    step, objective, rng = steps.Step(seed), steps.OBJECTIVES[name], random.Random(seed)
    everyone = list(range(steps.SEQUENCES))
    whole = step.run(objective, [steps.padded(everyone)])
    for layout, one_pass in itertools.product(
        [steps.padded, steps.packed, steps.interleaved], [False, True]
    ):
        rng.shuffle(everyone)
        cut = rng.randrange(steps.SEQUENCES)
        parts = [
            layout(everyone[:cut], rng.randrange(5)),
            steps.packed([], 3),
            layout(everyone[cut:]),
        ]
        workspace = rng.choice([None, 12_000, 4_000])
        loss, grads, metrics = step.run(objective, parts, one_pass, workspace)
        assert_values(loss, whole[0], 1e-12)
        assert_grads(grads, whole[1])
        assert set(metrics) == set(whole[2])
        for key, value in whole[2].items():
            assert_values(metrics[key], value, 1e-12)


def test_bnpo_is_the_documented_exception():
    step = steps.Step(0)
    parts = [steps.padded([0]), steps.padded([1, 2, 3]), steps.packed([], 3)]
    each = [step.run(o.dapo(clip_high=0.2), [part])[0] for part in parts[:2]]
    assert_values(step.run(o.bnpo(), parts)[0], sum(each) / 2, 1e-12)


@pytest.mark.parametrize("base", [o.gspo(), o.vespo(), o.cispo()], ids=["gspo", "vespo", "cispo"])
def test_the_order_of_modifiers_does_not_matter(base):
    modifiers = [*steps.MODIFIERS, lambda x: o.with_top_entropy(x, 0.6)]
    step, rng, results = steps.Step(0), random.Random(0), []
    for _ in range(8):
        objective = base
        for modify in rng.sample(modifiers, len(modifiers)):
            objective = modify(objective)
        results.append(step.run(objective, [steps.padded(range(steps.SEQUENCES))]))
        assert_values(results[-1][0], results[0][0], 1e-12)
        assert_grads(results[-1][1], results[0][1])


ALL = steps.OBJECTIVES | {
    "bnpo": o.bnpo(),
    "clip_cov": o.clip_cov(fraction=0.1, cov_low=0.1),
    "kl_cov": o.kl_cov(),
    "top entropy": o.with_top_entropy(o.dapo(), 0.3),
}


@pytest.mark.parametrize("name", ALL)
def test_presets_pickle_and_pass_the_check(name):
    copy, results = pickle.loads(pickle.dumps(ALL[name])), []
    ph.testing.check_objective(copy)
    for objective in (ALL[name], copy):
        results.append(steps.Step(0).run(objective, [steps.padded(range(steps.SEQUENCES))])[0])
    assert results[0] == results[1]


def test_clip_cov_drops_no_more_than_its_fraction():
    objective = o.clip_cov(fraction=0.1, cov_low=-1e9, cov_high=1e9)
    step = steps.Step(0)
    metrics = step.run(objective, [steps.padded(range(steps.SEQUENCES))])[2]
    live = int(step.mask.sum())
    assert_values(metrics["cov_fraction"], (live // 10) / live)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: o.with_sampler_correction(o.with_kl(o.vespo(), 1), level="sequence"), "vespo"),
        (lambda: o.with_sampler_correction(o.score_centering()), "corrects for the sampler itself"),
        (lambda: o.with_kl(o.with_entropy(o.with_kl(o.grpo(), 1), 1), 1), "already"),
        (lambda: o.with_kl(o.grpo(), 1, estimator="k3+", ratio="token"), "one or the other"),
        (lambda: o.with_kl(o.grpo(), 1, estimator="k4"), "estimator must be one of"),
        (lambda: o.with_kl(o.grpo, 1), "objective must be a policyhead.Objective"),
        (lambda: o.with_sampler_correction(o.grpo(), low=3), "low must be at most 1"),
        (lambda: o.with_top_entropy(o.grpo(), 0), "fraction must be above 0"),
        (lambda: o.grpo(dual_clip=1), "dual_clip must be above 1"),
        (lambda: o.grpo(level="row"), "level must be one of"),
        (lambda: o.cispo(max_ratio=1, min_ratio=2), "min_ratio must be at most 1"),
        (lambda: o.sapo(tau_pos=0), "tau_pos must be above 0"),
    ],
)
def test_nonsense_is_refused_when_the_objective_is_built(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.parametrize(
    ("fn", "scope", "message"),
    [
        (lambda t: t.logp * t.logp.mean(), "token", "wrong scope.*scope='batch'"),
        (lambda t: t.logp * t.logp.mean(), "sequence", "wrong scope.*scope='batch'"),
        (lambda t: t.sequence_mean(t.logp), "token", "wrong scope.*scope='sequence'"),
        (lambda t: ph.Terms(t.advantages * t.logp, weighted=True), "token", "mask leak"),
        (lambda t: (t.logp - t.old_logp).abs().sqrt(), "token", "non-finite.*on-policy"),
        (lambda t: (t.logp - t.old_logp).exp().clamp(max=2), "token", "non-finite.*100"),
        (lambda t: (t.ref_logp - t.logp).exp().clamp(max=9), "token", "non-finite.*ref_logp"),
    ],
)
def test_check_objective_catches(fn, scope, message):
    with pytest.raises(AssertionError, match=message):
        ph.testing.check_objective(ph.Objective(fn, reduction="token_mean", scope=scope))


def test_check_objective_takes_extras_and_leaves_the_generator_alone():
    objective = ph.Objective(lambda t: t.extras["x"] * t.logp, reduction="sum", scope="token")
    state = torch.get_rng_state()
    ph.testing.check_objective(objective, extras=lambda shape: {"x": torch.rand(shape)})
    assert torch.equal(state, torch.get_rng_state())


def test_check_objective_gives_extra_logp_to_one_that_reads_it():
    def check(fn):
        objective = ph.Objective(fn, reduction="sum", scope="token")
        ph.testing.check_objective(objective, num_extra_ids=3)

    check(lambda t: t.advantages * t.extra_logp[:, 2])
    with pytest.raises(AssertionError, match="wrong scope"):
        check(lambda t: t.logp * t.extra_logp.mean())
