"""The update on a GPU: at real widths in bf16, with other libraries' kernels, and over NCCL."""

import copy
import functools
import importlib.util
import itertools
import random
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import (
    CPUOffload,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from policyhead._runtime.measure import peak_bytes
from tests.support import alone, architectures, models
from tests.support.wrappers import whole

pytest.importorskip("transformers")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:policyhead")]
DATA = alone.random_rollouts(2, count=16, longest=150)
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 4096, "initializer_range": 0.04}
_HYBRID = {"hidden_size": 128, "initializer_range": 0.05}
HYBRIDS = {
    "qwen3_5_text": _HYBRID | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "kimi_linear": _HYBRID | {"linear_head_dim": 64, "num_experts_per_token": 4},
}
PACKING = ph.Packing(max_tokens=700)


def build(family="qwen3", **options):
    model = models.build(family, **SIZES | options).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def check(model, prepare=lambda model: model, **options):
    """No further from fp32 than each rollout alone is, under the same autocast."""

    def flat(grads):
        return torch.cat([whole(x.cuda()).flatten() for x in grads])

    exact = flat(alone.update(model, DATA)[1])
    with torch.autocast("cuda", torch.bfloat16):
        loss = alone.reinforce(alone.logps(model, DATA), DATA)
    loss.backward()
    theirs, wrapped = (flat(alone.taken(model)) - exact).norm(), prepare(copy.deepcopy(model))
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            out = ph.forward_backward(
                wrapped, ph.Rollouts(**DATA), ph.objectives.dapo(), packing=PACKING, **options
            )
        assert out.work.layout == "tree"
        assert out.work.passes > 2
        assert (flat(alone.taken(wrapped)) - exact).norm() < 1.25 * theirs


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("gemma2", {"head_dim": 256, "sliding_window": 100, "attn_implementation": "eager"}),
        ("gpt_oss", {"head_dim": 64, "sliding_window": 128, "num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}),
    ],
)
def test_a_family(family, options):
    check(build(family, **options))


def test_lora():
    check(models.with_lora(build()))


@pytest.mark.parametrize("family", ["qwen3_5_text", "kimi_linear"])
def test_a_hybrid_on_flas_kernels(family, monkeypatch):
    """They take no fp32, so the truth is each rollout alone in bf16."""
    pytest.importorskip("fla")
    policy = pytest.importorskip("tree_recurrence").Policy
    model, rollouts = architectures.build(family, **HYBRIDS[family]), ph.Rollouts(**DATA)
    autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)
    with autocast():
        logps = alone.logps(model, DATA)
    for forks in False, True:  # a state is scanned again for each branch, or forked
        monkeypatch.setattr(policy, "forks", lambda *_, forks=forks: forks)
        with autocast():
            found = torch.cat([x.logp for x in ph.score(model, rollouts)]).cpu()
        assert (found - torch.cat(logps)).abs().mean() < 0.01
    try:
        alone.reinforce(logps, DATA).backward()
    except RuntimeError as error:
        if "upgrade Triton" not in str(error):
            raise
        pytest.skip("the scores are right, but FLA refuses its backward on this Triton")
    truth = torch.cat([x.flatten() for x in alone.taken(model)])
    for forks in False, True:
        monkeypatch.setattr(policy, "forks", lambda *_, forks=forks: forks)
        with autocast():
            assert ph.forward_backward(model, rollouts, ph.objectives.dapo()).work.layout == "tree"
        assert (
            torch.cat([x.flatten() for x in alone.taken(model)]) - truth
        ).norm() < 0.05 * truth.norm()


def test_a_hybrid_keeps_the_tree_beside_any_folder_named_fla(monkeypatch):
    """Such a folder imports as `fla`, but has no kernels that could fork a state."""
    pytest.importorskip("tree_recurrence")
    if importlib.util.find_spec("fla"):
        pytest.skip("FLA itself is installed")
    model = architectures.build("qwen3_5_text")
    truth = alone.update(model, architectures.DATA)
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    assert architectures.check(model, truth).work.layout == "tree"


def test_ligers_layer_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")

    def prepare(model):
        liger.apply_liger_kernel_to_qwen3(model=model)
        return model

    from transformers.models.qwen3 import modeling_qwen3

    before, forward = dict(vars(modeling_qwen3)), modeling_qwen3.Qwen3ForCausalLM.forward
    try:
        check(build(), prepare)
    finally:  # Liger also changes the module and the class
        vars(modeling_qwen3).update(before)
        modeling_qwen3.Qwen3ForCausalLM.forward = forward


@pytest.mark.compile
def test_torch_compile():
    check(build(), lambda model: torch.compile(model, dynamic=True))


@pytest.fixture
def nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path}/store"
    dist.init_process_group("nccl", store, world_size=1, rank=0, device_id=torch.device("cuda:0"))
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_ddp_over_nccl(nccl):
    check(build(), DistributedDataParallel, group=nccl)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_fsdp2_over_nccl(nccl, dtype):
    def prepare(model):
        for unit in [*model.model.layers, model]:
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
        return model

    model = build()
    if dtype is not None:  # so that the rollouts alone have 16-bit residuals too
        model.model.embed_tokens.register_forward_hook(
            lambda module, args, x: x.to(dtype) if torch.is_autocast_enabled("cuda") else x
        )
    check(model, prepare, group=nccl)


def offloaded_by_fsdp2(model):
    for unit in [*model.cpu().model.layers, model]:
        fully_shard(unit, offload_policy=CPUOffloadPolicy())
    return model


def offloaded_by_fsdp1(model):
    """As verl keeps its reference."""
    policy = ModuleWrapPolicy([type(model.model.layers[0])])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, cpu_offload=CPUOffload(True), device_id=0
    )


def test_fsdp2_with_its_weights_on_the_host(nccl):
    check(build(), offloaded_by_fsdp2, group=nccl)


@pytest.mark.parametrize("offloaded", [offloaded_by_fsdp1, offloaded_by_fsdp2])
@torch.no_grad()
def test_a_reference_whose_weights_are_on_the_host(nccl, offloaded):
    model, data = models.build(num_hidden_layers=2).eval(), models.Rollouts()
    padded, logps = data.from_logits(model(**data.inputs).logits)[0], alone.logps(model, DATA)
    wrapped = ph.patch(offloaded(model), packing=ph.Packing())
    found = torch.cat([x.logp for x in ph.score(wrapped, ph.Rollouts(**DATA), group=nccl)])
    assert found.is_cuda
    torch.testing.assert_close(found.cpu().double(), torch.cat(logps), atol=1e-3, rtol=0)
    with alone.watching(model) as passes:
        shared = wrapped(**data.inputs, policyhead=data.logprobs).logp
    assert passes[-1] == (25, False)
    torch.testing.assert_close(shared.double(), padded, atol=1e-4, rtol=0)


def test_a_head_on_another_device_than_the_first_layer():
    """With one GPU, the other device of a `device_map` is the host."""
    accelerate = pytest.importorskip("accelerate")
    model = models.build(num_hidden_layers=2)
    truth = [x.cpu() for x in alone.update(model, DATA)[1]]
    for part, device in (model.model, "cuda:0"), (model.lm_head, "cpu"):
        accelerate.hooks.add_hook_to_module(
            part.to(device), accelerate.hooks.AlignDevicesHook(device)
        )
    ph.forward_backward(model, ph.Rollouts(**DATA), ph.objectives.dapo(), packing=PACKING)
    models.assert_same([x.cpu() for x in alone.taken(model)], truth, 1e-4)


def test_a_step_starts_again_after_really_running_out_of_memory():
    model, passes = build(), itertools.count(1)
    truth = alone.update(model, DATA)[1]

    def backward(loss):
        if next(passes) == 2:
            hook = model.model.norm.weight.register_hook(
                lambda _: hook.remove() or loss.new_empty(1 << 40)
            )
        loss.backward()

    out = ph.forward_backward(
        model, ph.Rollouts(**DATA), ph.objectives.dapo(), packing=PACKING, backward=backward
    )
    assert next(passes) == 3 + out.work.passes - (out.work.run > out.work.backpropagated)
    models.assert_same(alone.taken(model), truth, 1e-3)


def groups(count, prompt, completion, seed=0, size=4):
    draw = random.Random(seed)

    def tokens(most):
        return [draw.randrange(3, 60) for _ in range(draw.randint(most // 2, most))]

    prompts = [x for x in map(tokens, [prompt] * count) for _ in range(size)]
    advantages = [draw.gauss(0, 1) * (number >= size) for number in range(len(prompts))]
    completions = [tokens(completion) for _ in prompts]
    return ph.Rollouts(prompt_ids=prompts, completion_ids=completions, advantages=advantages)


def step(model, rollouts, memory_bytes=None):
    packing = ph.Packing(memory_bytes=memory_bytes)
    with torch.autocast("cuda", torch.bfloat16):
        return ph.forward_backward(model, rollouts, ph.objectives.dapo(), packing=packing).work


_WIDE = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "vocab_size": 32_000,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_SCANS = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(**_WIDE),
        lambda: models.with_lora(build(**_WIDE).bfloat16(), target_modules="all-linear"),
        lambda: build("qwen3_moe", **_WIDE | _EXPERTS),
        lambda: pytest.importorskip("tree_recurrence") and build("qwen3_5_text", **_WIDE | _SCANS),
    ],
    ids=["dense", "lora", "experts", "hybrid"],
)
def test_the_peak_stays_within_each_budget(make):
    model, rollouts, works = make(), groups(6, 600, 500, size=6), []
    step(model, rollouts, 2 << 30)  # so that the gradients are there
    for size in 700 << 20, 1 << 30, 2 << 30:
        peak, work = peak_bytes(functools.partial(step, model, rollouts, size), models.DEVICE)
        assert size / 4 < peak <= size
        works.append((work.passes, work.recomputed_layers))
    assert works[0] > works[-1]


def test_a_default_budget_keeps_to_what_the_allocator_may_take():
    model, total = build(**_WIDE), torch.cuda.get_device_properties().total_memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + (2 << 30)) / total)
    try:
        before = torch.cuda.memory_stats()["num_ooms"]
        assert step(model, groups(12, 600, 1000, size=6)).memory_bytes < 2 << 30
        assert torch.cuda.memory_stats()["num_ooms"] == before
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_cache_is_given_back_if_an_engine_may_wake_into_it(monkeypatch):
    model, rollouts = build(**_WIDE), groups(6, 600, 500, size=6)

    def left_cached():
        """Of what can be given back. A live tensor pins its whole segment, whoever made it."""
        step(model, rollouts, 3 << 30)
        reserved = torch.cuda.memory_reserved()
        torch.cuda.empty_cache()
        return reserved - torch.cuda.memory_reserved()

    usual = left_cached()
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    assert left_cached() < usual / 2


def test_steps_of_changing_lengths_compile_nothing_after_the_second(monkeypatch):
    import triton

    model, compiled, draw = build(), [], random.Random(0)
    for number in range(50):
        if number == 2:
            note = lambda fn, **_: compiled.append(fn.name)  # noqa: E731
            monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
        lengths = draw.randint(2, 900), draw.randint(2, 900)
        step(model, groups(draw.randint(2, 5), *lengths, seed=number))
    assert compiled == []
