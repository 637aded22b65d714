"""The truth: the textbook formulas on padded tensors in float64. Imports nothing of policyhead."""

import torch


def wide(tensor):
    """A float64 leaf with the same values."""
    return None if tensor is None else tensor.detach().double().requires_grad_()


def logits(hidden, weight, bias=None, **options):
    raw = hidden @ weight.T
    return finished(raw if bias is None else raw + bias, **options)


def finished(raw, logit_scale=1.0, softcap=None, vocab_size=None):
    z = raw[..., :vocab_size] * logit_scale
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def logprobs(z, targets, mask=None, temperature=1.0):
    """logp and entropy, 0 where masked."""
    mask = targets != -100 if mask is None else mask.bool()
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.double()[..., None]
    banned = z == -torch.inf
    log_p = (z.masked_fill(banned, 0) / temperature).masked_fill(banned, -torch.inf).log_softmax(-1)
    logp = log_p.gather(-1, (targets * mask).long()[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.masked_fill(banned, 0)).sum(-1)
    return logp.where(mask, 0), entropy.where(mask, 0)


def listed_logprobs(z, targets, mask, temperature=1.0, support=None, extra_ids=None):
    """logp, entropy and, if asked for, extra logp. The first and last span `support` alone."""
    entropy = logprobs(z, targets, mask, temperature)[1]
    z = z / (temperature.double()[..., None] if torch.is_tensor(temperature) else temperature)
    kept = z
    if support is not None:
        allowed = (support[..., None] == torch.arange(z.shape[-1], device=z.device)).any(-2)
        kept = z.masked_fill(~allowed & mask[..., None], -torch.inf)
    log_p = z - kept.logsumexp(-1, keepdim=True)
    results = [log_p.gather(-1, (targets * mask)[..., None])[..., 0].where(mask, 0), entropy]
    if extra_ids is not None:
        real = mask[..., None] & (extra_ids >= 0)
        results.append(log_p.gather(-1, extra_ids * real).where(real, 0))
    return results


def surrogate(ratio, advantages, low=0.2, high=0.2, dual=None):
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
    if dual is None:
        return loss
    return torch.where(advantages < 0, torch.minimum(loss, -dual * advantages), loss)


def k3(logp, ref_logp):
    return torch.exp(ref_logp - logp) - (ref_logp - logp) - 1


def row_mean(values, mask):
    return (values * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True).clamp(min=1)


def token_mean(values, mask):
    return (values * mask).sum() / mask.sum()


def sequence_mean(values, mask):
    return row_mean(values, mask).mean()


def divergence(student, teacher, kind="reverse_kl", beta=0.5):
    """Of two rows of final logits, in which a banned id has -inf."""
    p, q = student.softmax(-1), teacher.softmax(-1)

    def kl(a, b):
        return (a * (a.where(a > 0, 1.0).log() - b.where(a > 0, 1.0).log())).sum(-1)

    if kind == "jsd":
        m = beta * q + (1 - beta) * p
        return beta * kl(q, m) + (1 - beta) * kl(p, m)
    return kl(p, q) if kind == "reverse_kl" else kl(q, p)
