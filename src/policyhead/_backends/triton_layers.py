"""A decoder layer's elementwise kernels, as functions with gradients.

They run some thousand times in a step, so they do as little as they can on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import dense_rows
from policyhead._kernels import layers, tuning
from policyhead._kernels.tuning import cdiv, launch, power_of_2
from policyhead._runtime.torch_modes import first_order, on_gpu_of

_GATE_BLOCK = 1024
_MOST_IN_A_PROGRAM = 1 << 14  # features of one token
# How many warps each processor is given, in a kernel whose programs loop over the tokens.
_NORM_WARPS, _ROTARY_WARPS = 32, 32
_NORM_FEATURES_PER_WARP, _ROTARY_HEADS, _ROTARY_FEATURES_PER_WARP = 256, 8, 256


class Gain(NamedTuple):
    """All of an RMS norm but its weight."""

    offset: int  # added to the weight
    eps: float


def _programs(tokens: int, warps: int, device: torch.device) -> int:
    return min(tokens, tuning.describe(device).processors * warps)


def _needs_graph(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _launch_norm(
    kernel: Any, states: Tensor, weight: Tensor, gain: Gain, loops: bool
) -> tuple[int, Callable[..., object]]:
    """The number of programs, and a function of the kernel's other operands."""
    width = states.shape[-1]
    is_by_head = states.dim() == 4 and states.shape[-2] * width <= _MOST_IN_A_PROGRAM
    flat = dense_rows(states.reshape(-1, states.shape[-2] if is_by_head else 1, width))
    tokens, vectors, _ = flat.shape
    blocks = power_of_2(vectors), power_of_2(width)
    warps = max(1, min(16, blocks[0] * blocks[1] // _NORM_FEATURES_PER_WARP))
    programs = _programs(tokens, cdiv(_NORM_WARPS, warps), states.device) if loops else tokens

    def call(*operands: Any) -> None:
        with on_gpu_of(states):
            launch(kernel, (programs,))(
                flat, flat.stride()[:2], weight, gain.eps, *operands, *[tokens] * loops,
                VECTORS=vectors, WIDTH=width, OFFSET=gain.offset, VECTOR_BLOCK=blocks[0],
                BLOCK=blocks[1], num_warps=warps,
            )  # fmt: skip

    return programs, call


def _norm(
    states: Tensor, branch: Tensor | None, weight: Tensor, gain: Gain, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    out, total = states.new_empty(states.shape, dtype=dtype), None
    if branch is not None:
        branch = branch.contiguous()
        total = torch.empty_like(out, dtype=torch.promote_types(states.dtype, branch.dtype))
    _launch_norm(layers.norm_kernel, states, weight, gain, False)[1](branch, total, out)
    return out, states if total is None else total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, branch: Any, weight: Tensor, *rest: Any) -> Any:
        out, total = _norm(states, branch, weight, *rest)
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.gain, ctx.branch_dtype = rest[0], None if branch is None else branch.dtype
        return out, total

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None) -> Any:
        (total, weight), (_, by_branch, by_weight, *_) = ctx.saved_tensors, ctx.needs_input_grad
        if d_out is None:
            return d_total, d_total if by_branch else None, None, None, None
        programs, call = _launch_norm(layers.norm_grad_kernel, total, weight, ctx.gain, True)
        d_states, narrow, parts = total.new_empty(total.shape), None, None
        if by_branch and ctx.branch_dtype != total.dtype:
            narrow = torch.empty_like(d_states, dtype=ctx.branch_dtype)
        if by_weight:
            parts = total.new_empty(programs, len(weight), dtype=torch.float32)
        passed = None if d_total is None else d_total.contiguous()
        call(d_out.contiguous(), passed, d_states, narrow, parts)
        d_branch = (d_states if narrow is None else narrow) if by_branch else None
        return d_states, d_branch, None if parts is None else parts.sum(0), None, None


def rms_norm(
    states: Tensor, branch: Tensor | None, weight: Tensor, gain: Gain, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm of `states + branch` in `dtype`, and that sum.

    A residual stream should go on from the sum even without a branch, since its two gradients are
    then added inside the norm's kernel.
    """
    run = _Norm.apply if _needs_graph(states, branch, weight) else _norm
    return run(states, branch, weight, gain, dtype)


def _launch_gate(kernel: Any, activation: tuple[float, float], joint: Tensor, *rest: Any) -> None:
    width = joint.shape[-1] // 2
    with on_gpu_of(joint):
        launch(kernel, (joint.numel() // (2 * width) * cdiv(width, _GATE_BLOCK),))(
            joint, *rest, WIDTH=width, LINEAR=activation[0], CUBIC=activation[1], BLOCK=_GATE_BLOCK
        )


def _gate(joint: Tensor, activation: tuple[float, float]) -> Tensor:
    out = joint.new_empty(*joint.shape[:-1], joint.shape[-1] // 2)
    _launch_gate(layers.gate_kernel, activation, joint, out)
    return out


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: Tensor, activation: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(joint)
        ctx.activation = activation
        return _gate(joint, activation)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (joint,) = ctx.saved_tensors
        d_joint = torch.empty_like(joint)
        _launch_gate(layers.gate_grad_kernel, ctx.activation, joint, d_out.contiguous(), d_joint)
        return d_joint, None


def gate(joint: Tensor, activation: tuple[float, float]) -> Tensor:
    """`g * sigmoid(a * g + b * g**3) * up`, for rows that hold g and then up, and `(a, b)`."""
    return (_Gate.apply if _needs_graph(joint) else _gate)(joint.contiguous(), activation)


def _launch_rotary(
    kernel: Any, programs: int, query: Any, key: Any, weights: Any, settings: Any, *rest: Any
) -> None:
    """`query` and `key` are lists of the kernel's tensors."""
    (cos, sin, gain), (_, query_heads, tokens, width) = settings, query[0].shape
    operands = (tuple(y for x in own for y in (x, x.stride()[:3])) for own in (query, key))
    block = power_of_2(width)
    with on_gpu_of(cos):
        launch(kernel, (programs,))(
            *operands, *weights, gain.eps, cos, sin, cos.shape[0] * tokens, tokens, *rest,
            QUERY_HEADS=query_heads, KEY_HEADS=key[0].shape[1], WIDTH=width, HALF=cos.shape[2] // 2,
            OFFSET=gain.offset, HEAD_BLOCK=_ROTARY_HEADS, BLOCK=block, num_warps=_warps(width),
        )  # fmt: skip


def _warps(width: int) -> int:
    return max(1, _ROTARY_HEADS * power_of_2(width) // _ROTARY_FEATURES_PER_WARP)


def _rotate(query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *weights, settings, dtype = rest
    # A model may view the results, so they are laid out as transformers' own would be.
    is_whole = settings[0].shape[2] == query.shape[3]
    layout = torch.preserve_format if is_whole else torch.contiguous_format
    pairs = [(x, torch.empty_like(x, dtype=dtype, memory_format=layout)) for x in (query, key)]
    places = query.shape[0] * query.shape[2]
    _launch_rotary(layers.rotary_kernel, places, pairs[0], pairs[1], weights, settings)
    return pairs[0][1], pairs[1][1]


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        # The angles are not saved for autograd: all layers share them, so that would free nothing.
        *weights, ctx.settings, _ = rest
        ctx.dtype = query.dtype
        if weights[0] is not None:
            ctx.save_for_backward(query, key, *weights)
        return _rotate(query, key, *rest)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, (rows, _, tokens, width) = ctx.saved_tensors, grads[0].shape
        query, key = (
            [x, x.new_empty(rows, tokens, x.shape[1], width, dtype=ctx.dtype).transpose(1, 2)]
            for x in map(dense_rows, grads)
        )
        programs, parts, weights = rows * tokens, None, saved[2:] or (None, None)
        if any(ctx.needs_input_grad[2:4]):
            programs = _programs(programs, cdiv(_ROTARY_WARPS, _warps(width)), grads[0].device)
            parts = grads[0].new_empty(programs, 2, width, dtype=torch.float32)
        _launch_rotary(
            layers.rotary_grad_kernel, programs, [*query, *saved[:1]], [*key, *saved[1:2]],
            weights, ctx.settings, rows * tokens, parts,
        )  # fmt: skip
        return query[1], key[1], *((None, None) if parts is None else parts.sum(0)), None, None


def rotate(
    query: Tensor,
    key: Tensor,
    angles: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    norms: tuple[Tensor, Tensor, Gain] | None = None,
) -> tuple[Tensor, Tensor]:
    """The rotary embedding of `[rows, heads, tokens, width]` queries and keys of one dtype.

    Args:
        angles: their cosines and sines, as `[rows or 1, tokens, rotated width]`, with no gradient.
        dtype: of the results.
        norms: the weights of the RMS norms that each query and each key first goes through.
    """
    *weights, gain = norms or (None, None, Gain(0, 0.0))
    settings = angles[0].contiguous(), angles[1].contiguous(), gain
    run = _Rotary.apply if _needs_graph(query, key, *weights) else _rotate
    return run(dense_rows(query), dense_rows(key), *weights, settings, dtype)
