"""A frozen model in 4 bits below a LoRA adapter, through bitsandbytes."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from policyhead._train.config import Config
from policyhead._train.distributed import Distributed
from policyhead._train.errors import TrainError


def loading_options(
    saved: Mapping[str, Any] | None, config: Config, ranks: Distributed
) -> dict[str, Any]:
    """What `from_pretrained` needs for a model that is, or is to be, in bitsandbytes' formats.

    `saved` is the quantization that the model's own config states. transformers lets it win.
    """
    is_saved_so = saved is not None and saved.get("quant_method") == "bitsandbytes"
    if not (config.load_in_4bit or is_saved_so):
        return {}
    if config.load_in_4bit and saved and not saved.get("load_in_4bit"):
        raise TrainError(f"{config.model} is quantized in another way; leave load_in_4bit out")
    if not config.lora_rank:  # only the norms and the embeddings would learn
        raise TrainError(
            f"{config.model} is quantized, so only an adapter can learn; add --lora-rank"
        )
    if ranks.is_fsdp or ranks.deepspeed:
        raise TrainError(
            "a model in 4 or 8 bits trains on one device or under DDP, not FSDP or DeepSpeed"
        )
    options: dict[str, Any] = {"device_map": {"": ranks.device}}  # such a model cannot be moved
    if not is_saved_so:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
        )
    return options


def prepare(model: Any, dtype: torch.dtype) -> None:
    """Has the 4-bit layers multiply in `dtype`, whatever they were saved with."""
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.compute_dtype = dtype
