"""The trainer's weights, gradients and metrics against a textbook trainer on the same rollouts."""

import collections
import dataclasses
import functools
import math
import signal
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead import Objective, objectives
from policyhead.train import TrainError
from tests.support import training
from tests.support.training import Recorder, Textbook, assert_close_together, clipped, run

sampler = pytest.importorskip("policyhead._train.sampler")

on_the_cpu, model = training.on_the_cpu, training.model
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def check(folder, textbook, recorder, mini_batches=None, rename=lambda name: name):
    start = {name: p.detach().clone() for name, p in textbook.trained.items()}
    for rollouts in recorder.calls:
        textbook.step(rollouts, mini_batches)
    for row, expected in zip(training.metrics(folder), textbook.rows, strict=True):
        for name in expected.keys() - ({"kl", "entropy"} - row.keys()):
            assert row[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
    # Adam's step hardly depends on the gradient's scale, but its first moment does.
    saved = training.safetensors.load_file(
        folder / f"checkpoint-{len(recorder.calls)}/optimizer.safetensors"
    )
    assert_close_together({name: saved[f"{name}.exp_avg"] for name in start}, textbook.first, 1e-3)
    final = training.weights(folder / "final")
    ours = {name: final[rename(name)] for name in start}
    assert_close_together(ours, {n: p.detach() for n, p in textbook.trained.items()}, 2e-3, start)


def sequence_mean(losses, groups):
    return torch.stack([loss.mean() for loss in losses]).mean()


def prompt_mean(losses, groups):
    by_prompt = collections.defaultdict(list)
    for loss, group in zip(losses, groups, strict=True):
        by_prompt[group].append(loss)
    return torch.stack([torch.cat(part).mean() for part in by_prompt.values()]).mean()


def gspo(ratio, advantage):
    return clipped(ratio.log().mean().exp().expand_as(ratio), advantage, 0.05, 0.05)


even = functools.partial(clipped, high=0.2)
CASES = {
    "the defaults": ({}, {}),
    "an incomplete last micro-batch": ({"micro_batch_size": 5, "max_grad_norm": 0}, {"clip": 1e9}),
    "packing": ({"pack_length": 24, "objective": "grpo"}, {"reduce": sequence_mean}),
    "dr_grpo": (
        {"objective": "dr_grpo", "advantage_scale": "none", "max_completion_length": 20},
        {"reduce": lambda losses, _: torch.cat(losses).sum() / (12 * 20), "scale": False},
    ),
    "a denominator": (
        {"denominator": 50, "objective": "dr_grpo", "micro_batch_size": 1},
        {"reduce": lambda losses, _: torch.cat(losses).sum() / 50},
    ),
    "prompt_mean": ({"reduction": "prompt_mean", "micro_batch_size": 5}, {"reduce": prompt_mean}),
    "mini-batches of whole groups": (
        {"mini_batches": 2, "steps": 1}, {"mini_batches": [range(4), range(4, 12)]},
    ),
    "epochs, and more mini-batches than groups": (
        {"epochs": 2, "mini_batches": 5, "steps": 1, "objective_options": {"clip_high": 0.2}},
        {"epochs": 2, "surrogate": even,
         "mini_batches": [[0, 1], [2, 3], [4, 5, 6], [7, 8], [9, 10, 11]]},
    ),
    "the sampler's logp as old, at a temperature": (
        {"old_logp": "sampler", "epochs": 2, "temperature": 1.7, "log_entropy": True},
        {"epochs": 2, "temperature": 1.7},
    ),
    "an Objective at sequence level, packed": (
        {"objective": objectives.gspo(clip_low=0.05, clip_high=0.05), "epochs": 2,
         "pack_length": 30},
        {"surrogate": gspo, "reduce": sequence_mean, "epochs": 2},
    ),
    "KL": ({"reference": True, "kl_coef": 0.5, "steps": 3}, {"kl": 0.5}),
    "KL with its options, and a denominator": (
        {"reference": True, "kl_coef": 0.5, "kl_estimator": "k1", "denominator": 50,
         "kl_options": {"ratio": "token", "max_gap": 0.1}},
        {"kl": 0.5, "estimator": lambda x: x.clamp(-0.1, 0.1), "kl_by_ratio": True,
         "reduce": lambda losses, _: torch.cat(losses).sum() / 50},
    ),
    "top-k, then top-p, replayed in later epochs and under the reference": (
        {"top_k": 6, "top_p": 0.8, "epochs": 2, "temperature": 0.8, "reference": True,
         "kl_coef": 0.5},
        {"top_k": 6, "top_p": 0.8, "epochs": 2, "temperature": 0.8, "kl": 0.5},
    ),
    "top-p alone": ({"top_p": 0.6, "steps": 1}, {"top_p": 0.6}),
    "Polyak updates": (
        {"reference": True, "kl_coef": 0.5, "kl_estimator": "k2", "reference_tau": 0.3,
         "reference_every": 2, "steps": 4},
        {"kl": 0.5, "estimator": lambda x: x**2 / 2, "tau": 0.3, "every": 2},
    ),
    "decay, fused": ({"weight_decay": 0.5, "fused_adamw": True}, {"decay": lambda name: 0.5}),
    "no decay on norms": (
        {"weight_decay": 0.5, "decay_biases_and_norms": False, "max_grad_norm": 0.05},
        {"decay": lambda name: 0.5 * ("norm" not in name), "clip": 0.05},
    ),
    "warm-up by steps": (
        {"warmup_steps": 1, "epochs": 2}, {"epochs": 2, "rate": [0, 5e-3, 1e-2, 1e-2].__getitem__},
    ),
    "warm-up by ratio, then cosine": (
        {"warmup_ratio": 0.25, "lr_schedule": "cosine", "steps": 4},
        {"rate": [0, 1e-2, 7.5e-3, 2.5e-3].__getitem__},
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_update_is_the_textbooks(case, model, tmp_path):
    settings, rules = CASES[case][0], dict(CASES[case][1])
    mini_batches = rules.pop("mini_batches", None)
    run(model, tmp_path, reward=(recorder := Recorder()), **settings)
    check(tmp_path, Textbook(training.load(model), **rules), recorder, mini_batches)
    rows = training.metrics(tmp_path)
    assert all(row["sampler_gap_max"] < 1e-4 for row in rows)
    assert ("entropy" in rows[0], "kl" in rows[0]) == (
        "log_entropy" in settings,
        "reference" in settings,
    )
    if "epochs" in settings and "warmup_steps" not in settings:
        assert rows[0]["clip_fraction"] > 0


@pytest.mark.parametrize(
    ("settings", "surrogate"),
    [
        ({}, None),
        ({"epochs": 2}, None),
        ({"sampler_correction": 3}, lambda ratio, a: math.e * clipped(ratio, a)),
        ({"sampler_correction": 2}, lambda ratio, a: 2 * clipped(ratio, a)),
        ({"old_logp": "sampler"}, lambda ratio, a: clipped(math.e * ratio, a)),
    ],
)
def test_a_sampler_that_is_off_by_one_nat(settings, surrogate, model, tmp_path, monkeypatch):
    def off_by_one(*args, own=sampler.Sampler.__call__):
        return [dataclasses.replace(x, logp=[y - 1 for y in x.logp]) for x in own(*args)]

    monkeypatch.setattr(sampler.Sampler, "__call__", off_by_one)
    if surrogate is None:  # nothing corrects for it
        with pytest.raises(ValueError, match=r"another policy .* KL of 0.5 nats"):
            # In one pass, since the estimate leaves out the tokens that have not been run yet.
            run(model, tmp_path, reward=Recorder(), micro_batch_size=12, **settings)
        return
    run(model, tmp_path, reward=(recorder := Recorder()), **settings)
    check(tmp_path, Textbook(training.load(model), surrogate=surrogate), recorder)


def test_truncated_completions_count_in_their_groups_but_not_in_the_loss(model, tmp_path):
    run(model, tmp_path, reward=(recorder := Recorder()), mask_truncated=True, steps=1)
    ended = [i for i, (_, ids, _) in enumerate(recorder.calls[0]) if ids[-1] == 0]
    assert 0 < len(ended) < 12
    check(tmp_path, Textbook(training.load(model)), recorder, [ended])


def reverse_kl(p, q):
    return (p.exp() * (p - q)).sum(-1)


@pytest.mark.parametrize(
    ("settings", "divergence", "rl"),
    [
        ({"objective": "distill"}, reverse_kl, 0),
        (
            {"teacher_coef": 0.3, "teacher_options": {"kind": "forward_kl"}},
            lambda p, q: 0.3 * reverse_kl(q, p),
            1,
        ),
    ],
)
def test_a_teacher_of_another_width_and_padding(settings, divergence, rl, model, tmp_path):
    folder = training.save_model(tmp_path / "teacher", hidden_size=8, vocab_size=20)
    recorder, options = Recorder(), {"steps": 1, "temperature": 0.7, "max_grad_norm": 0}
    run(model, tmp_path, reward=recorder, teacher=folder, **settings | options)
    student, teacher = training.load(model).double(), training.load(folder).double()
    rewards = torch.tensor([reward for _, _, reward in recorder.calls[0]]).view(-1, 4)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    losses = []
    for (prompt, ids, _), advantage in zip(recorder.calls[0], advantages.flatten(), strict=True):
        p, q = (
            training.logits_of(x, prompt, ids, 0.7)[:, :16].log_softmax(-1)
            for x in (student, teacher)
        )
        losses.append(divergence(p, q.detach()) - rl * advantage * p[range(len(ids)), ids])
    torch.cat(losses).mean().backward()
    saved = training.safetensors.load_file(tmp_path / "checkpoint-1/optimizer.safetensors")
    grads = {name: p.grad for name, p in student.named_parameters()}
    assert_close_together({name: 10 * saved[f"{name}.exp_avg"] for name in grads}, grads, 1e-4)


def test_steps_in_which_every_completion_is_masked_get_one_note(model, tmp_path, capsys):
    settings = {"mask_truncated": True, "max_completion_length": 1, "batch_size": 4}
    result = training.run(model, tmp_path, top_k=2, **settings)  # which leaves out the end token
    assert [row["truncated_fraction"] for row in result.metrics] == [1, 1]
    assert capsys.readouterr().err.count("every completion was truncated") == 1


def test_a_teacher_with_another_vocabulary_is_refused(model, tmp_path):
    folder = training.save_model(tmp_path / "teacher", vocab_size=12)
    with pytest.raises(TrainError, match=r"predicts 12 ids, but .* predicts 16"):
        run(model, tmp_path / "run", teacher=folder, objective="distill")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"k"', '"z"'))
    with pytest.raises(TrainError, match="has another tokenizer"):
        run(model, tmp_path / "run", teacher=folder, objective="distill")


def test_a_teacher_is_cut_to_a_student_that_lacks_its_tokenizers_last_id_and_ends_its_rows(
    tmp_path,
):
    student = training.save_model(tmp_path / "student", vocab_size=15)
    teacher = training.save_model(tmp_path / "teacher", vocab_size=20, eos_token_id=7)
    file, recorder = teacher / "generation_config.json", Recorder()
    file.write_text('{"eos_token_id": 7}')
    rows = [{"prompt": "a", "wanted": "b"}]
    run(student, tmp_path / "run", prompts=rows, reward=recorder, teacher=teacher, teacher_coef=1)
    completions = [ids for call in recorder.calls for _, ids, _ in call]
    assert any(ids[-1] == 7 for ids in completions)
    assert not any(7 in ids[:-1] for ids in completions)


def watch_updates(model, folder, **settings):
    """The rollouts and the `Work` of each update."""
    seen = []

    def watched(model, rollouts, *args, update=ph.forward_backward, **options):
        out = update(model, rollouts, *args, **options)
        seen.append((rollouts, out.work))
        return out

    with mock.patch.object(ph, "forward_backward", watched):
        run(model, folder, **{"steps": 1} | settings)
    return seen


def test_a_prompt_runs_once_for_its_group(model, tmp_path):
    rows = [{"prompt": f"{word} " * 30, "wanted": "a"} for word in "abc"]
    updates = watch_updates(model, tmp_path, prompts=rows, mini_batches=3)
    assert [work.layout for _, work in updates] == ["tree"] * 3
    for rollouts, work in updates:
        assert work.run <= 30 + sum(map(len, rollouts.completion_ids))


@pytest.mark.parametrize(
    ("settings", "most"), [({"micro_batch_size": 2}, 2 * 13), ({"pack_length": 15}, 15)]
)
def test_the_released_flags_bound_a_pass(settings, most, model, tmp_path):
    """The longest rollout has 5 + 9 tokens, and its last is not run."""
    ((_, work),) = watch_updates(model, tmp_path, **settings)
    assert most / 2 < work.run / work.passes <= most


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_activation_checkpointing_runs_a_layer_again(lora_rank, tmp_path):
    model = training.save_model(tmp_path / "model")
    for on in (False, True):
        settings = {"activation_checkpointing": on, "lora_rank": lora_rank}
        ((_, work),) = watch_updates(model, tmp_path / str(on), **settings)
        assert work.recomputed_layers == on
    training.assert_same_run(tmp_path / "True", tmp_path / "False")


def test_lora_trains_only_an_adapter_against_the_base_model(model, tmp_path):
    peft = pytest.importorskip("peft")
    lora = {"lora_rank": 2, "lora_alpha": 6, "lora_modules": ["q_proj", "down_proj"]}
    run(model, tmp_path / "start", learning_rate=0, steps=1, **lora)
    start = peft.PeftModel.from_pretrained(
        training.load(model), tmp_path / "start/final", is_trainable=True
    ).eval()
    assert start.base_model.model.model.layers[0].mlp.down_proj.scaling["default"] == 3
    recorder = Recorder()
    result = run(model, tmp_path / "run", reward=recorder, reference=True, kl_coef=0.5, **lora)
    textbook = Textbook(start, kl=0.5)
    assert len(textbook.trained) == 4
    check(tmp_path / "run", textbook, recorder, None, lambda name: name.replace(".default", ""))
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        training.load(result.model_dir)(ids).logits, start(ids).logits.float(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"lr_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "polynomial"}, [1, 0.5625, 0.25, 0.0625]),
        ({"lr_schedule": "inverse_sqrt", "warmup_steps": 1}, [0, 1, 2**-0.5, 3**-0.5]),
        ({"lr_schedule": "inverse_sqrt"}, [(1 + t / 10_000) ** -0.5 for t in range(4)]),
        ({"lr_schedule": "polynomial", "warmup_ratio": 1}, [0, 0.25, 0.5, 0.75]),
    ],
)
def test_schedules(settings, factors):
    from policyhead._train import optimizer

    config = training.Config(prompts="p", reward="r.py:f", steps=4, learning_rate=2, **settings)
    assert list(map(optimizer.schedule(config), range(4))) == pytest.approx(
        [2 * factor for factor in factors]
    )


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (8, 0.9)])
def test_samples_follow_the_distribution_that_is_asked_for(top_k, top_p, model, tmp_path):
    """Not the top 3 tokens that the model's own generation config asks for."""
    count, recorder = 2000, Recorder()
    run(
        model, tmp_path, reward=recorder, prompts=training.ROWS[1:2], steps=1, temperature=0.7,
        batch_size=count, group_size=count, max_completion_length=1, sample_batch_size=700,
        top_k=top_k, top_p=top_p,
    )  # fmt: skip
    drawn = torch.tensor([ids[0] for _, ids, _ in recorder.calls[0]]).bincount(minlength=16)
    logits = training.logits_of(training.load(model), [6, 7, 8], [0], 0.7)
    (kept,) = training.kept_tokens(logits, top_k, top_p)
    expected = count * logits[0, kept].softmax(0)
    assert drawn[kept].sum() == count
    limit = {16: 37.7, 7: 22.5, 6: 20.5, 5: 18.5}[len(expected)]  # chi-squared, p = 0.001
    assert ((drawn[kept] - expected).square() / expected).sum() < limit
    assert training.load(tmp_path / "final").generation_config.top_k == 3


def test_samples_depend_on_the_seed_but_not_on_their_batch(model, tmp_path):
    recorders = [Recorder() for _ in range(3)]
    for i, settings in enumerate([{}, {"sample_batch_size": 5}, {"seed": 1}]):
        run(model, tmp_path / str(i), reward=recorders[i], **settings)
    assert recorders[0].calls == recorders[1].calls != recorders[2].calls
    completions = [ids for _, ids, _ in recorders[0].calls[0]]
    assert all(0 not in ids[:-1] and (ids[-1] == 0 or len(ids) == 9) for ids in completions)
    assert {ids[-1] == 0 for ids in completions} == {True, False}


@pytest.mark.parametrize(("size", "rows"), [(None, 12), (5, 5)])
def test_sampling_is_timed_and_takes_as_many_at_once_as_it_may(size, rows, model, tmp_path):
    from policyhead._sample.draw import Drawer

    with mock.patch.object(Drawer, "__call__", autospec=True, side_effect=Drawer.__call__) as draw:
        (row,) = run(model, tmp_path, steps=1, sample_batch_size=size).metrics
    assert max(len(call.args[1]) for call in draw.call_args_list) == rows
    assert 0 < row["sampling_seconds"] < row["sampling_seconds"] + row["update_seconds"]
    assert row["sampling_seconds"] + row["update_seconds"] < row["seconds"]


def test_a_top_p_alone_keeps_at_most_1024_tokens(tmp_path):
    folder = training.save_model(tmp_path / "model", vocab_size=3000, initializer_range=0.02)
    with mock.patch.object(ph, "forward_backward", wraps=ph.forward_backward) as update:
        run(folder, tmp_path / "run", reward=Recorder(), steps=1, top_p=0.9999)
    assert {len(ids) for each in update.call_args.args[1].support for ids in each.tolist()} == {
        1024
    }


def test_a_signal_breaks_off_the_sampling(model, tmp_path):
    from policyhead._sample.draw import Drawer

    def interrupt(*args, own=Drawer.__call__):
        signal.raise_signal(signal.SIGTERM)
        return own(*args)

    with (
        mock.patch.object(Drawer, "__call__", autospec=True, side_effect=interrupt) as draw,
        pytest.raises(KeyboardInterrupt),
    ):
        run(model, tmp_path, sample_batch_size=1, batch_size=40)
    assert draw.call_count < 20


def test_the_reward_rises(model, tmp_path):
    def reward(completions):
        return [text.split().count("c") / 9 for text in completions]

    rows = run(
        model, tmp_path, reward=reward, steps=15, learning_rate=3e-2, eval_on_start=True,
        eval_prompts=training.ROWS * 4, eval_every=6,
    ).metrics  # fmt: skip
    scores = {row["step"]: row["eval_reward"] for row in rows if "eval_reward" in row}
    assert list(scores) == [0, 6, 12, 15]
    assert scores[0] < 0.15
    assert scores[15] > 0.7


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_bfloat16_keeps_small_updates(lora_rank, model, tmp_path):
    settings = {"steps": 1, "learning_rate": 1e-6, "lora_rank": lora_rank}
    wide, narrow = (
        run(model, tmp_path / dtype, dtype=dtype, **settings) for dtype in ("float32", "bfloat16")
    )
    assert wide.metrics[0]["grad_norm"] != narrow.metrics[0]["grad_norm"]
    name = "model.layers.0.mlp.up_proj.weight"
    final = training.weights(narrow.model_dir)
    if lora_rank:
        moved = final["base_model.model." + name.replace("weight", "lora_B.weight")]
    else:
        moved = final[name] - training.weights(model)[name]
    assert moved.abs().median() == pytest.approx(1e-6, rel=0.05)


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_is_saved(model, tmp_path):
    recorder = Recorder()

    def explodes(tokens):
        return -tokens.advantages * tokens.logp * (math.nan if len(recorder.calls) > 1 else 1)

    objective = Objective(explodes, reduction="token_mean")
    with pytest.raises(TrainError, match="gradient's norm is nan"):
        run(model, tmp_path, reward=recorder, objective=objective, checkpoint_every=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
