"""The head as two custom ops, which `torch.compile(fullgraph=True)` takes as they are.

What the forward keeps depends on the mask's values, so it cannot be an output. It rides on the
storage of a one-byte ticket instead. That is only a cache: without it the backward starts afresh.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from policyhead._head import execute, scorer
from policyhead._head.problem import HeadArgs, prepare
from policyhead._head.records import LogProbs
from policyhead._head.softmax import RowOutputs
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import working_on

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float: "float",
    float | None: "float?",
    int | None: "SymInt?",
    bool: "bool",
    list[bool]: "bool[]",
    str: "str",
    torch.dtype: "ScalarType",
}
# The ops take the first fields of `HeadArgs`, which begin with the tensors.
_HINTS = list(HeadArgs.__annotations__.items())[: HeadArgs._fields.index("tolerance")]
_FIELDS = {name: _SCHEMA_TYPES[kind] for name, kind in _HINTS}
_SCHEMA = ", ".join(f"{kind} {name}" for name, kind in _FIELDS.items())
_TENSORS = sum(kind.startswith("Tensor") for kind in _FIELDS.values())


def _forward(args: HeadArgs) -> tuple[RowOutputs, tuple[Any, ...]]:
    problem = prepare(args)
    bind = functools.partial(execute.scorer_for, problem, problem.schedule())
    with working_on(args.source.device):
        outputs, cache = bind(*args.inputs).forward()
    return outputs.map(problem.live.scatter), (problem, bind, cache)


def _without_none(outputs: Any, like: Tensor) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(like.new_empty(0) if x is None else x.contiguous() for x in outputs)


@torch.library.custom_op(
    "policyhead::score",
    mutates_args=(),
    schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    tags=(torch.Tag.cudagraph_unsafe,),
)
def score(*args: Any) -> tuple[Tensor, ...]:
    """logp, entropy, extra logp, and the ticket."""
    given = HeadArgs(*args)
    with torch.no_grad():
        outputs, kept = _forward(given)
    ticket = given.source.new_zeros(1, dtype=torch.uint8)
    if any(given.needs_grad):
        vars(ticket.untyped_storage())["kept"] = kept
    return *_without_none(outputs[:3], outputs.logp), ticket


@score.register_fake
def _(*args: Any) -> tuple[Tensor, ...]:
    given = HeadArgs(*args)
    logp = given.source.new_empty(given.targets.shape, dtype=checks.accum_dtype(given.dtype))
    entropy = torch.empty_like(logp) if given.entropy else None
    extra = None if given.extra_ids is None else logp.new_empty(given.extra_ids.shape)
    return *_without_none((logp, entropy, extra), logp), logp.new_empty(1, dtype=torch.uint8)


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
    """The gradients that are needed."""
    given = HeadArgs(*args[3:])
    with torch.no_grad():
        kept = vars(ticket.untyped_storage()).pop("kept", None)
        problem, bind, cache = kept or _forward(given)[1]
        rows = tuple(None if grad is None else problem.live.gather(grad) for grad in args[:3])
        with working_on(ticket.device):
            grads = bind(*given.inputs).backward(cache, scorer.filled(rows, problem.scales))
    pairs = zip(grads, given.inputs[:3], strict=True)
    return [grad.to(x.dtype) for grad, x in pairs if grad is not None]


@score_backward.register_fake
def _(ticket: Tensor, *args: Any) -> list[Tensor]:
    given = HeadArgs(*args[3:])
    return [
        x.new_empty(x.shape) for x, on in zip(given.inputs, given.needs_grad, strict=False) if on
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.options = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[3], *inputs[:_TENSORS])


def _differentiate(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
    ticket, *tensors = ctx.saved_tensors
    given = HeadArgs(*tensors, *ctx.options)
    entropy = grads[1] if given.entropy else None
    extra = None if given.extra_ids is None else grads[2]
    found = iter(score_backward(ticket, grads[0], entropy, extra, *tensors, *ctx.options))
    return *(next(found) if on else None for on in given.needs_grad), *(None,) * (len(_FIELDS) - 3)


score.register_autograd(_differentiate, setup_context=_keep)


def logprobs(args: HeadArgs) -> LogProbs:
    if args.tolerance or args.group is not None or args.teacher is not None:
        raise ValueError(
            "a tolerance, a teacher and a vocabulary-parallel head need a graph break; use "
            "fullgraph=False"
        )
    logp, entropy, extra, _ = score(*args[: len(_FIELDS)])
    return LogProbs(
        logp,
        entropy if args.entropy else None,
        None if args.extra_ids is None else extra,
        _unrestricted=args.support is None,
    )
