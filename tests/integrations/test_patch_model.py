"""A patched Hugging Face model gives what its own logits give."""

import copy
import dataclasses
import inspect
import pickle
import subprocess
import sys
import types

import pytest
import torch

import policyhead as ph
from tests.support import models
from tests.support.helpers import assert_values
from tests.support.models import WAYS, Rollouts, assert_same, gradients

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


ADAPTED_HEADS = {
    "LoRA": ("phi", {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 5}),
    "LoRA, tied and capped": ("gemma2", {"target_modules": ["lm_head"], "use_rslora": True}),
    "trainable tokens, tied": ("qwen2", {"trainable_token_indices": [7, 12, 40]}),
    "trainable tokens, of the head": ("llama", {"trainable_token_indices": {"lm_head": [7, 12]}}),
}


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|tied)")
@pytest.mark.parametrize("name", ADAPTED_HEADS)
def test_an_adapter_on_the_head(name):
    pytest.importorskip("peft")
    family, options = ADAPTED_HEADS[name]
    model = ph.patch(models.with_lora(models.build(family), **options))
    for key, parameter in model.named_parameters():
        if "trainable_tokens_delta" in key:
            torch.nn.init.normal_(parameter, std=0.2)
    check(model)
    data = Rollouts()
    with torch.no_grad():
        adapted = data.loss(model, "logprobs")
        with model.disable_adapter():
            assert_values(data.loss(model, "logprobs"), data.loss(model, "logits"))
            assert abs(data.loss(model, "logprobs") - adapted) > 1e-3
        model.merge_adapter()
        assert_values(data.loss(model, "logprobs"), data.loss(model, "logits"))


def test_the_dropout_of_an_adapter_on_the_head_acts():
    pytest.importorskip("peft")
    options = {"target_modules": ["lm_head"], "lora_dropout": 0.5}
    model, data = ph.patch(models.with_lora(models.build(), **options)).train(), Rollouts()
    assert data.loss(model, "logprobs") != data.loss(model, "logprobs")
    check(model.eval())


def test_other_adapters_on_the_head_are_refused():
    pytest.importorskip("peft")
    with pytest.raises(ValueError, match=r"adapter.*modules_to_save"):
        ph.patch(models.with_lora(models.build(), target_modules=["lm_head"], use_dora=True))
    late = models.with_lora(ph.patch(models.build()), target_modules=["lm_head"])
    late.lm_head.base_layer.register_forward_hook(lambda module, inputs, logits: 2 * logits)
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
    with pytest.raises(TypeError, match=r"must return tensors, .* got Head"):
        model(**data.inputs, policyhead=lambda hidden, head: (hidden, head))
    with pytest.raises(ValueError, match="Packing takes only share"):
        ph.patch(model, packing=ph.Packing(max_tokens=8))
    with pytest.raises(ValueError, match="labels and policyhead"):
        model(**data.inputs, labels=data.ids, policyhead=data.logprobs)
    check(model)  # a failed call leaves nothing behind


def test_a_function_that_raises_or_calls_the_model_again():
    model, data = ph.patch(models.build()), Rollouts()
    with pytest.raises(ZeroDivisionError):
        model(**data.inputs, policyhead=lambda hidden, head: 1 / 0)
    for way in ("logits", "logprobs"):
        with pytest.raises(RuntimeError, match="called while the function"):
            model(**data.inputs, policyhead=lambda hidden, head, way=way: data.loss(model, way))
    check(model)
    other = ph.patch(models.build("gemma2"))  # another model may run there
    out = model(**data.inputs, policyhead=lambda *_: other(**data.inputs, policyhead=data.logprobs))
    assert_values(out.logp, data.from_logits(other(**data.inputs).logits)[0])


def test_a_vision_language_model():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(
        **sizes, num_attention_heads=2, image_size=8, patch_size=8
    )
    text = models.build(device="cpu").config
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=text,
        image_token_index=models.VOCAB - 1,
        vision_feature_layer=-1,
    )
    model = ph.patch(transformers.LlavaForConditionalGeneration(config).to(models.DEVICE))
    ids = Rollouts().ids.clone()
    ids[:, 0] = config.image_token_index
    with torch.backends.cudnn.flags(enabled=False):  # its convolutions round to TF32
        check(model, input_ids=ids, pixel_values=torch.randn(4, 3, 8, 8).to(models.DEVICE))
    assert model.model.vision_tower.get_input_embeddings().weight.grad.any()


def finishing(finish):
    """A Llama whose forward goes on to apply `finish` to its logits. No config says so."""

    class Model(transformers.LlamaForCausalLM):
        def forward(self, input_ids, **options):
            out = super().forward(input_ids, **options)
            out.logits = finish(out.logits)
            return out

    model = models.build()
    model.__class__ = Model
    return model


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z[..., :-3],
        lambda z: 3 * torch.tanh(z.float() / 5) * 0.7,
        lambda z: z.div_(3),
    ],
    ids=["padded vocabulary", "scale after the cap", "in place"],
)
def test_the_head_is_read_off_the_forward(finish):
    check(ph.patch(finishing(finish)))


@pytest.mark.parametrize(
    "finish",
    [
        lambda z: z.clamp(-20, 20),
        lambda z: z.index_fill(-1, torch.tensor([40], device=z.device), -1e9),
        lambda z: z.log_softmax(-1),
        lambda z: z.flip(-1),
        lambda z: -z,
        lambda z: z[:, -1:],
    ],
    ids=["clamp", "banned token", "normalised", "permuted", "negated", "last position"],
)
def test_other_logits_are_refused(finish):
    model = finishing(finish)
    with pytest.raises(ValueError, match=r"cannot serve this Model.*token_logprobs"):
        ph.patch(model)
    assert "forward" not in vars(model)


def test_a_changed_head_is_refused():
    model = models.build()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), False)
    with pytest.raises(ValueError, match="quantised"):
        ph.patch(model)
    model = models.build()
    model.lm_head.forward = lambda hidden: hidden @ model.lm_head.weight.T + 1
    with pytest.raises(ValueError, match="forward was replaced"):
        ph.patch(model)
    model = ph.patch(models.build())
    check(model)
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / 0.99)
    with pytest.raises(ValueError, match="a hook on the head"):
        check(model)


def test_what_comes_before_the_head_is_kept():
    model = ph.patch(models.build())
    model.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0].sin())
    torch.nn.utils.parametrizations.weight_norm(model.lm_head)
    check(model)


def test_resizing_after_patching():
    model = ph.patch(models.build())
    check(model)
    model.resize_token_embeddings(models.VOCAB + 5, mean_resizing=False)
    check(model)


def test_a_new_scale_or_cap_after_patching():
    capped, scaled = ph.patch(models.build("gemma2")), ph.patch(models.build("cohere"))
    for value in (2.0, 5.0, None):
        capped.config.final_logit_softcapping, scaled.logit_scale = value, value or 1
        check(capped)
        check(scaled)


def test_patching_before_the_weights_exist():
    with torch.device("meta"):
        model = ph.patch(models.build("gemma2", "meta"))
    real = models.build("gemma2")
    model.model, model.lm_head = real.model, real.lm_head
    check(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model = ph.patch(models.build("qwen2"))
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    check(model)


def test_the_models_own_arguments_still_apply():
    model, data = ph.patch(models.build()), Rollouts()
    expected = model(**data.inputs, policyhead=None).logits[:, -3:].log_softmax(-1)[..., 5]
    targets = torch.full_like(data.ids[:, -3:], 5)
    with torch.inference_mode():
        out = model(
            *data.inputs.values(),
            logits_to_keep=3,
            return_dict=False,
            policyhead=lambda hidden, head: ph.linear_logprobs(hidden, head, targets),
        )
    assert_values(out.logp, expected)


def test_an_unused_entropy_gets_no_gradient():
    """Even one of zeros would cost another pass over the vocabulary."""
    model, data, seen = ph.patch(models.build()), Rollouts(), []

    def logprobs(hidden, head):
        out = data.logprobs(hidden, head)
        out.entropy.register_hook(seen.append)
        return out

    out = model(**data.inputs, policyhead=logprobs)
    out.logp.mul_(2).sum().backward()
    assert model.lm_head.weight.grad.any()
    assert all(grad is None for grad in seen)


def test_an_offloaded_head():
    accelerate = pytest.importorskip("accelerate")
    model, data = ph.patch(models.build("phi")), Rollouts()
    expected = data.from_logits(model(**data.inputs).logits)[0]
    accelerate.cpu_offload(model, models.DEVICE)
    assert model.lm_head.weight.is_meta
    with torch.no_grad():
        assert_values(model(**data.inputs, policyhead=data.logprobs).logp, expected)


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("first", ["patch", "prepare"])
def test_accelerates_autocast(accelerator, first):
    model, data = models.build(), Rollouts()
    signature = inspect.signature(model.forward)
    model = accelerator.prepare(ph.patch(model) if first == "patch" else model)
    forward = model.forward
    assert (ph.patch(model).forward is forward) == (first == "patch")
    assert inspect.signature(model.forward).parameters == signature.parameters

    def inspecting(hidden, head):
        seen.append((torch.is_autocast_enabled(hidden.device.type), head.weight))
        return data.policy_loss(hidden, head)

    seen, twin = [], copy.deepcopy(model)
    for each in (model, twin):
        out = each(**data.inputs, policyhead=inspecting)
        assert isinstance(out, ph.LossOutput)
        assert out.loss.dtype == torch.float32
        assert out.metrics["entropy"] > 0
        assert seen[-1][0]
        assert seen[-1][1] is each.lm_head.weight
    check(accelerator.unwrap_model(model, keep_fp32_wrapper=False))


@pytest.mark.parametrize("way", ["logprobs", "policy_loss"])
def test_results_are_the_same_records_once_deepspeed_is_imported(monkeypatch, way):
    model, data = ph.patch(models.build()), Rollouts()
    monkeypatch.setitem(sys.modules, "deepspeed.runtime.engine", types.SimpleNamespace())
    check(model)
    out = model(**data.inputs, policyhead=getattr(data, way))
    record = ph.LogProbs if way == "logprobs" else ph.LossOutput
    first = dataclasses.fields(record)[0].name
    for twin in (type(out)(iter(out)), dataclasses.replace(out), copy.copy(out)):
        assert isinstance(twin, record)
        assert getattr(twin, first) is getattr(out, first)
    with pytest.raises(dataclasses.FrozenInstanceError):
        out.aux_loss = None


@pytest.mark.slow
@pytest.mark.compile
def test_a_compiled_model_is_not_compiled_again_for_each_function():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = models.build("gemma2")
    expected = gradients(model, Rollouts().loss(model, "logits"))
    compiled, counts = ph.patch(torch.compile(model, backend=backend)), []
    for way in WAYS * 2:
        assert_same(gradients(model, Rollouts().loss(compiled, way)), expected)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0
    whole = torch.compile(model, backend="eager", fullgraph=True)  # as generation compiles it
    assert_same(gradients(model, Rollouts().loss(whole, "logits")), expected)


def test_importing_policyhead_imports_no_peer():
    code = "import sys, policyhead; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "policyhead.integrations._trl" in loaded
    assert {"triton", "transformers", "trl", "peft", "verl", "deepspeed"}.isdisjoint(loaded)


def test_a_changed_copy_of_the_head_keeps_the_patchs_compute():
    model = ph.patch(models.build(), compute=ph.Compute(workspace_bytes=1))
    ids = torch.ones(1, 3, dtype=torch.int64, device=models.DEVICE)
    with pytest.raises(ValueError, match="workspace_bytes=1 is too small"):
        model(
            ids,
            policyhead=lambda hidden, head: ph.linear_logprobs(
                hidden, dataclasses.replace(head, logit_scale=2.0), ids
            ),
        )
