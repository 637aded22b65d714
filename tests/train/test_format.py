"""What the first release wrote, and what its users wrote for it, opens in every later one.

The layouts and values here are released, so add to them and never edit them.
"""

import binascii
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from policyhead._cli import main
from tests.support import training
from tests.support.training import Recorder, Textbook, assert_close_together

on_the_cpu = training.on_the_cpu
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return training.save_model(tmp_path_factory.mktemp("model"))


# `run/` is what commit 7f2f183 left of this command, less final/ and reward.png:
#     policyhead train --model model --prompts prompts.csv --reward reward.py:score
#         --output-dir run --steps 2 --batch-size 12 --group-size 4 --max-completion-length 9
#         --learning-rate 0.01 --dtype float32 --reference --kl-coef 0.5 --reference-tau 0.3
#         --epochs 2 --micro-batch-size 5 --weight-decay 0.1 --eval-prompts prompts.csv
# `continued/` has the metrics and weights that the same commit reached with `--resume --steps 4`.
RELEASED = Path(__file__).with_name("format-1")


def test_a_run_that_the_release_made_goes_on_as_the_release_would(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "moved"))
    moved = "--model model --prompts prompts.csv --eval-prompts prompts.csv"
    command = f"train --output-dir run --resume --steps 4 {moved} --reward reward.py:score"
    assert main(command.split()) == 0
    rows = zip(training.metrics(Path("run")), training.metrics(Path("continued")), strict=True)
    for ours, released in rows:
        assert {x: ours[x] for x in released} == pytest.approx(released, rel=1e-3, abs=1e-5)
    start = training.safetensors.load_file(RELEASED / "run/checkpoint-2/weights.safetensors")
    finals = map(training.weights, (Path("run/final"), Path("continued")))
    assert_close_together(*finals, 1e-4, start)


def test_a_released_checkpoint_that_lacks_its_reference_is_refused(tmp_path, capsys):
    folder = shutil.copytree(RELEASED / "run", tmp_path / "run")
    (folder / "checkpoint-2/reference.safetensors").unlink()
    task = ["--prompts", f"{RELEASED}/prompts.csv", "--eval-prompts", "none"]
    task += ["--reward", f"{RELEASED}/reward.py:score"]
    assert main(["train", "--output-dir", str(folder), "--resume", *task]) == 1
    assert "reference.safetensors is missing. There is no earlier" in capsys.readouterr().err


def write_format_1(folder, textbook, reference, settings):
    checkpoint = folder / "checkpoint-7"
    checkpoint.mkdir(parents=True)
    weights = {name: p.detach().float() for name, p in textbook.trained.items()}
    moments = {}
    for name in weights:
        moments[f"{name}.step"] = torch.tensor(7.0)
        moments[f"{name}.exp_avg"] = textbook.first[name].float()
        moments[f"{name}.exp_avg_sq"] = textbook.second[name].float()
    training.safetensors.save_file(weights, checkpoint / "weights.safetensors")
    training.safetensors.save_file(moments, checkpoint / "optimizer.safetensors")
    training.safetensors.save_file(reference, checkpoint / "reference.safetensors")
    state = {"format": 1, "step": 7, "prompts_seen": 21, "layout": "replicated"}
    (checkpoint / "checkpoint.json").write_text(json.dumps(state | {"settings": settings}))
    (folder / "policyhead.json").write_text(json.dumps({"format": 1, "settings": settings}))
    (folder / "metrics.jsonl").write_text('{"step": 7, "reward": 0.5}\n')


FORMAT_1_SETTINGS = {
    "steps": 8, "seed": 0, "batch_size": 12, "group_size": 4, "max_completion_length": 9,
    "temperature": 1.0, "sample_batch_size": 64, "objective": "dapo", "objective_options": {},
    "advantage_scale": "group", "reduction": None, "denominator": None, "old_logp": "policy",
    "sampler_correction": None, "reference": True, "kl_coef": 0.5, "kl_estimator": "k3",
    "reference_tau": 0.0, "reference_every": 1, "epochs": 1, "mini_batches": 1,
    "micro_batch_size": None, "pack_length": None, "learning_rate": 0.01,
    "lr_schedule": "constant", "warmup_steps": 0, "warmup_ratio": 0.0, "weight_decay": 0.0,
    "decay_biases_and_norms": True, "fused_adamw": False, "max_grad_norm": 1.0,
    "dtype": "float32", "lora_rank": None, "lora_alpha": None, "lora_modules": [],
    "eval_prompts": None, "eval_every": 0, "eval_on_start": False, "log_entropy": False,
    "log_with": [], "checkpoint_every": 50, "keep_checkpoints": 2, "push_to_hub": None,
    "prompts": "<a Python object>", "reward": "<a Python object>",
}  # fmt: skip


def test_format_1_opens_and_a_newer_one_is_refused(model, tmp_path, monkeypatch, capsys):
    textbook = Textbook(training.load(model), kl=0.5)
    textbook.updates = 7
    for (name, p), q in zip(textbook.trained.items(), textbook.reference.parameters(), strict=True):
        p.data, q.data = p + 0.05 * torch.randn_like(p), q + 0.05 * torch.randn_like(q)
        textbook.first[name], textbook.second[name] = torch.randn_like(p), 1 + torch.rand_like(p)
    start = {name: p.detach().clone() for name, p in textbook.trained.items()}
    reference = {name: q.detach().float() for name, q in textbook.reference.named_parameters()}
    folder = tmp_path / "run"
    write_format_1(folder, textbook, reference, FORMAT_1_SETTINGS | {"model": str(model)})

    command = ["train", "--output-dir", str(folder), "--resume"]
    assert main(command) == 1
    assert "from Python" in capsys.readouterr().err
    (tmp_path / "p.json").write_text(json.dumps(training.ROWS))
    monkeypatch.setattr("policyhead._train.user_code.Loader.__call__", lambda *_: recorder)
    recorder = Recorder()
    command += ["--prompts", str(tmp_path / "p.json"), "--reward", "r.py:f"]
    assert main(command) == 0
    textbook.step(*recorder.calls)
    # The order of the prompts is not saved, so it is part of the format.
    assert [prompt for prompt, _, _ in recorder.calls[0][::4]] == [[9, 10], [7, 5], [6, 7, 8]]
    before, row = training.metrics(folder)
    assert before == {"step": 7, "reward": 0.5}
    assert row["kl"] == pytest.approx(textbook.rows[0]["kl"], rel=1e-3)
    expected = {name: p.detach() for name, p in textbook.trained.items()}
    assert_close_together(training.weights(folder / "final"), expected, 1e-4, start)

    (folder / "checkpoint-8/checkpoint.json").write_text('{"format": 2}')
    assert main(command) == 1
    assert "has format 2, but this policyhead reads up to 1" in capsys.readouterr().err


def test_a_run_is_written_in_the_format_that_it_declares(model, tmp_path):
    """If this fails, raise FORMAT, and give the new layout tests of its own."""
    training.run(model, tmp_path, steps=1, reference=True, lora_rank=2, lora_modules=["q_proj"])
    checkpoint = tmp_path / "checkpoint-1"
    state, record = (
        json.loads(path.read_text())
        for path in (checkpoint / "checkpoint.json", tmp_path / "policyhead.json")
    )
    assert record == {"format": 1, "settings": state.pop("settings")}
    assert record["settings"].keys() >= FORMAT_1_SETTINGS.keys() | {"model"}
    later = {name: state.pop(name) for name in ("prompts_digest", "frozen_towers", "checksums")}
    assert state == {"format": 1, "step": 1, "prompts_seen": 3, "layout": "replicated"}
    weights = (checkpoint / "weights.safetensors").read_bytes()
    assert later["checksums"]["weights.safetensors"] == f"{binascii.crc32(weights):08x}"
    names = {
        f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{factor}.default.weight"
        for layer in (0, 1)
        for factor in "AB"
    }
    moments = {f"{name}.{key}" for name in names for key in ("step", "exp_avg", "exp_avg_sq")}
    tensors = {
        path.name: set(training.safetensors.load_file(path))
        for path in checkpoint.iterdir()
        if path.name != "checkpoint.json"
    }
    assert tensors == {
        "weights.safetensors": names,
        "reference.safetensors": names,
        "optimizer.safetensors": moments,
    }


@pytest.mark.parametrize("first_line", ["", "format = 1"])
def test_a_format_1_config_keeps_its_meaning(first_line, tmp_path):
    """What a file leaves out is part of what it says."""
    file = tmp_path / "c.toml"
    file.write_text(f'{first_line}\nprompts = "p.csv"\nreward = "r.py:f"\n')
    with mock.patch("policyhead._cli.train.train", side_effect=KeyboardInterrupt) as train:
        main(["train", "--config", str(file)])
    expected = FORMAT_1_SETTINGS | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts": "p.csv", "reward": "r.py:f",
        "steps": 100, "batch_size": 16, "group_size": 8, "max_completion_length": 256,
        "reference": False, "kl_coef": 0.0, "learning_rate": 1e-6, "dtype": "auto",
        "output_dir": "policyhead-run", "resume": False, "overwrite": False,
    }  # fmt: skip
    settings = json.loads(json.dumps(vars(train.call_args.args[0])))
    assert {name: settings[name] for name in expected} == expected
