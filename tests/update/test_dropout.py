"""Rollouts share dropout on a prefix only where that leaves the expected gradient as it was."""

import pytest
import torch

import policyhead as ph
from tests.support import alone, models
from tests.support.alone import FIXTURE
from tests.support.architectures import DATA
from tests.support.models import assert_same

pytest.importorskip("peft")
SMALL = ph.Packing(max_tokens=12)


def with_dropout(rate=0.3, layers=2):
    return models.with_lora(models.build(num_hidden_layers=layers), lora_dropout=rate).train()


def step(model, objective=None, data=FIXTURE, seed=0, **options):
    torch.manual_seed(seed)
    objective = objective or ph.objectives.dapo()
    out = ph.forward_backward(model, ph.Rollouts(**data), objective, **options)
    return out, alone.taken(model)


def flat(grads):
    return torch.cat([x.flatten() for x in grads]).double().cpu()


def shares_masks(out):
    """The fixture's first and last rollouts are equal."""
    return torch.equal(out.logprobs[0].logp, out.logprobs[3].logp)


def mean_of_rollouts_alone(model, copies):
    """Each rollout in a batch of its own copies, every one of which draws its own masks."""
    live = sum(map(len, FIXTURE["completion_ids"]))
    for prompt, completion, advantage in zip(*FIXTURE.values(), strict=True):
        ids = torch.tensor([prompt + completion] * copies, device=models.DEVICE)
        table = model(input_ids=ids).logits[:, len(prompt) - 1 : -1].double().log_softmax(2)
        logp = table.gather(2, ids[:, len(prompt) :, None])
        (-advantage * logp.sum() / copies / live).backward()
    return flat(alone.taken(model))


def test_the_gradients_mean_over_seeds_is_that_of_rollouts_run_alone():
    model, seeds = with_dropout(0.5, layers=1), 200
    outs, grads = zip(*(step(model, seed=seed) for seed in range(seeds)), strict=True)
    assert all(out.work.run == 11 and shares_masks(out) for out in outs)
    grads = torch.stack(list(map(flat, grads)))
    standard_error = (grads.var(0).sum() / seeds).sqrt()
    assert (grads.mean(0) - mean_of_rollouts_alone(model, 2000)).norm() < 1.5 * standard_error
    # So many seeds are enough to tell dropout from none.
    assert (grads.mean(0) - mean_of_rollouts_alone(model.eval(), 1)).norm() > 3 * standard_error


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_layer_replays_its_mask(reentrant):
    model = with_dropout()
    out, kept = step(model, data=DATA, packing=SMALL)
    assert (out.work.layout, out.work.passes > 2) == ("tree", True)
    assert not torch.allclose(flat(kept), flat(step(model, data=DATA, packing=SMALL, seed=1)[1]))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(model, data=DATA, packing=SMALL)[1], kept, 1e-5)


def test_a_models_own_dropout_is_shared_too():
    out, _ = step(models.build("gpt2", resid_pdrop=0.3, embd_pdrop=0.3).train())
    assert (out.work.layout, shares_masks(out)) == ("tree", True)


@pytest.mark.filterwarnings("error:policyhead")
def test_share_false_gives_independent_masks_and_no_warning():
    for scope in "sequence", "batch":
        objective = ph.Objective(lambda t: t.logp, reduction="sum", scope=scope)
        assert not shares_masks(step(with_dropout(), objective, packing=ph.Packing(share=False))[0])


def test_batch_scope_shares_only_once_dropout_is_off():
    model, objective = with_dropout(), ph.Objective(lambda t: t.logp, reduction="sum")
    with pytest.warns(UserWarning, match="batch scope.*disable_dropout=True") as caught:
        outs = [step(model, objective)[0] for _ in range(2)]
    assert (len(caught), any(map(shares_masks, outs))) == (1, False)
    assert step(model.eval(), objective)[0].work.run == 11


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_dropout_on_attention_weights_is_not_shared(attention):
    model = models.build(attention_dropout=0.3, attn_implementation=attention).train()
    with pytest.warns(UserWarning, match="attention_dropout=0.*disable_dropout=True"):
        out, _ = step(model)
    assert (out.work.layout, shares_masks(out)) == ("rows", False)
    assert step(model.eval())[0].work.layout == "tree"


def test_noise_that_shrinks_with_the_rows_length_is_not_taken_for_dropout():
    from transformers.integrations.neftune import activate_neftune

    model = with_dropout()
    activate_neftune(model, 5.0)
    with pytest.warns(UserWarning, match="neftune_noise_alpha"):
        assert step(model)[0].work.layout != "tree"


@pytest.mark.filterwarnings("ignore:policyhead.* dropout")
@pytest.mark.parametrize("on_attention", [False, True])
def test_a_preview_and_its_passes_draw_the_same_dropout(on_attention):
    model = models.build(attention_dropout=0.3).train() if on_attention else with_dropout()
    apart, results = ph.Packing(max_tokens=12, share=False), []
    for scope in "token", "batch":
        objective = ph.Objective(lambda t: t.logp.square(), reduction="sum", scope=scope)
        results.append(step(model, objective, DATA, packing=apart)[1])
    assert_same(*results, 1e-5)


@pytest.mark.filterwarnings("ignore:policyhead.* dropout")
@pytest.mark.parametrize("drawer", ["the objective", "the backward"])
def test_other_draws_do_not_part_a_pass_from_its_preview(drawer):
    model, apart = with_dropout(), ph.Packing(max_tokens=12, share=False)
    drawn = []

    def draw(by):
        if by == drawer:
            drawn.append(float(torch.rand((), device=models.DEVICE)))

    def backward(loss):
        draw("the backward")
        loss.backward()

    plain = ph.Objective(lambda t: t.logp.square(), reduction="sum", scope="token")
    drawing = ph.Objective(
        lambda t: draw("the objective") or t.logp.square(), reduction="sum", scope="batch"
    )
    expected = step(model, plain, DATA, packing=apart)[1]
    assert_same(step(model, drawing, DATA, packing=apart, backward=backward)[1], expected, 1e-5)
    ph.forward_backward(
        model.eval(), ph.Rollouts(**DATA), drawing, packing=apart, backward=backward
    )
    assert len(set(drawn)) == len(drawn) > 1


def test_an_objective_draws_new_numbers_in_the_passes_that_follow_a_routers_preview():
    model, drawn = models.build("mixtral", output_router_logits=True).train(), []

    def drawing(tokens):
        drawn.append(float(torch.rand((), device=models.DEVICE)))
        return tokens.logp

    objective = ph.Objective(drawing, reduction="sum", scope="token")
    for _ in range(2):
        ph.forward_backward(
            model, ph.Rollouts(**FIXTURE), objective, packing=ph.Packing(max_tokens=1)
        )
    assert len(set(drawn)) == len(drawn) > 2
