"""The usual PyTorch code for a DAPO loss. It shares nothing with what it is compared to."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._loss.batch import Batch


def dapo(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The token-mean loss, and logp. `logits` has a row for each live token."""
    live = batch.targets >= 0
    logp = -F.cross_entropy(logits, batch.targets[live], reduction="none")
    ratio = (logp - (logp.detach() if batch.old_logp is None else batch.old_logp[live])).exp()
    advantages = cast(Tensor, batch.advantages)[:, None].expand_as(live)[live]
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages).mean()
    return loss, logp
