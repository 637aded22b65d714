"""A tiny random model learns on the Triton kernels, across a resume. Needs no download."""

import pytest

from policyhead._backends import interface as backend
from tests.support import training
from tests.support.training import run


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["auto", "float16"])
@pytest.mark.parametrize(("lora_rank", "in_4bit"), [(None, False), (8, False), (8, True)])
def test_a_short_run_on_the_triton_kernels(dtype, lora_rank, in_4bit, tmp_path, monkeypatch):
    if in_4bit:
        pytest.importorskip("bitsandbytes")
    used, create = [], backend.create
    monkeypatch.setattr(backend, "create", lambda name, *a: used.append(name) or create(name, *a))
    model = training.save_model(tmp_path / "model", hidden_size=64, initializer_range=0.1)
    settings = {
        "reward": lambda completions: [text.split().count("c") / 9 for text in completions],
        "dtype": dtype, "lora_rank": lora_rank, "batch_size": 32, "epochs": 2, "pack_length": 128,
        "reference": True, "kl_coef": 0.01, "sampler_correction": 2, "fused_adamw": True,
        "log_entropy": True, "eval_prompts": training.ROWS * 4, "eval_on_start": True,
        "reduction": "prompt_mean" if lora_rank else None, "load_in_4bit": in_4bit,
    }  # fmt: skip
    run(model, tmp_path / "run", steps=8, **settings)
    rows = run(model, tmp_path / "run", steps=16, resume=True, **settings).metrics
    assert set(used) == {"triton"}
    assert rows[-1]["eval_reward"] > rows[0]["eval_reward"] + 0.3
    gaps = [row["sampler_gap"] for row in rows if "sampler_gap" in row]
    assert gaps
    assert all(gap < 0.05 for gap in gaps)
