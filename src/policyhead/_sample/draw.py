"""From hidden states to logits, and from logits to a token, its log-probability and its support."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._backends.matmul import multiply
from policyhead._head.records import Head
from policyhead._packing.packs import integers
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import without_autocast

# A token is drawn in two stages, a chunk and then an id in it. So 24 random bits and fp32 sums
# resolve probabilities far below those that one draw over the whole vocabulary could.
_CHUNK = 1024
_SPARE_BYTES = 16 << 20  # for a device that must widen a 16-bit head in pieces


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. As in transformers: temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    banned_ids: tuple[int, ...] = ()
    keeps_support: bool = True

    @property
    def is_cut(self) -> bool:
        return bool(self.top_k or self.top_p or self.min_p)

    @property
    def has_support(self) -> bool:
        return self.is_cut and self.keeps_support

    @property
    def scale(self) -> float:
        """Greedy tokens are scored at a temperature of 1."""
        return 1 / (self.temperature or 1)

    def bytes_per_logit(self) -> int:
        """A sort holds the values, their int64 places and a copy of both."""
        return 48 if self.top_p and not self.top_k else 16


class Drawn(NamedTuple):
    tokens: Tensor
    logp: Tensor  # NaN if the logits were not fit to draw from
    kept: Tensor | None  # flags each row's support


def logits_of(hidden: Tensor, head: Head, dtype: torch.dtype, out: Tensor) -> Tensor:
    """Write them to `out`, never rounded. The matmul's operands are in `dtype`."""
    real = slice(head.vocab_size)
    with without_autocast(hidden.device):
        multiply(hidden.to(dtype), head.weight[real].to(dtype).T, out, _SPARE_BYTES)
        if head.adapter is not None:
            down, up = head.adapter
            low = down(hidden) if callable(down) else F.linear(hidden.to(down.dtype), down)
            out.addmm_(low.to(out.dtype), up[real].to(out.dtype).T)
    if head.bias is not None:
        out += head.bias[real]
    if head.logit_scale != 1:
        out *= head.logit_scale
    if head.softcap is not None:
        out.div_(head.softcap).tanh_().mul_(head.softcap)
    return out


def _pick(odds: Tensor, uniforms: Tensor) -> Tensor:
    """In each row, the first whose running sum passes that share of the total."""
    ladder = odds.cumsum(1)
    places = torch.searchsorted(ladder, uniforms[:, None] * ladder[:, -1:], right=True)
    return places[:, 0].clamp(max=odds.shape[1] - 1)


def plain_draw(logits: Tensor, scale: float, uniforms: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """The twin of the kernels in `_kernels/draw.py`."""
    chunk, rows = min(chunk, logits.shape[1]), torch.arange(len(logits), device=logits.device)
    scores = F.pad(logits * scale, (0, -logits.shape[1] % chunk), value=-math.inf)
    scores = scores.unflatten(1, (-1, chunk))
    log_sums = scores.logsumexp(2)
    chunks = _pick(log_sums.softmax(1), uniforms[:, 0])
    within = scores[rows, chunks]
    places = _pick(within.softmax(1), uniforms[:, 1])
    logp = within[rows, places] - log_sums.logsumexp(1)
    return (chunks * chunk + places).clamp(max=logits.shape[1] - 1), logp


class Drawer:
    """It never waits for the device."""

    def __init__(self, distribution: Distribution, device: torch.device, backend: str) -> None:
        self._distribution, self._draw = distribution, plain_draw
        self._banned = upload(integers(distribution.banned_ids), device)
        if backend == "triton":
            from policyhead._backends import triton_sampling

            self._draw = triton_sampling.draw_tokens

    def __call__(self, logits: Tensor, uniforms: Tensor) -> Drawn:
        """`logits` are `[rows, V]`, and are written over. `uniforms` are `[rows, 2]`."""
        distribution, kept = self._distribution, None
        if len(self._banned):
            logits.index_fill_(1, self._banned, -math.inf)
        if distribution.is_cut:
            logits.masked_fill_(logits < self._least_kept(logits), -math.inf)
            kept = logits > -math.inf if distribution.has_support else None
        if distribution.temperature:
            tokens, logp = self._draw(logits, distribution.scale, uniforms, _CHUNK)
        else:
            top, tokens = logits.max(1)
            logp = top - logits.logsumexp(1)
        return Drawn(tokens, logp.where(logp.isfinite(), math.nan), kept)

    def _least_kept(self, logits: Tensor) -> Tensor:
        """Each row's lowest logit that stays. Equal logits stay or go together."""
        distribution, floors = self._distribution, []
        if distribution.top_k:
            ranked = logits.topk(min(distribution.top_k, logits.shape[1])).values
            floors.append(ranked[:, -1:])
        if distribution.top_p:
            ranked = ranked if distribution.top_k else logits.sort(descending=True).values
            p = (ranked * distribution.scale).softmax(1)
            count = (p.cumsum(1) - p < distribution.top_p).sum(1, keepdim=True)
            floors.append(ranked.gather(1, (count - 1).clamp(min=0)))
        if distribution.min_p:
            floors.append(logits.amax(1, True) + math.log(distribution.min_p) / distribution.scale)
        return torch.stack(floors).amax(0)
