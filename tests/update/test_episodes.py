"""The rollouts of an episode count as one sequence, however the step is cut."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import policyhead as ph
from policyhead import objectives
from tests.support import alone, models
from tests.support.models import assert_same
from tests.support.ranks import on_both_ranks

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:policyhead")

# Episode, prompt, completion and advantage. Later prompts leave out a part of the earlier turns.
TURNS = [
    (70, [5, 6], [30, 31, 11, 2], 1.0),
    (-3, [5, 6], [32, 12, 2], -2.0),
    (8, [7], [33, 13, 2], 0.0),  # a tie
    (70, [5, 6, 11, 2, 20], [34, 14, 2], 1.0),
    (41, [5, 6], [35, 2], 0.5),
    (-3, [5, 6, 12, 2, 21], [36, 37, 15, 2], 0.0),  # no tie, under sequence scope
    (8, [7, 13, 2, 22], [38, 39, 2], 0.0),
    (70, [5, 6, 11, 2, 20, 14, 2, 23], [16, 2], 1.0),
    (9, [7], [], 1.0),
]
NAMES = "episodes", "prompt_ids", "completion_ids", "advantages"
DATA = dict(zip(NAMES, map(list, zip(*TURNS, strict=True)), strict=True))
DATA["groups"] = [prompt[0] for prompt in DATA["prompt_ids"]]
DATA["mask"] = [[int(token != 31) for token in ids] for ids in DATA["completion_ids"]]
EPISODES = 5


def clipped(log_ratio, advantages):
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def mean(values):
    return values.sum() / max(len(values), 1)


def by_prompt(episodes):
    groups = [[episodes[x] for x in members] for members in ((70, -3, 41), (8, 9))]
    return sum(torch.cat([clipped(*x) for x in group]).mean() for group in groups) / 2


def in_order(tokens):
    """A token's loss grows with its place in its sequence."""
    one_by_one = torch.arange(len(tokens.logp), device=tokens.logp.device).to(tokens.logp)
    place = one_by_one - tokens.sequence_mean(one_by_one)
    return place.exp2() * (tokens.logp - tokens.old_logp).exp()


def over_episodes(loss):
    return lambda episodes: sum(loss(*x) for x in episodes.values()) / EPISODES


GSPO = objectives.gspo(clip_low=0.2, clip_high=0.2)
# Each formula takes, for each episode, the log-ratios and advantages of its live tokens.
FORMULAS = {
    "grpo": (objectives.grpo(), over_episodes(lambda x, a: mean(clipped(x, a)))),
    "gspo": (GSPO, over_episodes(lambda x, a: mean(clipped(mean(x), a)))),
    "dr_grpo": (objectives.dr_grpo(), over_episodes(lambda x, a: clipped(x, a).sum() / 8)),
    "summed": (
        dataclasses.replace(GSPO, reduction="sequence_sum"),
        over_episodes(lambda x, a: clipped(mean(x), a).sum()),
    ),
    "by prompt": (dataclasses.replace(objectives.grpo(), reduction="prompt_mean"), by_prompt),
    "batch scope": (
        dataclasses.replace(GSPO, scope="batch"),
        over_episodes(lambda x, a: mean(clipped(mean(x), a))),
    ),
    "order": (
        ph.Objective(in_order, reduction="sequence_sum", scope="sequence"),
        over_episodes(
            lambda x, a: ((torch.arange(len(x)) - (len(x) - 1) / 2).exp2() * x.exp()).sum()
        ),
    ),
}


def build():
    return models.build("llama", "cpu")


@pytest.fixture(scope="module")
def model():
    return build()


def truth(model, name):
    """The rollouts with an `old_logp`, and the formula's loss and gradients."""
    generator, logps = torch.Generator().manual_seed(0), alone.logps(model, DATA)
    old = [x.detach() + 0.15 * torch.randn(len(x), generator=generator) for x in logps]
    turns = {}
    for i, live in enumerate(alone.masks(DATA)):
        ratio = (logps[i] - old[i])[live]
        turn = torch.stack([ratio, torch.full_like(ratio, DATA["advantages"][i])])
        turns.setdefault(DATA["episodes"][i], []).append(turn)
    loss = FORMULAS[name][1]({episode: torch.cat(x, 1) for episode, x in turns.items()})
    loss.backward()
    return ph.Rollouts(**DATA, old_logp=old), float(loss.detach()), alone.taken(model)


def check(model, name, chosen=slice(None), **options):
    rollouts, loss, grads = truth(model, name)
    options["max_length"] = 8 if name == "dr_grpo" else None
    out = ph.forward_backward(model, rollouts[chosen], FORMULAS[name][0], **options)
    assert_same(alone.taken(model), grads, 1e-5)
    assert float(out.loss) == pytest.approx(loss, rel=1e-5)
    return out


def numbers(out):
    return {name: float(x) for name, x in out.metrics.items()}


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("max_tokens", [None, 1])
def test_a_loss_is_its_formula_over_episodes(model, name, max_tokens):
    check(model, name, packing=ph.Packing(max_tokens=max_tokens))


@pytest.mark.parametrize("objective", [objectives.grpo(), objectives.gspo()])
def test_turns_get_the_gradient_of_one_rollout_with_a_mask(model, objective):
    other = {"prompt_ids": [[5]], "completion_ids": [[15, 2]], "advantages": [-1.0]}
    masked = ph.Rollouts(**other) + ph.Rollouts(
        prompt_ids=[[5]], completion_ids=[[11, 12, 9, 13, 14]], mask=[[1, 1, 0, 1, 1]],
        advantages=[1.0],
    )  # fmt: skip
    turns = ph.Rollouts(**other, episodes=[0]) + ph.Rollouts(
        prompt_ids=[[5], [5, 11, 12, 9]], completion_ids=[[11, 12], [13, 14]], episodes=[1, 1],
        advantages=[1.0, 1.0],
    )  # fmt: skip
    data = {"prompt_ids": [[5]] * 2, "completion_ids": [[15, 2], [11, 12, 9, 13, 14]]}
    first, second = alone.logps(model, data)
    ((first.mean() - second[[0, 1, 3, 4]].mean()) / 2).backward()
    expected = alone.taken(model)
    for rollouts in masked, turns:
        assert ph.forward_backward(model, rollouts, objective).work.run == 6
        assert_same(alone.taken(model), expected, 1e-5)


@pytest.mark.parametrize(("name", "trained"), [("grpo", 17), ("gspo", 23)])
def test_a_turn_with_no_advantage_is_a_tie_only_under_token_scope(model, name, trained):
    out = check(model, name, packing=ph.Packing(ties="skip"))
    skipped = [i for i, x in enumerate(out.logprobs) if x is None]
    assert skipped == ([2, 5, 6] if name == "grpo" else [2, 6])
    assert out.work.run == out.work.backpropagated == trained


def test_skipped_ties_stay_out_of_a_previewed_steps_metrics(model):
    whole, cut = (
        check(model, "gspo", packing=ph.Packing(ties="skip", max_tokens=x)) for x in (None, 1)
    )
    assert numbers(cut) == pytest.approx(numbers(whole), rel=1e-5)


@pytest.mark.parametrize("max_tokens", [None, 1])
def test_scored_ties_have_the_metrics_of_their_whole_episodes(model, max_tokens):
    def with_totals(tokens):
        total = tokens.sequence_sum(tokens.logp)
        return ph.Terms(-tokens.advantages * total, metrics={"total": total})

    objective = dataclasses.replace(GSPO, fn=with_totals)
    rollouts = truth(model, "gspo")[0]
    # In the second step the only episode that is trained has one turn, so nothing is previewed.
    for step in rollouts, rollouts[[2, 4, 6]]:
        trained, scored = (
            ph.forward_backward(model, step, objective, packing=packing)
            for packing in (ph.Packing(ties="train"), ph.Packing(max_tokens=max_tokens))
        )
        assert numbers(scored) == pytest.approx(numbers(trained), rel=1e-5)
        assert scored.work.backpropagated < scored.work.run
    model.zero_grad()


def test_only_a_step_that_splits_an_episode_is_previewed():
    rollouts = ph.Rollouts(
        prompt_ids=[[5], [5, 11], [6], [6, 12]], completion_ids=[[30, 11, 2], [13, 2]] * 2,
        advantages=[1.0] * 4, episodes=[0, 0, 1, 1],
    )  # fmt: skip
    whole, split = (rollouts.work(GSPO, packing=ph.Packing(max_tokens=x)) for x in (5, 3))
    assert (whole.passes, whole.run, whole.backpropagated) == (2, 10, 10)
    assert (split.passes, split.run, split.backpropagated) == (8, 24, 12)
    assert rollouts.work(objectives.grpo(), packing=ph.Packing(max_tokens=3)).run == 12


def test_turns_that_a_loss_joins_share_no_dropout():
    model, rollouts = models.build("phi", "cpu", resid_pdrop=0.2).train(), ph.Rollouts(**DATA)
    assert ph.forward_backward(model, rollouts, objectives.grpo()).work.backpropagated == 17
    with pytest.warns(UserWarning, match="joins the turns of an episode"):
        work = ph.forward_backward(model, rollouts, GSPO).work
    assert work.backpropagated >= sum(
        len(TURNS[i][1] + TURNS[i][2]) - 1 for i in (0, 1, 3, 4, 5, 7)
    )


def test_an_episode_in_two_groups_is_refused(model):
    rollouts = ph.Rollouts(**DATA | {"groups": range(len(TURNS))})
    with pytest.raises(ValueError, match=r"rollout \d: .* another turn of its episode"):
        ph.forward_backward(model, rollouts, FORMULAS["by prompt"][0])


@on_both_ranks
def test_an_episodes_turns_may_come_from_several_ranks():
    model, mine = build(), slice(dist.get_rank(), None, 2)
    for name in FORMULAS:
        alone_here = check(model, name, group="local")
        for packing in ph.Packing(), ph.Packing(max_tokens=9):
            out = check(model, name, mine, group=dist.group.WORLD, packing=packing)
            assert numbers(out) == pytest.approx(numbers(alone_here), rel=1e-5)
    rollouts = ph.Rollouts(**DATA | {"episodes": [DATA["episodes"], None][dist.get_rank()]})
    with pytest.raises(ValueError, match="must have the same fields"):
        ph.forward_backward(model, rollouts, GSPO, group=dist.group.WORLD)
