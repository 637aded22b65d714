"""An objective that sums over `extra_ids` counts each id once, however a server lists them."""

import pytest
import torch

import policyhead as ph
from tests.support.helpers import assert_values

OTHER = torch.tensor([0.1, 0.35, 0.2, 0.05, 0.3], dtype=torch.float64)  # a teacher or a sampler
LISTED, REST, TARGET = [0, 1, 4], [2, 3], 1
# Ids, and the columns whose value is unknown.
LISTS = {
    "each once": ([1, 4, 0], {}),
    "the drawn id first": ([1, 1, 4, 0], {}),
    "apart, with padding": ([4, 0, -1, 1, 4, -1, 0, 4], {}),
    "unknown at first": ([1, 4, 0, 1, 4, 0], {0: torch.nan, 1: -9999, 2: -torch.inf}),
}


def reverse_kl(p):
    p, q = (torch.cat([0.999 * x[LISTED], 0.999 * x[REST].sum()[None] + 0.001]) for x in (p, OTHER))
    return (p * (p / q).log()).sum()


def centred_score(p):
    """The ids that are not listed share one ratio. Only that of id 0 is out of bounds."""
    ratio = (p / OTHER).detach()
    ratio[REST] = (p[REST].sum() / OTHER[REST].sum()).detach()
    kept = (ratio >= 0.5) & (ratio <= 2)
    assert kept.tolist() == [False, True, True, True, True]
    return -(ratio[TARGET] * p[TARGET].log() - (p.detach() * kept * p.log()).sum())


@pytest.mark.parametrize("listing", LISTS)
@pytest.mark.parametrize(
    ("objective", "whose", "formula"),
    [
        (ph.objectives.distill_top_k(), "teacher", reverse_kl),
        (ph.objectives.score_centering(high=2), "sampler", centred_score),
    ],
)
def test_an_id_that_repeats_counts_once(objective, whose, formula, listing):
    logits = torch.tensor([[0.3, 0.25, 0.1, 0.15, 0.2]]).double().log().requires_grad_()
    ids, values = torch.tensor([LISTS[listing][0]]), OTHER.log()[LISTS[listing][0]]
    for column, unknown in LISTS[listing][1].items():
        values[column] = unknown
    batch = ph.Batch(
        targets=torch.tensor([TARGET]), mask=None, advantages=torch.ones(1), weights=torch.ones(1),
        sampler_logp=OTHER[[TARGET]].log(), extra_ids=ids,
        extras={f"{whose}_top_logp": values[None]},
    )  # fmt: skip
    out = ph.policy_loss(ph.token_logprobs(logits, batch.targets, extra_ids=ids), batch, objective)
    truth = formula(logits[0].softmax(0))
    assert_values(out.metrics[f"{whose}_mass"], 0.75)
    assert_values(*(torch.autograd.grad(loss, logits)[0] for loss in (out.loss, truth)))
    if whose == "teacher":  # score centering leaves out a term that has no gradient
        assert_values(out.loss, truth)


@pytest.mark.parametrize("junk", [torch.inf, 1e39, 100])
@pytest.mark.parametrize(
    ("objective", "key"),
    [
        (ph.objectives.distill_top_k(), "teacher_top_logp"),
        (ph.objectives.score_centering(), "sampler_top_logp"),
    ],
)
def test_a_probability_that_is_not_finite_raises_unless_it_is_ignored(objective, key, junk):
    hidden, weight = torch.ones(2, 1), torch.zeros(5, 1, requires_grad=True)

    def gradient(filler, ids, mask):
        batch = ph.Batch(
            targets=torch.tensor([1, 1]), mask=torch.tensor(mask), advantages=torch.ones(2),
            weights=torch.ones(2), sampler_logp=-torch.ones(2), extra_ids=torch.tensor(ids),
            extras={key: torch.tensor([[-1, -2], [-1, filler]], dtype=torch.float64)},
        )  # fmt: skip
        loss = ph.linear_policy_loss(hidden, weight, batch, objective).loss
        return torch.autograd.grad(loss, weight)[0]

    for ignored in ([[1, 2], [1, -1]], [1, 1]), ([[1, 2], [1, 2]], [1, 0]):
        assert torch.equal(gradient(junk, *ignored), gradient(-3, *ignored))
    with pytest.raises(ValueError, match=rf"{key}'\] must hold log-probabilities.*\(1,\)"):
        gradient(junk, [[1, 2], [1, 2]], [1, 1])
