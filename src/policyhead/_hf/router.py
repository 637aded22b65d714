"""The load-balancing loss of a mixture of experts, over a whole step however it is cut.

With E experts, it is `E * sum(f * P)`, where f is the share of tokens that are sent to each expert
and P its mean probability, over all layers (Switch Transformers, arXiv:2101.03961, eq. 4 to 6).
Only P has a gradient. So once the step's f is known, the loss is a sum over its passes.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from policyhead._packing.packs import Pack
from policyhead._runtime import checks
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import without_autocast


def _setting(model: Any, *names: str) -> Any:
    holders = model, model.config.get_text_config()
    return next((getattr(x, name) for x in holders for name in names if hasattr(x, name)), None)


@dataclass(frozen=True)
class RouterLoss:
    coef: float
    experts_per_token: int

    @classmethod
    def asked_for(cls, model: Any) -> "RouterLoss | None":
        coef = _setting(model, "router_aux_loss_coef", "aux_loss_coef")
        if not (coef and getattr(model.config.get_text_config(), "output_router_logits", False)):
            return None
        return cls(coef, _setting(model, "num_experts_per_tok", "moe_top_k") or 1)

    def sums(self, pack: Pack, outputs: Any) -> Tensor:
        """`[2, E]`: the tokens sent to each expert, and the sum of its probabilities.

        A token counts once for each rollout that holds it, and padding not at all. The pack's
        entries are scored from their first token on.
        """
        first = outputs.router_logits[0]
        visits = torch.bincount(pack.scored, minlength=pack.ids.numel())
        visits = upload(visits, first.device)[:, None]
        layers = []
        with without_autocast(first.device):
            for logits in outputs.router_logits:
                logits = logits.to(first.device).reshape(len(visits), -1)
                p = logits.softmax(-1, dtype=checks.accum_dtype(logits.dtype))
                sent = torch.zeros_like(p).scatter(1, p.topk(self.experts_per_token).indices, 1.0)
                layers.append((torch.stack([sent, p]) * visits).sum(1))
        return torch.stack(layers).sum(0)

    def share(self, sums: Tensor, of_step: Tensor) -> Tensor:
        """A pass's part of the loss, before `coef`, from its `sums` and those of the whole step."""
        sent = of_step[0].detach()
        tokens = (sent.sum() / self.experts_per_token).clamp(min=1)
        return len(sent) * (sent / tokens * sums[1] / tokens).sum()
