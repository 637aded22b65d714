"""Every setting of a run. The command's flags and the TOML keys are made from these fields."""

# ruff: noqa: RUF009  # `setting` returns a dataclass field

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal

from policyhead import Objective
from policyhead._loss.objective import Reduction
from policyhead._train import objective as losses
from policyhead._train.errors import TrainError
from policyhead._train.fields import checked, setting

Prompts = str | os.PathLike[str] | Sequence[Any]

# A setting that is not at its default does nothing unless the one after it is set too.
_NEEDS = {
    "kl_coef": "reference",
    "kl_estimator": "reference",
    "reference_tau": "reference",
    "reference_every": "reference_tau",
    "lora_alpha": "lora_rank",
    "lora_modules": "lora_rank",
    "eval_every": "eval_prompts",
    "eval_on_start": "eval_prompts",
}
_EXCLUSIVE = (
    ("reduction", "denominator"),
    ("warmup_steps", "warmup_ratio"),
    ("resume", "overwrite"),
)


@dataclass(frozen=True, kw_only=True)
class Config:
    """What to train, on what, and how. `policyhead train --help` describes every field.

    A step samples `batch_size` completions, scores them, and makes `epochs * mini_batches`
    optimizer updates. From Python, `prompts` and `eval_prompts` may also be lists of rows,
    `reward` a function, and `objective` an `Objective`.

    Raises:
        TrainError: a value has the wrong type or range, or two values contradict each other.
    """

    # The task
    model: str | os.PathLike[str] = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "a causal language model's name on the Hugging Face Hub, or its folder",
    )
    prompts: Prompts = setting(
        MISSING, "a JSON Lines, JSON, CSV or Parquet file with a `prompt` column", metavar="FILE"
    )
    reward: str | Callable[..., Any] = setting(
        MISSING,
        "gets `prompts`, `completions` and the other columns; returns a number per completion",
        metavar="FILE.py:FUNCTION",
    )
    output_dir: str | os.PathLike[str] = setting(
        "policyhead-run", "where metrics, checkpoints and final/ go", metavar="FOLDER"
    )
    steps: int = setting(100, "rounds of sampling, scoring and updating", at_least=1)
    seed: int = setting(0, "decides the order of prompts, the samples and LoRA's start", at_least=0)

    # Sampling
    batch_size: int = setting(16, "completions per step, over all devices", at_least=2)
    group_size: int = setting(8, "completions per prompt", at_least=2)
    max_completion_length: int = setting(
        256, "tokens per completion at most; also what Dr. GRPO divides by", at_least=1
    )
    temperature: float = setting(1.0, "for sampling and for the loss alike", above=0)
    sample_batch_size: int = setting(64, "completions that a device samples at once", at_least=1)

    # The loss
    objective: str | Objective = setting(
        "dapo", f"{', '.join(losses.PRESETS)}, or FILE.py:NAME for your own", metavar="NAME"
    )
    objective_options: Mapping[str, Any] = setting(
        {}, "the objective's parameters, such as clip_high=0.3", metavar="NAME=VALUE"
    )
    advantage_scale: Literal["group", "batch", "none"] = setting(
        "group", "whose standard deviation divides the advantages"
    )
    reduction: Reduction | None = setting(None, "replaces the objective's own reduction")
    denominator: float | None = setting(
        None, "divides an update's summed token losses, in place of a reduction", above=0
    )
    old_logp: Literal["policy", "sampler"] = setting(
        "policy", "the ratio's old log-probabilities: recomputed, or as the sampler gave them"
    )
    sampler_correction: float | None = setting(
        None,
        "truncated importance sampling: weigh tokens by old / sampler probability, up to CAP",
        metavar="CAP",
        at_least=1,
    )
    reference: bool = setting(False, "keep the starting model as a reference, and report the KL")
    kl_coef: float = setting(0.0, "weight of the KL from the reference", at_least=0)
    kl_estimator: str = setting(
        "k3", "k1, k2, k3 or abs; a + after it takes k2's gradient", metavar="NAME"
    )
    reference_tau: float = setting(
        0.0, "Polyak update: the reference moves this share of the way to the policy",
        at_least=0, at_most=1,
    )  # fmt: skip
    reference_every: int = setting(1, "steps between Polyak updates", at_least=1)

    # The update
    epochs: int = setting(1, "passes over a step's completions", at_least=1)
    mini_batches: int = setting(1, "optimizer updates per pass", at_least=1)
    micro_batch_size: int | None = setting(
        None,
        "completions per forward pass on a device, over which gradients accumulate "
        "(default: 8, or as many as fit pack_length)",
        at_least=1,
    )
    pack_length: int | None = setting(
        None, "pack each micro-batch into one row of at most this many tokens", at_least=1
    )
    learning_rate: float = setting(1e-6, "AdamW's peak learning rate", at_least=0)
    lr_schedule: Literal["constant", "linear", "cosine", "polynomial", "inverse_sqrt"] = setting(
        "constant", "how the learning rate falls after warm-up"
    )
    warmup_steps: int = setting(0, "steps over which the learning rate rises from 0", at_least=0)
    warmup_ratio: float = setting(0.0, "the same, as a share of steps", at_least=0, at_most=1)
    weight_decay: float = setting(0.0, "AdamW's decay", at_least=0)
    decay_biases_and_norms: bool = setting(True, "whether biases and norms decay too")
    fused_adamw: bool = setting(False, "use PyTorch's fused AdamW kernel")
    max_grad_norm: float = setting(1.0, "clip the gradient to this norm; 0 does not", at_least=0)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "of the matmuls; trained weights stay float32. auto follows `accelerate launch`, and "
        "without it takes bfloat16 on a GPU that has it",
    )
    lora_rank: int | None = setting(None, "train a LoRA adapter of this rank", at_least=1)
    lora_alpha: float | None = setting(None, "LoRA's alpha (default: the rank)", above=0)
    lora_modules: tuple[str, ...] = setting(
        (), "the layers that get adapters (default: every linear one but the head)", metavar="NAME"
    )

    # What a run leaves behind
    eval_prompts: Prompts | None = setting(
        None, "prompts to score, with one completion each, after the last step", metavar="FILE"
    )
    eval_every: int = setting(0, "also score them every so many steps", at_least=0)
    eval_on_start: bool = setting(False, "also score them before the first step")
    log_entropy: bool = setting(False, "report the policy's entropy")
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), "where metrics go besides metrics.jsonl"
    )
    checkpoint_every: int = setting(
        50, "steps between checkpoints; at 0, only the end and Ctrl-C save", at_least=0
    )
    keep_checkpoints: int = setting(2, "how many of the newest to keep; 0 keeps all", at_least=0)
    resume: bool = setting(False, "go on from the output folder's newest checkpoint")
    overwrite: bool = setting(False, "delete the run that the output folder holds")
    push_to_hub: str | None = setting(
        None, "upload final/ to this Hub repository, which is private if new", metavar="USER/NAME"
    )

    def __post_init__(self) -> None:
        changed = set()
        for field in fields(self):
            value = checked(field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if value != field.default:
                changed.add(field.name)
        for name, needed in _NEEDS.items():
            if name in changed and needed not in changed:
                raise TrainError(f"{name} needs {needed}: add {flag(needed)}, or leave {name} out")
        for first, second in _EXCLUSIVE:
            if {first, second} <= changed:
                raise TrainError(f"{first} and {second} contradict each other; give only one")
        self._check_sizes()
        if self.old_logp == "sampler" and self.sampler_correction is not None:
            raise TrainError(
                "old_logp = sampler leaves no gap for sampler_correction to correct; give only one"
            )
        if not losses.is_in_a_file(self.objective):  # whose code waits until the run starts
            losses.build(self)

    def _check_sizes(self) -> None:
        if self.batch_size % self.group_size:
            raise TrainError(
                f"batch_size ({self.batch_size}) counts completions, so it must be a multiple of "
                f"group_size ({self.group_size})"
            )
        if self.mini_batches > self.batch_size:
            raise TrainError(
                f"mini_batches ({self.mini_batches}) is more than the batch_size "
                f"({self.batch_size}) completions that they share"
            )
        if self.pack_length is not None and self.pack_length < self.max_completion_length:
            raise TrainError(
                f"pack_length ({self.pack_length}) must hold a prompt and max_completion_length "
                f"({self.max_completion_length}) tokens"
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
