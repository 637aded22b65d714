"""A call's results and their gradients, from a source of logits.

A source sweeps its own columns and picks single logits. This joins the sweeps of several ranks,
and normalises over a support.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from policyhead._backends.interface import Backend
from policyhead._backends.torch import gradient
from policyhead._head import listed, softmax
from policyhead._head.request import Request
from policyhead._head.softmax import Entries, Scores, Upstream
from policyhead._runtime.operands import LogitRows, SoftmaxStats
from policyhead._runtime.torch_modes import first_order, working_on

Gradients = tuple[Tensor | None, ...]


class Swept(NamedTuple):
    """What a sweep leaves for the backward."""

    sums: SoftmaxStats
    odds: Tensor | None = None  # of the first rows
    jacobian: Tensor | None = None  # d logp / d hidden, each row short of its factor


class Source(Protocol):
    """A request with its large inputs. All but `zeros` need a row and a column."""

    @property
    def request(self) -> Request: ...

    @property
    def offset(self) -> Tensor | None:
        """What a shard's sweep has left out of every logit, before the scale."""

    def sweep(self) -> Swept: ...

    def pick(self, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits at `ids` [n, K] before their scale, 0 at -1; and the soft cap's derivative."""

    def dense(self, swept: Swept, upstream: Upstream, again: bool) -> Gradients:
        """`again` says that an earlier backward has consumed `swept.odds`."""

    def sparse(self, entries: Entries) -> Gradients:
        """From a gradient that is 0 but at these entries, among which an id may repeat."""

    def zeros(self) -> Gradients: ...

    def finish(self, gradients: Gradients) -> Gradients:
        """Add the other ranks' parts."""


class Saved(NamedTuple):
    """Flat, for autograd. What a call did not need is None."""

    shift: Any = None
    gap: Any = None
    others: Any = None
    moment: Any = None
    odds: Any = None
    jacobian: Any = None
    listed: Any = None  # [n, K] final logits
    cap_slopes: Any = None  # [n, K]
    shards: Any = None  # [4, n, ranks]: normaliser, logp, entropy, and 1 at the target's rank

    @property
    def swept(self) -> Swept:
        return Swept(SoftmaxStats(*self[:4]), self.odds, self.jacobian)


class _Softmax:
    """Over the few columns of a support, or over the ranks' normalisers."""

    def __init__(self, backend: Backend, logits: Tensor, targets: Tensor, entropy: bool) -> None:
        places = torch.arange(len(logits), device=logits.device)
        self.backend = backend
        self.rows = LogitRows(logits.contiguous(), places, targets, logits.new_ones(len(logits)))
        self.sums = backend.logit_sums(self.rows, entropy)

    @property
    def normaliser(self) -> Tensor:
        return softmax.normaliser(self.sums, self.rows.scales)

    def grads(self, upstream: Upstream) -> Tensor:
        out, places = torch.empty_like(self.rows.logits), self.rows.places
        slopes = softmax.slopes(self.sums, self.rows.scales, upstream)
        self.backend.logit_grads(self.rows, self.sums.shift, slopes, places, out, places)
        return out


class _Ranks:
    """Drawing a token is drawing a rank, and then one of its columns."""

    def __init__(self, request: Request, shards: Tensor) -> None:
        self.entropy = request.entropy
        normalisers, self.logps, self.entropies, self.owners = shards
        self.choice = _Softmax(request.backend, normalisers, self.owners.argmax(1), self.entropy)
        self.shares = (normalisers - self.choice.normaliser[:, None]).exp()
        self.mean_entropy = (self.shares * self.entropies).sum(1)

    def scores(self) -> tuple[Tensor, Tensor | None]:
        logp, entropy = softmax.scores(self.choice.sums, self.entropy)
        logp = logp + self.logps.gather(1, self.choice.rows.targets[:, None])[:, 0]
        return logp, None if entropy is None else entropy + self.mean_entropy

    def upstream(self, whole: Upstream, rank: int) -> Upstream:
        normaliser, entropy = self.choice.grads(whole)[:, rank], None
        if whole.entropy is not None:
            entropy = whole.entropy * self.shares[:, rank]
            normaliser = normaliser + entropy * (self.entropies[:, rank] - self.mean_entropy)
        return Upstream(whole.logp * self.owners[:, rank], entropy, normaliser)


def _has_columns(request: Request) -> bool:
    return request.shard is None or request.shard.rows > 0


def _local(request: Request, ids: Tensor) -> Tensor:
    return ids if request.shard is None else request.shard.local(ids)


def _support(request: Request, logits: Tensor, width: int) -> _Softmax:
    return _Softmax(request.backend, logits[:, :width], torch.zeros_like(request.targets), False)


def _whole_vocabulary(source: Source) -> tuple[Scores, Callable[[], Tensor], Saved]:
    """The scores, how to get their normaliser, and what the backward needs."""
    request = source.request
    if _has_columns(request):
        sums, *kept = source.sweep()
    else:
        zeros = torch.zeros_like(request.scales)
        sums, kept = SoftmaxStats(zeros - torch.inf, zeros, zeros, zeros), []
    logp, entropy = softmax.scores(sums, request.entropy)
    saved = Saved(*sums, *kept)
    if request.shard is None or request.owned is None:
        return Scores(logp, entropy), lambda: softmax.normaliser(sums, request.scales), saved
    normaliser = softmax.normaliser(sums, request.scales)
    if source.offset is not None:
        normaliser = normaliser + source.offset * request.scales
    mine = (normaliser, logp, sums.moment if entropy is None else entropy)
    shards = request.shard.gathered(torch.stack([*mine, request.owned.to(logp.dtype)]))
    ranks = _Ranks(request, shards)
    return Scores(*ranks.scores()), lambda: ranks.choice.normaliser, saved._replace(shards=shards)


def _empty(request: Request) -> Scores:
    lists, new = request.lists, request.scales.new_empty
    extra = new(lists.absent_extras.shape) if lists is not None and lists.has_extra else None
    return Scores(new(0), new(0) if request.entropy else None, extra)


def forward(source: Source) -> tuple[Scores, Saved]:
    request, lists = source.request, source.request.lists
    if not len(request.live):
        return _empty(request), Saved()
    scores, saved = Scores(request.scales), Saved()
    if request.entropy or not request.restricted:
        scores, normaliser, saved = _whole_vocabulary(source)
    if lists is None:
        return scores, saved
    logits, slopes = request.scales.new_zeros(()).expand(lists.ids.shape), None
    if _has_columns(request) and lists.ids.numel():
        logits, slopes = source.pick(_local(request, lists.ids))
    logits = logits * request.scales[:, None]
    if request.shard is not None:
        request.shard.summed(logits)
    logits.masked_fill_(lists.ids < 0, -torch.inf)
    if request.restricted:
        support = _support(request, logits, lists.support_width)
        scores = scores._replace(logp=softmax.scores(support.sums, False)[0])
    if lists.has_extra:
        level = support.normaliser if request.restricted else normaliser()
        extra = logits[:, lists.support_width :] - level[:, None]
        scores = scores._replace(extra_logp=extra.masked_fill_(lists.absent_extras, 0.0))
    return scores, saved._replace(listed=logits, cap_slopes=slopes)


def _split(request: Request, saved: Saved, grads: Scores) -> tuple[Upstream | None, Tensor | None]:
    """The gradient that spans the vocabulary, and the one for the listed logits alone."""
    lists, upstream = request.lists, Upstream(grads.logp, grads.entropy)
    if lists is None or (grads.extra_logp is None and not request.restricted):
        return upstream, None
    extra = grads.logp.new_zeros(lists.absent_extras.shape)
    if grads.extra_logp is not None:
        extra = grads.extra_logp.masked_fill(lists.absent_extras, 0.0)
        upstream = upstream._replace(normaliser=-extra.sum(1))
    if not request.restricted:
        return upstream, extra if extra.numel() else None
    support = _support(request, saved.listed, lists.support_width)
    direct = torch.cat([support.grads(upstream._replace(entropy=None)), extra], 1)
    if grads.entropy is None:
        return None, direct
    return Upstream(torch.zeros_like(grads.logp), grads.entropy), direct


def _overrides(request: Request, saved: Saved, upstream: Upstream, direct: Entries) -> Entries:
    """Both parts of the gradient at the listed ids, added here because they may cancel."""
    (ids, values), order = listed.merged(direct)
    sums = saved.swept.sums
    x = softmax.exponents(saved.listed.gather(1, order), sums, request.scales)
    found, columns = (ids == request.targets[:, None]).max(1)
    slopes = softmax.slopes(sums, request.scales, upstream)
    spread = gradient(x.exp(), x, columns.where(found, -1), slopes)
    if saved.cap_slopes is not None:
        spread *= saved.cap_slopes.gather(1, order)
    # Another rank's logit gives any value here, which would set fp16's scale for the gradient.
    return Entries(ids, (values + spread).masked_fill_(ids < 0, 0.0))


def _own_part(source: Source, saved: Saved, grads: Scores, again: bool) -> Gradients:
    request = source.request
    if not (len(request.live) and _has_columns(request)):
        return source.zeros()
    upstream, direct = _split(request, saved, grads)
    if upstream is not None and request.shard is not None:
        upstream = _Ranks(request, saved.shards).upstream(upstream, request.shard.group.rank())
    if direct is not None and request.lists is not None:
        direct = direct * request.scales[:, None]
        if saved.cap_slopes is not None:
            direct *= saved.cap_slopes
        ids = _local(request, request.lists.ids)
        entries = Entries(ids, direct.masked_fill_(ids < 0, 0.0))
        if upstream is None:
            return source.sparse(entries)
        upstream = upstream._replace(entries=_overrides(request, saved, upstream, entries))
    return source.zeros() if upstream is None else source.dense(saved.swept, upstream, again)


def backward(source: Source, saved: Saved, grads: Gradients, again: bool = False) -> Gradients:
    """`grads` is in the order of `Scores`, with None for a result that the loss did not use."""
    logp = torch.zeros_like(source.request.scales) if grads[0] is None else grads[0]
    return source.finish(_own_part(source, saved, Scores(logp, *grads[1:]), again))


class Score(torch.autograd.Function):
    """`apply(bind, *inputs)` gives the fields of `Scores`, from the source `bind(*inputs)`."""

    @staticmethod
    def forward(ctx: Any, bind: Callable[..., Source], *inputs: Any) -> Gradients:
        with working_on(inputs[0].device):
            scores, saved = forward(bind(*inputs))
        ctx.bind, ctx.inputs, ctx.spent = bind, len(inputs), False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *saved)
        return tuple(scores)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.inputs], Saved(*tensors[ctx.inputs :])
        again, ctx.spent = ctx.spent, True
        with working_on(inputs[0].device):
            return None, *backward(ctx.bind(*inputs), saved, grads, again)
