"""Draws one token for each row of logits, in one read of them.

The first kernel sums each chunk of the vocabulary. The second draws a chunk by those sums, and then
a token within it, each with a uniform number of its own.
"""

import triton
import triton.language as tl


@triton.jit
def _chunk(
    logits: tl.tensor, stride: tl.tensor, chunk: tl.tensor, vocab: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    ids = chunk * CHUNK + tl.arange(0, CHUNK)
    return tl.load(
        logits + tl.program_id(0).to(tl.int64) * stride + ids, ids < vocab, float("-inf")
    )


@triton.jit
def _odds(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Their exponentials over the largest, and their log-sum-exp, which may be -inf."""
    top = tl.maximum(tl.max(scores), -1e30)
    odds = tl.exp(scores - top)
    return odds, top + tl.log(tl.sum(odds))


@triton.jit
def _pick(odds: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """The first whose running sum passes that share of the total. It never has odds of 0."""
    places, ladder = tl.arange(0, odds.shape[0]), tl.cumsum(odds)
    last = tl.max(tl.where(odds > 0, places, 0))
    return tl.min(tl.where((ladder > uniform * tl.sum(odds)) & (odds > 0), places, last))


@triton.jit
def chunk_sums_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    log_sums: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    _, log_sum = _odds(_chunk(logits, stride, tl.program_id(1), vocab, CHUNK) * scale)
    tl.store(log_sums + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), log_sum)


@triton.jit
def pick_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    log_sums: tl.tensor,
    uniforms: tl.tensor,
    tokens: tl.tensor,
    logp: tl.tensor,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunks, count = tl.program_id(0), tl.arange(0, CHUNKS), tl.cdiv(vocab, CHUNK)
    odds, log_sum = _odds(tl.load(log_sums + row * count + chunks, chunks < count, float("-inf")))
    chunk = _pick(odds, tl.load(uniforms + 2 * row))
    scores = _chunk(logits, stride, chunk, vocab, CHUNK) * scale
    odds_within, _ = _odds(scores)
    place = _pick(odds_within, tl.load(uniforms + 2 * row + 1))
    tl.store(tokens + row, chunk * CHUNK + place)
    tl.store(logp + row, tl.sum(tl.where(tl.arange(0, CHUNK) == place, scores, 0.0)) - log_sum)
