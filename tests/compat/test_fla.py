"""`compat.fla` against the installed FLA: its PyTorch loss in float64, and its kernels."""

import functools
import inspect

import pytest
import torch

from policyhead._backends import interface as backend
from policyhead.compat import fla
from tests.support import compat_originals, reference
from tests.support.helpers import assert_grad, assert_grads, assert_values

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OURS = {
    "torch": fla.grpo_loss_torch,
    "fused": fla.fused_grpo_loss,
    "inplace": functools.partial(fla.fused_grpo_loss, inplace=True),
}


@pytest.fixture(scope="module")
def original():
    return compat_originals.fla()


@pytest.fixture(autouse=True)
def _chosen(place, monkeypatch):
    """The drop-ins have no argument for the backend."""
    monkeypatch.setattr(backend, "choose", lambda *_: place.backend)


def inputs(dtype=torch.float32):
    with torch.device(DEVICE):
        logits = torch.randn(2, 7, 90).to(dtype).requires_grad_()
        with torch.inference_mode():
            ref_logp = torch.randn(2, 6) - 4
        mask = torch.tensor([[1, 0, 1, 1, 0, 0], [1] * 6], dtype=torch.int32)
        return logits, ref_logp, torch.randint(90, (2, 70)), torch.randn(2), mask


@pytest.mark.parametrize("name", ["fused_grpo_loss", "grpo_loss_torch", "grpo_loss_with_old_logps"])
def test_argument_order_and_defaults(original, name):
    ours, theirs = (
        inspect.signature(getattr(x, name)).parameters.values() for x in (fla, original)
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("save_kl", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", OURS)
def test_values_and_gradients(original, name, masked, save_kl, dtype):
    logits, ref_logp, ids, advantages, mask = inputs(dtype)
    twin, rest = reference.wide(logits), (ids, advantages, 0.04, mask if masked else None, save_kl)
    ours, theirs = (
        torch.stack(result) if save_kl else result
        for result in (
            OURS[name](logits, ref_logp, *rest),
            original.grpo_loss_torch(twin, ref_logp.double(), *rest),
        )
    )
    assert ours.dtype == torch.float32
    assert_values(ours, theirs)
    upstream = 10 * torch.randn_like(ours)
    (grad,) = torch.autograd.grad(ours, logits, upstream)
    assert (grad.data_ptr() == logits.data_ptr()) == (name == "inplace")
    assert_grad(grad, torch.autograd.grad(theirs, twin, upstream.double())[0])


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("save_kl", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_against_flas_kernels(original, masked, save_kl, inplace):
    logits, ref_logp, ids, advantages, mask = inputs()
    rest = (ref_logp, ids, advantages, 0.04, mask if masked else None, save_kl, inplace)
    upstream, results = 10 * torch.randn(2 + 2 * save_kl, 6, device=DEVICE), []
    for module in (fla, original):
        own = logits.detach().clone().requires_grad_()
        out = module.fused_grpo_loss(own, *rest)
        out = torch.cat(out) if save_kl else out
        results.append((out, *torch.autograd.grad(out, own, upstream)))
    (ours, our_grad), (theirs, their_grad) = results
    assert_values(ours, theirs)
    assert_grad(our_grad, their_grad)


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("shape", [(0, 7), (2, 1)])
def test_an_empty_batch_stays_on_the_graph(name, shape):
    with torch.device(DEVICE):
        logits, ids = torch.ones(*shape, 9, requires_grad=True), torch.zeros(shape).long()
        loss = OURS[name](logits, torch.zeros(shape)[:, 1:], ids, torch.ones(shape[0]))
    assert loss.shape == (shape[0], shape[1] - 1)
    assert not torch.autograd.grad(loss.sum(), logits)[0].any()


def test_masked_positions_do_not_matter():
    logits, ref_logp, ids, advantages, mask = inputs()
    clean = fla.fused_grpo_loss(logits, ref_logp, ids, advantages, completion_mask=mask)
    ids[:, -6:].masked_fill_(mask == 0, -100)
    dirty_ref = ref_logp.masked_fill(mask == 0, torch.nan)
    unused = torch.nn.functional.pad(mask, (0, 1))[..., None] == 0
    dirty_logits = logits + torch.where(unused, torch.nan, 0.0)
    dirty = fla.fused_grpo_loss(dirty_logits, dirty_ref, ids, advantages, completion_mask=mask)
    assert torch.equal(dirty, clean)
    assert torch.equal(*(torch.autograd.grad(x.sum(), logits)[0] for x in (dirty, clean)))


@pytest.mark.parametrize(
    ("position", "name"), [(1, "ref_logp"), (2, "input_ids"), (3, "advantages")]
)
def test_a_wrong_shape_names_the_argument(position, name):
    arguments = list(inputs()[:4])
    arguments[position] = arguments[position][..., :1]
    with pytest.raises(ValueError, match=name):
        fla.fused_grpo_loss(*arguments)


def logp_inputs():
    with torch.device(DEVICE):
        logps = torch.randn(4, 6) - 4
        leaves = [(logps + x * torch.randn(4, 6)).requires_grad_() for x in (0, 0.5, 0.5)]
        return *leaves, torch.rand(4, 6) < 0.7, 6, torch.randn(4)


@pytest.mark.parametrize(
    ("shape", "options"), [((4,), ()), ((2, 2), (0.04, 0.1)), ((4, 1), (0.5, 1.5))]
)
def test_the_loss_with_old_logps(original, shape, options):
    *leaves, mask, length, rewards = logp_inputs()
    twins, rewards = [reference.wide(x) for x in leaves], rewards.view(shape)
    uncompiled = inspect.unwrap(original.grpo_loss_with_old_logps)
    theirs = uncompiled(*twins, mask, length, rewards.double(), *options)
    dirty = (x.masked_fill(~mask, torch.nan) for x in leaves)
    ours = fla.grpo_loss_with_old_logps(*dirty, mask, length, rewards, *options)
    assert_values(ours, theirs)
    assert_grads(torch.autograd.grad(3 * ours, leaves), torch.autograd.grad(3 * theirs, twins))


@pytest.mark.parametrize(
    ("position", "name"),
    list(enumerate(["logps", "ref_logps", "old_logps", "pad_mask", "logits_to_keep", "rewards"])),
)
def test_the_loss_with_old_logps_names_a_wrong_argument(position, name):
    arguments = list(logp_inputs())
    arguments[position] = 5 if name == "logits_to_keep" else arguments[position][:1]
    with pytest.raises(ValueError, match=f"^{name} must"):
        fla.grpo_loss_with_old_logps(*arguments)
