"""Each schedule does the matmuls that it should, within the memory that it was given."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import policyhead as ph
from policyhead import objectives
from policyhead._backends import matmul as matrices
from policyhead._runtime import measure
from tests.support.helpers import Place, Problem, assert_values

N, H, V = 96, 16, 400


class Matmuls(TorchDispatchMode):
    """Counts multiplications, in units of one N x H x V matmul."""

    def __init__(self):
        super().__init__()
        self.work, self.lefts = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            left, right = [arg for arg in args if isinstance(arg, torch.Tensor)][-2:]
            self.work += left.numel() * right.shape[1]
            self.lefts.append(left.shape)
        return op(*args, **kwargs or {})


def dense_problem():
    problem = Problem.random(Place("torch", torch.device("cpu")), shape=(8, 12), H=H, V=V)
    problem.mask.fill_(True)
    return problem


def matmuls(problem, objective=None, workspace=None, **fields):
    compute = ph.Compute(workspace_bytes=workspace)
    batch = problem.batch(drift=0.0, **fields)
    with Matmuls() as counter:
        if objective is None:
            loss = ph.policy_loss(problem.ours(compute), batch, objectives.dapo()).loss
        else:
            out = ph.linear_policy_loss(
                problem.hidden, problem.head, batch, objective, compute=compute
            )
            loss = out.loss
        if loss.requires_grad:
            loss.backward()
    return counter.work / (N * H * V)


@pytest.mark.usefixtures("small_chunks")
class TestMatmuls:
    @pytest.fixture
    def overlap_work(self):
        """As on the CPU, where there is no wait to hide."""
        return 0

    @pytest.mark.parametrize("objective", [None, objectives.dapo()])
    def test_one_without_gradients(self, objective):
        with torch.no_grad():
            assert matmuls(dense_problem(), objective) == 1

    @pytest.mark.parametrize("objective", [None, objectives.dapo()])
    def test_two_with_a_frozen_head(self, objective):
        problem = dense_problem()
        problem.weight.requires_grad_(False)
        assert matmuls(problem, objective, workspace=40_000) == 2

    @pytest.mark.parametrize("level", ["token", "sequence"])
    def test_three_in_one_pass_with_little_memory(self, level):
        assert matmuls(dense_problem(), objectives.dapo(level=level), workspace=40_000) == 3

    def test_two_calls_take_from_three_to_five_by_workspace(self):
        counts = [matmuls(dense_problem(), workspace=w) for w in (None, 120_000, 14_000, 4_000)]
        assert counts[0] == 3
        assert 3 < counts[1] < 4
        assert counts[2:] == [4, 5]

    @pytest.mark.parametrize("objective", [None, objectives.dapo()])
    def test_masked_rows_cost_nothing(self, objective):
        problem = dense_problem()
        problem.mask[:, 6:] = False
        assert matmuls(problem, objective) == 1.5

    @pytest.mark.parametrize(
        ("objective", "workspace", "expected"),
        [(None, None, 1.5), (objectives.dapo(), None, 1.5), (None, 14_000, 1.75)],
    )
    def test_rows_without_a_gradient_skip_the_backward(self, objective, workspace, expected):
        advantages = torch.tensor([0.0, 1, 0, 0, 0, 0, -1, 0])
        assert matmuls(dense_problem(), objective, workspace, advantages=advantages) == expected


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("vocab", [401, 407])
def test_an_odd_vocabulary_is_multiplied_in_whole_words(vocab, transposed, add):
    """Otherwise cuBLAS takes a slow kernel."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    odds = matrices.padded_empty(N, vocab, torch.bfloat16, device).normal_()
    left = odds.T if transposed else odds
    right = torch.randn(left.shape[1], H, device=device).bfloat16()
    out = torch.ones(len(left), H, device=device)
    with Matmuls() as counter:
        matrices.multiply(left, right, out, 1 << 20, add)
    assert {max(shape) for shape in counter.lefts if max(shape) > N} == {400}
    assert_values(out, left.double() @ right.double() + add, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("workspace", [3 << 20, 12 << 20, 28 << 20])
@pytest.mark.parametrize(
    "case", ["one pass", "two calls", "entropy", "frozen", "fp16", "no gradient", "strided"]
)
def test_scratch_stays_within_the_workspace(real_place, case, workspace):
    """The logits alone would take 70 MiB."""
    dtype = torch.float16 if case == "fp16" else torch.bfloat16
    problem = Problem.random(
        real_place, dtype, shape=(3, 1024), H=128, V=6000, bias=case != "frozen"
    )
    problem.weight.requires_grad_(case != "frozen")
    compute = real_place.compute(workspace_bytes=workspace)
    weights = ph.loss_weights(problem.mask, "token_mean")
    batch = ph.Batch(
        targets=problem.targets, mask=problem.mask, advantages=problem.noise(), weights=weights
    )
    if case == "strided":
        problem.hidden = torch.cat([problem.hidden] * 2, 1)[:, :1024].detach().requires_grad_()

    def run():
        if case == "no gradient":
            with torch.no_grad():
                problem.ours(compute)
            return []
        if case == "one pass":
            objective = objectives.dapo()
            loss = ph.linear_policy_loss(
                problem.hidden, problem.head, batch, objective, compute=compute
            ).loss
        else:
            out = problem.ours(compute)
            loss = out.logp.sum() + (out.entropy.sum() if case == "entropy" else 0)
        return torch.autograd.grad(loss, problem.leaves)

    if real_place.device.type == "cuda":
        run()  # cuBLAS allocates a workspace of its own, once
    peak, grads = measure.peak_bytes(run, real_place.device)
    per_token_vectors = 128 * problem.targets.numel()
    assert peak <= workspace + sum(grad.nbytes for grad in grads) + per_token_vectors


def test_token_logprobs_copies_no_logits(real_place):
    base = torch.randn(4, 201, 5000, device=real_place.device).bfloat16()
    targets = torch.zeros(4, 200, dtype=torch.int64, device=real_place.device)
    compute = real_place.compute(workspace_bytes=1 << 20, overwrite_logits=True)
    logits = base[:, :-1].requires_grad_()

    def run():
        out = ph.token_logprobs(logits, targets, entropy=True, compute=compute)
        torch.autograd.grad((out.logp + out.entropy).sum(), logits)

    assert measure.peak_bytes(run, real_place.device)[0] <= (1 << 20) + 128 * 800


def test_a_workspace_that_is_too_small_names_the_smallest_which_then_works(place):
    problem = Problem.random(place, torch.bfloat16, shape=(6,), H=16, V=40, bias=True)
    with pytest.raises(ValueError, match="workspace_bytes=1 is too small") as refusal:
        problem.ours(place.compute(workspace_bytes=1))
    smallest = int(re.search(r"will do is (\d+)", str(refusal.value))[1])
    problem.check(place.compute(workspace_bytes=smallest), entropy_grad=True)
    with pytest.raises(ValueError, match="too small"):
        problem.ours(place.compute(workspace_bytes=smallest - 1))
