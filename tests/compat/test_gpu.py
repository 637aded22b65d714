"""The drop-ins at real sizes: against fp32, and against the originals' kernels."""

import pytest
import torch

from policyhead.compat import fla, liger
from tests.support import compat_originals
from tests.support.helpers import assert_grad, assert_grads, assert_values

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
VOCAB, REPEATS = 151_936, 100


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    torch.cuda.empty_cache()


def picked(logits, ids):
    """In fp32, of the last T ids."""
    log_p = logits[..., :-1, :].float().log_softmax(-1)
    return log_p.gather(-1, ids[..., -log_p.shape[-2] :, None])[..., 0]


def exact_fla(logits, ref_logp, ids, advantages, mask, upstream):
    """Loss, KL and d logits in fp32, a sequence at a time."""
    losses, kls, grad = [], [], torch.empty(logits.shape, device=CUDA)
    for row in range(len(logits)):
        wide = logits[row].float().requires_grad_()
        logp = picked(wide, ids[row])
        gap = ref_logp[row].clone() - logp
        kls.append((gap.exp() - gap - 1) * mask[row])
        losses.append(0.04 * kls[-1] - advantages[row] * (logp - logp.detach()).exp() * mask[row])
        (grad[row],) = torch.autograd.grad(losses[-1], wide, upstream[row])
    return torch.stack(losses).detach(), torch.stack(kls).detach(), grad


@pytest.mark.parametrize("vocab", [32_000, 65_536, 131_072])
@pytest.mark.parametrize("length", [16, 1024, 4096])
def test_fused_grpo_loss_holds_over_repeats(length, vocab):
    with CUDA:
        logits = torch.randn(2, length + 1, vocab, dtype=torch.bfloat16)
        ids, advantages = torch.randint(vocab, (2, length + 64)), torch.randn(2)
        mask, upstream = (torch.rand(2, length) < 0.8).int(), 10 * torch.randn(2, length)
    mask[0, length // 3 : length // 2] = 0
    with torch.inference_mode():
        ref_logp = torch.stack([picked(torch.randn_like(logits[0]), each) for each in ids])
    exact = exact_fla(logits, ref_logp, ids, advantages, mask, upstream)

    def run(inplace):
        own = (logits.clone() if inplace else logits.detach()).requires_grad_()
        loss, kl = fla.fused_grpo_loss(own, ref_logp, ids, advantages, 0.04, mask, True, inplace)
        (grad,) = torch.autograd.grad(loss, own, upstream)
        assert (grad.data_ptr() == own.data_ptr()) == inplace
        return loss, kl, grad

    first = run(False)
    assert_values(first[0], exact[0], 1e-3)
    assert_values(first[1], exact[1], 1e-3)
    size = exact[2].norm()
    assert exact[2].sub_(first[2]).norm() <= 3e-3 * size
    del exact
    for inplace in (False, True):
        for _ in range(REPEATS):  # the same bits, and so the same errors
            assert all(map(torch.equal, run(inplace), first))


def rollouts(logp):
    """Ragged rows with holes. No ratio is near a clip bound, where rounding would decide."""
    rows, length = logp.shape
    # `linspace` may ignore `with CUDA` once transformers has loaded a model.
    mask = torch.arange(length) < torch.linspace(length / 2, length, rows, device=CUDA)[:, None]
    mask &= torch.rand(rows, length) < 0.95
    drift = torch.tensor([-0.5, -0.1, 0.0, 0.1, 0.5])[torch.randint(5, logp.shape)]
    advantages = torch.linspace(-1, 2, rows, device=CUDA)
    return mask.int(), advantages, logp - drift, logp + 0.3 * torch.randn_like(logp)


def from_logits(rows=4, length=256):
    with CUDA:
        logits = 4 * torch.randn(rows, length + 1, VOCAB, dtype=torch.bfloat16)
        ids = torch.randint(VOCAB, (rows, length))
        ids[:, ::2] = logits[:, :-1:2].argmax(-1)  # likely tokens among unlikely ones
        return logits, ids, *rollouts(picked(logits, ids))


def assert_same_from_logits(logits, call, ours, theirs):
    """The original gets the same values in fp32, so that only our rounding counts."""
    results = []
    for function, dtype in ((ours, logits.dtype), (theirs, torch.float32)):
        own = logits.to(dtype, copy=True).requires_grad_()
        loss, *rest = call(function, own)
        upstream = torch.linspace(1, -2, loss.numel(), device=CUDA).view_as(loss)
        results.append(([loss, *rest], *torch.autograd.grad(loss, own, upstream)))
    (our_values, our_grad), (their_values, their_grad) = results
    for mine, other in zip(our_values, their_values, strict=True):
        assert_values(mine, other, 2e-4)
    assert_grad(our_grad, their_grad)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduce": True, "inplace": False, "delta": 1.5},
        {"reduce": True, "loss_type": "sapo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    ],
)
def test_triton_grpo_loss_against_ligers_kernels(options):
    logits, ids, mask, advantages, old, ref = from_logits()

    def call(function, own):
        loss, *rest = function(own, old, ref, ids, advantages, mask, temperature=1.0, **options)
        return loss, *(rest[0] if options.get("reduce") else rest)

    theirs = compat_originals.liger("triton_grpo_loss")
    assert_same_from_logits(logits, call, liger.triton_grpo_loss, theirs)


def test_fused_grpo_loss_against_flas_kernels():
    logits, ids, mask, advantages, _, ref = from_logits()

    def call(function, own):
        return function(own, ref, ids, advantages, 0.04, mask, True, True)

    theirs = compat_originals.fla().fused_grpo_loss
    assert_same_from_logits(logits, call, fla.fused_grpo_loss, theirs)


def test_selective_log_softmax_against_ligers_kernel():
    logits, ids, mask, *_ = from_logits()
    theirs = compat_originals.liger("fused_selective_log_softmax")(logits, ids, mask=mask)
    assert_values(liger.fused_selective_log_softmax(logits, ids, mask=mask), theirs, 1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"loss_type": "grpo", "importance_sampling_level": "sequence"}]
)
def test_the_module_against_ligers_in_fp32(options):
    """Enough tokens for the single pass. In bf16, Liger's own gradients are 2% off."""
    rows, length, width, vocab = 8, 1536, 512, 32_000
    with CUDA:
        hidden = torch.randn(rows, length + 1, width, dtype=torch.bfloat16)
        weight = torch.randn(vocab, width, dtype=torch.bfloat16) * (3 / width**0.5)
        ids = torch.randint(vocab, (rows, length))
        mask, advantages, old, ref = rollouts(picked(hidden.float() @ weight.float().T, ids))
    results = []
    for make, dtype in (
        (liger.LigerFusedLinearGRPOLoss, torch.bfloat16),
        (compat_originals.liger("LigerFusedLinearGRPOLoss"), torch.float32),
    ):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in (hidden[:, :-1], weight)]
        module = make(compiled=False, use_bias_correction_kl=True, **options)
        loss, metrics = module(*leaves, ids, mask, advantages, None, ref, old)
        results.append((torch.stack([loss, *metrics]), torch.autograd.grad(loss, leaves)))
    assert_values(results[0][0], results[1][0], 1e-4)
    assert_grads(results[0][1], results[1][1])


def test_rows_past_2_to_the_31_elements():
    rows, length = 16, 1024
    with CUDA:
        logits = torch.zeros(rows, length + 1, VOCAB, dtype=torch.bfloat16)
        ids, expected = torch.full((rows, length), 7), torch.full((rows, length), -11.931215)
    logits[-1, -2, 7], expected[-1, -1] = 10, -2.066589
    assert_values(liger.fused_selective_log_softmax(logits, ids, 1.0), expected)
    loss = fla.fused_grpo_loss(
        logits.requires_grad_(), expected, ids, expected.new_ones(rows), inplace=True
    )
    (grad,) = torch.autograd.grad(loss.sum(), logits)
    assert_grad(grad[:, :-1, 7], expected.double().exp() - 1)
    assert not grad[:, -1].any()


def test_a_forward_from_logits_does_not_wait_for_the_device():
    logits, ids, mask, advantages, old, ref = from_logits(2, 8)
    arguments = (logits.requires_grad_(), old, ref, ids, advantages, mask)
    expected = liger.triton_grpo_loss(*arguments, reduce=True)[0]  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = liger.triton_grpo_loss(*arguments, reduce=True)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(loss, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduce": True, "num_items_in_batch": 40},
        {"reduce": True, "loss_type": "vespo"},
        {"reduce": True, "loss_type": "grpo", "importance_sampling_level": "sequence"},
    ],
)
def test_a_replayed_graph_keeps_nothing_of_earlier_calls(options):
    """Several forwards of other lengths come before any backward. Float64 takes no graph."""
    outputs = []
    for length in (30, 9, 40, 12):
        logits, ids, mask, advantages, old, ref = from_logits(2, length)
        arguments = (old, ref, ids, advantages, mask, 1.0)
        with torch.inference_mode():
            liger.triton_grpo_loss(logits, *arguments, **options)
        leaves = [logits.to(dtype).requires_grad_() for dtype in (torch.float32, torch.float64)]
        outputs.append([(x, liger.triton_grpo_loss(x, *arguments, **options)[0]) for x in leaves])
    for (ours, loss), (twin, exact) in outputs:
        assert_values(loss, exact, 1e-4)
        assert_grads(torch.autograd.grad(loss.sum(), ours), torch.autograd.grad(exact.sum(), twin))
