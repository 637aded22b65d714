"""One budget sizes the passes and chooses what is recomputed. The gradient stays the same."""

import contextlib
import logging
import random
import re
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import policyhead as ph
from policyhead._runtime.measure import peak_bytes
from tests.support import alone, architectures, models
from tests.support.marks import cases, slow

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:policyhead.*fused")
DAPO = ph.objectives.dapo()
LAYERS = 4


def groups(count, prompt, completion, size=4):
    draw = random.Random(0)

    def tokens(length):
        return [draw.randrange(3, 40) for _ in range(length)]

    prompts = [x for x in map(tokens, [prompt] * count) for _ in range(size)]
    return {
        "prompt_ids": prompts,
        "completion_ids": [tokens(draw.randint(completion // 2, completion)) for _ in prompts],
        "advantages": [draw.gauss(0, 1) for _ in prompts],
    }


DATA = groups(3, 60, 40)


def dense(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 192, "max_position_embeddings": 512}
    return models.build("qwen3", **sizes | {"num_hidden_layers": LAYERS} | options).train()


@pytest.fixture
def short_measurements(monkeypatch):
    """Triton's interpreter takes seconds for the usual lengths."""
    for name in "_TOKENS", "_TOKENS_IF_RECURRENT":
        monkeypatch.setattr(f"policyhead._hf.footprint.{name}", 13)


def within(size, **options):
    return ph.Packing(memory_bytes=size, **options)


def least(call, data=DATA):
    """What the refusal of a budget of one byte says is needed."""
    with pytest.raises(ValueError, match=r"longest rollout, of \d+ tokens, needs") as error:
        call(ph.Rollouts(**data), packing=within(1))
    return int(re.search(r"needs ([\d,]+) bytes", str(error.value))[1].replace(",", ""))


def stepping(model, objective=DAPO, **options):
    return lambda rollouts, packing: ph.forward_backward(
        model, rollouts, objective, packing=packing, **options
    )


def scoring(model):
    return lambda rollouts, packing: ph.score(model, rollouts, packing=packing)


def peak_of(call, data, size, device=models.DEVICE):
    return peak_bytes(lambda: call(ph.Rollouts(**data), packing=within(size)), device)


def lora():
    pytest.importorskip("peft")
    return models.with_lora(dense(), target_modules="all-linear")


def prompt_tuned():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=60)
    return peft.get_peft_model(dense(), config)


def with_two_tables():
    sizes = {"vocab_size_per_layer_input": 20_000, "hidden_size_per_layer_input": 48}
    return architectures.build("gemma4_text", **sizes).train()


def hybrid():
    pytest.importorskip("tree_recurrence")
    # With larger weights, one ulp in them moves its fp32 gradient by more than the tolerance.
    return architectures.build("qwen3_5_text", initializer_range=0.02).train()


@cases(
    ("build", "data"),
    {
        "dense": (dense, DATA),
        "lora": (lora, DATA),
        "experts": (lambda: architectures.build("qwen3_moe", num_hidden_layers=3).train(), DATA),
        "a hybrid, which scans a prompt for each completion": (hybrid, groups(1, 100, 4, size=12)),
        "rows with eager attention": (
            lambda: dense(attn_implementation="eager", attention_dropout=1e-12),
            DATA,
        ),
    },
)
def test_the_peak_stays_within_the_budget_and_the_gradient_is_the_same(build, data, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for a hybrid's convolution
    model = build()
    truth, needed, works = alone.update(model, data)[1], least(stepping(model), data), []
    for size in needed, 3 * needed:
        for parameter in model.parameters():  # so that the peak holds none of them
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        peak, out = peak_of(stepping(model), data, size)
        assert peak <= size == out.work.memory_bytes
        models.assert_same(alone.taken(model), truth, 1e-4)
        works.append(out.work)
    assert works[0].largest_pass < works[1].largest_pass
    assert works[0].recomputed_layers > 0


@pytest.mark.parametrize("build", [prompt_tuned, with_two_tables])
def test_what_lies_outside_the_layers_is_counted(build):
    model, data = build(), groups(2, 6, 6)
    size = 2 * least(stepping(model), data)
    stepping(model)(ph.Rollouts(**data), within(size))  # so that the gradients are there
    assert peak_of(stepping(model), data, size)[0] <= size


@pytest.mark.slow
def test_a_projection_that_two_layers_share_replays_as_it_ran(short_measurements):
    pytest.importorskip("triton")
    model, data = dense(num_hidden_layers=2), groups(1, 4, 3, size=1)
    first, second = (layer.self_attn for layer in model.model.layers)
    second.k_proj, options = first.k_proj, {"compute": ph.Compute(backend="triton")}
    packing = ph.Packing(_recomputes=True)
    out = architectures.check(model, alone.update(model, data), data, packing=packing, **options)
    assert out.work.recomputed_layers == 1


@pytest.mark.parametrize("can_recompute", [True, False])
def test_a_weight_is_rounded_once_for_a_step(can_recompute, short_measurements):
    pytest.importorskip("triton")
    model, roundings = models.build("qwen3", num_hidden_layers=1).train(), []
    model.supports_gradient_checkpointing = can_recompute
    weight = model.model.layers[0].mlp.down_proj.weight
    step = stepping(model, compute=ph.Compute(backend="triton"))

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            roundings.extend(func for x in args if x is weight and "copy" in func.__name__)
            return func(*args, **kwargs or {})

    rollouts, packing = ph.Rollouts(**groups(2, 3, 2, size=1)), within(1 << 30, max_tokens=4)
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        step(rollouts, packing)
        with Counting():
            assert step(rollouts, packing).work.passes == 2
    assert len(roundings) == 1


def test_an_only_pass_borrows_from_the_gradients_to_come():
    model = dense(hidden_size=256, intermediate_size=1024, device="cpu")
    data = groups(1, 60, 60, size=3)
    call, gradients = stepping(model), sum(x.nbytes for x in model.parameters())
    size = least(call, data) + gradients * 2 // 3
    peak, fresh = peak_of(call, data, size, model.device)
    assert peak <= size + gradients
    assert (fresh.work.passes, fresh.work.recomputed_layers) == (1, 0)
    peak, adding = peak_of(call, data, size, model.device)
    assert peak <= size
    assert adding.work.passes > 1 or adding.work.recomputed_layers


def test_scoring_stays_within_a_smaller_budget():
    model = dense()
    needed = least(scoring(model))
    assert needed < least(stepping(model))
    peak, found = peak_of(scoring(model), DATA, needed)
    assert peak <= needed
    expected = torch.cat(alone.logps(model, DATA))
    torch.testing.assert_close(torch.cat([x.logp for x in found]).cpu(), expected.float())


def test_the_joint_copies_of_adapters_are_counted(short_measurements):
    pytest.importorskip("peft")
    pytest.importorskip("triton")
    model = models.with_lora(dense(num_hidden_layers=8), r=512, target_modules="all-linear").eval()
    data = groups(1, 3, 2, size=1)

    def call(rollouts, packing):
        return ph.score(model, rollouts, packing=packing, compute=ph.Compute(backend="triton"))

    needed = least(call, data)
    assert peak_of(call, data, needed)[0] <= needed


def test_a_teacher_and_a_wide_vocabulary_are_counted():
    model, teacher = dense(vocab_size=5000), dense(vocab_size=5000, intermediate_size=1024)
    call = stepping(model, ph.objectives.distill(), teacher=teacher)
    size = 3 * least(call) // 2
    call(ph.Rollouts(**DATA), None)
    truth = [x.grad.clone() for x in model.parameters()]
    model.zero_grad(set_to_none=False)
    assert peak_of(call, DATA, size)[0] <= size
    models.assert_same(alone.taken(model), truth, 1e-4)


@contextlib.contextmanager
def counting():
    """The forwards of the MLPs' first matmul, and of attention."""
    counts = {"mlp": 0, "attention": 0}

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func in (torch.ops.aten.mm.default, torch.ops.aten.mm.out):
                counts["mlp"] += args[1].shape[1] in (192, 384) and args[1].stride(0) == 1
            return func(*args, **kwargs or {})

    from policyhead._packing import attention

    own = attention._implementation

    def counted(*args):
        forward, backward = own(*args)
        return lambda *x: counts.update(attention=counts["attention"] + 1) or forward(*x), backward

    with pytest.MonkeyPatch.context() as patch, Counting():
        patch.setattr(attention, "_implementation", counted)
        yield counts


@pytest.mark.parametrize("is_flagged", [False, True])
def test_the_budget_and_not_the_models_flag_decides_what_is_recomputed(is_flagged):
    model, data = dense(device="cpu"), groups(1, 100, 20, size=2)
    if is_flagged:
        model.gradient_checkpointing_enable()
    needed, found = least(stepping(model), data), {}
    for size in [*(needed + x * 100_000 for x in range(12)), 100 * needed]:
        stepping(model)(ph.Rollouts(**data), within(size))  # which may measure the model
        with counting() as counts:
            work = stepping(model)(ph.Rollouts(**data), within(size)).work
        if work.layout == "tree":
            assert counts["mlp"] == 2 * work.passes * (LAYERS + work.recomputed_layers)
            found[work.recomputed_layers, counts["attention"] // work.passes] = size
    # The last layer is never recomputed, and attention is the last thing to be.
    assert {(0, LAYERS), (LAYERS - 1, LAYERS)} <= found.keys()
    assert all(layers == LAYERS - 1 for layers, attention in found if attention > LAYERS)
    assert all(layer.gradient_checkpointing is is_flagged for layer in model.model.layers)


def test_a_long_rollout_makes_only_its_own_pass_recompute():
    model, data = dense(), groups(3, 4, 8)
    data["completion_ids"][0] = [5] * 300
    size = least(stepping(model), data)
    with mock.patch.object(logging.getLogger("policyhead.update"), "debug") as log:
        architectures.check(model, alone.update(model, data), data, packing=within(size))
    first, *others = re.search(r"recomputed layers: (.*)", str(log.call_args.args[1]))[1].split(
        " + "
    )
    assert int(first) == LAYERS - 1 > min(map(int, others))


@pytest.mark.parametrize(
    ("count", "prompt", "size", "passes"), [(8, 2000, 2, 1), (20, 2000, 2, 2), (1, 32_000, 16, 1)]
)
def test_the_size_of_a_pass_with_memory_to_spare(count, prompt, size, passes):
    assert ph.Rollouts(**groups(count, prompt, 400, size)).work(DAPO).passes == passes


def test_max_tokens_still_bounds_a_pass():
    work = stepping(dense())(ph.Rollouts(**DATA), within(1 << 30, max_tokens=150)).work
    assert 100 < work.largest_pass <= 150


def test_a_refusal_touches_no_gradient():
    model = dense()
    least(stepping(model))
    assert all(x.grad is None for x in model.parameters())


def test_work_without_a_model_refuses_a_budget():
    with pytest.raises(ValueError, match="depends on the model"):
        ph.Rollouts(**DATA).work(DAPO, packing=within(1 << 30))


def test_a_default_budget_refuses_nothing_on_an_estimate(monkeypatch):
    monkeypatch.setattr("policyhead._runtime.memory.default_budget", lambda *_: 1000)
    model = dense()
    out = architectures.check(model, alone.update(model, DATA), DATA)
    assert out.work.memory_bytes > 1000
    assert out.work.passes > 1


def test_the_cache_is_given_back_once_an_engine_has_been_imported():
    model, rollouts = dense(), ph.Rollouts(**alone.FIXTURE)
    with mock.patch("policyhead._runtime.memory.leave_room") as leave_room:
        ph.score(model, rollouts)
        with mock.patch.dict(sys.modules, vllm=mock.Mock()):
            ph.score(model, rollouts)
    assert [call.args[1] for call in leave_room.call_args_list] == [False, True]


def short_of_memory(model, most_tokens):
    """Its last norm runs out of memory in any pass of more than so many tokens."""

    def forward(states, own=model.model.norm.forward):
        if states.shape[:2].numel() > most_tokens and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(states)

    model.model.norm.forward = forward


def test_a_step_that_runs_out_of_memory_starts_again_with_less_and_remembers():
    model = dense()
    truth, size = alone.update(model, DATA), 8 * least(stepping(model))
    assert architectures.check(model, truth, DATA, packing=within(size)).work.largest_pass > 300
    short_of_memory(model, 300)
    first = architectures.check(model, truth, DATA, packing=within(size)).work
    assert first.largest_pass <= 300
    with alone.watching(model) as passes:
        again = architectures.check(model, truth, DATA, packing=within(size)).work
    assert sum(has_graph for _, has_graph in passes) == again.passes


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_retry_never_counts_a_hooks_own_parameter_twice(is_hidden):
    model, data = dense(), groups(2, 4, 4, size=2)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.supports_gradient_checkpointing = not is_hidden  # and then its own flag decides
    steering = torch.zeros(64, device=models.DEVICE, requires_grad=True)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, x: x + steering)
    alone.update(model, data)
    expected, steering.grad, calls = steering.grad, None, []

    def backward(loss):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        loss.backward()

    with pytest.raises(torch.OutOfMemoryError) if is_hidden else contextlib.nullcontext():
        stepping(model, backward=backward)(ph.Rollouts(**data), ph.Packing(max_tokens=8))
        models.assert_same([steering.grad], [expected])


def test_a_hook_keeps_no_earlier_pass_alive():
    model, seen, alive = dense(), [], []
    model.get_input_embeddings().requires_grad_(False)
    model.enable_input_require_grads()

    def look(_, __, states):
        alive.append(sum(x() is not None for x in seen))
        seen.append(weakref.ref(states))

    model.get_input_embeddings().register_forward_hook(look)
    call = stepping(model)
    for _ in range(2):
        alive.clear()
        call(ph.Rollouts(**groups(4, 4, 4, size=1)), ph.Packing(max_tokens=8))
    assert alive == [0] * 4


def test_what_never_fits_says_what_it_needs():
    model = dense()
    needed = least(stepping(model))
    short_of_memory(model, 20)
    with pytest.raises(torch.OutOfMemoryError, match=f"smallest passes.*about {needed:,} bytes"):
        stepping(model)(ph.Rollouts(**DATA), within(8 * needed))
    assert all(x.grad is None for x in model.parameters())


@pytest.mark.parametrize("backend", ["torch", slow("triton")])
def test_a_recomputed_layer_replays_its_dropout(backend, short_measurements):
    pytest.importorskip("peft")
    if backend == "triton":
        pytest.importorskip("triton")
    model = models.with_lora(dense(num_hidden_layers=2), lora_dropout=0.3).train()
    data, found = groups(1, 6, 4, size=1), []
    call = stepping(model, compute=ph.Compute(backend=backend))
    for size in least(call, data), 1 << 30:
        torch.manual_seed(0)
        recomputed = call(ph.Rollouts(**data), within(size)).work.recomputed_layers
        found.append((recomputed, alone.taken(model)))
    assert [x for x, _ in found] == [1, 0]
    models.assert_same(found[0][1], found[1][1])
