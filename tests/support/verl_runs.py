"""verl's real `TrainingWorker` on the CPU, with no Ray cluster, and its trainer's calls of it."""

import contextlib
import functools
import os
import random
import sys
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import _init_utils

from policyhead._hf import trial
from tests.support import alone, models

PLUGIN = "policyhead.integrations.verl"
GROUPS, GROUP_SIZE, PROMPT = 3, 4, 11
TEMPERATURE = 0.7


# What verl asks of `torch.cuda`, and `torch.cpu` lacks.
_COUNTERS = "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"
_HOST = dict.fromkeys([*_COUNTERS, "empty_cache"], lambda: 0)
_HOST |= {"mem_get_info": lambda: (0, 0), "get_device_name": lambda: "CPU"}


class _Cpu(str):
    """verl takes a device's id for the device itself, and also writes it after "cpu:"."""

    def __format__(self, _):
        return "0"


@functools.cache
def _platform():
    from verl.plugin.platform.platform_cuda import PlatformCUDA

    class OnTheCpu(PlatformCUDA):
        device_name, device_module = "cpu", types.SimpleNamespace(**vars(torch.cpu) | _HOST)

        def current_device(self):
            return _Cpu("cpu")

    return OnTheCpu()


@contextlib.contextmanager
def on_the_cpu():
    """Afterwards verl, and the classes of transformers that it patches, are as they were."""
    import transformers
    from transformers.integrations import flash_attention
    from verl.plugin.platform import platform_manager

    launch = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size(), "MASTER_PORT": 0}
    launch |= {"MASTER_ADDR": "127.0.0.1", "VERL_ENGINE_DEVICE": "cuda"}
    with contextlib.ExitStack() as stack:

        def replace(target, name, value):
            stack.enter_context(mock.patch.object(target, name, value))

        stack.enter_context(mock.patch.dict(os.environ, {k: str(x) for k, x in launch.items()}))
        replace(platform_manager, "_current_platform", _platform())
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # verl names each engine that is not installed
            from verl.models.transformers import monkey_patch
            from verl.utils import activation_offload, fsdp_utils
            from verl.workers import engine_workers
            from verl.workers.engine.fsdp import transformer_impl
        for module in [x for name, x in sys.modules.items() if name.startswith("verl.")]:
            if vars(module).get("device_name") == "cuda":  # asked at an earlier import
                replace(module, "device_name", "cpu")
        replace(monkey_patch, "is_trl_available", lambda: False)  # verl needs an older TRL
        # Newer transformers cannot load a model without its weights, as verl's later ranks do.
        replace(
            transformer_impl, "get_init_weight_context_manager", lambda **_: contextlib.nullcontext
        )
        replace(engine_workers, "set_numa_affinity", lambda: None)
        replace(_init_utils, "_check_module_states_for_sync_module_states", lambda _: None)
        # Offloading needs a GPU only for pinned memory.
        replace(torch.Tensor, "pin_memory", lambda x: x)
        unpinned = staticmethod(lambda x: (x.device, x.contiguous()))
        replace(activation_offload.SynchronizedGroupOffloadHandler, "offload", unpinned)
        replace(activation_offload, "FSDP2", fsdp_utils.FSDPModule)
        replace(
            transformer_impl, "CPUOffloadPolicy", lambda **_: fsdp_utils.CPUOffloadPolicy(False)
        )
        replace(transformers.LlamaForCausalLM, "forward", transformers.LlamaForCausalLM.forward)
        replace(
            flash_attention, "_flash_attention_forward", flash_attention._flash_attention_forward
        )
        yield


def save_model(folder):
    models.build("llama", "cpu", num_hidden_layers=3).save_pretrained(folder)
    return str(folder)


def worker(path, shares, engine=None, config=None, **model):
    """`engine`, `config` and `model` are settings of those three parts. It trains with SGD."""
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config as configs
    from verl.workers.engine_workers import TrainingWorker

    overrides = {"attn_implementation": "sdpa"} | (config or {})
    if shares:
        model["external_lib"], overrides["policyhead_share_prefixes"] = PLUGIN, True
    settings = {
        "strategy": "fsdp2", "mixed_precision": {"param_dtype": "fp32"}, "use_torch_compile": False,
        "max_token_len_per_gpu": 60, "infer_max_token_len_per_gpu": 60,
    }  # fmt: skip
    torch.manual_seed(5)  # for LoRA's weights
    made = TrainingWorker(
        configs.TrainingWorkerConfig(
            model_type="language_model",
            model_config=configs.HFModelConfig(
                path=path, load_tokenizer=False, override_config=overrides, **model
            ),
            engine_config=configs.FSDPEngineConfig(**settings | (engine or {})),
            optimizer_config=configs.FSDPOptimizerConfig(
                optimizer="SGD", lr=0.1, weight_decay=0.0, clip_grad=1e9, total_training_steps=9
            ),
            checkpoint_config=CheckpointConfig(),
        )
    )
    made.reset()
    return made


def ppo_loss(loss_mode="vanilla", policy_loss=None, **settings):
    from verl.workers.config import ActorConfig, PolicyLossConfig
    from verl.workers.utils import losses

    actor = ActorConfig(
        strategy="fsdp", rollout_n=GROUP_SIZE, ppo_micro_batch_size_per_gpu=1,
        policy_loss=PolicyLossConfig(loss_mode=loss_mode, **policy_loss or {}), **settings,
    )  # fmt: skip
    return functools.partial(losses.ppo_loss, config=actor)


def rows():
    """Groups with a prompt each, of which the last is tied. Some tokens are a tool's."""
    draw, made = random.Random(0), []
    for group in range(GROUPS):
        prompt = [3 + group] + [draw.randrange(3, models.VOCAB) for _ in range(PROMPT - 1 - group)]
        for member in range(GROUP_SIZE):
            response = [10 + member, *(draw.randrange(3, models.VOCAB) for _ in range(1 + member))]
            mask = [int(place != 1 or place == len(response) - 1) for place in range(len(response))]
            advantage = 0.0 if group == GROUPS - 1 else draw.gauss(0, 1)
            made.append(
                types.SimpleNamespace(
                    prompt=prompt, response=response, mask=mask, advantage=advantage
                )
            )
    return made


def own_rows():
    """This rank's, as `balance_batch` deals them out."""
    from verl.utils.seqlen_balancing import get_seqlen_balanced_partitions

    every = rows()
    lengths = [len(row.prompt + row.response) for row in every]
    dealt = get_seqlen_balanced_partitions(lengths, dist.get_world_size(), equal_size=True)
    return [every[i] for i in dealt[dist.get_rank()]]


def _nested(values):
    return torch.nested.as_nested_tensor(list(map(torch.as_tensor, values)), layout=torch.jagged)


def batch(mine, nested, fields=None, **settings):
    """As verl's trainer sends it, which is nested, or as its older one does, which is padded.

    `fields` have a list of values along each response.
    """
    from verl.utils import tensordict_utils
    from verl.workers.utils.padding import left_right_2_no_padding

    along = {"responses": [row.response for row in mine], "response_mask": [x.mask for x in mine]}
    along |= {"advantages": [[x.advantage] * len(x.response) for x in mine], **(fields or {})}
    if nested:
        ids = [row.prompt + row.response for row in mine]
        along |= {"prompts": [row.prompt for row in mine], "loss_mask": along["response_mask"]}
        along |= {"input_ids": ids, "position_ids": [range(len(x)) for x in ids]}
        data = tensordict_utils.get_tensordict({name: _nested(x) for name, x in along.items()})
    else:
        size = len(mine), GROUP_SIZE + 3
        tensors = {name: _nested(x).to_padded_tensor(0, size) for name, x in along.items()}
        tensors["prompts"] = torch.tensor([[0] * (PROMPT - len(x.prompt)) + x.prompt for x in mine])
        ids = torch.cat([tensors["prompts"], tensors["responses"]], 1)
        tensors |= {"input_ids": ids, "attention_mask": (ids != 0).long()}
        tensors["position_ids"] = ((ids != 0).cumsum(1) - 1).clamp(min=0)
        data = left_right_2_no_padding(tensordict_utils.get_tensordict(tensors))
    for name, value in ({"temperature": TEMPERATURE} | settings).items():
        if isinstance(value, torch.Tensor):
            data[name] = value
        else:
            tensordict_utils.assign_non_tensor_data(data, name, value)
    return data


def scores(made, mine, nested=True, **settings):
    """The log-probabilities and entropies along each response, and the call's metrics."""
    from verl.workers.utils.padding import no_padding_2_padding

    data = batch(mine, nested, compute_loss=False, calculate_entropy=True, **settings)
    out = made.infer_batch(data)

    def along_responses(name):
        padded = no_padding_2_padding(out[name], data)
        return [x[: len(row.response)] for x, row in zip(padded, mine, strict=True)]

    return along_responses("log_probs"), along_responses("entropy"), out["metrics"]


def off_policy(mine):
    """A reference's log-probabilities and a correction; and a drift by which some are clipped."""
    generator = torch.Generator().manual_seed(dist.get_rank())

    def near(value, spread):
        return [value + spread * torch.randn(len(x.response), generator=generator) for x in mine]

    return {"ref_log_prob": near(-5.0, 0.3), "rollout_is_weights": near(1.0, 0.1)}, near(0.0, 0.2)


def weights(made):
    """This rank's share of those that are trained, as one vector."""
    trained = [x.detach() for x in made.engine.module.parameters() if x.requires_grad]
    return torch.cat([getattr(x, "to_local", x.clone)().flatten() for x in trained])


def update(made, mine, fields, loss, nested=True, **settings):
    """What `update_actor` does. Returns the change in the weights, and the logs."""
    from verl.utils.metric import reduce_metrics

    size, before = GROUPS * GROUP_SIZE, weights(made)
    settings = {"global_batch_size": size, "mini_batch_size": size} | settings
    made.set_loss_fn(loss)
    torch.manual_seed(6)  # for a loss that draws
    metrics = made.train_mini_batch(batch(mine, nested, fields, **settings))["metrics"]
    logs = {k: x for k, x in reduce_metrics(metrics).items() if not k.startswith(("perf/", "mfu"))}
    return weights(made) - before, logs


@contextlib.contextmanager
def counting(made):
    """A list that gets the tokens that all ranks ran, and those with a graph, but for trials."""
    totals, examine = [], trial.examine

    def uncounted(*arguments):
        before, layout = len(passes), examine(*arguments)
        del passes[before:]
        return layout

    with (
        alone.watching(made.engine.module) as passes,
        mock.patch.object(trial, "examine", uncounted),
    ):
        yield totals
    counts = torch.tensor([sum(n for n, _ in passes), sum(n for n, graph in passes if graph)])
    dist.all_reduce(counts)
    totals += counts.tolist()
