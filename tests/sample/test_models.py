"""Every kind of model gets the samples of its own forward, on the fast path where it can."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from torch.nn.utils import prune

import policyhead as ph
from tests.sample.common import (
    TORCH,
    assert_equal,
    both_paths,
    path_of_right_samples,
    quiet,
    recent,
    sample,
    sampled,
    tiny,
)
from tests.support import alone, architectures, growing, models
from tests.support.marks import cases
from tests.update.test_models import LONG_ROPE, ON_THE_TREE

pytestmark = quiet


def path_of(model):
    path, error = architectures.check_samples(model, compute=TORCH, max_new_tokens=4)
    assert error <= 1e-5
    return path


@cases("family, options", ON_THE_TREE | {"a logit scale": ("cohere", {})})
def test_a_feature_takes_the_fast_path(family, options):
    assert path_of(tiny(family, **options)) == "fast"


@recent
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "kimi_linear", "nemotron_h"])
def test_a_hybrid_takes_the_fast_path(name):
    pytest.importorskip("tree_recurrence")
    assert path_of(architectures.build(name)) == "fast"


@recent
@cases(
    "name, options, path",
    {
        "latent attention": ("deepseek_v3", {}, "fast"),
        "a mask that is passed by name": ("afmoe", {}, "fast"),
        "shared keys and values": ("gemma3n_text", {"num_kv_shared_layers": 2}, "fast"),
        "Mamba": ("mamba", {}, "padded"),
        "Bloom": ("bloom", {}, "padded"),
        "positions that count the padding": ("bart", {}, "by length"),
        "RWKV": ("rwkv", {}, "uncached"),
    },
)
def test_a_sample_of_architectures(name, options, path):
    assert path_of(architectures.build(name, **options)) == path


RESCALED = {
    "LongRoPE": {
        "rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 40, "factor": 1.6}
    },
    "dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
        "max_position_embeddings": 40,
    },
}


@pytest.mark.parametrize("kind", RESCALED)
def test_rotary_frequencies_that_depend_on_the_rows_length(kind):
    """Rows stay below the threshold of 40, cross it, and start above it."""
    model = tiny(**RESCALED[kind])
    fresh = copy.deepcopy(model)
    long = [*growing.PROMPTS[:2], list(range(10, 48)), list(range(10, 53))]
    for prompts, path in (long, "padded"), ([[6, 7, 20], [6, 7], [22]], "fast"):
        rollouts, found = sampled(model, prompts)
        assert found == path
        assert torch.equal(model.model.rotary_emb.inv_freq, fresh.model.rotary_emb.inv_freq) or (
            kind == "LongRoPE"  # which chooses anew in every call
        )
        for i in range(len(prompts)):
            assert growing.gap(copy.deepcopy(fresh), rollouts[i : i + 1]) <= 1e-5


@cases("family, options", {"fast": ("gpt2", {}), "generate": ("mpt", {"max_seq_len": 64}),
    "learnt": ("gpt_neo", {"attention_types": [[["global"], 2]]})})  # fmt: skip
def test_a_row_may_fill_the_models_positions_beside_one_that_goes_on(family, options):
    prompts = [list(range(3, 63)), [5, 6]]
    rollouts = sample(model := tiny(family, **options), prompts, max_new_tokens=[5, 12])
    assert growing.gap(model, rollouts) <= 1e-5


@cases(
    "options",
    {
        "LoRA": {"target_modules": "all-linear"},
        "on the head": {"target_modules": ["k_proj", "lm_head"]},
        "on the embedding": {"target_modules": ["embed_tokens", "up_proj"]},
        "with a bias": {"lora_bias": True},
        "DoRA": {"use_dora": True},
        "modules to save": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    },
)
def test_an_adapter_takes_the_fast_path(options):
    pytest.importorskip("peft")
    assert path_of(models.with_lora(tiny(), **options).eval()) == "fast"


def test_each_call_sees_the_adapter_of_its_moment_and_merges_none():
    peft = pytest.importorskip("peft")
    model = models.with_lora(tiny()).eval()
    other = peft.LoraConfig(r=3, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model.add_adapter("other", other)
    versions, seen = [x._version for x in model.eval().parameters()], []

    def look():
        rollouts, path = sampled(model, max_new_tokens=2)
        assert (path, growing.gap(model, rollouts) <= 1e-5) == ("fast", True)
        seen.append(float(rollouts.sampler_logp[0][0]))

    look()
    model.set_adapter("other")
    look()
    with model.disable_adapter():
        look()
    model.set_adapter("default")
    look()
    assert len(set(seen)) == 3
    assert seen[0] == seen[3]
    assert [x._version for x in model.parameters()] == versions


def test_prompt_tuning():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    assert path_of(peft.get_peft_model(tiny(), config).eval()) != "fast"


def test_activated_lora_acts_after_its_tokens():
    pytest.importorskip("peft")
    model = models.with_lora(tiny(), alora_invocation_tokens=[7, 8]).eval()
    path_of_right_samples(model)


def in_four_bits(repacks=False):
    """With `repacks`, it acts as on a CPU with AVX-512 BF16, where eval mode multiplies in bf16."""
    bnb = pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    model = tiny(hidden_size=64, intermediate_size=64, head_dim=32).cpu()
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            small = bnb.nn.Linear4bit(64, 64, False, torch.float32, quant_type="nf4")
            small.support_avx512bf16_for_cpu = repacks
            small.load_state_dict(layer.state_dict())
            model.model.set_submodule(name, small.to(models.DEVICE))
    model.to(models.DEVICE).is_loaded_in_4bit = True
    return models.with_lora(model).eval()


def test_qlora():
    model = in_four_bits()
    assert model.model.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    assert path_of(model) == "fast"


def test_four_bits_are_not_repacked_for_a_kernel_with_no_backward():
    model = in_four_bits(repacks=True)
    before = [x.shape for x in model.parameters()]
    ph.score(model, sample(model, max_new_tokens=2))
    assert [x.shape for x in model.parameters()] == before


@pytest.mark.skipif(models.DEVICE.type != "cpu", reason="only a CPU repacks")
def test_four_bits_that_a_plain_call_has_repacked_are_not_trained():
    model = in_four_bits(repacks=True)
    # The layer repacks before it runs a kernel that this CPU may lack.
    with mock.patch("bitsandbytes.matmul_4bit", side_effect=lambda x, *_, **__: x):
        model.model.model.layers[0].mlp.down_proj(torch.zeros(1, 64))
    rollouts = ph.Rollouts(prompt_ids=[[5, 6]], completion_ids=[[7, 8]], advantages=[1.0])
    with pytest.raises(ValueError, match=r"repacked .* Load the model again"):
        ph.forward_backward(model.train(), rollouts, ph.objectives.dapo())
    assert all(x.grad is None for x in model.parameters())


def test_an_adapter_of_your_own_under_pefts_names():
    class Lora(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.r = base, base.out_features
            self.lora_A = torch.nn.Linear(base.in_features, self.r, device=models.DEVICE)

        def forward(self, states):
            return self.base(states) + self.lora_A(states)

    model = tiny()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Lora(mlp.up_proj)
    path_of(model)


def test_an_adapter_on_the_norms():
    peft = pytest.importorskip("peft")
    config = peft.LNTuningConfig(task_type="CAUSAL_LM", target_modules=["input_layernorm"])
    path_of(peft.get_peft_model(tiny(), config).eval())


def test_an_adapter_that_mixes_rows_only_once_it_is_trained():
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "LilyConfig"):
        pytest.skip("this PEFT has no Lily")
    config = peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    assert path_of(peft.get_peft_model(tiny(), config).eval()) == "uncached"


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@cases(
    "change",
    {
        "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
        "normed": torch.nn.utils.weight_norm,
    },
)
def test_a_weight_that_a_hook_makes_is_that_of_the_last_step(change):
    model = tiny()
    change(model.model.layers[0].mlp.up_proj)
    sample(model, max_new_tokens=1)
    growing.step(model, 0.1)
    path_of_right_samples(model)


def test_doras_cache_is_left_empty():
    helpers = pytest.importorskip("peft.helpers")
    if not hasattr(helpers, "DoraCaching"):
        pytest.skip("this PEFT keeps no such cache")
    model = models.with_lora(tiny(), use_dora=True).train()
    caches = [x._dora_cache for x in model.modules() if "_dora_cache" in vars(x)]
    sample(model, max_new_tokens=1)
    with helpers.DoraCaching():
        sample(model, max_new_tokens=1)
        assert caches == [{}] * 4


@both_paths
def test_a_step_inside_the_callers_autocast_shows_in_the_next_samples(family):
    model = tiny(family)
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        sample(model, max_new_tokens=1)
        growing.step(model, 0.1)
        found = sample(model, max_new_tokens=2)
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        assert_equal(found, sample(model, max_new_tokens=2))


@pytest.mark.parametrize("has_lora", [False, True])
def test_fp32_weights_under_autocast_are_as_near_to_fp32_as_the_model_itself(has_lora):
    model = tiny()
    if has_lora:
        pytest.importorskip("peft")
        model = models.with_lora(model).eval()
    # The sampler is only a few percent nearer, and over a hundred tokens chance is more than that.
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        rollouts, path = sampled(model, n=48, max_new_tokens=32)
        data = {"prompt_ids": rollouts.prompt_ids, "completion_ids": rollouts.completion_ids}
        with torch.no_grad():
            own = growing.flat(alone.logps(model, data))
    with torch.no_grad():
        exact = growing.flat(alone.logps(model, data))
    assert path == "fast"
    assert 1e-3 < (growing.flat(rollouts.sampler_logp) - exact).norm() <= (own - exact).norm()


@both_paths
def test_dropout_is_off_and_the_model_stays_in_train_mode(family):
    model = tiny(family, attention_dropout=0.5).train()
    model.gradient_checkpointing_enable()
    rollouts, path = sampled(model)
    assert (path == "fast") == (family == "llama")
    assert all(x.training for x in model.modules())
    assert growing.gap(model.eval(), rollouts) <= 1e-5


def test_rwkv_gets_its_weights_back():
    model = architectures.build("rwkv", rescale_every=1).train()
    before = copy.deepcopy(model.state_dict())
    sample(model, [[5, 6]], max_new_tokens=2)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@both_paths
def test_the_generation_config_gives_only_the_end_tokens(family):
    model = tiny(family)
    expected = sample(model)
    own = model.generation_config
    own.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0, num_beams=2)
    own.update(eos_token_id=list(range(30)), max_new_tokens=1, suppress_tokens=list(range(40, 60)))
    before = own.to_dict()
    assert_equal(sample(model), expected)
    assert model.generation_config is own
    assert own.to_dict() == before


@both_paths
@pytest.mark.parametrize("kind", ["LoRA", "prompt tuning"])
def test_an_adapters_model_keeps_its_generation_config(family, kind):
    peft, base = pytest.importorskip("peft"), tiny(family)
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    if kind == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, own = peft.get_peft_model(base, config).eval(), base.generation_config
    own.eos_token_id = list(range(2, 30))
    first, second = (sample(model, stop_ids=None) for _ in range(2))
    assert not all(first.truncated)
    assert_equal(second, first)
    assert [x.generation_config for x in model.modules() if "generation_config" in vars(x)] == [own]


def test_the_end_tokens_are_those_that_generate_would_take():
    pytest.importorskip("peft")
    model = models.with_lora(tiny()).eval()
    model.generation_config = copy.deepcopy(model.generation_config)
    model.generation_config.eos_token_id = torch.arange(models.VOCAB)
    assert {len(x) for x in sample(model, stop_ids=None).completion_ids} == {1}


def test_generate_warns_once_and_the_fast_path_never():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for model in tiny(), tiny("bloom"):
            for _ in range(2):
                ph.sample(model, [[5, 6]], max_new_tokens=2, compute=TORCH)
    (warning,) = caught
    assert "BloomForCausalLM samples through generate" in str(warning.message)
    assert warning.filename == __file__


def _scaling(model, is_on):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x * 1.5 if is_on else None)


def _in_place(model, is_on):
    def hook(module, args):
        if is_on:
            args[0].add_(0.3)

    model.model.layers[0].mlp.register_forward_pre_hook(hook)


def _skipping(model, is_on):
    model.model.layers[0].register_forward_hook(lambda _, args, x: args[0] if is_on else x)


def _on_logits(model, is_on):
    model.lm_head.register_forward_hook(lambda _, __, x: x.flip(-1) if is_on else None)


def _as_a_forward(model, is_on):
    own = model.model.layers[0].forward
    model.model.layers[0].forward = lambda x, **rest: x if is_on else own(x, **rest)


@pytest.mark.parametrize("change", [_scaling, _in_place, _skipping, _on_logits, _as_a_forward])
@pytest.mark.parametrize("at_first", [True, False])
def test_foreign_code_that_changes_states_even_if_switched_on_later(change, at_first):
    change(model := tiny(), is_on := [True] * at_first)
    prompts = growing.PROMPTS[:2]
    if not at_first:
        path = path_of_right_samples(model, prompts, max_new_tokens=2)
        assert (path == "fast") == (change not in (_on_logits, _as_a_forward))
        is_on.append(True)
    assert path_of_right_samples(model, prompts, max_new_tokens=2) != "fast"


def test_an_adapter_that_was_merged_and_then_disabled_is_not_in_the_16_bit_copies():
    model, autocast = (
        models.with_lora(tiny()).eval(),
        torch.autocast(models.DEVICE.type, torch.bfloat16),
    )
    with autocast, model.disable_adapter():
        expected = sample(model, seed=0)
    for _ in range(2):  # the second time, no trial runs the model's own forward first
        with autocast:  # under which it is also taken out again, with the same rounding
            model.merge_adapter()
        with autocast, model.disable_adapter():
            found = sample(model, seed=0)
        assert list(found.completion_ids) == list(expected.completion_ids)
