"""LoRA on a model in 4 bits."""

import pytest
import torch

from policyhead.train import TrainError
from tests.support import training
from tests.support.training import Recorder, Textbook, assert_close_together, run

bnb, peft = pytest.importorskip("bitsandbytes"), pytest.importorskip("peft")
transformers, on_the_cpu = training.transformers, training.on_the_cpu
pytestmark = pytest.mark.usefixtures("on_the_cpu")
SMALL = {"steps": 1, "batch_size": 8, "max_completion_length": 4}
QLORA = SMALL | {"lora_rank": 2, "load_in_4bit": True}
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return training.save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, **WIDE)


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    """On a processor for which bitsandbytes has a kernel that cannot train."""
    folder, recorder = tmp_path_factory.mktemp("run"), Recorder()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
        run(model, folder, reward=recorder, checkpoint_every=1, **QLORA | {"steps": 2})
    return folder, recorder


def test_the_update_is_that_of_an_adapter_on_the_rounded_weights(model, trained):
    folder, recorder = trained
    rounded = training.load(model)
    for layer in rounded.model.modules():
        if isinstance(layer, torch.nn.Linear):
            small = bnb.functional.quantize_4bit(
                layer.weight.data, quant_type="nf4", compress_statistics=True
            )
            layer.weight.data = bnb.functional.dequantize_4bit(*small)
    adapted = peft.PeftModel.from_pretrained(rounded, folder / "final", is_trainable=True).eval()
    start = training.safetensors.load_file(folder / "checkpoint-1/weights.safetensors")
    assert len(start) == 2 * 7
    assert not adapted.load_state_dict(start, strict=False).unexpected_keys
    textbook = Textbook(adapted)
    textbook.step(recorder.calls[1])
    before, after = (
        training.safetensors.load_file(folder / f"checkpoint-{step}/optimizer.safetensors")
        for step in (1, 2)
    )
    added = {x: after[f"{x}.exp_avg"] - 0.9 * before[f"{x}.exp_avg"] for x in textbook.first}
    assert_close_together(added, textbook.first, 1e-4)
    assert all(row["sampler_gap_max"] < 1e-4 for row in training.metrics(folder))


def test_a_run_resumes_only_in_4_bits(model, trained, tmp_path):
    run(model, tmp_path, **QLORA)
    with pytest.raises(TrainError, match="has load_in_4bit = True, so it cannot go on"):
        run(model, tmp_path, resume=True, **QLORA | {"load_in_4bit": False})
    run(model, tmp_path, resume=True, **QLORA | {"steps": 2})
    training.assert_same_run(tmp_path, trained[0])


def test_a_model_that_was_saved_in_4_bits_trains_only_an_adapter(model, trained, tmp_path):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    small = transformers.AutoModelForCausalLM.from_pretrained(
        model, quantization_config=nf4, device_map="cpu"
    )
    small.save_pretrained(saved := tmp_path / "small")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(saved)
    with pytest.raises(TrainError, match=r"is quantized, .* add --lora-rank"):
        run(saved, tmp_path / "run", **SMALL)
    run(saved, tmp_path / "run", **SMALL, lora_rank=2)
    assert training.metrics(tmp_path / "run") == training.metrics(trained[0])[:1]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("mixtral", {"num_local_experts": 2}, "cannot shrink routed experts"),
        ("llama", {"quantization_config": {"quant_method": "fp8"}}, "quantized in another way"),
    ],
)
def test_a_model_that_would_not_be_in_4_bits_is_refused(kind, options, message, tmp_path):
    folder = training.save_model(tmp_path / "model", kind, **options)
    with pytest.raises(TrainError, match=message):
        run(folder, tmp_path / "run", **QLORA)
