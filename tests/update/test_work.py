"""`Rollouts.work` foretells the tokens that a real step runs."""

import pytest

import policyhead as ph
from benchmarks.workloads import WORKLOADS, Workload
from policyhead import objectives
from tests.support import alone, manual, models

DAPO = objectives.dapo()


def rollouts_of(workload, vocab, **fields):
    prompts, completions, advantages = zip(*workload.samples(vocab), strict=True)
    fields = {name: [make(ids) for ids in completions] for name, make in fields.items()}
    return ph.Rollouts(
        prompt_ids=prompts, completion_ids=completions, advantages=advantages, **fields
    )


GROUPS = Workload(3, 4, 3, 6, groups=4, group_size=2, turns=2)
CASES = {
    "groups": rollouts_of(GROUPS, models.VOCAB),
    "masked ends": rollouts_of(GROUPS, models.VOCAB, mask=lambda x: [1] * (len(x) - 1) + [0]),
    "nothing to save": rollouts_of(Workload(0, 4, 5, 5, groups=3, group_size=1), models.VOCAB),
}


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("transformers")
    model = models.build()
    # So that no test counts the trial's tokens, or those with which a GPU's budget is measured.
    for rollouts in CASES.values():
        ph.forward_backward(model, rollouts, DAPO)
    return model


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("objective", "packing"),
    [
        (DAPO, None),
        (DAPO, ph.Packing(share=False, ties="train")),
        (DAPO, ph.Packing(ties="skip", max_tokens=50)),
        (objectives.with_entropy(DAPO, 0.1), None),
        (objectives.kl_cov(), ph.Packing(max_tokens=50)),  # which runs every pass twice
    ],
)
def test_it_equals_what_the_model_is_fed(model, case, objective, packing):
    rollouts = CASES[case]
    with alone.watching(model) as fed:
        out = ph.forward_backward(model, rollouts, objective, packing=packing)
    work = rollouts.work(objective, packing=packing)
    assert work == out.work
    assert (work.run, work.passes) == (sum(tokens for tokens, _ in fed), len(fed))
    assert work.backpropagated == sum(tokens for tokens, has_graph in fed if has_graph)
    assert work.layout == ("rows" if case == "nothing to save" else "tree")


@pytest.mark.parametrize("name", WORKLOADS)
def test_it_gives_the_counts_that_the_manual_has(name):
    work, row = rollouts_of(WORKLOADS[name], 151_936).work(DAPO), manual.workloads()[name]
    assert (f"{work.run:,}", f"{work.backpropagated:,}") == (row["Run"], row["Backpropagated"])


def test_no_rollouts_are_no_work():
    work = ph.Rollouts(prompt_ids=[], completion_ids=[]).work(DAPO)
    assert (work.given, work.run, work.backpropagated, work.passes) == (0, 0, 0, 0)


def test_bad_arguments_are_named():
    rollouts = ph.Rollouts(prompt_ids=[[1]], completion_ids=[[2]])
    with pytest.raises(TypeError, match="advantages is None"):
        rollouts.work(DAPO)
    with pytest.raises(TypeError, match="objective"):
        rollouts.work(ph.Packing())
    with pytest.raises(TypeError, match="packing"):
        rollouts.work(objectives.cross_entropy(), packing=False)
