"""Prefixes are shared within one padded or packed call: a model's, or a TRL trainer's."""

import copy
import pickle
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead._hf import sharing
from tests.support import alone, models, trl_runs
from tests.support.models import assert_same, gradients
from tests.support.trl_runs import SAVED, compare, fresh_accelerate  # noqa: F401

pytest.importorskip("transformers")
ROWS = [[5, 6, 7, 8, 9], [5, 6, 7, 3], [5, 6, 4]]


def call(rows, **more):
    ids = torch.tensor(rows, device=models.DEVICE)
    return {"input_ids": ids} | {
        name: torch.tensor(x, device=ids.device) for name, x in more.items()
    }


def padded(side):
    rows = [(row + [0] * 5)[:5] if side == "right" else ([0] * 5 + row)[-5:] for row in ROWS]
    return call(rows, attention_mask=[[int(x > 0) for x in row] for row in rows])


CALLS = {
    "padded on the right": padded("right"),
    "padded on the left": padded("left"),
    "packed": call(
        [[token for row in ROWS for token in row]],
        position_ids=[[i for row in ROWS for i in range(len(row))]],
    ),
}


def checkpointed(**options):
    model = models.build(num_hidden_layers=2, **options).train()
    model.gradient_checkpointing_enable()
    return model


def loss_of(model, inputs):
    real = inputs["input_ids"] > 0
    scores = model(
        **inputs, policyhead=lambda x, head: ph.linear_logprobs(x, head, real * 2, mask=real)
    )
    return (scores.logp * inputs["input_ids"]).sum()


@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_each_prefix_once_even_in_the_callers_own_backward(name):
    model = ph.patch(checkpointed())
    expected = gradients(model, loss_of(model, CALLS[name]))
    for shared in (
        ph.patch(model, packing=ph.Packing()),
        pickle.loads(
            pickle.dumps(ph.patch(models.build(num_hidden_layers=2), packing=ph.Packing()))
        ),
    ):
        loss_of(shared, CALLS[name])  # the trial
        with alone.watching(shared) as passes:
            assert_same(gradients(shared, loss_of(shared, CALLS[name])), expected)
        assert passes == [(7, True)]
        assert shared.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("family", "inputs", "reason"),
    [
        ("llama", call([[5, 6, 7]] * 2, attention_mask=[[1, 0, 1]] * 2), "masks have gaps"),
        ("llama", call([[5, 6, 7]] * 2, position_ids=[[3, 4, 5]] * 2), "do not count from 0"),
        ("gpt2", padded("left"), "moves the model's learnt positions"),
        ("gpt2", call([[5, 6, 7]] * 2, token_type_ids=[[0, 0, 1]] * 2), "have token_type_ids"),
        ("bloom", padded("right"), "takes no position_ids"),
    ],
)
def test_a_call_that_cannot_be_shared_runs_as_it_is_with_one_warning(family, inputs, reason):
    model = ph.patch(models.build(family))
    expected = gradients(model, loss_of(model, inputs))
    ph.patch(model, packing=ph.Packing())
    with pytest.warns(UserWarning, match=reason) as caught:
        found = [gradients(model, loss_of(model, inputs)) for _ in range(2)]
    assert len(caught) == 1
    assert_same(found[1], expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_one_backward_may_hold_plain_calls_and_shared_ones(attention):
    model, grads = checkpointed(attn_implementation=attention), []
    calls = [call([[5, 6, 7]]), padded("right"), call([[8, 9]]), padded("left")]
    for packing in False, ph.Packing():
        ph.patch(model, packing=packing)
        grads.append(gradients(model, sum(loss_of(model, inputs) for inputs in calls)))
    assert_same(*grads)
    assert model.config._attn_implementation == attention


@pytest.mark.compile
def test_a_compiled_model_shares_too():
    torch.compiler.reset()
    model, inputs = ph.patch(models.build()), padded("right")
    expected, given = gradients(model, loss_of(model, inputs)), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, x: given.append(x[0].shape))
    compiled = torch.compile(ph.patch(model, packing=ph.Packing()), backend="aot_eager")
    assert_same(gradients(model, loss_of(compiled, inputs)), expected)
    assert given[-1] == (1, 7)


def test_a_backward_that_raises_does_not_leave_the_model_on_the_tree():
    model, inputs = ph.patch(checkpointed(), packing=ph.Packing()), padded("right")
    expected = model(**inputs).logits
    with (
        model.model.embed_tokens.weight.register_hook(lambda grad: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        loss_of(model, inputs).backward()
    assert torch.equal(model(**inputs).logits, expected)


@pytest.mark.parametrize("is_released", [True, False])
def test_a_backward_that_raises_leaves_no_leak_for_a_whole_update(is_released, monkeypatch):
    if not is_released:  # as if autograd's thread still held that backward
        monkeypatch.setattr(sharing, "weakref", mock.Mock())
    model = ph.patch(models.build(num_hidden_layers=2), packing=ph.Packing())
    expected = alone.update(model, alone.FIXTURE)[1]
    for _ in range(2):  # the second has no trial before it
        with (
            model.model.embed_tokens.weight.register_hook(lambda grad: 1 / 0),
            pytest.raises(ZeroDivisionError),
        ):
            loss_of(model, padded("right")).backward()
        model.zero_grad()
        ph.forward_backward(model, ph.Rollouts(**alone.FIXTURE), ph.objectives.dapo())
        assert_same(alone.taken(model), expected, 1e-5)


def test_a_value_head_returns_its_values_beside_the_logprobs():
    model, data = ph.patch(models.build()), models.Rollouts()
    model.value_head = torch.nn.Linear(32, 1).to(models.DEVICE)
    out = model(**data.inputs, output_hidden_states=True)
    values = model.value_head(out.hidden_states[-1])
    expected = gradients(model, data.loss_of(*data.from_logits(out.logits)) + values.square().sum())

    def fn(hidden, head):
        return data.logprobs(hidden, head), {"values": model.value_head(hidden), "count": 3}

    scores, rest = model(**data.inputs, policyhead=fn)
    loss = data.loss_of(scores.logp, scores.entropy) + rest["values"].square().sum()
    assert_same(gradients(model, loss), expected)
    assert rest["count"] == 3


TRAINERS = {
    "SFT": {},
    "SFT, DFT on a soft cap": {"loss_type": "dft", "family": "gemma2"},
    "SFT, packed": {
        "packing_strategy": "wrapped",
        "padding_free": True,
        "max_length": None,
        "pad_to_multiple_of": 1,
    },
    "SFT, experts": {"family": "mixtral", "router_aux_loss_coef": 0.5},
    "DPO": {"gradient_checkpointing": True, "gradient_accumulation_steps": 2},
    "DPO, weighted, with LoRA": {"use_weighting": True, "lora": True, "family": "phi"},
    "DPO, a soft cap": {"family": "gemma2"},
    "KTO": {"family": "cohere"},
}


@pytest.mark.parametrize("name", TRAINERS)
def test_another_of_trls_trainers(tmp_path, name):
    pytest.importorskip("trl")
    ours = compare(tmp_path, kind=name[:3], **TRAINERS[name])
    passes, stock = ([n for n, has_graph in x if has_graph] for x in ours.passes)
    assert not ours.notes
    assert sum(passes) < 0.75 * sum(stock)
    assert ours.state.log_history[0][SAVED] > 0.2


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_patching_a_trainers_model_serves_its_head(tmp_path, kind):
    pytest.importorskip("trl")
    expected = trl_runs.update(trl_runs.trainer(tmp_path, kind, lora=True))
    trainer = trl_runs.trainer(tmp_path, kind, lora=True)
    ph.patch(trainer.model)
    with trl_runs.without_trls_head():
        assert_same(trl_runs.update(trainer), expected, 1e-4)


def fused_twins(model, **options):
    utils = pytest.importorskip("trl.trainer.utils")
    twins = model, copy.deepcopy(model)
    for twin in twins:
        utils.add_fused_lm_head(twin, **options)
    return twins


@pytest.mark.parametrize("family", ["phi", "gemma2", "granite"])
def test_the_statistics_that_trl_asks_for(family):
    names = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")
    ours, theirs = fused_twins(
        models.build(family, initializer_range=0.5), outputs=names, temperature=0.7
    )
    ids = torch.randint(3, models.VOCAB, (8, 20), device=models.DEVICE)
    best = ours(ids).logits.topk(2).indices  # so that many labels are the likeliest, or nearly
    labels = best[..., 0].where(ids % 2 == 0, best[..., 1]).masked_fill(ids % 5 == 0, -100)
    expected = theirs(ids, shift_labels=labels, fused_lm_head=True)
    with trl_runs.without_trls_head():
        found = ph.patch(ours)(ids, shift_labels=labels, fused_lm_head=True)
    assert expected.is_top1.any()
    for name in names:
        torch.testing.assert_close(found[name], expected[name], atol=5e-5, rtol=1e-5)


def test_the_head_of_the_asynchronous_trainer():
    """Its constructor needs a vLLM server, so this is the object with only what `patch` reads."""
    trl = pytest.importorskip("trl")
    trainer, inputs = object.__new__(trl.AsyncGRPOTrainer), CALLS["packed"]
    trainer.model, theirs = fused_twins(models.build(), outputs=("log_probs", "entropy"))
    trainer.accelerator, labels = None, inputs["input_ids"].roll(-1)
    inputs = inputs | {
        "shift_labels": labels,
        "score_ids": labels[..., None],
        "fused_lm_head": True,
    }
    expected = theirs(**inputs)
    with trl_runs.without_trls_head():
        found = ph.patch(trainer).model(**inputs)
    torch.testing.assert_close(dict(found), dict(expected))
    with pytest.raises(ValueError, match="packs its rollouts itself"):
        ph.patch(trainer, packing=ph.Packing())


def test_granite_without_experts_has_a_router_loss_of_zero():
    options = {"num_local_experts": 0, "layer_types": ["full_attention"], "mamba_n_heads": 4}
    ours, theirs = fused_twins(models.build("granitemoehybrid", **options))
    inputs = padded("right") | {"output_router_logits": True, "fused_lm_head": True}
    inputs["labels"] = inputs["input_ids"]
    torch.testing.assert_close(dict(ph.patch(ours)(**inputs)), dict(theirs(**inputs)))
