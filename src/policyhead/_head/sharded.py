"""A vocabulary that is cut over ranks: where this rank's rows lie, and how results are joined.

Drawing a token is drawing a rank, and then one of that rank's columns. So each rank scores its own
columns with a plain scorer, and a second, small softmax over the ranks' normalisers joins them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._backends.interface import Backend
from policyhead._head import softmax
from policyhead._head.scorer import ForwardCache, Gradients, SmallSoftmax, VocabScorer
from policyhead._head.softmax import RowGrads, RowOutputs, SparseLogitGrad
from policyhead._runtime import checks, collectives
from policyhead._runtime.operands import SoftmaxStats


class Shard(NamedTuple):
    group: "collectives.ProcessGroup"
    start: int
    rows: int  # the real ones, which may be none
    vocab: int  # of all ranks
    owned: Any = None  # which of the live rows have their target here

    def local(self, ids: Tensor) -> Tensor:
        """Ids counted from this shard's start, and -1 for those outside it."""
        ids = ids - self.start
        return ids.masked_fill((ids < 0) | (ids >= self.rows), -1)

    def summed(self, tensor: Tensor) -> Tensor:
        """In place."""
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new last axis."""
        everyone = tensor.new_zeros(*tensor.shape, self.group.size())
        everyone[..., self.group.rank()] = tensor
        return self.summed(everyone)


def local_part(name: str, tensor: Any, group: "collectives.ProcessGroup", cut: bool = True) -> Any:
    """A DTensor's own rows, if it is `cut` over `group` alone or else not at all."""
    if not checks.is_dtensor(tensor):
        return tensor
    mesh, ranks = tensor.device_mesh, dist.get_process_group_ranks(group)
    cuts = [(axis, how) for axis, how in enumerate(tensor.placements) if not how.is_replicate()]
    over_group = [
        how.is_shard(0) and dist.get_process_group_ranks(mesh.get_group(axis)) == ranks
        for axis, how in cuts
    ]
    if over_group != [True] * cut:
        expected = "Shard(0) over the head's group and otherwise " if cut else ""
        raise ValueError(
            f"{name} is a DTensor placed as {tuple(tensor.placements)}, but must be "
            f"{expected}replicated. Under FSDP2, make this call inside the forward of the module "
            "that owns the weight"
        )
    return tensor.to_local()


def locate(
    group: "collectives.ProcessGroup",
    start: int | None,
    rows: int,
    vocab_size: int | None,
    targets: Tensor,
) -> Shard:
    """Check that the shards tile one vocabulary. With no `start`, they lie in the ranks' order.

    `targets` is -1 where masked. Every rank raises, or none does.
    """
    flat = targets.reshape(-1)
    digest = ((flat + 2) * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
    layout = flat.new_tensor([start or 0, rows, vocab_size or 0])
    everyone = Shard(group, 0, 0, 0).all_gather(torch.cat([layout, digest[None]]))
    # A host sync: the vocabulary's size bounds the targets.
    starts, lengths, sizes, digests = everyone.tolist()
    if len(set(digests)) > 1 or len(set(sizes)) > 1:
        raise ValueError(
            "the ranks of the head's group must pass the same targets, mask and vocab_size. That "
            "group is the tensor-parallel one; FSDP's ranks, which hold different tokens, are not"
        )
    if start is None:
        starts = [sum(lengths[:rank]) for rank in range(len(lengths))]
    end = 0
    for first, length in sorted(zip(starts, lengths, strict=True)):
        if length and first != end:
            raise ValueError(
                "the ranks' rows must cover the vocabulary once, but vocab_start is "
                f"{starts} and their lengths are {lengths}"
            )
        end += length
    if (vocab := vocab_size or end) > end:
        raise ValueError(f"vocab_size={vocab} exceeds the {end} rows of all ranks")
    start = starts[group.rank()]
    return Shard(group, start, max(0, min(rows, vocab - start)), vocab)


class _Joined:
    """The softmax over the ranks, from what each found on its own columns."""

    def __init__(self, backend: Backend, by_rank: Tensor, entropy: bool) -> None:
        normalisers, self.logps, self.entropies, self.owners = by_rank
        self.choice = SmallSoftmax(backend, normalisers, self.owners.argmax(1), entropy)
        self.shares = (normalisers - self.choice.normaliser()[:, None]).exp()
        self.mean_entropy = (self.shares * self.entropies).sum(1)

    def outputs(self) -> RowOutputs:
        logp, entropy, *_ = self.choice.outputs()
        logp = logp + self.logps.gather(1, self.choice.rows.targets[:, None])[:, 0]
        return RowOutputs(logp, None if entropy is None else entropy + self.mean_entropy)

    def grads_for(self, rank: int, whole: RowGrads) -> RowGrads:
        normaliser, entropy = self.choice.logit_grad(whole)[:, rank], None
        if whole.entropy is not None:
            entropy = whole.entropy * self.shares[:, rank]
            normaliser = normaliser + entropy * (self.entropies[:, rank] - self.mean_entropy)
        return RowGrads(whole.logp * self.owners[:, rank], entropy, normaliser)


def _recentred(bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The bias less an offset, and that offset, which is 0 unless the bias bans the whole shard.

    Logits that are all -inf, or too low for `dtype` to tell apart, have no softmax of their own.
    So the shard is scored without the ban, which is then added to its normaliser.
    """
    top = bias.max()
    offset = top.where(top.to(dtype) < -1 / torch.finfo(dtype).eps, 0.0)
    return (bias - offset).masked_fill_(bias == offset, 0.0), offset.to(dtype)


class ShardedScorer(VocabScorer):
    def __init__(
        self,
        bind: Callable[..., VocabScorer],
        inputs: tuple[Any, ...],
        shard: Shard,
        backend: Backend,
        *,
        entropy: bool,
        capped: bool,
    ) -> None:
        """`bind(hidden, weight, bias)` gives the plain scorer of this rank's columns."""
        hidden, weight, bias, _ = inputs
        self.shard, self.backend, self.entropy, self.dtype = shard, backend, entropy, hidden.dtype
        self.offset: Tensor | None = None
        if bias is not None and shard.rows and not capped:  # a soft cap keeps every logit in range
            dtype = checks.accum_dtype(hidden.dtype, weight.dtype)
            bias, self.offset = _recentred(bias.detach()[: shard.rows], dtype)
        self.inner = bind(hidden, weight, bias)
        self.scales = self.inner.scales

    def forward(self) -> tuple[RowOutputs, ForwardCache]:
        if self.shard.rows:
            own, cache = self.inner.forward()
        else:  # a normaliser of -inf gives this rank no share
            zeros = torch.zeros_like(self.scales)
            stats = SoftmaxStats(zeros - torch.inf, zeros, zeros, zeros)
            own, cache = softmax.outputs(stats, self.entropy), ForwardCache(*stats)
        normaliser = self.inner.normaliser(cache)
        if self.offset is not None:
            normaliser = normaliser + self.offset * self.scales
        entropy = torch.zeros_like(own.logp) if own.entropy is None else own.entropy
        mine = torch.stack([normaliser, own.logp, entropy, self.shard.owned.to(own.logp.dtype)])
        cache = cache._replace(by_rank=self.shard.all_gather(mine))
        return self._joined(cache).outputs(), cache

    def _joined(self, cache: ForwardCache) -> _Joined:
        return _Joined(self.backend, cache.by_rank, self.entropy)

    def normaliser(self, cache: ForwardCache) -> Tensor:
        return self._joined(cache).choice.normaliser()

    def gather_logits(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, softcap_grad, ids = self.scales.new_zeros(ids.shape), None, self.shard.local(ids)
        if self.shard.rows:
            logits, softcap_grad = self.inner.gather_logits(ids)
        if self.offset is not None:
            logits += self.offset.where(ids >= 0, 0.0)
        return self.shard.summed(logits), softcap_grad

    def input_grads(
        self, cache: ForwardCache, dense: RowGrads | None, sparse: SparseLogitGrad | None
    ) -> Gradients:
        if not self.shard.rows:
            dense = sparse = None
        if dense is not None:
            dense = self._joined(cache).grads_for(self.shard.group.rank(), dense)
        if sparse is not None:
            ids = self.shard.local(sparse.ids)
            sparse = SparseLogitGrad(ids, sparse.values.masked_fill(ids < 0, 0.0))
        hidden, *head = self.inner.input_grads(cache, dense, sparse)
        return None if hidden is None else self.shard.summed(hidden).to(self.dtype), *head
