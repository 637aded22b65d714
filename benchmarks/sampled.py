"""Hidden states, head and sampled tokens of a real model, and larger inputs with the same skew."""

import math
import os
from typing import NamedTuple

import torch
from torch import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "A train covers 180 km in 2.5 hours. How long does it need for 300 km? Show your steps.",
    "What caused the fall of the Roman Empire?",
    "Give me a recipe for a vegetable curry.",
    "Explain how vaccines work.",
    "Plan a three-day trip to Japan.",
    "Compare renting and buying a home.",
    "Solve x^2 - 5x + 6 = 0 step by step.",
    "Write a poem about the sea.",
    "How does a hash table work?",
)


class Sampled(NamedTuple):
    hidden: Tensor  # [N, H] bf16, completion after completion
    weight: Tensor  # [V, H] bf16
    targets: Tensor


@torch.no_grad()
def sample(tokens: int, device: torch.device) -> Sampled:
    """At temperature 1 with no truncation. POLICYHEAD_ROLLOUTS names a saved copy instead."""
    if path := os.environ.get("POLICYHEAD_ROLLOUTS"):
        hidden, weight, targets = torch.load(path, device)
        return Sampled(hidden[:tokens], weight, targets[:tokens])
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS for _ in range(4)]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(device)
    seen, hidden, targets = [], [], []
    model.lm_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, -1]))
    while sum(map(len, targets)) < tokens:
        seen.clear()
        drawn = model.generate(**prompts, max_new_tokens=160, do_sample=True, top_k=0)
        drawn = drawn[:, -len(seen) :]
        ended = drawn == tokenizer.eos_token_id
        live = ended.cumsum(1) == ended
        hidden.append(torch.stack(seen, 1)[live].bfloat16())
        targets.append(drawn[live])
    weight = model.lm_head.weight.detach().bfloat16()
    return Sampled(torch.cat(hidden)[:tokens], weight, torch.cat(targets)[:tokens])


def enlarged(sampled: Sampled, width: int, vocab: int) -> tuple[Tensor, Tensor]:
    """Hidden states and weight of a larger model, with as large a share of likely tokens.

    A rotation into `width` dimensions keeps every logit, and the vocabulary is repeated.
    """
    hidden, weight = sampled.hidden.float(), sampled.weight.float()
    rotation = torch.linalg.qr(torch.randn(width, hidden.shape[1], device=hidden.device)).Q
    rows = torch.randperm(math.ceil(vocab / len(weight)) * len(weight), device=hidden.device)
    return hidden @ rotation.T, weight[rows[:vocab] % len(weight)] @ rotation.T
