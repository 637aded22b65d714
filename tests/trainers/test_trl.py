"""TRL's trainers make the same update, and log the same, with our head as with theirs."""

import types

import pytest
import torch

import policyhead as ph
from policyhead._head import plan
from tests.support import models, trl_runs
from tests.support.helpers import assert_values
from tests.support.models import Rollouts, assert_same, gradients
from tests.support.trl_runs import compare, fresh_accelerate  # noqa: F401

pytest.importorskip("datasets")
utils = pytest.importorskip("trl.trainer.utils")


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2", "cohere", "granite"])
def test_families_with_kl_and_accumulation(tmp_path, family, lora, kind):
    ours = compare(tmp_path, kind=kind, family=family, lora=lora, gradient_accumulation_steps=2)
    assert (ours.ref_model is None) == lora
    assert ours.state.log_history[1]["kl"] != 0
    assert not ours.notes


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize("steps", [1, 2, 4])
def test_a_generation_batch_that_spans_optimizer_steps(tmp_path, steps, kind):
    sizes = {"per_device_train_batch_size": 2, "steps_per_generation": 2 * steps}
    compare(tmp_path, kind=kind, gradient_accumulation_steps=steps, **sizes | trl_runs.LONGER)


OPTIONS = {
    "entropy bonus": {"entropy_coef": 0.1},
    "entropy mask": {"top_entropy_quantile": 0.5},
    "sequence ratios": {
        "importance_sampling_level": "sequence",
        "loss_type": "grpo",
        "num_iterations": 2,
        **trl_runs.LONGER,
    },
    "truncated completions masked": {"mask_truncated_completions": True},
    "checkpointing": {"gradient_checkpointing": True},
    "a synced reference": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    "fp32 head": {"cast_lm_head_to_fp32": True, "family": "qwen2"},
    "bias": {"family": "phi"},
    "router loss": {"family": "mixtral", "router_aux_loss_coef": 0.5},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(tmp_path, name):
    ours = compare(tmp_path, **OPTIONS[name])
    assert ("aux_loss" in ours.state.log_history[0]) == (name == "router loss")
    assert not ours.notes


def test_evaluation_and_resuming_from_a_patched_runs_checkpoint(tmp_path):
    first = ph.patch(trl_runs.trainer(tmp_path, save_strategy="steps", save_steps=1))
    first.train()

    def resume(trainer):
        trainer.train(resume_from_checkpoint=f"{first.args.output_dir}/checkpoint-1")
        trainer.evaluate(trainer.train_dataset.select(range(4)))
        start = models.build().parameters()
        return [p - q for p, q in zip(trainer.model.parameters(), start, strict=True)]

    theirs = trl_runs.trainer(tmp_path)
    expected = resume(theirs)
    ours = ph.patch(trl_runs.trainer(tmp_path))
    with trl_runs.without_trls_head():
        assert_same(resume(ours), expected, 1e-4)
    assert "eval_kl" in ours.state.log_history[-1]
    trl_runs.assert_same_logs(ours, theirs)


def test_under_autocast_only_the_fp32_head_is_not_rounded(tmp_path):
    data, errors = Rollouts(), {}
    for in_fp32 in (False, True):
        # The head alone, so that the backbone rounds as it does in the line below.
        trainer = ph.patch(trl_runs.trainer(tmp_path, cast_lm_head_to_fp32=in_fp32), packing=False)
        model, labels = trainer.model, data.ids
        with torch.autocast(data.ids.device.type, torch.bfloat16):
            hidden = model.model(**data.inputs).last_hidden_state
            logp = model(**data.inputs, labels=labels, fused_lm_head=True).log_probs
        exact = data.from_logits(hidden.double() @ model.lm_head.weight.double().T)[0]
        errors[in_fp32] = (logp * data.mask - exact).abs().max()
    assert errors[True] < 1e-5 < 1e-3 < errors[False] < 0.05


def test_mixed_precision_training_and_unpatching_after_it(tmp_path):
    trainer = ph.patch(trl_runs.trainer(tmp_path, bf16=True))
    with trl_runs.without_trls_head():
        assert all(x.isfinite().all() and x.any() for x in trl_runs.update(trainer))
        ph.unpatch(trainer)
        for model in (trainer.model, trainer.ref_model):
            with pytest.raises(AssertionError, match="TRL's own head ran"):
                trl_runs.scores(trainer, model, Rollouts())
        ph.patch(trainer)
        assert trl_runs.scores(trainer, trainer.model, Rollouts())[0].any()


def fused_calls(data):
    labels = data.ids.masked_fill(data.inputs["attention_mask"] == 0, -100)
    others = (data.ids[..., None] + torch.tensor([1, 2], device=labels.device)) % models.VOCAB
    support = torch.cat([others, data.ids[..., None], torch.full_like(others, -1)], -1)
    return {
        "labels": {"labels": labels},
        "shifted": {"shift_labels": labels.roll(-1, 1), "num_items_in_batch": 50},
        "nothing live": {"labels": torch.full_like(labels, -100)},
        "router": {"labels": labels, "output_router_logits": True, "router_aux_loss_coef": 0.3},
        "support": {"labels": labels, "support_ids": support},
        "scores": {"labels": labels, "score_ids": support},
        "scores in a support": {"labels": labels, "support_ids": support, "score_ids": others},
    }


@pytest.mark.parametrize("name", fused_calls(Rollouts()))
def test_every_field_of_the_fused_call(tmp_path, name):
    trainer, data = trl_runs.trainer(tmp_path, family="mixtral", beta=0.0), Rollouts()
    inputs = data.inputs | fused_calls(data)[name] | {"fused_lm_head": True}
    theirs = trainer.model(**inputs)
    with trl_runs.without_trls_head():
        ours = ph.patch(trainer).model(**inputs)
    assert type(ours) is type(theirs)
    assert ours.keys() == theirs.keys()
    for field in theirs:
        assert_values(ours[field], theirs[field])
    actual, expected = (
        gradients(trainer.model, sum(x.sin().sum() for x in out.values() if x.requires_grad))
        for out in (ours, theirs)
    )
    if name == "nothing live":
        assert len(actual) == len(expected)
        assert not any(x.any() for x in actual)
    else:
        assert_same(actual, expected)


@pytest.mark.parametrize(("workspace", "kept"), [(None, False), (1 << 20, True)])
def test_the_fused_call_keeps_few_odds_unless_it_is_given_a_workspace(
    tmp_path, monkeypatch, schedules, workspace, kept
):
    limits = plan.CPU._replace(workspace=24_000)  # the usual default would grow to hold them all
    monkeypatch.setattr(plan, "limits_for", lambda device: limits)
    trainer, data = trl_runs.trainer(tmp_path, beta=0.0), Rollouts()
    ph.patch(trainer, compute=ph.Compute(workspace_bytes=workspace), packing=False)
    trainer.model(**data.inputs, labels=data.ids, fused_lm_head=True)
    assert [x.kind for x in schedules] == ["kept_odds" if kept else "sums_only"]


def test_patching_is_per_trainer_and_undone(tmp_path):
    trainer, other = trl_runs.trainer(tmp_path), trl_runs.trainer(tmp_path)
    before = trainer.model.forward, trainer.ref_model.forward
    ph.patch(ph.patch(trainer, compute=ph.Compute(round_logits=True)))
    assert trl_runs.scores(other, other.model, Rollouts())[0].any()
    for model in (trainer.model, trainer.ref_model):
        with pytest.raises(ValueError, match="round_logits"):  # so compute has arrived
            model(**Rollouts().inputs, labels=Rollouts().ids, fused_lm_head=True)
    assert ph.unpatch(trainer) is trainer
    assert (trainer.model.forward, trainer.ref_model.forward) == before


def assert_left_to_trl(trainer, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        ph.patch(trainer)
    assert [warning.filename for warning in caught] == [__file__]
    with trl_runs.without_trls_head(), pytest.raises(AssertionError, match="TRL's own head ran"):
        trl_runs.scores(trainer, trainer.model, Rollouts())


def test_a_head_that_we_cannot_serve_stays_with_trl(tmp_path):
    class Scaled(torch.nn.Linear):
        def forward(self, hidden):
            return 2 * super().forward(hidden)

    trainer = trl_runs.trainer(tmp_path)
    trainer.model.lm_head.__class__ = trainer.ref_model.lm_head.__class__ = Scaled
    assert_left_to_trl(trainer, "Scaled, not a plain torch.nn.Linear")


def test_an_adapter_on_the_head_is_never_ignored(tmp_path):
    trainer = trl_runs.trainer(tmp_path, beta=0.0)
    trainer.model = models.with_lora(trainer.model, target_modules=["lm_head"], use_dora=True)
    with pytest.warns(UserWarning, match="head carries a LoRA adapter with a bias or a variant"):
        ph.patch(trainer)


def test_a_changed_contract_stays_with_trl(tmp_path, monkeypatch):
    trainer = trl_runs.trainer(tmp_path, beta=0.0)
    trls = trainer.model.forward
    trainer.model.forward = types.MethodType(lambda _, **kwargs: trls(**kwargs), trainer.model)
    assert_left_to_trl(trainer, "something has replaced that forward")
    utils.add_fused_lm_head(trainer.model, outputs=("log_probs", "variance"))
    assert_left_to_trl(trainer, "asks its head for .*variance")

    def newer(model, temperature, cast_lm_head_to_fp32, outputs, z_loss): ...

    monkeypatch.setattr(utils, "add_fused_lm_head", newer)
    assert_left_to_trl(trainer, "differs from 1.20's in .*z_loss")


def test_what_shows_only_in_a_call_goes_back_to_trl_with_one_warning(tmp_path):
    trainer, data = trl_runs.trainer(tmp_path, beta=0.0), Rollouts()
    expected = trl_runs.scores(trainer, trainer.model, data)[0]
    ph.patch(trainer)
    trainer.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.relu())
    with pytest.warns(UserWarning, match="a hook on the head") as caught:
        results = [trl_runs.scores(trainer, trainer.model, data)[0] for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(logp, expected) for logp in results)
