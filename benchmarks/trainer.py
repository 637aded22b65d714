"""TRL's real `GRPOTrainer`, stock and patched in turns.

The `whole-step` cases sample, and the `trainer` cases have fixed rollouts in place of that. A step
is timed from the end of the one before, so it includes TRL's rewards, logs and optimizer.
"""

import functools
import gc
import tempfile
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

import policyhead as ph
from benchmarks import sampling, step, update
from benchmarks.timing import Contest, Result
from benchmarks.workloads import WORKLOADS, Workload
from policyhead._runtime import measure

_WAYS = {
    "Liger": {"use_liger_kernel": True},
    "no checkpointing": {"gradient_checkpointing": False},
    # Layer by layer, which compiles far sooner than the whole model. Only stock TRL is timed.
    "compiled": {},
}


def _tokenizer(vocab: int) -> Any:
    import tokenizers
    import transformers

    ids = {str(i): i for i in range(vocab)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1"
    )


def _config(device: torch.device, **settings: Any) -> Any:
    import trl

    return trl.GRPOConfig(
        learning_rate=0.0,  # so that every step meets the same weights
        use_cpu=device.type == "cpu",
        report_to="none",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        **settings,
    )


def _trainer(workload: Workload, model: Any, peft_config: Any = None, **settings: Any) -> Any:
    """Every step trains on all of the workload's samples, whose advantages serve as rewards."""
    import datasets
    import trl

    vocab = model.config.vocab_size
    samples, size = workload.samples(vocab), max(2, workload.group_size * workload.turns)
    rewards = {tuple(x.completion): x.advantage for x in samples}

    def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
        chosen = [samples[int(group) * size + row % size] for row, group in enumerate(prompts)]
        prompt_ids, completion_ids, _ = map(list, zip(*chosen, strict=True))
        return {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [rewards[tuple(ids)] for ids in completion_ids]

    config = _config(
        model.device,
        gradient_accumulation_steps=len(samples) // settings["per_device_train_batch_size"],
        num_generations=size,
        max_completion_length=workload.longest_completion,
        **settings,
    )
    groups = [str(group) for group in range(len(samples) // size)]
    return trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": groups}),
        processing_class=_tokenizer(vocab),
        rollout_func=rollout,
        peft_config=peft_config,
    )


def time_sampling(trainer: Any) -> list[float]:
    """A list that gets the seconds of each sampling that the trainer makes from now on."""
    generate, seconds = trainer._generate, []

    def timed(*args: Any) -> Any:
        found = []
        device = trainer.accelerator.device
        seconds.append(measure.seconds(lambda: found.append(generate(*args)), device))
        return found[0]

    trainer._generate = timed
    return seconds


def _in_turns(trainer: Any, label: str, device: torch.device, patches: bool = True) -> list[Result]:
    """Even steps are stock and odd ones patched. The first of each warms up, and is compared."""
    import transformers

    on_gpu, seconds, peaks, gradients = device.type == "cuda", [], [], []

    class Turns(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            if len(gradients) < 2:
                gradients.append(update.sampled_gradient(trainer.model).cpu())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize(device)
            seconds.append(time.perf_counter() - self.start)
            peaks.append(torch.cuda.max_memory_allocated(device) if on_gpu else 0)
            (ph.patch if patches and len(seconds) % 2 else ph.unpatch)(trainer)
            if on_gpu:
                torch.cuda.reset_peak_memory_stats(device)
            self.start = time.perf_counter()

    trainer.add_callback(Turns())
    sampled = time_sampling(trainer)
    trainer.train()
    results = []
    for first, name in (2, "TRL"), (3, "policyhead"):
        times = seconds[first::2]
        least = min(times)
        result = Result(f"{name}, {label}", 1000 * least, spread=(max(times) - least) / least)
        if trainer.rollout_func is None:
            result.sampling = 1000 * sampled[first::2][times.index(least)]
            result.first = 1000 * seconds[first - 2]
        result.peak_gib = max(peaks[first::2]) / 2**30
        result.errors = {"d model": measure.relative_error(gradients[first - 2], gradients[0])}
        results.append(result)
    return results if patches else results[:1]


def _measure_all(
    workload: Workload,
    shape: step.Shape,
    settings: Sequence[tuple[Any, ...]],
    device: torch.device,
    rounds: int,
) -> list[Result]:
    from transformers.models.qwen3 import modeling_qwen3

    results = []
    for rows, *ways in settings:
        options = {name: x for way in ways for name, x in _WAYS[way].items()}
        # Liger changes the model's module, which later cases must find as it was.
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(vars(modeling_qwen3)):
            trainer = _trainer(
                workload, update.build(shape, device), output_dir=folder,
                max_steps=2 + 2 * rounds, per_device_train_batch_size=rows, **options,
            )  # fmt: skip
            if "no checkpointing" in ways:
                trainer.model.gradient_checkpointing_disable()
            for layer in trainer.model.model.layers if "compiled" in ways else ():
                layer.compile()
            results += _in_turns(
                trainer, ", ".join([f"{rows} rows", *ways]), device, "compiled" not in ways
            )
        del trainer
        gc.collect()  # a trainer and its callbacks refer to each other
    for result in results:
        result.ratio = result.milliseconds / results[0].milliseconds
    return results


def contest(
    name: str,
    workload: Workload,
    shape: step.Shape,
    settings: Sequence[tuple[Any, ...]],
    device: torch.device,
) -> Contest:
    """Each of `settings` is a micro-batch's rows, and then any keys of `_WAYS`."""
    title = f"GRPOTrainer, {name} ({shape.name}; peak includes the weights and AdamW's moments)"
    return Contest(
        title, {}, None, measure=functools.partial(_measure_all, workload, shape, settings, device)
    )


def _with_lora_or_experts(
    workload: Workload, shape: step.Shape, rows: int, lora: bool, device: torch.device, rounds: int
) -> list[Result]:
    import peft

    model, adapter = update.build(shape, device), None
    if lora:  # with the rank and the dropout of TRL's --use_peft
        adapter = peft.LoraConfig(
            r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
        )
    else:  # the experts' grouped matmul has no fast kernel in fp32
        model.bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        trainer = _trainer(
            workload, model, adapter, output_dir=folder, max_steps=2 + 2 * rounds,
            per_device_train_batch_size=rows,
        )  # fmt: skip
        stock, ours = _in_turns(trainer, f"{rows} rows", device)
    stock.ratio, ours.ratio = 1.0, ours.milliseconds / stock.milliseconds
    if lora:
        stock.errors = ours.errors = {}  # their masks differ, and so do their gradients
    return [stock, ours]


def lora_or_experts(
    workload: Workload, shape: step.Shape, rows: int, lora: bool, device: torch.device
) -> Contest:
    """LoRA with dropout, or else a mixture of experts with the router loss of its config."""
    how = "LoRA of rank 16 with dropout 0.05" if lora else "in bf16, with its router loss"
    title = f"GRPOTrainer, {workload.groups} groups of {workload.group_size} ({shape.name}, {how})"
    run = functools.partial(_with_lora_or_experts, workload, shape, rows, lora, device)
    return Contest(title, {}, None, measure=run)


def _whole_step(
    workload: Workload, shape: step.Shape, lora: bool, device: torch.device, rounds: int
) -> list[Result]:
    """TRL's defaults, on the workload's prompts. A random model's completions all run out."""
    import datasets
    import trl

    samples, size = workload.samples(shape.vocab), workload.group_size
    is_tied = {" ".join(map(str, x.prompt)): not x.advantage for x in samples}

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        pairs = zip(prompts, completion_ids, strict=True)
        return [0.0 if is_tied[prompt] else float(sum(ids) % 7) for prompt, ids in pairs]

    model = update.build(shape, device)
    model.generation_config.use_cache = True
    with tempfile.TemporaryDirectory() as folder:
        config = _config(
            device, output_dir=folder, max_steps=2 + 2 * rounds, num_generations=size,
            per_device_train_batch_size=size, gradient_accumulation_steps=workload.groups,
            max_completion_length=workload.longest_completion,
        )  # fmt: skip
        trainer = trl.GRPOTrainer(
            model, reward_funcs=reward, args=config, processing_class=_tokenizer(shape.vocab),
            train_dataset=datasets.Dataset.from_dict({"prompt": list(is_tied)}),
            peft_config=sampling.lora_config() if lora else None,
        )  # fmt: skip
        stock, ours = _in_turns(trainer, "LoRA" if lora else "full tuning", device)
    stock.ratio, ours.ratio = 1.0, ours.milliseconds / stock.milliseconds
    stock.errors = ours.errors = {}  # their draws differ, and so do their gradients
    return [stock, ours]


def whole_step(workload: Workload, shape: step.Shape, lora: bool, device: torch.device) -> Contest:
    title = (
        f"GRPOTrainer's whole step ({shape.name}{', LoRA of rank 16' * lora}; {workload.groups} "
        f"prompts, {workload.group_size} completions of {workload.longest_completion} tokens each)"
    )
    return Contest(
        title, {}, None, measure=functools.partial(_whole_step, workload, shape, lora, device)
    )


# The first size keeps a micro-batch near 16,384 tokens or under. The rest look for TRL's best.
_SETTINGS = {
    "alike": [(8,), (8, "Liger"), (4, "Liger", "no checkpointing"), (1,)],
    "short": [(10,), (10, "Liger"), (20,), (1,)],
    "reasoning": [(4,), (4, "Liger"), (8,)],
    "context": [(4,), (4, "Liger"), (10,)],
    "agent": [(4,), (4, "Liger")],
}
CASES = {
    f"trainer-{name}": functools.partial(
        contest, name, WORKLOADS[name], step.SHAPES["step-1.7b"], settings
    )
    for name, settings in _SETTINGS.items()
}
CASES["trainer-compiled"] = functools.partial(
    contest, "alike", WORKLOADS["alike"], step.SHAPES["step-1.7b"],
    [(4, "no checkpointing", "compiled"), (8,)],
)  # fmt: skip
# Qwen3-MoE's structure and router loss, at a size that builds and steps in seconds.
EXPERTS = step.Shape(
    "Qwen3-MoE cut to 0.8B", "qwen3_moe", 1024, 3072, 12, 16, 4,
    options={"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512},
)  # fmt: skip
CASES["trainer-lora-dropout"] = functools.partial(
    lora_or_experts, WORKLOADS["short"]._replace(groups=5), step.SHAPES["step-1.7b"], 10, True
)
CASES["trainer-experts"] = functools.partial(
    lora_or_experts, WORKLOADS["short"], EXPERTS, 10, False
)
_SAMPLED = WORKLOADS["short"]._replace(longest_completion=256)
CASES |= {
    name: functools.partial(whole_step, _SAMPLED, step.SHAPES["step-1.7b"], lora)
    for name, lora in {"whole-step": False, "whole-step-lora": True}.items()
}
