"""On two gloo ranks, a wrapped model gives the samples of the plain one."""

import copy
import dataclasses
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from policyhead._runtime import collectives
from tests.sample.common import assert_equal, sample, sampled, tiny
from tests.support import growing, models
from tests.support.growing import PROMPTS
from tests.support.marks import slow
from tests.support.ranks import on_both_ranks
from tests.support.wrappers import sharded, tensor_parallel, zero3

CPU = torch.device("cpu")
WRAPPERS = {
    "DDP": DistributedDataParallel,
    "FSDP2": lambda model: sharded(model, "in the root"),
    "FSDP2 by part": lambda model: sharded(model, "with the norm"),
    "ZeRO-3": lambda model: zero3(model, steps=1),
    "FSDP1": lambda model: FullyShardedDataParallel(
        model, device_id=CPU, auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])])
    ),
}
every_wrapper = pytest.mark.parametrize(
    "kind", ["DDP", "FSDP2", slow("FSDP2 by part"), slow("ZeRO-3"), slow("FSDP1")]
)
# StableLM's layers hand no keywords on, so it takes `generate`.
both_paths = pytest.mark.parametrize("family", ["llama", "stablelm"])


def plain_and_wrapped(kind, family="llama", **options):
    warnings.filterwarnings("ignore", "policyhead")
    plain = tiny(family, device=CPU, **options)
    return plain, WRAPPERS[kind](copy.deepcopy(plain).train())


def check_uneven_ranks(plain, wrapped, **options):
    """Returns this rank's rollouts of a call in which both have some, and that call's path."""
    rank = dist.get_rank()
    for shares in (PROMPTS[:2], []), (PROMPTS[:1], PROMPTS[1:]):
        own = {"n": 2, "max_new_tokens": (4, 2)[rank]}
        rollouts, path = sampled(wrapped, shares[rank], **own | options)
        assert len(rollouts) == 2 * len(shares[rank])
        if shares[rank]:
            assert_equal(rollouts, sample(plain, shares[rank], **own))
            assert growing.gap(plain, rollouts[:1]) <= 1e-5
    return rollouts, path


@every_wrapper
@both_paths
@on_both_ranks
def test_uneven_ranks_between_optimizer_steps(kind, family):
    plain, wrapped = plain_and_wrapped(kind, family)
    optimizer = wrapped.optimizer if kind == "ZeRO-3" else torch.optim.SGD(wrapped.parameters())
    optimizer.param_groups[0]["lr"] = 0.1
    for _ in range(2):
        rollouts, path = check_uneven_ranks(plain, wrapped)
        assert path == ("fast" if family == "llama" and kind != "FSDP1" else "padded")
        rollouts = dataclasses.replace(rollouts, advantages=[1.0, -0.5] * (len(rollouts) // 2))
        for model in plain, wrapped:
            ph.forward_backward(model, rollouts, ph.objectives.dapo(), group=dist.group.WORLD)
        (wrapped if kind == "ZeRO-3" else optimizer).step()
        optimizer.zero_grad()
        torch.optim.SGD(plain.parameters(), lr=0.1).step()
        plain.zero_grad()
    check_uneven_ranks(plain, wrapped)


@pytest.mark.parametrize("kind", ["FSDP2", slow("ZeRO-3")])
@on_both_ranks
def test_a_budget_too_small_for_the_gathered_weights_on_one_rank(kind):
    packing = ph.Packing(memory_bytes=40_000) if dist.get_rank() else None
    assert check_uneven_ranks(*plain_and_wrapped(kind), packing=packing)[1] == "padded"


@on_both_ranks
def test_lora_under_fsdp2():
    pytest.importorskip("peft")
    plain = models.with_lora(tiny(device=CPU)).eval()
    assert check_uneven_ranks(plain, sharded(copy.deepcopy(plain), "in the root"))[1] == "fast"


@every_wrapper
@on_both_ranks
def test_a_bad_prompt_raises_on_all_the_ranks_that_must_go_together(kind):
    plain, wrapped = plain_and_wrapped(kind)
    prompts = [[5, 6], []] if dist.get_rank() else [[5]]
    if kind == "DDP" and not dist.get_rank():
        sample(wrapped, prompts)
    else:
        with pytest.raises(ValueError, match="prompt 1 is empty"):
            sample(wrapped, prompts)
    assert_equal(sample(wrapped), sample(plain))


@on_both_ranks
def test_the_ranks_meet_once_for_each_token_of_generate():
    wrapped = plain_and_wrapped("FSDP2", "stablelm")[1]

    def exchanges(tokens):
        with mock.patch.object(collectives, "gather", wraps=collectives.gather) as gather:
            sample(wrapped, PROMPTS[:1], max_new_tokens=tokens, stop_ids=[])
        return gather.call_count

    exchanges(2)  # the first call tries the model out
    assert exchanges(7) - exchanges(2) == 5


@pytest.mark.parametrize("kind", ["FSDP2", slow("ZeRO-3"), slow("FSDP1")])
@on_both_ranks
def test_nan_on_one_rank_leaves_no_other_waiting_in_generate(kind):
    warnings.filterwarnings("ignore", "policyhead")
    plain = tiny("stablelm", device=CPU)
    plain.get_input_embeddings().weight.detach()[41] = math.nan
    wrapped = WRAPPERS[kind](copy.deepcopy(plain))
    with pytest.raises(ValueError, match="logits are NaN"):
        sample(wrapped, [[5, 41 if dist.get_rank() else 6]])
    options = {"prompts": [[5, 6]], "max_new_tokens": 2}
    assert_equal(sample(wrapped, **options), sample(plain, **options))


@on_both_ranks
def test_tensor_parallel_ranks_draw_the_same_with_unlike_budgets_and_seeds():
    plain = tiny().cpu()
    model = tensor_parallel(copy.deepcopy(plain))
    torch.manual_seed(dist.get_rank())
    packing = ph.Packing(memory_bytes=[1 << 30, 1][dist.get_rank()])
    rollouts, _ = sampled(model, seed=None, packing=packing)
    assert growing.gap(plain, rollouts) <= 1e-5
