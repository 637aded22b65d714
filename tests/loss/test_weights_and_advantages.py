"""`loss_weights`, `Metrics` and `advantages` on hand-worked inputs."""

import statistics

import numpy as np
import pytest
import torch

import policyhead as ph
from policyhead import advantages
from tests.support.helpers import assert_values

NAN = torch.nan
# One packed row: a sequence of two live tokens, an empty one, one of one, and padding.
MASK, IDS = torch.tensor([[0, 1, 1, 0, 1, 0]]), torch.tensor([[0, 0, 0, 1, 2, -1]])


@pytest.mark.parametrize(
    ("reduction", "options", "long", "short"),
    [
        ("token_mean", {}, 1 / 3, 1 / 3),
        ("token_mean", {"denominator": torch.tensor(10)}, 1 / 10, 1 / 10),
        ("sequence_mean", {}, 1 / 6, 1 / 3),
        ("sequence_mean", {"num_sequences": [5, 0]}, 1 / 10, 1 / 5),
        ("sequence_mean", {"denominator": 8}, 1 / 16, 1 / 8),
        ("fixed_length", {"max_length": 4}, 1 / 12, 1 / 12),
        ("sequence_sum", {}, 1 / 3, 1 / 3),
        ("prompt_mean", {"prompt_ids": [torch.tensor([9, 4, 4]), None]}, 1 / 4, 1 / 2),
        ("microbatch_mean", {}, 1 / 3, 1 / 3),
        ("sum", {}, 1, 1),
    ],
)
def test_an_empty_completion_counts_and_a_dummy_does_not(reduction, options, long, short):
    seq_ids = [IDS, torch.full_like(IDS, -1)]
    real, dummy = ph.loss_weights([MASK, 0 * MASK], reduction, seq_ids=seq_ids, **options)
    assert_values(real, [[0, long, long, 0, short, 0]], 1e-7)
    assert not dummy.any()


def test_an_empty_row_counts_and_a_count_of_zero_gives_zeros():
    assert_values(ph.loss_weights(torch.tensor([[1, 1], [0, 0]]), "sequence_mean")[0], [0.25] * 2)
    assert not ph.loss_weights(0 * MASK, "token_mean", denominator=0).any()


@pytest.mark.parametrize(
    ("mask", "reduction", "options", "message"),
    [
        (MASK, "mean", {}, "reduction must be one of"),
        (MASK, "fixed_length", {}, "needs max_length"),
        (MASK, "prompt_mean", {}, "needs prompt_ids"),
        (MASK, "token_mean", {"max_length": 4}, "would ignore it"),
        (MASK, "token_mean", {"denominator": 0}, "denominator must be above 0"),
        (MASK[0], "sequence_mean", {}, "needs seq_ids"),
        (2 * MASK, "sum", {}, "masks must hold only 0 and 1"),
        (MASK, "sum", {"seq_ids": IDS - 1}, "seq_ids must be 0, 1, 2"),
        (MASK, "sum", {"seq_ids": IDS, "num_sequences": 2}, "num_sequences is 2"),
        ([MASK], "sum", {"seq_ids": IDS}, "seq_ids must be a list of 1"),
        (MASK, "prompt_mean", {"seq_ids": IDS, "prompt_ids": IDS[0, :2]}, "each of the 3"),
    ],
)
def test_bad_weight_arguments(mask, reduction, options, message):
    with pytest.raises(ValueError, match=message):
        ph.loss_weights(mask, reduction, **options)


def test_metrics_merge_as_sums_counts_and_extremes():
    objective = ph.Objective(
        lambda t: ph.Terms(t.logp, metrics=dict.fromkeys(["x", "x_max", "x_min"], t.logp)),
        reduction="sum",
    )

    def metrics(*values):
        ones = torch.ones(len(values))
        batch = ph.Batch(targets=ones.long(), mask=None, advantages=ones, weights=ones)
        return ph.policy_loss(torch.tensor(values), batch, objective).metrics

    merged = ph.Metrics() + metrics(-1.0) + metrics() + metrics(-2.0, -3.0, -6.0)
    assert {name: float(x) for name, x in merged.items()} == {
        "ratio": 1,
        "x": -3,
        "x_max": -1,
        "x_min": -6,
    }


@pytest.mark.parametrize(
    ("options", "top"),
    [
        ({}, 1.5),
        ({"unbiased": False}, 3**0.5),
        ({"scale": "none"}, 0.75),
        ({"scale": "batch"}, 0.75 * 8**0.5),
    ],
)
def test_group_relative(options, top):
    result = advantages.group_relative(torch.eye(1, 8)[0], 4, eps=0, **options)
    assert_values(result, [top, *[-top / 3] * 3, 0, 0, 0, 0])


def test_close_rewards_keep_their_difference():
    rewards = torch.tensor([100.01, 100, 100, 100])
    exact = rewards.tolist()
    expected = [(r - statistics.mean(exact)) / (statistics.stdev(exact) + 1e-4) for r in exact]
    assert_values(advantages.group_relative(rewards, 4), expected, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tied_rewards_give_exactly_zero(dtype):
    rewards = torch.tensor([0.7] * 7 + [0.1, 0.9, 0.3, 0, 0, 0, 0], dtype=dtype)
    for result in (
        advantages.group_relative(rewards, 7),
        advantages.group_relative(rewards, 7, scale="batch"),
        advantages.leave_one_out(rewards, 7),
        advantages.gdpo(torch.stack([rewards, 3 * rewards], 1), 7),
    ):
        assert result.dtype == dtype
        assert not result[:7].any()
        assert result[7:].all()


def test_a_nan_reward_is_left_out():
    rewards, ids = torch.tensor([1, 5, NAN, 3, NAN, NAN]), torch.tensor([8, 2, 8, 8, 2, 0])
    assert_values(
        advantages.group_relative(rewards, ids, eps=0), [-(0.5**0.5), 0, 0, 0.5**0.5, 0, 0]
    )
    assert_values(advantages.leave_one_out(rewards, list(ids)), [-2, 0, 0, 2, 0, 0])
    mask = torch.ones(3, 1)
    assert_values(
        advantages.reinforce_plus_plus(torch.tensor([0, NAN, 2]), mask).T,
        [[-(0.5**0.5), 0, 0.5**0.5]],
    )
    estimates = advantages.gae(torch.tensor([3, NAN, 2]), mask, mask, whiten=False)
    assert_values(estimates.advantages.T, [[2, 0, 1]])
    assert_values(estimates.returns.T, [[3, 1, 2]])


def test_several_rewards():
    rewards = torch.tensor([[1, 10], [0, 30], [NAN, 20], [NAN, NAN]])
    total = advantages.weighted_sum(rewards, [2, 0.1])
    assert_values(total[:3], [3, 3, 2])
    assert total[3].isnan()
    summed = [2 * 0.5**0.5 - 1, -2 * 0.5**0.5 + 1, 0]
    expected = [x / statistics.stdev(summed) for x in summed]
    assert_values(advantages.gdpo(rewards, 4, weights=[2, 1], eps=0), [*expected, 0])


@pytest.mark.parametrize(
    ("rewards", "groups", "message"),
    [
        (torch.ones(5), 2, "does not divide"),
        (torch.ones(2), "abc", "one id for each"),
        (torch.ones(2, 2), 2, r"rewards must be \[B\]"),
        (torch.tensor([1, torch.inf]), 2, "rewards must be finite"),
    ],
)
def test_bad_advantage_arguments(rewards, groups, message):
    with pytest.raises(ValueError, match=message):
        advantages.group_relative(rewards, groups)


ROWS, LIVE = [[1.0, 0.0], [0.0, 2.0], [0.5, NAN], [0.0, 0.25]], [[1, 1], [1, 0], [1, 0], [1, 1]]
CALLS = {
    "group_relative": lambda x: advantages.group_relative(x([1.0, 0, 1, 0]), 2, scale="batch"),
    "leave_one_out": lambda x: advantages.leave_one_out(x([1, 0, 1, 1]), "abab"),
    "maxrl": lambda x: advantages.maxrl(x([1, 0, 1, 1]), 2),
    "weighted_sum": lambda x: advantages.weighted_sum(x(ROWS), x([2, 1])),
    "gdpo": lambda x: advantages.gdpo(x(ROWS), 2),
    "reinforce_plus_plus": lambda x: advantages.reinforce_plus_plus(x(ROWS), x(LIVE)),
    "gae": lambda x: advantages.gae(x([1.0, 0, 1, 0]), x(ROWS), x(LIVE)).advantages,
}


@pytest.mark.parametrize("name", CALLS)
def test_advantages_take_lists_and_arrays_whatever_the_default_device(name):
    expected = CALLS[name](torch.tensor)
    assert expected.any()
    for form in list, np.float32, lambda x: list(torch.tensor(x, device="cpu")):
        with torch.device("meta"):
            torch.testing.assert_close(CALLS[name](form), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", [list, tuple, np.array])
def test_a_reward_of_none_is_as_nan(form):
    found = advantages.group_relative(form([1.0, None, 0.0, 1.0]), 4, eps=0)
    assert_values(found, [3**-0.5, 0, -2 * 3**-0.5, 3**-0.5])

    def results(missing):
        flat, rows = form([1, missing, 0, 3]), form([[1, 0], [missing, 2], [0, missing], [4, 1]])
        return [
            advantages.leave_one_out(flat, 4),
            advantages.maxrl(flat, 4),
            advantages.weighted_sum(rows),
            advantages.gdpo(rows, 4),
            advantages.reinforce_plus_plus(flat, LIVE, groups=4),
            advantages.reinforce_plus_plus(rows, LIVE),
            advantages.gae(flat, ROWS, LIVE).advantages,
            advantages.gae(rows, ROWS, LIVE).returns,
        ]

    for with_none, with_nan in zip(results(None), results(NAN), strict=True):
        assert torch.equal(with_none, with_nan.float())


@pytest.mark.parametrize("rewards", [None, "10", [1.0, "0"], [[1.0], [0.0, 1.0]], {1.0, 0.0}])
def test_rewards_that_are_not_numbers_are_named(rewards):
    with pytest.raises(TypeError, match=r"^rewards must be a tensor, or a list of numbers"):
        advantages.group_relative(rewards, 2)
