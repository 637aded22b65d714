"""No public function makes a tensor on torch's default device, which may not be its inputs'."""

import types

import pytest
import torch
from torch.utils import _pytree as pytree

import policyhead as ph
from policyhead import objectives
from policyhead._runtime import collectives
from policyhead.compat import fla, liger, rl_kernel
from tests.support import models
from tests.support.helpers import Place, Problem


def calls():
    problem = Problem.random(Place("torch", torch.device("cpu")), shape=(4, 9), V=50, bias=True)
    hidden, head, ids, mask = problem.hidden, problem.head, problem.targets, problem.mask
    batch, (support, extra_ids), rewards = problem.batch(), problem.lists(), torch.randn(4)
    logits = torch.randn(4, 10, 50, requires_grad=True)
    seq_ids, prompts = torch.arange(36) // 9, torch.tensor([0, 0, 1, 1])

    def trained(loss):
        return loss, torch.autograd.grad(loss, [hidden, logits], materialize_grads=True)

    def update():
        rollouts = ph.Rollouts(
            prompt_ids=[[6, 7, 8]] * 2, completion_ids=[[9, 2], [9, 10, 2]], advantages=[1.0, -1.0]
        )
        model.zero_grad()
        loss = ph.forward_backward(model, rollouts, objectives.dapo()).loss
        return loss, model.lm_head.weight.grad, ph.score(model, rollouts)

    model = models.build().cpu()
    return {
        "loss_weights": lambda: [
            ph.loss_weights(mask, "prompt_mean", prompt_ids=prompts),
            ph.loss_weights(mask.flatten(), "token_mean"),
            ph.loss_weights(mask.flatten(), "sequence_mean", seq_ids=seq_ids),
        ],
        "linear_logprobs": lambda: trained(
            problem.ours(None, support=support, extra_ids=extra_ids).extra_logp.sum()
        ),
        "token_logprobs": lambda: trained(ph.token_logprobs(logits[:, 1:], ids).logp.sum()),
        "linear_policy_loss": lambda: [
            (trained(out.loss), dict(out.metrics.all_reduce()))
            for objective in (objectives.gspo(), objectives.clip_cov(), objectives.kl_cov())
            for out in [ph.linear_policy_loss(hidden, head, batch, objective)]
        ],
        "ratio_clip_aggregate": lambda: tuple(
            ph.ratio_clip_aggregate(batch.old_logp, rewards, mask)
        ),
        "check_objective": lambda: [ph.testing.check_objective(objectives.gspo()), rewards],
        "advantages": lambda: ph.advantages.group_relative([1.0, 0, 1, 0], 2),
        "fla": lambda: trained(fla.fused_grpo_loss(logits, batch.ref_logp, ids, rewards).sum()),
        "liger": lambda: trained(
            liger.triton_grpo_loss(
                logits, None, batch.ref_logp, ids, rewards, inplace=False, reduce=True
            )[0]
        ),
        "rl_kernel": lambda: rl_kernel.group_advantages(rewards, group_boundaries=[0, 2, 4]),
        "forward_backward": update,
    }


@pytest.mark.parametrize(
    "name",
    [
        "loss_weights", "linear_logprobs", "token_logprobs", "linear_policy_loss",
        "ratio_clip_aggregate", "check_objective", "advantages", "fla", "liger", "rl_kernel",
        "forward_backward",
    ],
)  # fmt: skip
def test_the_result_does_not_depend_on_the_default_device(name):
    call, results = calls()[name], []
    for default in "meta", "cpu":  # "meta" stands in for a GPU, and holds no values
        torch.manual_seed(0)
        with torch.device(default):
            results.append([x for x in pytree.tree_leaves(call()) if torch.is_tensor(x)])
    assert results[0]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bound", "data", "expected"),
    [("cuda:2", "cuda:3", "cuda:2"), (None, "cuda:3", "cuda:3"), (None, "cpu", "cuda")],
)
def test_ranks_exchange_on_the_groups_gpu_or_else_the_datas(monkeypatch, bound, data, expected):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: "nccl")
    group = types.SimpleNamespace(bound_device_id=bound and torch.device(bound))
    assert collectives._device_for(group, torch.device(data)) == torch.device(expected)
