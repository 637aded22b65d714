"""What a model does to its head's output: scale, soft cap and real vocabulary.

Pickled models name this module, so it keeps its path.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class UnsupportedModel(ValueError):
    """The model's logits are not ones that a `Head` can describe."""


def probe_logits(width: int, device: torch.device | str) -> Tensor:
    """`[1, 1, width]` logits from -32 to 32, all exact in bf16."""
    steps = torch.arange(width, device=device) * 37 % 129 - 64
    return steps.view(1, 1, width).float() / 2


class LogitTransform(NamedTuple):
    logit_scale: float
    softcap: float | None
    vocab_size: int

    @classmethod
    def none(cls, layer: nn.Linear) -> "LogitTransform":
        return cls(1.0, None, layer.out_features)

    def confirm(self, logits: Tensor) -> None:
        """`check` on a real call, in which a model may round to bf16 at every step."""
        self.check(logits, 0 if self[:2] == (1, None) else 2e-2)

    def check(self, logits: Tensor, tolerance: float) -> None:
        """Raise unless these are what this transform makes of `probe_logits`."""
        expected = probe_logits(self.vocab_size, "cpu").double() * self.logit_scale
        if self.softcap is not None:
            expected = self.softcap * torch.tanh(expected / self.softcap)
        actual = logits.detach().cpu().double()
        same = actual.shape == expected.shape and torch.allclose(actual, expected, tolerance, 0)
        if not (same and self.logit_scale > 0):
            raise UnsupportedModel(
                "its logits are not its head's output under a scale and a soft cap: its forward, "
                "or a hook on the head, changes them in another way"
            )


Finish = LogitTransform  # its name in the pickles of format 1
