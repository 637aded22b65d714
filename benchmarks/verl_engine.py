"""verl's FSDP engine, stock and with the plug-in: its old log-probabilities, and its update.

Run it with `python -m benchmarks.verl_engine`, on one GPU. Beside PEFT and pandas it needs only
`pip install --no-deps verl tensordict pyvers orjson omegaconf codetiming`.

The settings are verl's defaults, but for two that speed it up: a dynamic batch size, and its fused
head. Its attention is the FlashAttention 2 that torch ships, on sequences laid end to end.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import step, timing, update
from benchmarks.workloads import WORKLOADS, Sample
from policyhead._runtime import measure

# verl imports these along with its engine, which never calls them.
_UNUSED = (
    "datasets",
    "ray",
    "ray.actor",
    "ray.experimental.state.api",
    "ray.util",
    "ray.util.collective",
    "ray.util.placement_group",
    "ray.util.scheduling_strategies",
)


def import_verl() -> None:
    """With stand-ins for what is missing of those, which other libraries must not see."""
    importlib.import_module("peft")
    missing = [x for x in _UNUSED if importlib.util.find_spec(x.partition(".")[0]) is None]
    sys.modules.update({name: mock.MagicMock(__spec__=None) for name in missing})
    try:
        importlib.import_module("verl.workers.engine")
        importlib.import_module("verl.workers.utils.losses")
    finally:
        for name in missing:
            del sys.modules[name]


@functools.lru_cache(1)  # so that only a micro-batch's first layer waits for the device
def _bounds(positions: Tensor) -> dict[str, Any]:
    starts = (positions[0] == 0).nonzero()[:, 0]
    bounds = torch.cat([starts, starts.new_tensor([positions.shape[1]])]).int()
    return {"bounds": bounds, "longest": int(positions.max()) + 1}


def _varlen(*operands: Any, position_ids: Tensor, **options: Any) -> tuple[Tensor, None]:
    return update._varlen(*operands, **options, **_bounds(position_ids))


def engine_for(path: str, shares: bool) -> Any:
    from transformers import AttentionInterface
    from verl.trainer.config import CheckpointConfig
    from verl.workers import config
    from verl.workers.engine import FSDPEngineWithLMHead

    AttentionInterface.register("varlen", _varlen)
    overrides = {"attn_implementation": "sdpa" if shares else "varlen"}
    model = config.HFModelConfig(
        path=path,
        load_tokenizer=False,
        external_lib="policyhead.integrations.verl" if shares else None,
        override_config=overrides | {"policyhead_share_prefixes": shares},
        use_fused_kernels=True,
        fused_kernel_options={"impl_backend": "torch"},
    )
    # All the work of an update, but every call meets the same weights.
    optimizer = config.FSDPOptimizerConfig(lr=0.0, total_training_steps=1)
    engine = FSDPEngineWithLMHead(
        model, config.FSDPEngineConfig(strategy="fsdp2"), optimizer, CheckpointConfig()
    )
    engine.initialize()
    return engine


def _nested(rows: Sequence[Any]) -> Tensor:
    return torch.nested.as_nested_tensor([torch.as_tensor(x) for x in rows], layout=torch.jagged)


def batch_of(samples: Sequence[Sample]) -> Any:
    from verl.utils import tensordict_utils

    ids, ones = [x.prompt + x.completion for x in samples], [[1] * len(x[1]) for x in samples]
    fields = {
        "input_ids": ids,
        "position_ids": [range(len(x)) for x in ids],
        "prompts": [x.prompt for x in samples],
        "responses": [x.completion for x in samples],
        "response_mask": ones,
        "loss_mask": ones,
        "advantages": [[x.advantage] * len(x.completion) for x in samples],
    }
    settings = {
        "temperature": 1.0,
        "global_batch_size": len(samples),
        "use_dynamic_bsz": True,
        "max_token_len_per_gpu": max(16_384, *map(len, ids)),
        "use_fused_kernels": True,
    }
    return tensordict_utils.get_tensordict({k: _nested(x) for k, x in fields.items()}, settings)


def calls_of(engine: Any, samples: Sequence[Sample]) -> dict[str, Callable[[], float]]:
    """Each returns a number by which the two engines can be compared. The first must run first."""
    from verl.utils import tensordict_utils
    from verl.workers.config import ActorConfig
    from verl.workers.utils.losses import ppo_loss
    from verl.workers.utils.padding import response_from_nested

    data = batch_of(samples)
    actor = ActorConfig(strategy="fsdp2", rollout_n=1, use_dynamic_bsz=True)

    def score() -> float:
        tensordict_utils.assign_non_tensor(data, calculate_entropy=True)
        with engine.eval_mode():
            found = engine.infer_batch(data)["model_output"]["log_probs"].cpu()
        data["old_log_probs"] = response_from_nested(found, data["response_mask"])
        return float(data["old_log_probs"].values().float().mean())

    def train() -> float:
        tensordict_utils.assign_non_tensor(data, calculate_entropy=False)
        with engine.train_mode():
            out = engine.train_batch(data, functools.partial(ppo_loss, config=actor))
        return out["metrics"]["grad_norm"]

    return {"old log-probabilities (their mean)": score, "update (its gradient's norm)": train}


@contextlib.contextmanager
def _one_rank(device: torch.device) -> Iterator[None]:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        yield
    finally:
        dist.destroy_process_group()


@timing.without_full_collections()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["short", "context", "agent"])
    parser.add_argument("--model", default="step-1.7b", choices=step.SHAPES)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"{', '.join(unknown)} is not among {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    sys.modules["trl"] = None  # verl would import a value head that TRL no longer has
    import_verl()
    shape, device, lines = step.SHAPES[options.model], torch.device("cuda", 0), []
    with tempfile.TemporaryDirectory() as path, _one_rank(device):
        with device:
            model = shape.model(torch.bfloat16)
        model.save_pretrained(path)
        kind, own_forward = type(model), type(model).forward
        del model
        for shares in False, True:  # in this order, since the plug-in replaces verl's head for good
            kind.forward = own_forward  # which verl replaces for good
            engine = engine_for(path, shares)
            for workload in options.workloads:
                calls = calls_of(engine, WORKLOADS[workload].samples(shape.vocab))
                for name, call in calls.items():
                    call()  # compiles, and allocates the optimizer's moments
                    peak, check = measure.peak_bytes(call, device)
                    best = min(measure.seconds(call, device) for _ in range(options.rounds))
                    lines.append(
                        f"| {workload} | {name} | {'plug-in' if shares else 'stock'} | {best:.3f} "
                        f"| {peak / 2**30:.1f} | {check:.5g} |"
                    )
                    print(lines[-1], flush=True)
            del engine, calls, call
            gc.collect()
            torch.cuda.empty_cache()
    print(f"\n{shape.name} on one {torch.cuda.get_device_name(device)}\n")
    print("| Workload | Call | Engine | Seconds | Peak GiB | Check |", "|---" * 6 + "|", sep="\n")
    print(*sorted(lines), sep="\n")


if __name__ == "__main__":
    main()
