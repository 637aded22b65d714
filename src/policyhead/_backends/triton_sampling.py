"""Launches the sampler's kernels. None waits for the device, so a CUDA graph can hold them all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._backends.matmul import dense_rows
from policyhead._kernels import decode, draw, experts, tuning
from policyhead._kernels.tuning import cdiv, launch, power_of_2


def rows_in_a_task(group: int) -> int:
    """A usual group of eight completions shares each read, as far as registers allow."""
    return max(1, _queries_in_a_task(group) // group)


def _queries_in_a_task(group: int) -> int:
    return max(16, min(power_of_2(8 * group), 32), power_of_2(group))


def attention_programs(device: torch.device) -> int:
    """How many tasks and key heads fill the device."""
    return 4 * tuning.describe(device).processors


class Tasks(NamedTuple):
    """Which keys each row reads. All lie on the device; `_kernels/decode.py` has their meaning."""

    tasks: Tensor
    pages: Tensor
    positions: Tensor  # of each row's new token
    slots: Tensor  # where that token is stored, as page * page size + place
    part_counts: Tensor
    most_parts: int


def attend(
    new: tuple[Tensor, Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    work: Tasks,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """`new` is each row's query, key and value, as `[rows, heads, width]`."""
    (query, key, value), (keys, values) = map(dense_rows, new), cache
    (rows, heads, _), (_, key_heads, page, _) = query.shape, keys.shape
    widths = keys.shape[3], values.shape[3]
    blocks = tuple(max(16, power_of_2(x)) for x in widths)
    sizes: dict[str, Any] = {"KEY_HEADS": key_heads, "GROUP": heads // key_heads, "PAGE": page}
    sizes |= {"KEY_WIDTH": widths[0], "VALUE_WIDTH": widths[1], "most_parts": work.most_parts}
    sizes |= {"KEY_BLOCK": blocks[0], "VALUE_BLOCK": blocks[1]}
    log_sums = query.new_empty(rows, heads, work.most_parts, dtype=torch.float32)
    parts, out = (
        log_sums.new_empty(*log_sums.shape, widths[1]),
        keys.new_empty(rows, heads, widths[1]),
    )
    cap = None if softcap is None else softcap / scale
    tiling = tuning.decoding_tiling(
        tuning.describe(query.device), sum(blocks) * keys.element_size()
    )
    launch(decode.parts_kernel, (2 * attention_programs(query.device),))(
        query, query.stride()[:2], keys, values, work.positions, work.tasks, work.pages, parts,
        log_sums, scale, window, cap, QUERIES=_queries_in_a_task(heads // key_heads), **sizes,
        KEYS=tiling.keys, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    launch(decode.merge_kernel, (rows, heads))(
        query, query.stride()[:2], key, key.stride()[:2], value, value.stride()[:2], keys, values,
        work.slots, work.part_counts, parts, log_sums, sinks, out, scale, cap, **sizes,
        PARTS=8, num_warps=1,
    )  # fmt: skip
    return out


def delta_step(operands: list[Tensor], states: Tensor, slots: Tensor, normalises: bool) -> Tensor:
    """`operands` are the query, key, value, log decay and beta, each as `[rows, heads, width]`."""
    query, _, value, *_ = operands
    (rows, heads, width), depth = value.shape, query.shape[2]
    out, blocks = value.new_empty(value.shape), (power_of_2(depth), min(32, power_of_2(width)))
    strides = tuple(
        step * (size > 1)
        for x in operands
        for step, size in zip(x.stride(), (2, *x.shape[1:]), strict=True)
    )
    launch(decode.delta_kernel, (rows, heads, cdiv(width, blocks[1])))(
        *operands, strides, states, slots, out, HEADS=heads, GROUP=heads // query.shape[1],
        KEY_WIDTH=depth, VALUE_WIDTH=width, KEY_BLOCK=blocks[0], VALUE_BLOCK=blocks[1],
        NORMALISES=normalises,
    )  # fmt: skip
    return out


def draw_tokens(
    logits: Tensor, scale: float, uniforms: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """Each row's token and its log-probability, from fp32 logits and two uniform numbers a row."""
    (rows, vocab), count = logits.shape, cdiv(logits.shape[1], chunk)
    log_sums, logp = logits.new_empty(rows, count), logits.new_empty(rows)
    tokens, operands = (
        logits.new_empty(rows, dtype=torch.int64),
        (logits, logits.stride(0), vocab, scale),
    )
    launch(draw.chunk_sums_kernel, (rows, count))(*operands, log_sums, CHUNK=chunk)
    launch(draw.pick_kernel, (rows,))(
        *operands,
        log_sums,
        uniforms.contiguous(),
        tokens,
        logp,
        CHUNK=chunk,
        CHUNKS=max(2, power_of_2(count)),
    )
    return tokens, logp


class Routes:
    """The tokens of each of `count` experts, from the `[tokens, choices]` experts of each token."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self._count = chosen.numel()
        self._members = chosen.new_empty(count, self._count, dtype=torch.int32)
        self._sizes = chosen.new_empty(count, dtype=torch.int32)
        launch(experts.route_kernel, (count,))(
            chosen.contiguous(), self._count, self._members, self._sizes, BLOCK=1024
        )

    def linear(self, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """One row for each choice, from one for each token or for each choice.

        `weight` is `[experts, outputs, inputs]`, with any strides.
        """
        count, outputs, inputs = weight.shape
        out, depth = states.new_empty(self._count, outputs), 256 // weight.element_size()
        tile = (16, 64, depth) if self._count <= 32 * count else (64, 64, depth // 2)
        launch(experts.experts_kernel, (cdiv(outputs, tile[1]), count))(
            states.contiguous(), weight, weight.stride(), bias, self._members, self._sizes,
            self._count, out, CHOICES=self._count // len(states), OUTPUTS=outputs, INPUTS=inputs,
            ROWS=tile[0], COLUMNS=tile[1], DEPTH=tile[2], num_stages=3,
        )  # fmt: skip
        return out
