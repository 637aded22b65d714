"""Under every wrapper, uneven ranks give the one-process gradient and reduce it once."""

import contextlib
import copy
import functools
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import policyhead as ph
from policyhead import objectives
from tests.support import alone, models
from tests.support.marks import cases, slow
from tests.support.models import assert_same
from tests.support.ranks import on_both_ranks
from tests.support.wrappers import sharded, tensor_parallel, trained, whole, zero3, zero_config
from tests.update.test_budget import groups, least
from tests.update.test_distillation import distilled
from tests.update.test_models import router_loss
from tests.update.test_update import FORMULAS, off_policy

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:policyhead")
DATA = alone.random_rollouts(1, count=24)
OPTIONS = {"packing": ph.Packing(max_tokens=24)}
TIES = [i for i, advantage in enumerate(DATA["advantages"]) if not advantage]
# Rank 0's rollouts in each step. Rank 1 has the rest.
SPLITS = [list(range(20)), TIES, []]


def build(family="phi", lora=False, **options):
    if lora:
        pytest.importorskip("peft")
    model = models.build(family, "cpu", num_hidden_layers=2, **options).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return models.with_lora(model) if lora else model


def share(data, first):
    """This rank's rollouts, and their numbers."""
    rest = [i for i in range(len(data["prompt_ids"])) if i not in first]
    mine = [first, rest][dist.get_rank()]
    return ph.Rollouts(**data)[mine], mine


def step(wrapped, rollouts, objective=None, **options):
    options = OPTIONS | {"group": dist.group.WORLD} | options
    return ph.forward_backward(wrapped, rollouts, objective or objectives.dapo(), **options)


class Ddp:
    def __init__(self, model, **options):
        self.wrapped, self.reductions = DistributedDataParallel(model, **options), 0
        self.wrapped.register_comm_hook(None, self.reduce)

    def reduce(self, state, bucket):
        self.reductions += bucket.is_last()
        return allreduce_hook(state, bucket)

    def counting(self):
        return contextlib.nullcontext()

    def taken(self):
        grads = [whole(p.grad) for p in trained(self.wrapped)]
        self.wrapped.zero_grad()
        return grads


class Fsdp2(Ddp):
    def __init__(self, model, grouping="alone"):
        self.wrapped, self.reductions = sharded(model, grouping), 0

    @contextlib.contextmanager
    def counting(self):
        def note(parameter):
            self.reductions += 1

        with trained(self.wrapped)[-1].register_post_accumulate_grad_hook(note):
            yield


class Zero(Ddp):
    def __init__(self, model, stage=3):
        self.wrapped, self.reductions = zero3(model, steps=1, stage=stage), 0

    @contextlib.contextmanager
    def counting(self):
        optimizer, last = self.wrapped.optimizer, trained(self.wrapped)[-1]
        reduce = optimizer.reduce_independent_p_g_buckets_and_remove_grads

        def note(parameter, *rest):
            self.reductions += parameter is last
            reduce(parameter, *rest)

        with mock.patch.object(optimizer, "reduce_independent_p_g_buckets_and_remove_grads", note):
            yield

    def taken(self):
        from deepspeed.utils import safe_get_full_grad

        grads = [safe_get_full_grad(p) for p in trained(self.wrapped)]
        self.wrapped.step()
        return grads


@cases(
    ("wrapper", "family", "lora", "options"),
    {
        "DDP": (Ddp, "phi", False, {}),
        "DDP, finding unused parameters, LoRA": slow(
            Ddp,
            "phi",
            True,
            {"find_unused_parameters": True},
        ),
        "FSDP2": (Fsdp2, "phi", False, {}),
        "FSDP2, tied head in the root": slow(Fsdp2, "gemma2", False, {"grouping": "in the root"}),
        "FSDP2, LoRA": slow(Fsdp2, "phi", True, {}),
        "ZeRO-3": (Zero, "phi", False, {}),
        "ZeRO-3, tied": slow(Zero, "gemma2", False, {}),
        "ZeRO-2": (Zero, "phi", False, {"stage": 2}),
    },
)
@on_both_ranks
def test_uneven_ranks(wrapper, family, lora, options):
    logps, truth = alone.update(build(family, lora), DATA)
    model = build(family, lora)
    setup = wrapper(model, **options)
    for number, first in enumerate(SPLITS, 1):
        rollouts, mine = share(DATA, first)
        scored = ph.score(setup.wrapped, rollouts, group=dist.group.WORLD)
        with setup.counting(), alone.watching(model) as seen:
            out = step(setup.wrapped, rollouts)
        assert_same(setup.taken(), truth)
        assert setup.reductions == number
        for found in out.logprobs, scored:
            for ours, i in zip(found, mine, strict=True):
                torch.testing.assert_close(ours.logp, logps[i].float())
        # Whoever gave the rollouts, each rank has trained about half of the tokens.
        graphs = [tokens for tokens, has_graph in seen if has_graph]
        assert len(graphs) > 1
        assert abs(sum(graphs) / out.work.backpropagated - 0.5) < 0.15
    for few in ph.Rollouts(**DATA)[TIES], ph.Rollouts(**alone.FIXTURE)[:1]:  # ranks without a pass
        step(setup.wrapped, few[: len(few) * dist.get_rank()])
        expected = len(few) == 1
        assert any(grad.any() for grad in setup.taken()) == expected


@cases(
    ("wrapper", "lora"),
    {
        "DDP": (Ddp, False),
        "FSDP2": (Fsdp2, False),
        "ZeRO-3": (Zero, False),
        "ZeRO-3, LoRA": slow(Zero, True),
    },
)
@on_both_ranks
def test_ranks_with_unequal_budgets_plan_by_the_least(wrapper, lora):
    data = groups(2, 20, 12, size=3)
    truth, setup = alone.update(build(lora=lora), data)[1], wrapper(build(lora=lora))
    rollouts = share(data, [0, 1, 5])[0]
    needed = least(lambda _, packing: step(setup.wrapped, rollouts, packing=packing), data)
    needed += needed // 20  # ZeRO-3 fetches other weights ahead once it has seen a step
    for others in 1000 * needed, None:
        packing = ph.Packing(memory_bytes=[others, needed][dist.get_rank()])
        work = step(setup.wrapped, rollouts, packing=packing).work
        assert (work.memory_bytes, work.recomputed_layers) == (needed, 1)
        assert work.passes > 2
        assert_same(setup.taken(), truth)


@on_both_ranks
def test_tensor_parallel_ranks_plan_by_the_least_budget_and_never_retry_alone():
    data, model = groups(2, 20, 12, size=3), build("llama")
    truth, rollouts = alone.update(model, data)[1], ph.Rollouts(**data)
    tensor_parallel(model)
    needed = least(lambda _, packing: step(model, rollouts, packing=packing, group="local"), data)
    packing = ph.Packing(memory_bytes=needed * [1000, 1][dist.get_rank()])
    assert step(model, rollouts, packing=packing, group="local").work.memory_bytes == needed
    assert_same([whole(x.grad) for x in model.parameters()], truth)
    model.zero_grad()
    for student, options in (model, {}), (build("llama"), {"teacher": model}):
        backward = mock.Mock(side_effect=torch.OutOfMemoryError)
        objective = objectives.distill() if options else None
        with pytest.raises(torch.OutOfMemoryError):
            step(student, rollouts, objective, group="local", backward=backward, **options)
        assert backward.call_count == 1


@on_both_ranks
def test_an_objective_that_draws_is_the_same_on_all_ranks():
    model, rollouts = build(), share(DATA, [0, 1, 5])[0]
    objective = ph.Objective(
        lambda t: t.logp * torch.rand_like(t.logp), reduction="sum", scope="batch"
    )
    torch.manual_seed(dist.get_rank())
    losses = torch.stack([step(model, rollouts, objective).loss for _ in range(2)])
    everyone = [torch.empty_like(losses) for _ in range(2)]
    dist.all_gather(everyone, losses)
    assert torch.equal(*everyone)
    assert losses[0] != losses[1]


def by_fsdp1(model, **options):
    options |= {"auto_wrap_policy": ModuleWrapPolicy([type(model.model.layers[0])])}
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def as_usual(model):
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    return model


@cases(
    "wrap",
    {
        "FSDP2": as_usual,
        "FSDP1": by_fsdp1,
    },
)
@on_both_ranks
def test_scoring_between_steps(wrap):
    """FSDP's root stays gathered after a forward, and would then miss the optimizer's step."""
    rollouts, options = share(DATA, SPLITS[0])[0], {"group": dist.group.WORLD}
    plain, wrapped = build(), wrap(build())
    ph.score(wrapped, rollouts, **options)
    for model, grads in (plain, alone.update(plain, DATA)[1]), (wrapped, None):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if grads is None:
            step(wrapped, rollouts)
            ph.score(wrapped, rollouts, **options)
        for parameter, grad in zip(model.parameters(), grads or (), strict=False):
            parameter.grad = grad
        optimizer.step()
    expected = alone.logps(plain, DATA)
    for ours, i in zip(
        ph.score(wrapped, rollouts, **options), share(DATA, SPLITS[0])[1], strict=True
    ):
        torch.testing.assert_close(ours.logp, expected[i].float(), atol=1e-4, rtol=0)


@on_both_ranks
def test_ddp_with_a_static_graph():
    truth, setup = alone.update(build(), DATA)[1], Ddp(build(), static_graph=True)
    for _ in range(3):
        step(setup.wrapped, share(DATA, SPLITS[0])[0])
        assert_same(setup.taken(), truth)


@pytest.mark.parametrize("name", FORMULAS)
@on_both_ranks
def test_every_reduction_and_scope(name):
    setup, (objective, formula) = Ddp(build()), FORMULAS[name]
    torch.manual_seed(0)
    data, rows = off_policy(reference := build())
    (expected := formula(rows)).backward()
    length = 8 if name == "fixed_length" else None
    out = step(setup.wrapped, share(data, [0, 4])[0], objective, max_length=length)
    assert float(out.loss) == pytest.approx(float(expected.detach()), rel=1e-5)
    assert_same(setup.taken(), alone.taken(reference))


@on_both_ranks
def test_metrics_span_the_ranks():
    model = build()
    together = step(model, ph.Rollouts(**DATA), entropy=True, group="local")
    apart = step(model, share(DATA, [3])[0], entropy=True)
    torch.testing.assert_close(dict(apart.metrics), dict(together.metrics), rtol=1e-5, atol=0)
    assert apart.work.given == together.work.given


@on_both_ranks
def test_a_router_loss():
    options = {"output_router_logits": True, "router_aux_loss_coef": 2.0}
    reference, setup = build("mixtral", **options), Fsdp2(build("mixtral", **options))
    loss = alone.reinforce(alone.logps(reference, DATA), DATA) + 2 * router_loss(reference, DATA)
    loss.backward()
    step(setup.wrapped, share(DATA, SPLITS[0])[0])
    assert_same(setup.taken(), alone.taken(reference))


@on_both_ranks
def test_trained_extras():
    """Their gradients come back to the rank that gave them, times the ranks, as DDP expects."""
    model, (rollouts, mine) = build(), share(DATA, SPLITS[0])
    scale = torch.ones(len(mine), requires_grad=True)
    fields = {name: [values[i] for i in mine] for name, values in DATA.items()}
    objective = ph.Objective(lambda t: t.logp * t.extras["x"], reduction="sum", scope="token")
    out = step(model, ph.Rollouts(**fields, extras={"x": scale}), objective)
    assert len(out.logprobs) == len(rollouts)
    torch.testing.assert_close(scale.grad, torch.stack([2 * x.logp.sum() for x in out.logprobs]))


@on_both_ranks
def test_a_mistake_on_one_rank():
    """Every rank raises, so that none is left waiting."""
    setup, rank = Fsdp2(build()), dist.get_rank()
    one = {"prompt_ids": [[5]], "completion_ids": [[2]], "advantages": [1.0]}
    for change, options, message in [
        ({"prompt_ids": [[99 * rank]]}, {}, "rollout 0 of rank 1: token 0"),
        ({"old_logp": [[-1.0]] if rank else None}, {}, "must have the same fields"),
        ({}, {"packing": ph.Packing(max_tokens=8 + rank)}, "packing must be the same on all ranks"),
        ({}, {"temperature": 1 + rank}, "temperature must be the same on all ranks"),
        ({}, {"temperature": rank}, "temperature must be above 0"),
        ({"temperature": 1 + rank}, {}, "temperature must be the same on all ranks"),
        ({}, {"packing": [ph.Packing(), 8][rank]}, "packing must be a policyhead.Packing"),
        ({}, {"backward": [None, True][rank]}, "backward must be a function"),
        ({}, {"group": None}, "group is required"),
        ({}, {"group": "local"}, "cannot be 'local'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            step(setup.wrapped, ph.Rollouts(**one | change), **options)
    assert all(p.grad is None for p in setup.wrapped.parameters())


@contextlib.contextmanager
def accelerator_on_cpus():
    """Accelerate's state is process-wide, and would bind whichever test comes next."""
    accelerate = pytest.importorskip("accelerate")
    try:
        yield accelerate.Accelerator(cpu=True)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


@on_both_ranks
def test_ddp_under_accelerate():
    with accelerator_on_cpus() as accelerator:
        wrapped, rollouts = accelerator.prepare(build()), share(DATA, SPLITS[0])[0]
        step(wrapped, rollouts, backward=accelerator.backward)
        assert_same(alone.taken(wrapped), alone.update(build(), DATA)[1])
        accelerator.gradient_accumulation_steps = 2
        for backward in accelerator.backward, lambda loss: accelerator.backward(loss):
            with pytest.raises(ValueError, match="gradient_accumulation_steps is 2"):
                step(wrapped, rollouts, backward=backward)
        step(wrapped, rollouts, backward=lambda loss: (loss / 4).backward())  # as a scaler may
        assert_same([4 * x for x in alone.taken(wrapped)], alone.update(build(), DATA)[1])


@on_both_ranks
def test_zero3_under_accelerate():
    with accelerator_on_cpus() as accelerator:
        accelerator.gradient_accumulation_steps = 2  # which an engine ignores in favour of its own
        engine = zero3(build(), steps=1)
        step(engine, share(DATA, SPLITS[0])[0], backward=accelerator.backward)
        assert engine.global_steps == 1  # Accelerate's backward steps an engine, and here only once


@pytest.mark.parametrize("stage", [1, slow(3)])
@on_both_ranks
def test_a_function_around_accelerates_backward_steps_an_engine_once(stage):
    truth, engine = alone.update(build(), DATA)[1], zero3(build(), steps=1, stage=stage)
    # Accelerate has this wrapper only beside DeepSpeed, without which `zero3` skips the test.
    from accelerate.utils import DeepSpeedEngineWrapper, DistributedType
    from deepspeed.utils import safe_get_full_grad

    found, own = [], engine.step
    engine.step = lambda: (found.extend(map(safe_get_full_grad, trained(engine))), own())
    with accelerator_on_cpus() as accelerator:
        accelerator.state.distributed_type = DistributedType.DEEPSPEED
        accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
        step(engine, share(DATA, SPLITS[0])[0], backward=lambda loss: accelerator.backward(loss))
    assert engine.global_steps == 1
    assert_same(found, truth)


def past_ddp(model):
    vars(model)["keeps_alive"] = [DistributedDataParallel(model)]
    return model


def only_its_layers_sharded(model):
    for layer in model.model.layers:
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    return model


@cases(
    "wrap",
    {
        "no wrapper": copy.copy,
        "past DDP": past_ddp,
        "FSDP2 on the layers alone": only_its_layers_sharded,
    },
)
@on_both_ranks
def test_gradients_that_no_wrapper_reduces_are_averaged(wrap):
    truth, model = alone.update(build(), DATA)[1], wrap(build())
    for times in 1, 2:
        step(model, share(DATA, SPLITS[0])[0])
        assert_same([whole(p.grad) / times for p in trained(model)], truth)


class Fsdp1(Ddp):
    def __init__(self, model, **options):
        self.wrapped = by_fsdp1(model, **options)

    def taken(self):
        """Its shards are flat, so they are read off a step of SGD, which is then taken back."""

        def weights():
            with FullyShardedDataParallel.summon_full_params(self.wrapped):
                return [p.detach().clone() for p in self.wrapped.parameters()]

        before, shards = weights(), [p.detach().clone() for p in self.wrapped.parameters()]
        torch.optim.SGD(self.wrapped.parameters(), lr=1.0).step()
        grads = [a - b for a, b in zip(before, weights(), strict=True)]
        for parameter, shard in zip(self.wrapped.parameters(), shards, strict=True):
            parameter.detach().copy_(shard)
        self.wrapped.zero_grad()
        return grads


@contextlib.contextmanager
def out_of_memory(model, number, in_backward):
    """On both ranks, between the two layers of that pass with a graph."""
    passes = itertools.count(1)

    def fail(*_):
        raise torch.OutOfMemoryError

    def watch(module, args):
        is_forward = torch.is_grad_enabled() and torch._C._current_autograd_node() is None
        if module is last and is_forward and next(passes) == number:
            args[0].grad_fn.register_prehook(fail) if in_backward else fail()

    last = model.model.layers[1]
    with (
        torch.nn.modules.module.register_module_forward_pre_hook(watch),
        pytest.raises(torch.OutOfMemoryError),
    ):
        yield


@cases(
    ("wrapper", "options"),
    {
        "DDP": (Ddp, {}),
        "FSDP2": (Fsdp2, {}),
        "FSDP2, all in the root": slow(Fsdp2, {"grouping": "in the root"}),
        "FSDP1": (Fsdp1, {}),
        "FSDP1, original parameters": slow(Fsdp1, {"use_orig_params": True}),
    },
)
@on_both_ranks
def test_a_retry_after_running_out_of_memory(wrapper, options):
    """The wrappers hold gradients back that `zero_grad` cannot reach."""
    truth, setup = alone.update(build(), DATA)[1], wrapper(model := build(), **options)
    rollouts = share(DATA, SPLITS[0])[0]
    with alone.watching(model) as seen:
        step(setup.wrapped, rollouts)
    setup.taken()
    last = sum(has_graph for _, has_graph in seen)
    for number, in_backward in itertools.product([2, last], [False, True]):
        with out_of_memory(model, number, in_backward):
            step(setup.wrapped, rollouts)
        assert all(p.grad is None for p in setup.wrapped.parameters())
        step(setup.wrapped, rollouts)
        assert_same(setup.taken(), truth)
    step(setup.wrapped, rollouts)
    with out_of_memory(model, 2, True):
        step(setup.wrapped, rollouts)
    with pytest.raises((RuntimeError, ValueError), match="Clear them with zero_grad"):
        step(setup.wrapped, rollouts)
    setup.wrapped.zero_grad()
    step(setup.wrapped, rollouts)
    assert_same(setup.taken(), truth)


@on_both_ranks
def test_a_bad_rollout_leaves_the_wrappers_alone():
    """Neither DDP's buckets, on one rank only, nor the gradient that FSDP2 is holding back."""
    bad, data = ph.Rollouts(prompt_ids=[[999]], completion_ids=[[2]]), models.Rollouts("cpu")
    truth, setup = alone.update(build(), DATA)[1], Ddp(build())
    for number in range(4):
        if number == 2 and dist.get_rank() == 0:
            with pytest.raises(ValueError, match="999"):
                ph.score(setup.wrapped, bad, group="local")
        step(setup.wrapped, share(DATA, SPLITS[0])[0])
        assert_same(setup.taken(), truth)
    plain, setup = build(), Fsdp2(build())
    for syncs in False, True:
        setup.wrapped.set_requires_gradient_sync(syncs)
        for model in plain, setup.wrapped:
            data.loss(model, "logits").backward()
        with pytest.raises(ValueError, match="999"):
            ph.score(setup.wrapped, bad, group=dist.group.WORLD)
    assert_same(setup.taken(), alone.taken(plain))


@cases("wrapper", {"DDP": Ddp, "FSDP2": Fsdp2})
@on_both_ranks
def test_a_hook_that_one_rank_switches_on_makes_both_start_again(wrapper):
    truth, setup, switch = alone.update(build(), DATA)[1], wrapper(model := build()), []

    def idle(module, args, states):
        return torch.cat([states[:, :1], states[:, 1:]], 1) if switch else None

    model.model.layers[0].mlp.register_forward_hook(idle)
    for layout in "tree", "alone":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert step(setup.wrapped, share(DATA, SPLITS[0])[0]).work.layout == layout
        assert_same(setup.taken(), truth)
        switch += [True] * dist.get_rank()


@pytest.mark.parametrize("stage", [slow(2), 3])
@on_both_ranks
def test_an_engine_that_holds_a_part_of_a_gradient_refuses_to_go_on(stage):
    truth, setup = alone.update(build(), DATA)[1], Zero(model := build(), stage)
    rollouts = share(DATA, SPLITS[0])[0]
    with out_of_memory(model, 1, in_backward=False):  # which leaves it none
        step(setup.wrapped, rollouts)
    step(setup.wrapped, rollouts)
    assert_same(setup.taken(), truth)
    with out_of_memory(model, 2, in_backward=False):
        step(setup.wrapped, rollouts)
    for refuses in setup.wrapped.step, lambda: step(setup.wrapped, rollouts):
        with pytest.raises(RuntimeError, match="Build the engine again"):
            refuses()


def zero3_for_inference(model):
    deepspeed = pytest.importorskip("deepspeed")
    return deepspeed.initialize(model=model, config=zero_config(1))[0]


@cases(
    ("wrapper", "wrap_teacher"),
    {
        "DDP, a whole teacher": (Ddp, copy.copy),
        "FSDP2": (Fsdp2, functools.partial(sharded, grouping="with the embedding")),
        "ZeRO-3": slow(Zero, zero3_for_inference),
    },
)
@on_both_ranks
def test_a_teacher(wrapper, wrap_teacher):
    teacher, student = (
        models.build("gemma2", "cpu", hidden_size=24, attn_logit_softcapping=None).eval(),
        build(),
    )
    distilled(student, teacher, DATA).backward()
    truth, setup, teacher = alone.taken(student), wrapper(build()), wrap_teacher(teacher)
    for first in SPLITS[0], []:
        step(setup.wrapped, share(DATA, first)[0], objectives.distill(), teacher=teacher)
        assert_same(setup.taken(), truth)


@cases("wrapper, served", {"FSDP2": (Fsdp2, True), "ZeRO-3": slow(Zero, False)})
@on_both_ranks
def test_lora_on_the_head(wrapper, served):
    pytest.importorskip("peft")
    ours, theirs = (models.with_lora(build(), target_modules=["q_proj", "lm_head"]) for _ in "ab")
    setup = wrapper(ours)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step(setup.wrapped, share(DATA, SPLITS[0])[0])
    assert any("forms all its logits" in str(x.message) for x in caught) != served
    assert_same(setup.taken(), alone.update(theirs, DATA)[1])
