"""`support` and `extra_ids`: a few ids per token, whose logits are gathered one by one.

A support is the set that a top-k or top-p sampler could draw from. logp is then a small softmax
over its logits, and nothing spans the vocabulary unless the entropy is asked for.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._backends.interface import Backend
from policyhead._head.scorer import ForwardCache, Gradients, SmallSoftmax, VocabScorer
from policyhead._head.softmax import RowGrads, RowOutputs, SparseLogitGrad, equals_next
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex


def check_shapes(targets: Tensor, support: Tensor | None, extra_ids: Tensor | None) -> None:
    for name, ids in (("support", support), ("extra_ids", extra_ids)):
        if ids is not None:
            checks.integers(name, ids, targets.device)
            if ids.dim() == 0 or ids.shape[:-1] != targets.shape:
                raise ValueError(
                    f"{name} must have the shape of targets, {tuple(targets.shape)}, and one more "
                    f"axis of ids padded with -1; got {tuple(ids.shape)}"
                )


def check_values(
    pending: DeviceChecks,
    targets: Tensor,
    support: Tensor | None,
    extra_ids: Tensor | None,
    vocab: int,
) -> None:
    for name, ids in (("support", support), ("extra_ids", extra_ids)):
        if ids is not None:
            ids = ids.long()
            rule = f"{name} must lie in [0, {vocab}), or be -1 for none, at live positions"
            pending.reject((ids.clamp(-1, vocab - 1) != ids).any(-1), ids, rule)
    if support is not None:
        pending.reject(
            (support != targets[..., None]).all(-1),
            targets,
            "support must hold each live position's target, which the sampler could not have "
            "drawn otherwise (align support with targets, or mask the position)",
        )


class GatheredIds(NamedTuple):
    """Per live row: its target, the rest of its support, then its extra ids. -1 is none."""

    ids: Tensor
    support_width: int  # the columns before the extra ids; without a support, 0
    has_extra: bool

    @classmethod
    def of(
        cls, live: LiveIndex, targets: Tensor, support: Tensor | None, extra_ids: Tensor | None
    ) -> "GatheredIds":
        parts = []
        if support is not None:
            # Sorted and padded to whole vectors, so that no bit of a sum depends on the padding.
            ids = live.gather(support).int().sort(descending=True).values
            ids = ids.masked_fill(equals_next(ids) | (ids == targets[:, None]), -1)
            parts += [targets[:, None].int(), F.pad(ids, (0, -(1 + ids.shape[1]) % 16), value=-1)]
        width = sum(part.shape[1] for part in parts)
        if extra_ids is not None:
            parts.append(live.gather(extra_ids).int())
        return cls(torch.cat(parts, 1), width, extra_ids is not None)

    @property
    def absent_extras(self) -> Tensor:
        return self.ids[:, self.support_width :] < 0


class GatheredScorer(NamedTuple):
    inner: VocabScorer
    gathered: GatheredIds
    backend: Backend
    entropy: bool

    def _support(self, logits: Tensor) -> SmallSoftmax:
        targets = logits.new_zeros(len(logits), dtype=torch.int64)  # they stand in column 0
        return SmallSoftmax(self.backend, logits[:, : self.gathered.support_width], targets, False)

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        inner, (ids, support_width, has_extra) = self.inner, self.gathered
        outputs, cache = RowOutputs(inner.scales), ForwardCache()
        if self.entropy or not support_width:
            outputs, cache = inner.forward()
        logits, softcap_grad = inner.scales.new_zeros(ids.shape), None
        if ids.numel():
            logits, softcap_grad = inner.gather_logits(ids)
        logits = (logits * inner.scales[:, None]).masked_fill_(ids < 0, -torch.inf)
        if support_width:
            support = self._support(logits)
            outputs = outputs._replace(logp=support.outputs().logp)
        if has_extra:
            normaliser = support.normaliser() if support_width else inner.normaliser(cache)
            extra = logits[:, support_width:] - normaliser[:, None]
            outputs = outputs._replace(extra_logp=extra.masked_fill_(ids[:, support_width:] < 0, 0))
        return outputs, cache._replace(gathered_logits=logits, softcap_grad=softcap_grad)

    def backward(self, cache: ForwardCache, grads: RowOutputs) -> Gradients:
        dense, direct = self._split(cache, grads)
        if direct is None:
            return self.inner.input_grads(cache, dense, None)
        direct = direct * self.inner.scales[:, None]
        if cache.softcap_grad is not None:
            direct *= cache.softcap_grad
        sparse = SparseLogitGrad(self.gathered.ids, direct.masked_fill_(self.gathered.ids < 0, 0.0))
        return self.inner.input_grads(cache, dense, sparse)

    def _split(
        self, cache: ForwardCache, grads: RowOutputs
    ) -> tuple[RowGrads | None, Tensor | None]:
        """The gradient that spans the vocabulary, and the one for the gathered logits alone."""
        absent, dense = self.gathered.absent_extras, RowGrads(grads.logp, grads.entropy)
        extra = grads.logp.new_zeros(absent.shape)
        if grads.extra_logp is not None:  # each is its own logit, less the normaliser
            extra = grads.extra_logp.masked_fill(absent, 0.0)
            dense = dense._replace(normaliser=-extra.sum(1))
        if not self.gathered.support_width:
            return dense, extra if grads.extra_logp is not None and extra.numel() else None
        within = self._support(cache.gathered_logits).logit_grad(dense._replace(entropy=None))
        direct = torch.cat([within, extra], 1)
        if grads.entropy is None:
            return None, direct
        return RowGrads(torch.zeros_like(grads.logp), grads.entropy), direct
