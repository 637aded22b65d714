"""A whole GRPO loop on a patched Hugging Face model, which learns to answer briefly.

Run it with `python examples/own_loop.py`. It needs transformers.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import policyhead as ph

QUESTIONS = ["Name a colour.", "Name an animal.", "Name a fruit.", "Name a city."]
GROUP_SIZE, MICRO_BATCH_SIZE = 16, 8
OBJECTIVE = ph.objectives.dapo()


def sample(model, tokenizer, question):
    """One group: prompt and completion ids, and which of the shifted targets count."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    ids = model.generate(**prompt, num_return_sequences=GROUP_SIZE)
    drawn = torch.arange(1, ids.shape[1], device=ids.device) >= prompt["input_ids"].shape[1]
    is_end = drawn & (ids[:, 1:] == tokenizer.eos_token_id)
    return ids, drawn & (is_end.cumsum(1) == is_end)  # the end token counts, its padding does not


def backward(model, ids, mask, advantages, weights):
    # With one update per sample, old_logp is not needed: the ratio is exactly 1.
    batch = ph.Batch(targets=ids[:, 1:], mask=mask, advantages=advantages, weights=weights)

    def loss(hidden, head):
        return ph.linear_policy_loss(hidden, head, batch, OBJECTIVE, entropy=True)

    out = model(input_ids=ids[:, :-1], policyhead=loss)
    out.loss.backward()
    return out.metrics


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    options = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = ph.patch(model).to("cuda" if torch.cuda.is_available() else "cpu")
    # Sample from the very distribution that the loss scores, not by the model's own recipe.
    end = tokenizer.eos_token_id
    model.generation_config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=16, eos_token_id=end, pad_token_id=end
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)

    for step in range(options.steps):
        ids, mask = sample(model, tokenizer, QUESTIONS[step % len(QUESTIONS)])
        rewards = -mask.sum(1).float()
        advantages = ph.advantages.group_relative(rewards, GROUP_SIZE)

        ids, masks, advantages = (x.split(MICRO_BATCH_SIZE) for x in (ids, mask, advantages))
        weights = ph.loss_weights(list(masks), OBJECTIVE.reduction)  # over the whole step
        metrics = ph.Metrics()
        for micro_batch in zip(ids, masks, advantages, weights, strict=True):
            metrics += backward(model, *micro_batch)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: reward {rewards.mean():.2f}, entropy {metrics['entropy']:.2f}")


if __name__ == "__main__":
    main()
