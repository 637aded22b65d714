"""Whatever stops a run, resuming it gives the run that was never stopped."""

import errno
import itertools
import json
import os
import shutil
import signal
import time
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead._cli import main
from policyhead._train.folder import Folder
from policyhead.train import TrainError
from tests.support import training
from tests.support.training import Recorder, assert_same_run, run

BUSY = {
    "steps": 4, "checkpoint_every": 1, "keep_checkpoints": 1, "mini_batches": 2, "epochs": 2,
    "reference": True, "kl_coef": 0.1, "reference_tau": 0.5, "lr_schedule": "cosine",
    "warmup_steps": 1, "eval_prompts": training.ROWS, "eval_every": 2, "eval_on_start": True,
    "max_completion_length": 4,
    # This objective draws from torch's global generator.
    "objective": "clip_cov", "objective_options": {"fraction": 0.2, "cov_low": -1},
}  # fmt: skip


on_the_cpu, model = training.on_the_cpu, training.model
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    return run(model, tmp_path_factory.mktemp("whole"), **BUSY).model_dir.parent


def on_call(number, action):
    """A reward that acts in one of its calls. BUSY's are: eval, 1, 2, eval, 3, 4, eval."""
    return Recorder(lambda calls: calls == number and action())


def saved(folder):
    return [path.name for path in Folder(folder).checkpoints()]


def relative_paths(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("call", "number", "kept"),
    [
        (1, signal.SIGINT, []),
        (3, signal.SIGINT, [2]),
        (5, signal.SIGTERM, [3]),
        (4, signal.SIGHUP, [2]),
    ],
)
def test_a_signal_saves(call, number, kept, model, whole, tmp_path, request):
    if signal.getsignal(number) is signal.SIG_IGN:  # as under nohup, which a run respects
        signal.signal(number, signal.SIG_DFL)
        request.addfinalizer(lambda: signal.signal(number, signal.SIG_IGN))
    handler, reward = signal.getsignal(number), on_call(call, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        run(model, tmp_path, reward=reward, **BUSY | {"checkpoint_every": 0})
    assert saved(tmp_path) == [f"checkpoint-{step}" for step in kept]
    assert signal.getsignal(number) is handler
    run(model, tmp_path, resume=True, **BUSY)
    assert_same_run(tmp_path, whole)


def test_ctrl_c_between_two_updates_lets_the_step_finish(model, whole, tmp_path, monkeypatch):
    step = torch.optim.AdamW.zero_grad
    with monkeypatch.context() as patches:
        presses = iter([signal.SIGINT])
        patches.setattr(
            torch.optim.AdamW,
            "zero_grad",
            lambda *a, **k: (step(*a), [signal.raise_signal(n) for n in presses]),
        )
        with pytest.raises(KeyboardInterrupt):
            run(model, tmp_path, **BUSY | {"checkpoint_every": 0})
    assert saved(tmp_path) == ["checkpoint-1"]
    run(model, tmp_path, resume=True, **BUSY)
    assert_same_run(tmp_path, whole)


def hang_after(*numbers):
    """A grader that catches everything, and hangs on each completion in turn."""
    for number in (*numbers, None, None):
        try:
            if number:
                signal.raise_signal(number)
            time.sleep(60)
        except BaseException:
            continue


@pytest.mark.parametrize("numbers", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]])
def test_a_signal_breaks_off_a_reward_that_hangs(numbers, model, tmp_path):
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run(model, tmp_path, reward=on_call(1, lambda: hang_after(*numbers)))
    assert time.monotonic() - started < 30
    assert saved(tmp_path) == ["checkpoint-1"]
    assert len(training.metrics(tmp_path)) == 1


@pytest.mark.parametrize(("presses", "kept"), [(2, ["checkpoint-1"]), (3, [])])
def test_only_a_third_ctrl_c_does_not_wait(presses, kept, model, tmp_path):
    def press(*_, **__):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    with mock.patch("torch.optim.AdamW.zero_grad", press), pytest.raises(KeyboardInterrupt):
        run(model, tmp_path)
    assert saved(tmp_path) == kept


def test_a_run_under_nohup_outlives_its_terminal(model, tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        result = run(model, tmp_path, reward=on_call(0, lambda: signal.raise_signal(signal.SIGHUP)))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert len(result.metrics) == 2


def test_a_reward_that_raises_loses_no_step(model, whole, tmp_path):
    with pytest.raises(TrainError, match=r"ZeroDivisionError.*goes on from .*checkpoint-3"):
        run(model, tmp_path, reward=on_call(5, lambda: 1 / 0), **BUSY | {"checkpoint_every": 2})
    run(model, tmp_path, resume=True, **BUSY)
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize(("update", "kept"), [(8, ["checkpoint-2"]), (9, [])])
def test_a_crash_saves_unless_the_step_has_changed_weights(update, kept, model, whole, tmp_path):
    """A step of BUSY has four updates."""
    updates = itertools.count()

    def update_or_crash(*args, forward_backward=ph.forward_backward, **options):
        if next(updates) == update:
            raise torch.OutOfMemoryError
        return forward_backward(*args, **options)

    with (
        mock.patch.object(ph, "forward_backward", update_or_crash),
        pytest.raises(TrainError, match="lower micro_batch_size"),
    ):
        run(model, tmp_path, **BUSY | {"checkpoint_every": 0})
    assert saved(tmp_path) == kept
    if kept:
        run(model, tmp_path, resume=True, **BUSY)
        assert_same_run(tmp_path, whole)


def test_a_run_that_failed_before_its_first_step_does_not_hold_the_folder(model, whole, tmp_path):
    with pytest.raises(TrainError, match="no step was finished"):
        run(model, tmp_path, reward=on_call(1, lambda: 1 / 0), **BUSY)
    run(model, tmp_path, **BUSY)
    assert_same_run(tmp_path, whole)


def test_what_a_kill_leaves_at_any_moment_can_be_resumed(model, tmp_path, monkeypatch):
    """The folder is copied before every rename, and in the middle of every deletion."""
    folder, copies = tmp_path / "run", []
    settings = BUSY | {"steps": 2, "epochs": 1, "eval_on_start": False, "export_every": 1}
    settings |= {"eval_prompts": training.ROWS[:1], "max_completion_length": 3}

    def snapshot():
        copies.append(shutil.copytree(folder, tmp_path / f"killed-{len(copies)}"))

    def watched(function):
        return lambda path, *a, **k: (snapshot(), function(path, *a, **k))[1]

    def delete(path, rmtree=shutil.rmtree):
        (path / "weights.safetensors").unlink()
        snapshot()
        rmtree(path)

    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", watched(os.replace))
        patches.setattr(type(folder), "rename", watched(type(folder).rename))
        patches.setattr(shutil, "rmtree", delete)
        run(model, folder, **settings)
    assert {tuple(saved(copy)) for copy in copies} == {
        (),
        ("checkpoint-1",),
        ("checkpoint-1", "checkpoint-2"),
        ("checkpoint-2",),
    }
    for copy in copies:
        for draft in copy.glob(".partial-*/*"):
            draft.write_bytes(draft.read_bytes()[:10])
        if (copy / "metrics.jsonl").exists():
            with (copy / "metrics.jsonl").open("a") as file:
                file.write('{"step": 1, "rew')
        run(model, copy, resume=True, **settings)
        assert_same_run(copy, folder)
        assert relative_paths(copy) >= relative_paths(folder)
        assert not list(copy.rglob(".partial-*"))


def test_a_full_disk_keeps_the_last_checkpoint(model, whole, tmp_path, monkeypatch):
    def write(tensors, path, save=training.safetensors.save_file):
        if "checkpoint-3" in str(path) and "optimizer" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path)

    with monkeypatch.context() as patches:
        patches.setattr("policyhead._train.checkpoints.save_file", write)
        with pytest.raises(TrainError, match=r"cannot write .*checkpoint-3.*No space"):
            run(model, tmp_path, **BUSY)
    assert saved(tmp_path) == ["checkpoint-2"]
    run(model, tmp_path, resume=True, **BUSY)
    assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("more", [{"lora_rank": 2, "reference": True}, {"fused_adamw": True}])
def test_a_finished_run_can_be_extended(more, model, tmp_path):
    run(model, tmp_path / "a", steps=3, **more)
    run(model, tmp_path / "b", steps=1, **more)
    run(model, tmp_path / "b", steps=3, resume=True, **more)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_float16_skips_an_overflow_and_resumes_with_its_loss_scale(model, tmp_path, monkeypatch):
    from policyhead._train import distributed

    with pytest.raises(TrainError, match="float16 needs a GPU"):
        run(model, tmp_path / "a", dtype="float16")

    def with_a_scaler(config, make=distributed._accelerator):
        accelerator = make(config)
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-30)
        return accelerator

    wide = run(model, tmp_path / "wide", learning_rate=0).metrics
    monkeypatch.setattr(distributed, "_accelerator", with_a_scaler)
    skipped, taken = run(model, tmp_path / "a", dtype="float16").metrics
    assert skipped["grad_norm"] is None
    assert taken["grad_norm"] == pytest.approx(wide[1]["grad_norm"], rel=0.01)
    run(model, tmp_path / "b", dtype="float16", steps=1)
    run(model, tmp_path / "b", dtype="float16", resume=True)
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(("keep", "kept"), [(2, [10, 11]), (0, [5, 10, 11])])
def test_the_newest_checkpoints_are_kept(keep, kept, model, tmp_path):
    small = {"batch_size": 4, "max_completion_length": 1}
    run(model, tmp_path, steps=11, checkpoint_every=5, keep_checkpoints=keep, **small)
    assert saved(tmp_path) == [f"checkpoint-{step}" for step in kept]


def test_a_run_is_never_overwritten_unasked(model, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "notes.txt").write_text("mine")
    (folder / "samples/notes.txt").write_text("mine")
    before = contents(folder)
    for settings, message in (
        ({}, "already holds a run"),
        ({"resume": True, "steps": 2}, "is past that"),
        ({"resume": True, "steps": 9, "lora_rank": 2}, "has lora_rank = None"),
        ({"overwrite": True, "model": tmp_path / "missing"}, "there is no folder"),
        ({"overwrite": True, "model": folder / "final"}, "would replace its own model"),
    ):
        with pytest.raises(TrainError, match=message):
            run(settings.pop("model", model), folder, **settings)
        assert contents(folder) == before
    with Folder(folder).locked(), pytest.raises(TrainError, match="another run is writing"):
        run(model, folder, overwrite=True)

    shutil.rmtree(folder / "checkpoint-4")
    with pytest.raises(TrainError, match="no checkpoint to resume from"):
        run(model, folder, resume=True)
    run(model, folder, overwrite=True, steps=1)
    assert (saved(folder), len(training.metrics(folder))) == (["checkpoint-1"], 1)
    assert (folder / "notes.txt").read_text() == "mine"
    names = {path.name for path in (folder / "samples").iterdir()}
    assert names == {"notes.txt", "step-000001.md", "step-000001.jsonl"}


@pytest.mark.parametrize("flags", [{}, {"overwrite": True}, {"resume": True}])
@pytest.mark.parametrize("name", ["checkpoint-500/a", "final/a", "samples/eval-000100.jsonl"])
def test_what_another_tool_wrote_is_never_deleted(model, tmp_path, name, flags):
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("theirs")
    with pytest.raises(TrainError, match="no run of policyhead has left there"):
        run(model, tmp_path, **flags)
    assert (tmp_path / name).read_text() == "theirs"


def test_another_tools_checkpoint_within_a_run_stays(model, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "checkpoint-0").mkdir()
    with pytest.raises(TrainError, match="holds checkpoint-0, which no run"):
        run(model, folder, overwrite=True)
    run(model, folder, resume=True, steps=5, keep_checkpoints=1)
    assert saved(folder) == ["checkpoint-0", "checkpoint-5"]


@pytest.mark.parametrize("name", ["samples/step-000001.jsonl", "samples/*.jsonl", "samples"])
def test_a_run_never_deletes_its_own_prompts(model, whole, tmp_path, name):
    folder = shutil.copytree(whole, tmp_path / "run")
    with pytest.raises(TrainError, match="would replace its own prompts"):
        run(model, folder, overwrite=True, prompts=folder / name)


def test_the_old_run_stays_until_the_new_one_has_finished_a_step(model, whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    settings = {"overwrite": True, "eval_prompts": training.ROWS, "eval_on_start": True, "steps": 1}
    before = contents(folder)
    with pytest.raises(TrainError, match="no step was finished"):
        run(model, folder, reward=training.Recorder(lambda calls: 1 / (1 - calls)), **settings)
    assert contents(folder) == before
    run(model, folder, **settings)
    assert [row["step"] for row in training.metrics(folder)] == [0, 1, 1]
    assert (folder / "samples/eval-000000.md").exists()


def test_a_checkpoint_that_lands_before_the_lock_is_not_run_over(model, whole, tmp_path):
    locked = Folder.locked

    def late(folder):
        shutil.copytree(whole / "checkpoint-4", tmp_path / "checkpoint-4")
        return locked(folder)

    with mock.patch.object(Folder, "locked", late), pytest.raises(TrainError, match="just saved"):
        run(model, tmp_path, resume=True)


def zero_the_end(file):
    file.write_bytes(file.read_bytes()[:-10_000] + bytes(10_000))


def cut_short(file):
    file.write_bytes(file.read_bytes()[:100])


def spoil_the_step(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"step": "two"}))


@pytest.fixture(scope="module")
def two_checkpoints(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "p.json").write_text(json.dumps(training.ROWS))
    (folder / "r.py").write_text(training.REWARD_FILE)
    task = {"prompts": folder / "p.json", "reward": f"{folder}/r.py:score"}
    run(model, folder / "run", reference=True, checkpoint_every=1, **task)
    return folder / "run"


def resume(folder, *words):
    with mock.patch("policyhead._train.report.Report.plot"):
        return main(["train", "--resume", "--output-dir", str(folder), *words])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.safetensors", zero_the_end),
        ("optimizer.safetensors", zero_the_end),
        ("optimizer.safetensors", os.remove),
        ("reference.safetensors", os.remove),
        ("checkpoint.json", cut_short),
        ("checkpoint.json", spoil_the_step),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_offered(
    name, damage, two_checkpoints, tmp_path, capsys
):
    folder = shutil.copytree(two_checkpoints, tmp_path / "run")
    damage(folder / "checkpoint-2" / name)
    before = contents(folder)
    assert resume(folder) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert name in message
    assert message.endswith("Move checkpoint-2 away to resume from checkpoint-1")
    assert contents(folder) == before


@pytest.mark.parametrize("damage", [os.remove, cut_short, lambda file: file.write_text("[" * 9999)])
def test_a_checkpoint_has_the_settings_if_the_folders_record_is_damaged(
    damage, two_checkpoints, tmp_path, capsys
):
    folder = shutil.copytree(two_checkpoints, tmp_path / "run")
    damage(folder / "policyhead.json")
    shutil.rmtree(folder / "checkpoint-2")
    assert resume(folder) == 0
    notes = capsys.readouterr().err
    assert "the settings are those of checkpoint-1" in notes
    assert "changed" not in notes
    assert_same_run(folder, two_checkpoints)


@pytest.mark.parametrize("in_a_file", [True, False])
def test_new_rows_before_a_resume_get_a_note(in_a_file, model, tmp_path, capsys):
    def run_on(rows):
        (tmp_path / "p.json").write_text(json.dumps(rows))
        prompts = tmp_path / "p.json" if in_a_file else rows
        run(model, tmp_path / "run", prompts=prompts, steps=1, resume=True)
        return capsys.readouterr().err

    assert "changed" not in run_on(training.ROWS) + run_on(training.ROWS)
    assert "have changed since" in run_on([*training.ROWS[:-1], {"prompt": "k", "wanted": "b"}])


def test_skipped_prompts_are_counted_and_a_resumed_run_skips_the_same(model, tmp_path):
    """Of the seven rows, two have more than three words. Five steps take three turns of five."""
    settings = {"skip_overlong_prompts": True, "max_prompt_length": 3, "max_completion_length": 2}
    rows = run(model, tmp_path / "a", reward=(recorder := Recorder()), steps=5, **settings).metrics
    taken = [tuple(prompt) for call in recorder.calls for prompt, _, _ in call[::4]]
    assert [len(set(taken[i : i + 5])) for i in (0, 5, 10)] == [5, 5, 5]
    assert max(map(len, taken)) == 3
    seen = json.loads((tmp_path / "a/checkpoint-5/checkpoint.json").read_text())["prompts_seen"]
    assert sum(row["skipped_prompts"] for row in rows) == seen - 15 >= 4
    run(model, tmp_path / "b", steps=3, **settings)
    run(model, tmp_path / "b", steps=5, resume=True, **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_long_prompt_far_into_a_file_stops_the_run_with_its_steps_saved(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr("policyhead._train.prompts.ROWS_TRIED_FIRST", 1)
    rows = [{"prompt": "a " * (60 if i == 19 else 1), "wanted": "a"} for i in range(20)]
    settings = {"prompts": rows, "steps": 7, "max_completion_length": 5}
    with pytest.raises(TrainError, match=r"prompts\[19\].*--skip-overlong.*goes on from"):
        run(model, tmp_path, **settings)
    result = run(model, tmp_path, resume=True, skip_overlong_prompts=True, **settings)
    assert sum(row.get("skipped_prompts", 0) for row in result.metrics) == 1


def test_an_export_is_the_model_of_its_step(model, tmp_path):
    run(model, tmp_path / "a", steps=3, export_every=2)
    run(model, tmp_path / "b", steps=2)
    assert [path.name for path in (tmp_path / "a").glob("export-*")] == ["export-2"]
    exported, final = tmp_path / "a/export-2", tmp_path / "b/final"
    assert contents(exported) == {exported / x.name: x.read_bytes() for x in final.iterdir()}
