"""The truth for a sample: the model's own forward on each row as it grows, with no cache.

It imports nothing of the package.
"""

import torch

# Of unlike lengths. Some share a start, one is a prefix of another, and one has a single token.
PROMPTS = [[6, 7, 8, 9, 10], [6, 7, 20], [22], [6, 7, 8, 9, 10, 2, 21], [30, 31, 32]]


@torch.no_grad()
def next_logits(model, row):
    ids = torch.tensor([row], device=next(model.parameters()).device)
    return model(input_ids=ids, use_cache=False).logits[0, -1].double().cpu()


def tables(model, rollouts):
    """For each rollout, `[completion tokens, vocabulary]` log-probabilities in float64."""
    for prompt, ids in zip(rollouts.prompt_ids, rollouts.completion_ids, strict=True):
        logits = torch.stack([next_logits(model, [*prompt, *ids[:i]]) for i in range(len(ids))])
        yield (logits / (rollouts.temperature or 1)).log_softmax(1)


def flat(values):
    return torch.cat([torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in values])


def logps(model, rollouts):
    pairs = zip(tables(model, rollouts), rollouts.completion_ids, strict=True)
    return flat(table[range(len(ids)), ids] for table, ids in pairs)


def gap(model, rollouts):
    """The largest error in `sampler_logp`. Greedy tokens must also be the likeliest."""
    exact = []
    for table, ids in zip(tables(model, rollouts), rollouts.completion_ids, strict=True):
        assert rollouts.temperature or table.argmax(1).tolist() == ids, "other greedy tokens"
        exact.append(table[range(len(ids)), ids])
    return float((flat(rollouts.sampler_logp) - flat(exact)).abs().max())


def step(model, size=0.02):
    """One optimizer step that moves every trained weight by about `size`."""
    trained = [x for x in model.parameters() if x.requires_grad]
    generator = torch.Generator().manual_seed(4)
    for weight in trained:
        weight.grad = torch.randn(weight.shape, generator=generator).to(weight)
    torch.optim.SGD(trained, lr=size).step()
    model.zero_grad()
