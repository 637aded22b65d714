"""The benchmarks of a whole step compare like with like."""

import dataclasses
import functools
import json
import re
import types

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import (
    attention,
    distill,
    head,
    public_rollouts,
    rollout_file,
    sampling,
    step,
    timing,
    trainer,
    update,
)
from benchmarks.inputs import Shape
from benchmarks.workloads import WORKLOADS, Sample, Workload
from tests.support import manual, models
from tests.support.trl_runs import fresh_accelerate  # noqa: F401

pytest.importorskip("transformers")
TINY = {"width": 32, "mlp_width": 48, "layers": 1, "heads": 2, "kv_heads": 1, "vocab": 301}


@pytest.mark.parametrize(("name", "millions"), [("step-0.5b", 494), ("step-1.7b", 1721)])
def test_the_models_have_qwens_sizes(name, millions):
    with torch.device("meta"):
        assert round(step.SHAPES[name].model().num_parameters() / 1e6) == millions


@pytest.mark.parametrize("name", step.SHAPES)
def test_every_head_gives_the_optimizer_the_same_gradient(name, monkeypatch):
    pytest.importorskip("trl.trainer.utils")  # or the benchmark puts a stand-in in its place
    shape = dataclasses.replace(step.SHAPES[name], **TINY, sequences=2, prompt=3, completion=9)
    seen, update = [], torch.optim.AdamW.step

    def watched(optimizer):
        seen.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))
        update(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    contest = step.contest(shape, models.DEVICE)
    floor, *heads = (build()() for build in contest.contenders.values())
    assert floor == {}
    for out, grad in zip(heads, seen[1:], strict=True):
        # Both bounds are a few roundings to bf16.
        torch.testing.assert_close(out["logp"], contest.truth["logp"], atol=1e-2, rtol=0)
        assert (grad - seen[-1]).norm() <= 2e-2 * seen[-1].norm()


def test_the_workloads_are_those_that_the_manual_describes():
    rows = manual.workloads()
    assert rows.keys() == WORKLOADS.keys()
    for name, workload in WORKLOADS.items():
        tokens = sum(len(x.prompt) + len(x.completion) for x in workload.samples(151_936))
        assert rows[name]["Tokens given"] == f"{tokens:,}"
        assert rows[name]["Group"] == str(workload.group_size)
        assert rows[name]["Median completion"] == f"{workload.median_completion:,}"
        assert rows[name]["Longest allowed"] == f"{workload.longest_completion:,}"
        assert rows[name]["System prompt"] == f"{workload.system_prompt:,}"


def test_every_way_to_update_gives_the_optimizer_the_same_gradient():
    pytest.importorskip("trl.trainer.utils")
    shape = dataclasses.replace(step.SHAPES["step-1.7b"], **TINY)
    samples = Workload(3, 4, 3, 6, groups=2, group_size=2, turns=2).samples(shape.vocab)
    made = update.Update(update.build(shape, models.DEVICE), samples, max_tokens=60)
    exact = made.exact()["d model"]
    for build in made.contenders().values():
        # The bound is a few roundings to bf16.
        assert (build()()["d model"] - exact).norm() <= 2e-2 * exact.norm()


ROLLOUT = {"prompt_ids": [0, 5], "completion_ids": [0, 7], "group": "a", "reward": 1}


def written(folder, *changes):
    """A file with a line for each change to `ROLLOUT`, in which None takes a key out."""
    rows = ({k: v for k, v in (ROLLOUT | x).items() if v is not None} for x in changes)
    (path := folder / "own.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows))
    return path


def test_every_way_to_update_is_timed_on_a_file_that_holds_the_id_0(tmp_path, capsys):
    pytest.importorskip("trl.trainer.utils")
    pytest.importorskip("matplotlib")
    other = {"prompt_ids": [3], "group": "b"}
    path = written(tmp_path, {}, other, {"completion_ids": [9], "reward": 0}, other)
    options = f"--shape tiny --vocab 64 --rounds 1 --out {tmp_path}"
    command.main(["--rollouts", str(path), *options.split()])
    assert "4 rollouts, 13 tokens, 4 in the longest; ties are 50%" in capsys.readouterr().out
    ((floor, *ways),) = json.loads((tmp_path / "results.json").read_text())["cases"].values()
    assert floor["name"].startswith("floor")
    assert [x["errors"]["d model"] <= 2e-2 for x in ways] == [True] * 6


def test_a_files_rewards_are_compared_within_their_groups(tmp_path, capsys):
    path = written(tmp_path, {}, {"group": 2, "mask": [1]}, {"reward": 3})
    found = [x.advantage for x in rollout_file.read(path, 64)]
    assert found == pytest.approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-3)
    assert capsys.readouterr().err.endswith("are not read: mask\n")
    assert rollout_file.read(written(tmp_path, {"advantage": -2}), 64) == [([0, 5], [0, 7], -2)]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt_ids": None}, "line 2: it has no prompt_ids"),
        ({"completion_ids": []}, "line 2: completion_ids must be a list of one or more"),
        ({"completion_ids": [1, -100]}, "line 2: completion_ids holds -100"),
        ({"prompt_ids": [151_936]}, "line 2: .* raise --vocab"),
        ({"reward": float("nan")}, "line 2: reward must be a finite number, not nan"),
        ({"group": [1]}, "line 2: group must be a string or an integer"),
        ({"advantage": 1}, "line 2: either every line must have an advantage, or none"),
        ({}, "no group has two different rewards"),
    ],
)
def test_a_bad_file_of_rollouts_ends_in_one_line(change, cause, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        command.main(["--rollouts", str(written(tmp_path, {}, change))])
    assert re.fullmatch(f".*own.jsonl.*{cause}.*\n", capsys.readouterr().err)


def test_a_trajectory_is_converted_whole_or_turn_by_turn():
    def template(chat, tokenize, add_generation_prompt=False):
        return (
            "".join(f"{x['role'][0]}:{x['content']};\n" for x in chat)
            + "a:" * add_generation_prompt
        )

    tokenizer = types.SimpleNamespace(apply_chat_template=template, encode=lambda text, **_: text)
    chat = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"function": 1}]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "3"},
    ]
    text = json.dumps([{"task_id": 0, "reward": n, "traj": chat[:n]} for n in (4, 2)])
    whole, _ = public_rollouts.tau_trajectories(text, tokenizer)
    first, second, other = public_rollouts.tau_turns(text, tokenizer)
    assert (whole["prompt_ids"], whole["completion_ids"]) == ("u:Hi;\na:", "1;\nt:2;\na:3;")
    assert (second["prompt_ids"], second["completion_ids"]) == ("u:Hi;\na:1;\nt:2;\na:", "3;")
    assert first["advantage"] == second["advantage"] == -other["advantage"] > 0


def test_the_trainer_takes_turns_stock_and_patched_on_the_same_rollouts():
    pytest.importorskip("trl.trainer.grpo_trainer")
    shape = dataclasses.replace(step.SHAPES["step-1.7b"], **TINY)
    workload = Workload(3, 4, 3, 6, groups=2, group_size=2, turns=2)
    stock, ours = trainer.contest("tiny", workload, shape, [(4,)], models.DEVICE).measure(1)
    assert (stock.name, stock.ratio, stock.errors) == ("TRL, 4 rows", 1, {"d model": 0})
    assert 0 < ours.errors["d model"] <= 2e-2
    assert ours.sampling is None  # the rollouts are fixed


@pytest.mark.filterwarnings("error:policyhead")
@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_is_timed_with_dropout_and_with_a_router_loss(lora, monkeypatch):
    pytest.importorskip("trl.trainer.grpo_trainer")
    made, own = [], trainer._trainer
    monkeypatch.setattr(trainer, "_trainer", lambda *x, **y: made.append(own(*x, **y)) or made[0])
    shape = dataclasses.replace(step.SHAPES["step-1.7b"] if lora else trainer.EXPERTS, **TINY)
    workload = Workload(3, 4, 3, 6, groups=2, group_size=2)
    stock, ours = trainer.lora_or_experts(workload, shape, 2, lora, models.DEVICE).measure(1)
    logs = made[0].state.log_history[-1]
    assert ours.ratio == ours.milliseconds / stock.milliseconds
    assert (logs["policyhead/tokens_saved"] > 0.3, "aux_loss" in logs) == (True, not lora)
    assert lora or ours.errors["d model"] <= 2e-2


@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
def test_every_way_to_distil_gives_the_same_gradient(kind):
    pytest.importorskip("trl.trainer.utils")
    shape = distill.Shape(64, 16, 24, vocab=301, dtype=torch.float32)
    contest = distill.contest(shape, kind, models.DEVICE)
    for name in "policyhead", "policyhead, linear_divergence", "TRL":
        for key, grad in contest.contenders[name]()().items():
            assert (grad - contest.truth[key]).norm() <= 1e-4 * contest.truth[key].norm()


def test_lora_on_the_head_starts_from_the_frozen_heads_gradient():
    shape = Shape(16, sequences=2, length=8, vocab=301, dtype=torch.float32)
    contest = head.contest("tiny", shape, models.DEVICE, mode="lora")
    found = contest.contenders["policyhead"]()()
    torch.testing.assert_close(found["d hidden"], contest.truth["d hidden"])
    assert found.keys() == {"logp", "d hidden", "d down", "d up"}
    contest.contenders.pop("policyhead, linear_logprobs")
    _, ours = timing.measure(contest, models.DEVICE, rounds=1, repeats=1)
    assert ours.errors.keys() == {"logp", "d hidden"}


def test_attention_is_timed_on_a_tree_that_holds_each_prefix_once():
    workload = Workload(3, 4, 3, 6, groups=2, group_size=2, turns=2)
    sequences = [tuple(x.prompt + x.completion) for x in workload.samples(151_936)]
    prefixes = {x[: end + 1] for x in sequences for end in range(len(x))}
    contest = attention.contest("tiny", workload, torch.device("cpu"))
    grads = contest.contenders["policyhead"]()()
    assert [len(x) for x in grads.values()] == [len(prefixes)] * 3


@pytest.mark.parametrize("lora", [False, True])
def test_the_whole_step_samples_with_generate_and_without_it_in_turns(lora, monkeypatch):
    transformers, calls = pytest.importorskip("transformers"), []
    pytest.importorskip("trl.trainer.grpo_trainer")
    own = transformers.GenerationMixin.generate
    monkeypatch.setattr(
        transformers.GenerationMixin, "generate", lambda *x, **y: calls.append(1) or own(*x, **y)
    )
    shape = dataclasses.replace(step.SHAPES["step-1.7b"], **TINY)
    workload = Workload(3, 4, 3, 6, groups=2, group_size=2)
    stock, ours = trainer.whole_step(workload, shape, lora, models.DEVICE).measure(1)
    assert ours.ratio == ours.milliseconds / stock.milliseconds
    assert len(calls) == 2  # of four steps


def test_the_whole_step_is_plotted_with_its_sampling_apart(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl.trainer.grpo_trainer")
    pytest.importorskip("matplotlib")
    shape = dataclasses.replace(step.SHAPES["step-1.7b"], **TINY)
    workload = Workload(3, 4, 3, 6, groups=2, group_size=2)
    case = functools.partial(trainer.whole_step, workload, shape, False)
    monkeypatch.setitem(command.GPU_CASES, "whole-step", case)
    command.main(["whole-step", "--rounds", "1", "--out", str(tmp_path)])
    (steps,) = json.loads((tmp_path / "results.json").read_text())["cases"].values()
    assert [0 < x["sampling"] < x["milliseconds"] for x in steps] == [True, True]
    printed = capsys.readouterr().out
    assert "Of which sampling, ms: TRL, full tuning" in printed
    assert f"The first step, ms: TRL, full tuning {steps[0]['first']:.0f};" in printed
    assert (tmp_path / "step.png").stat().st_size


def test_the_samplers_floor_reads_a_shared_prefix_once_a_step():
    model = dataclasses.replace(step.SHAPES["step-1.7b"], **TINY).model()
    samples = [Sample([1, 2, 3], [0] * 4, 0), Sample([1, 2, 9], [0] * 2, 0)]
    live_keys = 4 + (4 + 2) + (3 + 2) + (3 + 3)
    expected = 4 * 2 * model.num_parameters() + live_keys * 2 * 16 * 2
    assert sampling.bytes_to_read(model, samples) == expected


def test_the_samplers_draw_the_workloads_lengths():
    model = sampling.Model(dataclasses.replace(step.SHAPES["step-1.7b"], **TINY), lora=True)
    contest = sampling.contest("tiny", Workload(3, 4, 3, 6, 2, 2), model, models.DEVICE)
    contest.contenders = {x: contest.contenders[x] for x in ("policyhead", "generate")}
    floor, *others = timing.measure(contest, models.DEVICE, rounds=1, repeats=1)
    assert (floor.ratio, [x.failure for x in others]) == (1, [None, None])
