"""Attention over a prefix tree gives each sequence what it would get alone, in float64."""

import random

import pytest
import torch

from policyhead._packing import packs
from policyhead._packing.attention import tree_attention
from policyhead._runtime.operands import AttentionRules
from tests.support.helpers import ATTENTION_KERNELS


def random_sequences(seed, count, longest):
    """Each continues some part of an earlier one, so the tree has branches at every depth."""
    draw, sequences = random.Random(seed), [[]]
    for _ in range(count):
        stem = draw.choice(sequences)
        stem = stem[: draw.choice([len(stem), draw.randint(0, len(stem))])]
        sequences.append(stem + [draw.randrange(50) for _ in range(draw.randint(1, longest))])
    return sequences[1:]


def pack_of(sequences):
    lengths = [len(x) for x in sequences]
    starts = [sum(lengths[:i]) for i in range(len(lengths))]
    ids = torch.tensor([token for x in sequences for token in x])
    return packs.as_tree(packs.Trie.of(packs.entries_of(ids, starts, lengths, [0] * len(lengths))))


def alone(query, key, value, sinks, window, scale, softcap):
    """One sequence, from the definition."""
    group, n = query.shape[1] // key.shape[1], len(query)
    scores = torch.einsum("ihd,jhd->hij", query, key.repeat_interleave(group, 1)) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    back = (torch.arange(n)[:, None] - torch.arange(n)).to(query.device)
    scores = scores.masked_fill((back < 0) | (back >= (window or n)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, n, 1)], -1)
    weights = scores.softmax(-1)[..., :n]
    return torch.einsum("hij,jhd->ihd", weights, value.repeat_interleave(group, 1))


def errors(place, dtype, sequences, heads=(4, 2), widths=(16, 16), sinks=False, **rules):
    """Those of the output and of each gradient, relative to their norms."""
    pack, rules = pack_of(sequences), {"window": None, "scale": 0.3, "softcap": None} | rules
    n, rows = pack.ids.numel(), pack.scored.to(place.device)
    shapes = [(n, heads[0], widths[0]), (n, heads[1], widths[0]), (n, heads[1], widths[1])]
    ours = [torch.randn(x, device=place.device).to(dtype) for x in shapes + [heads[:1]] * sinks]
    exact = [x.to(torch.float64, copy=True).requires_grad_() for x in ours]
    ours = [x.requires_grad_() for x in ours]

    tree = AttentionRules(pack.tree.ends, pack.tree.positions, **rules)
    out = tree_attention(*ours[:3], tree, ours[3] if sinks else None, place.backend)
    d_out = torch.randn_like(out)
    out.backward(d_out)

    expected, visits = torch.zeros_like(out, dtype=torch.float64), torch.bincount(rows)
    for own in rows.split([entry.length for entry in pack.entries]):
        part = alone(*(x[own] for x in exact[:3]), exact[3] if sinks else None, **rules)
        part.backward(d_out[own].double() / visits[own, None, None])
        expected[own] = part.detach()
    pairs = [(out, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]
    return [float((a.detach() - b).norm() / b.norm().clamp(min=1)) for a, b in pairs]


OPTIONS = {
    "plain": {},
    "one head": {"heads": (1, 1)},
    "three heads a key": {"heads": (3, 1)},
    "a short window": {"window": 4},
    "a long window": {"window": 290},
    "a soft cap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "narrower values": {"widths": (24, 16)},
    "odd widths": {"widths": (10, 6)},
    "all at once": {"window": 70, "softcap": 2.0, "sinks": True, "widths": (40, 48)},
}
# The output, the probabilities and each gradient are rounded once, by up to half an epsilon.
ROUNDING = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 2e-6, torch.float64: 1e-13}


@pytest.fixture
def check(place, launches):
    def check(dtype, *args, **options):
        found = errors(place, dtype, *args, **options)
        assert all(error < ROUNDING[dtype] for error in found), found
        on_kernels = place.backend == "triton" and dtype.itemsize == 2
        assert launches >= ATTENTION_KERNELS if on_kernels else not launches

    return check


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_holds_on_a_random_tree(check, name):
    sequences = random_sequences(list(OPTIONS).index(name), 6, 170)
    check(torch.float16, sequences, **OPTIONS[name])


@pytest.mark.parametrize("dtype", ROUNDING)
def test_the_error_is_the_dtypes_rounding(check, dtype):
    sequences = random_sequences(1, 30, 12)
    check(dtype, sequences, **OPTIONS["all at once"])


@pytest.mark.parametrize("length", [1, 2, 127, 128, 129, 257])
def test_a_row_may_end_anywhere_in_a_tile(check, length):
    check(torch.float16, [list(range(length))], heads=(2, 1))


@pytest.mark.parametrize("widths", [(16, 16), (24, 8)])
def test_a_prompt_that_many_completions_see_sums_all_their_gradients(check, widths):
    """Its keys' work is split over several programs."""
    sequences = [[0] * 140 + [i] * 45 for i in range(1, 20)]
    check(torch.float16, sequences, heads=(2, 2), widths=widths)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "widths", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]
)
@pytest.mark.parametrize("options", [{}, {"window": 700, "softcap": 5.0, "sinks": True}])
def test_real_sizes(check, widths, options):
    sequences, scale = random_sequences(2, 12, 900), widths[0] ** -0.5
    check(torch.bfloat16, sequences, (8, 2), widths, scale=scale, **options)


def test_equal_calls_give_equal_bits(place, launches):
    tree = pack_of([[0] * 140 + [i] * 45 for i in range(1, 12)]).tree
    rules = AttentionRules(tree.ends, tree.positions, None, 0.3, None)
    inputs = torch.randn(3, len(tree.ends), 2, 16, device=place.device).bfloat16().requires_grad_()
    first, second = (
        torch.autograd.grad(tree_attention(*inputs, rules, None, place.backend).sum(), inputs)[0]
        for _ in range(2)
    )
    assert first.any()
    assert torch.equal(first, second)
    assert (launches >= ATTENTION_KERNELS) == (place.backend == "triton")


def test_the_operator_declares_what_it_does(place, launches):
    tree = pack_of(random_sequences(3, 4, 9)).tree
    inputs = torch.randn(3, len(tree.ends), 2, 16, device=place.device).half()
    sinks = torch.randn(2, device=place.device)
    tensors = [x.clone().requires_grad_() for x in (*inputs, sinks)]
    arguments = (*tensors, tree.ends, tree.positions, 5, 0.3, 2.0, place.backend)
    report = torch.library.opcheck(torch.ops.policyhead.tree_attention, arguments)
    assert set(report.values()) == {"SUCCESS"}
    assert (launches >= ATTENTION_KERNELS) == (place.backend == "triton")
