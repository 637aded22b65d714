"""Real gloo processes, on loopback, give the one-process gradient."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import policyhead as ph
from policyhead import objectives
from policyhead._head import plan
from tests.support import ranks, steps
from tests.support.helpers import assert_grads, assert_values

EVERYONE = list(range(steps.SEQUENCES))


def averaged(tensor):
    """As DDP combines gradients."""
    dist.all_reduce(tensor)
    return tensor / dist.get_world_size()


def check_step(step, objective, layouts, one_pass, context):
    expected = step.run(objective, [steps.padded(EVERYONE)], group="local")
    loss, grads, metrics = step.run(objective, layouts, one_pass, None, dist.group.WORLD, context)
    assert_values(averaged(loss), expected[0], 1e-12)
    assert_grads([averaged(grad) for grad in grads], expected[1])
    merged = metrics.all_reduce(dist.group.WORLD)
    for name, value in expected[2].items():
        assert_values(merged[name], value, 1e-12)


def check_the_worked_example(replica, replicas, shard, shards, context):
    mask = (
        torch.tensor([[1, 0, 0, 0], [1, 1, 1, 0]]).chunk(replicas)[replica].chunk(shards, 1)[shard]
    )
    advantages = torch.tensor([1.0, -1.0]).chunk(replicas)[replica]
    for grad_reduce, factor in (("mean", 1), ("sum", replicas * shards)):
        weights = ph.loss_weights(
            mask,
            "token_mean",
            group=dist.group.WORLD,
            context_group=context,
            grad_reduce=grad_reduce,
        )
        batch = ph.Batch(targets=mask, mask=mask, advantages=advantages, weights=weights)
        logp = torch.tensor(-1.0, requires_grad=True)
        loss = ph.policy_loss(logp.expand(mask.shape), batch, objectives.dapo()).loss
        assert_values(averaged(torch.autograd.grad(loss, logp)[0]) * factor, 0.5)
        assert_values(averaged(loss.detach()) * factor, 0.5)


def check_the_collectives_of_a_step(context):
    """Their number does not grow with the micro-batches, and BNPO's count spans the ranks."""
    for count in (1, 7):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
            weights = ph.loss_weights(
                [torch.ones(2, 3)] * count, "microbatch_mean", group=dist.group.WORLD,
                context_group=context,
            )  # fmt: skip
        assert gathers.call_count == (4 if context else 2)
        assert_values(averaged(sum(w.sum() for w in weights)), 1)
        assert_values(weights[0], torch.full((2, 3), 1 / (6 * count)))


def check_a_sharded_weight_is_refused():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = DTensor.from_local(torch.ones(4, 2), mesh, [Shard(0)])
    with pytest.raises(TypeError, match=r"head weight is a DTensor.*FSDP2.*Head\(weight, group"):
        ph.linear_logprobs(torch.ones(1, 2), weight, torch.tensor([0]))


def rank_main(rank, replicas, shards, store):
    plan.limits_for = lambda device: plan.Limits(1 << 24, 1 << 20, 8, 4, 128, 0, 0)
    ranks.join(rank, store, replicas * shards)
    replica, shard = divmod(rank, shards)
    context = dist.new_subgroups(shards)[0] if shards > 1 else None
    step = steps.Step(0)

    def mine(layout, split):
        return layout.shard([slice(0, split), slice(split, None)][shard]) if context else layout

    uneven = EVERYONE if replicas == 1 else [EVERYONE[:3], EVERYONE[3:]][replica]
    lopsided = [] if replica else EVERYONE
    for objective in steps.OBJECTIVES.values():
        layouts = [mine(steps.padded(uneven[:1]), 5), mine(steps.packed(uneven[1:], 2), 9)]
        check_step(step, objective, layouts, False, context)
        check_step(step, objective, layouts, True, context)
        # The second replica has only a dummy, and the second shard only padding.
        check_step(step, objective, [mine(steps.packed(lopsided, 4), -2)], True, context)
    top_entropy = objectives.with_top_entropy(objectives.dapo(), 0.4)
    check_step(step, top_entropy, [mine(steps.padded(uneven), 5)], True, context)
    check_step(step, top_entropy, [mine(steps.packed(lopsided, 4), -2)], True, context)
    check_the_worked_example(replica, replicas, shard, shards, context)
    check_the_collectives_of_a_step(context)
    check_a_sharded_weight_is_refused()

    with pytest.raises(ValueError, match="group is required in a job of several ranks"):
        ph.loss_weights(torch.ones(1, 2), "token_mean")
    if context:
        with pytest.raises(ValueError, match="group must include the ranks of context_group"):
            ph.loss_weights(torch.ones(1, 2), "token_mean", group="local", context_group=context)
    ranks.leave()


@pytest.mark.parametrize(("replicas", "shards"), [(2, 1), (1, 2), (2, 2)])
def test_ranks_give_the_one_process_gradient(replicas, shards, tmp_path):
    arguments = (replicas, shards, tmp_path / "store")
    torch.multiprocessing.spawn(rank_main, arguments, nprocs=replicas * shards)
