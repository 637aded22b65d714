"""A compact GRPO trainer. `train` needs the `train` extra; `Config` does not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from policyhead._train import inputs
from policyhead._train.config import Config
from policyhead._train.errors import TrainError

__all__ = ["Config", "Result", "TrainError", "train"]


@dataclass(frozen=True)
class Result:
    """What a finished run leaves.

    Attributes:
        model_dir: the trained model, or its LoRA adapter, and the tokenizer.
        metrics: the rows of `metrics.jsonl`, those from before a resume included.
    """

    model_dir: Path
    metrics: Sequence[Mapping[str, Any]]


def train(config: Config) -> Result:
    """Do what `policyhead train` does. Under `accelerate launch`, call it in every process.

    It seeds the global random generators, and resets Accelerate's process-wide settings.

    Raises:
        TrainError: for a bad file, folder, model or reward.
        KeyboardInterrupt: on Ctrl-C, SIGTERM or SIGHUP, once a checkpoint is saved.
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a Config, got {type(config).__name__}")
    checked = inputs.read(config)
    from policyhead._train import loop  # takes seconds, so it waits for the checks

    try:
        return Result(checked.out.final, loop.run(checked))
    except torch.OutOfMemoryError as error:
        raise TrainError(
            "the device is out of memory; lower micro_batch_size, pack_length or "
            "sample_batch_size, add activation_checkpointing, or train an adapter with lora_rank"
        ) from error
