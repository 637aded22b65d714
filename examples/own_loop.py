"""A whole GRPO loop on a Hugging Face model, which learns to answer briefly.

Run it with `python examples/own_loop.py`. It needs transformers.
"""

import argparse
import dataclasses

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import policyhead as ph

QUESTIONS = ["Name a colour.", "Name an animal.", "Name a fruit.", "Name a city."]
GROUP_SIZE, LONGEST_COMPLETION = 16, 16


def set_up(description, learning_rate=2e-5):
    """The model, its tokenizer and optimizer, and the number of steps, from the command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=learning_rate)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    return model, tokenizer, optimizer, options.steps


def prompt_for(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def main():
    model, tokenizer, optimizer, steps = set_up(__doc__)
    for step in range(steps):
        prompt = prompt_for(tokenizer, QUESTIONS[step % len(QUESTIONS)])
        rollouts = ph.sample(model, [prompt], n=GROUP_SIZE, max_new_tokens=LONGEST_COMPLETION)
        rewards = torch.tensor([-float(len(ids)) for ids in rollouts.completion_ids])
        advantages = ph.advantages.group_relative(rewards, rollouts.groups)
        rollouts = dataclasses.replace(rollouts, advantages=advantages)

        # With one update per sample, old_logp is not needed: the ratio is exactly 1.
        out = ph.forward_backward(model, rollouts, ph.objectives.dapo(), entropy=True)
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step + 1}: reward {rewards.mean():.2f}, entropy {out.metrics['entropy']:.2f}, "
            f"ran {out.work.run} of {out.work.given} tokens"
        )


if __name__ == "__main__":
    main()
