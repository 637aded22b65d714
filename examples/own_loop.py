"""A whole GRPO loop on a Hugging Face model, which learns to answer briefly.

Run it with `python examples/own_loop.py`. It needs transformers.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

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
    # Sample from the very distribution that the loss scores, not by the model's own recipe.
    end = tokenizer.eos_token_id
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=LONGEST_COMPLETION,
        eos_token_id=end,
        pad_token_id=end,
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    return model, tokenizer, optimizer, options.steps


def prompt_for(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def sample(model, prompt, count):
    """Completions as lists of ids. Each has its end token, if it reached one, and no padding."""
    ids = torch.tensor([prompt], device=model.device)
    rows = model.generate(ids, attention_mask=torch.ones_like(ids), num_return_sequences=count)
    end = model.generation_config.eos_token_id
    return [
        row[: row.index(end) + 1] if end in row else row for row in rows[:, len(prompt) :].tolist()
    ]


def main():
    model, tokenizer, optimizer, steps = set_up(__doc__)
    for step in range(steps):
        prompt = prompt_for(tokenizer, QUESTIONS[step % len(QUESTIONS)])
        completions = sample(model, prompt, GROUP_SIZE)
        rewards = torch.tensor([-float(len(ids)) for ids in completions])

        rollouts = ph.Rollouts(
            prompt_ids=[prompt] * GROUP_SIZE,
            completion_ids=completions,
            advantages=ph.advantages.group_relative(rewards, GROUP_SIZE),
        )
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
