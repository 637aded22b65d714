"""Loads the model and its tokenizer."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers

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
