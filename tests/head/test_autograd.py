"""The head as an ordinary autograd citizen, and masked positions as absent ones."""

import dataclasses

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import policyhead as ph
from policyhead import objectives
from tests.support import reference
from tests.support.helpers import Problem, assert_grad, assert_grads, assert_values

pytestmark = pytest.mark.usefixtures("small_chunks")
OBJECTIVE = objectives.with_kl(objectives.dapo(), 0.1)


def one_pass(hidden, head, batch, compute):
    return ph.linear_policy_loss(hidden, head, batch, OBJECTIVE, entropy=True, compute=compute)


def two_calls(hidden, head, batch, compute):
    options = {"mask": batch.mask, "entropy": True, "compute": compute}
    return ph.policy_loss(
        ph.linear_logprobs(hidden, head, batch.targets, **options), batch, OBJECTIVE
    )


def from_logits(hidden, head, batch, compute):
    logits = hidden.float() @ head.weight.float().T
    options = {"mask": batch.mask, "entropy": True, "compute": compute}
    return ph.policy_loss(ph.token_logprobs(logits, batch.targets, **options), batch, OBJECTIVE)


HEAD_ROUTES = pytest.mark.parametrize("route", [one_pass, two_calls])
ALL_ROUTES = pytest.mark.parametrize("route", [one_pass, two_calls, from_logits])


def exact_loss(hidden, weight, batch):
    logp, _ = reference.logprobs(reference.logits(hidden, weight), batch.targets, batch.mask)
    ratio = (logp - batch.old_logp).exp()
    per_token = reference.surrogate(ratio, batch.advantages[:, None], 0.2, 0.28)
    return reference.token_mean(per_token + 0.1 * reference.k3(logp, batch.ref_logp), batch.mask)


def exact_grads(hidden, weight, batch):
    twins = [reference.wide(hidden), reference.wide(weight)]
    return torch.autograd.grad(exact_loss(*twins, batch), twins)


def make(place, dtype=torch.float32):
    problem = Problem.random(place, dtype, shape=(5, 10), H=16, V=130)
    return problem, problem.batch()


LAYOUTS = {
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "gaps between rows": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "gaps between elements": lambda t: torch.stack([t, t], -1)[..., 0],
    "sliced along time": lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@HEAD_ROUTES
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(place, route, layout, dense):
    problem, _ = make(place, torch.bfloat16)
    problem.mask |= dense
    batch, lay = problem.batch(), LAYOUTS[layout]
    strided = {name: lay(getattr(batch, name)) for name in ("targets", "mask", "old_logp")}
    head = ph.Head(lay(problem.weight))
    out = route(lay(problem.hidden), head, dataclasses.replace(batch, **strided), place.compute())
    assert_grads(torch.autograd.grad(out.loss, problem.leaves), exact_grads(*problem.leaves, batch))


@ALL_ROUTES
@pytest.mark.parametrize("workspace", [None, 20_000])
def test_a_second_backward_gives_the_same_bits(place, route, workspace):
    problem, batch = make(place, torch.bfloat16)
    loss = route(problem.hidden, problem.head, batch, place.compute(workspace_bytes=workspace)).loss
    first = torch.autograd.grad(loss, problem.leaves, retain_graph=True)
    second = torch.autograd.grad(2 * loss, problem.leaves)
    assert all(torch.equal(2 * a, b) for a, b in zip(first, second, strict=True))
    assert_grads(first, exact_grads(*problem.leaves, batch))


def test_a_backward_through_the_entropy_then_one_through_logp(place):
    problem, _ = make(place)
    out = problem.ours(place.compute())
    logp, entropy, twins = problem.exact()
    for ours, exact in ((out.entropy, entropy), (out.logp, logp)):
        assert_grads(
            torch.autograd.grad(ours.sum(), problem.leaves, retain_graph=True),
            torch.autograd.grad(exact.sum(), twins, retain_graph=True),
        )


@ALL_ROUTES
def test_tied_weights(place, route):
    problem, _ = make(place)
    inputs = torch.randint(130, (5, 10), device=place.device)
    problem.hidden = problem.weight[inputs]
    batch, twin = problem.batch(), reference.wide(problem.weight)
    route(problem.hidden, problem.head, batch, place.compute()).loss.backward()
    exact_loss(twin[inputs], twin, batch).backward()
    assert_grad(problem.weight.grad, twin.grad)


@HEAD_ROUTES
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_mixed_dtypes_round_neither_input(place, route, dtypes):
    problem, _ = make(place)
    problem.hidden, problem.weight = (
        leaf.detach().to(dtype).requires_grad_()
        for leaf, dtype in zip(problem.leaves, dtypes, strict=True)
    )
    batch = problem.batch()
    out = route(problem.hidden, problem.head, batch, place.compute())
    assert_values(out.logprobs.logp, problem.exact()[0])
    grads = torch.autograd.grad(out.loss * 64, problem.leaves)
    assert tuple(grad.dtype for grad in grads) == dtypes
    assert_grads(grads, [64 * grad for grad in exact_grads(*problem.leaves, batch)])


@HEAD_ROUTES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_rounds_the_operands_but_not_the_logits(place, route, dtype):
    problem, batch = make(place)
    with torch.autocast(place.device.type, dtype):
        out = route(problem.hidden, problem.head, batch, place.compute())
        grads = torch.autograd.grad(out.loss, problem.leaves)
    rounded = [leaf.to(dtype) for leaf in problem.leaves]
    assert out.loss.dtype == grads[0].dtype == grads[1].dtype == torch.float32
    assert_values(out.loss, exact_loss(*map(reference.wide, rounded), batch))
    assert_grads(grads, exact_grads(*rounded, batch), dtype)


@ALL_ROUTES
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(place, route, mode):
    problem, batch = make(place)
    with mode():
        out = route(problem.hidden, problem.head, batch, place.compute())
    assert not out.loss.requires_grad
    assert_values(out.loss, exact_loss(*map(reference.wide, problem.leaves), batch))


@ALL_ROUTES
def test_a_batch_made_under_inference_mode(place, route):
    problem, _ = make(place)
    problem.mask.fill_(True)
    batch = problem.batch()
    with torch.inference_mode():
        tensors = {k: v.clone() for k, v in vars(batch).items() if isinstance(v, torch.Tensor)}
    out = route(problem.hidden, problem.head, ph.Batch(**tensors), place.compute())
    assert_grads(torch.autograd.grad(out.loss, problem.leaves), exact_grads(*problem.leaves, batch))


@ALL_ROUTES
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(place, route, reentrant):
    problem, batch = make(place)

    def loss(hidden, weight):
        return route(hidden, ph.Head(weight), batch, place.compute()).loss

    checkpoint(loss, *problem.leaves, use_reentrant=reentrant).backward()
    assert_grads([leaf.grad for leaf in problem.leaves], exact_grads(*problem.leaves, batch))


@pytest.mark.compile
@ALL_ROUTES
def test_inside_a_compiled_function(place, route):
    problem, batch = make(place)
    compute = place.compute()
    torch.compiler.reset()
    loss = torch.compile(
        lambda h, w: route(h * 1, ph.Head(w), batch, compute).loss, backend="aot_eager"
    )
    grads = torch.autograd.grad(loss(*problem.leaves), problem.leaves)
    assert_grads(grads, exact_grads(*problem.leaves, batch))


@ALL_ROUTES
def test_inputs_stay_untouched(place, route):
    problem, _ = make(place)
    problem.mask.fill_(True)
    batch = problem.batch()
    tensors = [*problem.leaves, *(v for v in vars(batch).values() if isinstance(v, torch.Tensor))]
    before = [tensor.clone() for tensor in tensors]
    route(problem.hidden, problem.head, batch, place.compute()).loss.backward()
    assert all(map(torch.equal, tensors, before))


@HEAD_ROUTES
def test_changing_the_weight_before_the_backward_raises(place, route):
    problem, batch = make(place)
    loss = route(problem.hidden, problem.head, batch, place.compute()).loss
    with torch.no_grad():
        problem.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_hook_on_logp_fires_once(place):
    problem, _ = make(place)
    problem.mask.fill_(True)
    logp, seen = problem.ours(place.compute()).logp, []
    logp.register_hook(seen.append)
    ph.policy_loss(logp, problem.batch(), OBJECTIVE).loss.backward()
    assert len(seen) == 1


@HEAD_ROUTES
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -100.0])
def test_nothing_at_a_masked_position_matters(place, route, poison):
    problem, batch = make(place, torch.bfloat16)
    per_token = batch.advantages[:, None].expand(5, 10)
    batch = dataclasses.replace(
        batch, advantages=per_token, policy_weights=torch.ones_like(per_token)
    )
    names = ("advantages", "weights", "old_logp", "ref_logp", "policy_weights")
    dirty = dataclasses.replace(
        batch,
        targets=batch.targets.masked_fill(~batch.mask, 10**12),
        **{name: getattr(batch, name).masked_fill(~batch.mask, poison) for name in names},
    )
    hidden = problem.hidden.detach().masked_fill(~batch.mask[..., None], poison).requires_grad_()
    results = []
    for h, b in ((problem.hidden, batch), (hidden, dirty)):
        out = route(h, problem.head, b, place.compute())
        grads = torch.autograd.grad(out.loss, [h, problem.weight])
        results.append(
            [out.loss, out.logprobs.logp, out.logprobs.entropy, *out.metrics.values(), *grads]
        )
    assert all(map(torch.equal, *results))
    assert not results[1][-2][~batch.mask].any()


def test_masked_logits_temperatures_and_upstream_gradients_do_not_matter(place):
    clean = torch.randn(4, 9, device=place.device, requires_grad=True)
    mask, targets = place.tensor([1.0, 0.0, 1.0, 0.0]), place.tensor([1, 99, 2, -5])
    poison = torch.where(mask.bool(), 1.0, torch.nan)
    logits = (clean.detach() * poison[:, None]).requires_grad_()
    out = ph.token_logprobs(logits, targets, mask=mask, temperature=poison, compute=place.compute())
    out.logp.backward(poison)
    twin = reference.wide(clean)
    logp, _ = reference.logprobs(twin, targets, mask)
    assert_values(out.logp, logp)
    assert_grad(logits.grad, torch.autograd.grad(logp.sum(), twin)[0])


@ALL_ROUTES
@pytest.mark.parametrize("shape", [(2, 4), (0, 4), (2, 0), (7, 7)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_empty_batch_gives_a_zero_loss_on_the_graph(place, route, shape, dtype):
    problem = Problem.random(place, dtype, shape=shape)
    problem.mask.fill_(False)
    out = route(problem.hidden, problem.head, problem.batch(), place.compute())
    assert out.loss == 0
    assert all(value == 0 for value in out.metrics.values())
    out.loss.backward()
    assert all(torch.equal(leaf.grad, torch.zeros_like(leaf)) for leaf in problem.leaves)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, None])
def test_every_kind_of_mask(place, dtype):
    problem, _ = make(place)
    logp = problem.exact()[0]
    problem.targets = problem.targets.masked_fill(~problem.mask, -100).int()
    mask = None if dtype is None else problem.mask.to(dtype)
    assert_values(problem.ours(place.compute(), mask=mask).logp, logp)


@ALL_ROUTES
def test_second_derivatives_are_refused(place, route):
    problem, batch = make(place)
    loss = route(problem.hidden, problem.head, batch, place.compute()).loss
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, problem.hidden, create_graph=True)


def test_the_output_is_a_copy_and_a_changed_batch_raises():
    logp, ones = torch.tensor([[-1.0, -2.0]], requires_grad=True), torch.ones(1, 2)
    batch = ph.Batch(targets=ones.long(), mask=None, advantages=ones, weights=ones.clone())
    out = ph.policy_loss(logp, batch, ph.Objective(lambda t: t.logp**2, reduction="sum"))
    out.logprobs.logp.zero_()
    assert_values(torch.autograd.grad(out.loss, logp, retain_graph=True)[0], [[-2, -4]])
    batch.weights.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.loss.backward()


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_saved_tensors_may_come_back_with_other_strides(place, softcap):
    """As they do from `save_on_cpu(pin_memory=True)`."""
    problem = Problem.random(place, torch.bfloat16, shape=(9,), H=16, V=43, softcap=softcap)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        out = problem.ours(place.compute())
    logp, entropy, twins = problem.exact()
    exact = torch.autograd.grad((logp + entropy).sum(), twins)
    for _ in range(2):
        loss = (out.logp + out.entropy).sum()
        assert_grads(torch.autograd.grad(loss, problem.leaves, retain_graph=True), exact)
