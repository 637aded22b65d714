"""A patched `DistillationTrainer` makes the stock one's update, and logs the same."""

import functools
from unittest import mock

import pytest

import policyhead as ph
from tests.support import models, trl_runs
from tests.support.marks import cases, older_trl
from tests.support.trl_runs import SAVED, fresh_accelerate  # noqa: F401

pytest.importorskip("datasets")
theirs = pytest.importorskip("trl.trainer.distillation_trainer")


def build(folder, **options):
    return trl_runs.trainer(folder, kind="Distillation", gradient_accumulation_steps=2, **options)


@cases(
    "options, packing",
    {
        "reverse KL": ({"beta": 1.0, "family": "phi"}, None),
        "forward KL, LoRA": ({"beta": 0.0, "lora": True}, None),
        "JSD, checkpointing": older_trl(
            {"beta": 0.3, "family": "cohere", "gradient_checkpointing": True},
            None,
        ),
        "the head alone": ({"beta": 1.0}, False),
    },
)
def test_the_update_is_the_stock_one(tmp_path, options, packing):
    stock = build(tmp_path, **options)
    expected = trl_runs.update(stock)
    ours = ph.patch(build(tmp_path, **options), packing=packing)
    failure = AssertionError("TRL's own divergence ran")
    with mock.patch.object(theirs, "_chunked_divergence_loss", side_effect=failure):
        models.assert_same(trl_runs.update(ours), expected, 1e-4)
        trl_runs.assert_same_logs(ours, stock)
        saved = ours.state.log_history[0].get(SAVED)
        assert saved is None if packing is False else saved > 0.2
        with pytest.raises(AssertionError, match="TRL's own"):
            ph.unpatch(ours).train()


def test_a_trl_that_has_changed_is_left_alone_with_a_warning(tmp_path, monkeypatch):
    trainer = build(tmp_path)
    monkeypatch.setattr(theirs, "_chunked_divergence_loss", lambda top_k, **_: None)
    with pytest.warns(UserWarning, match="differs from 1.20's in .*top_k"):
        ph.patch(trainer)
    assert "_compute_loss" not in vars(trainer)


def test_a_second_patch_keeps_the_first_ones_compute(tmp_path):
    trainer = ph.patch(build(tmp_path), compute=ph.Compute(workspace_bytes=1))
    with pytest.raises(ValueError, match="workspace_bytes=1 is too small"):
        ph.patch(trainer, packing=False).train()


@pytest.mark.filterwarnings("error:policyhead")
def test_a_teacher_under_two_names_still_shares_its_prefixes(tmp_path):
    expected, trainer = trl_runs.update(build(tmp_path)), build(tmp_path)
    (teacher,) = trainer.teacher_models.values()
    trainer.teacher_models["again"] = teacher
    models.assert_same(trl_runs.update(ph.patch(trainer)), expected, 1e-4)


def test_a_loss_of_the_users_own_stays(tmp_path):
    trainer = build(tmp_path)
    own = trainer._compute_loss = functools.partial(trainer._compute_loss)
    with pytest.warns(UserWarning, match="_compute_loss has been replaced"):
        ph.patch(trainer)
    assert ph.unpatch(trainer)._compute_loss is own


def test_it_samples_and_trains_again_after_a_backward_that_raised(tmp_path):
    trainer = ph.patch(build(tmp_path))
    with (
        trainer.model.model.embed_tokens.weight.register_hook(lambda grad: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        trainer.train()
    assert all(x.isfinite().all() and x.any() for x in trl_runs.update(trainer))
