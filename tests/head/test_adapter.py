"""`Head(adapter=...)` gives what the merged weight gives in float64, and never forms it."""

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from tests.head.test_schedules import Matmuls
from tests.support import reference
from tests.support.helpers import DTYPES, GRAD_ERROR, Place, Problem, assert_values

pytestmark = pytest.mark.usefixtures("small_chunks")
CPU = Place("torch", torch.device("cpu"))


class Adapted:
    """The update is small beside the weight, as in LoRA, so rounding it in would lose it."""

    def __init__(self, place, dtype=torch.float32, trained=False, rank=3, **options):
        self.problem = problem = Problem.random(place, dtype, (4, 12), H=16, V=200, **options)
        problem.weight.requires_grad_(trained)
        self.down = (torch.randn(rank, 16) / 4).to(place.device, dtype).requires_grad_()
        self.up = (torch.randn(200, rank) * 1e-3).to(place.device, dtype).requires_grad_()
        self.head = ph.Head(
            problem.weight, bias=problem.bias, adapter=(self.down, self.up), **problem.options
        )
        self.leaves = [*problem.leaves, self.down, self.up]
        twins = [
            reference.wide(x)
            for x in (problem.hidden, problem.weight, problem.bias, self.down, self.up)
        ]
        hidden, weight, bias, down, up = twins
        self.z = reference.logits(hidden, weight + up @ down, bias, **problem.options)
        self.twins = [x for x in twins if x is not None and (trained or x is not weight)]
        problem.hidden.data[~problem.mask] = torch.nan

    def check(self, ours, exact):
        assert_values(ours, exact)
        found = torch.autograd.grad(ours, self.leaves), torch.autograd.grad(exact, self.twins)
        for grad, truth in zip(*found, strict=True):
            # The adapter's own matmul rounds twice more than the head's three times.
            assert (grad - truth).norm() <= GRAD_ERROR[grad.dtype] * (5 / 3) ** 0.5 * truth.norm()


@pytest.mark.parametrize("trained", [False, True], ids=["frozen weight", "trained weight"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_in_one_call(place, dtype, trained):
    case = Adapted(place, dtype, trained, bias=True, softcap=6.0, vocab_size=190)
    batch = ph.Batch(
        targets=case.problem.targets, mask=case.problem.mask, advantages=case.problem.noise(),
        weights=case.problem.mask / 8,
    )  # fmt: skip
    out = ph.linear_policy_loss(
        case.problem.hidden, case.head, batch, objectives.reinforce(), compute=place.compute()
    )
    logp = reference.logprobs(case.z, batch.targets, batch.mask)[0]
    assert_values(out.logprobs.logp, logp)
    case.check(out.loss, -(batch.weights * batch.advantages * logp).sum())


@pytest.mark.parametrize("route", ["kept", "recomputed", "support", "pruned", "teacher"])
def test_on_every_other_route(place, route):
    case = Adapted(place, bias=True)
    problem, upstream = case.problem, case.problem.noise()
    compute = place.compute(
        workspace_bytes=36_000 if route == "recomputed" else None,
        tolerance=1e-12 * (route == "pruned"),
    )
    lists = {"support": problem.lists()[0]} if route == "support" else {}
    if route == "teacher":
        other = Adapted(place)
        other.problem.hidden.data.nan_to_num_()
        other.problem.mask &= problem.mask
        mask, teacher = other.problem.mask, ph.Teacher(other.problem.hidden, other.head)
        found = ph.linear_divergence(problem.hidden, case.head, teacher, mask=mask, compute=compute)
        truth = reference.divergence(case.z, other.z.detach()) * mask
    else:
        options = {"mask": problem.mask, "compute": compute, **lists}
        found = ph.linear_logprobs(problem.hidden, case.head, problem.targets, **options).logp
        truth = reference.listed_logprobs(case.z, problem.targets, problem.mask, **lists)[0]
    case.check((found * upstream).sum(), (truth * upstream).sum())


@pytest.mark.parametrize("overlap_work", [0])
def test_the_frozen_weight_gets_no_matmul(schedules):
    case = Adapted(CPU, rank=8)
    case.problem.hidden.data.nan_to_num_()
    batch = ph.Batch(
        targets=case.problem.targets, mask=None, advantages=torch.ones(4), weights=torch.ones(4, 12)
    )
    with Matmuls() as counter:
        ph.linear_policy_loss(
            case.problem.hidden, case.head, batch, objectives.dapo()
        ).loss.backward()
    assert schedules[0].kind == "single_pass"
    assert counter.work == 48 * (200 * (2 * (16 + 8) + 8) + 3 * 16 * 8)


@pytest.mark.compile
@pytest.mark.slow
def test_in_a_whole_graph():
    case = Adapted(CPU)
    hidden, targets, mask = case.problem.hidden, case.problem.targets, case.problem.mask
    whole = torch.compile(
        lambda: ph.linear_logprobs(hidden, case.head, targets, mask=mask).logp.sum(),
        fullgraph=True, backend="aot_eager",
    )  # fmt: skip
    case.check(whole(), reference.logprobs(case.z, targets, mask)[0].sum())


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (torch.ones(2, 4), "must be a pair"),
        ((torch.ones(2, 4), torch.ones(2, 5)), r"up must be \[5, r\]"),
        ((torch.ones(4, 2), torch.ones(5, 2)), r"down must have the shape of \[r, H\]"),
        ((torch.sin, torch.ones(5, 2)), "the result of the adapter's down"),
    ],
)
def test_a_bad_adapter_is_named(adapter, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ph.linear_logprobs(
            torch.ones(3, 4), ph.Head(torch.ones(5, 4), adapter=adapter), torch.zeros(3).long()
        )


@pytest.mark.parametrize("trained", [False, True], ids=["frozen weight", "trained weight"])
def test_an_adapter_that_is_wider_than_the_weight_is_not_rounded_to_it(trained):
    hidden, down, up = torch.randn(9, 16), torch.randn(3, 16), torch.randn(50, 3)
    weight, targets = torch.randn(50, 16).bfloat16().requires_grad_(trained), torch.arange(9)
    found = ph.linear_logprobs(hidden, ph.Head(weight, adapter=(down, up)), targets).logp
    z = reference.logits(hidden.double(), weight.double() + up.double() @ down.double())
    assert_values(found, reference.logprobs(z, targets)[0])


def test_under_autocast_to_the_other_16_bit_dtype():
    hidden, weight, targets = torch.randn(9, 16).half(), torch.randn(50, 16).half(), torch.arange(9)
    adapter = (torch.randn(3, 16), torch.zeros(50, 3))
    with torch.autocast("cpu", torch.bfloat16):
        found = ph.linear_logprobs(
            hidden, ph.Head(weight.requires_grad_(), adapter=adapter), targets
        )
    z = reference.logits(hidden.bfloat16().double(), weight.bfloat16().double())
    assert_values(found.logp, reference.logprobs(z, targets)[0])
