"""`forward_backward(teacher=...)` gives what each rollout gives alone, through both models."""

import copy
import dataclasses

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from tests.support import alone, models, reference
from tests.support.helpers import assert_values
from tests.support.models import assert_same

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:policyhead")
DATA = alone.random_rollouts(2, count=12)
SMALL = ph.Packing(max_tokens=20)


def divergences(student, teacher, data, temperature=1.0, **how):
    with torch.no_grad():
        taught = list(alone.distributions(teacher, data, temperature))
    each = zip(
        alone.distributions(student, data, temperature), taught, alone.masks(data), strict=True
    )
    return [reference.divergence(p, q, **how) * mask for p, q, mask in each]


def distilled(student, teacher, data, **options):
    values = divergences(student, teacher, data, **options)
    return torch.cat(values).sum() / torch.cat(alone.masks(data)).sum()


@pytest.fixture(scope="module")
def teacher():
    return models.build(
        "gemma2", hidden_size=24, attn_logit_softcapping=None, num_hidden_layers=2
    ).eval()


@pytest.fixture
def student():
    return models.build("phi")


@pytest.mark.parametrize("how", [{}, {"kind": "jsd", "beta": 0.2}], ids=["KL", "JSD"])
def test_both_models_run_the_same_trees(student, teacher, how):
    values = divergences(student, teacher, DATA, 0.8, **how)
    loss = distilled(student, teacher, DATA, temperature=0.8, **how)
    loss.backward()
    truth, rollouts = alone.taken(student), ph.Rollouts(**DATA | {"advantages": None})
    options = {"teacher": teacher, "temperature": 0.8, "packing": SMALL}
    for _ in range(2):  # the first call also tries the models out
        student.zero_grad()
        with alone.watching(student) as learnt, alone.watching(teacher) as taught:
            out = ph.forward_backward(student, rollouts, objectives.distill(**how), **options)
    assert_values(out.loss, loss)
    assert_same(alone.taken(student), truth)
    for found, expected in zip(out.logprobs, values, strict=True):
        assert_values(found.divergence, expected)
    assert taught == [(tokens, False) for tokens, _ in learnt]
    assert (out.work.layout, out.work.run) == ("tree", sum(tokens for tokens, _ in learnt))
    assert all(p.grad is None for p in teacher.parameters())


@pytest.mark.parametrize(("coef", "scope"), [(0.3, "token"), (0.3, "batch"), (0.0, "token")])
def test_with_an_rl_objective(student, teacher, coef, scope):
    divergence = distilled(student, teacher, DATA)
    (alone.reinforce(alone.logps(student, DATA), DATA) + coef * divergence).backward()
    truth = alone.taken(student)
    objective = objectives.with_teacher(dataclasses.replace(objectives.dapo(), scope=scope), coef)
    out = ph.forward_backward(
        student, ph.Rollouts(**DATA), objective, teacher=teacher, packing=SMALL
    )
    assert_same(alone.taken(student), truth)
    assert_values(out.metrics["divergence"], divergence)
    assert ("Ties scored" in out.work.reason) == (coef == 0)


def test_a_teacher_that_cannot_take_a_tree_holds_the_student_to_rows(student):
    teacher = models.build("bloom").eval()
    distilled(student, teacher, DATA).backward()
    truth = alone.taken(student)
    with pytest.warns(UserWarning, match="not as a prefix tree"):
        out = ph.forward_backward(
            student, ph.Rollouts(**DATA), objectives.distill(), teacher=teacher
        )
    assert_same(alone.taken(student), truth)
    assert out.work.layout == "rows"
    assert "for its teacher" in out.work.reason


def test_no_rollouts_give_zero_gradients(student, teacher):
    rollouts = ph.Rollouts(prompt_ids=[], completion_ids=[])
    assert ph.forward_backward(student, rollouts, objectives.distill(), teacher=teacher).loss == 0
    assert not student.lm_head.weight.grad.any()


def test_a_wrong_teacher_raises_before_any_gradient(student, teacher):
    for objective, other, message in [
        (objectives.distill(), None, "teacher is None"),
        (objectives.dapo(), teacher, "would ignore it"),
        (objectives.distill(), teacher.lm_head, "teacher must be a Hugging Face causal model"),
        (objectives.distill(), models.build(vocab_size=70), "67 ids and the teacher's 70"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ph.forward_backward(student, ph.Rollouts(**DATA), objective, teacher=other)
    assert all(p.grad is None for p in student.parameters())


def test_a_teacher_runs_in_eval_mode_whatever_mode_it_is_left_in():
    student = models.build(attention_dropout=0.3).eval()
    teacher = copy.deepcopy(student).train()
    rollouts = ph.Rollouts(**DATA | {"advantages": None})
    out = ph.forward_backward(student, rollouts, objectives.distill(), teacher=teacher)
    assert (float(out.loss), out.work.layout) == (0, "tree")
    assert all(module.training for module in teacher.modules())
