"""Loads the model and its tokenizer, and builds the optimizer."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

import policyhead as ph
from policyhead._train.config import Config
from policyhead._train.devices import Devices
from policyhead._train.errors import TrainError, one_line


def _pretrained(loader: Any, config: Config, **options: Any) -> Any:
    name = os.path.expanduser(config.model)
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise TrainError(f"model: there is no folder {name}")
    if Path(name, "adapter_config.json").exists():
        raise TrainError(f"{name} is an adapter; merge it into its base model, or use --resume")
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:  # the Hub, safetensors and tokenizers each raise their own
        raise TrainError(f"cannot load the model {name}: {one_line(error)}") from error


def load_text_side(config: Config) -> tuple[Any, int | None]:
    """The tokenizer, and the most tokens that the model takes."""
    text_config = _pretrained(transformers.AutoConfig, config).get_text_config()
    limit = getattr(text_config, "max_position_embeddings", None)
    return _pretrained(transformers.AutoTokenizer, config), limit


def _with_lora(model: Any, config: Config) -> Any:
    import peft

    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or config.lora_rank,
        target_modules=list(config.lora_modules) or "all-linear",
    )
    names = ["." + name for name, _ in model.named_modules()]
    for wanted in config.lora_modules:  # PEFT objects only if it finds none of them
        if not any(name.endswith("." + wanted) for name in names):
            raise ValueError(f"lora_modules names {wanted}, but the model has no such layer")
    return peft.get_peft_model(model, adapter)


def load(config: Config, devices: Devices) -> Any:
    transformers.set_seed(config.seed % 2**32)
    # Updates are smaller than a 16-bit weight's last digit, so only frozen weights are 16-bit.
    is_narrow = devices.deepspeed or (config.lora_rank and not devices.is_fsdp)
    dtype = devices.dtype if is_narrow else torch.float32
    model = _pretrained(transformers.AutoModelForCausalLM, config, dtype=dtype)
    try:
        if config.lora_rank:
            model = _with_lora(model, config)
        ph.patch(model)
    except ValueError as error:
        raise TrainError(f"cannot train {config.model}: {one_line(error)}") from error
    return model


def optimizer_for(model: nn.Module, config: Config) -> torch.optim.AdamW:
    decays: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for weight in model.parameters():
        if weight.requires_grad:
            is_matrix = len(getattr(weight, "ds_shape", weight.shape)) > 1  # ZeRO-3 empties it
            decays[is_matrix or config.decay_biases_and_norms].append(weight)
    groups = [
        {"params": weights, "weight_decay": config.weight_decay * decay}
        for decay, weights in decays.items()
        if weights
    ]
    return torch.optim.AdamW(groups, lr=config.learning_rate, fused=config.fused_adamw or None)


def learning_rates(config: Config) -> list[float]:
    """One for each optimizer update of the run, so that a schedule has no state to save."""
    per_step = config.epochs * config.mini_batches
    updates = config.steps * per_step
    warmup = config.warmup_steps * per_step or math.ceil(round(config.warmup_ratio * updates, 9))
    name: str = config.lr_schedule
    options = {}
    if name == "constant" or warmup >= updates:  # its plain "constant" ignores the warm-up
        name = "constant_with_warmup"
    if name == "polynomial":
        options = {"lr_end": 0.0, "power": 2.0}  # at its default power it is linear
    unit = torch.optim.SGD([torch.zeros(())], lr=1.0)
    (factor,) = transformers.get_scheduler(name, unit, warmup, updates, options).lr_lambdas
    return [config.learning_rate * factor(update) for update in range(updates)]
