"""Hidden states and head weights from a real model, against float64."""

import os

import pytest
import torch

import policyhead as ph
from policyhead import objectives
from policyhead._cli import demo
from tests.support import reference
from tests.support.helpers import Problem, assert_values


@pytest.fixture(scope="module")
def sampled():
    """A machine with no network can be given a `torch.save` of these three tensors."""
    if path := os.environ.get("POLICYHEAD_ROLLOUTS"):
        hidden, weight, targets = torch.load(path)
        return hidden[:2000].view(4, 500, -1), weight, targets[:2000].view(4, 500)
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(demo.DEFAULT_MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(demo.DEFAULT_MODEL)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    torch.manual_seed(0)
    prompt = tokenizer(["Once upon a time"] * 4, return_tensors="pt")
    with torch.no_grad():
        ids = model.float().generate(**prompt, max_new_tokens=21, do_sample=True, top_k=0)
        hidden = model.model(ids).last_hidden_state
    return hidden[:, :-1].bfloat16(), model.lm_head.weight.detach().bfloat16(), ids[:, 1:]


@pytest.mark.slow
def test_dapo_on_a_real_head(real_place, sampled):
    place = real_place
    hidden, weight, targets = (tensor.to(place.device, copy=True) for tensor in sampled)
    problem = Problem(hidden.requires_grad_(), weight.requires_grad_(), None, targets, targets >= 0)
    batch = problem.batch(drift=0.02)
    out = ph.linear_policy_loss(
        hidden, weight, batch, objectives.dapo(), entropy=True, compute=place.compute()
    )
    logp, entropy, twins = problem.exact()
    assert_values(out.logprobs.logp, logp, 2e-4)
    assert_values(out.logprobs.entropy, entropy, 2e-4)
    per_token = reference.surrogate(
        (logp - batch.old_logp).exp(), batch.advantages[:, None], high=0.28
    )
    exact = torch.autograd.grad(reference.token_mean(per_token, batch.mask), twins)
    for ours, truth in zip(torch.autograd.grad(out.loss, problem.leaves), exact, strict=True):
        assert (ours - truth).norm() < 0.004 * truth.norm()
