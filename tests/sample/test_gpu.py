"""The sampler on a GPU: its kernels at real widths, its graphs, and its memory."""

import copy
import dataclasses
import gc
import random

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import policyhead as ph
from tests.support import alone, architectures, models
from tests.support.marks import cases
from tests.update.test_gpu import HYBRIDS, build, nccl  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:policyhead")]
_draw = random.Random(0)
_SYSTEM = [_draw.randrange(3, 60) for _ in range(150)]
PROMPTS = [_SYSTEM + [_draw.randrange(3, 60) for _ in range(n)] for n in (0, 1, 63, 200)] + [[5]]
SETTINGS = {"n": 9, "max_new_tokens": [20, 140, 3, 70, 33], "stop_ids": [], "seed": 1}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MODELS = {
    "qwen3": build,
    "seven heads to a key": lambda: build("qwen2", num_attention_heads=7, num_key_value_heads=1),
    "a window and soft caps": lambda: build(
        "gemma2", head_dim=256, sliding_window=100, attn_implementation="eager"
    ),
    "sinks": lambda: build("gpt_oss", head_dim=64, sliding_window=128, num_local_experts=4),
    "experts": lambda: build("qwen3_moe", **_EXPERTS),
    "a hybrid": lambda: architectures.build("qwen3_5_text", **HYBRIDS["qwen3_5_text"]),
    "Mamba 2": lambda: architectures.build("bamba"),
    "LoRA": lambda: models.with_lora(build()),
}


@torch.no_grad()
def gaps(model, rollouts):
    """Between the sampler's log-probabilities and those of each rollout alone."""
    data = {"prompt_ids": rollouts.prompt_ids, "completion_ids": rollouts.completion_ids}
    theirs = torch.cat(alone.logps(model, data, rollouts.temperature or 1))
    return (torch.cat([torch.as_tensor(x) for x in rollouts.sampler_logp]) - theirs).abs()


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: (seen.append(1), replay(x)))
    return seen


@cases("make", MODELS)
def test_graphs_give_what_each_rollout_alone_does(make, replays):
    model = make().eval()
    assert gaps(model, ph.sample(model, PROMPTS, temperature=0.8, **SETTINGS)).max() < 2e-4
    assert 139 <= len(replays) <= 140


@cases("make", MODELS)
def test_in_bf16_it_is_no_further_from_fp32_than_generate_is(make, replays):
    model = make().eval()
    with torch.autocast("cuda", torch.bfloat16):
        ours = ph.sample(model, PROMPTS[3:4], n=32, max_new_tokens=64, stop_ids=[], seed=0)
        out = model.generate(
            input_ids=torch.tensor(PROMPTS[3:4] * 32, device="cuda"), max_new_tokens=64, top_k=0,
            do_sample=True, eos_token_id=None, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
    ids = out.sequences[:, -64:]
    logp = torch.stack(out.logits, 1).float().log_softmax(2).gather(2, ids[..., None])[..., 0]
    theirs = ph.Rollouts(
        prompt_ids=ours.prompt_ids, completion_ids=ids.tolist(), sampler_logp=logp.tolist()
    )
    assert replays
    assert gaps(model, ours).mean() < 1.1 * gaps(model, theirs).mean()


def test_each_call_sees_the_weights_and_the_adapter_of_the_moment():
    model = models.with_lora(build()).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=5.0)
    first = ph.sample(model, PROMPTS, **SETTINGS)
    ph.forward_backward(
        model, dataclasses.replace(first, advantages=torch.randn(45).tolist()), ph.objectives.dapo()
    )
    optimizer.step()
    model.cpu().cuda()  # so that every weight has a new address
    assert gaps(model, first).max() > 0.01
    assert gaps(model, ph.sample(model, PROMPTS, **SETTINGS)).max() < 2e-4
    with model.disable_adapter():
        assert gaps(model, ph.sample(model, PROMPTS, **SETTINGS)).max() < 2e-4


@pytest.mark.parametrize(
    "cut", [{}, {"top_k": 5}, {"top_p": 0.8, "min_p": 0.01}, {"temperature": 0}]
)
def test_the_kernels_draw_what_plain_pytorch_does(cut):
    model, settings = build(vocab_size=5003), SETTINGS | cut | {"stop_ids": range(100)}
    ours = ph.sample(model, PROMPTS, **settings)
    plain = ph.sample(model, PROMPTS, **settings, compute=ph.Compute(backend="torch"))
    same = [i for i, ids in enumerate(ours.completion_ids) if ids == plain.completion_ids[i]]
    assert len(same) >= 43  # rounding may tip a draw or two
    for i in same:
        torch.testing.assert_close(ours.sampler_logp[i], plain.sampler_logp[i], atol=2e-4, rtol=0)
    assert (ours.support is None) == (plain.support is None)


@pytest.mark.parametrize("name", ["qwen3", "a hybrid", "experts"])
@pytest.mark.parametrize("budget", [24 << 20, 96 << 20])
def test_it_keeps_to_its_budget_and_frees_all_of_it(name, budget):
    model, settings = MODELS[name]().eval(), SETTINGS | {"n": 40}
    roomy = ph.sample(model, PROMPTS, **settings)
    gc.collect()
    gc.disable()
    try:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        tight = ph.sample(model, PROMPTS, **settings, packing=ph.Packing(memory_bytes=budget))
        assert torch.cuda.max_memory_allocated() - before <= budget
        assert torch.cuda.memory_allocated() == before
    finally:
        gc.enable()
    pairs = zip(tight.completion_ids, roomy.completion_ids, strict=True)
    assert sum(a != b for a, b in pairs) <= 2  # rounding may tip a draw or two


def test_many_calls_reserve_no_more_than_two():
    model, reserved = build(), []
    for _ in range(6):
        ph.sample(model, PROMPTS, **SETTINGS)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


_WAITING = """
class Waiting(torch.nn.GELU):
    def forward(self, x):
        return super().forward(x) if x.sum().item() != 0.123 else x
"""


def test_a_layer_that_waits_for_the_gpu_runs_without_graphs(replays):
    model = build().eval()
    hub = {"__name__": "transformers_modules.tiny", "torch": torch}  # as a model's own code
    exec(_WAITING, hub)
    model.model.layers[1].mlp.act_fn = hub["Waiting"]()
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert gaps(model, ph.sample(model, PROMPTS, **SETTINGS)).max() < 2e-4
    assert not replays


def test_an_interrupt_inside_a_capture_leaves_the_gpu_usable(monkeypatch):
    model, gather = build().eval(), torch.Tensor.gather
    first = ph.sample(model, PROMPTS, **SETTINGS)

    def interrupted(*args):
        if torch.cuda.is_current_stream_capturing():
            raise KeyboardInterrupt
        return gather(*args)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "gather", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ph.sample(model, PROMPTS, **SETTINGS)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert ph.sample(model, PROMPTS, **SETTINGS).completion_ids == first.completion_ids


def test_nan_logits_raise():
    model = build()
    ph.sample(model, [[5, 7]], max_new_tokens=4)
    model.get_input_embeddings().weight.data[7] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        ph.sample(model, [[5, 6], [5, 7]], max_new_tokens=4)


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize(("dtype", "bound"), [(None, 2e-4), (torch.bfloat16, 0.1)])
def test_fsdp2_over_nccl(dtype, bound, replays):
    model = build().eval()
    sharded = copy.deepcopy(model)
    for unit in [*sharded.model.layers, sharded]:
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    assert gaps(model, ph.sample(sharded, PROMPTS, **SETTINGS)).max() < bound
    assert replays
