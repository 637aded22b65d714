"""`Rollouts` takes what samplers return, and names the rollout that is wrong."""

import array
import contextlib
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch

import policyhead as ph
from tests.support import alone, models

PAIR = {"prompt_ids": [[5, 6], [5]], "completion_ids": [[7, 8, 2], [9, 2]], "advantages": [1, -1]}


def contents(rollouts):
    table = rollouts._table
    return table.ids.tolist(), {name: x.tolist() for name, x in table.columns.items()}


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        lambda x: torch.tensor(x, dtype=torch.int32),
        lambda x: array.array("i", x),
        lambda x: list(torch.tensor(x)),
        lambda x: list(np.array(x)),
    ],
)
def test_an_entry_may_be_any_kind_of_list(form):
    data = {name: [form(x) for x in PAIR[name]] for name in ("prompt_ids", "completion_ids")}
    assert contents(ph.Rollouts(**data, advantages=form([1, -1]))) == contents(ph.Rollouts(**PAIR))


@pytest.mark.parametrize(
    "advantages",
    [
        torch.tensor([[1.0], [-1.0]]),
        np.array([[1], [-1]]),
        [[1, 1, 1], [-1, -1]],
        [1.0, torch.tensor([-1.0, -1.0])],
    ],
)
def test_advantages_are_per_rollout_or_per_token(advantages):
    assert contents(ph.Rollouts(**PAIR | {"advantages": advantages})) == contents(
        ph.Rollouts(**PAIR)
    )


def test_lists_of_ids_may_be_ragged():
    support = [[[7], [8, 3, 4], [2]], torch.tensor([[9, 1], [2, -1]])]
    whole = ph.Rollouts(**PAIR, support=support, extra_ids=support)
    for rollouts in whole, whole[:], pickle.loads(pickle.dumps(whole)):
        found = contents(rollouts)[1]
        assert found["support"] == [[7], [8, 3, 4], [2], [9, 1], [2]]
        assert found["extra_ids"] == [[7, -1, -1], [8, 3, 4], [2, -1, -1], [9, 1, -1], [2, -1, -1]]
        assert [ids.tolist() for ids in rollouts.support[0]] == support[0]


@pytest.mark.parametrize(
    ("index", "advantages"),
    [
        (1, [-2]),
        (-1, [3]),
        (slice(None, None, -2), [3, -2]),
        ([2, 0, 2], [0.5, 1, 0.5]),
        (torch.tensor([True, False, False, True]), [1, 3]),
        (np.arange(2)[::-1], [-2, 1]),
        ([], []),
    ],
)
def test_it_can_be_indexed(index, advantages):
    whole = ph.Rollouts(**alone.FIXTURE, extras={"twice": [2, -4, 1, 6]})
    part = whole[index]
    assert [float(x) for x in part.advantages] == advantages
    assert [float(x) / 2 for x in part.extras["twice"]] == advantages
    assert len(part) == len(list(part)) == len(advantages)


def test_it_keeps_its_own_copy_and_can_be_extended():
    prompts, logp = torch.tensor([[5, 6], [5, 6]]), [[-1.0] * 3, [-2.0] * 2]
    rollouts = ph.Rollouts(**PAIR | {"prompt_ids": prompts})
    prompts.zero_()
    ids, columns = contents(dataclasses.replace(rollouts, old_logp=logp))
    assert ids == [5, 6, 7, 8, 2, 5, 6, 9, 2]
    assert columns["old_logp"] == [-1, -1, -1, -2, -2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": [[5], []]}, "rollout 1: its prompt is empty"),
        ({"prompt_ids": [[5], "text"]}, "rollout 1: its prompt_ids must be a list of token ids"),
        ({"prompt_ids": [[5], [6.0]]}, "rollout 1: its prompt_ids must be a list of token ids"),
        ({"prompt_ids": [5, 6]}, r"rollout 0: its prompt_ids must be .*, but has shape \(\)"),
        ({"prompt_ids": None}, "prompt_ids must have one entry for each rollout"),
        ({"completion_ids": [[7], torch.ones(2)]}, "rollout 1: its completion_ids .*float32"),
        ({"completion_ids": [[7]]}, "completion_ids has 1 entries, but there are 2 prompts"),
        (
            {"advantages": [1, [1, 1, 1]]},
            "rollout 1: its advantages has 3 entries, but .* 2 tokens",
        ),
        ({"advantages": [1, math.nan]}, "rollout 1: its advantages has nan at token 0"),
        ({"advantages": [1, None]}, "rollout 1: its advantages must be a number"),
        ({"mask": [[1, 1, 1], [1, 2]]}, "rollout 1: its mask has 2.0 at token 1"),
        ({"old_logp": [[-1] * 3, [-1] * 3]}, "rollout 1: its old_logp has 3 entries"),
        ({"old_logp": [-1, -1]}, "rollout 0: its old_logp must be a list of numbers"),
        ({"ref_logp": [[-1] * 3, [-1, -math.inf]]}, "rollout 1: its ref_logp has -inf at token 1"),
        ({"old_logp": [[-1] * 3, [-1, -9999]]}, "rollout 1: its old_logp has -9999.0 at token 1"),
        ({"sampler_logp": [[-1, -1, -9999.0], [-1] * 2]}, "rollout 0: .* token 2 .*give NaN"),
        (
            {"ref_logp": [[-1] * 3, torch.tensor([-9999, -1]).bfloat16()]},
            "rollout 1: its ref_logp has -9984.0 at token 0 .* mark for an unknown",
        ),
        ({"support": [[[7], [8], [2]], [[9], [3]]]}, "rollout 1: .* 2 at token 1 .* support lacks"),
        (
            {"extras": {"teacher_top_logp": [[[-1.0]] * 3, [[-1.0], [math.inf]]]}},
            r"rollout 1: its extras\['teacher_top_logp'\] has inf at token 1",
        ),
        ({"support": [[[7], [8], [2]], [[9], []]]}, "rollout 1: .* 2 at token 1 .* support lacks"),
        ({"support": [[[7], [8], [2]], [[9]]]}, "rollout 1: its support has 1 entries"),
        ({"support": [[[7], [8], [2]], [9, 2]]}, "rollout 1: its support must be a list of token"),
        ({"support": [torch.tensor([7, 8, 2])] * 2}, r"rollout 0: its support .* shape \(3,\)"),
        ({"groups": [0, "a"]}, "rollout 1: its groups must be an integer"),
        ({"extras": {"x": [1, [1, 2, 3]]}}, r"rollout 1: its extras\['x'\] has 3 entries"),
        (
            {"extras": {"x": [torch.ones(3, 2), torch.ones(2)]}},
            r"rollout 1: .* shape \(\) for each",
        ),
    ],
)
def test_a_bad_rollout_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ph.Rollouts(**PAIR | change)


def test_the_temperature_stays_with_the_rollouts():
    assert ph.Rollouts(**PAIR).temperature is None
    whole = ph.Rollouts(**PAIR, temperature=np.float32(0.5))
    copies = [dataclasses.replace(whole, advantages=[2, 3]), pickle.loads(pickle.dumps(whole))]
    for rollouts in whole, whole[1:], whole[[]], *whole, *copies:
        assert type(rollouts.temperature) is float
        assert rollouts.temperature == 0.5


@pytest.mark.parametrize(
    ("temperature", "rule"),
    [
        (0, "above 0"),
        (-1.0, "above 0"),
        (math.nan, "finite"),
        (math.inf, "finite"),
        ([0.7, 0.7], "a number"),
        ("0.7", "a number"),
        (True, "a number"),
    ],
)
def test_a_bad_temperature_is_refused(temperature, rule):
    with pytest.raises((TypeError, ValueError), match=f"^temperature must be {rule}"):
        ph.Rollouts(**PAIR, temperature=temperature)


def test_masked_positions_may_hold_anything():
    junk = [[-9999, math.nan, -1], [-1, math.inf]]
    assert len(ph.Rollouts(**PAIR, mask=[[0, 0, 1], [True, False]], old_logp=junk)) == 2
    listed = {"teacher_top_logp": [[[math.inf]] * 3, [[math.nan], [-math.inf]]]}
    ids = [[[1], [-1], []], [[1], [1]]]
    assert len(ph.Rollouts(**PAIR, mask=[[0, 1, 1], [1, 1]], extra_ids=ids, extras=listed)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion_ids": [[7], [9, 67]]}, r"rollout 1: token 2, .* id 67, .* \[0, 67\)"),
        ({"prompt_ids": [[5], [-100]]}, "rollout 1: token 0, .* id -100"),
        ({"extra_ids": [[[1]] * 3, [[1], [99]]]}, "rollout 1: its extra_ids has 99 at token 1"),
        (
            {"support": [[[7], [8], [2]], [[9], [2, -2]]]},
            "rollout 1: its support has -2 at token 1",
        ),
        ({"support": [[[7], [8], [2]], [[2**32, 9], [2]]]}, "rollout 1: its support .* token 0"),
        ({"prompt_ids": [[5], [5] * 64]}, "rollout 1: it has 66 tokens, .* only 64 positions"),
        ({"advantages": [1e39, 1]}, "rollout 0: its advantages has 1e.39 .* finite in float32"),
        ({"advantages": [1, 1e39]}, "rollout 1: its advantages has 1e.39 .* finite in float32"),
        ({"policy_weights": [1, [1, -1e39]]}, "rollout 1: its policy_weights .* token 1"),
        ({"sampler_logp": [[math.nan] * 3, [-1, -1e39]]}, "rollout 1: its sampler_logp .* token 1"),
        ({"advantages": None}, "this objective needs them"),
    ],
)
def test_what_the_model_cannot_take_raises_before_any_gradient(change, message):
    pytest.importorskip("transformers")
    model, rollouts = models.build("gpt2"), ph.Rollouts(**PAIR | change)
    with pytest.raises((TypeError, ValueError), match=message):
        ph.forward_backward(model, rollouts, ph.objectives.dapo(), packing=ph.Packing(max_tokens=1))
    assert all(p.grad is None for p in model.parameters())


def own_objective(field):
    def fn(tokens):
        return -tokens.advantages * (tokens.logp - getattr(tokens, field)).exp()

    return ph.Objective(fn, reduction="token_mean", scope="token")


def corrected():
    return ph.objectives.with_sampler_correction(ph.objectives.dapo())


@pytest.mark.parametrize(
    ("objective", "gap", "change", "is_refused"),
    [
        (ph.objectives.dapo(), 0.5, {}, 1),
        (ph.objectives.clip_cov(fraction=0.5, cov_low=-9), 0.5, {}, 1),
        (own_objective("old_logp"), 0.5, {}, 1),
        (ph.objectives.dapo(), 0.36, {}, 1),
        (ph.objectives.dapo(), 0.06, {}, 0),
        (ph.objectives.dapo(), 0.5, {"old_logp": [[-1] * 3, [-1] * 2]}, 0),
        (ph.objectives.cross_entropy(), 0.5, {}, 0),
        (own_objective("sampler_logp"), 0.5, {}, 0),
        (corrected(), 0.5, {}, 0),
        (corrected(), 0.5, {"advantages": [0, 0]}, 0),
    ],
)
def test_a_stale_sampler_that_nothing_corrects_is_refused(objective, gap, change, is_refused):
    pytest.importorskip("transformers")
    model = models.build("llama")
    sampler_logp = [x.logp - gap for x in ph.score(model, ph.Rollouts(**PAIR))]
    rollouts = ph.Rollouts(**PAIR | change, sampler_logp=sampler_logp)
    refusal = pytest.raises(ValueError, match=r"as old_logp too, or use .*with_sampler_correction")
    for _ in range(2):
        with refusal if is_refused else contextlib.nullcontext():
            ph.forward_backward(model, rollouts, objective)
    assert all((p.grad is None) == is_refused for p in model.parameters())


@pytest.mark.parametrize("ties", ["score", "skip"])
def test_one_unlikely_draw_or_a_skipped_tie_is_no_stale_sampler(ties):
    model, data = models.build(), alone.random_rollouts(0, count=400)
    scores = ph.score(model, ph.Rollouts(**data))
    sampler_logp = [x.logp + 0.075 * torch.randn_like(x.logp) for x in scores]  # as bf16 leaves
    next(x for x, mask in zip(sampler_logp, data["mask"], strict=True) if mask[:1] == [1])[0] -= 4
    rollouts = ph.Rollouts(**data, sampler_logp=sampler_logp)
    out = ph.forward_backward(model, rollouts, ph.objectives.dapo(), packing=ph.Packing(ties=ties))
    assert 0.05 < out.metrics["sampler_gap"] < 0.07


def test_rollouts_are_scored_at_their_own_temperature():
    model, data = models.build(), alone.FIXTURE
    rollouts, (logps, truth) = ph.Rollouts(**data, temperature=0.7), alone.update(model, data, 0.7)
    for options in {}, {"temperature": 0.7}:
        torch.testing.assert_close(
            ph.score(model, rollouts, **options)[0].logp.cpu(), logps[0].float()
        )
        ph.forward_backward(model, rollouts, ph.objectives.dapo(), **options)
        models.assert_same(alone.taken(model), truth, 1e-5)
    with pytest.raises(ValueError, match=r"temperature is 1.0, but .* sampled at 0.7"):
        ph.forward_backward(model, rollouts, ph.objectives.dapo(), temperature=1.0)


def test_a_sum_of_slices_is_the_whole():
    weights = torch.tensor([1.0, 2.0], requires_grad=True)
    whole = ph.Rollouts(
        **PAIR, support=[[[7], [8, 3], [2]], [[9], [2]]], groups=[4, 9], episodes=[3, 3],
        truncated=[False, True], temperature=0.7, extras={"weights": weights},
    )  # fmt: skip
    for both in whole[:1] + whole[1:], sum(whole), whole[:0] + whole + whole[:0]:
        assert contents(both) == contents(whole)
        assert (both.groups, both.episodes) == ((4, 9), (3, 3))
        assert torch.arange(5)[list(both.episodes)].tolist() == [3, 3]  # as advantages are dealt
        assert (both.truncated, both.temperature) == ((False, True), 0.7)
        assert both.completion_ids == ([7, 8, 2], [9, 2])
        (grad,) = torch.autograd.grad(both._table.extras["weights"].sum(), weights, None, True)
        assert grad.tolist() == [3, 2]


def test_a_sum_spells_out_a_mask_or_weights_that_one_side_lacks():
    plain = ph.Rollouts(**PAIR)
    both = plain[0] + dataclasses.replace(plain[1], mask=[[0, 1]], policy_weights=[0.5])
    assert contents(both)[1]["mask"] == [1, 1, 1, 0, 1]
    assert contents(both)[1]["policy_weights"] == [1, 1, 1, 0.5, 0.5]


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ({"episodes": [0, 1]}, {}, "on the left of . have episodes"),
        ({}, {"extras": {"value": [1, 2]}}, r"on the right of . have extras\['value'\]"),
        ({"temperature": 0.7}, {}, "one temperature"),
        ({"groups": [0, 1]}, {"groups": [1, 0]}, "group 0 has one prompt on the left"),
    ],
)
def test_rollouts_that_do_not_fit_together_are_not_added(left, right, message):
    with pytest.raises(ValueError, match=message):
        ph.Rollouts(**PAIR, **left) + ph.Rollouts(**PAIR, **right)
