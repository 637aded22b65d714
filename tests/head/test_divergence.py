"""The divergence from a teacher and a head's top k, against float64."""

import dataclasses
import math
import re

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from policyhead._runtime import measure
from tests.head.test_schedules import Matmuls
from tests.support import reference
from tests.support.helpers import DTYPES, Place, Problem, assert_grads, assert_values

pytestmark = pytest.mark.usefixtures("small_chunks")
KINDS = [{"kind": "reverse_kl"}, {"kind": "forward_kl"}, {"kind": "jsd", "beta": 0.3}]
every_kind = pytest.mark.parametrize("how", KINDS, ids=lambda how: how["kind"])
CPU = Place("torch", torch.device("cpu"))


def pair_of(place, dtype=torch.float32, shape=(2, 5), V=130, **options):
    student = Problem.random(place, dtype, shape, H=16, V=V, **options)
    return student, Problem.random(place, dtype, shape, H=24, V=V, bias=student.bias is not None)


def as_teacher(problem):
    return ph.Teacher(problem.hidden, problem.head)


def logits(problem, temperature=1.0):
    """Final logits in float64, and the twins of the problem's leaves."""
    twins = [reference.wide(x) for x in (problem.hidden, problem.weight, problem.bias)]
    z = reference.logits(*twins, **problem.options)
    banned = z == -torch.inf
    temperature = temperature[..., None] if torch.is_tensor(temperature) else temperature
    z = (z.masked_fill(banned, 0) / temperature).masked_fill(banned, -torch.inf)
    inputs = (problem.hidden, problem.weight, problem.bias)
    return z, [
        twin for twin, x in zip(twins, inputs, strict=True) if x is not None and x.requires_grad
    ]


def exact(student, teacher, how, temperature=1.0):
    z, twins = logits(student, temperature)
    values = reference.divergence(z, logits(teacher, temperature)[0].detach(), **how)
    return values.where(student.mask, 0), twins


def ours(place, student, teacher, how, **options):
    options = {"mask": student.mask, "compute": place.compute()} | options
    return ph.linear_divergence(student.hidden, student.head, as_teacher(teacher), **how, **options)


def check(place, student, teacher, how, temperature=1.0, dtype=None, **options):
    found = ours(place, student, teacher, how, temperature=temperature, **options)
    (truth, twins), upstream = exact(student, teacher, how, temperature), student.noise()
    upstream[0, :2] = 0
    assert_values(found, truth)
    grads = torch.autograd.grad(found, student.leaves, upstream.to(found.dtype))
    assert [x.dtype for x in grads] == [x.dtype for x in student.leaves]
    assert_grads(grads, torch.autograd.grad(truth, twins, upstream.double()), dtype)
    return found, truth


def policy_loss(place, student, teacher, objective, compute=None, **fields):
    batch = student.batch(objective.reduction, teacher=as_teacher(teacher), **fields)
    compute = compute or place.compute()
    return batch, ph.linear_policy_loss(
        student.hidden, student.head, batch, objective, compute=compute
    )


@every_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_model_has_its_own_width_bias_scale_cap_and_padding(place, dtype, how):
    student, _ = pair_of(place, dtype, bias=True, logit_scale=1.4, softcap=5.0, vocab_size=121)
    teacher = Problem.random(
        place, dtype, (2, 5), 40, 127, True, logit_scale=0.6, softcap=3.0, vocab_size=121
    )
    check(place, student, teacher, how, temperature=0.5 + student.noise().abs())
    assert not ours(place, student, teacher, how).grad_fn.next_functions[4:]


@every_kind
@pytest.mark.parametrize("teacher_dtype", [torch.float64, torch.bfloat16], ids=str)
def test_float64(how, teacher_dtype):
    student, teacher = pair_of(CPU, torch.float64)[0], pair_of(CPU, teacher_dtype)[1]
    assert_values(*check(CPU, student, teacher, how), 1e-12)


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)], ids=str
)
def test_a_teacher_wider_than_its_student(place, dtypes):
    check(place, pair_of(place, dtypes[0])[0], pair_of(place, dtypes[1])[1], {})


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_teacher_equal_to_the_student_gives_exactly_zero(place, dtype, how):
    student, _ = pair_of(place, dtype, bias=True, softcap=7.0, logit_scale=0.9)
    found = ours(place, student, student, how, temperature=0.7)
    assert not found.any()
    assert not any(x.any() for x in torch.autograd.grad(found.sum(), student.leaves))


@every_kind
@pytest.mark.parametrize("sharpness", [1, 8], ids=["spread", "confident"])
def test_logits_within_a_hundredth_keep_their_relative_accuracy(place, how, sharpness):
    student, _ = pair_of(place, torch.bfloat16, shape=(3, 7), V=500)
    student.weight.data *= sharpness
    shifts = 0.01 * (2 * torch.rand(500, device=place.device) - 1)
    teacher = dataclasses.replace(student, bias=shifts)
    found, truth = check(place, student, teacher, how)
    assert 0 < truth.max() < 1e-4
    assert (found - truth).norm() < 2e-3 * truth.norm()


@every_kind
@pytest.mark.parametrize("shift", [-20.0, -0.2, 0.2, 5.0])
def test_models_that_differ_only_at_an_unlikely_target(place, how, shift):
    """Against that target all odds differ alike, which says nothing of the divergence."""
    student, _ = pair_of(place, V=500, bias=True)
    student.targets[:], student.bias.data[7] = 7, -8.0
    teacher = dataclasses.replace(student, bias=student.bias.detach().clone())
    teacher.bias[7] += shift
    _, out = policy_loss(place, student, teacher, objectives.distill(**how), advantages=None)
    truth = exact(student, teacher, how)[0]
    assert (out.logprobs.divergence - truth).norm() < 2e-3 * truth.norm()


@every_kind
def test_banned_ids(place, how):
    """Each model may ban what its divergence does not weigh. Id 0 sets the rows' shifts."""
    student, teacher = pair_of(place, bias=True)
    student.bias.data[:30] = teacher.bias.data[:30] = -torch.inf
    if how["kind"] != "forward_kl":
        student.bias.data[30:50] = -torch.inf
    if how["kind"] != "reverse_kl":
        teacher.bias.data[50:70] = -torch.inf
    check(place, student, teacher, how)


def test_mass_on_an_id_that_the_other_model_bans_is_an_infinite_kl(place):
    student, teacher = pair_of(place, bias=True)
    teacher.bias.data[3] = -torch.inf
    assert (ours(place, student, teacher, {})[student.mask] == torch.inf).all()
    _, out = policy_loss(place, student, teacher, objectives.with_teacher(objectives.dapo(), 0.0))
    assert all(x.isfinite().all() for x in torch.autograd.grad(out.loss, student.leaves))


@every_kind
def test_models_that_are_far_apart(place, how):
    student, teacher = pair_of(place)
    student.weight.data *= 12
    teacher.weight.data *= 12
    found, (truth, twins) = ours(place, student, teacher, how), exact(student, teacher, how)
    assert_values(found, truth, 1e-4)
    grads = torch.autograd.grad(found.sum(), student.leaves)
    for grad, expected in zip(grads, torch.autograd.grad(truth.sum(), twins), strict=True):
        # fp32 rounds logits of 100. A JSD this far out is flat, so its gradient is terms of size 1
        # that cancel.
        assert (grad - expected).norm() < 1e-4 * expected.norm() + 2e-6


def test_masked_rows_are_never_read(place):
    student, teacher = pair_of(place, torch.bfloat16)
    student.mask[0, 1:3] = False
    clean = ours(place, student, teacher, {})
    expected = torch.autograd.grad(clean.sum(), student.leaves)
    student.hidden.data[~student.mask] = teacher.hidden.data[~student.mask] = torch.nan
    dirty = ours(place, student, teacher, {})
    assert torch.equal(dirty, clean)
    assert all(map(torch.equal, torch.autograd.grad(dirty.sum(), student.leaves), expected))
    student.mask.fill_(False)
    for loss in (
        ours(place, student, teacher, {}).sum(),
        policy_loss(place, student, teacher, objectives.distill())[1].loss,
    ):
        assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, student.leaves)))


@every_kind
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_distill(place, dtype, how, schedules):
    student, teacher = pair_of(place, dtype, bias=True)
    _, out = policy_loss(place, student, teacher, objectives.distill(**how), advantages=None)
    assert schedules[0].kind == ("stored_logits" if dtype == torch.float16 else "single_pass")
    assert len(schedules[0].chunks) > 1
    values, twins = exact(student, teacher, how)
    loss = reference.token_mean(values, student.mask)
    assert_values(out.loss, loss)
    assert_values(out.metrics["divergence"], loss)
    assert_values(out.logprobs.divergence, values)
    assert_values(out.logprobs.logp, student.exact()[0])
    expected = torch.autograd.grad(64 * loss, twins)
    for _ in range(2):  # the second backward starts afresh
        assert_grads(
            torch.autograd.grad(64 * out.loss, student.leaves, retain_graph=True), expected
        )


@pytest.mark.parametrize("case", ["token", "sequence", "batch", "softcap", "support"])
def test_an_rl_objective_and_a_teacher_together(place, case, schedules):
    student, teacher = pair_of(
        place, shape=(3, 6), bias=True, softcap=4.0 if case == "softcap" else None
    )
    inner = objectives.dapo(level="sequence" if case == "sequence" else "token")
    inner = dataclasses.replace(inner, scope="batch") if case == "batch" else inner
    objective = objectives.with_entropy(objectives.with_teacher(inner, 0.4, **KINDS[2]), 0.1)
    lists = {"support": student.lists()[0]} if case == "support" else {}
    batch, out = policy_loss(place, student, teacher, objective, **lists)
    assert schedules[0].kind == ("stored_logits" if case in ("batch", "support") else "single_pass")
    (z, twins), mask = logits(student), batch.mask
    logp, entropy = reference.listed_logprobs(z, batch.targets, mask, **lists)
    drift = logp - batch.old_logp
    drift = reference.row_mean(drift, mask) if case == "sequence" else drift
    policy = reference.surrogate(drift.exp(), batch.advantages[:, None], high=0.28)
    penalty = 0.4 * reference.divergence(z, logits(teacher)[0].detach(), **KINDS[2]) - 0.1 * entropy
    loss = reference.token_mean(policy + penalty, mask)
    assert_values(out.loss, loss)
    assert_grads(torch.autograd.grad(out.loss, student.leaves), torch.autograd.grad(loss, twins))


@pytest.mark.parametrize("overlap_work", [0])
@pytest.mark.parametrize(("way", "expected"), [("loss", 4), ("frozen", 3), ("divergence", 6)])
def test_the_number_of_matmuls(way, expected):
    student, teacher = (Problem.random(CPU, shape=(4, 8), H=16, V=200) for _ in range(2))
    student.mask.fill_(True)
    student.weight.requires_grad_(way != "frozen")
    batch = student.batch(teacher=as_teacher(teacher))
    objective = objectives.with_teacher(objectives.dapo(), 0.1)
    with Matmuls() as counter:
        if way == "divergence":
            ours(CPU, student, teacher, {}).sum().backward()
        else:
            ph.linear_policy_loss(student.hidden, student.head, batch, objective).loss.backward()
    assert counter.work == expected * 32 * 16 * 200
    assert teacher.hidden.grad is teacher.weight.grad is None


@pytest.mark.parametrize("way", ["loss", "divergence", "top k"])
def test_scratch_stays_within_the_workspace(real_place, way, monkeypatch):
    """The two models' logits alone would take 12 MiB."""
    monkeypatch.undo()  # the small chunks
    student, teacher = pair_of(
        real_place, torch.bfloat16, shape=(2, 128), V=6000, bias=True, softcap=9.0
    )
    compute, batch = (
        real_place.compute(workspace_bytes=4 << 20),
        student.batch(teacher=as_teacher(teacher)),
    )

    def run():
        if way == "top k":
            return ph.linear_top_k(student.hidden, student.head, 4, compute=compute)
        if way == "divergence":
            loss = ours(real_place, student, teacher, KINDS[2], compute=compute).sum()
        else:
            objective = objectives.distill(**KINDS[2])
            loss = ph.linear_policy_loss(
                student.hidden, student.head, batch, objective, compute=compute
            ).loss
        return torch.autograd.grad(loss, student.leaves)

    if real_place.device.type == "cuda":
        run()  # cuBLAS allocates a workspace of its own, once
    peak, results = measure.peak_bytes(run, real_place.device)
    assert peak <= (4 << 20) + sum(x.nbytes for x in results) + 128 * 256


def test_the_smallest_workspace_that_is_named_works(place):
    student, teacher = pair_of(place, torch.bfloat16, shape=(1, 4), V=40, bias=True)
    with pytest.raises(ValueError, match="too small") as refusal:
        ours(place, student, teacher, {}, compute=place.compute(workspace_bytes=1))
    smallest = int(re.search(r"will do is (\d+)", str(refusal.value))[1])
    check(place, student, teacher, {}, compute=place.compute(workspace_bytes=smallest))


def test_a_tolerance_and_rounded_logits_act(place):
    student, teacher = pair_of(place, torch.bfloat16, V=600, bias=True)
    student.bias.data[40:] = teacher.bias.data[40:] = -30
    _, out = policy_loss(
        place, student, teacher, objectives.distill(), place.compute(tolerance=1e-6)
    )
    values, twins = exact(student, teacher, {})
    assert out.logprobs.dropped_share > 0
    expected = torch.autograd.grad(reference.token_mean(values, student.mask), twins)
    assert_grads(torch.autograd.grad(out.loss, student.leaves), expected)
    rounded = (logits(x)[0].bfloat16().double() for x in (student, teacher))
    found = ours(place, student, teacher, {}, compute=place.compute(round_logits=True))
    assert_values(found, reference.divergence(*rounded).where(student.mask, 0))


def test_a_teacher_that_changes_before_the_backward_raises():
    student, teacher = pair_of(CPU)
    found = ours(CPU, student, teacher, {})
    with torch.no_grad():
        teacher.weight.mul_(0.9)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        found.sum().backward()


def test_bad_arguments_are_named():
    student, teacher = pair_of(CPU)
    hidden, head, batch = student.hidden, student.head, student.batch()
    taught = dataclasses.replace(batch, teacher=as_teacher(teacher))
    for call, message in [
        (lambda: ph.Teacher(teacher.hidden, teacher.weight[:-1]), "130 ids and the teacher's 129"),
        (lambda: ph.Teacher(teacher.hidden[:1], teacher.weight), "one row for each of the student"),
        (lambda: ph.Teacher(teacher.hidden, student.weight), "for the teacher, head weight must"),
        (lambda: teacher.hidden, "teacher must be a policyhead.Teacher"),
        (lambda: objectives.distill(kind="kl"), "kind must be one of"),
        (lambda: objectives.distill(beta=0.1), "'reverse_kl' would ignore it"),
        (lambda: objectives.distill(kind="jsd", beta=1), "strictly between 0 and 1"),
        (lambda: objectives.with_teacher(objectives.distill(), 0.1), "has a teacher already"),
        (
            lambda: ph.linear_policy_loss(hidden, head, batch, objectives.distill()),
            "teacher is None",
        ),
        (lambda: ph.linear_policy_loss(hidden, head, taught, objectives.dapo()), "would ignore it"),
        (lambda: ph.policy_loss(batch.old_logp, taught, objectives.distill()), "logprobs has none"),
        (lambda: ph.linear_top_k(hidden, head, 131), "exceeds the vocabulary's 130"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ph.linear_divergence(hidden, head, call())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_top_k(place, dtype):
    problem, _ = pair_of(place, dtype, V=40, bias=True, logit_scale=0.8, vocab_size=37)
    problem.bias.data[:33] = -torch.inf
    problem.mask[0, 0] = False
    options = {"mask": problem.mask, "temperature": 0.6, "compute": place.compute()}
    ids, logp = ph.linear_top_k(problem.hidden, problem.head, 6, **options)
    truth = logits(problem, 0.6)[0].log_softmax(-1).topk(6)
    real = problem.mask[..., None] & (truth.values > -torch.inf)
    assert torch.equal(ids, truth.indices.where(real, -1))
    assert_values(logp, truth.values.where(real, -torch.inf))
    assert not logp.requires_grad


@every_kind
@pytest.mark.parametrize("k", [5, 20])
def test_distill_top_k_counts_all_other_ids_as_one(place, how, k):
    student, teacher = pair_of(place, V=20)
    student.mask[0, 0] = True
    ids, logp = ph.linear_top_k(teacher.hidden, teacher.head, k, mask=student.mask)
    if k < 20:
        ids[0, 0, 3:], logp[0, 0, 3:] = -1, place.tensor([torch.nan, 0.0])
    batch = student.batch(extra_ids=ids, extras={"teacher_top_logp": logp})
    objective = objectives.distill_top_k(**how)
    out = ph.linear_policy_loss(
        student.hidden, student.head, batch, objective, compute=place.compute()
    )
    (z, twins), y = logits(student), logits(teacher)[0].detach()
    listed = (ids[..., None] == torch.arange(20, device=ids.device)).any(-2) | ~batch.mask[
        ..., None
    ]

    def lumped(x):
        rest = 0.999 * (x.softmax(-1) * ~listed).sum(-1, keepdim=True) + 0.001
        kept = x.log_softmax(-1) + math.log(0.999)
        return torch.cat([kept.masked_fill(~listed, -torch.inf), rest.log()], -1)

    loss = reference.token_mean(reference.divergence(lumped(z), lumped(y), **how), batch.mask)
    assert_values(out.loss, loss)
    assert_grads(torch.autograd.grad(out.loss, student.leaves), torch.autograd.grad(loss, twins))
    whole = reference.token_mean(reference.divergence(z, y, **how), batch.mask)
    assert (abs(out.loss - 0.999 * whole) < 1e-5) if k == 20 else (out.loss < whole)


@every_kind
@pytest.mark.parametrize("confident", ["student", "teacher"])
def test_distill_top_k_where_next_to_no_mass_is_left(how, confident):
    pair = dict(zip(("student", "teacher"), pair_of(CPU, shape=(1, 6), bias=True), strict=True))
    pair[confident].bias.data[:2] += 19
    (student, teacher), ids = pair.values(), torch.arange(5).expand(1, 6, 5)
    (z, twins), log_q = logits(student), logits(teacher)[0].detach().log_softmax(-1)
    batch = student.batch(extra_ids=ids, extras={"teacher_top_logp": log_q[..., :5].float()})
    objective = objectives.distill_top_k(**how)
    loss = ph.linear_policy_loss(student.hidden, student.head, batch, objective).loss
    lumped = (
        torch.cat([0.999 * p[..., :5], 0.999 * p[..., 5:].sum(-1, keepdim=True) + 0.001], -1).log()
        for p in (z.softmax(-1), log_q.exp())
    )
    truth = reference.token_mean(reference.divergence(*lumped, **how), batch.mask)
    assert abs(loss / truth - 1) < 1e-3
    found, expected = (
        torch.autograd.grad(loss, student.weight),
        torch.autograd.grad(truth, twins[1]),
    )
    # fp32 spaces logits of 20 by 2e-6. This allows three such steps, in a remainder of 1e-3.
    assert (found[0] - expected[0]).norm() < 6e-3 * expected[0].norm()
    with pytest.raises(ValueError, match="cannot go with a support"):
        ph.linear_policy_loss(
            student.hidden,
            student.head,
            dataclasses.replace(batch, support=student.lists()[0]),
            objective,
        )


def test_a_teacher_that_was_made_under_inference_mode():
    student, teacher = pair_of(CPU, bias=True)
    with torch.inference_mode():
        copies = {name: getattr(teacher, name).clone() for name in ("hidden", "weight", "bias")}
    made, (values, twins) = dataclasses.replace(teacher, **copies), exact(student, teacher, {})
    expected = torch.autograd.grad(reference.token_mean(values, student.mask), twins)
    for loss in (
        reference.token_mean(ours(CPU, student, made, {}), student.mask),
        policy_loss(CPU, student, made, objectives.distill())[1].loss,
    ):
        assert_grads(torch.autograd.grad(loss, student.leaves), expected)


def test_the_dropped_share_is_reported_beside_gathered_ids():
    student, teacher = pair_of(CPU, V=600, bias=True)
    student.bias.data[40:] = teacher.bias.data[40:] = -30
    compute, extra_ids = ph.Compute(tolerance=1e-6), student.lists()[1]
    _, out = policy_loss(CPU, student, teacher, objectives.distill(), compute, extra_ids=extra_ids)
    out.loss.backward()
    assert 0 < out.logprobs.dropped_share <= 1e-6
