"""What only a GPU can show: real sizes, 64-bit offsets, bitwise invariance and host syncs."""

import warnings
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from policyhead._backends import interface as backend
from policyhead._runtime import measure
from tests.support import reference
from tests.support.helpers import DTYPES, Place, Problem, assert_grad, assert_grads, assert_values

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
TRITON = Place("triton", CUDA)
V = 151_936


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    torch.cuda.empty_cache()


def test_auto_takes_triton_but_for_float64():
    assert backend.choose("auto", CUDA, torch.bfloat16) == "triton"
    Problem.random(Place("auto", CUDA), torch.float64).check(None, tolerance=1e-12)


@pytest.mark.parametrize(
    ("dtype", "H", "vocab", "options"),
    [
        (torch.bfloat16, 896, 50_257, {}),
        (torch.bfloat16, 2304, 32_000, {"softcap": 30.0}),
        (torch.bfloat16, 507, 32_003, {"bias": True}),
        (torch.float16, 1024, 32_000, {}),
        (torch.float32, 1024, 32_000, {}),
    ],
)
@pytest.mark.parametrize("workspace", [None, 640 << 20, 64 << 20])
def test_real_sizes(dtype, H, vocab, options, workspace):
    problem = Problem.random(TRITON, dtype, shape=(6, 1500), H=H, V=vocab, **options)
    batch, compute = problem.batch(drift=0.0), TRITON.compute(workspace_bytes=workspace)
    batch.advantages[2] = 0
    out = ph.linear_policy_loss(
        problem.hidden, problem.head, batch, objectives.dapo(), entropy=True, compute=compute
    )
    logp, entropy, twins = problem.exact()
    assert_values(out.logprobs.logp, logp, 1e-4)
    assert_values(out.logprobs.entropy, entropy, 1e-4)
    per_token = -batch.advantages[:, None] * (logp - batch.old_logp).exp()
    assert_grads(
        torch.autograd.grad(out.loss * 1024, problem.leaves),
        torch.autograd.grad(reference.token_mean(per_token, batch.mask) * 1024, twins),
    )


@pytest.mark.parametrize(("rows", "vocab"), [(700, V), (1500, 50_257)])
def test_a_short_call_needs_no_accumulators_for_d_weight(rows, vocab, schedules):
    problem = Problem.random(TRITON, torch.bfloat16, shape=(2, rows), H=4096, V=vocab)
    batch = problem.batch(advantages=TRITON.tensor([0.0, 1.0]), old_logp=None)

    def run():
        out = ph.linear_policy_loss(problem.hidden, problem.head, batch, objectives.reinforce())
        return torch.autograd.grad(out.loss / 3, problem.leaves)

    peak, grads = measure.peak_bytes(run, CUDA)
    assert [(x.kind, len(x.chunks)) for x in schedules] == [("single_pass", 1)]
    assert peak < 2.5 * problem.weight.nbytes  # they and the result alone would be 3 times
    logp, _, twins = problem.exact()
    loss = reference.token_mean(-batch.advantages[:, None] * logp, batch.mask)
    assert_grads(grads, torch.autograd.grad(loss / 3, twins))


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
@pytest.mark.parametrize(
    ("H", "vocab", "gap"), [(896, 50_257, 1.0), (507, 32_003, 0.01), (896, V, 0)]
)
def test_a_teacher_at_real_sizes(kind, H, vocab, gap):
    """`gap` is how far the teacher's logits lie from the student's."""
    student = Problem.random(TRITON, torch.bfloat16, shape=(3, 900), H=H, V=vocab)
    shifts = gap * torch.randn(vocab, device=CUDA)
    teacher = ph.Teacher(student.hidden, ph.Head(student.weight, bias=shifts))
    batch = student.batch(teacher=teacher)
    out = ph.linear_policy_loss(student.hidden, student.head, batch, objectives.distill(kind=kind))
    grads = torch.autograd.grad(out.loss, student.leaves)
    if not gap:
        assert not any(x.any() for x in (out.loss, *grads))
        return
    twins = [reference.wide(x) for x in student.leaves]
    z = reference.logits(*twins)
    loss = reference.token_mean(reference.divergence(z, z.detach() + shifts, kind), batch.mask)
    assert abs(out.loss / loss - 1) < 1e-3
    assert_grads(grads, torch.autograd.grad(loss, twins))


@pytest.mark.parametrize(("H", "vocab", "rank"), [(896, 50_257, 16), (507, 32_003, 5)])
def test_an_adapter_at_real_sizes(H, vocab, rank):
    problem = Problem.random(TRITON, torch.bfloat16, shape=(6, 1500), H=H, V=vocab)
    down = (torch.randn(rank, H, device=CUDA) / H**0.5).requires_grad_()
    up = (torch.randn(vocab, rank, device=CUDA) * 1e-3).requires_grad_()
    head, batch = ph.Head(problem.weight.detach(), adapter=(down, up)), problem.batch(old_logp=None)
    out = ph.linear_policy_loss(problem.hidden, head, batch, objectives.reinforce())
    hidden, *factors = twins = [reference.wide(x) for x in (problem.hidden, down, up)]
    z = reference.logits(hidden, head.weight.double() + factors[1] @ factors[0])
    logp = reference.logprobs(z, batch.targets, batch.mask)[0]
    assert_values(out.logprobs.logp, logp, 1e-4)
    loss = reference.token_mean(-batch.advantages[:, None] * logp, batch.mask)
    grads = torch.autograd.grad(out.loss, [problem.hidden, down, up])
    assert_grads(grads, torch.autograd.grad(loss, twins), torch.bfloat16)


@pytest.mark.parametrize("batch", [16, 29], ids=["past 2**31", "past 2**32"])
def test_logits_past_32_bit_offsets(batch):
    logits = torch.zeros(batch, 1024, V, dtype=torch.bfloat16, device=CUDA)
    logits[-1, -1, -1] = 10
    logits.requires_grad_()
    targets = torch.full((batch, 1024), V - 1, device=CUDA)
    logp = ph.token_logprobs(logits, targets).logp.flatten()
    assert_values(logp[-1], -2.066589)
    assert_values(logp[:-1], torch.full((len(logp) - 1,), -11.931215))
    (grad,) = torch.autograd.grad(logp.sum(), logits)
    twin = reference.wide(logits[-1, -3:])
    reference.logprobs(twin, targets[-1, -3:])[0].sum().backward()
    assert_grad(grad[-1, -3:], twin.grad)
    assert torch.equal(grad[0, 0], grad[-1, -2])


@pytest.mark.parametrize("H", [64, 60], ids=["TMA", "plain loads"])
def test_stored_odds_past_32_bit_offsets(H):
    """Only the last rows have a gradient, so float64 needs only those."""
    problem = Problem.random(TRITON, torch.bfloat16, shape=(15_000,), H=H, V=V)
    problem.mask.fill_(True)
    out = problem.ours(TRITON.compute(workspace_bytes=8 << 30))
    grads = torch.autograd.grad((out.logp + out.entropy)[-300:].sum(), problem.leaves)
    twins = [reference.wide(leaf) for leaf in problem.leaves]
    z = reference.logits(twins[0][-300:], twins[1])
    logp, entropy = reference.logprobs(z, problem.targets[-300:])
    assert_values(out.logp[-300:], logp)
    assert_grads(grads, torch.autograd.grad((logp + entropy).sum(), twins))


def test_more_rows_than_a_grid_axis_holds():
    zeros = torch.zeros(1, 65_537, 8, device=CUDA, requires_grad=True)
    targets = torch.zeros(1, 65_537, dtype=torch.int64, device=CUDA)
    for out in (
        ph.token_logprobs(zeros, targets),
        ph.linear_logprobs(zeros, torch.eye(8, device=CUDA), targets),
    ):
        assert_values(out.logp, torch.full((1, 65_537), -2.079442))
        (grad,) = torch.autograd.grad(out.logp.sum(), zeros)
        assert_values(grad[0, -1], [0.875] + [-0.125] * 7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("H", "vocab"), [(4096, V), (507, 5003)])
def test_a_row_has_the_same_bits_in_any_batch(dtype, H, vocab):
    weight = (torch.randn(vocab, H, device=CUDA) * 4 / H**0.5).to(dtype)
    hidden = torch.randn(4097, H, device=CUDA).to(dtype)
    hidden[1::50] *= 8  # these take the fallback
    targets = torch.randint(vocab, (4097,), device=CUDA)
    whole = ph.linear_logprobs(hidden, weight, targets).logp
    assert whole.min() < -60
    weight.requires_grad_()
    for start, n in [(0, 1), (1, 1), (5, 7), (77, 128), (0, 4097)]:
        rows = slice(start, start + n)
        for entropy in (False, True):
            for recording in (False, True):
                with torch.set_grad_enabled(recording):
                    out = ph.linear_logprobs(hidden[rows], weight, targets[rows], entropy=entropy)
                assert torch.equal(out.logp, whole[rows]), (rows, entropy, recording)


def test_a_support_at_real_sizes_is_right_and_has_the_same_bits_in_any_batch():
    problem = Problem.random(TRITON, torch.bfloat16, shape=(3000,), H=4096, V=V)
    support = problem.lists(K=64)[0]
    support[::2, :8] = torch.arange(8, device=CUDA)  # likely ids are in most supports
    support[:, -1] = problem.targets
    upstream = problem.noise()

    def run():
        logp = problem.ours(None, entropy=False, support=support).logp
        return logp, *torch.autograd.grad(logp, problem.leaves, upstream)

    logp, *grads = first = run()
    assert all(map(torch.equal, run(), first))
    twins = [reference.wide(leaf) for leaf in problem.leaves]
    z = reference.logits(*twins)
    allowed = torch.zeros_like(z, dtype=torch.bool)
    allowed.scatter_(1, support.where(support >= 0, support[:, -1:]), True)
    exact = reference.logprobs(z.masked_fill(~allowed, -torch.inf), problem.targets, problem.mask)[
        0
    ]
    assert_values(logp, exact)
    assert_grads(grads, torch.autograd.grad(exact, twins, upstream.double()))
    for rows in slice(5, 6), slice(77, 205):
        wider = torch.nn.functional.pad(support[rows], (3, 30), value=-1)
        alone = ph.linear_logprobs(
            problem.hidden[rows], problem.weight, problem.targets[rows], mask=problem.mask[rows],
            support=wider,
        )  # fmt: skip
        assert torch.equal(alone.logp, logp[rows])


def long_batch(rows, H, live=1.0):
    hidden = torch.randn(rows, 2048, H, device=CUDA, dtype=torch.bfloat16)
    weight = torch.randn(V, H, device=CUDA, dtype=torch.bfloat16) * (2 / H**0.5)
    mask = torch.rand(rows, 2048, device=CUDA) < live
    batch = ph.Batch(
        targets=torch.randint(V, mask.shape, device=CUDA),
        mask=mask,
        advantages=torch.randn(rows, device=CUDA),
        weights=ph.loss_weights(mask, "token_mean"),
    )
    return hidden.requires_grad_(), weight.requires_grad_(), batch


@pytest.mark.parametrize("tolerance", [0.0, 0.2])
def test_gradients_have_the_same_bits_run_to_run(tolerance):
    hidden, weight, batch = long_batch(6, 1024, live=0.9)
    objective, compute = objectives.grpo(level="sequence"), ph.Compute(tolerance=tolerance)
    head = ph.Head(weight, bias=3 * torch.randn(V, device=CUDA))

    def run():
        out = ph.linear_policy_loss(hidden, head, batch, objective, compute=compute)
        grads = torch.autograd.grad(out.loss, [hidden, weight])
        assert not tolerance or 0 < out.logprobs.dropped_share <= tolerance
        return grads

    assert all(map(torch.equal, run(), run()))


def test_a_long_rollout_with_few_live_rows_and_a_frozen_head():
    hidden, weight, batch = long_batch(64, 4096, live=0.1)
    weight.requires_grad_(False)

    def run():
        out = ph.linear_logprobs(hidden, weight, batch.targets, mask=batch.mask, entropy=True)
        return out.logp, *torch.autograd.grad(out.logp.sum(), hidden)

    peak, (logp, grad) = measure.peak_bytes(run, CUDA)
    assert peak - grad.nbytes < 1.6 * 2**30  # fp32 accumulators for d weight would take 2.32 GiB
    alone = ph.linear_logprobs(hidden[batch.mask], weight, batch.targets[batch.mask]).logp
    assert torch.equal(logp[batch.mask], alone)


def host_syncs(run):
    run()
    wait = mock.patch.object(
        torch.cuda.Event, "synchronize", autospec=True, side_effect=torch.cuda.Event.synchronize
    )
    with warnings.catch_warnings(record=True) as caught, wait as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return waits.call_count + sum("called a synchronizing" in str(w.message) for w in caught)


def test_the_host_waits_once_per_call_and_once_per_large_chunk():
    hidden, weight, batch = long_batch(8, 1024, live=0.9)
    objective = objectives.with_kl(objectives.dapo(), 0.0)

    def loss():
        return ph.linear_policy_loss(hidden, weight, batch, objective, entropy=True).loss

    assert host_syncs(torch.no_grad()(loss)) == 1
    assert host_syncs(lambda: loss().backward()) == 1 + 2
    few = (hidden[0, :8], weight, batch.targets[0, :8])
    assert host_syncs(lambda: ph.linear_logprobs(*few).logp.sum().backward()) == 1
