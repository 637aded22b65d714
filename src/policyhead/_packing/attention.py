"""Causal attention over a prefix tree, as an operator that `torch.compile` takes whole.

Tensors are `[tokens, heads, width]`. The Triton kernels serve 16-bit inputs on a GPU. Their twins
here serve everything else, a tile of queries at a time, so that memory never grows with the square
of the row's length.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._backends import interface as backends
from policyhead._backends.matmul import spans
from policyhead._runtime import checks
from policyhead._runtime.operands import AttentionRules, upload
from policyhead._runtime.torch_modes import autocast_dtype, first_order, working_on

PLAIN_TILE = 256  # queries
_KERNELS_WIDEST = 512


class _Reads(threading.local):
    count = 0
    kept: "KeptOutputs | None" = None


_reads = _Reads()


class KeptOutputs:
    """For one checkpointed layer, whose replays take attention's results from its first run."""

    def __init__(self) -> None:
        self._results: list[tuple[Tensor, Tensor]] = []
        self._next = 0

    def run(self, layer: Callable[..., Any], *args: Any) -> Any:
        try:
            _reads.kept, self._next = self, 0
            return layer(*args)
        finally:
            _reads.kept = None

    def results(self, attend: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        if self._next == len(self._results):
            self._results.append(attend())
        (out, log_sums), self._next = self._results[self._next], self._next + 1
        return out.detach(), log_sums.detach()  # so that these hold no graph


def count_read() -> None:
    _reads.count += 1


def reads() -> int:
    """How many times a layer has read a tree in this thread, compiled or not."""
    return _reads.count


def _tiles(
    query: Tensor, key: Tensor, rules: AttentionRules
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | float]]:
    """Each tile's rows, the keys that any of them sees, their scores, and the cap's derivative.

    `query` is `[key heads, group, tokens, width]` and `key` is `[key heads, 1, tokens, width]`.
    """
    ends, positions = rules.ends, rules.positions
    for rows in spans(len(ends), PLAIN_TILE):
        keys = (ends[: rows.stop] > rows.start).nonzero()[:, 0]
        if rules.window is not None:
            keys = keys[positions[rows].min() - positions[keys] < rules.window]
        queries = torch.arange(rows.start, rows.stop, device="cpu")[:, None]
        seen = (keys <= queries) & (queries < ends[keys])
        if rules.window is not None:
            seen &= positions[rows, None] - positions[keys] < rules.window
        keys = upload(keys, key.device)
        scores = (query[:, :, rows] * rules.scale) @ key[:, :, keys].mT
        slope: Tensor | float = 1.0
        if rules.softcap is not None:
            squashed = (scores / rules.softcap).tanh()
            scores, slope = squashed * rules.softcap, 1 - squashed.square()
        yield rows, keys, scores.masked_fill_(upload(~seen, key.device), -math.inf), slope


def _grouped(key_heads: int, *tensors: Tensor) -> list[Tensor]:
    """In the dtype of sums, as `[key heads, group, tokens, width]`."""
    dtype = checks.accum_dtype(tensors[0].dtype)
    return [x.to(dtype).transpose(0, 1).unflatten(0, (key_heads, -1)) for x in tensors]


def _ungrouped(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1).to(dtype).contiguous()


def plain_forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, rules: AttentionRules
) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp as `[heads, tokens]`."""
    q, k, v = _grouped(key.shape[1], query, key, value)
    out, log_sums = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3])
    for rows, keys, scores, _ in _tiles(q, k, rules):
        log_sum = scores.logsumexp(-1)
        if sinks is not None:  # a sink is one more key, whose value is 0
            log_sum = log_sum.logaddexp(sinks.to(q.dtype).view(*q.shape[:2], 1))
        log_sums[:, :, rows] = log_sum
        out[:, :, rows] = scores.sub_(log_sum[..., None]).exp_() @ v[:, :, keys]
    return _ungrouped(out, query.dtype), log_sums.flatten(0, 1)


def plain_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    rules: AttentionRules,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three gradients, and each row's `out . d_out` as `[heads, tokens]`."""
    q, k, v, mixed, grad = _grouped(key.shape[1], query, key, value, out, d_out)
    deltas, log_sums = (mixed * grad).sum(-1), log_sums.view(q.shape[:3])
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores, slope in _tiles(q, k, rules):
        p = scores.sub_(log_sums[:, :, rows, None]).exp_()
        d_p = grad[:, :, rows] @ v[:, :, keys].mT
        d_products = d_p.sub_(deltas[:, :, rows, None]).mul_(p).mul_(slope * rules.scale)
        d_q[:, :, rows] = d_products @ k[:, :, keys]
        # No key stands twice in `keys`, so these sums have a fixed order on any device.
        d_k.index_add_(2, keys, (d_products.mT @ q[:, :, rows]).sum(1, keepdim=True))
        d_v.index_add_(2, keys, (p.mT @ grad[:, :, rows]).sum(1, keepdim=True))
    d_query, d_key, d_value = (_ungrouped(x, query.dtype) for x in (d_q, d_k, d_v))
    return d_query, d_key, d_value, deltas.flatten(0, 1)


def _implementation(backend: str, key: Tensor, value: Tensor) -> tuple[Callable[..., Any], ...]:
    suits = key.dtype.itemsize == 2 and max(key.shape[2], value.shape[2]) <= _KERNELS_WIDEST
    if suits and backends.choose(backend, key.device, key.dtype) == "triton":
        from policyhead._backends import triton_attention

        return triton_attention.forward, triton_attention.backward
    return plain_forward, plain_backward


def bytes_per_score(query: Tensor, key: Tensor, value: Tensor, backend: str) -> int:
    """What a tile of `PLAIN_TILE` queries takes for each query and key. The kernels form none."""
    is_plain = _implementation(backend, key, value)[0] is plain_forward
    return is_plain * 5 * query.shape[1] * checks.accum_dtype(query.dtype).itemsize


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Any, *rest: Any) -> Any:
    *rules, backend = rest
    count_read()
    forward = _implementation(backend, key, value)[0]
    attend = functools.partial(forward, query, key, value, sinks, AttentionRules(*rules))
    with working_on(query.device):
        return attend() if _reads.kept is None else _reads.kept.results(attend)


def _gradients(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    out, log_sums, d_out, *rules, backend = rest
    with working_on(query.device):
        return _implementation(backend, key, value)[1](
            query, key, value, out, log_sums, d_out, AttentionRules(*rules)
        )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.rest = inputs[4:]


@first_order
def _differentiate(gradients: Callable[..., Any], ctx: Any, d_out: Tensor, _: Any) -> Any:
    query, key, value, sinks, out, log_sums = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    *grads, deltas = gradients(query, key, value, out, log_sums, d_out, *ctx.rest)
    d_sinks = None
    if ctx.needs_input_grad[3]:
        d_sinks = -((sinks[:, None] - log_sums).exp() * deltas).sum(1).to(sinks.dtype)
    return *grads, d_sinks, *[None] * len(ctx.rest)


class _Attention(torch.autograd.Function):
    """The same as the operator below, whose dispatch takes the host as long as the launch."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        _save(ctx, inputs, output := _attend(*inputs))
        return output

    backward = staticmethod(functools.partial(_differentiate, _gradients))


_RULES = "Tensor ends, Tensor positions, SymInt? window, float scale, float? softcap, str backend"
_define = functools.partial(torch.library.custom_op, mutates_args=())
_operator = _define(
    "policyhead::tree_attention",
    schema=f"(Tensor query, Tensor key, Tensor value, Tensor? sinks, {_RULES}) -> (Tensor, Tensor)",
)(_attend)


@_operator.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    tokens, heads, _ = query.shape
    log_sums = query.new_empty(heads, tokens, dtype=checks.accum_dtype(query.dtype))
    return query.new_empty(tokens, heads, value.shape[2]), log_sums


@_define(
    "policyhead::tree_attention_backward",
    schema="(Tensor query, Tensor key, Tensor value, Tensor out, Tensor log_sums, Tensor d_out, "
    f"{_RULES}) -> (Tensor, Tensor, Tensor, Tensor)",
)
def _backward(*operands: Any) -> Any:
    *grads, deltas = _gradients(*operands)
    return *grads, deltas.contiguous()


@_backward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, *rest: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in (query, key, value, log_sums))


_operator.register_autograd(functools.partial(_differentiate, _backward), setup_context=_save)


def _is_observed() -> bool:
    """By the compiler or a mode, to which attention must be one operation."""
    if torch.compiler.is_compiling():
        return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rules: AttentionRules,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """What each token would get from causal attention over its own sequence alone.

    Keys and values may have fewer heads than queries, and values another width. `sinks` holds one
    logit per head that joins every softmax. Autocast applies as it does to torch's own attention.
    """
    dtype, width = autocast_dtype(value.dtype, value.device), value.shape[2]
    # The kernels read whole 16-byte words. Zeros add nothing to a dot product.
    operands = (
        F.pad(x.to(dtype), (0, -x.shape[2] % 8)) if x.shape[2] % 8 else x.to(dtype)
        for x in (query, key, value)
    )
    attend = (
        _operator if _is_observed() else _Attention.apply if torch.is_grad_enabled() else _attend
    )
    out = attend(*operands, sinks, *rules, backend)[0]
    return out[..., :width] if width % 8 else out
