"""The load-balancing loss of a mixture of experts, over a whole step however it is cut.

With E experts, it is `E * sum(f * P)`, where f is the share of tokens that are sent to each expert
and P its mean probability, over all layers (Switch Transformers, arXiv:2101.03961, eq. 4 to 6).
Only P has a gradient. So once the step's f is known, the loss is a sum over its passes.

TRL has such a loss for each micro-batch. Then each has its own f and P, wherever its rollouts run.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from policyhead._packing.packs import Pack, integers
from policyhead._runtime import checks
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import without_autocast


class UnusualRouterLoss(ValueError):
    """A model's config asks for a router loss of another formula."""


def _setting(model: Any, *names: str) -> Any:
    holders = model, model.config.get_text_config()
    return next((getattr(x, name) for x in holders for name in names if hasattr(x, name)), None)


@dataclass(frozen=True)
class RouterLoss:
    """`coef` times the sum of each batch's loss.

    Attributes:
        batches: the number of each rollout's batch, from 0 on. None makes the step one batch.
    """

    coef: float
    experts_per_token: int
    batches: Sequence[int] | None = None

    @property
    def joins_rollouts(self) -> bool:
        """False if every rollout is a batch of its own, and so needs nothing from another pass."""
        return self.batches is None or len(set(self.batches)) < len(self.batches)

    @classmethod
    def asked_for(cls, model: Any) -> "RouterLoss | None":
        coef = _setting(model, "router_aux_loss_coef", "aux_loss_coef")
        if not (coef and getattr(model.config.get_text_config(), "output_router_logits", False)):
            return None
        return cls(coef, _setting(model, "num_experts_per_tok", "moe_top_k") or 1)

    def _visits(self, pack: Pack) -> tuple[Tensor, Tensor]:
        """The batches in a pack, and for each how many of its rollouts hold each token."""
        numbers = integers(self.batches[x.owner] if self.batches else 0 for x in pack.entries)
        present, rows = numbers.unique(return_inverse=True)
        rows, size = (
            rows.repeat_interleave(integers(x.length for x in pack.entries)),
            pack.ids.numel(),
        )
        visits = torch.bincount(rows * size + pack.scored, minlength=len(present) * size)
        return present, visits.view(len(present), size)

    def sums(self, pack: Pack, outputs: Any) -> Tensor:
        """`[batches, 2, E]`: the tokens sent to each expert, and the sum of its probabilities.

        A token counts once for each rollout that holds it, and padding not at all. The pack's
        entries are scored from their first token on.
        """
        device, (present, visits) = outputs.router_logits[0].device, self._visits(pack)

        def of_layer(logits: Tensor) -> Tensor:
            logits = logits.to(device).reshape(pack.ids.numel(), -1)
            p = logits.softmax(-1, dtype=checks.accum_dtype(logits.dtype))
            sent = torch.zeros_like(p).scatter(1, p.topk(self.experts_per_token).indices, 1.0)
            return torch.stack([sent, p], 1)

        with without_autocast(device):
            by_token = functools.reduce(torch.add, map(of_layer, outputs.router_logits))
            found = torch.tensordot(upload(visits.to(by_token.dtype), device), by_token, 1)
        zeros = found.new_zeros(max(self.batches or [0]) + 1, *found.shape[1:])
        return zeros.index_copy(0, upload(present, device), found)

    def share(self, sums: Tensor, of_step: Tensor) -> Tensor:
        """A pass's part of the loss, before `coef`, from its `sums` and those of the whole step."""
        sent = of_step[:, 0].detach()
        tokens = (sent.sum(1, keepdim=True) / self.experts_per_token).clamp(min=1)
        return sent.shape[1] * (sent / tokens * sums[:, 1] / tokens).sum()

    def agrees(self, sums: Tensor, loss: Tensor) -> bool:
        """Whether one pass's `sums` give this loss. In 16 bits, a token may get another expert."""
        return abs(float(self.share(sums, sums)) - float(loss)) < 0.05 * float(loss)
