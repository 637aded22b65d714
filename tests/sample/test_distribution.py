"""The draws follow transformers' own warpers, and an update on them is on-policy."""

import dataclasses

import pytest
import torch

import policyhead as ph
from tests.sample.common import TORCH, both_paths, quiet, sample, tiny, transformers
from tests.support import alone, growing
from tests.support.marks import cases
from tests.support.models import assert_same

pytestmark = quiet
ALL = {"temperature": 1.4, "top_k": 30, "top_p": 0.8, "min_p": 0.1}
SETTINGS = {
    "plain": {},
    "temperature": {"temperature": 0.6},
    "top-k": {"top_k": 5},
    "top-p": {"top_p": 0.7, "temperature": 0.8},
    "min-p": {"min_p": 0.2, "temperature": 1.3},
    "all": ALL,
}


def warped(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Log-probabilities, for `[rows, vocabulary]` logits."""
    warpers = [
        (transformers.TemperatureLogitsWarper, temperature),
        (transformers.TopKLogitsWarper, top_k),
        (transformers.TopPLogitsWarper, top_p),
        (transformers.MinPLogitsWarper, min_p),
    ]
    for kind, value in warpers:
        logits = logits if value is None else kind(value)(None, logits)
    return logits.log_softmax(1)


def assert_drawn_from(tokens, p):
    """By Pearson's test at a level of 1e-4. Outcomes that are expected under 5 times are pooled."""
    counts, expected = torch.bincount(tokens, minlength=len(p)).double(), p * len(tokens)
    assert not counts[p == 0].any()
    rare = expected < 5
    counts, expected = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    statistic = ((counts - expected).square() / expected)[expected > 0].sum()
    freedom = (expected > 0).sum().double() - 1
    assert freedom >= 3
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-4


@cases(
    "settings, vocabulary",
    {name: (x, 67) for name, x in SETTINGS.items()} | {"several chunks": ({"top_p": 0.6}, 2500)},
)
def test_first_tokens_follow_the_distribution(settings, vocabulary):
    model = tiny(num_hidden_layers=1, vocab_size=vocabulary)
    rollouts = sample(model, [[5, 6]], n=3000, max_new_tokens=1, **settings)
    (expected,) = warped(growing.next_logits(model, [5, 6])[None], **settings)
    tokens = torch.tensor(rollouts.completion_ids)[:, 0]
    assert_drawn_from(tokens, expected.exp())
    if vocabulary > 1024:  # a fault in choosing the chunk would hide among the pooled tokens
        bins = torch.arange(vocabulary) // 250
        assert_drawn_from(bins[tokens], torch.bincount(bins, expected.exp()))


def test_a_completions_tokens_are_drawn_independently():
    model = tiny(num_hidden_layers=1, vocab_size=8)
    rollouts = sample(model, [[5, 6]], n=3000, max_new_tokens=2)
    first = growing.next_logits(model, [5, 6]).softmax(0)
    second = torch.stack([growing.next_logits(model, [5, 6, x]) for x in range(8)]).softmax(1)
    pairs = torch.tensor([8 * a + b for a, b in rollouts.completion_ids])
    assert_drawn_from(pairs, (first[:, None] * second).flatten())


@both_paths
@cases("settings", SETTINGS)
def test_the_support_is_the_kept_set_and_the_update_is_on_policy(family, settings):
    model = tiny(family, num_hidden_layers=1)
    rollouts = sample(model, growing.PROMPTS[:3], n=2, max_new_tokens=[3, 1, 4], **settings)
    advantages = [1.0, -0.5, 0.3, 2.0, -1.0, 0.7]
    data = {x: getattr(rollouts, x) for x in ("prompt_ids", "completion_ids")}
    tables = [warped(x, **settings) for x in alone.distributions(model, data)]
    if settings.keys() <= {"temperature"}:
        assert rollouts.support is None
    else:
        kept = [[row.isfinite().nonzero()[:, 0].tolist() for row in x] for x in tables]
        assert [x.tolist() for x in rollouts.support] == kept
    logps = [x[range(len(x)), ids] for x, ids in zip(tables, data["completion_ids"], strict=True)]
    exact = torch.cat(logps).detach()
    torch.testing.assert_close(growing.flat(rollouts.sampler_logp), exact, atol=1e-5, rtol=0)
    alone.reinforce(logps, data | {"advantages": advantages}).backward()
    truth = alone.taken(model)
    rollouts = dataclasses.replace(rollouts, advantages=advantages, old_logp=rollouts.sampler_logp)
    out = ph.forward_backward(model, rollouts, ph.objectives.dapo(), compute=TORCH)
    torch.testing.assert_close(growing.flat(x.logp for x in out.logprobs), exact, atol=1e-5, rtol=0)
    assert_same(alone.taken(model), truth)


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1.0}])
def test_the_narrowest_cut_is_greedy(settings):
    model = tiny(num_hidden_layers=1)
    rollouts = sample(model, **settings)
    assert rollouts.completion_ids == sample(model, temperature=0).completion_ids
    assert not growing.flat(rollouts.sampler_logp).any()


def test_settings_that_keep_every_token_change_nothing():
    model = tiny(num_hidden_layers=1)
    rollouts = sample(model, top_k=0, top_p=1.0, min_p=0.0)
    assert rollouts.support is None
    assert rollouts.completion_ids == sample(model).completion_ids
    assert rollouts.completion_ids == sample(model, top_k=1000).completion_ids
