"""A support costs the ids that it holds, and may be ragged, unordered and repetitive."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from policyhead._runtime import measure
from policyhead._update import table as tables
from tests.support import alone, models
from tests.support.models import assert_same
from tests.support.ranks import on_both_ranks

CPU = torch.device("cpu")


def one_wide_support(group=None):
    """The peak bytes for 20,000 tokens, of which one has a support of 2,000."""
    support = [[3, 4]] * 19_999 + [list(range(2000))]

    def run():
        rollouts = ph.Rollouts(prompt_ids=[[5]], completion_ids=[[3] * 20_000], support=[support])
        table = tables.gathered(rollouts[:]._table, group, CPU)
        table.check_against(2000, 2000, None)
        return tables.on_device(table.columns, torch.arange(0, 19_999, 2), CPU)["support"]

    peak, narrow = measure.peak_bytes(run, CPU)
    assert narrow.tolist() == [[3, 4]] * 10_000
    return peak


def test_a_wide_support_widens_no_other_token():
    """Padded, one copy would take 305 MiB."""
    assert one_wide_support() < 8 << 20


@on_both_ranks
def test_nor_in_the_exchange_between_ranks():
    assert one_wide_support(dist.group.WORLD) < 16 << 20


def ragged_case():
    """A model, rollouts with supports, and REINFORCE's gradient under the sets of their ids."""
    pytest.importorskip("transformers")
    model, data, draw = models.build("llama", "cpu"), alone.random_rollouts(2), random.Random(0)
    data["support"] = [
        [[token, *draw.choices(range(40), k=draw.choice([0, 2, 60]))] * 2 for token in ids]
        for ids in data["completion_ids"]
    ]
    logps = []
    for table, ids, lists, live in zip(
        alone.distributions(model, data), data["completion_ids"], data["support"],
        alone.masks(data), strict=True,
    ):  # fmt: skip
        each = [
            table[t, ids[t]] - table[t, list(set(lists[t]))].logsumexp(0) for t in range(len(ids))
        ]
        logps.append(torch.stack(each) * live if each else torch.zeros(0))
    alone.reinforce(logps, data).backward()
    return model, ph.Rollouts(**data), alone.taken(model)


@pytest.mark.parametrize("scope", ["token", "batch"])
@pytest.mark.parametrize("max_tokens", [None, 8])
def test_the_gradient_is_that_of_each_tokens_set_of_ids(scope, max_tokens):
    model, rollouts, truth = ragged_case()
    objective = ph.Objective(lambda t: -t.advantages * t.logp, reduction="token_mean", scope=scope)
    ph.forward_backward(model, rollouts, objective, packing=ph.Packing(max_tokens=max_tokens))
    assert_same(alone.taken(model), truth)


@on_both_ranks
def test_so_it_is_on_two_ranks():
    model, rollouts, truth = ragged_case()
    wrapped = DistributedDataParallel(model)
    for first in 0, 3:
        mine = rollouts[first:] if dist.get_rank() else rollouts[:first]
        ph.forward_backward(wrapped, mine, ph.objectives.reinforce(), group=dist.group.WORLD)
        assert_same(alone.taken(model), truth)
