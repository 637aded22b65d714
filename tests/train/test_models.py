"""Models that are not a plain Llama are trained and saved as what they are."""

import json
from unittest import mock

import pytest
import torch

from tests.support import training
from tests.support.training import Recorder, Textbook, assert_close_together, run

transformers, peft = training.transformers, pytest.importorskip("peft")
on_the_cpu = training.on_the_cpu
pytestmark = [
    pytest.mark.usefixtures("on_the_cpu"),
    pytest.mark.filterwarnings("ignore:policyhead. this"),
]
SMALL = {"steps": 1, "batch_size": 8, "max_completion_length": 4}
QWEN3_5 = {
    "head_dim": 8, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4,
    "linear_value_head_dim": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1,
}  # fmt: skip


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "initializer_range": 0.07}),
    ],
)
def test_a_model_whose_packed_rows_would_leak_gets_the_update_of_its_rollouts_alone(
    kind, options, tmp_path
):
    folder = training.save_model(tmp_path / "model", kind, **options)
    result = run(folder, tmp_path / "run", reward=(recorder := Recorder()), pack_length=32, **SMALL)
    textbook = Textbook(training.load(folder))
    textbook.step(*recorder.calls)
    assert result.metrics[0]["sampler_gap_max"] < 1e-4
    saved = training.safetensors.load_file(tmp_path / "run/checkpoint-1/optimizer.safetensors")
    assert_close_together({x: saved[f"{x}.exp_avg"] for x in textbook.first}, textbook.first, 1e-4)


@pytest.mark.parametrize(
    ("kind", "coefficient", "micro_batch_size"),
    [
        ("mixtral", "router_aux_loss_coef", 1),
        ("mixtral", "router_aux_loss_coef", 16),
        ("jetmoe", "aux_loss_coef", 2),
    ],
)
def test_the_router_loss_is_that_of_the_whole_update(kind, coefficient, micro_batch_size, tmp_path):
    options = {"num_local_experts": 4, "output_router_logits": True, coefficient: 0.5}
    options |= {"kv_channels": 8, "num_attention_heads": 4} if kind == "jetmoe" else {}
    folder = training.save_model(tmp_path / "model", kind, **options)
    recorder, names = Recorder(), ("prompts", "completions", "completion_ids", "wanted")
    result = run(
        folder, tmp_path / "run", micro_batch_size=micro_batch_size, **SMALL,
        reward=lambda **given: [0 * x for x in recorder(*map(given.get, names))],
    )  # fmt: skip
    model = training.load(folder)
    rows = [torch.tensor(prompt + completion) for prompt, completion, _ in recorder.calls[0]]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1)
    loss = 0.5 * model(ids.clamp(min=0), ids >= 0, output_router_logits=True).aux_loss
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    assert result.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "names", "adapters"),
    [
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, ["experts", "q_proj"], 6),
        (
            "qwen3_5_moe_text",
            {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8,
             **QWEN3_5},
            ["experts.down_proj"],
            2,
        ),
    ],
)  # fmt: skip
def test_lora_can_name_routed_experts(kind, options, names, adapters, tmp_path):
    options = options | {"num_experts_per_tok": 2}
    folder = training.save_model(tmp_path / "model", kind, **options)
    result = run(folder, tmp_path / "run", lora_rank=2, lora_modules=names, **SMALL)
    trained = [x for name, x in training.weights(result.model_dir).items() if "lora_B" in name]
    assert [bool(x.any()) for x in trained] == [True] * adapters
    merged = peft.PeftModel.from_pretrained(training.load(folder), result.model_dir)
    after, before = merged.merge_and_unload().state_dict(), training.load(folder).state_dict()
    name = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(after[name], before[name])


@pytest.fixture(scope="module")
def with_a_tower(tmp_path_factory):
    """Qwen3.5, whose causal class has no vision tower."""
    folder = training.save_model(tmp_path_factory.mktemp("qwen"))
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    config = transformers.Qwen3_5Config(
        text_config=training.SIZES | QWEN3_5 | {
            "rope_parameters": rope | {"mrope_section": [2, 1, 1]},
        },
        vision_config={
            "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2,
            "out_hidden_size": 16, "num_position_embeddings": 4,
        },
    )  # fmt: skip
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    return folder


def test_a_vision_tower_is_kept_as_it_was(with_a_tower, tmp_path):
    result = run(with_a_tower, tmp_path, weight_decay=0.1, **SMALL)
    assert result.metrics[0]["sampler_gap_max"] < 1e-4
    before, after = training.weights(with_a_tower), training.weights(result.model_dir)
    assert before.keys() == after.keys()
    assert all(torch.equal(after[name], x) == ("visual" in name) for name, x in before.items())
    saved = json.loads((result.model_dir / "config.json").read_text())
    assert saved["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert (result.model_dir / "preprocessor_config.json").read_text() == '{"patch_size": 2}'


@pytest.mark.parametrize("in_4_bits", [False, True])
def test_an_adapter_loads_on_the_model_with_its_tower(in_4_bits, with_a_tower, tmp_path):
    if in_4_bits:
        pytest.importorskip("bitsandbytes")
    adapter = run(with_a_tower, tmp_path, lora_rank=2, load_in_4bit=in_4_bits, **SMALL).model_dir
    original = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(with_a_tower)
    loaded = peft.PeftModel.from_pretrained(original, adapter)
    factors = {name: x for name, x in loaded.named_parameters() if "lora_B" in name}
    assert (
        len(factors) == 5 + 4 + 2 * 3
    )  # the linear layers of both kinds of attention, and of the MLPs
    assert all("language_model" in name and x.any() for name, x in factors.items())


def test_a_run_that_the_release_began_without_the_tower_goes_on_without_it(with_a_tower, tmp_path):
    with mock.patch("transformers.AutoModelForImageTextToText", transformers.AutoModelForCausalLM):
        run(with_a_tower, tmp_path, **SMALL)
    file = tmp_path / "checkpoint-1/checkpoint.json"
    released = ("format", "step", "prompts_seen", "layout", "settings")
    file.write_text(json.dumps({name: json.loads(file.read_text())[name] for name in released}))
    for steps in (2, 3):
        result = run(with_a_tower, tmp_path, resume=True, **SMALL | {"steps": steps})
    assert not any("visual" in name for name in training.weights(result.model_dir))


def test_rwkv_is_saved_without_the_rescaling_of_its_eval_mode(tmp_path):
    options = {"rescale_every": 1, "context_length": 64, "attention_hidden_size": 16}
    folder = training.save_model(tmp_path / "model", "rwkv", **options)
    result = run(folder, tmp_path / "run", learning_rate=0, **SMALL | {"group_size": 2})
    assert result.metrics[0]["sampler_gap"] < 1e-5  # on prompts of unlike lengths
    saved = training.weights(result.model_dir)
    torch.testing.assert_close(saved, training.weights(folder), rtol=0, atol=0)
    assert json.loads((result.model_dir / "config.json").read_text())["rescale_every"] == 1


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    """transformers 5.10 validates it strictly when it saves, though not when it loads."""
    folder, kind = training.save_model(tmp_path / "model"), transformers.GenerationConfig
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 0}')

    def strictly(self, *args, save=kind.save_pretrained, **options):
        self.validate(strict=True)
        save(self, *args, **options)

    with mock.patch.object(kind, "save_pretrained", strictly):
        result = run(folder, tmp_path / "run", **SMALL)
    recipe = kind.from_pretrained(result.model_dir)
    assert (recipe.temperature, recipe.eos_token_id, bool(recipe.do_sample)) == (0.6, 0, False)


@pytest.mark.parametrize("keep", [False, True])
def test_special_tokens_reach_the_reward_by_a_setting(keep, tmp_path):
    folder = training.save_model(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=list("abcd")
    )
    tokenizer.save_pretrained(folder)
    run(folder, tmp_path / "run", keep_special_tokens=keep, **SMALL)
    samples = training.samples(tmp_path / "run", "step-000001")
    words = {word for sample in samples for word in sample["completion"].split()}
    assert bool(words & set("abcd")) == keep
    assert "<end>" not in words
