"""A vocabulary cut over gloo processes, on loopback, gives the float64 answer on every rank."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import policyhead as ph
from policyhead import objectives
from tests.support import reference
from tests.support.draws import Draw, check_logprobs
from tests.support.helpers import Place, Problem, assert_grad, assert_values
from tests.support.marks import cases
from tests.support.ranks import on_both_ranks


def sharded(problem, rows):
    weight, bias = (
        None if x is None else x.detach()[rows].requires_grad_(x.requires_grad)
        for x in (problem.weight, problem.bias)
    )
    options = {"group": dist.group.WORLD, "vocab_start": rows.start, **problem.options}
    return ph.Head(weight, bias=bias, **options)


def check(place, problem, cut, used=(0, 1), workspace=None, **lists):
    # The first rank holds the last rows, so no order is assumed.
    rows = [slice(cut, len(problem.weight)), slice(0, cut)][dist.get_rank()]
    head = sharded(problem, rows)
    out = ph.linear_logprobs(
        problem.hidden, head, problem.targets, mask=problem.mask, temperature=0.9, entropy=True,
        compute=place.compute(workspace_bytes=workspace), **lists,
    )  # fmt: skip
    twins = [reference.wide(x) for x in (problem.hidden, problem.weight, problem.bias)]
    z = reference.logits(*twins, **problem.options)
    exact = reference.listed_logprobs(z, problem.targets, problem.mask, 0.9, **lists)
    ours = (out.logp, out.entropy, out.extra_logp)
    for a, b in zip(ours, exact, strict=False):
        assert_values(a, b, 1e-4)
    upstream = [torch.randn_like(ours[i]) for i in used]
    problem.hidden.grad = None
    torch.autograd.backward([ours[i] for i in used], upstream)
    torch.autograd.backward([exact[i] for i in used], [x.double() for x in upstream])
    assert_grad(problem.hidden.grad, twins[0].grad)
    for mine, twin in zip((head.weight, head.bias), twins[1:], strict=True):
        if mine is not None and mine.requires_grad:
            whole = torch.zeros(twin.shape, device=mine.device, dtype=torch.float64)
            whole[rows] = mine.grad
            dist.all_reduce(whole)
            assert_grad(whole, twin.grad, mine.dtype)


def small(place, dtype=torch.float32, **options):
    return Problem.random(place, dtype, shape=(2, 6), H=16, V=50, **options)


EVERY_OPTION = {"bias": True, "softcap": 5.0, "logit_scale": 2.0, "vocab_size": 45}


@cases(
    ("head", "cut", "options"),
    {
        "logp alone": ({}, 31, {"used": [0]}),
        "every option": (EVERY_OPTION, 20, {}),
        "a small workspace": ({}, 31, {"workspace": 3500}),
        "bf16": ({"dtype": torch.bfloat16}, 7, {}),
        "fp16": ({"dtype": torch.float16}, 25, {}),
        "a rank with only padding": ({"vocab_size": 30}, 30, {}),
        "a rank with no rows": ({}, 0, {}),
    },
)
@on_both_ranks
def test_a_head(place, head, cut, options):
    check(place, small(place, **head), cut, **options)


@on_both_ranks
def test_a_frozen_head(place):
    frozen = small(place)
    frozen.weight.requires_grad_(False)
    check(place, frozen, 31, used=[0])


@on_both_ranks
def test_a_rank_whose_logits_lie_far_below_and_whose_first_is_banned(place):
    far = small(place, bias=True)
    far.bias.data[20:] -= 150
    far.bias.data[20] = -torch.inf
    far.targets[far.targets == 20] = 21
    check(place, far, 20)


def with_a_banned_rank(place, ban):
    banned = small(place, bias=True, logit_scale=1.3)
    banned.bias.data[20:] = ban
    banned.targets %= 20
    return banned, banned.lists()[1]


@pytest.mark.parametrize("ban", [-torch.inf, torch.finfo().min, -1e11])
@on_both_ranks
def test_a_bias_that_bans_all_of_one_ranks_rows(place, ban):
    banned, extra_ids = with_a_banned_rank(place, ban)
    check(place, banned, 20, used=[0, 1, 2], extra_ids=extra_ids.clamp(max=19))


@on_both_ranks
def test_targets_and_extra_ids_on_a_banned_rank(place):
    banned, extra_ids = with_a_banned_rank(place, -torch.inf)
    banned.targets[0] = 30
    check(place, banned, 20, used=[1], extra_ids=extra_ids)


@pytest.mark.parametrize("gap", [35, 42])
@on_both_ranks
def test_fp16_with_the_targets_rank_far_below_an_extra_id(place, gap):
    half = small(place, torch.float16, bias=True)
    half.bias.data[20:] -= gap
    half.targets.clamp_(min=20)
    check(place, half, 20, used=[0, 2], extra_ids=half.lists()[1])


@cases(
    ("names", "used"),
    {
        "a support": (["support"], [0]),
        "extra ids": (["extra_ids"], [0, 2]),
        "both": (["support", "extra_ids"], [0, 1, 2]),
    },
)
@on_both_ranks
def test_listed_ids(place, names, used):
    listed = small(place, bias=True, softcap=5.0)
    lists = dict(zip(("support", "extra_ids"), listed.lists(), strict=True))
    check(place, listed, 31, used=used, **{name: lists[name] for name in names})


@pytest.mark.parametrize(
    ("place", "seed"),
    [*(("torch", seed) for seed in range(20)), ("triton", 0), ("triton", 1)],
    indirect=["place"],
)
@on_both_ranks
def test_a_random_call(place, seed):
    check_logprobs(Draw(place, seed, (24, 16, 70), dist.group.WORLD))


@on_both_ranks
def test_the_worked_example(place):
    rank = dist.get_rank()
    weight = place.tensor([[[1.0], [0], [0]], [[0.0], [0]]][rank])
    head = ph.Head(weight, group=dist.group.WORLD, vocab_start=3 * rank)
    hidden = place.tensor([[1.0]], grad=True)
    logp = ph.linear_logprobs(hidden, head, place.tensor([4]), compute=place.compute()).logp
    assert_values(logp, [-1.904832])
    assert_values(torch.autograd.grad(logp, hidden)[0], [[-0.404610]])
    with pytest.raises(ValueError, match=r"targets must lie in \[0, 5\)"):
        ph.linear_logprobs(hidden, head, place.tensor([5]))
    empty = ph.linear_logprobs(hidden, head, place.tensor([-100]), compute=place.compute())
    assert not torch.autograd.grad(empty.logp, hidden)[0].any()


@on_both_ranks
def test_a_tensor_parallel_dtensor():
    problem = Problem.random(Place("torch", torch.device("cpu")), shape=(2, 6), V=301, bias=True)
    mesh = init_device_mesh("cpu", (2,))
    hidden, weight, bias = (
        distribute_tensor(x.detach(), mesh, [how]).requires_grad_()
        for x, how in zip(problem.leaves, (Replicate(), Shard(0), Shard(0)), strict=True)
    )
    head, batch = ph.Head(weight, bias=bias, group=mesh.get_group()), problem.batch()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduced:
        ph.linear_policy_loss(hidden, head, batch, objectives.dapo()).loss.backward()
    live = int(problem.mask.sum())
    sent = [call.args[0].numel() for call in reduced.call_args_list]
    assert sent == [4 * 2, 4 * 2 * live, hidden.numel()]  # the layout, row numbers, d hidden
    logp, _, twins = problem.exact()
    per_token = reference.surrogate(
        (logp - batch.old_logp).exp(), batch.advantages[:, None], high=0.28
    )
    reference.token_mean(per_token, batch.mask).backward()
    for ours, twin in zip((hidden, weight, bias), twins, strict=True):
        assert_grad(ours.grad.full_tensor(), twin.grad)

    by_columns = distribute_tensor(problem.weight.detach(), mesh, [Shard(1)])
    with pytest.raises(ValueError, match=r"must be Shard\(0\) over the head's group"):
        ph.linear_logprobs(hidden, ph.Head(by_columns, group=mesh.get_group()), problem.targets)


@on_both_ranks
def test_mistakes():
    rank, group = dist.get_rank(), dist.group.WORLD
    hidden, weight, targets = torch.ones(2, 4), torch.ones(3, 4), torch.tensor([0, 1])
    head = ph.Head(weight, group=group, vocab_start=3 * rank)
    with pytest.raises(ValueError, match="must pass the same targets"):
        ph.linear_logprobs(hidden, head, targets.roll(rank))
    with pytest.raises(ValueError, match=r"cover the vocabulary once.*\[0, 0\]"):
        ph.linear_logprobs(hidden, ph.Head(weight, group=group), targets)
    padded = ph.Head(weight, group=group, vocab_start=3 * rank, vocab_size=7)
    with pytest.raises(ValueError, match="vocab_size=7 exceeds the 6 rows"):
        ph.linear_logprobs(hidden, padded, targets)
    with pytest.raises(ValueError, match="vocab_start needs group"):
        ph.Head(weight, vocab_start=3)
