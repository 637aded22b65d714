"""One optimizer step in float64, which can be laid out as any list of micro-batches."""

import dataclasses
import functools
from typing import NamedTuple

import torch

import policyhead as ph
from policyhead import objectives as o

LENGTHS = [14, 3, 9, 0, 12, 1, 13, 8]  # the fourth is a real empty completion
SEQUENCES, LONGEST = len(LENGTHS), max(LENGTHS)
MODIFIERS = [
    lambda x: o.with_kl(x, 0.1, ratio="sequence"),
    lambda x: o.with_entropy(x, 0.05),
    lambda x: o.with_sampler_correction(x, level="geometric", mode="mask", high=1.1),
    lambda x: o.with_off_policy_mask(x, 0.01),
]
WIDE = {"clip_low": 0.05, "clip_high": 0.05}
OBJECTIVES = {
    "grpo": o.grpo(dual_clip=1.3),
    "dr_grpo": o.dr_grpo(),
    "dapo": o.dapo(),
    "dapo by prompt": dataclasses.replace(o.dapo(), reduction="prompt_mean"),
    "gspo": o.gspo(**WIDE),
    "gspo-token": o.gspo(**WIDE, level="sequence_token"),
    "luspo": o.luspo(**WIDE),
    "cispo": o.cispo(max_ratio=1.2),
    "sapo": o.sapo(),
    "vespo": o.with_sampler_correction(o.vespo()),
    "gmpo": o.gmpo(),
    "reinforce, summed": dataclasses.replace(o.reinforce(), reduction="sum"),
    "dppo tv": o.dppo(clip_low=1e-3, clip_high=1e-3),
    "dppo kl": o.dppo(divergence="kl", clip_low=1e-4, clip_high=1e-4),
    "ipo": o.ipo(eps=1e-3, max_ratio=1.1),
    "dro": o.dro(),
    "token modifiers": o.with_sampler_correction(o.with_entropy(o.with_kl(o.dapo(), 0.1), 0.1)),
    "every modifier": functools.reduce(lambda x, modify: modify(x), MODIFIERS, o.gspo(**WIDE)),
}


class Layout(NamedTuple):
    """A micro-batch: its sequences, and each position's place in the step (-1 for padding)."""

    sequences: list
    places: torch.Tensor
    packed: bool

    def shard(self, columns):
        return self._replace(places=self.places[..., columns])


def _places(sequence):
    return [sequence * LONGEST + t for t in range(LENGTHS[sequence])]


def padded(sequences, extra=0):
    width = max((LENGTHS[s] for s in sequences), default=0) + extra
    rows = [_places(s) + [-1] * (width - LENGTHS[s]) for s in sequences]
    return Layout(list(sequences), torch.tensor(rows).long().view(len(rows), width), False)


def packed(sequences, extra=0):
    """One row. With no `extra`, the last completion runs to its end."""
    row = [place for s in sequences for place in _places(s)] + [-1] * extra
    return Layout(list(sequences), torch.tensor([row]).long(), True)


def interleaved(sequences, extra=0):
    """Flat, and in no order."""
    places = packed(sequences, extra).places[0]
    return Layout(list(sequences), places[torch.randperm(len(places))], True)


class Step:
    def __init__(self, seed):
        torch.manual_seed(seed)
        n, rand = SEQUENCES * LONGEST, functools.partial(torch.randn, dtype=torch.float64)
        self.hidden, self.weight = rand(n, 4).requires_grad_(), rand(30, 4).requires_grad_()
        self.targets = torch.randint(30, (n,))
        inside = torch.arange(LONGEST) < torch.tensor(LENGTHS)[:, None]
        self.mask = inside.flatten() & (torch.rand(n) < 0.9)
        logp = (self.hidden @ self.weight.T).log_softmax(1)[range(n), self.targets].detach()
        self.logps = {f"{name}_logp": logp + 0.2 * rand(n) for name in ("old", "ref", "sampler")}
        self.advantages, self.prompts = rand(SEQUENCES), torch.tensor([7, 7, 7, 2, 2, 40, 40, 7])

    def _seq_ids(self, layout):
        local = torch.full((SEQUENCES + 1,), -1)
        local[layout.sequences] = torch.arange(len(layout.sequences))
        return local[layout.places // LONGEST] if layout.packed else None

    def run(self, objective, layouts, one_pass=False, workspace=None, group=None, context=None):
        """The summed loss, its gradients and the merged metrics."""
        masks = [(self.mask[x.places] & (x.places >= 0)).double() for x in layouts]
        seq_ids = [self._seq_ids(layout) for layout in layouts]
        options = {
            "fixed_length": {"max_length": 20},
            "prompt_mean": {"prompt_ids": [self.prompts[x.sequences] for x in layouts]},
        }.get(objective.reduction, {})
        weights = ph.loss_weights(
            masks, objective.reduction, seq_ids=seq_ids, group=group, context_group=context,
            num_sequences=[len(layout.sequences) for layout in layouts], **options,
        )  # fmt: skip
        self.hidden.grad = self.weight.grad = None
        compute, outputs = ph.Compute(workspace_bytes=workspace), []
        for (sequences, places, _), mask, ids, w in zip(
            layouts, masks, seq_ids, weights, strict=True
        ):
            batch = ph.Batch(
                targets=self.targets[places], mask=mask, advantages=self.advantages[sequences],
                weights=w, seq_ids=ids, group=group, context_group=context,
                **{name: values[places] for name, values in self.logps.items()},
            )  # fmt: skip
            inputs, how = (self.hidden[places], self.weight), {"entropy": True, "compute": compute}
            if one_pass:
                out = ph.linear_policy_loss(*inputs, batch, objective, **how)
            else:
                logprobs = ph.linear_logprobs(*inputs, batch.targets, mask=mask, **how)
                out = ph.policy_loss(logprobs, batch, objective)
            out.loss.backward()
            outputs.append(out)
        loss = sum(out.loss.detach() for out in outputs)
        return loss, [self.hidden.grad, self.weight.grad], sum(out.metrics for out in outputs)
