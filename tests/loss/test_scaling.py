"""Ten times the tokens or sequences take ten times the work, and memory only for their vectors."""

import re
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import policyhead as ph
from policyhead import advantages
from policyhead import objectives as o
from policyhead._loss.objective import REDUCTIONS
from policyhead._runtime import measure
from tests.support.helpers import Place, Problem

CPU = Place("torch", torch.device("cpu"))


class Elements(TorchDispatchMode):
    """Counts the elements that torch's operators write."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.__name__:
            # An indexed write returns all of its destination.
            written = args[2] if "index_put" in op.__name__ else result
            self.count += sum(x.numel() for x in tree_leaves(written) if torch.is_tensor(x))
        return result


def elements(run):
    with Elements() as counter:
        run()
    return counter.count


def growth(cost, make, n):
    return cost(make(10 * n)) / cost(make(n))


def step(problem, route, compute=None):
    """A forward and backward on sequences of two tokens."""
    n, mask = len(problem.targets), problem.mask
    seq_ids = torch.arange(n, device=mask.device) // 2
    objective = {
        "token": o.dapo(),
        "sequence": o.with_off_policy_mask(o.gspo(), 0.1),
        "batch": o.with_top_entropy(o.kl_cov(), 0.5),
    }.get(route, o.dapo())
    ids = torch.stack([problem.targets, problem.targets.roll(1)], 1)
    batch = ph.Batch(
        targets=problem.targets, mask=mask, advantages=problem.noise()[: n // 2], seq_ids=seq_ids,
        weights=ph.loss_weights(mask, objective.reduction, seq_ids=seq_ids),
        **{route: ids} if route in ("support", "extra_ids") else {},
    )  # fmt: skip
    problem.weight.requires_grad_(route != "frozen")

    def run():
        out = ph.linear_policy_loss(
            problem.hidden, problem.head, batch, objective, entropy=True, compute=compute
        )
        return torch.autograd.grad(out.loss, problem.leaves)

    return run


ROUTES = ["token", "sequence", "batch", "support", "extra_ids", "frozen"]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("route", ROUTES)
def test_work_follows_the_tokens(route):
    """The head is tiny, so that any pass over the whole batch for each chunk would show."""

    def make(n):
        problem = Problem.random(CPU, shape=(n,), H=2, V=4)
        problem.mask.fill_(True)
        return step(problem, route)

    assert growth(elements, make, 96) < 10.2


def scratch(run, device):
    if device.type == "cuda":
        run()  # cuBLAS allocates a workspace of its own, once
    peak, grads = measure.peak_bytes(run, device)
    return peak - sum(grad.nbytes for grad in grads)


@pytest.mark.parametrize("route", ROUTES)
def test_memory_beyond_the_workspace_follows_the_tokens_and_not_the_vocabulary(real_place, route):
    """The logits would take 4,000 bytes a token."""
    compute = real_place.compute(workspace_bytes=2 << 20)
    for n in (1000, 10_000):
        run = step(Problem.random(real_place, shape=(n,), H=16, V=1000), route, compute)
        per_token = 256 + 64 * {"support": 16, "extra_ids": 2}.get(route, 0)
        assert scratch(run, real_place.device) <= compute.workspace_bytes + per_token * n


def smallest_workspace(call):
    with pytest.raises(ValueError, match="workspace_bytes=1 is too small") as refusal:
        call(1)
    return int(re.search(r"will do is (\d+)", str(refusal.value))[1])


@pytest.mark.parametrize("route", ROUTES)
def test_too_small_a_workspace_is_refused_before_any_work_and_the_smallest_holds(route):
    """The weight must be cast, and is large beside everything else."""
    problem = Problem.random(CPU, shape=(6,), H=2048, V=40, bias=True)
    problem.weight = problem.weight.detach().bfloat16()

    def make(workspace):
        return step(problem, route, CPU.compute(workspace_bytes=workspace))

    smallest = smallest_workspace(lambda workspace: make(workspace)())
    run = make(smallest - 1)
    with Elements() as counter, pytest.raises(ValueError, match=f"will do is {smallest}"):
        run()
    assert counter.count < 100
    assert scratch(make(smallest), CPU.device) <= smallest + 8192


def test_token_logprobs_runs_in_its_smallest_workspace(place):
    logits, targets = place.tensor([[1.0, 0.0] + [-torch.inf] * 40], grad=True), place.tensor([0])

    def logp(workspace):
        compute = place.compute(workspace_bytes=workspace)
        return ph.token_logprobs(logits, targets, compute=compute).logp

    (grad,) = torch.autograd.grad(logp(smallest_workspace(logp)), logits)
    assert grad[0, :3].tolist() == pytest.approx([0.268941, -0.268941, 0], abs=1e-6)


def host_work(run):
    """Elements written, Python lines run, and items that `sum` has read."""
    steps = 0

    def trace(frame, event, argument):
        nonlocal steps
        steps += 1
        return trace if "policyhead" in frame.f_code.co_filename else None

    def counted_sum(items, start=0):
        nonlocal steps
        steps += len(items := list(items))
        return sum(items, start)

    previous = sys.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        for module in ("weights", "counting"):
            patch.setattr(f"policyhead._loss.{module}.sum", counted_sum, raising=False)
        sys.settrace(trace)
        try:
            run()
        finally:
            sys.settrace(previous)
    return steps + elements(run)


@pytest.mark.parametrize("many", ["sequences", "micro-batches"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_loss_weights_follow_the_sequences(reduction, many):
    def make(n):
        ids = torch.arange(n).split(n if many == "sequences" else 10)
        options = {"fixed_length": {"max_length": 2}, "prompt_mean": {"prompt_ids": ids}}
        masks = [torch.ones(len(x), 2) for x in ids]
        return lambda: ph.loss_weights(masks, reduction, **options.get(reduction, {}))

    assert growth(host_work, make, 100) < 10.2


ESTIMATORS = {
    "group_relative": lambda r: advantages.group_relative(r[:, 0], torch.arange(len(r)) // 2),
    "leave_one_out": lambda r: advantages.leave_one_out(r[:, 0], len(r)),
    "gdpo": lambda r: advantages.gdpo(r, 2),
    "reinforce_plus_plus": lambda r: advantages.reinforce_plus_plus(r[:, 0], r < 1, groups=2),
    "gae": lambda r: advantages.gae(r, r, r < 1),
    "gae on long sequences": lambda r: advantages.gae(r.T, r.T, r.T < 1),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_advantages_follow_the_rewards(name):
    """A discounted sum takes log2(T) passes, so 11 where it took 8."""

    def make(n):
        return lambda: ESTIMATORS[name](torch.randn(n, 2))

    assert growth(host_work, make, 200) < (10 * 11 / 8 if "long" in name else 10.2)
