"""A patched Hugging Face model gives what its own logits give."""

import copy
import inspect
import pickle

import pytest
import torch

import policyhead as ph
from tests import models
from tests.helpers import assert_values
from tests.models import WAYS, Rollouts, assert_same, gradients

transformers = pytest.importorskip("transformers")


def check(model, ways=WAYS, **inputs):
    data = Rollouts()
    exact = data.loss(model, "logits", **inputs)
    expected = gradients(model, exact)
    for way in ways:
        loss = data.loss(model, way, **inputs)
        assert_values(loss, exact)
        assert_same(gradients(model, loss), expected)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_families(family):
    model, data = models.build(family), Rollouts()
    logp, entropy = data.from_logits(model(**data.inputs).logits)
    assert ph.patch(model) is model
    out = model(**data.inputs, policyhead=data.logprobs)
    assert_values(out.logp, logp)
    assert_values(out.entropy, entropy)
    assert out.aux_loss is None
    check(model)


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
@pytest.mark.parametrize("first", ["patch", "peft"])
def test_lora_on_the_backbone(first, saved):
    pytest.importorskip("peft")
    model = models.build()
    model = models.with_lora(ph.patch(model) if first == "patch" else model, modules_to_save=saved)
    if first == "peft":
        ph.patch(model)
    if saved:
        torch.nn.init.normal_(model.lm_head.modules_to_save["default"].weight, std=0.2)
    check(model)
    data = Rollouts()
    with torch.no_grad(), model.disable_adapter():
        reference = model(**data.inputs, policyhead=data.logprobs).logp
        assert_values(reference, data.from_logits(models.build()(**data.inputs).logits)[0])


def test_the_router_loss_is_the_models_own():
    model, data = ph.patch(models.build("mixtral")), Rollouts()
    inputs = data.inputs | {"output_router_logits": True}
    own = model(**inputs)
    expected = gradients(model, data.loss_of(*data.from_logits(own.logits)) + own.aux_loss)
    out = model(**inputs, policyhead=data.policy_loss)
    assert_values(out.aux_loss, own.aux_loss)
    assert_same(gradients(model, out.loss + out.aux_loss), expected)
    assert_values(model(**inputs, policyhead=data.logprobs).aux_loss, own.aux_loss)


def test_it_generates_saves_and_copies_as_before(tmp_path):
    model, data = models.build(), Rollouts()
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    options = {"input_ids": data.ids[:1], "max_new_tokens": 4, "do_sample": False}
    text = model.generate(**options)
    ph.patch(model)
    assert inspect.signature(model.forward) == signature
    assert list(model.state_dict()) == keys
    assert torch.equal(model.generate(**options), text)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(models.DEVICE)
    assert torch.equal(loaded.generate(**options), text)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.nn.init.normal_(twin.lm_head.weight, std=0.2)
        check(twin)
        assert all(p.grad is None for p in model.parameters())


def test_patching_is_per_instance_idempotent_and_undone():
    model, other = models.build(), models.build()
    before = set(vars(model)), set(vars(model.lm_head))
    forward = ph.patch(model).forward
    assert ph.patch(model).forward is forward
    assert "forward" not in vars(other)
    check(model)
    assert ph.unpatch(ph.unpatch(model)) is model
    assert (set(vars(model)), set(vars(model.lm_head))) == before


def test_compute_is_the_default_of_calls_on_the_head():
    model, data = ph.patch(models.build(), compute=ph.Compute(round_logits=True)), Rollouts()
    ph.patch(model)
    with pytest.raises(ValueError, match="round_logits"):  # which fp32 cannot honour
        model(**data.inputs, policyhead=data.logprobs)
    check(ph.patch(model, compute=ph.Compute(backend="torch")))


def test_an_adapter_on_the_head_is_refused():
    pytest.importorskip("peft")
    with pytest.raises(ValueError, match=r"adapter.*modules_to_save"):
        ph.patch(models.with_lora(models.build(), target_modules=["lm_head"]))
    late = models.with_lora(ph.patch(models.build()), target_modules=["lm_head"])
    with pytest.raises(ValueError, match=r"adapter.*modules_to_save"):
        Rollouts().loss(late, "logprobs")


def test_bad_arguments():
    model, data = ph.patch(models.build()), Rollouts()
    for function in (ph.patch, ph.unpatch):
        with pytest.raises(TypeError, match="Hugging Face causal model"):
            function(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="compute"):
        ph.patch(model, compute="torch")
    with pytest.raises(ValueError, match="no language-model head"):
        ph.patch(model.model)
    with pytest.raises(TypeError, match="function of"):
        model(**data.inputs, policyhead=True)
    with pytest.raises(TypeError, match="must return a LogProbs or a LossOutput"):
        model(**data.inputs, policyhead=lambda hidden, head: hidden)
    with pytest.raises(ValueError, match="labels and policyhead"):
        model(**data.inputs, labels=data.ids, policyhead=data.logprobs)
    check(model)  # a failed call leaves nothing behind
