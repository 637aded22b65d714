"""What the first release wrote, and what its users wrote for it, opens in every later one.

The layouts and values here are released, so add to them and never edit them.
"""

import binascii
import dataclasses
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from policyhead._cli import main
from policyhead._train import settings as saved
from policyhead.train import Config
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
#
# `run-d156ed3/` adds what that commit's runs hold besides: checksums, the prompts' digest and more
# settings. Its command had the same first two lines, and then:
#         --learning-rate 0.01 --dtype float32 --eval-prompts prompts.csv --lora-rank 1
#         --lora-modules v_proj --top-k 6 --reward-weights 2 --advantage-scale none --log-samples 0
# `continued-d156ed3/` has the metrics and the last checkpoint's weights from `--resume --steps 4`.
RELEASED = Path(__file__).with_name("format-1")


def released_draws(self, prompts, seed):
    """The sampler of those commits, one token at a time.

    Which tokens a seed gives is no part of the format, but the stored continuations rest on them.
    """
    from policyhead._sample.job import Completion
    from policyhead._update.ragged import RaggedIds

    completions, config = [], self.config
    for number, prompt in enumerate(prompts):
        stream = random.Random(f"{seed} {number}")
        completions.append(x := Completion(number, prompt, config.max_completion_length, 0))
        while x.remaining:
            with torch.no_grad():
                p = self.model(torch.tensor([prompt + x.ids])).logits[0, -1].double().softmax(0)
            p, ids = p.topk(config.top_k) if config.top_k else (p, torch.arange(len(p)))
            place = torch.searchsorted(p.cumsum(0), (1 - stream.random()) * p.sum())
            x.ids.append(int(ids[place]))
            x.logp.append(float((p[place] / p.sum()).log()))
            x.support += [RaggedIds.of_lists([ids.tolist()])] * bool(config.top_k)
            x.has_stopped = x.ids[-1] in self.ends
    return completions


@pytest.fixture
def moved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "moved"))


@pytest.fixture
def as_released(monkeypatch):
    monkeypatch.setattr("policyhead._train.sampler.Sampler.__call__", released_draws)


def resume(run):
    inputs = "--model model --prompts prompts.csv --eval-prompts prompts.csv"
    command = f"train --output-dir {run} --resume --steps 4 {inputs} --reward reward.py:score"
    return main(command.split())


def assert_same_metrics(run, continued):
    rows = zip(training.metrics(Path(run)), training.metrics(Path(continued)), strict=True)
    for ours, released in rows:
        assert {x: ours[x] for x in released} == pytest.approx(released, rel=1e-3, abs=1e-5)


@pytest.fixture
def change_defaults(monkeypatch):
    """Gives `Config` other defaults, as a later release might."""

    def change(**defaults):
        for field in dataclasses.fields(Config):
            if field.name in defaults:
                monkeypatch.setattr(field, "default", defaults[field.name])
                monkeypatch.setattr(Config, field.name, defaults[field.name])
                monkeypatch.setitem(Config.__init__.__kwdefaults__, field.name, field.default)
        assert vars(Config(prompts="p.csv", reward="r.py:f")).items() >= defaults.items()

    return change


@pytest.mark.parametrize("defaults", [{}, {"top_k": 2, "mask_truncated": True}], ids=str)
def test_a_run_that_the_release_made_goes_on_as_the_release_would(
    moved, as_released, change_defaults, defaults, capsys
):
    """The run is older than those two settings."""
    change_defaults(**defaults)
    assert resume("run") == 0
    assert "top_k" not in capsys.readouterr().err
    assert_same_metrics("run", "continued")
    start = training.safetensors.load_file(RELEASED / "run/checkpoint-2/weights.safetensors")
    finals = map(training.weights, (Path("run/final"), Path("continued")))
    assert_close_together(*finals, 1e-4, start)


def test_a_run_with_checksums_goes_on_as_its_release_would(moved, as_released, capsys):
    assert resume("run-d156ed3") == 0
    assert "have changed" not in capsys.readouterr().err  # as another digest of the rows would say
    assert_same_metrics("run-d156ed3", "continued-d156ed3")
    ours, released, start = (
        training.safetensors.load_file(f"{folder}/weights.safetensors")
        for folder in ("run-d156ed3/checkpoint-4", "continued-d156ed3", "run-d156ed3/checkpoint-2")
    )
    assert_close_together(ours, released, 1e-4, start)


def test_a_released_run_goes_on_with_todays_sampler_and_its_own_batch_size(moved):
    assert resume("run-d156ed3") == 0
    assert [row["step"] for row in training.metrics(Path("run-d156ed3"))][-1] == 4
    record = json.loads(Path("run-d156ed3/policyhead.json").read_text())
    assert record["settings"]["sample_batch_size"] == 64


def test_a_released_checksum_still_finds_damage(moved, capsys):
    file = Path("run-d156ed3/checkpoint-2/weights.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert resume("run-d156ed3") == 1
    assert "weights.safetensors is damaged" in capsys.readouterr().err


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


def config_from(*arguments):
    with mock.patch("policyhead._cli.train.train", side_effect=KeyboardInterrupt) as train:
        main(["train", *map(str, arguments)])
    return train.call_args.args[0]


@pytest.mark.parametrize("defaults", [{}, {"steps": 7, "objective": "grpo"}], ids=str)
@pytest.mark.parametrize("first_line", ["", "format = 1"])
def test_a_format_1_config_keeps_its_meaning(first_line, defaults, change_defaults, tmp_path):
    """What a file leaves out is part of what it says."""
    change_defaults(**defaults)
    file = tmp_path / "c.toml"
    file.write_text(f'{first_line}\nprompts = "p.csv"\nreward = "r.py:f"\n')
    expected = FORMAT_1_SETTINGS | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts": "p.csv", "reward": "r.py:f",
        "steps": 100, "batch_size": 16, "group_size": 8, "max_completion_length": 256,
        "reference": False, "kl_coef": 0.0, "learning_rate": 1e-6, "dtype": "auto",
        "output_dir": "policyhead-run", "resume": False, "overwrite": False,
    }  # fmt: skip
    settings = json.loads(json.dumps(vars(config_from("--config", file))))
    assert {name: settings[name] for name in expected} == expected


def test_a_config_with_no_task_gets_the_built_in_ones_settings(tmp_path):
    (file := tmp_path / "c.toml").write_text("seed = 3")
    assert config_from("--config", file) == config_from("--seed", 3, "--sample-batch-size", 64)


def test_every_saved_setting_has_a_value_for_the_runs_that_lack_it():
    """If this fails, add the new setting to format 1's defaults, or retire the old one."""
    written = saved.as_json(Config(prompts="p.csv", reward="r.py:f"))
    assert saved.migrate({"prompts": "p.csv", "reward": "r.py:f"}).keys() == written.keys()


@pytest.mark.parametrize("run", ["run", "run-d156ed3"])
def test_every_released_setting_is_still_understood(run):
    released = json.loads((RELEASED / run / "policyhead.json").read_text())["settings"]
    assert Config(**saved.migrate(released)).max_completion_length == 9


def test_a_retired_setting_is_mapped_in_saved_runs_and_in_configs(
    moved, as_released, monkeypatch, capsys
):
    retired = {"rounds": lambda count: {"epochs": count}, "use_magic": lambda _: {}}
    for file in Path("run/policyhead.json"), Path("run/checkpoint-2/checkpoint.json"):
        file.write_text(file.read_text().replace('"epochs": 2', '"rounds": 2, "use_magic": true'))
    Path("c.toml").write_text("rounds = 3\nuse-magic = true")
    assert resume("run") == 1
    assert "the run has the setting rounds" in capsys.readouterr().err

    monkeypatch.setattr(saved, "_RETIRED", retired)
    assert config_from("--config", "c.toml").epochs == 3
    assert resume("run") == 0
    assert "epochs" not in capsys.readouterr().err
    assert_same_metrics("run", "continued")
