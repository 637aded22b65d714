"""An objective of one's own: defined, checked, and used to train a toy policy.

Run it with `python examples/custom_objective.py`. It needs only torch. To train a language model
with it, run `policyhead train --objective examples/custom_objective.py:objective`.
"""

import torch

import policyhead as ph


def tapered(t: ph.Tokens) -> ph.Terms:
    """REINFORCE that stops pushing a bad completion down as its probability falls."""
    ratio = t.sequence_sum(t.logp - t.old_logp).detach().clamp(max=0).exp()
    taper = torch.where(t.advantages < 0, ratio, 1.0)
    return ph.Terms(-taper * t.advantages * t.logp, metrics={"taper": taper})


# A token's term depends on its whole sequence, and on nothing beyond it.
objective = ph.Objective(tapered, reduction="sequence_mean", scope="sequence")


def main():
    ph.testing.check_objective(objective)  # raises if, for one, the scope is too narrow

    torch.manual_seed(0)
    hidden = torch.randn(6, 16).expand(32, 6, 16)  # 32 completions of 6 tokens
    weight = torch.zeros(50, 16, requires_grad=True)
    optimizer = torch.optim.Adam([weight], lr=0.02)
    mask = torch.ones(32, 6)
    for step in range(20):
        with torch.no_grad():
            targets = torch.distributions.Categorical(logits=hidden @ weight.T).sample()
            old_logp = ph.linear_logprobs(hidden, weight, targets).logp
        rewards = (targets % 2).float().mean(1)  # the share of odd ids
        batch = ph.Batch(
            targets=targets,
            mask=mask,
            advantages=ph.advantages.group_relative(rewards, groups=32),
            weights=ph.loss_weights(mask, objective.reduction),
            old_logp=old_logp,
        )
        for _ in range(2):  # the second update is off-policy
            out = ph.linear_policy_loss(hidden, weight, batch, objective)
            out.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"step {step + 1}: reward {rewards.mean():.2f}, taper {out.metrics['taper']:.2f}")


if __name__ == "__main__":
    main()
