"""Trains SmolLM2-135M on sums with TRL, stock and then patched, with real sampling on the CPU.

Run it with `python -m benchmarks.few_shot`. Both runs have one seed, so their rewards should agree.
"""

import itertools
import random
import re
import statistics
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

import policyhead as ph
from benchmarks.trainer import time_sampling

MODEL, STEPS, SHOTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 12


def _dataset() -> datasets.Dataset:
    draw = random.Random(0)
    pairs = [(draw.randrange(2, 10), draw.randrange(2, 10)) for _ in range(SHOTS + 2 * STEPS)]
    shots = "".join(f"Q: What is {a} + {b}?\nA: {a + b}\n" for a, b in pairs[:SHOTS])
    rows = [{"prompt": f"{shots}Q: What is {a} + {b}?\nA:", "sum": a + b} for a, b in pairs[SHOTS:]]
    return datasets.Dataset.from_list(rows)


def _is_right(completions: list[str], **columns: Any) -> list[float]:
    pairs = zip(completions, columns["sum"], strict=True)
    return [float(re.findall(r"\d+", text)[:1] == [str(total)]) for text, total in pairs]


def train(patched: bool) -> tuple[list[float], float, float]:
    """The rewards, and the median seconds of a step and of its sampling."""
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            output_dir=folder, max_steps=STEPS, learning_rate=5e-6, num_generations=8,
            per_device_train_batch_size=8, gradient_accumulation_steps=2, max_completion_length=4,
            use_cpu=True, bf16=False, gradient_checkpointing=False, logging_steps=1,
            save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        trainer = trl.GRPOTrainer(model, _is_right, config, _dataset())
        trainer.remove_callback(transformers.PrinterCallback)
        sampling, ends = time_sampling(trainer), []

        class Clock(transformers.TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                ends.append(time.perf_counter())

        trainer.add_callback(Clock())
        (ph.patch(trainer, sampling=False) if patched else trainer).train()
    steps = [end - start for start, end in itertools.pairwise(ends)]
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    return rewards, statistics.median(steps), statistics.median(sampling[1:])


if __name__ == "__main__":
    for name in "stock", "patched":
        rewards, step, sampling = train(name == "patched")
        print(
            f"{name}: step {step:.1f} s, sampling {sampling:.1f} s, update {step - sampling:.1f} s"
        )
        print("  rewards", *(f"{reward:.3f}" for reward in rewards), flush=True)
