"""The settings that people really train with keep TRL's update, and save what a plain run does."""

import functools
import logging
import warnings
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead.integrations._trl import step
from tests.support import alone, architectures, models, trl_runs
from tests.support.trl_runs import BACKWARD_SAVED, SAVED, compare, fresh_accelerate  # noqa: F401

pytest.importorskip("datasets")
pytest.importorskip("trl.trainer.utils")
peft = pytest.importorskip("peft")

# Four groups of four in a step, shuffled over four micro-batches.
STEP = {"extra": {"rollout_func": trl_runs.scripted}, "num_generations": 4, "beta": 0.0}
STEP |= {"gradient_accumulation_steps": 4, "max_steps": 1}
EXPERTS = {"family": "mixtral", "router_aux_loss_coef": 0.5}
ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16}
SMALL = ph.Packing(max_tokens=24)

PER_MICRO_BATCH = {
    "a quantile": {"top_entropy_quantile": 0.3, "loss_type": "bnpo"},
    "a quantile and an entropy bonus": {"top_entropy_quantile": 0.3, "entropy_coef": 0.5},
    "a quantile over two generations": {"top_entropy_quantile": 0.3, "steps_per_generation": 2},
    "a router loss": EXPERTS | {"gradient_checkpointing": True},
    "a router loss in RLOO": EXPERTS | {"kind": "RLOO", "extra": {}},
    "both": EXPERTS | {"top_entropy_quantile": 0.3, "mask_truncated_completions": True},
}


@pytest.mark.parametrize("packing", [None, SMALL], ids=["one pass", "several"])
@pytest.mark.parametrize("name", PER_MICRO_BATCH)
def test_what_trl_defines_per_micro_batch_is_regrouped(tmp_path, name, packing):
    ours = compare(tmp_path, packing, **STEP | PER_MICRO_BATCH[name])
    assert not ours.notes
    graphs = [has_graph for _, has_graph in ours.passes[0]]
    assert (sum(graphs) == 1) == (packing is None)
    # Only a step of several passes pays for a preview.
    log = ours.state.log_history[0]
    assert 1 - log[SAVED] == pytest.approx((1 - log[BACKWARD_SAVED]) * (2 if packing else 1))


@pytest.mark.parametrize("quantile", [0.5, 0.85])
def test_an_entropy_bonus_is_a_mean_over_the_tokens_that_a_quantile_keeps(tmp_path, quantile):
    options = {"top_entropy_quantile": quantile, "entropy_coef": 0.5, "extra": {}}
    assert not compare(tmp_path, **STEP | options).notes


def test_the_router_loss_of_single_rows_needs_no_preview(tmp_path):
    ours = compare(tmp_path, SMALL, **STEP | EXPERTS | ONE_ROW)
    assert sum(has_graph for _, has_graph in ours.passes[0]) > 1
    assert ours.state.log_history[0][SAVED] == ours.state.log_history[0][BACKWARD_SAVED]


def test_ties_that_a_router_loss_reads_are_not_skipped(tmp_path):
    ours = compare(tmp_path, ph.Packing(ties="skip"), **STEP | EXPERTS)
    assert ["trains its ties all the same" in note for note in ours.notes] == [True]


def test_a_router_loss_with_no_experts_names_the_setting_that_turns_it_off(tmp_path):
    model = architectures.build("qwen3_moe", mlp_only_layers=[0, 1, 2, 3], vocab_size=models.VOCAB)
    ours = compare(tmp_path, model=model, **STEP)
    assert ["router_aux_loss_coef=0" in note for note in ours.notes] == [True]


def first_log(trainer, packing=None):
    """And the warnings that the patched trainer gave."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ph.patch(trainer, packing=packing).train()
    notes = [str(x.message) for x in caught if "policyhead" in str(x.message)]
    return trainer.state.log_history[0], notes


def test_a_rollout_function_can_go_to_eval_mode_and_back_in_any_micro_step(tmp_path):
    modes = []

    def rollout(prompts, trainer):
        modes.append(trainer.model.eval().train().training)
        return trl_runs.scripted(prompts, trainer)

    options = STEP | {"extra": {"rollout_func": rollout}, "steps_per_generation": 1}
    first_log(trl_runs.trainer(tmp_path, **options))
    assert modes == [True] * 4


def test_a_second_log_shows_the_backward_that_ties_save(tmp_path):
    tied = STEP["extra"] | {"reward_funcs": lambda prompts, **_: [1.0] * len(prompts)}
    plain, with_kl = (
        first_log(trl_runs.trainer(tmp_path, **STEP | {"extra": tied, "beta": beta}))[0]
        for beta in (0.0, 0.1)
    )
    assert plain[SAVED] == with_kl[SAVED] == with_kl[BACKWARD_SAVED] < 1
    assert plain[BACKWARD_SAVED] == 1


def lora():
    """What TRL's `--use_peft` gives, whose dropout is 0.05."""
    import trl

    config = trl.get_peft_config(
        trl.ModelConfig(use_peft=True, lora_target_modules=["q_proj", "v_proj"])
    )
    assert config.lora_dropout > 0
    return config


def long_prompts(prompts, trainer):
    """Prompts of 96 tokens that have nothing in common, and completions of 6."""
    firsts = [trl_runs.tokenizer()(prompt)["input_ids"][0] for prompt in prompts]
    return {
        "prompt_ids": [[first] * 96 for first in firsts],
        "completion_ids": [[10 + row % 8, 5, 6, 7, 8, 2] for row in range(len(prompts))],
        "logprobs": None,
    }


def on_long_prompts(folder, with_lora=False, experts=False, **options):
    extra = {"rollout_func": long_prompts, "peft_config": lora() if with_lora else None}
    extra["reward_funcs"] = lambda completion_ids, **_: [float(x[0]) for x in completion_ids]
    model = (
        models.build("qwen3_moe", "cpu", num_experts=4, num_experts_per_tok=2) if experts else None
    )
    usual = {"num_generations": 8, "per_device_train_batch_size": 8, "beta": 0.0, "max_steps": 1}
    usual |= {"gradient_accumulation_steps": 2}
    return trl_runs.trainer(folder, extra=extra, model=model, **usual | options)


# The settings of examples/scripts/gspo.py in TRL's repository.
GSPO = {"with_lora": True, "importance_sampling_level": "sequence", "loss_type": "grpo"}
GSPO |= {"epsilon": 3e-4, "epsilon_high": 4e-4}
TWO_ROWS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
EXAMPLES = {
    "plain": {},
    "one row": ONE_ROW,
    "LoRA": {"with_lora": True, "gradient_checkpointing": True},
    "LoRA and one row": ONE_ROW | {"with_lora": True},
    "GSPO": GSPO,
    "experts and two rows": TWO_ROWS | {"experts": True},
    "experts and one row": ONE_ROW | {"experts": True},
    "experts, LoRA and one row": ONE_ROW | {"experts": True, "with_lora": True},
    "a quantile and two rows": TWO_ROWS | {"top_entropy_quantile": 0.2},
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_settings_of_trls_examples_save_what_a_plain_run_saves(tmp_path, name):
    trainer = on_long_prompts(tmp_path, **EXAMPLES[name])
    with alone.watching(trainer.model) as passes:
        log, notes = first_log(trainer)
    assert not notes
    assert ("aux_loss" in log) == ("experts" in name)
    # Each prompt once, and each completion but for its last token, which a router loss runs too.
    run = 2 * 96 + 16 * (6 if "experts" in name else 5)
    assert passes[-1] == (run, True)
    assert log[SAVED] == pytest.approx(1 - run / (16 * 102))


def test_a_generation_that_is_spread_over_steps_says_which_setting_would_share_more(tmp_path):
    """TRL's GSPO example also sets this, so a step holds a quarter of each group."""
    with mock.patch.object(logging.getLogger("policyhead"), "handle") as said:
        ph.patch(on_long_prompts(tmp_path, **GSPO))
        assert not said.called
        log, notes = first_log(on_long_prompts(tmp_path, **GSPO, steps_per_generation=8))
    (((record,), _),) = said.call_args_list
    assert "to gradient_accumulation_steps (2)" in record.getMessage()
    assert not notes
    assert log[SAVED] >= 1 - (8 * 96 + 16 * 5) / (16 * 102)  # at worst, all eight prompts once


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_entropy_quantile": 0.2}, "top_entropy_quantile"),
        ({"experts": True}, "router_aux_loss_coef"),
    ],
)
def test_a_loss_that_joins_rollouts_shares_no_dropout_and_names_the_way_out(
    tmp_path, options, cause
):
    build = functools.partial(on_long_prompts, tmp_path, with_lora=True, **options)
    log, notes = first_log(build(max_steps=2))
    assert log[SAVED] < 0.01
    assert [cause in x and "disable_dropout=True" in x for x in notes] == [True]
    log, notes = first_log(build(disable_dropout=True))
    assert (log[SAVED] > 0.8, notes) == (True, [])


@pytest.mark.parametrize("kind", ["SFT", "Distillation", "DPO", "KTO"])
def test_within_a_batch_only_a_sum_over_rows_shares_dropout(tmp_path, kind):
    options = {"max_steps": 1} | ({} if kind == "SFT" else {"disable_dropout": False})
    log, notes = first_log(
        trl_runs.trainer(tmp_path, kind, extra={"peft_config": lora()}, **options)
    )
    is_sum = kind in ("SFT", "Distillation")
    assert (log[SAVED] > 0) == is_sum
    assert ["disable_dropout=True" in x for x in notes] == [True] * (not is_sum)


@pytest.mark.filterwarnings("ignore:policyhead.* RLOO puts")
@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_old_scores_that_go_into_rloos_rewards_share_no_dropout(tmp_path, beta):
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.5, init_lora_weights=False)
    trainer = trl_runs.trainer(tmp_path, "RLOO", beta=beta, extra={"peft_config": config})
    ids = torch.tensor([[5, 6, 7, 8]] * 2, device=trainer.args.device)
    with torch.no_grad():
        scorer = ph.patch(trainer)._get_per_token_logps_and_entropies
        logp = scorer(trainer.model.train(), ids, ids != 0, 2)[0]
    assert torch.equal(*logp) == (beta == 0)


def test_rounding_never_moves_the_ratio_of_an_on_policy_step_in_rloo(tmp_path, monkeypatch):
    def trained(noise):
        """On a GPU, passes of other shapes round otherwise. This stands in for that."""
        own = step.run_scoring

        def rounded(request):
            found, work = own(request)
            return [ph.LogProbs(x.logp + noise) for x in found], work

        options = {"beta": 0.0, "max_steps": 2, "gradient_accumulation_steps": 2}
        with monkeypatch.context() as patches:
            patches.setattr(step, "run_scoring", rounded)
            trainer = ph.patch(trl_runs.trainer(tmp_path, "RLOO", **options))
            return trl_runs.update(trainer), trainer

    (expected, exact), (found, noisy) = trained(0.0), trained(0.2)
    models.assert_same(found, expected)
    trl_runs.assert_same_logs(noisy, exact)


@pytest.mark.gpu
def test_an_on_policy_step_of_rloo_clips_nothing_in_bf16(tmp_path):
    """The ratio is a whole completion's, so any rounding would take it out of so narrow a range."""
    options = {"bf16": True, "epsilon": 1e-5, "gradient_accumulation_steps": 2}
    options |= {"max_completion_length": 40, "generation_kwargs": None}
    trainer = ph.patch(trl_runs.trainer(tmp_path, "RLOO", **options))
    assert any(x.any() for x in trl_runs.update(trainer))
    assert [x["clip_ratio/region_mean"] for x in trainer.state.log_history[:-1]] == [0, 0]


@pytest.mark.parametrize(
    "options",
    [{"num_iterations": 2}, {"steps_per_generation": 3, "gradient_accumulation_steps": 2}],
)
def test_the_later_steps_of_a_generation_keep_rloos_old_scores(tmp_path, options):
    compare(tmp_path, kind="RLOO", max_steps=3, **options)


@pytest.mark.parametrize("sleeps", [False, True])
def test_the_cache_is_given_back_only_if_vllm_sleeps(sleeps, tmp_path):
    trainer = ph.patch(trl_runs.trainer(tmp_path, **STEP))
    trainer.args.vllm_enable_sleep_mode = sleeps
    with (
        mock.patch("policyhead._runtime.memory.may_have_an_engine", return_value=True),
        mock.patch("policyhead._runtime.memory.leave_room") as leave_room,
    ):
        trainer.train()
    assert {call.args[1] for call in leave_room.call_args_list} == {sleeps}
