"""The trainer's weights, gradients and metrics against a textbook trainer on the same rollouts."""

import collections
import functools
import math

import pytest
import torch

from policyhead import Objective, objectives
from policyhead.train import TrainError
from tests.support import training
from tests.support.training import Recorder, Textbook, assert_close_together, clipped, run

batches = pytest.importorskip("policyhead._train.batches")
sampling = pytest.importorskip("policyhead._train.sampling")


on_the_cpu, model = training.on_the_cpu, training.model
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def splits(monkeypatch):
    """For each step, the completions of each mini-batch. The split is the trainer's to choose."""
    seen, deal = [], batches.deal

    def watched(samples, *args):
        dealt = deal(samples, *args)
        numbers = {id(sample): i for i, sample in enumerate(samples)}
        seen.append([[numbers[id(s)] for micro in mini for s in micro] for mini in dealt])
        assert sorted(i for members in seen[-1] for i in members) == list(range(len(samples)))
        return dealt

    monkeypatch.setattr(batches, "deal", watched)
    return seen


def check(folder, textbook, recorder, splits, rename=lambda name: name):
    start = {name: p.detach().clone() for name, p in textbook.trained.items()}
    for rollouts, mini_batches in zip(recorder.calls, splits, strict=True):
        textbook.step(rollouts, mini_batches)
    for row, expected in zip(training.metrics(folder), textbook.rows, strict=True):
        for name in expected.keys() - ({"kl", "entropy"} - row.keys()):
            assert row[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
    # Adam's step hardly depends on the gradient's scale, but its first moment does.
    saved = training.safetensors.load_file(
        folder / f"checkpoint-{len(splits)}/optimizer.safetensors"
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
    "epochs and uneven mini-batches": (
        {"epochs": 2, "mini_batches": 5, "steps": 1, "objective_options": {"clip_high": 0.2}},
        {"epochs": 2, "surrogate": even},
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
def test_the_update_is_the_textbooks(case, model, tmp_path, splits):
    settings, rules = CASES[case]
    run(model, tmp_path, reward=(recorder := Recorder()), **settings)
    check(tmp_path, Textbook(training.load(model), **rules), recorder, splits)
    rows = training.metrics(tmp_path)
    assert max(row["sampler_gap_max"] for row in rows) < 1e-4
    assert ("entropy" in rows[0], "kl" in rows[0]) == (
        "log_entropy" in settings,
        "reference" in settings,
    )
    if "epochs" in settings and "warmup_steps" not in settings:
        assert rows[0]["clip_fraction"] > 0


@pytest.mark.parametrize(
    ("settings", "surrogate"),
    [
        ({}, clipped),
        ({"sampler_correction": 3}, lambda ratio, a: math.e * clipped(ratio, a)),
        ({"sampler_correction": 2}, lambda ratio, a: 2 * clipped(ratio, a)),
        ({"old_logp": "sampler"}, lambda ratio, a: clipped(math.e * ratio, a)),
    ],
)
def test_a_sampler_that_is_off_by_one_nat(
    settings, surrogate, model, tmp_path, splits, monkeypatch
):
    cut = sampling.Sampler._cut
    monkeypatch.setattr(
        sampling.Sampler, "_cut", lambda s, p, ids, logp: cut(s, p, ids, [x - 1 for x in logp])
    )
    run(model, tmp_path, reward=(recorder := Recorder()), **settings)
    check(tmp_path, Textbook(training.load(model), surrogate=surrogate), recorder, splits)


def test_lora_trains_only_an_adapter_against_the_base_model(model, tmp_path, splits):
    peft = pytest.importorskip("peft")
    lora = {"lora_rank": 2, "lora_alpha": 6, "lora_modules": ["q_proj", "down_proj"]}
    run(model, tmp_path / "start", learning_rate=0, steps=1, **lora)
    start = peft.PeftModel.from_pretrained(
        training.load(model), tmp_path / "start/final", is_trainable=True
    ).eval()
    assert start.base_model.model.model.layers[0].mlp.down_proj.scaling["default"] == 3
    splits.clear()
    recorder = Recorder()
    result = run(model, tmp_path / "run", reward=recorder, reference=True, kl_coef=0.5, **lora)
    textbook = Textbook(start, kl=0.5)
    assert len(textbook.trained) == 8
    check(tmp_path / "run", textbook, recorder, splits, lambda name: name.replace(".default", ""))
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        training.load(result.model_dir)(ids).logits, start(ids).logits.float(), atol=1e-3, rtol=0
    )


def test_a_models_router_loss_is_added(tmp_path):
    options = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    folder = training.save_model(tmp_path / "model", "mixtral", **options)
    recorder, names = Recorder(), ("prompts", "completions", "completion_ids", "wanted")
    result = run(
        folder, tmp_path / "run", steps=1, micro_batch_size=1,
        reward=lambda **given: [0 * x for x in recorder(*map(given.get, names))],
    )  # fmt: skip
    model = training.load(folder)
    losses = [model(torch.tensor([(p + c)[:-1]])).aux_loss for p, c, _ in recorder.calls[0]]
    loss = 0.5 * torch.stack(losses).mean()
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm()
    assert result.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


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
    from policyhead._train import adamw

    config = training.Config(prompts="p", reward="r.py:f", steps=4, learning_rate=2, **settings)
    assert adamw.learning_rates(config) == pytest.approx([2 * factor for factor in factors])


def test_samples_follow_the_whole_tempered_distribution(model, tmp_path):
    """Not the top 3 tokens that the model's own generation config asks for."""
    count, recorder = 2000, Recorder()
    run(
        model, tmp_path, reward=recorder, prompts=training.ROWS[1:2], steps=1, temperature=0.7,
        batch_size=count, max_completion_length=1, micro_batch_size=count, sample_batch_size=700,
    )  # fmt: skip
    drawn = torch.tensor([ids[0] for _, ids, _ in recorder.calls[0]]).bincount(minlength=16)
    logits = training.load(model)(torch.tensor([[6, 7, 8]])).logits[0, -1]
    expected = count * (logits / 0.7).softmax(0)
    assert ((drawn - expected).square() / expected).sum() < 37.7  # chi-squared, p = 0.001
    assert training.load(tmp_path / "final").generation_config.top_k == 3


def test_samples_depend_on_the_seed_but_not_on_their_batch(model, tmp_path):
    recorders = [Recorder() for _ in range(3)]
    for i, settings in enumerate([{}, {"sample_batch_size": 5}, {"seed": 1}]):
        run(model, tmp_path / str(i), reward=recorders[i], **settings)
    assert recorders[0].calls == recorders[1].calls != recorders[2].calls
    completions = [ids for _, ids, _ in recorders[0].calls[0]]
    assert all(0 not in ids[:-1] and (ids[-1] == 0 or len(ids) == 9) for ids in completions)
    assert {ids[-1] == 0 for ids in completions} == {True, False}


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


def test_a_model_that_leaks_between_packed_sequences_is_refused(tmp_path):
    folder = training.save_model(tmp_path / "model", "bloom")
    with pytest.raises(TrainError, match="packed row see each other"):
        run(folder, tmp_path / "run", pack_length=32)
    assert run(folder, tmp_path / "run", steps=1).metrics[0]["sampler_gap_max"] < 1e-4


def test_a_gradient_that_is_not_finite_stops_the_run_before_it_is_saved(model, tmp_path):
    recorder = Recorder()

    def explodes(tokens):
        return -tokens.advantages * tokens.logp * (math.nan if len(recorder.calls) > 1 else 1)

    objective = Objective(explodes, reduction="token_mean")
    with pytest.raises(TrainError, match="gradient's norm is nan"):
        run(model, tmp_path, reward=recorder, objective=objective, checkpoint_every=1)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
