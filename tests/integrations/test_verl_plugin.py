"""The plug-in against the installed verl: its head, its losses and its way of loading plug-ins."""

import dataclasses
import itertools
import os
import subprocess
import sys

import pytest
import torch

import policyhead as ph
from tests.support import alone, models
from tests.support.helpers import assert_values
from tests.support.models import Rollouts, assert_same, gradients

algos = pytest.importorskip("verl.trainer.ppo.core_algos")
fused = pytest.importorskip("verl.utils.experimental.torch_functional")
VERLS_HEAD = fused.FusedLinearForPPO.forward

from policyhead.integrations import verl as plugin  # noqa: E402

OUR_HEAD, fused.FusedLinearForPPO.forward = fused.FusedLinearForPPO.forward, VERLS_HEAD
MODES = [
    "token-mean",
    "token-sum",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
]
TWINS = {"clip": "vanilla", "reinforce": "gpg", "gmpo": "geo_mean"} | {
    name: name for name in ("gspo", "sapo", "cispo", "dppo_tv", "dppo_kl", "clip_cov", "kl_cov")
}
COUNTS = {"dp_size": 2, "batch_num_tokens": 57, "global_batch_size": 11, "loss_scale_factor": 20}


@pytest.fixture
def served(monkeypatch):
    """Other test files must still find verl's own head."""
    monkeypatch.setattr(fused.FusedLinearForPPO, "forward", OUR_HEAD)
    monkeypatch.setattr(fused, "FusedLinearForPPOFunction", None)


def actor(counts=None, loss_mode="vanilla", **options):
    from verl.workers.config import ActorConfig, PolicyLossConfig

    # Clip-Cov takes every eligible token, so that chance plays no part.
    loss = PolicyLossConfig(
        loss_mode=loss_mode, clip_cov_ratio=1.0, clip_cov_lb=0.1, kl_cov_ratio=0.2
    )
    config = ActorConfig(
        strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, clip_ratio_low=0.1,
        clip_ratio_high=0.15, clip_ratio_c=2.0, tau_neg=1.3, policy_loss=loss, **options,
    )  # fmt: skip
    config.global_batch_info.update(counts or {})
    return config


def arguments(lengths=(7, 3, 0, 5, 1)):
    shape, wide = (len(lengths), 7), torch.float64
    logp = (-3 * torch.rand(shape, dtype=wide)).requires_grad_()
    return {
        "old_log_prob": (logp.detach() + 0.6 * torch.randn(shape, dtype=wide)).clamp(max=-0.01),
        "log_prob": logp,
        "advantages": torch.randn(len(lengths), 1, dtype=wide).expand(shape),
        "response_mask": torch.arange(7) < torch.tensor(lengths)[:, None],
        "rollout_is_weights": 2 * torch.rand(shape, dtype=wide),
    }


def run(name, given, mode, config):
    loss, metrics = algos.get_policy_loss_fn(name)(**given, loss_agg_mode=mode, config=config)
    return loss, torch.autograd.grad(loss, given["log_prob"])[0], metrics


def assert_twins(ours, theirs, given, mode, config):
    mine, expected = (run(name, given, mode, config) for name in (ours, theirs))
    assert expected[1].any()
    assert_values(mine[0], expected[0], 1e-6)
    assert_values(mine[1], expected[1], 1e-6)
    assert all(type(value) is float for value in mine[2].values())
    return mine[2], expected[2]


@pytest.mark.parametrize("counts", [COUNTS, {}], ids=["global", "local"])
@pytest.mark.parametrize("name", TWINS)
def test_losses_equal_verls(name, counts):
    for mode in MODES:
        metrics = assert_twins(f"policyhead_{name}", TWINS[name], arguments(), mode, actor(counts))
        if name == "clip":
            for key in ("actor/pg_clipfrac", "actor/ppo_kl"):
                assert metrics[0][key] == pytest.approx(metrics[1][key], abs=1e-6)


@pytest.mark.parametrize("name", TWINS)
def test_losses_equal_verls_on_other_inputs(name):
    given = arguments()
    changes = [
        {"rollout_is_weights": None},
        {"rollout_is_weights": given["rollout_is_weights"] * (torch.arange(7) != 4)},
        {"advantages": torch.randn_like(given["log_prob"]) * (torch.arange(7) != 1)},
        {"response_mask": (given["response_mask"] & (torch.arange(7) != 2)).long()},  # a tool's
    ]
    for change, mode in itertools.product(changes, MODES):
        assert_twins(f"policyhead_{name}", TWINS[name], given | change, mode, actor(COUNTS))


@pytest.mark.parametrize("name", TWINS)
def test_a_setting_of_none_is_verls_default(name):
    from verl.workers.config import PolicyLossConfig

    unset = ["clip_cov_ratio", "clip_cov_lb", "clip_cov_ub", "kl_cov_ratio", "ppo_kl_coef"]
    loss = PolicyLossConfig(**dict.fromkeys(unset))
    config = dataclasses.replace(
        actor(), clip_ratio_low=None, clip_ratio_high=None, policy_loss=loss
    )
    given = arguments((2, 2))
    # Only the first token's covariance is between 1 and 5, so Clip-Cov leaves nothing to chance.
    given["advantages"] = given["log_prob"].new_tensor([[3.0] + [0.0] * 6, [-0.5] * 7])
    given["log_prob"].data[:, :2] = torch.tensor([[-0.5, -2.0], [-2.0, -2.0]])
    given["old_log_prob"] = given["log_prob"].detach() + torch.tensor([[0.1], [-0.1]])
    assert_twins(f"policyhead_{name}", TWINS[name], given, "token-mean", config)


def test_every_loss_mode_has_a_twin_or_a_test_of_its_own():
    ours = {name for name in algos.POLICY_LOSS_REGISTRY if name.startswith("policyhead_")}
    assert ours == {f"policyhead_{name}" for name in [*TWINS, "vespo"]}


def test_vespo_which_verl_lacks():
    given = arguments((2, 1)) | {"rollout_is_weights": None}
    logp, old, advantages, mask = (
        given[key] for key in ("log_prob", "old_log_prob", "advantages", "response_mask")
    )
    w = ((logp - old) * mask).sum(1, keepdim=True).exp().detach()
    phi = torch.where(advantages >= 0, w**2 * (3 - 3 * w).exp(), w**3 * (2 - 2 * w).exp())
    grad = run("policyhead_vespo", given, "token-mean", actor(COUNTS))[1]
    assert_values(grad, -phi * advantages * mask * 2 / 57, 1e-7)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_accumulation_through_verls_own_loss(steps):
    """Sequences of 1 and 3 tokens with advantages +1 and -1, twice: the step's loss is 0.5."""
    from tensordict import TensorDict
    from verl.utils import tensordict_utils
    from verl.workers.utils.losses import ppo_loss

    def jagged(rows):
        return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)

    config, total = actor(loss_mode="policyhead_clip"), 0
    sequences = [(1, 1.0), (3, -1.0)] * 2
    logps = [torch.full((1 + n,), -1.0, requires_grad=True) for n, _ in sequences]
    for rows in torch.arange(4).chunk(steps):
        part = [sequences[row] for row in rows]
        columns = {
            "prompts": jagged(torch.ones(1) for _ in part),
            "responses": jagged(torch.ones(n) for n, _ in part),
            "response_mask": jagged(torch.ones(n) for n, _ in part),
            "old_log_probs": jagged(-torch.ones(n) for n, _ in part),
            "advantages": jagged(torch.full((n,), a) for n, a in part),
        }
        data = TensorDict(columns, batch_size=[len(part)])
        tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=8, global_batch_size=4)
        total += ppo_loss(config, {"log_probs": jagged(logps[row] for row in rows)}, data)[0]
    total.backward()
    assert_values(total, 0.5)
    for logp, (n, advantage) in zip(logps, sequences, strict=True):
        assert_values(logp.grad, [-advantage / 8] * n + [0])


def test_verl_adds_its_penalties_to_our_loss_in_place():
    given, config = arguments(), actor(COUNTS)
    grads = []
    for name in ("policyhead_clip", "vanilla"):
        loss_fn, logp = algos.get_policy_loss_fn(name), given["log_prob"]
        loss = loss_fn(**given, loss_agg_mode="token-mean", config=config)[0]
        loss -= 0.1 * logp.square().mean()
        grads.append(torch.autograd.grad(loss, logp)[0])
    assert_values(*grads, 1e-6)


def test_a_users_objective(monkeypatch):
    monkeypatch.setattr(algos, "POLICY_LOSS_REGISTRY", dict(algos.POLICY_LOSS_REGISTRY))
    plugin.register("mine", ph.Objective(lambda t: -t.advantages * t.logp, reduction="token_mean"))
    assert_twins("mine", "gpg", arguments(), "seq-mean-token-sum", actor(COUNTS))
    with pytest.raises(TypeError, match="must be an Objective"):
        plugin.register("mine", "dapo")


def test_an_empty_micro_batch_and_bad_settings():
    loss, grad, _ = run("policyhead_clip", arguments((0, 0)), "token-mean", actor())
    assert loss == 0
    assert not grad.any()
    with pytest.raises(ValueError, match="batch_num_tokens"):
        run("policyhead_clip", arguments(), "token-mean", actor({"dp_size": 2}))
    with pytest.raises(ValueError, match="loss_agg_mode"):
        run("policyhead_clip", arguments(), "mean", actor())


def check_head(ours, plain):
    data = Rollouts()
    exact = data.loss(plain, "logits")
    expected = gradients(plain, exact)
    for _ in range(2):  # only the first call measures
        loss = data.loss(ours, "verl")
        assert_values(loss, exact)
        assert_same(gradients(ours, loss), expected)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "cohere", "granite", "phi"])
def test_verls_fused_forward_gives_what_the_logits_give(family, served):
    check_head(models.with_verls_forward(models.build(family)), models.build(family))


def test_a_forward_that_verl_wrote_for_one_family(served):
    check_head(models.with_verls_forward(models.build(), "qwen3_5"), models.build())


def test_a_reference_built_after_verl_has_changed_the_class(served):
    from verl.models.transformers import monkey_patch

    actor, reference = models.with_verls_forward(models.build("gemma2")), models.build("gemma2")
    reference.__class__ = type(actor)
    monkey_patch.patch_forward_with_backends(reference, True, "torch")
    check_head(reference, models.build("gemma2"))
    assert all(p.grad is None for p in actor.parameters())


def test_lora_is_served_on_the_backbone_and_refused_on_the_head(served):
    pytest.importorskip("peft")
    ours, adapted = (models.with_verls_forward(models.build()) for _ in range(2))
    saved = {"modules_to_save": ["lm_head"]}
    check_head(models.with_lora(ours, **saved), models.with_lora(models.build(), **saved))
    with pytest.raises(ValueError, match=r"adapter.*use_fused_kernels=False"):
        Rollouts().loss(
            models.with_lora(adapted, target_modules=["lm_head"], use_dora=True), "verl"
        )


def test_a_model_that_scales_its_hidden_states_is_refused(served):
    """As MiniCPM3 does, in the part of the forward that verl replaces."""
    import transformers

    class Model(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            logits = self.lm_head(self.model(**inputs).last_hidden_state / 4)
            return transformers.modeling_outputs.CausalLMOutput(logits=logits)

    model = models.build()
    model.__class__ = Model
    with pytest.raises(ValueError, match="between its backbone and its head"):
        Rollouts().loss(models.with_verls_forward(model), "verl")


def test_a_hook_on_the_head_is_refused(served):
    model = models.with_verls_forward(models.build("gemma2"))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 1.01 * logits)
    with pytest.raises(ValueError, match="a hook on the head"):
        Rollouts().loss(model, "verl")


def test_temperature(served):
    hidden = torch.tensor([[2.0, 0.0]], requires_grad=True)
    logp, _ = fused.FusedLinearForPPO()(hidden, torch.eye(2), torch.tensor([0]), 0.5)
    assert_values(logp, [-0.018150])
    assert_values(torch.autograd.grad(logp, hidden)[0], [[0.035972, -0.035972]])


@pytest.mark.slow
def test_verl_loads_the_plugin_when_asked():
    code = """
import sys, verl
from verl.trainer.ppo.core_algos import get_policy_loss_fn
from verl.utils.experimental.torch_functional import FusedLinearForPPO
print(FusedLinearForPPO.forward.__module__, get_policy_loss_fn("policyhead_clip").__module__)
"""
    env = os.environ | {"VERL_USE_EXTERNAL_MODULES": plugin.__name__}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == [OUR_HEAD.__module__, plugin.__name__], done.stderr


@pytest.mark.parametrize("fused", [False, True])
def test_a_micro_batch_shares_its_prefixes_when_the_config_asks(served, fused):
    """verl lays the sequences end to end, and calls the loss's backward itself."""
    from verl.models.transformers import monkey_patch

    rows, results = [[5, 6, 7, 8, 9], [5, 6, 7, 3], [5, 6, 4]], []
    ids = torch.tensor([[token for row in rows for token in row]], device=models.DEVICE)
    positions = torch.tensor([[i for row in rows for i in range(len(row))]], device=models.DEVICE)
    for shares, tokens in (False, 12), (True, 7):
        model = models.build(num_hidden_layers=2, policyhead_share_prefixes=shares).train()
        model.gradient_checkpointing_enable()
        if fused:
            models.with_verls_forward(model)
        else:
            monkey_patch.patch_forward_with_backends(model, False, None)
        with alone.watching(model) as passes:
            out = model(ids, position_ids=positions, use_cache=False, return_dict=True)
        results.append(gradients(model, (out.log_probs if fused else out.logits).sin().sum()))
        assert passes[-1] == (tokens, True)
    assert_same(*results)


def test_a_verl_that_is_too_old_is_refused_at_import(monkeypatch):
    monkeypatch.setattr(
        fused.FusedLinearForPPO, "__init__", torch.nn.Module.__init__
    )  # as in 0.9.0
    with pytest.raises(ImportError, match=r"needs verl 0\.9\.1"):
        plugin.setup.install()
