"""Every setting of a run, and the checks that they agree with one another.

The command's flags and the TOML keys are made from the fields of `Config`.
"""

# ruff: noqa: RUF009  # `setting` returns a dataclass field

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal

from policyhead import Objective
from policyhead._loss.objective import Reduction
from policyhead._train import user_code
from policyhead._train.errors import TrainError
from policyhead._train.objective import Recipe, build
from policyhead._train.values import checked

Prompts = str | os.PathLike[str] | Sequence[Any]
RewardSpec = str | Callable[..., Any]

MAX_REWARD = 1e30  # and the largest weight of one, so that advantages stay finite
MAX_TOP_K = 1024  # the update holds this many ids for every sampled token

# A setting that is not at its default does nothing unless the one after it is set too.
_NEEDS = {
    "kl_coef": "reference",
    "kl_estimator": "reference",
    "kl_options": "reference",
    "reference_tau": "reference",
    "reference_every": "reference_tau",
    "teacher_coef": "teacher",
    "teacher_options": "teacher_coef",
    "lora_alpha": "lora_rank",
    "lora_modules": "lora_rank",
    "load_in_4bit": "lora_rank",
    "eval_every": "eval_prompts",
    "eval_on_start": "eval_prompts",
    "eval_dataset_config": "eval_prompts",
}
_EXCLUSIVE = (
    ("reduction", "denominator"),
    ("warmup_steps", "warmup_ratio"),
    ("resume", "overwrite"),
)


def setting(default: Any, summary: str, *, metavar: str | None = None, **bounds: float) -> Any:
    """A config field. `bounds` are `above`, `at_least` and `at_most`."""
    metadata = {"summary": summary, "metavar": metavar, "bounds": bounds}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Config:
    """What to train, on what, and how. `policyhead train --help` describes every field.

    A step samples `batch_size` completions, scores them, and makes `epochs * mini_batches`
    optimizer updates. From Python, `prompts` and `eval_prompts` may also be a list of rows or
    a `datasets.Dataset`, `reward` a function or a list of them, and `objective` an `Objective`.
    An objective that needs no reward, such as `distill`, takes `reward=[]`.

    Raises:
        TrainError: a value has the wrong type or range, or two values contradict each other.
    """

    # The task
    model: str | os.PathLike[str] = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "a causal language model's name on the Hugging Face Hub, or its folder",
    )
    prompts: Prompts = setting(
        MISSING,
        "a JSON Lines, JSON, CSV, Parquet or Arrow file; a folder or a quoted glob of them; or a "
        "dataset's name on the Hub",
        metavar="FILE",
    )
    reward: RewardSpec | tuple[RewardSpec, ...] | list[RewardSpec] = setting(
        MISSING,
        "gets `prompts`, `completions` and the other columns; returns a number per completion. "
        "MODULE:FUNCTION works too. Repeat it for several",
        metavar="FILE.py:FUNCTION",
    )
    output_dir: str | os.PathLike[str] = setting(
        "policyhead-run", "where metrics, checkpoints and final/ go", metavar="FOLDER"
    )
    steps: int = setting(100, "rounds of sampling, scoring and updating", at_least=1)
    seed: int = setting(0, "decides the order of prompts, the samples and LoRA's start", at_least=0)

    # Prompts
    dataset_config: str | None = setting(
        None, "which config of a dataset on the Hub or in a folder", metavar="NAME"
    )
    split: str | None = setting(None, "which of its splits (default: train)", metavar="NAME")
    prompt_column: str | None = setting(
        None,
        "the column that holds the prompt (default: prompt, messages, conversations, question, "
        "problem or instruction)",
        metavar="NAME",
    )
    text_prompts: Literal["auto", "chat", "raw"] = setting(
        "auto",
        "whether text becomes a user's message, or goes to the model as it is. auto makes it a "
        "message if the model has a chat template, unless its column is called prompt",
    )
    system_prompt: str | None = setting(None, "starts every conversation", metavar="TEXT")
    chat_template_kwargs: Mapping[str, Any] = setting(
        {}, "the chat template's arguments, such as enable_thinking=false", metavar="NAME=VALUE"
    )
    max_prompt_length: int | None = setting(
        None, "tokens per prompt at most (default: as the model's context allows)", at_least=1
    )
    skip_overlong_prompts: bool = setting(False, "skip and count longer prompts, and do not stop")

    # Rewards
    reward_weights: tuple[float, ...] = setting((), "one for each reward (default: 1 each)")
    reward_timeout: float | None = setting(
        None,
        "abandon a call of a reward after this long, and call it for each group apart; a group "
        "that takes as long alone is left unscored",
        metavar="SECONDS",
        above=0,
        at_most=1e6,
    )
    keep_special_tokens: bool = setting(
        False, "leave special tokens, as <think> is in some models, in the text that rewards get"
    )

    # Sampling
    batch_size: int = setting(16, "completions per step, over all devices", at_least=2, at_most=1e6)
    group_size: int = setting(8, "completions per prompt", at_least=2)
    max_completion_length: int = setting(
        256, "tokens per completion at most; also what Dr. GRPO divides by", at_least=1
    )
    # Below this bound, the logits overflow when they are divided by it.
    temperature: float = setting(1.0, "for sampling and for the loss alike", at_least=1e-30)
    top_k: int | None = setting(
        None, "sample from only this many of the likeliest tokens", at_least=2, at_most=MAX_TOP_K
    )
    top_p: float | None = setting(
        None,
        f"sample from the fewest tokens that hold this share of the probability, and from at most "
        f"{MAX_TOP_K}",
        above=0,
        at_most=1,
    )
    sample_batch_size: int | None = setting(
        None, "completions that a device samples at once; by default, as many as fit", at_least=1
    )

    # The loss
    objective: str | Objective = setting(
        "dapo", f"{', '.join(user_code.PRESETS)}, or FILE.py:NAME for your own", metavar="NAME"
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
    mask_truncated: bool = setting(
        False, "leave completions that reach max_completion_length out of the loss"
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
    kl_options: Mapping[str, Any] = setting(
        {}, "with_kl's other parameters, such as ratio=token or max_gap=20", metavar="NAME=VALUE"
    )
    reference_tau: float = setting(
        0.0, "Polyak update: the reference moves this share of the way to the policy",
        at_least=0, at_most=1,
    )  # fmt: skip
    reference_every: int = setting(1, "steps between Polyak updates", at_least=1)
    teacher: str | os.PathLike[str] | None = setting(
        None,
        "a second model with the same vocabulary, for `--objective distill` or teacher_coef",
        metavar="MODEL",
    )
    teacher_coef: float | None = setting(
        None, "weight of the exact divergence from the teacher, added to the objective", at_least=0
    )
    teacher_options: Mapping[str, Any] = setting(
        {}, "with_teacher's other parameters, such as kind=jsd beta=0.1", metavar="NAME=VALUE"
    )

    # The update
    epochs: int = setting(1, "passes over a step's completions", at_least=1)
    mini_batches: int = setting(1, "optimizer updates per pass", at_least=1)
    micro_batch_size: int | None = setting(
        None,
        "bounds the memory: a forward pass holds at most the tokens of this many of the longest "
        "rollouts (default: as many as fit)",
        at_least=1,
    )
    pack_length: int | None = setting(
        None, "the same bound, as a number of tokens; a longer rollout runs alone", at_least=1
    )
    activation_checkpointing: bool = setting(
        False, "save memory by running every layer but the last again in the backward"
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
        (),
        "the layers that get adapters; `experts` names routed experts (default: every linear layer "
        "but the head)",
        metavar="NAME",
    )
    load_in_4bit: bool = setting(
        False, "under LoRA, keep the frozen linear layers in 4 bits (QLoRA); needs bitsandbytes"
    )

    # What a run leaves behind
    eval_prompts: Prompts | None = setting(
        None, "prompts to score, with one completion each, after the last step", metavar="FILE"
    )
    eval_dataset_config: str | None = setting(
        None, "as dataset_config, for eval_prompts", metavar="NAME"
    )
    eval_split: str | None = setting(
        None,
        "the split of eval_prompts (default: test); without those, a split of prompts",
        metavar="NAME",
    )
    eval_every: int = setting(0, "also score them every so many steps", at_least=0)
    eval_on_start: bool = setting(False, "also score them before the first step")
    log_entropy: bool = setting(False, "report the policy's entropy")
    log_samples: int = setting(
        16, "how many completions of a step or an evaluation go to samples/", at_least=0
    )
    log_samples_every: int = setting(
        10, "steps between samples, besides the first and the last", at_least=1
    )
    log_with: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), "where metrics go besides metrics.jsonl"
    )
    checkpoint_every: int = setting(
        50, "steps between checkpoints; at 0, only the end and Ctrl-C save", at_least=0
    )
    keep_checkpoints: int = setting(2, "how many of the newest to keep; 0 keeps all", at_least=0)
    export_every: int = setting(
        0, "steps between models that are saved as final/ is, in export-N/", at_least=0
    )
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
            if value != default_of(field):
                changed.add(field.name)
        if self.eval_split:
            changed.add("eval_prompts")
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
        if self.text_prompts == "raw" and (self.system_prompt or self.chat_template_kwargs):
            raise TrainError(
                "text_prompts = raw uses no chat template, so it takes no system_prompt or "
                "chat_template_kwargs"
            )
        if not user_code.is_users_code(self.objective):  # which must not run until the run starts
            objective_of(self, user_code.Loader())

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
        if any(abs(weight) > MAX_REWARD for weight in self.reward_weights):
            raise TrainError(f"reward_weights must lie between -{MAX_REWARD:g} and {MAX_REWARD:g}")
        if len(self.reward_weights) not in (0, len(rewards_of(self))):
            raise TrainError(
                f"reward_weights has {len(self.reward_weights)} values, but there are "
                f"{len(rewards_of(self))} rewards; give one for each"
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def default_of(field: "dataclasses.Field[Any]") -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def rewards_of(config: Config) -> Sequence[RewardSpec]:
    return config.reward if isinstance(config.reward, tuple | list) else [config.reward]


def objective_of(config: Config, load: user_code.Loader) -> Objective:
    recipe = Recipe(*(getattr(config, name) for name in Recipe._fields))
    return build(recipe, load, has_rewards=bool(rewards_of(config)))
