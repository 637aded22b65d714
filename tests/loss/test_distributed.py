"""Losses over data-parallel replicas and context-parallel shards give the one-process gradient."""

import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import policyhead as ph
from policyhead import objectives
from policyhead._head import plan
from tests.support import steps
from tests.support.helpers import assert_grads, assert_values
from tests.support.ranks import Ranks

EVERYONE = list(range(steps.SEQUENCES))


class Grid(NamedTuple):
    """Each replica has its own sequences, and each of its shards some of their positions."""

    replicas: int
    shards: int

    @property
    def position(self):
        """This rank's replica and shard."""
        return divmod(dist.get_rank(), self.shards)

    @property
    def context(self):
        return subgroup(self.shards) if self.shards > 1 else None

    @property
    def uneven(self):
        """This replica's sequences, of which the first has three and the second five."""
        return EVERYONE if self.replicas == 1 else [EVERYONE[:3], EVERYONE[3:]][self.position[0]]

    @property
    def lopsided(self):
        """A layout in which the second replica has only a dummy, and the second shard padding."""
        return self.mine(steps.packed([] if self.position[0] else EVERYONE, 4), -2)

    def mine(self, layout, split):
        columns = [slice(0, split), slice(split, None)][self.position[1]]
        return layout.shard(columns) if self.context else layout


@functools.cache
def subgroup(size):
    return dist.new_subgroups(size)[0]


def with_small_chunks(check, *args):
    limits = plan.Limits(1 << 24, 1 << 20, 8, 4, 128, 0, 0)
    with mock.patch.object(plan, "limits_for", return_value=limits):
        check(*args)


@pytest.fixture(scope="module")
def four():
    with Ranks(4) as ranks:
        yield ranks


@pytest.fixture(
    params=[
        pytest.param(Grid(2, 1), id="two replicas"),
        pytest.param(Grid(1, 2), id="two shards"),
        pytest.param(Grid(2, 2), id="two of each", marks=pytest.mark.slow),
    ]
)
def on_grid(request, pair):
    """Calls `check(grid, *args)` on each rank of the grid."""
    grid = request.param
    ranks = request.getfixturevalue("four") if grid == (2, 2) else pair
    return lambda check, *args: ranks.run(with_small_chunks, check, grid, *args)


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


def check_an_objective(grid, name):
    step, objective, uneven = steps.Step(0), steps.OBJECTIVES[name], grid.uneven
    layouts = [grid.mine(steps.padded(uneven[:1]), 5), grid.mine(steps.packed(uneven[1:], 2), 9)]
    check_step(step, objective, layouts, False, grid.context)
    check_step(step, objective, layouts, True, grid.context)
    check_step(step, objective, [grid.lopsided], True, grid.context)


@pytest.mark.parametrize("name", steps.OBJECTIVES)
def test_an_objective(on_grid, name):
    on_grid(check_an_objective, name)


def check_top_entropy(grid):
    step, objective = steps.Step(0), objectives.with_top_entropy(objectives.dapo(), 0.4)
    for layout in grid.mine(steps.padded(grid.uneven), 5), grid.lopsided:
        check_step(step, objective, [layout], True, grid.context)


def test_an_entropy_quantile_spans_the_ranks(on_grid):
    on_grid(check_top_entropy)


def check_the_worked_example(grid):
    (replicas, shards), (replica, shard), context = grid, grid.position, grid.context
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


def test_the_worked_example(on_grid):
    on_grid(check_the_worked_example)


def check_the_collectives_of_a_step(grid):
    """Their number does not grow with the micro-batches, and BNPO's count spans the ranks."""
    for count in (1, 7):
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers:
            weights = ph.loss_weights(
                [torch.ones(2, 3)] * count, "microbatch_mean", group=dist.group.WORLD,
                context_group=grid.context,
            )  # fmt: skip
        assert gathers.call_count == (4 if grid.context else 2)
        assert_values(averaged(sum(w.sum() for w in weights)), 1)
        assert_values(weights[0], torch.full((2, 3), 1 / (6 * count)))


def test_the_collectives_of_a_step(on_grid):
    on_grid(check_the_collectives_of_a_step)


def check_a_sharded_weight_is_refused(grid):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = DTensor.from_local(torch.ones(4, 2), mesh, [Shard(0)])
    with pytest.raises(TypeError, match=r"head weight is a DTensor.*FSDP2.*Head\(weight, group"):
        ph.linear_logprobs(torch.ones(1, 2), weight, torch.tensor([0]))


def test_a_sharded_weight_is_refused(on_grid):
    on_grid(check_a_sharded_weight_is_refused)


def check_a_wrong_group_is_refused(grid):
    with pytest.raises(ValueError, match="group is required in a job of several ranks"):
        ph.loss_weights(torch.ones(1, 2), "token_mean")
    if context := grid.context:
        with pytest.raises(ValueError, match="group must include the ranks of context_group"):
            ph.loss_weights(torch.ones(1, 2), "token_mean", group="local", context_group=context)


def test_a_wrong_group_is_refused(on_grid):
    on_grid(check_a_wrong_group_is_refused)
