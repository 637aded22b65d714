"""The truth for a whole update: each rollout run alone through the model's own forward.

It imports nothing of the package.
"""

import contextlib
import random

import torch

PROMPT = [6, 7, 8, 9, 10]
FIXTURE = {
    "prompt_ids": [PROMPT] * 4,
    "completion_ids": [[11, 12, 13, 2], [2], [11, 12, 14, 15, 16, 2], [11, 12, 13, 2]],
    "advantages": [1.0, -2.0, 0.5, 3.0],
}


def distributions(model, data, temperature=1.0):
    """For each rollout, `[completion tokens, vocabulary]` log-probabilities in float64."""
    device = next(model.parameters()).device
    for prompt, completion in zip(data["prompt_ids"], data["completion_ids"], strict=True):
        ids = torch.tensor([[*prompt, *completion]], device=device)
        logits = model(input_ids=ids, use_cache=False).logits[0, -ids.shape[1] :]
        yield (logits[len(prompt) - 1 : -1].double().cpu() / temperature).log_softmax(-1)


def masks(data):
    given = data.get("mask") or [[1] * len(ids) for ids in data["completion_ids"]]
    return [torch.tensor(mask, dtype=torch.bool) for mask in given]


def logps(model, data, temperature=1.0):
    each = zip(
        distributions(model, data, temperature), data["completion_ids"], masks(data), strict=True
    )
    return [table[range(len(ids)), ids].where(mask, 0.0) for table, ids, mask in each]


def reinforce(logps, data):
    """`-A * logp`, as a mean over all live tokens. On-policy, DAPO has its gradient."""
    pairs = zip(logps, data["advantages"], strict=True)
    total = sum(-(torch.as_tensor(advantage) * logp).sum() for logp, advantage in pairs)
    return total / max(sum(int(mask.sum()) for mask in masks(data)), 1)


def taken(model):
    """The gradients, which are then cleared. A parameter that got none has zeros."""
    trained = [p for p in model.parameters() if p.requires_grad]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    model.zero_grad()
    return grads


def update(model, data, temperature=1.0):
    """Log-probabilities and gradients."""
    values = logps(model, data, temperature)
    reinforce(values, data).backward()
    return [x.detach() for x in values], taken(model)


def random_rollouts(seed, count=9, vocab=40, longest=7):
    """Prompts that continue earlier rollouts, with tool output, ties and empty completions."""
    draw, histories = random.Random(seed), [[5]]
    data = {"prompt_ids": [], "completion_ids": [], "advantages": [], "mask": []}

    def tokens():
        return [
            draw.choice([3, 4, draw.randrange(3, vocab)]) for _ in range(draw.randrange(longest))
        ]

    for _ in range(count):
        history = draw.choice(histories[-4:])
        prompt = history[: draw.randint(1, len(history))] + tokens() * draw.randrange(2)
        completion = tokens()
        histories += [prompt, prompt + completion]
        data["prompt_ids"].append(prompt)
        data["completion_ids"].append(completion)
        data["advantages"].append(draw.choice([0.0, draw.gauss(0, 1), draw.gauss(0, 1)]))
        data["mask"].append([int(draw.random() < 0.8) for _ in completion])
    return data


@contextlib.contextmanager
def watching(model):
    """A list that gets each pass's token count, and whether it built a graph."""
    passes = []

    def note(module, args):
        if module is model.get_input_embeddings():
            passes.append((args[0].numel(), torch.is_grad_enabled()))

    # A hook on the model itself would be a change to it, and bring a new trial.
    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes
