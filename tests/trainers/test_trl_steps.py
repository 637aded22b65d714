"""A patched GRPO or RLOO trainer regroups each step, with TRL's own update and logs."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import policyhead as ph
from policyhead.integrations._trl.loss import TrlLoss
from tests.support import alone, architectures, models, trl_runs
from tests.support.interrupts import interrupted, picture
from tests.support.marks import older_trl, slow
from tests.support.models import assert_same
from tests.support.trl_runs import BACKWARD_SAVED, SAVED, compare, fresh_accelerate  # noqa: F401

pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
RELEASE = tuple(map(int, trl.__version__.split(".")[:2]))

# Four groups of four in a step, shuffled over four micro-batches.
STEP = {"extra": {"rollout_func": trl_runs.scripted}, "num_generations": 4, "beta": 0.0}
STEP |= {"gradient_accumulation_steps": 4}


def trained(passes):
    return [tokens for tokens, has_graph in passes if has_graph]


@pytest.mark.parametrize(
    "loss_type",
    ["grpo", older_trl("dapo"), older_trl("bnpo"), "dr_grpo", "cispo", "sapo", "luspo", "vespo"],
)
def test_every_loss_type_off_policy_with_tools_and_ties(tmp_path, loss_type):
    ours = compare(tmp_path, loss_type=loss_type, num_iterations=2, **STEP)
    passes, stock = map(trained, ours.passes)
    assert not ours.notes
    assert sum(passes) < sum(stock) / 3
    assert len(passes) == 2  # one for each step, whatever the size of TRL's micro-batches


def with_vllms_correction(trainer):
    """The loss reads only this setting. The rollouts bring the sampler's log-probabilities."""
    generate = trainer._generate_and_score_completions

    def generate_without_vllm(inputs):
        trainer.use_vllm = False
        try:
            inputs = generate(inputs)
        finally:
            trainer.use_vllm = True
        if RELEASE < (1, 20):  # which made the ratio with the batch, not in the loss
            ratio = inputs["completion_ids"] / 40
            by_token = "token" in trainer.vllm_importance_sampling_mode
            inputs["importance_sampling_ratio"] = ratio if by_token else ratio[:, :1]
        return inputs

    trainer._generate_and_score_completions = generate_without_vllm


OPTIONS = {
    "a KL": {"beta": 0.1, "use_bias_correction_kl": True},
    "an entropy bonus": {"entropy_coef": 0.1, "loss_type": "grpo"},
    "adaptive entropy": {"use_adaptive_entropy": True, "entropy_target": 9.0, "max_steps": 3},
    "an off-policy mask": {"off_policy_mask_threshold": 0.1, "num_iterations": 2},
    "sequence ratios": {"importance_sampling_level": "sequence", "num_iterations": 2, "delta": 1.1},
    "two generations in a step": {"steps_per_generation": 2},
    "a generation across steps": {"steps_per_generation": 6, "max_steps": 3},
    "the same rollouts twice in a step": {"steps_per_generation": 2, "num_iterations": 2},
    "padding to a multiple": {"pad_to_multiple_of": 8},
    "LoRA and checkpointing": {"lora": True, "gradient_checkpointing": True, "beta": 0.1},
    "vLLM's correction by token": {"vllm_importance_sampling_mode": "token_truncate"},
    "vLLM's correction by sequence": {"vllm_importance_sampling_mode": "sequence_truncate"},
}
ON_OLDER_TRL = {"a KL", "vLLM's correction by token", "vLLM's correction by sequence"}


@pytest.mark.parametrize("name", [older_trl(x) if x in ON_OLDER_TRL else x for x in OPTIONS])
def test_an_option_is_regrouped(tmp_path, name):
    change = {"change": with_vllms_correction} if "vLLM" in name else {}
    ours = compare(tmp_path, **STEP | OPTIONS[name] | change)
    passes, stock = map(trained, ours.passes)
    assert not ours.notes
    assert sum(passes) < sum(stock) / 2
    if RELEASE >= (1, 20):
        assert any("importance_sampling" in x for x in ours.state.log_history[0]) == bool(change)


def with_a_sampler(trainer, gap):
    """Its log-probabilities lie this far below the model's."""
    with_vllms_correction(trainer)
    generate = trainer._generate_and_score_completions

    @torch.no_grad()
    def generate_with_logps(rows):
        x = generate(rows)
        ids, mask = (
            torch.cat([x[f"prompt_{y}"], x[f"completion_{y}"]], 1) for y in ("ids", "mask")
        )
        logits = trainer.model(ids, attention_mask=mask).logits[
            :, x["prompt_ids"].shape[1] - 1 : -1
        ]
        logp = (logits / 0.7).log_softmax(2).gather(2, x["completion_ids"][..., None])[..., 0]
        return x | {"old_per_token_logps": logp, "sampling_per_token_logps": logp - gap}

    trainer._generate_and_score_completions = generate_with_logps


@pytest.mark.skipif(RELEASE < (1, 20), reason="the mask was made with the batch")
@pytest.mark.parametrize("loss_type", ["grpo", "bnpo"])
@pytest.mark.parametrize(
    ("mode", "gap", "low", "high", "notes"),
    [("sequence_mask", 1e-5, 0.999, 1.001, 0), ("token_mask", 0.5, 1.5, 2.0, 1)],
)
def test_a_mask_that_hides_most_rows_does_not_hide_the_normaliser(
    tmp_path, loss_type, mode, gap, low, high, notes
):
    band = {"vllm_importance_sampling_clip_min": low, "vllm_importance_sampling_clip_max": high}
    ours = compare(
        tmp_path, change=functools.partial(with_a_sampler, gap=gap), loss_type=loss_type,
        vllm_importance_sampling_mode=mode, **STEP | band,
    )  # fmt: skip
    assert ["has no gradient" in note for note in ours.notes] == [True] * notes


def test_a_router_loss_that_the_trainer_has_turned_off_stays_off(tmp_path):
    def ask(trainer):
        trainer.model.config.output_router_logits = True
        trainer.model.config.router_aux_loss_coef = trainer.model.router_aux_loss_coef = 0.5

    assert not compare(
        tmp_path, change=ask, family="mixtral", router_aux_loss_coef=0.0, **STEP
    ).notes


def test_a_temperature_that_changes_is_followed_as_far_as_trl_follows_it(tmp_path):
    import transformers

    def with_a_schedule(trainer):
        class Warming(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                trainer.temperature += 0.5

        trainer.add_callback(Warming())

    assert not compare(tmp_path, change=with_a_schedule, **STEP).notes


@pytest.mark.older_trl
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_old_and_reference_scores_run_on_the_tree(tmp_path, kind):
    trainer = ph.patch(trl_runs.trainer(tmp_path, kind))
    ids = torch.tensor(
        [[0, 5, 6, 7, 8], [0, 5, 6, 7, 9], [0, 5, 6, 3, 0]], device=trainer.args.device
    )
    for model in trainer.model, trainer.ref_model:
        with torch.no_grad():
            trainer._get_per_token_logps_and_entropies(model, ids, ids != 0, 2, 3)  # and the trial
            with alone.watching(model) as passes:
                trainer._get_per_token_logps_and_entropies(model, ids, ids != 0, 2, 3)
        assert passes == [(3, False)]


def test_the_log_gives_the_share_of_tokens_that_were_not_run(tmp_path):
    ours = compare(tmp_path, max_steps=1, **STEP)
    passes, stock = ours.passes
    # The first three are the trial's. On a GPU more follow, for the fused layers and the budget.
    own = passes[-2:] if models.DEVICE.type == "cuda" else passes[3:]
    assert sorted(has_graph for _, has_graph in own) == [False, True]  # so ties ran, without one
    run = sum(tokens for tokens, _ in own)
    assert ours.state.log_history[0][SAVED] == pytest.approx(1 - run / sum(trained(stock)))
    saved = 1 - sum(trained(passes)) / sum(trained(stock))
    assert ours.state.log_history[0][BACKWARD_SAVED] == pytest.approx(saved)


def test_the_model_is_not_tried_again_in_later_steps(tmp_path):
    passes = compare(tmp_path, gradient_checkpointing=True, max_steps=3, **STEP).passes[0]
    assert passes[:3] == [(16, False), (36, False), (31, False)]
    assert (36, False) not in passes[3:]


def test_the_loss_is_measured_again_only_when_a_setting_changes(tmp_path):
    """From the third step on there is an entropy bonus, so that ties have a gradient."""
    import transformers

    def with_a_late_bonus(trainer):
        class Late(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                trainer.entropy_coef = 0.5 * (state.global_step >= 2)

        trainer.add_callback(Late())

    with mock.patch.object(TrlLoss, "_measure", autospec=True, side_effect=TrlLoss._measure) as spy:
        compare(tmp_path, change=with_a_late_bonus, entropy_coef=0.5, max_steps=4, **STEP)
    assert spy.call_count == 2


def test_no_16_bit_weight_outlives_the_forward(tmp_path):
    """Autocast would cache one of every weight for as long as any of its blocks is open."""
    trainer, casts, alive = trl_runs.trainer(tmp_path, bf16=True, **STEP), [], []
    ph.patch(trainer, compute=ph.Compute(backend="torch"))  # fused layers make their own copies

    def pack(tensor):
        if tensor.dtype == torch.bfloat16 and tensor.shape == (32, 48):  # an MLP's weight
            casts.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor.clone()

    def count(grad):
        alive.append(sum(not cast.expired() for cast in casts))

    trainer.model.model.norm.weight.register_hook(count)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        trainer.train()
    assert casts
    assert set(alive) == {0}


def test_skipped_ties_leave_the_update_as_it_was(tmp_path):
    expected = trl_runs.update(trl_runs.trainer(tmp_path, **STEP))
    saved = []
    for ties in "score", "skip":
        ours = ph.patch(trl_runs.trainer(tmp_path, **STEP), packing=ph.Packing(ties=ties))
        assert_same(trl_runs.update(ours), expected, 1e-4)
        saved.append(ours.state.log_history[0][SAVED])
    assert saved[0] < saved[1]


@pytest.mark.parametrize("options", [{"loss_type": "bnpo"}, {"kind": "RLOO"}])
def test_skipped_ties_stay_in_the_logged_loss_and_do_not_pull_the_entropy_down(tmp_path, options):
    """With one row in a micro-batch, some micro-batches hold nothing but a tie."""
    options = STEP | options | {"num_iterations": 2, "learning_rate": 0.01}
    if "kind" in options:  # which has no rollout_func
        options["extra"] = {"reward_funcs": lambda prompts, **_: [
            i * (i // 4 % 2) for i in range(len(prompts))
        ]}  # fmt: skip
    for rows in 1, 4:
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 16 // rows}
        stock, ours = (trl_runs.trainer(tmp_path / str(rows), **options | sizes) for _ in range(2))
        ph.patch(ours, packing=ph.Packing(ties="skip"))
        for trainer in stock, ours:
            torch.manual_seed(0)
            trainer.train()
        for mine, theirs in zip(ours.state.log_history[:2], stock.state.log_history, strict=False):
            for name in "loss", "clip_ratio/region_mean":
                assert mine[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-5)
            assert mine["entropy"] == pytest.approx(theirs["entropy"], rel=0.1)


def test_adaptive_entropy_needs_the_ties_scored(tmp_path):
    options = {"use_adaptive_entropy": True, "entropy_target": 3.0, "entropy_coef_delta": 0.05}
    ours = compare(tmp_path, ph.Packing(ties="skip"), max_steps=4, **STEP | options)
    assert ["scores its ties all the same" in note for note in ours.notes] == [True]


def test_max_tokens_and_packing_false(tmp_path):
    assert max(trained(compare(tmp_path, ph.Packing(max_tokens=20), **STEP).passes[0])) <= 20
    ours = compare(tmp_path, False, **STEP)
    assert ours.passes[0] == ours.passes[1]
    assert SAVED not in ours.state.log_history[0]


def own_loss(trainer):
    class Custom(type(trainer)):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options).exp()

    trainer.__class__ = Custom


def newer_loss(trainer):
    """As if a release had centred the advantages within each micro-batch."""

    def _compute_loss(self, model, inputs):
        centred = inputs | {"advantages": inputs["advantages"] - inputs["advantages"].mean()}
        return trl.GRPOTrainer._compute_loss(self, model, centred)

    _compute_loss.__code__ = _compute_loss.__code__.replace(co_filename=trl.__file__)
    trainer.__class__ = type("Newer", (trl.GRPOTrainer,), {"_compute_loss": _compute_loss})


def penalised(trainer):
    own = trainer._compute_loss

    @functools.wraps(own)
    def with_penalty(model, inputs):
        return own(model, inputs) + trainer.model.model.norm.weight.square().sum()

    trainer._compute_loss = with_penalty


def newer_input(trainer):
    generate = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = lambda x: generate(x) | {"audio": torch.ones(16)}


def with_a_gap(trainer):
    generate = trainer._generate_and_score_completions

    def generate_with_a_gap(rows):
        inputs = generate(rows)
        inputs["completion_mask"][::2, 1] = 0
        return inputs

    trainer._generate_and_score_completions = generate_with_a_gap


def test_a_zero_inside_a_completions_mask_keeps_trls_positions(tmp_path):
    ours = compare(tmp_path, change=with_a_gap, **STEP)
    assert ["its masks have gaps" in note for note in ours.notes] == [True]


def own_mask(trainer):
    """It keeps all rows of a short micro-batch, such as the made-up ones, and else half."""

    class Custom(type(trainer)):
        def get_off_policy_mask(self, advantages, mask, **_):
            lengths = mask.sum(1, keepdim=True).float()
            return ((lengths >= lengths.median()) | (advantages.abs().max() < 0.1)).float()

    trainer.__class__ = Custom


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("rwkv", {}),
        ("xglm", {"dropout": 0.0, "attention_dropout": 0.0}),
        # TRL does not know the names of these two soft caps, so they are set out of reach.
        ("recurrent_gemma", {"logits_soft_cap": 1e6}),
        slow("xlstm", {"output_logit_soft_cap": 1e6}),
    ],
)
def test_a_model_that_reads_its_left_padding_gets_it_as_in_trl(tmp_path, family, options):
    ours = compare(tmp_path, model=architectures.build(family, **options), **STEP)
    assert "left padding changes the model's results" in ours.notes[0]


@pytest.mark.parametrize("kind", ["GRPO", "SFT", "DPO", slow("KTO")])
def test_activated_lora_with_checkpointing(tmp_path, kind):
    peft = pytest.importorskip("peft")
    trigger = 55 if kind == "GRPO" else 21  # a token that these runs' rows have
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, alora_invocation_tokens=[trigger], init_lora_weights=False
    )
    extra = {"peft_config": config} | (STEP["extra"] if kind == "GRPO" else {})
    theirs, ours = (
        trl_runs.trainer(tmp_path, kind, extra=extra, gradient_checkpointing=flag)
        for flag in (False, True)
    )
    with pytest.warns(UserWarning, match="each row"):
        assert_same(trl_runs.update(ph.patch(ours)), trl_runs.update(theirs), 1e-4)


def test_a_hook_that_is_put_on_the_head_later_is_ignored_as_trl_ignores_it(tmp_path):
    theirs, ours = (trl_runs.trainer(tmp_path, **STEP) for _ in range(2))
    for trainer in theirs, ph.patch(ours):
        trainer.model.lm_head.register_forward_hook(lambda module, args, logits: logits.relu())
    with pytest.warns(UserWarning, match="a hook on the head"):
        assert_same(trl_runs.update(ours), trl_runs.update(theirs), 1e-4)


@pytest.mark.slow
def test_a_ctrl_c_at_any_moment_leaves_the_trainer_as_it_was(tmp_path):
    trainer = ph.patch(trl_runs.trainer(tmp_path, **STEP | {"gradient_accumulation_steps": 1}))
    batches, own = [], trainer._prepare_inputs
    trainer._prepare_inputs = lambda rows: (
        batches[0] if batches else batches.append(own(rows)) or batches[0]
    )
    trainer.train()

    def work():
        trainer.training_step(trainer.model, None, None)

    def state():
        accelerator = trainer.accelerator
        return picture(trainer.model), set(vars(trainer)), set(vars(accelerator)), id(accelerator)

    moments, _ = interrupted(work)
    truth, before = alone.taken(trainer.model), state()
    for moment in range(0, moments, moments // 150):
        if interrupted(work, moment)[1] is None:
            trainer.model.zero_grad()
        assert state() == before
        work()
        assert all(map(torch.equal, alone.taken(trainer.model), truth)), moment


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"change": own_loss}, "compute_loss is not TRL's own"),
        ({"change": penalised}, "_compute_loss is not TRL's own"),
        ({"change": newer_loss}, "depends on the others in its micro-batch"),
        ({"change": newer_input}, "its batches have audio"),
        (
            {"change": own_mask, "off_policy_mask_threshold": 0.1},
            "get_off_policy_mask is not TRL's",
        ),
    ],
)
def test_what_cannot_be_regrouped_is_shared_within_micro_batches(tmp_path, options, reason):
    ours = compare(tmp_path, gradient_checkpointing=True, **STEP | options)
    passes, stock = map(trained, ours.passes)
    assert [reason in note for note in ours.notes] == [True]
    assert len(passes) == len(stock)
    assert sum(passes) < sum(stock) * 0.6
    assert ours.state.log_history[0][SAVED] > 0.4


def test_a_loss_that_is_replaced_after_the_patch_is_used(tmp_path):
    theirs, ours = (trl_runs.trainer(tmp_path, **STEP) for _ in range(2))
    penalised(theirs)
    penalised(ph.patch(ours))
    expected = trl_runs.update(theirs)
    with pytest.warns(UserWarning, match="_compute_loss is not TRL's own"):
        assert_same(trl_runs.update(ours), expected, 1e-4)


def test_the_normaliser_is_found_however_small_the_gradient(tmp_path):
    options = {"loss_type": "dr_grpo", "max_completion_length": 10**10, "learning_rate": 1e9}
    assert not compare(tmp_path, **STEP | options).notes


def test_left_padding_stays_between_a_tuned_prompt_and_the_real_one(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ours = compare(tmp_path, **STEP | {"extra": STEP["extra"] | {"peft_config": config}})
    assert "between the adapter's tokens" in ours.notes[0]


def test_left_padding_keeps_the_positions_that_trl_gives_a_model_which_learns_them(tmp_path):
    ours = compare(tmp_path, family="gpt2", **STEP)
    assert "left padding moves the model's learnt positions" in ours.notes[0]


def test_a_model_that_cannot_take_a_tree_still_leaves_out_ties(tmp_path):
    ours = compare(tmp_path, family="stablelm", **STEP)
    passes, stock = map(trained, ours.passes)
    assert ["in padded rows" in note for note in ours.notes] == [True]
    assert sum(passes) < sum(stock) * 0.8


def test_unpatch_gives_the_trainer_its_own_methods_back(tmp_path):
    trainer = trl_runs.trainer(tmp_path, **STEP)
    before = set(vars(trainer))
    assert set(vars(ph.unpatch(ph.patch(ph.patch(trainer))))) == before


@pytest.mark.older_trl
@pytest.mark.skipif(RELEASE >= (1, 15), reason="for TRL 1.14 and older")
def test_an_older_luspo_reads_the_padding_and_is_left_to_trl(tmp_path):
    ours = compare(tmp_path, loss_type="luspo", num_iterations=2, **STEP)
    assert ["reads the padding" in note for note in ours.notes] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "count"), [("1.0.0", 10), ("1.15.0", 10)])
def test_an_older_trl(release, count):
    """`scripts/test` installs these beside the environment."""
    folder = Path(sys.prefix, f"trl-{release}")
    if not folder.exists():
        pytest.skip(f"needs TRL {release} in {folder}")
    files = [__file__, Path(__file__).with_name("test_trl_sampling.py")]
    if release != "1.0.0":  # which has no DistillationTrainer
        files.append(Path(__file__).with_name("test_trl_distillation.py"))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "older_trl", *files],
        env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-3000:]
    # pytest succeeds even if every test skips.
    assert f"\n{count} passed" in done.stdout, done.stdout[-3000:]
