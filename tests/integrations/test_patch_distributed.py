"""Under every wrapper, a patched model on two gloo ranks gives the one-process gradient."""

import contextlib
import functools
import importlib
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
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from tests.support import alone, models, trl_runs
from tests.support.helpers import assert_values
from tests.support.marks import cases
from tests.support.models import WAYS, Rollouts, assert_same
from tests.support.ranks import on_both_ranks
from tests.support.wrappers import sharded, trained, whole, zero3, zero_config

pytest.importorskip("transformers")


def build(family, lora=False):
    if lora:
        pytest.importorskip("peft")
    model = models.build(family, "cpu")
    saved = ["lm_head"] if lora == "and head" else None
    return models.with_lora(model, modules_to_save=saved) if lora else model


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


@cases(
    ("family", "lora", "options"),
    {
        "plain": ("phi", False, {}),
        "tied": ("qwen2", False, {}),
        "finding unused parameters": ("phi", False, {"find_unused_parameters": True}),
        "static graph": ("phi", False, {"static_graph": True}),
        "LoRA": ("phi", True, {}),
    },
)
@on_both_ranks
def test_ddp(family, lora, options):
    wrapped = ph.patch(DistributedDataParallel(build(family, lora), **options))
    check(wrapped, truth(family, lora))


@cases(
    ("grouping", "family", "lora", "options"),
    {
        "head in the root": ("in the root", "phi", False, {}),
        "head alone": ("alone", "phi", False, {}),
        "head alone and kept gathered": ("alone", "phi", False, {"reshard_after_forward": False}),
        "head with the norm": ("with the norm", "phi", False, {}),
        "tied head in the root": ("in the root", "gemma2", False, {}),
        "tied head with the embedding": ("with the embedding", "gemma2", False, {}),
        "tied head with both": ("with the embedding and the norm", "gemma2", False, {}),
        "frozen head alone under LoRA": ("alone", "phi", True, {}),
        "PEFT's copy of the head": ("alone", "phi", "and head", {}),
    },
)
@on_both_ranks
def test_fsdp2(grouping, family, lora, options):
    expected = truth(family, lora)
    check(sharded(ph.patch(build(family, lora)), grouping, **options), expected)
    late = ph.patch(sharded(build(family, lora), grouping, **options))
    check(late, expected, by(WAYS))


@on_both_ranks
def test_fsdp2_with_a_head_whose_output_is_rounded():
    """The head's unit would round its logits to bf16. Our results are not its output."""
    model, mesh = build("phi"), init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(model.lm_head, mesh=mesh, mp_policy=policy)
    check(ph.patch(fully_shard(model, mesh=mesh)), truth("phi"))


@pytest.mark.parametrize("lora", [False, True])
@on_both_ranks
def test_fsdp2_with_a_root_whose_output_is_rounded(lora):
    """As Accelerate sets it up. The model's own logits are still rounded."""
    policy, data = MixedPrecisionPolicy(output_dtype=torch.bfloat16), mine()[0]
    model = fully_shard(build("phi", lora), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    check(ph.patch(model), truth("phi", lora))
    with torch.no_grad():
        expected = data.from_logits(build("phi", lora)(**data.inputs).logits)[0]
        assert_values(model(**data.inputs, policyhead=data.logprobs).logp, expected)
        assert model(**data.inputs).logits.dtype == torch.bfloat16


@on_both_ranks
def test_fsdp2_with_bf16_parameters():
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
    assert all(error <= 1.25 * errors["logits"] for error in errors.values()), errors
    assert model(**data.inputs, policyhead=data.logprobs).logp.dtype == torch.float32


by_fsdp2 = functools.partial(sharded, grouping="alone")
by_zero3 = functools.partial(zero3, steps=1)


@cases(
    "wrap",
    {
        "DDP": DistributedDataParallel,
        "FSDP2": by_fsdp2,
    },
)
@on_both_ranks
def test_a_rank_with_nothing_live(wrap):
    data, model = Rollouts("cpu"), ph.patch(wrap(build("phi")))
    data.weights = 2 * data.weights * dist.get_rank()
    data.mask = data.mask & bool(dist.get_rank())
    for way in WAYS:
        model.zero_grad()
        data.loss(model, way).backward()
        assert_same([whole(p.grad) for p in model.parameters()], truth("phi"))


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


@cases(
    ("family", "lora"),
    {
        "plain": ("phi", False),
        "tied": ("gemma2", False),
        "LoRA": ("phi", True),
        "PEFT's copy of the head": ("phi", "and head"),
    },
)
@on_both_ranks
def test_zero3(family, lora):
    expected = truth(family, lora)
    check_zero3(zero3(ph.patch(build(family, lora))), expected, by(WAYS * 2))
    check_zero3(ph.patch(zero3(build(family, lora))), expected, by(WAYS))


@cases(
    "stage",
    {
        "ZeRO-2": 2,
        "ZeRO-3": 3,
    },
)
@on_both_ranks
def test_zero_without_the_engines_backward(stage):
    """This rests on hooks that the engine puts on the tensors that it finds in the output."""
    check_zero3(zero3(ph.patch(build("phi")), stage=stage), truth("phi"), by(WAYS), directly=True)


@on_both_ranks
def test_zero3_on_the_worked_example():
    pytest.importorskip("deepspeed")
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


@cases(
    "wrap",
    {
        "FSDP2": by_fsdp2,
        "ZeRO-3": by_zero3,
    },
)
@on_both_ranks
def test_a_value_head_in_a_nest_of_results(wrap):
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


@cases(
    "options",
    {
        "logits gathered": {"output_layouts": Replicate()},
        "logits left in shards": {"output_layouts": Shard(-1)},
        "logits a DTensor": {"output_layouts": Shard(-1), "use_local_output": False},
    },
)
@on_both_ranks
def test_a_colwise_parallel_head(options):
    plan = {"lm_head": ColwiseParallel(**options)}
    check_tensor_parallel(parallelize_module(build("phi"), init_device_mesh("cpu", (2,)), plan))


@on_both_ranks
def test_the_head_of_a_transformers_tp_plan():
    tensor_parallel = pytest.importorskip("transformers.distributed.tensor_parallel")
    model, mesh = build("phi"), init_device_mesh("cpu", (2,))
    style = tensor_parallel.ColwiseParallel(output_layouts=Replicate())
    for name in ("weight", "bias"):
        style.shard_param(model.lm_head, name, mesh)
    style.install_forward(model.lm_head, mesh)
    check_tensor_parallel(model)


@cases(
    ("family", "model_type", "shares"),
    {
        "plain": ("phi", None, False),
        "tied": ("gemma2", None, False),
        "a forward that gathers the head itself": ("llama", "qwen3_5", False),
        "sharing prefixes": ("llama", None, True),
    },
)
@on_both_ranks
def test_verls_fsdp2(family, model_type, shares):
    """verl makes an untied head a unit of its own, and then reads its weight from outside."""
    pytest.importorskip("verl")
    from verl.utils.fsdp_utils import apply_fsdp2

    importlib.import_module("policyhead.integrations.verl")
    model = build(family)
    model.config.policyhead_share_prefixes = shares
    model = models.with_verls_forward(model, model_type)
    apply_fsdp2(model, {"mesh": init_device_mesh("cpu", (2,))}, {})
    check(model, truth(family), by(["verl"] * 2))


@pytest.mark.parametrize("checkpoints", [False, True])
@on_both_ranks
def test_verls_sharing_with_offloaded_activations(checkpoints):
    """verl counts its layers up in a forward and down in the backward, which a trial lacks."""
    pytest.importorskip("verl")
    from verl.utils import activation_offload, fsdp_utils

    importlib.import_module("policyhead.integrations.verl")
    plain, model = (models.build("llama", "cpu", num_hidden_layers=3).train() for _ in "ab")
    data = Rollouts("cpu")
    expected = models.gradients(plain, data.loss(plain, "logits"))
    model.config.policyhead_share_prefixes = True
    mesh = init_device_mesh("cpu", (2,))
    for unit in [*models.with_verls_forward(model).model.layers, model]:
        fully_shard(unit, mesh=mesh)
    handler = activation_offload.SynchronizedGroupOffloadHandler
    with (
        mock.patch.object(activation_offload, "get_torch_device", return_value=torch.cpu),
        mock.patch.object(activation_offload, "FSDP2", fsdp_utils.FSDPModule),
        mock.patch.object(handler, "offload", lambda x: (x.device, x.contiguous())),  # unpinned
    ):
        activation_offload.enable_activation_offloading(model, "fsdp2", checkpoints)
        for _ in range(2):
            model.zero_grad()
            with alone.watching(model) as passes:
                data.loss(model, "verl").backward()
            assert passes[-1] == (25, True)
            assert_same([whole(p.grad) for p in trained(model)], expected)


@cases(
    ("ways", "family", "lora", "options"),
    {
        "plain": (WAYS, "phi", False, {}),
        "original parameters": (WAYS, "phi", False, {"use_orig_params": True}),
        "verl's": (["verl"] * 2, "phi", False, {}),
        "verl's, tied, under LoRA": (["verl"], "gemma2", True, {}),
    },
)
@on_both_ranks
def test_fsdp1(ways, family, lora, options):
    """verl's default. Its shards are flat, so the truth is the logits under the same wrapper."""
    if lora:
        pytest.importorskip("peft")
    ours, plain = build(family), build(family)
    policy = ModuleWrapPolicy([type(plain.model.layers[0])])
    if "verl" in ways:
        pytest.importorskip("verl")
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
    # TRL takes the quantile over both ranks, and the router loss on each.
    "a quantile and a router loss": {
        "extra": {"rollout_func": trl_runs.scripted}, "num_generations": 4, "beta": 0.0,
        "family": "mixtral", "router_aux_loss_coef": 0.5, "top_entropy_quantile": 0.4,
        "entropy_coef": 0.1, "max_steps": 1,
    },
    # Its gradient is small. At the usual rate, one last bit of a bias would be 2e-4 of its move.
    "DPO": {"kind": "DPO", "gradient_checkpointing": True, "learning_rate": 1.0},
    "distillation": {"kind": "Distillation"},
}  # fmt: skip


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One for the module, so that the wrappers share each cached run of TRL's own."""
    return tmp_path_factory.mktemp("trl")


@functools.cache
def trls_own_run(name, folder):
    with launched("DDP") as options:
        trainer = trl_runs.trainer(folder, **options | TRL_RUNS[name])
        return trainer, trl_runs.update(trainer)


@pytest.mark.slow
@cases(
    ("wrapper", "kind"),
    {
        "DDP": ("DDP", "DistributedDataParallel"),
        "FSDP2": ("FSDP2", "FSDPPhiForCausalLM"),
        "ZeRO-3": ("ZeRO-3", "DeepSpeedEngine"),
    },
)
@pytest.mark.parametrize("run", TRL_RUNS)
@on_both_ranks
def test_trls_trainer(folder, wrapper, kind, run):
    """The trainer wraps the policy and the reference itself, as its config says."""
    pytest.importorskip("trl")
    pytest.importorskip("datasets")
    theirs, expected = trls_own_run(run, folder)
    before = build(TRL_RUNS[run].get("family", "phi")).parameters()
    with launched(wrapper) as options, trl_runs.without_trls_head(), warnings.catch_warnings():
        warnings.filterwarnings("error", "policyhead")
        ours = trl_runs.trainer(folder, **options | TRL_RUNS[run])
        if (run, wrapper) == ("distillation", "ZeRO-3"):
            with pytest.warns(UserWarning, match="under ZeRO-3 it gathers both heads itself"):
                ph.patch(ours)
            return
        ph.patch(ours)
        ours.train()
        after = ours.accelerator.get_state_dict(ours.model_wrapped)
        if (
            wrapper == "DDP" and run not in ("DPO", "distillation") and dist.get_rank() == 0
        ):  # as a callback might
            with torch.no_grad():
                assert trl_runs.scores(ours, ours.model, Rollouts("cpu"))[0].any()
    assert type(ours.model_wrapped).__name__.replace("Mixtral", "Phi") == kind
    if dist.get_rank() == 0:  # which alone gets the whole weights
        names = dict(theirs.model.named_parameters())
        moves = [after[name] - p for name, p in zip(names, before, strict=True)]
        assert_same(moves, expected, 1e-4)
    if wrapper == "ZeRO-3":  # under which the trainer counts no parameter, patched or not
        ours.state.log_history[-1]["total_flos"] = theirs.state.log_history[-1]["total_flos"]
    trl_runs.assert_same_logs(ours, theirs)
    assert ours.state.log_history[0][trl_runs.SAVED] > (0.2 if run == "distillation" else 0.3)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "ZeRO-3"])
@on_both_ranks
def test_trls_trainer_samples_with_ours(folder, wrapper):
    pytest.importorskip("trl")
    pytest.importorskip("datasets")

    def build_trainer(options):
        trainer = trl_runs.trainer(folder, beta=0.0, **options | trl_runs.GREEDY)
        return trl_runs.without_a_baseline(trainer)

    with launched("DDP") as options:
        theirs = build_trainer(options)
        expected_turns, expected = trl_runs.recorded(theirs), trl_runs.update(theirs)
    with launched(wrapper) as options, warnings.catch_warnings():
        warnings.filterwarnings("error", "policyhead")
        ours = ph.patch(build_trainer(options))
        turns, config = trl_runs.recorded(ours), ours.generation_config
        with trl_runs.without_generate():
            ours.train()
            after = ours.accelerator.get_state_dict(ours.model_wrapped)
            assert turns == expected_turns
            config.do_sample, drawn = True, [None, None]
            torch.manual_seed(0)
            dist.all_gather_object(drawn, ours._generate_single_turn([[5, 6]] * 2, None, {}, 1))
            assert drawn[0] != drawn[1]

        def goes_to_generate():
            own = type(ours.model)._sample
            with mock.patch("transformers.GenerationMixin._sample", autospec=True) as spy:
                spy.side_effect = own
                ours._generate_single_turn([[5, 6]], None, {}, 1)
            return spy.called

        config.repetition_penalty = 1.0 + dist.get_rank()  # which only one rank cannot serve
        assert goes_to_generate() == (wrapper != "DDP" or dist.get_rank() == 1)
        config.repetition_penalty, ours.args.ds3_gather_for_generation = 1.0, False
        assert goes_to_generate() == (wrapper == "ZeRO-3")
    if dist.get_rank() == 0:  # which alone gets the whole weights
        before = build("phi").named_parameters()
        assert_same([after[name] - p for name, p in before], expected, 1e-4)
    ours.state.log_history[-1]["total_flos"] = theirs.state.log_history[-1]["total_flos"]
    trl_runs.assert_same_logs(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("adaptive", [False, True])
@on_both_ranks
def test_trls_trainer_with_skipped_ties(folder, adaptive):
    """Adaptive entropy reads every rank's tokens, so there the ties are scored after all."""
    pytest.importorskip("trl")
    pytest.importorskip("datasets")
    run = TRL_RUNS["scripted, with ties"] | {"max_steps": 3}
    if adaptive:
        run |= {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.05}
    with launched("DDP") as options, warnings.catch_warnings():
        warnings.filterwarnings("error", "policyhead")
        warnings.filterwarnings("ignore", "policyhead.* scores its ties all the same")
        theirs, ours = (trl_runs.trainer(folder, **options | run) for _ in range(2))
        expected = trl_runs.update(theirs)
        ph.patch(ours, packing=ph.Packing(ties="skip"))
        assert_same(trl_runs.update(ours), expected, 1e-4)
    losses = ([x["loss"] for x in each.state.log_history[:-1]] for each in (ours, theirs))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3, abs=1e-5)


@cases(
    "wrap",
    {
        "DDP": functools.partial(DistributedDataParallel, static_graph=True),
        "FSDP2": by_fsdp2,
        "ZeRO-3": by_zero3,
    },
)
@on_both_ranks
def test_dropped_share(wrap):
    """The backward fills it in place, so a wrapper's copy of it would stay 0."""
    data = Rollouts("cpu")
    model = wrap(models.build("phi", "cpu", vocab_size=2000, initializer_range=1.0))
    ph.patch(model, compute=ph.Compute(tolerance=0.2))
    out = model(**data.inputs, policyhead=data.logprobs)
    assert out.dropped_share == 0
    out.logp.sum().backward()
    assert 0 < out.dropped_share <= 0.2
