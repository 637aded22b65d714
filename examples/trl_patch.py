"""TRL's `GRPOTrainer` with policyhead's sampler and update. One line differs from plain TRL.

Run it with `python examples/trl_patch.py`. It needs trl.
"""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import policyhead

QUESTIONS = ["Name a colour.", "Name an animal.", "Name a fruit.", "Name a city."]


def brevity(completion_ids, **kwargs):
    return [-float(len(ids)) for ids in completion_ids]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    options = parser.parse_args()

    prompts = [[{"role": "user", "content": question}] for question in QUESTIONS]
    config = GRPOConfig(
        output_dir="policyhead-run-trl",
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=16,
        num_generations=16,
        max_completion_length=16,
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model=options.model,
        reward_funcs=brevity,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
    )
    policyhead.patch(trainer)  # the one line
    trainer.train()


if __name__ == "__main__":
    main()
