"""`compat.rl_kernel` against its formulas in float64."""

import itertools

import pytest
import torch
import torch.distributed as dist

from policyhead._backends import interface as backend
from policyhead.compat import rl_kernel
from tests.support import ranks, reference
from tests.support.helpers import assert_grad, assert_grads, assert_values

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
B, T, V = 6, 4, 29


@pytest.fixture
def chosen(place, monkeypatch):
    """The drop-ins have no argument for the backend."""
    monkeypatch.setattr(backend, "choose", lambda *_: place.backend)


def picked(logits, ids):
    return logits.double().log_softmax(-1).gather(-1, ids[..., None])[..., 0]


def inputs(dtype=torch.float32):
    with torch.device(DEVICE):
        policy = torch.randn(B, T, V).to(dtype).requires_grad_()
        ref = (policy.detach() + torch.randn(B, T, V) / 2).to(dtype).requires_grad_()
        ids = torch.randint(V, (B, T))
        old = picked(policy.detach(), ids).float() + 0.3 * torch.randn(B, T)
        return policy, ref, ids, torch.rand(B, T) < 0.7, old


def exact_ratio_kl(policy, ref, ids, mask, old):
    p = picked(policy, ids)
    x = p - picked(ref.detach(), ids)
    return torch.where(mask, (p - old).exp(), 1), torch.where(mask, (-x).exp() + x - 1, 0)


def exact_aggregates(ratio, advantages, mask, low, high, penalty, coef):
    def mean(x):
        return (x * mask).sum().double() / max(mask.sum(), 1)

    policy = mean(-torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages))
    outside = (ratio < 1 - low) | (ratio > 1 + high)
    return policy + coef * mean(penalty), policy, mean(penalty), mean(outside)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ratio_kl(dtype):
    policy, ref, ids, mask, old = inputs(dtype)
    twin = reference.wide(policy)
    exact = torch.stack(exact_ratio_kl(twin, ref, ids, mask, old))
    dirty_ids, dirty_old = ids.masked_fill(~mask, -100), old.masked_fill(~mask, torch.nan)
    ours = torch.stack(rl_kernel.ratio_kl(policy, ref, dirty_ids, mask.float(), dirty_old))
    assert ours.dtype == torch.float32
    assert_values(ours, exact)
    upstream = torch.randn_like(ours)
    ours.backward(upstream)
    assert_grad(policy.grad, torch.autograd.grad(exact, twin, upstream.double())[0])
    assert ref.grad is None


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3), {"samples_per_prompt": 3}),
        ((B,), {"samples_per_prompt": 2, "beta": 0.3, "clip_eps": 0.1}),
        ((B, 1), {"group_boundaries": [0, 1, 4, 6], "beta": 0.3}),
        ((B,), {"group_boundaries": torch.tensor([0, 4, 6]), "eps": 0.5}),
        ((B,), {"group_boundaries": (0, 4, 6), "eps": 0.0}),
    ],
)
def test_grpo_loss(shape, options):
    policy, ref, ids, mask, old = inputs()
    rewards = torch.tensor([100.01, 100, 100, 100, -1, 2], device=DEVICE)
    offsets = options.get("group_boundaries", range(0, B + 1, options.get("samples_per_prompt", 1)))
    groups = [rewards[a:b].double() for a, b in itertools.pairwise(offsets)]
    floor, clip = options.get("eps", 1e-6), options.get("clip_eps", 0.2)
    advantages = torch.cat([(g - g.mean()) / g.std(correction=0).clamp(min=floor) for g in groups])
    twin = reference.wide(policy)
    ratio, kl = exact_ratio_kl(twin, ref, ids, mask, old)
    exact = exact_aggregates(
        ratio, advantages[:, None], mask, clip, clip, kl, options.get("beta", 0)
    )
    ours = rl_kernel.grpo_loss(policy, ref, ids, old, rewards.view(shape), mask, **options)
    # The same in two steps, through the methods that RL-Kernel's object has.
    op, of_loss = rl_kernel.grpo_loss, {x: options[x] for x in ("clip_eps", "beta") if x in options}
    found = op.group_advantages(
        rewards.view(shape), **{x: options[x] for x in options.keys() - of_loss.keys()}
    )
    assert (found.shape, found.dtype, found.device) == ((B,), torch.float32, rewards.device)
    assert_values(found, advantages)
    assert_values(op.expand_advantages(found.view(shape), mask), advantages[:, None] * mask)
    ours += op.apply(policy, ref, ids, old, found.view(shape), mask, **of_loss)
    for mine, truth in zip(ours, 2 * exact[:3], strict=True):
        assert mine.dtype == torch.float32
        assert_values(mine, truth)
        assert_grads(
            torch.autograd.grad(mine, policy, retain_graph=True),
            torch.autograd.grad(truth, twin, retain_graph=True),
        )


def test_grpo_loss_without_live_tokens_is_zero():
    policy, ref, ids, mask, old = inputs()
    out = rl_kernel.grpo_loss(
        policy, ref, ids, old, torch.rand(B), mask & False, beta=0.1, samples_per_prompt=2
    )
    assert not any(x.any() for x in (*out, *torch.autograd.grad(out[0], policy)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"samples_per_prompt": None}, "exactly one of"),
        ({"group_boundaries": [0, B]}, "exactly one of"),
        ({"samples_per_prompt": 1}, "samples_per_prompt must be at least 2"),
        ({"samples_per_prompt": 4}, "samples_per_prompt=4 does not divide"),
        *(
            ({"samples_per_prompt": None, "group_boundaries": x}, "group_boundaries must rise")
            for x in ([0, 4], [1, B], [0, 3, 3, B], [B], [[0, B]])
        ),
        ({"rewards": torch.ones(B + 2)}, "rewards must hold one value for each of the 6 rows"),
        ({"clip_eps": -0.1}, "clip_eps"),
        ({"action_ids": torch.full((B, T), V)}, r"action_ids must lie in \[0, 29\)"),
        ({"completion_mask": torch.ones(B)}, "completion_mask must have the shape"),
        ({"old_logps": torch.ones(B, 1)}, "old_logps must have the shape"),
        ({"ref_logits": torch.ones(B, T + 1, V)}, "each row of ref_logits"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    names = ("policy_logits", "ref_logits", "action_ids", "completion_mask", "old_logps")
    arguments = {name: x.cpu() for name, x in zip(names, inputs(), strict=True)}
    arguments |= {"rewards": torch.rand(B), "samples_per_prompt": 2}
    with pytest.raises(ValueError, match=message):
        rl_kernel.grpo_loss(**arguments | change)


def linear_problem(device=DEVICE):
    """Hidden states, weight, bias; ids and an upstream gradient; exact logp and gradients."""
    with torch.device(device):
        leaves = [torch.randn(shape).requires_grad_() for shape in ((3, T, 8), (V, 8), (V,))]
        ids, upstream = torch.randint(V, (3, T)), torch.randn(3, T)
    hidden, weight, bias = twins = [reference.wide(x) for x in leaves]
    exact = picked(hidden @ weight.T + bias, ids)
    return leaves, ids, upstream, exact, torch.autograd.grad(exact, twins, upstream.double())


@pytest.mark.usefixtures("chosen")
def test_linear_logp():
    (hidden, weight, bias), ids, upstream, exact, grads = linear_problem()
    ours = rl_kernel.linear_logp(hidden, weight, ids, bias, global_vocab_size=V)
    assert_values(ours, exact)
    assert_grads(torch.autograd.grad(ours, (hidden, weight, bias), upstream), grads)
    flat = rl_kernel.linear_logp(hidden[0], weight, ids[0])
    assert_values(flat, picked(hidden[0].double() @ weight.double().T, ids[0]))


def test_linear_logp_ignores_nothing():
    (hidden, weight, _), ids, *_ = linear_problem()
    with pytest.raises(ValueError, match="target_ids must lie in"):
        rl_kernel.linear_logp(hidden, weight, torch.full_like(ids, -100))
    for name in ("vocab_start_index", "global_vocab_size"):
        with pytest.raises(ValueError, match=f"{name}.* needs tp_group"):
            rl_kernel.linear_logp(hidden, weight, ids, **{name: 3})


def rank_main(rank, store):
    ranks.join(rank, store)
    torch.manual_seed(0)
    (hidden, weight, bias), ids, upstream, exact, grads = linear_problem("cpu")
    rows = [slice(0, 17), slice(17, V)][rank]
    weight, bias = weight[rows], bias[rows]
    shard = {"tp_group": dist.group.WORLD, "vocab_start_index": rows.start}
    for size in (V, None):
        ours = rl_kernel.linear_logp(hidden, weight, ids, bias, **shard, global_vocab_size=size)
        assert_values(ours, exact)
        assert_grads(
            torch.autograd.grad(ours, (hidden, weight, bias), upstream),
            (grads[0], grads[1][rows], grads[2][rows]),
        )
        with pytest.raises(ValueError, match="target_ids must lie in"):
            rl_kernel.linear_logp(hidden, weight, ids * 0 + V, **shard, global_vocab_size=size)
    ranks.leave()


@pytest.mark.slow
@pytest.mark.distributed
def test_linear_logp_over_two_shards(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)


@pytest.mark.usefixtures("chosen")
@pytest.mark.parametrize("penalised", [False, True])
@pytest.mark.parametrize(("shape", "each"), [((50,), (50,)), ((7, 7), (7, 7)), ((7, 7), (7,))])
def test_ratio_clip_aggregate(shape, each, penalised):
    with torch.device(DEVICE):
        ratio, penalty = ((0.5 + torch.rand(shape)).requires_grad_() for _ in range(2))
        advantages, mask = torch.randn(each), torch.randint(2, shape)
    twins = [reference.wide(ratio), reference.wide(penalty)]
    column = advantages if each == shape else advantages[:, None]
    exact = exact_aggregates(twins[0], column, mask, 0.1, 0.3, twins[1] * penalised, 0.5)
    ours = rl_kernel.ratio_clip_aggregate(
        ratio, advantages, mask, clip_low=0.1, clip_high=0.3,
        penalty_terms=penalty if penalised else None, penalty_coef=0.5,
    )  # fmt: skip
    assert_values(torch.stack(ours), torch.stack(exact))
    mine, truth = (x[0] + 2 * x[1] - 3 * x[2] for x in (ours, exact))
    count = 1 + penalised
    assert_grads(
        torch.autograd.grad(mine, [ratio, penalty][:count]),
        torch.autograd.grad(truth, twins[:count]),
    )


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"ratio": torch.ones(0)}, ValueError),
        ({"mask": torch.ones(2)}, TypeError),
        ({"advantages": torch.ones(2, requires_grad=True)}, ValueError),
        ({"clip_low": 1.0}, ValueError),
        ({"clip_high": -0.1}, ValueError),
    ],
)
def test_ratio_clip_aggregate_refuses_what_rl_kernel_does(change, error):
    arguments = {"ratio": torch.ones(2), "advantages": torch.ones(2), "mask": torch.ones(2).bool()}
    with pytest.raises(error, match=f"^{next(iter(change))} "):
        rl_kernel.ratio_clip_aggregate(**arguments | change)
