"""Seeded random calls against float64: shapes, strides, dtypes, masks, options and workspaces."""

import pytest
import torch

import policyhead as ph
from policyhead import objectives as o
from tests.support import reference
from tests.support.draws import Draw, check_logprobs

GPU = torch.cuda.is_available()
SIZES = (420, 136, 1300) if GPU else (32, 24, 140)  # tokens, H and V


def seeds(place, case):
    """Triton compiles or interprets, which takes as long as many PyTorch calls."""
    return [case] if place.backend == "triton" else range(case, 1000 if GPU else 400, 100)


@pytest.mark.parametrize("case", range(20))
def test_linear_logprobs(place, case):
    for seed in seeds(place, case):
        check_logprobs(Draw(place, seed, SIZES))


@pytest.mark.parametrize("case", range(20, 26))
def test_token_logprobs(place, case):
    sizes = (150, 8, 20_000) if GPU else SIZES
    for seed in seeds(place, case):
        check_logprobs(Draw(place, seed, sizes), from_logits=True)


def sequence_ids(draw):
    """Each position's sequence, and the `seq_ids` that say so: none for rows, or in any order."""
    if len(draw.shape) == 2 and draw.chance(0.5):
        rows = torch.arange(draw.shape[0], device=draw.place.device)
        return rows[:, None].expand(draw.shape), None
    ids = (draw.rand(draw.mask.numel()) * draw.rng.randint(1, 9)).long()
    ids = (ids.sort().values if draw.chance(0.6) else ids).view(draw.shape)
    return ids, draw.dirty(ids, -1)


def check_loss(draw):
    hidden, head = draw.head()
    logp, entropy, *_ = draw.exact()
    (ids, seq_ids), mask = sequence_ids(draw), draw.mask
    count = int(ids[mask].max()) + 1 if seq_ids is not None else len(ids)
    per_sequence = draw.randn(count) * (draw.rand(count) < 0.7)
    advantages = per_sequence[ids.where(mask, 0)]
    steps = 0.3 * draw.randn(*draw.shape)  # rounded below, so that none lies on a clip's bound
    fields = {
        "weights": draw.rand(*draw.shape) / mask.sum(),
        "old_logp": logp.detach().float() + steps.round(decimals=2),
        "ref_logp": logp.detach().float() + 0.3 * draw.randn(*draw.shape),
        "policy_weights": draw.rand(*draw.shape) * (draw.rand(*draw.shape) < 0.9),
    }
    by_sequence = draw.chance(0.5) and per_sequence.shape != draw.shape
    batch = ph.Batch(
        **draw.tokens(), **{name: draw.dirty(x) for name, x in fields.items()}, seq_ids=seq_ids,
        advantages=per_sequence if by_sequence else draw.dirty(advantages),
    )  # fmt: skip
    level = draw.rng.choice(["token", "sequence"])
    beta, bonus = draw.rng.choice([0.0, 0.1]), draw.rng.choice([None, None, 0.0, 0.05])
    objective = o.with_kl(o.dapo(level=level), beta)
    objective = objective if bonus is None else o.with_entropy(objective, bonus)
    options = {"temperature": draw.given_temperature()}
    out = draw.run(
        lambda compute: ph.linear_policy_loss(
            hidden, head, batch, objective, **options, compute=compute
        )
    )

    drift = logp - fields["old_logp"]
    if level == "sequence":
        together = (ids.reshape(-1, 1) == ids.reshape(1, -1)) & mask.view(1, -1)
        drift = reference.row_mean(drift.reshape(1, -1), together).view(draw.shape)
    policy = fields["policy_weights"] * reference.surrogate(drift.exp(), advantages, high=0.28)
    penalty = beta * reference.k3(logp, fields["ref_logp"]) - (bonus or 0) * entropy
    loss = (fields["weights"] * (policy + penalty))[mask].sum()
    draw.check_values(out.logprobs.logp, logp)
    draw.check_values(out.loss, loss)
    scale = out.loss.new_tensor(draw.rng.choice([1.0, -0.3, 1024.0]))
    draw.check_grads([out.loss], [loss], [(scale, scale)])


@pytest.mark.parametrize("case", range(26, 40))
def test_linear_policy_loss(place, case):
    for seed in seeds(place, case):
        check_loss(Draw(place, seed, SIZES))
