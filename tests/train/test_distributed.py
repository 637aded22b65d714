"""Two gloo processes, on loopback, train as one does: under DDP, FSDP2 and each ZeRO stage."""

import importlib.util
import json
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from policyhead.train import TrainError
from tests.support import chores, ranks, training
from tests.support.training import Recorder, assert_close_together, run

# 9 completions: the ranks get 5 and 4 to sample, 2 and 1 groups to score, and unequal numbers of
# micro-batches, so that one needs a dummy for each.
FULL = {
    "steps": 3, "batch_size": 9, "group_size": 3, "sample_batch_size": 2, "mini_batches": 2,
    "micro_batch_size": 1, "reference": True, "kl_coef": 0.5, "reference_tau": 0.3,
    "weight_decay": 0.1, "decay_biases_and_norms": False, "max_grad_norm": 0.5, "warmup_steps": 1,
    "eval_prompts": training.ROWS[:1], "checkpoint_every": 2,
    "max_completion_length": 4,  # sharded weights are gathered for every sampled token
}  # fmt: skip
RECIPES = {
    "full": FULL,
    "lora": FULL | {
        "lora_rank": 2, "objective": "grpo", "micro_batch_size": None, "pack_length": 12,
        "mini_batches": 1, "sample_batch_size": 5, "lora_modules": ["v_proj", "down_proj"],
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


def launched_as(kind, folder, **deepspeed_settings):
    """What `accelerate launch` would set. It offers FSDP and DeepSpeed on GPUs only."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    unset_hf_deepspeed_config()  # or the last ZeRO-3 run would shard the next model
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
    return mock.patch.dict(os.environ, variables)


def train_and_resume(folder, kind, recipe):
    """The same run twice: straight through, and with a Ctrl-C that only the second rank gets."""

    def interrupt(calls):
        if calls == 2 and dist.get_rank() == 1:
            signal.raise_signal(signal.SIGINT)

    model, name, settings = folder / "model", f"{kind}-{recipe}", RECIPES[recipe]
    with launched_as(kind, folder):
        run(model, folder / name, **settings)
    settings = settings | {"checkpoint_every": 0}
    with launched_as(kind, folder), pytest.raises(KeyboardInterrupt):
        run(model, folder / f"{name}-resumed", reward=Recorder(interrupt), **settings)
    assert (folder / f"{name}-resumed/checkpoint-2").is_dir()
    with launched_as(kind, folder):
        run(model, folder / f"{name}-resumed", resume=True, **settings)


def check_refusals(folder):
    def fail(calls):
        if calls == 1 and dist.get_rank() == 1:
            raise KeyError("only here")

    model = folder / "model"
    with launched_as("ddp", folder), pytest.raises(TrainError, match=r"only here.*checkpoint-1"):
        run(model, folder / "failing", reward=Recorder(fail))
    with launched_as("ddp", folder), pytest.raises(TrainError, match="saved as FSDP2 on 2"):
        run(model, folder / "fsdp2-full", resume=True, **FULL)
    for key, value in (
        ("gradient_accumulation_steps", 4),
        ("gradient_clipping", 7.0),
        ("optimizer", {"type": "Adam"}),
    ):
        if ("zero2", "full") in CASES:
            with launched_as("zero2", folder, **{key: value}), pytest.raises(TrainError, match=key):
                run(model, folder / "refused")


@chores.skipped()
def rank_main(rank, folder):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2",
        MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", DS_ACCELERATOR="cpu",
    )  # fmt: skip
    ranks.join(rank, folder / "store")
    for kind, recipe in CASES:
        train_and_resume(folder, kind, recipe)
    with launched_as("ddp", folder):
        run(folder / "vision", folder / "ddp-vision")
    check_refusals(folder)
    ranks.leave()


def save_a_vision_language_model(path):
    """Text gives its vision tower no gradient, for which DDP would wait."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = training.transformers.Gemma3Config(
        text_config=training.SIZES | {"head_dim": 8},
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = training.transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(training.save_model(path))
    return path


@chores.skipped()
@pytest.mark.skipif(torch.cuda.is_available(), reason="the processes would each want a GPU")
def test_two_processes_make_the_updates_of_one(tmp_path):
    model = training.save_model(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=1)
    for recipe, settings in RECIPES.items():
        run(model, tmp_path / recipe, **settings)
    run(save_a_vision_language_model(tmp_path / "vision"), tmp_path / "one-vision")
    torch.multiprocessing.spawn(rank_main, (tmp_path,), nprocs=2)

    finals = (training.weights(tmp_path / name / "final") for name in ("ddp-vision", "one-vision"))
    assert_close_together(*finals, 1e-3, training.weights(tmp_path / "vision"))

    for kind, recipe in CASES:
        one, two = tmp_path / recipe, tmp_path / f"{kind}-{recipe}"
        for ours, expected in zip(training.metrics(two), training.metrics(one), strict=True):
            assert ours == pytest.approx(expected, rel=1e-3, abs=1e-5), (kind, recipe)
        expected = training.weights(one / "final")
        start = training.weights(model) if recipe == "full" else None
        assert_close_together(training.weights(two / "final"), expected, 1e-3, start)
        if recipe == "full":
            assert (two / "final/config.json").read_text() == (
                one / "final/config.json"
            ).read_text()
        training.assert_same_run(two, tmp_path / f"{kind}-{recipe}-resumed")

    # A replicated checkpoint fits any number of processes.
    for name in ("full", "ddp-full"):
        run(model, tmp_path / name, resume=True, **FULL | {"steps": 4})
    finals = (training.weights(tmp_path / name / "final") for name in ("ddp-full", "full"))
    assert_close_together(*finals, 1e-3, training.weights(model))
