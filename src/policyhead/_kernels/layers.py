"""A decoder layer's elementwise work and its gradients, each in one read and one write.

All arithmetic is in fp32. A gradient of a norm's weight is a sum over the tokens: each program
takes every so-manyth token and leaves its own part, so that the sum has a fixed order.
"""

import triton
import triton.language as tl

from policyhead._kernels.elementwise import round_to


@triton.jit
def _read(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside, 0.0).to(tl.float32)


@triton.jit
def _write(at: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    tl.store(at, round_to(x, at.dtype.element_ty), inside)


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def _through_norm(
    x: tl.tensor, d_out: tl.tensor, gain: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of an RMS norm's input, and each vector's term in that of its weight."""
    scale = _inverse_rms(x, eps, WIDTH)
    unit, d_unit = x * scale, d_out * gain
    return scale * (d_unit - unit * (tl.sum(d_unit * unit, 1) / WIDTH)[:, None]), d_out * unit


@triton.jit
def norm_kernel(
    states: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    eps: tl.tensor,
    branch: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each token, whose `VECTORS` are its heads or its one hidden state.

    A `branch` is first added to the states, and `total` gets that sum.
    """
    token = tl.program_id(0).to(tl.int64)
    vectors, columns = tl.arange(0, VECTOR_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (vectors < VECTORS) & (columns < WIDTH)
    at = (token * VECTORS + vectors) * WIDTH + columns
    x = _read(states + token * strides[0] + vectors * strides[1] + columns, inside)
    if branch is not None:
        rounded = round_to(x + _read(branch + at, inside), total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        x = rounded.to(tl.float32)
    gain = _read(weight + columns, columns < WIDTH) + OFFSET
    _write(out + at, x * _inverse_rms(x, eps, WIDTH) * gain, inside)


@triton.jit(do_not_specialize=["tokens"])
def norm_grad_kernel(
    states: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    eps: tl.tensor,
    d_out: tl.tensor,
    d_total: tl.tensor,
    d_states: tl.tensor,
    d_branch: tl.tensor,
    d_weight: tl.tensor,
    tokens: tl.tensor,
    VECTORS: tl.constexpr,
    WIDTH: tl.constexpr,
    OFFSET: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`states` are the sum, if there was a branch. `d_branch` is `d_states` in another dtype."""
    vectors, columns = tl.arange(0, VECTOR_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (vectors < VECTORS) & (columns < WIDTH)
    gain = _read(weight + columns, columns < WIDTH) + OFFSET
    sums = tl.zeros((VECTOR_BLOCK, BLOCK), tl.float32)
    for number in range(tl.program_id(0), tokens, tl.num_programs(0)):
        token = tl.cast(number, tl.int64)
        at = (token * VECTORS + vectors) * WIDTH + columns
        x = _read(states + token * strides[0] + vectors * strides[1] + columns, inside)
        grad = _read(d_out + at, inside)
        passed = 0.0 if d_total is None else _read(d_total + at, inside)
        d_x, terms = _through_norm(x, grad, gain, eps, WIDTH)
        sums += terms
        _write(d_states + at, d_x + passed, inside)
        if d_branch is not None:
            _write(d_branch + at, d_x + passed, inside)
    if d_weight is not None:
        own = d_weight + tl.program_id(0) * WIDTH + columns
        tl.store(own, tl.sum(sums, 0)[None, :], columns < WIDTH)


@triton.jit
def _sigmoid_of(gate: tl.tensor, LINEAR: tl.constexpr, CUBIC: tl.constexpr) -> tl.tensor:
    """SiLU and the tanh form of GELU are both x times this, with different coefficients."""
    return tl.sigmoid(gate * (LINEAR + CUBIC * gate * gate) if CUBIC != 0 else gate * LINEAR)


@triton.jit
def gate_kernel(
    joint: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`activation(gate) * up`, from rows that hold the gate and then up."""
    token, columns, inside = _gate_block(WIDTH, BLOCK)
    gate = _read(joint + 2 * token * WIDTH + columns, inside)
    up = _read(joint + (2 * token + 1) * WIDTH + columns, inside)
    _write(out + token * WIDTH + columns, gate * _sigmoid_of(gate, LINEAR, CUBIC) * up, inside)


@triton.jit
def gate_grad_kernel(
    joint: tl.tensor,
    d_out: tl.tensor,
    d_joint: tl.tensor,
    WIDTH: tl.constexpr,
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns, inside = _gate_block(WIDTH, BLOCK)
    at = 2 * token * WIDTH + columns
    gate, up = _read(joint + at, inside), _read(joint + at + WIDTH, inside)
    grad = _read(d_out + token * WIDTH + columns, inside)
    share = _sigmoid_of(gate, LINEAR, CUBIC)
    slope = share * (1 + gate * (1 - share) * (LINEAR + 3 * CUBIC * gate * gate))
    _write(d_joint + at, grad * up * slope, inside)
    _write(d_joint + at + WIDTH, grad * gate * share, inside)


@triton.jit
def _gate_block(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Neighbouring programs take neighbouring memory."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // BLOCKS).to(tl.int64), columns, columns < WIDTH


# The rotary embedding turns the two halves of a head's first `2 * HALF` features into each other:
# feature c becomes `x[c] * cos[c] + x[partner] * sin[c]`, with a minus in the first half.


@triton.jit
def _features(HALF: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The features, their partners, which of them turn, and the sign of their sines."""
    columns = tl.arange(0, BLOCK)[None, :]
    signs = tl.where(columns < HALF, -1.0, 1.0)
    return columns, (columns + HALF) % (2 * HALF), columns < 2 * HALF, signs


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    steps: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns, partners, turns, _ = _features(HALF, BLOCK)
    if weight is not None:
        cos *= _read(weight + columns, columns < WIDTH) + OFFSET
        sin *= _read(weight + partners, turns) + OFFSET
    for first in tl.static_range(0, HEADS, HEAD_BLOCK):
        heads = first + tl.arange(0, HEAD_BLOCK)[:, None].to(tl.int64)
        read, inside = source + heads * steps[0], (heads < HEADS) & (columns < WIDTH)
        x = _read(read + columns, inside)
        turned = x * cos + _read(read + partners, inside & turns) * sin
        if weight is not None:
            turned *= _inverse_rms(x, eps, WIDTH)
        _write(out + heads * steps[1] + columns, turned, inside)


@triton.jit
def _token(strides: tl.tuple, place: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Where a token starts, in a tensor of `[rows, heads, tokens, width]`."""
    return place // tokens * strides[0] + place % tokens * strides[2]


@triton.jit(do_not_specialize=["tokens", "angle_rows"])
def rotary_kernel(
    query: tl.tuple,
    key: tl.tuple,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    tokens: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each token. With weights, each head is first normed.

    `query` and `key` each hold the states, their strides, the result and its strides.
    """
    place = tl.program_id(0).to(tl.int64)
    columns, _, turns, signs = _features(HALF, BLOCK)
    at = place % angle_rows * 2 * HALF + columns
    cosines = tl.where(turns, _read(cos + at, turns), 1.0)
    sines = _read(sin + at, turns) * signs
    _rotate_heads(
        query[0] + _token(query[1], place, tokens), query_weight,
        query[2] + _token(query[3], place, tokens), (query[1][1], query[3][1]), cosines, sines,
        eps, QUERY_HEADS, WIDTH, HALF, OFFSET, HEAD_BLOCK, BLOCK,
    )  # fmt: skip
    _rotate_heads(
        key[0] + _token(key[1], place, tokens), key_weight,
        key[2] + _token(key[3], place, tokens), (key[1][1], key[3][1]), cosines, sines,
        eps, KEY_HEADS, WIDTH, HALF, OFFSET, HEAD_BLOCK, BLOCK,
    )  # fmt: skip


@triton.jit
def _rotate_back(
    operands: tl.tuple,
    weight: tl.tensor,
    place: tl.tensor,
    tokens: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    eps: tl.tensor,
    sums: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns `sums`, with this token's terms in the gradient of the weight."""
    columns, partners, turns, _ = _features(HALF, BLOCK)
    for first in tl.static_range(0, HEADS, HEAD_BLOCK):
        heads = first + tl.arange(0, HEAD_BLOCK)[:, None].to(tl.int64)
        inside = (heads < HEADS) & (columns < WIDTH)
        read = operands[0] + _token(operands[1], place, tokens) + heads * operands[1][1]
        grad = _read(read + columns, inside) * cos + _read(read + partners, inside & turns) * sin
        if weight is not None:
            source = operands[4] + _token(operands[5], place, tokens) + heads * operands[5][1]
            gain = _read(weight + columns, columns < WIDTH) + OFFSET
            grad, terms = _through_norm(_read(source + columns, inside), grad, gain, eps, WIDTH)
            sums += terms
        out = operands[2] + _token(operands[3], place, tokens) + heads * operands[3][1]
        _write(out + columns, grad, inside)
    return sums


@triton.jit(do_not_specialize=["tokens", "angle_rows", "places"])
def rotary_grad_kernel(
    query: tl.tuple,
    key: tl.tuple,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    d_weights: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`query` and `key` hold gradients as `rotary_kernel`'s hold states, and then those states."""
    columns, partners, turns, signs = _features(HALF, BLOCK)
    query_sums = tl.zeros((HEAD_BLOCK, BLOCK), tl.float32)
    key_sums = tl.zeros((HEAD_BLOCK, BLOCK), tl.float32)
    for number in range(tl.program_id(0), places, tl.num_programs(0)):
        place = tl.cast(number, tl.int64)
        at = place % angle_rows * 2 * HALF
        cosines = tl.where(turns, _read(cos + at + columns, turns), 1.0)
        sines = _read(sin + at + partners, turns) * -signs
        query_sums = _rotate_back(
            query, query_weight, place, tokens, cosines, sines, eps, query_sums,
            QUERY_HEADS, WIDTH, HALF, OFFSET, HEAD_BLOCK, BLOCK,
        )  # fmt: skip
        key_sums = _rotate_back(
            key, key_weight, place, tokens, cosines, sines, eps, key_sums,
            KEY_HEADS, WIDTH, HALF, OFFSET, HEAD_BLOCK, BLOCK,
        )  # fmt: skip
    if d_weights is not None:
        own = d_weights + tl.program_id(0) * 2 * WIDTH + columns
        tl.store(own, tl.sum(query_sums, 0)[None, :], columns < WIDTH)
        tl.store(own + WIDTH, tl.sum(key_sums, 0)[None, :], columns < WIDTH)
