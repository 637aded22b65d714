"""The head as two custom ops, which `torch.compile(fullgraph=True)` takes as they are.

What the forward keeps depends on the mask's values, so it cannot be an output. It rides on the
storage of a one-byte ticket instead. That is only a cache: without it the backward starts afresh.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head import from_logits, scoring
from policyhead._head.from_hidden import HiddenSource
from policyhead._head.job import Call
from policyhead._head.plan import Wanted
from policyhead._head.records import Compute, Head, LogProbs
from policyhead._head.request import Query
from policyhead._head.softmax import Scores
from policyhead._runtime import checks
from policyhead._runtime.live import DeviceChecks, LiveIndex
from policyhead._runtime.torch_modes import working_on

_TENSORS = 8
_SCHEMA = (
    "Tensor source, Tensor? weight, Tensor? bias, Tensor targets, Tensor? mask, "
    "Tensor? temperatures, Tensor? support, Tensor? extra_ids, float temperature, bool entropy, "
    "float logit_scale, float? softcap, SymInt? vocab_size, str backend, SymInt? workspace_bytes, "
    "bool round_logits, ScalarType dtype, bool[] wanted"
)


class _Arguments(NamedTuple):
    """In the order of `_SCHEMA`. With no `weight`, `source` holds logits."""

    source: Tensor
    weight: Tensor | None
    bias: Tensor | None
    targets: Tensor
    mask: Tensor | None
    temperatures: Tensor | None
    support: Tensor | None
    extra_ids: Tensor | None
    temperature: float
    entropy: bool
    logit_scale: float
    softcap: float | None
    vocab_size: int | None
    backend: Any
    workspace_bytes: int | None
    round_logits: bool
    dtype: torch.dtype  # of the matmul, since a compiled graph runs outside autocast
    wanted: list[bool]

    @property
    def inputs(self) -> tuple[Any, ...]:
        return (self.source,) if self.weight is None else self[:3]

    def prepare(self) -> tuple[LiveIndex, Callable[..., scoring.Source]]:
        temperature = self.temperature if self.temperatures is None else self.temperatures.detach()
        lists = (self.support, self.extra_ids)
        query = Query(self.targets, self.mask, temperature, self.entropy, *lists)
        compute = Compute(
            backend=self.backend,
            workspace_bytes=self.workspace_bytes,
            round_logits=self.round_logits,
        )
        if self.weight is None:
            return from_logits.prepare(self.source, query, compute)
        head = Head(
            self.weight, bias=self.bias, logit_scale=self.logit_scale, softcap=self.softcap,
            vocab_size=self.vocab_size,
        )  # fmt: skip
        call = Call(self.source, head, query, compute, self.dtype)
        call.wanted = Wanted(*self.wanted)
        job = call.job(DeviceChecks.of(self.targets, self.mask))
        return job.live, functools.partial(HiddenSource, job)


def _forward(given: _Arguments) -> tuple[Scores, tuple[Any, ...]]:
    live, bind = given.prepare()
    with working_on(given.source.device):
        scores, saved = scoring.forward(bind(*given.inputs))
    return scores.map(live.spread), (live, bind, saved)


def _filled(scores: Any, like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(like.new_empty(0) if x is None else x.contiguous() for x in scores)


@torch.library.custom_op(
    "policyhead::score",
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def score(*args: Any) -> tuple[Tensor, ...]:
    """logp, entropy, extra logp, and the ticket."""
    given = _Arguments(*args)
    with torch.no_grad():
        scores, kept = _forward(given)
    ticket = given.source.new_zeros(1, dtype=torch.uint8)
    if any(given.wanted):
        vars(ticket.untyped_storage())["kept"] = kept
    return *_filled(scores, scores.logp), ticket


@score.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    given = _Arguments(*args)
    logp = given.source.new_empty(given.targets.shape, dtype=checks.accum_dtype(given.dtype))
    entropy = torch.empty_like(logp) if given.entropy else None
    extra = None if given.extra_ids is None else logp.new_empty(given.extra_ids.shape)
    return *_filled((logp, entropy, extra), logp), logp.new_empty(1, dtype=torch.uint8)


@torch.library.custom_op(
    "policyhead::score_backward",
    mutates_args=(),
    schema=(
        "(Tensor ticket, Tensor? logp_grad, Tensor? entropy_grad, Tensor? extra_grad, "
        f"{_SCHEMA}) -> Tensor[]"
    ),
    tags=(torch.Tag.cudagraph_unsafe,),
)
def score_backward(ticket: Tensor, *args: Any) -> list[Tensor]:
    """The gradients that are wanted."""
    given = _Arguments(*args[3:])
    with torch.no_grad():
        live, bind, saved = vars(ticket.untyped_storage()).pop("kept", None) or _forward(given)[1]
        upstream = tuple(None if grad is None else live.take(grad) for grad in args[:3])
        with working_on(ticket.device):
            grads = scoring.backward(bind(*given.inputs), saved, upstream)
    pairs = zip(grads, given.inputs, strict=True)
    return [grad.to(x.dtype) for grad, x in pairs if grad is not None]


@score_backward.register_fake
def _(ticket: Tensor, *args: Any) -> list[Tensor]:
    given = _Arguments(*args[3:])
    return [x.new_empty(x.shape) for x, on in zip(given.inputs, given.wanted, strict=False) if on]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[3], *inputs[:_TENSORS])


def _differentiate(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    ticket, *tensors = ctx.saved_tensors
    given = _Arguments(*tensors, *ctx.options)
    entropy = grads[1] if given.entropy else None
    extra = None if given.extra_ids is None else grads[2]
    found = iter(score_backward(ticket, grads[0], entropy, extra, *given))
    return *(next(found) if on else None for on in given.wanted), *(None,) * (len(given) - 3)


score.register_autograd(_differentiate, setup_context=_keep)


def logprobs(
    source: Tensor, head: Head | None, query: Query, compute: Compute, dtype: torch.dtype
) -> LogProbs:
    """From checked hidden states and a head, or from checked logits."""
    if compute.tolerance or (head is not None and head.group is not None):
        raise ValueError(
            "a tolerance and a vocabulary-parallel head need a graph break; use fullgraph=False"
        )
    inputs = (source, None, None) if head is None else (source, head.weight, head.bias)
    form = (1.0, None, None) if head is None else (head.logit_scale, head.softcap, head.vocab_size)
    temperatures = (query.temperature, 1.0)
    if not isinstance(query.temperature, Tensor):
        temperatures = (None, query.temperature)  # type: ignore[assignment]
    logp, entropy, extra, _ = score(
        *inputs, query.targets, query.mask, temperatures[0], query.support, query.extra_ids,
        temperatures[1], query.entropy, *form, compute.backend, compute.workspace_bytes,
        compute.round_logits, dtype,
        [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs],
    )  # fmt: skip
    return LogProbs(
        logp,
        entropy if query.entropy else None,
        None if query.extra_ids is None else extra,
        _unrestricted=query.support is None,
    )
