"""The manual's recipes give the gradients of their papers' formulas, on each row run alone."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.support.models import assert_same
from tests.test_docs import BLOCKS

transformers = pytest.importorskip("transformers")
SET_UP, DPO, PPO = BLOCKS["recipes.md"]
PROMPT = 3


def plain_twin(model):
    twin = transformers.LlamaForCausalLM(copy.deepcopy(model.config))
    twin.load_state_dict(model.state_dict())
    return twin.double()


def answers(model, ids):
    """Each answer's log-probabilities, and the hidden states that predict it."""
    for row in (row[row != 0] for row in ids):
        hidden = model.model(row[None])[0][0, PROMPT - 1 : -1]
        yield -F.cross_entropy(model.lm_head(hidden), row[PROMPT:], reduction="none"), hidden


def test_dpo():
    page = {}
    first_line, rest = DPO.split("\n", 1)
    exec(SET_UP + first_line, page)
    page["model"].lm_head.weight.data *= 5  # so that it has left its reference
    exec(rest, page)
    policy, reference = plain_twin(page["model"]), plain_twin(page["reference"])
    pairs = zip(answers(policy, page["ids"]), answers(reference, page["ids"]), strict=True)
    a, b, c, d = (ours.sum() - theirs.sum() for (ours, _), (theirs, _) in pairs)
    loss = (F.softplus(0.1 * (b - a)) + F.softplus(0.1 * (d - c))) / 2
    torch.testing.assert_close(page["loss"], loss.float())
    exact = torch.autograd.grad(loss, list(policy.parameters()))
    assert_same([p.grad for p in page["model"].parameters()], exact)


def test_ppo(monkeypatch):
    page, seen, step = {}, [], torch.optim.AdamW.step

    def watched(optimizer):
        seen.append((plain_twin(page["model"]), copy.deepcopy(page["value_head"]).double()))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    exec(SET_UP + PPO, page)

    def scores(model, value_head):
        pairs = [(logp, value_head(x)[:, 0]) for logp, x in answers(model, page["ids"])]
        return zip(*pairs, strict=True)

    with torch.no_grad():
        old_logp, old_values = scores(*seen[0])
    raw = []
    for reward, values in zip(page["rewards"], old_values, strict=True):
        deltas = torch.cat([values[1:], values.new_tensor([reward])]) - values
        raw += [sum(0.95**k * x for k, x in enumerate(deltas[t:])) for t in range(len(deltas))]
    raw = torch.stack(raw)
    advantages, returns = (raw - raw.mean()) / raw.std(), raw + torch.cat(old_values)

    logp, values = map(torch.cat, scores(*seen[-1]))  # the last epoch is off-policy
    ratio = (logp - torch.cat(old_logp)).exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    loss = loss + 0.5 * (values - returns).square().mean()
    exact = torch.autograd.grad(loss, [p for module in seen[-1] for p in module.parameters()])
    assert_same([p.grad for p in page["optimizer"].param_groups[0]["params"]], exact)
