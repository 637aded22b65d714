"""What every way of scoring a call offers, and the autograd Function that runs one.

`execute.HiddenScorer` and `logits.LogitScorer` are the plain scorers. `sharded.ShardedScorer` and
`gathered.GatheredScorer` each wrap another one, and a plain call never meets them.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from policyhead._backends.interface import Backend
from policyhead._head import softmax
from policyhead._head.softmax import RowGrads, RowOutputs, SparseLogitGrad
from policyhead._runtime.operands import LOWEST_EXPONENT, LogitRows, SoftmaxStats
from policyhead._runtime.torch_modes import first_order, working_on

Gradients = tuple[Tensor | None, ...]  # one for each of a call's large inputs


class ForwardCache(NamedTuple):
    """What a forward leaves for the backward. It is flat, so that autograd can hold its tensors."""

    shift: Any = None  # this and the next three are the `SoftmaxStats`
    target_exponent: Any = None
    odds_sum: Any = None
    weighted_odds_sum: Any = None
    odds: Any = None  # of the first rows
    jacobian: Any = None
    gathered_logits: Any = None  # [n, K] final logits, at the support and the extra ids
    softcap_grad: Any = None  # [n, K], at the same ids
    by_rank: Any = None  # [4, n, ranks]: normaliser, logp, entropy, and 1 at the target's rank
    consumed: bool = False  # an earlier backward has written over `odds`

    @property
    def stats(self) -> SoftmaxStats:
        return SoftmaxStats(*self[:4])

    def with_entries(
        self, dense: RowGrads, sparse: SparseLogitGrad | None, targets: Tensor, scales: Tensor
    ) -> RowGrads:
        """Add the two parts of the gradient at the gathered ids, in fp32, since they may cancel."""
        if sparse is None:
            return dense
        (ids, values), order = sparse.merged()
        # The upper bound is for another rank's logit, which may lie far above this rank's shift.
        x = self.gathered_logits.gather(1, order) - (self.shift * scales)[:, None]
        x = x.clamp(LOWEST_EXPONENT, 80)
        found, columns = (ids == targets[:, None]).max(1)
        coefs = softmax.logit_grad_coefs(self.stats, scales, dense)
        dense_part = coefs.gradient(x.exp(), x, columns.where(found, -1))
        if self.softcap_grad is not None:
            dense_part *= self.softcap_grad.gather(1, order)
        # Whatever stands at an absent id would otherwise set fp16's scale for the gradient.
        total = (values + dense_part).masked_fill_(ids < 0, 0.0)
        return dense._replace(entries=SparseLogitGrad(ids, total))


class Scorer(Protocol):
    """A call's live rows, bound to its large inputs for one forward or one backward."""

    def forward(self) -> tuple[RowOutputs, ForwardCache]: ...

    def backward(self, cache: ForwardCache, grads: RowOutputs) -> Gradients: ...


class VocabScorer(abc.ABC):
    """A scorer of logp and entropy over a whole vocabulary, with what a wrapper needs of it."""

    scales: Tensor

    @abc.abstractmethod
    def forward(self) -> tuple[RowOutputs, ForwardCache]: ...

    @abc.abstractmethod
    def gather_logits(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits at `ids` [n, K] before their scale, 0 at -1; and the soft cap's derivative."""

    @abc.abstractmethod
    def input_grads(
        self, cache: ForwardCache, dense: RowGrads | None, sparse: SparseLogitGrad | None
    ) -> Gradients:
        """From the sum of two parts; an id may repeat in `sparse`. With neither, it gives zeros."""

    def normaliser(self, cache: ForwardCache) -> Tensor:
        return softmax.normaliser(cache.stats, self.scales)

    def backward(self, cache: ForwardCache, grads: RowOutputs) -> Gradients:
        return self.input_grads(cache, RowGrads(grads.logp, grads.entropy), None)


class EmptyScorer(NamedTuple):
    """For a call with no live row, on which no kernel can be launched."""

    outputs: RowOutputs
    inputs: Gradients
    needs_grad: tuple[bool, ...]

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        return self.outputs, ForwardCache()

    def backward(self, cache: ForwardCache, grads: RowOutputs) -> Gradients:
        pairs = zip(self.inputs, self.needs_grad, strict=False)
        return tuple(x.new_zeros(x.shape) if on and x is not None else None for x, on in pairs)


def filled(grads: Gradients, like: Tensor) -> RowOutputs:
    """Autograd gives None for a result that the loss did not use, but logp's is always read."""
    return RowOutputs(torch.zeros_like(like) if grads[0] is None else grads[0], *grads[1:])


class Score(torch.autograd.Function):
    """`apply(bind, *inputs)` gives the fields of `RowOutputs`, from the scorer `bind(*inputs)`.

    The scorer is bound anew in the backward, so that autograd alone holds the large tensors and
    checkpointing or offloading can drop them.
    """

    @staticmethod
    def forward(ctx: Any, bind: Callable[..., Scorer], *inputs: Any) -> Gradients:
        with working_on(inputs[0].device):
            outputs, cache = bind(*inputs).forward()
        ctx.bind, ctx.inputs, ctx.consumed = bind, len(inputs), False
        ctx.like = outputs.logp.detach()
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *cache[:-1])
        return tuple(outputs)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        tensors = ctx.saved_tensors
        inputs, cache = tensors[: ctx.inputs], ForwardCache(*tensors[ctx.inputs :])
        cache, ctx.consumed = cache._replace(consumed=ctx.consumed), True
        with working_on(inputs[0].device):
            found = ctx.bind(*inputs).backward(cache, filled(grads, ctx.like))
        return None, *found, *[None] * (len(inputs) - len(found))


class SmallSoftmax:
    """A softmax over a few columns: those of a support, or the normalisers of a head's ranks."""

    def __init__(self, backend: Backend, logits: Tensor, targets: Tensor, entropy: bool) -> None:
        places = torch.arange(len(logits), device=logits.device)
        self.backend, self.entropy = backend, entropy
        self.rows = LogitRows(logits.contiguous(), places, targets, logits.new_ones(len(logits)))
        self.stats = backend.logit_stats(self.rows, entropy)

    def outputs(self) -> RowOutputs:
        return softmax.outputs(self.stats, self.entropy)

    def normaliser(self) -> Tensor:
        return softmax.normaliser(self.stats, self.rows.scales)

    def logit_grad(self, grads: RowGrads) -> Tensor:
        out, places = torch.empty_like(self.rows.logits), self.rows.places
        coefs = softmax.logit_grad_coefs(self.stats, self.rows.scales, grads)
        self.backend.logit_grads(self.rows, self.stats.shift, coefs, places, out, places)
        return out
