"""Loss and gradients against the real loss code of TRL and verl, and prime-rl's formulas."""

import collections
import dataclasses
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead import objectives as o
from tests.support.helpers import assert_grads, assert_values

B, T = 6, 12


def rollout(drift=0.3, per_token_advantages=False):
    rand = lambda *shape: torch.randn(shape, dtype=torch.float64)  # noqa: E731
    logp = -rand(B, T).abs() - 0.4
    mask = (torch.arange(T) < torch.tensor([12, 3, 7, 1, 9, 10])[:, None]).double()
    mask[0, 4] = 0
    return SimpleNamespace(
        logp=logp.requires_grad_(),
        entropy=torch.rand(B, T).double().requires_grad_(),  # TRL takes its quantile in fp32
        mask=mask,
        advantages=rand(B, T)
        if per_token_advantages
        else torch.tensor([1, -1, 0.5, -2, 0, -0.3]).double(),
        old=(logp.detach() + drift * rand(B, T)).clamp(max=-0.01),
        ref=logp.detach() + rand(B, T),
        sampler=logp.detach() + 0.4 * rand(B, T),
    )


def ours(data, objective, reduction=None, **fields):
    reduction = reduction or objective.reduction
    length = {"max_length": 20} if reduction == "fixed_length" else {}
    batch = ph.Batch(
        targets=data.mask.long(), mask=data.mask, advantages=data.advantages, old_logp=data.old,
        ref_logp=data.ref, sampler_logp=data.sampler,
        weights=ph.loss_weights(data.mask, reduction, **length), **fields,
    )  # fmt: skip
    return ph.policy_loss(ph.LogProbs(data.logp, data.entropy), batch, objective)


def assert_same(data, mine, theirs):
    """The peers add 1e-8 to some counts and hold some constants in fp32."""
    assert_values(mine, theirs, 1e-6)
    leaves = [data.logp, data.entropy]
    expected = torch.autograd.grad(theirs, leaves, materialize_grads=True)
    assert expected[0].any()
    for a, b in zip(
        torch.autograd.grad(mine, leaves, materialize_grads=True), expected, strict=True
    ):
        assert_values(a, b, 1e-6)


def trl_loss(data, loss_type, delta=None, bias_corrected=False, **settings):
    """`GRPOTrainer._compute_loss`, on a trainer whose model is replaced by the given logp."""
    trl = pytest.importorskip("trl")
    trainer = object.__new__(trl.GRPOTrainer)
    same = lambda x, *args, **kwargs: x  # noqa: E731
    defaults = vars(trl.GRPOConfig)
    names = [name for name in defaults if name.startswith(("sapo_", "vespo_"))]
    vars(trainer).update(
        args=SimpleNamespace(
            delta=delta, use_bias_correction_kl=bias_corrected, steps_per_generation=1,
            **{name: defaults[name] for name in names},
        ),
        accelerator=SimpleNamespace(
            num_processes=1, gather=same, reduce=same, pad_across_processes=same, device="cpu",
            sync_gradients=False,
        ),
        model=SimpleNamespace(training=True), loss_type=loss_type, beta=0.0, epsilon_low=0.2,
        epsilon_high=0.2, importance_sampling_level="token", top_entropy_quantile=1.0,
        off_policy_mask_threshold=None, use_vllm=False, aux_loss_enabled=False,
        _entropy_bonus_enabled=False, max_completion_length=20,
        current_gradient_accumulation_steps=1,
        _metrics={"train": collections.defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *a, **k: (data.logp, data.entropy, None),
    )  # fmt: skip
    vars(trainer).update(settings)
    ids = data.mask.long()
    inputs = {
        "prompt_ids": ids, "prompt_mask": ids, "completion_ids": ids, "completion_mask": ids,
        "advantages": data.advantages, "old_per_token_logps": data.old,
        "ref_per_token_logps": data.ref, "sampling_per_token_logps": data.sampler,
        "num_items_in_batch": data.mask.sum(),
    }  # fmt: skip
    return trainer._compute_loss(None, inputs), trainer._metrics["train"]


TRL_TYPES = {
    "grpo": (o.grpo(), {}),
    "bnpo": (o.bnpo(), {}),
    "dr_grpo": (o.dr_grpo(), {}),
    "dapo": (o.dapo(), {"epsilon_high": 0.28}),
    "luspo": (o.luspo(clip_low=0.2, clip_high=0.2), {"importance_sampling_level": "sequence"}),
    "cispo": (o.cispo(max_ratio=1.3), {"epsilon_high": 1.3}),
    "sapo": (o.sapo(), {}),
    "vespo": (o.vespo(), {}),
}


@pytest.mark.parametrize("kl", [None, "plain", "bias-corrected"])
@pytest.mark.parametrize("loss_type", TRL_TYPES)
def test_trl_loss_types(loss_type, kl):
    data, (objective, settings) = rollout(), TRL_TYPES[loss_type]
    if kl:
        objective = o.with_kl(objective, 0.1, ratio=None if kl == "plain" else "token")
        settings = settings | {"beta": 0.1, "bias_corrected": kl != "plain"}
    out, (loss, metrics) = ours(data, objective), trl_loss(data, loss_type, **settings)
    assert_same(data, out.loss, loss)
    names = {"entropy": "entropy"} | ({"kl": "kl"} if kl else {})
    if loss_type in ("grpo", "dapo"):
        names |= {"clip_low": "clip_ratio/low_mean", "clip_fraction": "clip_ratio/region_mean"}
    for mine, theirs in names.items():
        assert_values(out.metrics[mine], metrics[theirs][0], 1e-6)


def test_trl_gspo_and_two_sided_clipping():
    data = rollout(drift=1e-3)
    settings = {"importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4}
    assert_same(data, ours(data, o.gspo()).loss, trl_loss(data, "grpo", **settings)[0])
    data = rollout(drift=1.0)
    out = ours(data, o.grpo(dual_clip=1.5))
    assert out.metrics["clip_dual"] > 0
    assert_same(data, out.loss, trl_loss(data, "grpo", delta=1.5)[0])


@pytest.mark.parametrize(
    ("loss_type", "level", "mode"),
    [
        case
        for case in itertools.product(TRL_TYPES, ["token", "sequence"], ["truncate", "mask"])
        if case[:2] != ("vespo", "sequence")
    ],
)
def test_trl_sampler_correction_and_off_policy_mask(loss_type, level, mode):
    data, (objective, settings) = rollout(), TRL_TYPES[loss_type]
    data.sampler[0, 1] = torch.nan
    objective = o.with_sampler_correction(objective, level=level, mode=mode, low=0.5, high=1.8)
    objective = o.with_kl(o.with_off_policy_mask(objective, 0.02), 0.1)
    loss, _ = trl_loss(
        data, loss_type, beta=0.1, off_policy_mask_threshold=0.02, use_vllm=True,
        vllm_importance_sampling_correction=True, vllm_importance_sampling_mode=f"{level}_{mode}",
        vllm_importance_sampling_clip_min=0.5, vllm_importance_sampling_clip_max=1.8, **settings,
    )  # fmt: skip
    out = ours(data, objective)
    assert_values(out.metrics["sampler_missing"], 1 / data.mask.sum())
    assert 0 < out.metrics["off_policy_fraction"] < 1
    assert_same(data, out.loss, loss)


@pytest.mark.parametrize("fraction", [0.2, 0.51])
def test_trl_top_entropy(fraction):
    data = rollout()
    mine = ours(data, o.with_top_entropy(o.grpo(), fraction)).loss
    assert_same(data, mine, trl_loss(data, "grpo", top_entropy_quantile=fraction)[0])


def test_trl_entropy_bonus():
    data = rollout()
    settings = {"_entropy_bonus_enabled": True, "use_adaptive_entropy": False, "entropy_coef": 0.3}
    mine = ours(data, o.with_entropy(o.bnpo(), 0.3)).loss
    assert_same(data, mine, trl_loss(data, "bnpo", **settings)[0])


def sampled_from_a_stale_policy(count=60, vocab=11):
    """A head, and one sequence's batch with the sampler's three most likely ids, some missing."""
    hidden, weight = (torch.randn(n, 5).double().requires_grad_() for n in (count, vocab))
    sampler = (hidden @ weight.T + torch.randn(count, vocab)).detach().log_softmax(1)
    targets, (top_logp, top_ids) = sampler.exp().multinomial(1), sampler.topk(3)
    top_logp[::4, 2], top_ids[::4, 2] = -torch.inf, -1
    batch = ph.Batch(
        targets=targets[:, 0], mask=None, advantages=torch.randn(count).double(),
        weights=ph.loss_weights(torch.ones(count).double(), "token_mean"),
        sampler_logp=sampler.gather(1, targets)[:, 0], extra_ids=top_ids,
        extras={"sampler_top_logp": top_logp},
    )  # fmt: skip
    return hidden, weight, batch


@pytest.mark.parametrize("bounds", [{}, {"low": 0.8, "high": 1.3}])
def test_trl_score_centering(bounds, monkeypatch):
    module = pytest.importorskip("trl.trainer.async_grpo_trainer")
    monkeypatch.setattr(module, "unpad_tree", lambda inputs: {})
    hidden, weight, batch = sampled_from_a_stale_policy()
    table, zeros = (hidden @ weight.T).log_softmax(1), torch.zeros_like(batch.targets)
    listed = table.gather(1, batch.extra_ids.clamp(min=0)) * (batch.extra_ids >= 0)
    outputs = SimpleNamespace(
        log_probs=table.gather(1, batch.targets[:, None]).T,
        score_log_probs=listed[None],
        entropy=zeros.double(),
    )
    settings = {
        name: bounds.get(side, getattr(module.AsyncGRPOConfig, name))
        for side, name in [
            ("low", "vllm_importance_sampling_clip_min"),
            ("high", "vllm_importance_sampling_clip_max"),
        ]
    }
    same = lambda x, **_: x  # noqa: E731
    trainer = mock.MagicMock(
        args=SimpleNamespace(score_centering=True, **settings), aux_loss_enabled=False,
        accelerator=SimpleNamespace(num_processes=1, gather=same, reduce=same), epsilon_low=0.2,
        epsilon_high=0.2, _metrics={"train": collections.defaultdict(list)},
    )  # fmt: skip
    row = collections.defaultdict(lambda: zeros, attention_mask=zeros + 1)
    row |= {"token_index": torch.arange(len(zeros)), "advantages": batch.advantages}
    row |= {"old_log_probs": batch.sampler_logp, "sampler_ids": batch.extra_ids}
    row |= {"sampler_log_probs": batch.extras["sampler_top_logp"]}
    inputs = collections.defaultdict(lambda: zeros[None], {k: x[None] for k, x in row.items()})
    for name in "global_n_tokens", "global_n_forward_tokens", "mean_seq_len":
        inputs[name] = torch.tensor([float(len(zeros))])
    theirs = module.AsyncGRPOTrainer.compute_loss(trainer, lambda **_: outputs, inputs)

    out = ph.linear_policy_loss(hidden, weight, batch, o.score_centering(**bounds))
    logs = trainer._metrics["train"]
    assert 0 < out.metrics["clip_fraction"] < 1
    assert_values(out.metrics["clip_fraction"], logs["sampling/masked_mean"][0], 1e-6)
    assert_values(out.metrics["sampler_mass"], logs["sampling/sampler_mass"][0], 1e-6)
    assert_values(out.loss, theirs, 1e-12)
    assert_grads(*(torch.autograd.grad(x, (hidden, weight)) for x in (out.loss, theirs)))


def test_score_centering_gives_a_constant_advantage_no_gradient_in_expectation():
    """One position, with each id as the target, weighted by the sampler's chance of drawing it."""
    logits = torch.tensor([2.0, 1.0, 0.0, -1.0, -2.0, -torch.inf]).double().requires_grad_()
    # The last two ids that can be drawn share a ratio, as the estimate assumes of those not listed.
    sampler = (logits.detach() + torch.tensor([0, 2, -0.3, 0.7, 0.7, 0])).log_softmax(0)
    ids = torch.tensor([0, 1, 2, 5, -1]).expand(5, 5)
    batch = ph.Batch(
        targets=torch.arange(5), mask=None, advantages=torch.ones(5), weights=sampler[:5].exp(),
        sampler_logp=sampler[:5], extra_ids=ids,
        extras={"sampler_top_logp": sampler[ids].masked_fill(ids < 0, torch.nan)},
    )  # fmt: skip
    scores = ph.token_logprobs(logits.expand(5, 6), batch.targets, extra_ids=ids)
    out = ph.policy_loss(scores, batch, o.score_centering(high=3))
    assert 0 < out.metrics["clip_fraction"] < 1
    assert out.metrics["gradient_share"] > 0.5
    assert_values(torch.autograd.grad(out.loss, logits)[0], torch.zeros(6), 1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(({x: None}, "score_centering needs") for x in ("sampler_logp", "extra_ids", "extras")),
        ({"extras": {"sampler_top_logp": torch.zeros(60, 1)}}, "must have 3 values for each token"),
    ],
)
def test_score_centering_says_what_it_lacks(change, message):
    hidden, weight, batch = sampled_from_a_stale_policy()
    batch = dataclasses.replace(batch, **change)
    with pytest.raises(ValueError, match=message):
        ph.linear_policy_loss(hidden, weight, batch, o.score_centering())


@pytest.mark.parametrize("options", [{}, {"eps": 0.1, "max_ratio": 1.2}])
def test_prime_rl_ipo(options):
    """prime-rl is not a dependency, so its gradient is written out here."""
    data, eps, cap = rollout(drift=0.8), options.get("eps", 0.3), options.get("max_ratio", 1e4)
    data.old[0, :2] = -100
    data.logp.data[0, :2] = torch.tensor([-3.0, -0.1])  # a capped token, and a dropped one
    new, old = data.logp.detach().exp(), data.old.exp()
    kept, share = (new - old).abs() <= eps, data.mask / data.mask.sum()
    terms = -data.advantages[:, None] * (new / old).clamp(max=cap) * kept * share
    out = ours(data, o.ipo(**options))
    assert_values(out.loss, terms.sum(), 1e-9)
    assert_values(torch.autograd.grad(out.loss, data.logp)[0], terms, 1e-9)
    assert_values(out.metrics["clip_low"], (share * (~kept & (new < old))).sum())
    assert_values(out.metrics["clip_fraction"], (share * ~kept).sum())


def test_prime_rl_maxrl():
    rewards = [1, 0, 0, 0, 0, 0, 0.3, 0.3, 0.3, 2, torch.nan, 1]
    expected = [2, -1, -1, 0, 0, 0, 0, 0, 0, 0.5 / 1.5, 0, -0.5 / 1.5]
    assert torch.equal(ph.advantages.maxrl(rewards, 3), torch.tensor(expected))
    with pytest.raises(ValueError, match="must not be negative, got -1"):
        ph.advantages.maxrl([1, -1], 2)


@pytest.fixture(scope="module")
def verl():
    return pytest.importorskip("verl.trainer.ppo.core_algos")


def verl_loss(verl, data, name, mode, weights=None):
    from verl.workers.config import ActorConfig, PolicyLossConfig

    config = ActorConfig(
        strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, clip_ratio_low=0.1,
        clip_ratio_high=0.15,
        policy_loss=PolicyLossConfig(
            clip_cov_ratio=1.0, clip_cov_lb=0.1, kl_cov_ratio=0.2, dro_beta=0.7
        ),
    )  # fmt: skip
    config.global_batch_info["loss_scale_factor"] = 20
    advantages = data.advantages.view(B, -1).expand(B, T)
    loss = verl.get_policy_loss_fn(name)
    return loss(data.old, data.logp, advantages, data.mask, mode, config, weights)[0]


CLIP = {"clip_low": 0.1, "clip_high": 0.15}
VERL_LOSSES = {
    "vanilla": o.dapo(**CLIP, dual_clip=3),
    "gspo": o.gspo(**CLIP, level="sequence_token"),
    "cispo": o.cispo(min_ratio=0.9, max_ratio=1.15),
    "gpg": o.reinforce(),
    "dppo_tv": o.dppo(**CLIP),
    "dppo_kl": o.dppo(divergence="kl", **CLIP),
    "clip_cov": o.clip_cov(**CLIP, fraction=1.0, cov_low=0.1),  # all eligible tokens, so no chance
    "kl_cov": o.kl_cov(fraction=0.2),
    "dro": o.dro(beta=0.7),
}
VERL_MODES = {
    "token-mean": "token_mean",
    "token-sum": "sum",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum": "sequence_sum",
    "seq-mean-token-sum-norm": "fixed_length",
}


@pytest.mark.parametrize("mode", VERL_MODES)
@pytest.mark.parametrize("name", VERL_LOSSES)
def test_verl_losses(verl, name, mode):
    data = rollout(drift=0.8, per_token_advantages=True)
    weights = 2 * torch.rand(B, T, dtype=torch.float64)
    mine = ours(data, VERL_LOSSES[name], VERL_MODES[mode], policy_weights=weights).loss
    assert_same(data, mine, verl_loss(verl, data, name, mode, weights))


@pytest.mark.parametrize(("name", "objective"), [("sapo", o.sapo()), ("geo_mean", o.gmpo(**CLIP))])
def test_verl_losses_with_a_fixed_mode(verl, name, objective):
    data = rollout()
    assert_same(
        data, ours(data, objective).loss, verl_loss(verl, data, name, "seq-mean-token-mean")
    )


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs", "k1+", "k3+", "abs+"])
def test_verl_kl_estimators(verl, estimator):
    data = rollout()
    data.advantages.zero_()
    data.ref[0, :2] += torch.tensor([25, -25])
    clamps = {"max_gap": 20, "max_value": 10} if "k3" in estimator else {}
    mine = ours(data, o.with_kl(o.dapo(), 1.0, estimator=estimator, **clamps)).loss
    theirs = verl.agg_loss(verl.kl_penalty(data.logp, data.ref, estimator), data.mask, "token-mean")
    assert_same(data, mine, theirs)


def test_verl_advantages(verl):
    mask = rollout().mask
    rewards, values = torch.randn(2, B, T, dtype=torch.float64) * mask
    ids, totals, advantages = list("abacbc"), rewards.sum(1), ph.advantages
    estimates = advantages.gae(rewards, values, mask, gamma=0.9, lam=0.8)
    theirs = verl.compute_gae_advantage_return(rewards, values, mask, 0.9, 0.8)
    config = SimpleNamespace(gamma=0.9)
    baseline = verl.compute_reinforce_plus_plus_baseline_outcome_advantage
    for mine, (expected, *_) in [
        (estimates.advantages, theirs),
        (estimates.returns, theirs[1:]),
        (
            advantages.group_relative(totals, ids, eps=1e-6),
            verl.compute_grpo_outcome_advantage(rewards, mask, ids),
        ),
        (
            advantages.leave_one_out(totals, ids),
            verl.compute_rloo_outcome_advantage(rewards, mask, ids),
        ),
        (advantages.reinforce_plus_plus(totals, mask, groups=ids), baseline(rewards, mask, ids)),
        (
            advantages.reinforce_plus_plus(rewards, mask, gamma=0.9),
            verl.compute_reinforce_plus_plus_outcome_advantage(rewards, mask, config),
        ),
    ]:
        assert_values(mine.view(B, -1) * mask, expected * mask, 1e-6)
