"""Two gloo processes, on loopback, train as one does: under DDP, FSDP2 and each ZeRO stage."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from policyhead.train import TrainError
from tests.support import chores, training
from tests.support.training import Recorder, assert_close_together, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the processes would each want a GPU"),
]

# 9 completions: the ranks get 5 and 4 to sample, 2 and 1 groups to score, and unequal shares of
# each mini-batch.
FULL = {
    "steps": 2, "batch_size": 9, "group_size": 3, "sample_batch_size": 4, "mini_batches": 2,
    "micro_batch_size": 2, "reference": True, "kl_coef": 0.5, "reference_tau": 0.3,
    "weight_decay": 0.1, "decay_biases_and_norms": False, "max_grad_norm": 0.5,
    "eval_prompts": training.ROWS[:1], "checkpoint_every": 1, "export_every": 1,
    "max_completion_length": 3,
}  # fmt: skip
RECIPES = {
    "full": FULL,
    "lora": FULL | {
        "lora_rank": 2, "objective": "grpo", "micro_batch_size": None, "pack_length": 10,
        "mini_batches": 1, "sample_batch_size": 5, "lora_modules": ["v_proj", "down_proj"],
        "top_k": 8, "top_p": 0.9, "activation_checkpointing": True, "teacher_coef": 0.5,
    },
}  # fmt: skip
ZERO = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2-offload": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero3": {"stage": 3, "stage3_param_persistence_threshold": 100},
}
CASES = [("ddp", "full"), ("ddp", "lora"), ("fsdp2", "full"), ("fsdp2", "lora")]
if importlib.util.find_spec("deepspeed"):
    CASES += [(kind, "full") for kind in ZERO] + [("zero3", "lora")]


@contextlib.contextmanager
def launched_as(kind, folder, **deepspeed_settings):
    """What `accelerate launch` would set. It offers FSDP and DeepSpeed on GPUs only."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(cpu=True)
    variables = {}
    if kind == "fsdp2":
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        variables = {
            "ACCELERATE_USE_FSDP": "true",
            "FSDP_VERSION": "2",
            "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
            "FSDP_RESHARD_AFTER_FORWARD": "true",
        }
    elif kind in ZERO:
        backend = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = lambda: None  # a minute of compiling
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        settings = {
            "zero_optimization": ZERO[kind] | buckets,
            "zero_force_ds_cpu_optimizer": False,
            **deepspeed_settings,
        }
        file = folder / f"deepspeed-{dist.get_rank()}.json"
        file.write_text(json.dumps(settings))
        PartialState._shared_state["distributed_type"] = DistributedType.DEEPSPEED
        variables = {
            "ACCELERATE_USE_DEEPSPEED": "true",
            "ACCELERATE_DEEPSPEED_CONFIG_FILE": str(file),
        }
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        unset_hf_deepspeed_config()  # or a ZeRO-3 run would shard the next test's model
        AcceleratorState._reset_state(reset_partial_state=True)


def recipe_in(folder, name):
    """The LoRA recipe has a teacher, which is another model in the same folder."""
    return RECIPES[name] | ({"teacher": folder / "teacher"} if name == "lora" else {})


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A folder with the model, and with each recipe's run on one process."""
    folder = tmp_path_factory.mktemp("alone")
    model = training.save_model(folder / "model", tie_word_embeddings=True, num_hidden_layers=1)
    training.save_model(folder / "teacher", num_hidden_layers=1)
    with chores.skipped():
        for recipe in RECIPES:
            run(model, folder / recipe, **recipe_in(folder, recipe))
        yield folder


def train(kind, model, folder, settings):
    with launched_as(kind, folder.parent):
        run(model, folder, **settings)


def train_and_resume(kind, model, folder, settings):
    """The same run twice: straight through, and resumed after its first step.

    Where sampling gathers weights, it is stopped by a Ctrl-C that only the second rank gets.
    """

    def interrupt(calls):
        if calls == 1 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGINT)

    train(kind, model, folder / "whole", settings)
    settings = settings | {"checkpoint_every": 0}
    if kind in ("fsdp2", "zero3") and "lora_rank" not in settings:
        with pytest.raises(KeyboardInterrupt):
            train(kind, model, folder / "resumed", settings | {"reward": Recorder(interrupt)})
    elif dist.get_rank() == 0:
        later = shutil.ignore_patterns("checkpoint-2", "final")
        shutil.copytree(folder / "whole", folder / "resumed", ignore=later)
    dist.barrier()
    assert (folder / "resumed/checkpoint-1").is_dir()
    train(kind, model, folder / "resumed", settings | {"resume": True})


@pytest.mark.parametrize(("kind", "recipe"), CASES)
def test_two_processes_make_the_updates_of_one(kind, recipe, alone, pair, tmp_path):
    pair.run(train_and_resume, kind, alone / "model", tmp_path, recipe_in(alone, recipe))
    one, two = alone / recipe, tmp_path / "whole"
    for ours, expected in zip(training.metrics(two), training.metrics(one), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert training.samples(two, "step-000002") == training.samples(one, "step-000002")
    start = training.weights(alone / "model") if recipe == "full" else None
    for name in ("export-1", "final"):
        assert_close_together(*(training.weights(x / name) for x in (two, one)), 1e-3, start)
    if recipe == "full":
        assert (two / "final/config.json").read_text() == (one / "final/config.json").read_text()
    training.assert_same_run(two, tmp_path / "resumed")


def test_a_replicated_checkpoint_fits_any_number_of_processes(alone, pair, tmp_path):
    model, folder = alone / "model", tmp_path / "run"
    pair.run(train, "ddp", model, folder, FULL | {"steps": 1})
    run(model, folder, resume=True, **FULL)
    finals = (training.weights(x / "final") for x in (folder, alone / "full"))
    assert_close_together(*finals, 1e-3, training.weights(model))


def test_ddp_does_not_wait_for_a_vision_tower(pair, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = training.transformers.Gemma3Config(
        text_config=training.SIZES | {"head_dim": 8},
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = training.save_model(tmp_path / "model")
    training.transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    run(model, tmp_path / "one")
    pair.run(train, "ddp", model, tmp_path / "two", {})
    finals = (training.weights(tmp_path / name / "final") for name in ("two", "one"))
    assert_close_together(*finals, 1e-3, training.weights(model))


def refusal(kind, model, folder, settings, **deepspeed_settings):
    with launched_as(kind, folder.parent, **deepspeed_settings), pytest.raises(TrainError) as error:
        run(model, folder, **settings)
    return str(error.value)


def fail_on_the_second_rank(calls):
    if calls == 1 and dist.get_rank() == 1:
        raise KeyError("only here")


def test_a_reward_that_fails_on_one_rank_stops_both_and_saves(alone, pair, tmp_path):
    settings = {"reward": Recorder(fail_on_the_second_rank)}
    for message in pair.run(refusal, "ddp", alone / "model", tmp_path / "run", settings):
        assert message.endswith(f"'only here'; --resume goes on from {tmp_path}/run/checkpoint-1")
    assert (tmp_path / "run/checkpoint-1").is_dir()


def stopped_while_sampling(model, folder, through_generate):
    """How often the rank drew, after a signal that only the second rank got."""
    from policyhead._sample.draw import Drawer

    def interrupt(*args, own=Drawer.__call__):
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)
        return own(*args)

    with (
        mock.patch("policyhead._sample.fast.why_no_twin", return_value=through_generate * "a test"),
        mock.patch.object(Drawer, "__call__", autospec=True, side_effect=interrupt) as draw,
        pytest.raises(KeyboardInterrupt),
    ):
        train("fsdp2", model, folder, FULL)
    return draw.call_count


@pytest.mark.parametrize("through_generate", [False, True])
def test_a_signal_to_one_sharded_rank_stops_both(through_generate, alone, pair, tmp_path):
    assert all(
        pair.run(stopped_while_sampling, alone / "model", tmp_path / "run", through_generate)
    )
    assert not training.metrics(tmp_path / "run")


def test_a_checkpoint_of_another_layout_is_refused(alone, pair, tmp_path):
    folder = shutil.copytree(alone / "full", tmp_path / "run")
    for message in pair.run(refusal, "fsdp2", alone / "model", folder, FULL | {"resume": True}):
        assert "saved as replicated, and cannot go on as FSDP2 on 2" in message


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("gradient_accumulation_steps", 4),
        ("gradient_clipping", 7.0),
        ("optimizer", {"type": "Adam"}),
    ],
)
def test_a_deepspeed_config_that_contradicts_the_settings(key, value, alone, pair, tmp_path):
    for message in pair.run(
        refusal, "zero2", alone / "model", tmp_path / "run", {}, **{key: value}
    ):
        assert key in message
