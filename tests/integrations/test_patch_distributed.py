"""Under every wrapper, two gloo processes on loopback give the one-process gradient.

Starting the pair costs more than the cases do, so one test runs them all.
"""

import contextlib
import functools
import importlib.util
import os
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from tests.support import chores, models, ranks, trl_runs
from tests.support.helpers import assert_values
from tests.support.models import WAYS, Rollouts, assert_same

pytest.importorskip("transformers")
CASES = {}


def case(name, *needs, **options):
    def add(function):
        CASES[name] = needs, functools.partial(function, **options)
        return function

    return add


def build(family, lora=False):
    model = models.build(family, "cpu")
    saved = ["lm_head"] if lora == "and head" else None
    return models.with_lora(model, modules_to_save=saved) if lora else model


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def truth(family, lora=False):
    model = build(family, lora)
    return models.gradients(model, Rollouts("cpu").loss(model, "logits"))


def mine():
    """This rank's two sequences, one in each micro-batch."""
    parts = [Rollouts("cpu", slice(row, row + 1)) for row in range(dist.get_rank(), 4, 2)]
    for part in parts:
        part.weights = part.weights / 2
    return parts


def by(ways):
    return [functools.partial(Rollouts.loss, way=way) for way in ways]


def check(wrapped, expected, losses=None, tolerance=2e-5):
    """Several steps, since wrappers behave differently once they have seen one."""
    for loss in losses or by(WAYS * 2):
        wrapped.zero_grad()
        for data in mine():
            with torch.no_grad():
                loss(data, wrapped)
            loss(data, wrapped).backward()
        assert_same([whole(p.grad) for p in trained(wrapped)], expected, tolerance)


@case("DDP")
@case("DDP, tied", family="qwen2")
@case("DDP, finding unused parameters", find_unused_parameters=True)
@case("DDP, static graph", static_graph=True)
@case("DDP, LoRA", "peft", lora=True)
def ddp(family="phi", lora=False, **options):
    wrapped = ph.patch(DistributedDataParallel(build(family, lora), **options))
    check(wrapped, truth(family, lora))


def sharded(model, grouping, **options):
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    backbone, head = inner.model, inner.lm_head
    norm = backbone.norm if hasattr(backbone, "norm") else backbone.final_layernorm
    units = {
        "in the root": [],
        "alone": [backbone.embed_tokens, head],
        "with the norm": [backbone.embed_tokens, [norm, head]],
        "with the embedding": [[backbone.embed_tokens, head]],
        "with the embedding and the norm": [[backbone.embed_tokens, norm, head]],
    }
    options.setdefault("mesh", init_device_mesh("cpu", (2,)))
    for unit in [*backbone.layers, *units[grouping], model]:
        fully_shard(unit, **{"reshard_after_forward": True} | options)
    return model


@case("FSDP2, head in the root", grouping="in the root")
@case("FSDP2, head alone", grouping="alone")
@case("FSDP2, head alone and kept gathered", grouping="alone", reshard_after_forward=False)
@case("FSDP2, head with the norm", grouping="with the norm")
@case("FSDP2, tied head in the root", family="gemma2", grouping="in the root")
@case("FSDP2, tied head with the embedding", family="gemma2", grouping="with the embedding")
@case("FSDP2, tied head with both", family="gemma2", grouping="with the embedding and the norm")
@case("FSDP2, frozen head alone under LoRA", "peft", grouping="alone", lora=True)
@case("FSDP2, PEFT's copy of the head", "peft", grouping="alone", lora="and head")
def fsdp(grouping, family="phi", lora=False, **options):
    expected = truth(family, lora)
    check(sharded(ph.patch(build(family, lora)), grouping, **options), expected)
    late = ph.patch(sharded(build(family, lora), grouping, **options))
    check(late, expected, by(WAYS))


@case("FSDP2, a head whose output is rounded")
def fsdp_output_dtype():
    """The head's unit would round its logits to bf16. Our results are not its output."""
    model, mesh = build("phi"), init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
    check(ph.patch(fully_shard(model, mesh=mesh)), truth("phi"))


@case("FSDP2, bf16 parameters")
def fsdp_bf16():
    """No further from the truth than the model's own logits are under the same policy."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, errors = ph.patch(sharded(build("llama"), "alone", mp_policy=policy)), {}
    expected = torch.cat([x.flatten() for x in truth("llama")])
    for way in ["logits", *WAYS]:
        model.zero_grad()
        for data in mine():
            data.loss(model, way).backward()
        actual = torch.cat([whole(p.grad).flatten() for p in model.parameters()])
        errors[way] = (actual - expected).norm() / expected.norm()
    assert max(errors.values()) <= 1.25 * errors["logits"], errors
    assert model(**data.inputs, policyhead=data.logprobs).logp.dtype == torch.float32


@case("DDP, a rank with nothing live", wrap=DistributedDataParallel)
@case("FSDP2, a rank with nothing live", wrap=functools.partial(sharded, grouping="alone"))
def an_idle_rank(wrap):
    data, model = Rollouts("cpu"), ph.patch(wrap(build("phi")))
    data.weights = 2 * data.weights * dist.get_rank()
    data.mask = data.mask & bool(dist.get_rank())
    for way in WAYS:
        model.zero_grad()
        data.loss(model, way).backward()
        assert_same([whole(p.grad) for p in model.parameters()], truth("phi"))


def zero_config(steps, stage=3):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles C++
    # Nothing stays gathered: every weight is released between its forward and its backward.
    limits = ("param_persistence_threshold", "max_reuse_distance", "max_live_parameters")
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": steps,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 16}
        | {"stage3_gather_16bit_weights_on_model_save": True}
        | {f"stage3_{name}": 0 for name in (*limits, "prefetch_bucket_size")},
    }


def zero3(model, steps=2, stage=3):
    import deepspeed

    optimizer, config = torch.optim.SGD(trained(model), lr=0.0), zero_config(steps, stage)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_zero3(engine, expected, losses, directly=False):
    from deepspeed.utils import safe_get_full_grad

    for loss in losses:
        for last, data in enumerate(mine()):
            value = loss(data, engine)
            released = engine.module.get_output_embeddings().weight.numel() == 0
            assert released == (engine.zero_optimization_stage() == 3)
            # Either way, DeepSpeed divides by the accumulation steps.
            (torch.Tensor.backward if directly else engine.backward)(2 * value)
            if last:
                assert_same([safe_get_full_grad(p) for p in trained(engine)], expected)
            engine.step()


@case("ZeRO-3", "deepspeed")
@case("ZeRO-3, tied", "deepspeed", family="gemma2")
@case("ZeRO-3, LoRA", "deepspeed", "peft", lora=True)
@case("ZeRO-3, PEFT's copy of the head", "deepspeed", "peft", lora="and head")
def zero(family="phi", lora=False):
    expected = truth(family, lora)
    check_zero3(zero3(ph.patch(build(family, lora))), expected, by(WAYS * 2))
    check_zero3(ph.patch(zero3(build(family, lora))), expected, by(WAYS))


@case("ZeRO-2, the loss's own backward", "deepspeed", stage=2)
@case("ZeRO-3, the loss's own backward", "deepspeed", stage=3)
def zero_without_engine_backward(stage):
    """This rests on hooks that the engine puts on the tensors that it finds in the output."""
    check_zero3(zero3(ph.patch(build("phi")), stage=stage), truth("phi"), by(WAYS), directly=True)


@case("ZeRO-3, the worked example", "deepspeed")
def zero_worked_example():
    from deepspeed.utils import safe_get_full_grad

    model = models.build("llama", "cpu", vocab_size=3, hidden_size=2, num_attention_heads=2)
    model.lm_head = torch.nn.Linear(2, 2, bias=False)
    model.lm_head.weight.data = torch.tensor([[1.0, 0.0], [0.0, 0.0]])
    h = torch.tensor([[[1.0, 0.0]]], requires_grad=True)
    model.model.norm.register_forward_hook(lambda module, inputs, output: h + 0 * output)
    engine, ids = ph.patch(zero3(model, steps=1)), torch.tensor([[0]])
    with pytest.raises(ValueError, match="inside the forward of the module that owns it"):
        ph.linear_logprobs(h, model.lm_head.weight, ids)
    out = engine(ids, policyhead=lambda hidden, head: ph.linear_logprobs(hidden, head, ids))
    assert model.lm_head.weight.shape == (0,)
    engine.backward(out.logp.sum())
    assert_values(out.logp, [[-0.313262]])
    assert_values(h.grad, [[[0.268941, 0]]])
    assert_values(safe_get_full_grad(model.lm_head.weight), [[0.268941, 0], [-0.268941, 0]])


@case("FSDP2, a value head", wrap=functools.partial(sharded, grouping="alone"))
@case("ZeRO-3, a value head", "deepspeed", wrap=functools.partial(zero3, steps=1))
def a_nest_of_results(wrap):
    data, plain, model = Rollouts("cpu"), build("phi"), ph.patch(wrap(build("phi")))
    out = plain(**data.inputs, output_hidden_states=True)
    loss = data.loss_of(*data.from_logits(out.logits)) + out.hidden_states[-1].sin().mean()
    found = model(
        **data.inputs, policyhead=lambda x, head: [data.logprobs(x, head), {"v": x.sin()}]
    )
    (data.loss_of(found[0].logp, found[0].entropy) + found[1]["v"].mean()).backward()
    gradient = lambda p: whole(p.grad)  # noqa: E731
    if hasattr(model, "zero_optimization_stage"):
        from deepspeed.utils import safe_get_full_grad as gradient
    assert_same([gradient(p) for p in trained(model)], models.gradients(plain, loss))


def check_tensor_parallel(model):
    """Both ranks hold all the tokens, and 34 or 33 of the vocabulary's 67 rows."""
    assert len(model.lm_head.weight.to_local()) == 34 - dist.get_rank()
    for way in WAYS:
        grads = models.gradients(model, Rollouts("cpu").loss(ph.patch(model), way))
        assert_same([whole(grad) for grad in grads], truth("phi"))
    with pytest.raises(ValueError, match="ranks that are tensor-parallel"):
        ph.score(model, ph.Rollouts(prompt_ids=[[5]], completion_ids=[[2]]), group=dist.group.WORLD)


@case("ColwiseParallel, logits gathered", output_layouts=Replicate())
@case("ColwiseParallel, logits left in shards", output_layouts=Shard(-1))
@case("ColwiseParallel, logits a DTensor", output_layouts=Shard(-1), use_local_output=False)
def torch_tensor_parallel(**options):
    plan = {"lm_head": ColwiseParallel(**options)}
    check_tensor_parallel(parallelize_module(build("phi"), init_device_mesh("cpu", (2,)), plan))


@case("a tp_plan's head", "transformers.distributed.tensor_parallel")
def transformers_tensor_parallel():
    from transformers.distributed import tensor_parallel

    model, mesh = build("phi"), init_device_mesh("cpu", (2,))
    style = tensor_parallel.ColwiseParallel(output_layouts=Replicate())
    for name in ("weight", "bias"):
        style.shard_param(model.lm_head, name, mesh)
    style.install_forward(model.lm_head, mesh)
    check_tensor_parallel(model)


@case("verl's FSDP2", "verl", family="phi")
@case("verl's FSDP2, tied", "verl", family="gemma2")
@case("verl's FSDP2, a forward that gathers the head itself", "verl", model_type="qwen3_5")
@case("verl's FSDP2, sharing prefixes", "verl", shares=True)
def verl_fsdp(family="llama", model_type=None, shares=False):
    """verl makes an untied head a unit of its own, and then reads its weight from outside."""
    from verl.utils.fsdp_utils import apply_fsdp2

    importlib.import_module("policyhead.integrations.verl")
    model = build(family)
    model.config.policyhead_share_prefixes = shares
    model = models.with_verls_forward(model, model_type)
    apply_fsdp2(model, {"mesh": init_device_mesh("cpu", (2,))}, {})
    check(model, truth(family), by(["verl"] * 2))


@case("FSDP1", ways=WAYS)
@case("FSDP1, original parameters", ways=WAYS, use_orig_params=True)
@case("verl's FSDP1", "verl", ways=["verl"] * 2)
@case("verl's FSDP1, tied, under LoRA", "verl", "peft", ways=["verl"], family="gemma2", lora=True)
def fsdp1(ways, family="phi", lora=False, **options):
    """verl's default. Its shards are flat, so the truth is the logits under the same wrapper."""
    ours, plain = build(family), build(family)
    policy = ModuleWrapPolicy([type(plain.model.layers[0])])
    if "verl" in ways:
        from verl.utils.fsdp_utils import get_fsdp_wrap_policy

        importlib.import_module("policyhead.integrations.verl")
        policy = get_fsdp_wrap_policy(models.with_verls_forward(ours), is_lora=lora)
    options |= {"auto_wrap_policy": policy, "device_id": torch.device("cpu")}
    ours, plain = (
        FullyShardedDataParallel(models.with_lora(model) if lora else model, **options)
        for model in (ours, plain)
    )
    if "verl" not in ways:
        ph.patch(ours)
    data = mine()[0]
    expected = models.gradients(plain, data.loss(plain, "logits"))
    for way in ways:
        assert_same(models.gradients(ours, data.loss(ours, way)), expected)


@contextlib.contextmanager
def launched(wrapper):
    """TRL's options for a wrapper. Accelerate expects accelerators, so it is told to use CPUs."""
    from accelerate import state
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    options = {"family": "phi", "gradient_accumulation_steps": 2, "use_cpu": True}
    with mock.patch.dict(os.environ), contextlib.ExitStack() as stack:
        stack.callback(state.AcceleratorState._reset_state, True)
        if wrapper == "FSDP2":
            kinds = dict(state.DistributedType.__members__)
            kinds = types.SimpleNamespace(**kinds | {"MULTI_XPU": kinds["MULTI_CPU"]})
            stack.enter_context(mock.patch.object(state, "DistributedType", kinds))
            options |= {"fsdp": True, "fsdp_config": {"version": 2}}
        elif wrapper == "ZeRO-3":
            start = state.PartialState.__init__

            def on_cpus(self, cpu=True, **rest):
                start(self, True, **rest)

            stack.enter_context(mock.patch.object(state.PartialState, "__init__", on_cpus))
            stack.callback(unset_hf_deepspeed_config)
            config = zero_config(2) | {"train_micro_batch_size_per_gpu": "auto"}
            options |= {"deepspeed": config, "use_cpu": False}
        yield options


TRL_RUNS = {
    "sampled, with a KL": {},
    # The ranks' groups differ in length and in which are tied.
    "scripted, with ties": {
        "extra": {"rollout_func": trl_runs.scripted}, "num_generations": 4, "beta": 0.0,
        "loss_type": "grpo", "num_iterations": 2, "gradient_checkpointing": True,
    },
    "DPO": {"kind": "DPO", "gradient_checkpointing": True},
}  # fmt: skip


@functools.cache
def trls_own_run(name):
    with launched("DDP") as options:
        trainer = trl_runs.trainer(FOLDER, **options | TRL_RUNS[name])
        return trainer, trl_runs.update(trainer)


@case("TRL's trainer under DDP", "trl", "datasets", wrapper="DDP", kind="DistributedDataParallel")
@case("TRL's trainer under FSDP2", "trl", "datasets", wrapper="FSDP2", kind="FSDPPhiForCausalLM")
@case("TRL's trainer under ZeRO-3", "trl", "datasets", "deepspeed")
def trl_trainer(wrapper="ZeRO-3", kind="DeepSpeedEngine"):
    """The trainer wraps the policy and the reference itself, as its config says."""
    for run, settings in TRL_RUNS.items():
        theirs, expected = trls_own_run(run)
        before = build("phi").parameters()
        with launched(wrapper) as options, trl_runs.without_trls_head(), warnings.catch_warnings():
            warnings.filterwarnings("error", "policyhead")
            ours = ph.patch(trl_runs.trainer(FOLDER, **options | settings))
            ours.train()
            after = ours.accelerator.get_state_dict(ours.model_wrapped)
            if wrapper == "DDP" and run != "DPO" and dist.get_rank() == 0:  # as a callback might
                with torch.no_grad():
                    assert trl_runs.scores(ours, ours.model, Rollouts("cpu"))[0].any()
        assert type(ours.model_wrapped).__name__ == kind
        if dist.get_rank() == 0:  # which alone gets the whole weights
            names = dict(theirs.model.named_parameters())
            moves = [after[name] - p for name, p in zip(names, before, strict=True)]
            assert_same(moves, expected, 1e-4)
        if wrapper == "ZeRO-3":  # under which the trainer counts no parameter, patched or not
            ours.state.log_history[-1]["total_flos"] = theirs.state.log_history[-1]["total_flos"]
        trl_runs.assert_same_logs(ours, theirs)
        assert ours.state.log_history[0][trl_runs.SAVED] > 0.3


@case("dropped_share, DDP", wrap=lambda x: DistributedDataParallel(x, static_graph=True))
@case("dropped_share, FSDP2", wrap=functools.partial(sharded, grouping="alone"))
@case("dropped_share, ZeRO-3", "deepspeed", wrap=functools.partial(zero3, steps=1))
def dropped_share(wrap):
    """The backward fills it in place, so a wrapper's copy of it would stay 0."""
    data = Rollouts("cpu")
    model = wrap(models.build("phi", "cpu", vocab_size=2000, initializer_range=1.0))
    ph.patch(model, compute=ph.Compute(tolerance=0.2))
    out = model(**data.inputs, policyhead=data.logprobs)
    assert out.dropped_share == 0
    out.logp.sum().backward()
    assert 0 < out.dropped_share <= 0.2


def missing(needs):
    def found(name):
        parent = name.rpartition(".")[0]
        return (not parent or found(parent)) and importlib.util.find_spec(name) is not None

    return [name for name in needs if not found(name)]


@chores.skipped()
def rank_main(rank, folder, names):
    global FOLDER
    FOLDER = folder
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(value) for name, value in launch.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu")
    ranks.join(rank, folder / "store")
    warnings.simplefilter("ignore", FutureWarning)
    for name in names:
        try:
            CASES[name][1]()
        except Exception as error:
            raise AssertionError(f"the case {name!r} failed") from error
    ranks.leave()


def test_every_wrapper_gives_the_one_process_gradient(tmp_path):
    absent = {need for needs, _ in CASES.values() for need in missing(needs)}
    names = [name for name, (needs, _) in CASES.items() if absent.isdisjoint(needs)]
    torch.multiprocessing.spawn(rank_main, (tmp_path, names), nprocs=2)
    if absent:
        pytest.skip(f"{len(names)} of {len(CASES)} cases passed; the rest need {sorted(absent)}")
