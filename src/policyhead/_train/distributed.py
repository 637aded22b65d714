"""The processes of a run, and what differs between DDP, FSDP2 and DeepSpeed."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import gather_object, patch_environment
from torch import Tensor, nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from policyhead._hf.parallel import reshard, whole_shape
from policyhead._train.config import Config
from policyhead._train.errors import TrainError
from policyhead._train.folder import REPLICATED

T = TypeVar("T")
_PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
_BY_MICRO_BATCH_SIZE = "policyhead accumulates by itself: set it to 1, and use micro_batch_size"


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def _precision(dtype: str) -> str | None:
    """None leaves it to Accelerate's config."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if dtype != "auto":
        if launched not in ("no", _PRECISIONS[dtype]):  # it says "no" also if nobody chose
            raise TrainError(f"dtype is {dtype}, but Accelerate's mixed_precision is {launched}")
        return _PRECISIONS[dtype]
    if "ACCELERATE_MIXED_PRECISION" in os.environ or _is_on("ACCELERATE_USE_CPU"):
        return None
    has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if has_bf16 else "no"


def _accelerator(config: Config) -> Any:
    # Its state is process-wide, and would refuse a second run with another dtype.
    AcceleratorState._reset_state()
    has_device = torch.accelerator.current_accelerator(check_available=True) is not None
    return Accelerator(
        mixed_precision=_precision(config.dtype),
        # The others wait while one rank runs a slow reward or uploads. NCCL allows 10 minutes.
        kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(hours=12))],
        # Without this, processes on the CPU would each train alone.
        cpu=not (has_device or _is_on("ACCELERATE_USE_DEEPSPEED")),
    )


class Distributed:
    """This process and the others, if there are any."""

    def __init__(self, config: Config) -> None:
        self.accelerator = accelerator = _accelerator(config)
        self.device: torch.device = accelerator.device
        self.rank: int = accelerator.process_index
        self.size: int = accelerator.num_processes
        self.group = dist.group.WORLD if self.size > 1 else None
        self.is_fsdp: bool = accelerator.is_fsdp2
        self.deepspeed = accelerator.state.deepspeed_plugin
        self.dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(
            accelerator.mixed_precision, torch.float32
        )
        self._check_launch()
        if self.deepspeed:
            self._fill_deepspeed(config)
        self.is_zero3: bool = bool(self.deepspeed) and self.deepspeed.zero_stage == 3

    def _check_launch(self) -> None:
        accelerator = self.accelerator
        if int(os.environ.get("WORLD_SIZE", 1)) > self.size:
            raise TrainError("several processes were launched, but Accelerate could not join them")
        if _is_on("ACCELERATE_USE_FSDP") and not self.is_fsdp:
            raise TrainError("FSDP needs `fsdp_version: 2` in Accelerate's config, and GPUs")
        if (split := accelerator.parallelism_config) and split.non_data_parallel_size > 1:
            raise TrainError("tensor, context and sequence parallelism are not supported")
        if self.dtype == torch.float16 and not (accelerator.native_amp or self.deepspeed):
            raise TrainError("dtype float16 needs a GPU; use float32 or bfloat16")
        if accelerator.gradient_accumulation_steps != 1:
            raise TrainError(f"Accelerate has gradient_accumulation_steps; {_BY_MICRO_BATCH_SIZE}")

    def _fill_deepspeed(self, config: Config) -> None:
        settings = self.deepspeed.deepspeed_config
        if theirs := {"optimizer", "scheduler"} & settings.keys():
            raise TrainError(
                f"remove {min(theirs)} from DeepSpeed's config; policyhead brings its own"
            )
        # DeepSpeed would divide each loss by this number, and ours are already weighted.
        if settings["gradient_accumulation_steps"] not in (1, "auto"):
            raise TrainError(f"DeepSpeed has gradient_accumulation_steps; {_BY_MICRO_BATCH_SIZE}")
        if (clip := settings.get("gradient_clipping", "auto")) not in (
            "auto",
            config.max_grad_norm,
        ):
            raise TrainError(
                f"max_grad_norm is {config.max_grad_norm}, but DeepSpeed's gradient_clipping is "
                f"{clip}; set that to auto"
            )
        if config.dtype != "auto" and self.dtype != getattr(torch, config.dtype):
            raise TrainError(f"dtype is {config.dtype}, but DeepSpeed's config has {self.dtype}")
        zero = settings["zero_optimization"]
        if config.reference and zero.get("offload_param", {}).get("device") == "nvme":
            raise TrainError("reference cannot go with parameters offloaded to NVMe; use cpu")
        zero["stage3_gather_16bit_weights_on_model_save"] = True
        settings.update(
            gradient_accumulation_steps=1,
            gradient_clipping=config.max_grad_norm,
            train_micro_batch_size_per_gpu=1,  # these two only feed its throughput report
            train_batch_size=self.size,
        )

    @contextlib.contextmanager
    def loading_whole(self) -> Iterator[None]:
        """Under ZeRO-3 and FSDP, `from_pretrained` may otherwise give a rank only some weights."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch_environment(fsdp_cpu_ram_efficient_loading="false"))
            if self.deepspeed:
                # Accelerate's `zero3_init_context_manager` leaves transformers' own switch on.
                unset_hf_deepspeed_config()
                stack.callback(self.deepspeed.set_deepspeed_weakref)
            yield

    def prepare(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        if model.config.get_text_config() is not model.config:  # text leaves a vision tower unused
            self.accelerator.ddp_handler = DistributedDataParallelKwargs(
                find_unused_parameters=True
            )
        return self.accelerator.prepare(model, optimizer)

    @property
    def layout(self) -> str:
        """How the optimizer's state is spread. A checkpoint fits only its own layout."""
        if self.deepspeed:
            return f"ZeRO-{self.deepspeed.zero_stage} on {self.size}"
        return f"FSDP2 on {self.size}" if self.is_fsdp else REPLICATED

    @property
    def shards_weights(self) -> bool:
        """If so, every forward pass is a collective."""
        return self.is_fsdp or self.is_zero3

    def share_of(self, numbers: range) -> range:
        """This rank's part of them. The last ranks may get fewer, or none."""
        size = math.ceil(len(numbers) / self.size)
        return numbers[self.rank * size : (self.rank + 1) * size]

    def gather(self, value: T) -> list[T]:
        return [value] if self.group is None else gather_object([value])

    def on_all(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one rank raises a TrainError, all do, so that none waits."""
        result: Any = None
        try:
            result = work()
        except TrainError as error:
            self.gather((str(error), None))
            raise
        outcomes: list[tuple[str, T]] = self.gather(("", result))
        for message, _ in outcomes:
            if message:
                raise TrainError(message)
        return [result for _, result in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Runs on rank 0 alone. The others wait, and get its result."""
        results: list[Any] = self.on_all(work if self.rank == 0 else lambda: None)
        return results[0]

    def unwrapped(self, model: nn.Module) -> Any:
        return self.accelerator.unwrap_model(model, keep_torch_compile=False)

    def shards(self, model: Any) -> dict[str, Tensor]:
        """This rank's part of each trained weight. Writing to it changes the next forward."""
        reshard(model)
        if self.is_zero3:
            model.optimizer.empty_partition_cache()  # the engine's own also collects garbage
        named = self.unwrapped(model).named_parameters()
        return {name: _local(weight) for name, weight in named if weight.requires_grad}


def _local(weight: Any) -> Tensor:
    weight = getattr(weight, "ds_tensor", weight).detach()
    return weight.to_local() if hasattr(weight, "to_local") else weight


def axes(weight: Any) -> int:
    return len(whole_shape(weight))
