"""`policyhead train`: its flags, its TOML file, its messages and what it leaves."""

import dataclasses
import glob
import json
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
import types
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from policyhead import objectives
from policyhead._cli import main
from policyhead._cli import train as command
from policyhead.train import Config, TrainError
from tests.support import training

ROOT = Path(__file__).parents[2]
TASK = ["--prompts", "p.jsonl", "--reward", "r.py:score"]


on_the_cpu, model = training.on_the_cpu, training.model
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("p.jsonl").write_text("\n".join(map(json.dumps, training.ROWS)))
    Path("r.py").write_text(training.REWARD_FILE)


def flags(settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif name == "reward" and isinstance(value, list):
            words += [word for one in value for word in ("--reward", one)]
        elif isinstance(value, dict):
            words += [f"--{name}", *(f"{key}={x}" for key, x in value.items())]
        else:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def tiny(model, **settings):
    task = {"model": model, "prompts": "p.jsonl", "reward": "r.py:score"}
    return ["train", *flags(task | training.SETTINGS | settings)]


def parsed(*words):
    with mock.patch.object(command, "train", side_effect=KeyboardInterrupt) as train:
        assert main(["train", *words]) == 130
    return train.call_args.args[0]


EVERYTHING = {
    "model": "some/model", "prompts": "a.csv", "reward": "b.py:f", "output_dir": "out", "steps": 3,
    "seed": 4, "batch_size": 6, "group_size": 3, "max_completion_length": 5, "temperature": 0.5,
    "sample_batch_size": 2, "objective": "gspo", "advantage_scale": "none", "reduction": "sum",
    "sampler_correction": 3.0, "reference": True, "kl_coef": 0.1, "kl_estimator": "k2+",
    "reference_tau": 0.1, "reference_every": 2, "epochs": 2, "mini_batches": 2,
    "micro_batch_size": 1, "pack_length": 99, "learning_rate": 3e-5, "lr_schedule": "cosine",
    "warmup_steps": 1, "weight_decay": 0.1, "decay_biases_and_norms": False, "fused_adamw": True,
    "max_grad_norm": 2.0, "dtype": "float16", "lora_rank": 4, "lora_alpha": 8.0,
    "lora_modules": ["q", "v"], "eval_prompts": "c.csv", "eval_every": 2, "eval_on_start": True,
    "log_entropy": True, "log_with": ["wandb", "tensorboard"], "checkpoint_every": 1,
    "keep_checkpoints": 0, "overwrite": True, "push_to_hub": "me/it",
    "dataset_config": "main", "split": "dev", "prompt_column": "Task", "text_prompts": "chat",
    "system_prompt": "Be brief.", "max_prompt_length": 7, "skip_overlong_prompts": True,
    "reward_timeout": 2.5, "keep_special_tokens": True, "top_k": 5, "top_p": 0.9,
    "mask_truncated": True, "activation_checkpointing": True, "eval_dataset_config": "hard",
    "log_samples": 3, "log_samples_every": 4, "export_every": 5, "teacher": "some/other",
    "teacher_coef": 0.2, "load_in_4bit": True,
    "objective_options": {"clip_low": 0.1, "level": "token"}, "kl_options": {"max_gap": 20},
    "chat_template_kwargs": {"enable_thinking": False}, "teacher_options": {"kind": "jsd"},
}  # fmt: skip
THE_REST = {
    "prompts": "a.csv", "reward": ["b.py:f", "c.d:g"], "reward_weights": [1.0, -0.5],
    "denominator": 7.0, "old_logp": "sampler", "warmup_ratio": 0.5, "resume": True,
    "eval_split": "test", "eval_every": 2,
}  # fmt: skip


@pytest.mark.parametrize("settings", [EVERYTHING, THE_REST])
def test_flags_toml_and_python_give_the_same_config(settings):
    lines = [
        "\r\n".join([f"[{name}]", *(f"{k} = {json.dumps(v)}" for k, v in x.items())])
        if isinstance(x, dict)
        else f"{name} = {json.dumps(x)}"
        for name, x in settings.items()
    ]
    Path("c.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert parsed(*flags(settings)) == Config(**settings)
    # A file that leaves it out has format 1's default.
    assert parsed("--config", "c.toml") == Config(**{"sample_batch_size": 64} | settings)


def test_every_field_is_tested_and_documented():
    names = {field.name for field in dataclasses.fields(Config)}
    assert names == EVERYTHING.keys() | THE_REST.keys()
    assert names <= set(re.findall(r"`(\w+)`", (ROOT / "docs/train.md").read_text("utf-8")))


def test_flags_win_over_the_example_file_whose_inputs_are_beside_it():
    file = str(ROOT / "examples/train/config.toml")
    config = parsed("--config", file, "--steps", "1", "--objective-options", "clip_low=0.1")
    assert (config.steps, config.kl_coef) == (1, 0.01)
    assert config.objective_options == {"clip_low": 0.1, "clip_high": 0.28}
    assert config.prompts == str(ROOT / "examples/train/prompts.jsonl")


def test_another_objective_leaves_the_files_options_out(capsys):
    Path("c.toml").write_text("[objective_options]\nclip_high = 0.3")
    words = ["--config", "c.toml", *TASK, "--objective"]
    same = parsed(*words, "dapo", "--objective-options", "clip_low=0.1")
    assert same.objective_options == {"clip_low": 0.1, "clip_high": 0.3}
    assert parsed(*words, "cispo").objective_options == {}
    (line,) = capsys.readouterr().err.splitlines()
    assert "cispo replaces dapo, whose options (clip_high) are left out" in line


def test_none_unsets_what_a_file_has_set():
    Path("c.toml").write_text('reduction = "sum"\npack_length = 999\npush_to_hub = "me/it"')
    unset = flags(dict.fromkeys(("reduction", "pack_length", "push_to_hub"), "none"))
    assert parsed("--config", "c.toml", *TASK, *unset) == parsed(*TASK, "--sample-batch-size", "64")


def test_the_example_runs(model):
    file = str(ROOT / "examples/train/config.toml")
    assert main(["train", "--config", file, *flags({"model": model, "steps": 1})]) == 0
    assert training.metrics(Path("policyhead-run-capitals"))[0]["kl"] == 0


def test_only_the_built_in_task_changes_the_defaults():
    assert (parsed().max_completion_length, parsed(*TASK).max_completion_length) == (12, 256)
    assert parsed("--steps", "3").steps == 3


@pytest.mark.parametrize(
    ("words", "toml", "message"),
    [
        ("--kl-coef 0.1", "", "kl_coef needs reference"),
        ("--reference-tau 0.1", "", "reference_tau needs reference"),
        ("--reference --kl-estimator k9", "", "estimator must be"),
        ("--old-logp sampler --sampler-correction 2", "", "give only one"),
        ("--denominator 0", "", "denominator must be above 0"),
        ("--denominator -3", "", "denominator must be above 0"),
        ("--denominator nan", "", "denominator must be a number"),
        ("--denominator 3 --reduction sum", "", "contradict"),
        ("--warmup-steps 1 --warmup-ratio 0.1", "", "contradict"),
        ("--resume --overwrite", "", "contradict"),
        ("--batch-size 12", "", r"multiple of group_size \(8\)"),
        ("--mini-batches 17", "", "more than the batch_size"),
        ("--pack-length 100", "", "must hold a prompt"),
        ("--lora-alpha 4", "", "lora_alpha needs lora_rank"),
        ("--load-in-4bit", "", "load_in_4bit needs lora_rank"),
        ("--eval-on-start", "", "eval_on_start needs eval_prompts"),
        ("--objective GRPO", "", r"did you mean grpo\?"),
        ("--objective cispo --objective-options clip_low=1", "", "it has max_ratio, min_ratio"),
        ("--objective-options clip_low=2", "", "clip_low must be"),
        ("--objective r.py:score", "", "objective: score.. missing"),
        ("--prompts missing.csv", "", "cannot read missing.csv"),
        ("--reward r.py:nope", "", "defines no nope"),
        ("--output-dir r.py", "", "is a file"),
        ("--reward-weights 1 2", "", "has 2 values, but there are 1 rewards"),
        ("--text-prompts raw --system-prompt a", "", "takes no system_prompt"),
        ("--top-k 1025", "", "top_k must be at most 1024"),
        ("--kl-options max_gap=1", "", "kl_options needs reference"),
        ("--reference --kl-options gap=1", "", "the KL: .*'gap'"),
        ("--teacher t", "", "ignores teacher; add --teacher-coef"),
        ("--objective distill", "", "add --teacher"),
        ("--teacher t --objective distill --teacher-coef 1", "", "has a teacher already"),
        ("--teacher t --objective distill --advantage-scale none", "", "ignore advantage_scale"),
        ("--temperature 1e-40", "", "temperature must be at least 1e-30"),
        ("--reward-weights 1e308", "", "reward_weights must lie between"),
        ("--split test", "", "a file has no configs or splits"),
        ("--batch-size 8000000000", "", "batch_size must be at most"),
        pytest.param("--seed " + "9" * 400, "", "at most 308 digits", id="400 digits"),
        pytest.param("", "steps = " + "9" * 5000, "at most 308 digits", id="5000 digits"),
        pytest.param("", "steps = 0x" + "f" * 5000, "at most 308 digits", id="hexadecimal"),
        pytest.param("", "a = " + "[" * 20_000, "nested at most 64", id="nested lists"),
        pytest.param("", "objective_options" + ".a" * 99 + "= 1", "at most 64", id="nested keys"),
        pytest.param("", "a." * 30_000 + "a = 1", "at most 1,000 dots", id="a key of many parts"),
        pytest.param("", "#" * 100_001, "more than 100,000 bytes", id="a large file"),
        pytest.param("", "a" * 90_000 + " = 1", "unknown key aaa", id="a long key"),
        ("", '"\\u001b[2J" = 1', r"unknown key \\x1b\[2J"),
        ("", "step = 3", r"c.toml: unknown key step \(did you mean steps\?\)"),
        ("", "[train]\nsteps = 3", "unknown key train; settings go under no"),
        ("", 'steps = "3"', "c.toml: steps must be a whole number, got '3'"),
        ("", "steps = 2.5", "steps must be a whole number"),
        ("", "seed = true", "seed must be a whole number"),
        ("", "reference = 1", "must be true or false"),
        ("", 'dtype = "fp8"', "one of auto, float32"),
        ("", "steps = 3\nsteps 4", "not valid TOML.*line 2"),
        ("", "steps =\xa03", "not valid TOML.*no-break spaces"),
        ("", "kl_coef = 0\nkl-coef = 0", "given twice"),
        ("", 'prompts = ["a.csv", "b.csv"]', "c.toml: prompts must be text, got"),
        ("", "new_key = 1\nformat = 2", "c.toml has format 2, but this policyhead reads up to 1"),
        ("", 'format = "csv"', "format must be a whole number"),
    ],
)
def test_a_mistake_ends_in_one_line_before_any_model_loads(words, toml, message, capsys):
    Path("c.toml").write_text(toml, "utf-8")
    with mock.patch("policyhead._train.loop.run") as run:
        task = TASK[2:] if words.startswith("--prompts") else TASK
        assert main(["train", "--config", "c.toml", *task, *words.split()]) == 1
    printed = capsys.readouterr().err
    assert re.fullmatch(f"policyhead: .*{message}.*\n", printed)
    assert len(printed) < 1100
    assert not run.called
    assert not Path("policyhead-run").exists()


def test_a_flag_that_replaces_an_earlier_one_says_so(capsys):
    assert parsed(*TASK, "--steps", "3", "--steps", "4").steps == 4
    assert "--steps is given twice, so 4 replaces 3" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        parsed(*TASK, "--prompts", "q.csv")
    assert "--prompts: given twice; name several files with a glob" in capsys.readouterr().err
    for name in "--config", "--split", "--dataset-config":
        with pytest.raises(SystemExit):
            parsed(*TASK, name, "a", name, "b")
        assert f"{name}: given twice" in capsys.readouterr().err


def test_a_files_rewards_and_glob_are_found_next_to_it(tmp_path):
    folder = tmp_path / "task [2]"
    folder.mkdir()
    for name in ("r.py", "p.jsonl"):
        shutil.copy(name, folder)
    (folder / "c.toml").write_text('prompts = "p*.jsonl"\nreward = ["r.py:score", "math:exp"]')
    config = parsed("--config", str(folder / "c.toml"))
    assert config.reward == (f"{folder}/r.py:score", "math:exp")
    assert glob.glob(config.prompts) == [str(folder / "p.jsonl")]


def test_a_flag_that_is_unknown_or_alone(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", "--step", "3"])
    assert main(["train", "--prompts", "p.jsonl"]) == 1
    assert main(["train", "--resume", "--output-dir", "typo"]) == 1
    unknown, alone, no_run = capsys.readouterr().err.splitlines()
    assert "--step 3" in unknown
    assert "--prompts needs --reward" in alone
    assert "typo holds no run to resume" in no_run


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_completion_length": 60}, r"p.jsonl, line 4: .* 5 tokens .* context \(64\)"),
        ({"max_prompt_length": 2}, "p.jsonl, line 2: .* 3 tokens, but max_prompt_length is 2"),
        ({"max_completion_length": 64, "skip_overlong_prompts": True}, "none is left"),
        ({"chat_template_kwargs": {"think": 0}}, "template does not use think"),
        ({"lora_rank": 2, "lora_modules": ["q_proj", "nope"]}, "no such layer"),
        ({"model": "."}, "cannot load the model"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_model_that_does_not_fit_the_settings(settings, message, model, capsys):
    assert main(tiny(settings.pop("model", model), **settings)) == 1
    assert re.search(f"policyhead: .*{message}.*\n$", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "use micro_batch_size"),
        ("ACCELERATE_MIXED_PRECISION", "bf16", "mixed_precision is bf16"),
    ],
)
def test_a_launch_that_contradicts_the_settings(variable, value, message, model, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(TrainError, match=message):
        training.run(model, "out")


@pytest.mark.slow
def test_help_and_mistakes_need_no_extra_and_a_missing_extra_is_named():
    script = """
import sys
for name in "transformers accelerate peft pyarrow matplotlib safetensors".split():
    sys.modules[name] = None
from policyhead._cli import main
print(main(["train", "--kl-coef", "1"]), main(["train"]))
main(["train", "--help"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "1 1\n" in done.stdout
    assert "--max-completion-length" in done.stdout
    mistake, missing = done.stderr.splitlines()
    assert "kl_coef needs reference" in mistake
    assert re.search(r"pip install accelerate.*\[train\]", missing)


def test_the_built_in_task_prints_its_scores_and_resumes_with_its_settings(model, capsys):
    assert main(["train", *flags({"model": model, "steps": 5, "batch_size": 8})]) == 0
    out, err = capsys.readouterr()
    assert "mostly learns brevity" in out
    assert "0.000 before, 0.000 after step 5" in out
    assert "5/5" in err
    assert "nothing to learn from" in err
    folder = Path("policyhead-run")
    assert (folder / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert training.transformers.AutoTokenizer.from_pretrained(folder / "final").chat_template
    assert main(["train", "--resume", "--steps", "6"]) == 0
    assert "steps from 5 to 6" in capsys.readouterr().err
    assert [row["step"] for row in training.metrics(folder)] == [0, 1, 2, 3, 4, 5, 5, 6, 6]


TWO_REWARDS = """
import os

os.chdir(os.path.dirname(os.getcwd()))

def right(completions, answer, log_metric, log_extra, trainer_state):
    log_metric("steps_left", trainer_state.max_steps - trainer_state.global_step)
    log_extra("gold", answer)
    return [None if a == "b" else x[0]["content"].count(a) for x, a in zip(completions, answer)]

def long(completion_ids):
    return [len(ids) for ids in completion_ids]
"""


def test_two_weighted_rewards_on_gsm8ks_layout_each_have_a_curve_and_samples(model, tmp_path):
    """The rewards' file also leaves the directory in which all the paths were given."""
    rows = [{"question": f"{word} \x1b[2J ``` k", "answer": word} for word in "abc"]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("two.py").write_text(TWO_REWARDS)
    settings = {"prompts": "q.jsonl", "reward": ["two.py:right", "two.py:long"], "steps": 1}
    with mock.patch("matplotlib.figure.Figure.savefig", autospec=True) as save:
        save.side_effect = lambda _, path, **__: path.touch()
        assert main(tiny(model, reward_weights=[2, -0.1], **settings)) == 0
    folder = tmp_path / "policyhead-run"
    samples = training.samples(folder, "step-000001")
    right, long = [], [x["rewards"]["long"] for x in samples]
    for sample, length in zip(samples, long, strict=True):
        answer = sample["prompt"][0]["content"][0]
        count = None if answer == "b" else sample["completion"].count(answer)
        assert (sample["rewards"]["right"], sample["extras"]) == (count, {"gold": answer})
        assert length == len(sample["completion"].split()) + (not sample["truncated"])
        assert sample["reward"] == pytest.approx(2 * (count or 0) - 0.1 * length)
        right += [count] * (count is not None)
    (row,) = training.metrics(folder)
    assert row["reward"] == pytest.approx((2 * sum(right) - 0.1 * sum(long)) / 12)
    assert (row["reward/right"], row["reward/long"]) == (sum(right) / 8, sum(long) / 12)
    assert row["reward/right/steps_left"] == 1
    labels = [line.get_label() for line in save.call_args.args[0].axes[0].lines]
    assert labels == ["training", "reward/right", "reward/long"]

    page = (folder / "samples/step-000001.md").read_text()
    assert "````text\n[user] a \\x1b[2J ``` k\n````" in page
    shown = [float(x) for x in re.findall(r"^### Reward (\S+),", page, re.MULTILINE)]
    assert shown == pytest.approx([x["reward"] for x in samples])
    assert all(shown[i : i + 4] == sorted(shown[i : i + 4], reverse=True) for i in (0, 4, 8))
    saved = json.loads((folder / "checkpoint-1/checkpoint.json").read_text())["settings"]
    assert saved["prompts"] == str(tmp_path / "q.jsonl")


def test_distillation_needs_no_reward(model, capsys):
    training.save_model(Path("teacher"), hidden_size=8)
    settings = training.SETTINGS | {"model": model, "teacher": "teacher", "objective": "distill"}
    assert main(["train", "--prompts", "p.jsonl", *flags(settings | {"steps": 1})]) == 0
    assert main(["train", "--resume", "--steps", "4"]) == 0
    summary = capsys.readouterr().out.splitlines()[-2]
    first, last = map(float, re.findall(r"(\S+) at step [14]", summary))
    assert last < first


def test_which_steps_leave_samples(model):
    settings = {"max_completion_length": 1, "log_samples_every": 3, "eval_prompts": training.ROWS}
    training.run(model, "out", steps=4, log_samples=5, **settings)
    names = sorted(path.stem for path in Path("out/samples").glob("*.md"))
    assert names == ["eval-000004", "step-000001", "step-000003", "step-000004"]
    assert {len(training.samples(Path("out"), name)) for name in names} == {5}
    training.run(model, "none", steps=1, log_samples=0, **settings)
    assert not Path("none/samples").exists()


def test_a_run_of_a_billion_steps_on_many_rows_starts_at_once(model):
    """No more rows are tokenised than the first few and the step's own."""
    tokenizer = training.transformers.PreTrainedTokenizerFast
    stop = training.Recorder(lambda calls: calls and 1 / 0)
    with (
        mock.patch.object(tokenizer, "__call__", return_value={"input_ids": [5]}) as tokenise,
        pytest.raises(TrainError, match="checkpoint-1"),
    ):
        training.run(model, "out", prompts=training.ROWS * 500, steps=10**9, reward=stop)
    assert tokenise.call_count == 256 + 2 * 3


def test_every_preset_trains(model):
    small = {"steps": 1, "epochs": 2, "batch_size": 4, "max_completion_length": 2}
    names = {name for name in objectives.__all__ if not name.startswith("with_")}
    for name in sorted(names - {"score_centering", "distill", "distill_top_k"}):  # these need more
        (row,) = training.run(model, name, objective=name, **small).metrics
        assert row["grad_norm"] > 0, name


def test_an_objective_from_a_file(model):
    Path("o.py").write_text(
        "import policyhead as ph\n"
        "def constant(value):\n"
        "    return ph.Objective(lambda t: 0 * t.logp + value, reduction='token_mean')\n"
    )
    assert main(tiny(model, objective="o.py:constant", objective_options={"value": 3})) == 0
    assert training.metrics(Path("policyhead-run"))[0]["loss"] == pytest.approx(3)


def test_trackers_get_the_metrics(model, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    wandb = types.ModuleType("wandb")
    wandb.__spec__, wandb.init = mock.Mock(), mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    assert main(tiny(model, log_with=["tensorboard", "wandb"])) == 0
    rewards = [(row["step"], row["reward"]) for row in training.metrics(Path("policyhead-run"))]
    board = events.EventAccumulator("policyhead-run/tensorboard").Reload().Scalars("reward")
    assert [(event.step, pytest.approx(event.value)) for event in board] == rewards
    logged = wandb.init.return_value.log.call_args_list
    assert [(call.kwargs["step"], call.args[0]["reward"]) for call in logged] == rewards
    assert wandb.init.call_args.kwargs["config"]["group_size"] == 4
    wandb.init.return_value.finish.assert_called_once()


def test_the_hub_gets_the_model_only_if_asked_and_a_failed_upload_can_be_retried(model, capsys):
    with mock.patch("huggingface_hub.HfApi", autospec=True) as client:
        api = client.return_value
        assert main(tiny(model, output_dir="quiet", steps=1)) == 0
        assert not client.called

        api.create_repo.side_effect = OSError("no token")
        assert main(tiny(model, push_to_hub="it")) == 1
        assert not Path("policyhead-run/metrics.jsonl").exists()

        api.create_repo.side_effect = None
        api.create_repo.return_value.repo_id = "me/it"
        api.repo_info.return_value.private = False
        assert main(tiny(model, push_to_hub="it")) == 1
        assert "me/it is public" in capsys.readouterr().err
        assert not api.upload_folder.called

        api.repo_info.return_value.private = True
        api.upload_folder.side_effect = [OSError("timed out"), None]
        assert main(tiny(model, push_to_hub="it")) == 1
        assert "timed out); --resume retries" in capsys.readouterr().err
        assert main(["train", "--resume"]) == 0
    api.create_repo.assert_called_with("it", private=True, exist_ok=True)
    api.upload_folder.assert_called_with(
        repo_id="me/it", folder_path=Path.cwd() / "policyhead-run/final"
    )
    assert len(training.metrics(Path("policyhead-run"))) == 2


def test_an_adapter_goes_to_the_hub_without_a_local_path(model):
    sent = {}
    with mock.patch("huggingface_hub.HfApi", autospec=True) as client:
        client.return_value.create_repo.return_value.repo_id = "me/it"
        client.return_value.upload_folder.side_effect = lambda repo_id, folder_path: sent.update(
            {file.name: file.read_bytes() for file in folder_path.iterdir()}
        )
        assert main(tiny(model, push_to_hub="it", lora_rank=2, steps=1)) == 0
    assert json.loads(sent["adapter_config.json"])["base_model_name_or_path"] == Path(model).name
    assert not any(str(model).encode() in content for content in sent.values())
    assert str(model) in Path("policyhead-run/final/adapter_config.json").read_text()


def die_while_saving(words):
    def save(tensors, path):
        training.safetensors.save_file(tensors, path)
        if "checkpoint-2" in str(path) and "optimizer" in str(path):
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch("policyhead._train.checkpoints.save_file", save):
        main(words)


@pytest.mark.skipif(
    sys.platform != "linux" or training.torch.cuda.is_available(), reason="needs a safe fork"
)
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_process_that_is_killed_while_saving_resumes_to_the_same_run(model, request):
    request.addfinalizer(partial(training.torch.set_num_threads, training.torch.get_num_threads()))
    training.torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    words = tiny(model, steps=3, checkpoint_every=1, keep_checkpoints=1)
    assert main([*words, "--output-dir", "whole"]) == 0
    killed = multiprocessing.get_context("fork").Process(target=die_while_saving, args=[words])
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    assert [path.name for path in Path("policyhead-run").glob("check*")] == ["checkpoint-1"]
    assert main(["train", "--resume"]) == 0
    training.assert_same_run(Path("policyhead-run"), Path("whole"))
