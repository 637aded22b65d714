"""Loads the policy with its adapter, and the teacher, and saves the policy."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn

from policyhead._hf import recomputation
from policyhead._train import quantized
from policyhead._train.config import Config
from policyhead._train.distributed import Distributed, axes
from policyhead._train.errors import TrainError, note, reason

_PROCESSOR_FILES = "*processor_config.json"


class Pretrained:
    """A model on the Hub or in a folder. Its weights wait until `load` is called."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = name = os.path.expanduser(name)
        if os.path.isabs(name) and not os.path.isdir(name):
            raise TrainError(f"cannot load the model {name}: there is no folder of that name")
        if os.path.exists(os.path.join(name, "adapter_config.json")):
            raise TrainError(f"{name} is an adapter; merge it into its base model, or use --resume")
        with self._loading():
            self._config = config = transformers.AutoConfig.from_pretrained(name)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        text_config = config.get_text_config()
        self.context: int | None = getattr(text_config, "max_position_embeddings", None)
        self.vocab_size: int | None = getattr(text_config, "vocab_size", None)
        self.quantization: Any = getattr(config, "quantization_config", None)  # as it was saved
        self._has_towers = text_config is not config
        self._rescale_every = getattr(config, "rescale_every", 0)
        self.tower_layers: list[str] = []  # the linear ones that `load` has frozen
        self._processor_files: dict[str, bytes] = {}

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the Hub, safetensors and tokenizers each raise their own
            raise TrainError(f"cannot load the model {self.name}: {reason(error)}") from error

    def load(self, dtype: torch.dtype, *, frozen_towers: bool, **options: Any) -> Any:
        """With `frozen_towers`, a model that also sees images is loaded whole, as its own class.

        `AutoModelForCausalLM` leaves the vision tower of Qwen3.5 out, and renames the weights.
        """
        sees = type(self._config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_whole = frozen_towers and self._has_towers and sees
        loader = "AutoModelForImageTextToText" if is_whole else "AutoModelForCausalLM"
        with self._loading():
            model = getattr(transformers, loader).from_pretrained(self.name, dtype=dtype, **options)
            if self._has_towers:
                folder = self.name
                if not os.path.isdir(folder):
                    folder = huggingface_hub.snapshot_download(
                        folder, allow_patterns=_PROCESSOR_FILES
                    )
                files = Path(folder).glob(_PROCESSOR_FILES)
                self._processor_files = {file.name: file.read_bytes() for file in files}
        if is_whole:
            parts = model.get_decoder(), model.get_output_embeddings()
            trained = {weight for part in parts for weight in part.parameters()}
            for weight in model.parameters():
                weight.requires_grad_(weight in trained and weight.is_floating_point())
            self.tower_layers = [
                path
                for path, module in model.named_modules()
                if isinstance(module, nn.Linear) and module.weight not in trained
            ]
        if self._rescale_every:  # in eval mode, RWKV would divide its weights in place
            model.config.rescale_every = 0
        return model

    def save(self, model: Any, path: Path, weights: dict[str, Any] | None) -> None:
        """Writes the trained model, or its adapter, with all that it came with."""
        base = model.get_base_model() if hasattr(model, "peft_config") else model
        # transformers loads a recipe such as a temperature without do_sample, but some of its
        # releases then refuse to save it. So it is written apart, as it came.
        recipe, base.generation_config = base.generation_config, transformers.GenerationConfig()
        if self._rescale_every:
            base.config.rescale_every = self._rescale_every
        try:
            model.save_pretrained(path, state_dict=weights)
        finally:
            base.generation_config = recipe
            if self._rescale_every:
                base.config.rescale_every = 0
        if base is model:
            recipe.to_json_file(path / "generation_config.json", keys_to_pop=["compile_config"])
        self.tokenizer.save_pretrained(path)
        for name, content in self._processor_files.items():
            (path / name).write_bytes(content)


def policy(source: Pretrained, config: Config, ranks: Distributed, frozen_towers: bool) -> Any:
    transformers.set_seed(config.seed % 2**32)
    # Updates are smaller than a 16-bit weight's last digit, so only frozen weights are 16-bit.
    is_narrow = ranks.deepspeed or (config.lora_rank and not ranks.is_fsdp)
    options = quantized.loading_options(source.quantization, config, ranks)
    dtype = ranks.dtype if is_narrow else torch.float32
    model = source.load(dtype, frozen_towers=frozen_towers, **options)
    try:
        if options:
            quantized.prepare(model, dtype)
        if config.load_in_4bit and _expert_stacks(model):
            raise ValueError("load_in_4bit cannot shrink routed experts, which are most of it")
        if config.activation_checkpointing and not recomputation.can_recompute(model):
            raise ValueError("it has no layers that activation_checkpointing could run again")
        return _with_lora(model, config, source.tower_layers) if config.lora_rank else model
    except (ValueError, RuntimeError) as error:
        raise TrainError(f"cannot train {config.model}: {reason(error)}") from error


def teacher(source: Pretrained, student: Pretrained, ranks: Distributed) -> Any:
    """Every rank holds all of it, in the dtype of the matmuls."""
    ours, theirs = student.tokenizer.get_vocab(), source.tokenizer.get_vocab()
    # A model that was tuned from another often adds or renames a few special tokens.
    if sum(theirs.get(token) != number for token, number in ours.items()) > len(ours) / 100:
        raise TrainError(
            f"the teacher {source.name} has another tokenizer than {student.name}, so an id means "
            "another token to it"
        )
    size, own_size = student.vocab_size or 0, source.vocab_size or 0
    if size != own_size and not (size < own_size and len(theirs) <= max(size, len(ours))):
        raise TrainError(
            f"the teacher {source.name} predicts {own_size} ids, but {student.name} predicts {size}"
        )
    with ranks.loading_whole():
        model = source.load(ranks.dtype, frozen_towers=False)
        if size < own_size:  # the larger models of a family pad their vocabulary further
            model.resize_token_embeddings(size)
    return model.requires_grad_(False).eval().to(ranks.device)


def _expert_stacks(model: Any) -> list[str]:
    """Routed experts are not layers: each of their weights stacks the matrices of all experts."""
    return [name for name, x in model.named_parameters() if axes(x) == 3 and "experts" in name]


def _with_lora(model: Any, config: Config, frozen: list[str]) -> Any:
    import peft

    def is_named(path: str, name: str) -> bool:
        return f".{path}".endswith(f".{name}")

    stacks = _expert_stacks(model)
    layers, experts = [], []
    for name in config.lora_modules:
        found = [path for path in stacks if is_named(path.rpartition(".")[0], name)]
        if not found and any(is_named(path, name) for path, _ in model.named_modules()):
            layers.append(name)
        elif found := found or [path for path in stacks if is_named(path, name)]:
            experts += found
        else:  # PEFT objects only if it finds none of the names
            raise ValueError(f"lora_modules names {name}, but the model has no such layer")
    adapter = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.lora_rank,
        lora_alpha=config.lora_alpha or config.lora_rank,
        target_modules=layers if config.lora_modules else "all-linear",
        target_parameters=experts or None,
        exclude_modules=frozen or None,
    )
    model = peft.get_peft_model(model, adapter)
    if stacks and not (config.lora_modules or model.peft_config["default"].target_parameters):
        note("the routed experts get no adapter; to train them, name `experts` in lora_modules")
    return model
