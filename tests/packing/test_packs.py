"""Sequences are laid out and cut into passes so that each can be read back, and none is wasted."""

import random
import sys

import pytest
import torch

from policyhead._packing import packs, plan
from policyhead._packing.take_rows import take_rows


def entries_of(sequences):
    lengths = [len(x) for x in sequences]
    starts = torch.tensor([0, *lengths]).cumsum(0)[:-1].tolist()
    ids = torch.tensor([token for x in sequences for token in x])
    return packs.entries_of(ids, starts, lengths, [0] * len(lengths))


def random_sequences(seed, count=40):
    """From so few ids that there are duplicates, prefixes and branches at every depth."""
    draw = random.Random(seed)
    ids = [0, 1, 255, 256, 65_536, 151_935][: draw.randint(1, 6)]
    return [draw.choices(ids, k=draw.randint(1, 9)) for _ in range(draw.randint(1, count))]


def prefixes(sequences):
    return {tuple(x[:n]) for x in sequences for n in range(1, len(x) + 1)}


def groups(count, prompt, lengths):
    return [[g] * prompt + [100 + i] * n for g in range(count) for i, n in enumerate(lengths)]


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_holds_each_prefix_once_and_shows_each_token_its_own(seed):
    sequences = random_sequences(seed)
    pack = packs.as_tree(packs.Trie.of(entries_of(sequences)))
    ids, ends = pack.ids[0].tolist(), pack.tree.ends.tolist()
    seen = [tuple(ids[j] for j in range(i + 1) if i < ends[j]) for i in range(len(ids))]
    assert sorted(seen) == sorted(prefixes(sequences))
    assert pack.tree.positions.tolist() == [len(x) - 1 for x in seen]
    expected = [tuple(sequences[x.owner][: n + 1]) for x in pack.entries for n in range(x.length)]
    assert [seen[place] for place in pack.scored] == expected


def test_a_trees_segments_know_their_parents():
    tree = packs.as_tree(packs.Trie.of(entries_of([[1, 2, 3], [1, 2, 4, 5], [1, 6], [7, 8]]))).tree
    assert [x.tolist() for x in tree.segments()] == [[0, 1, 2, 3, 5, 6, 8], [-1, 0, 1, 1, 0, -1]]


@pytest.mark.parametrize("cut", [plan.cut_trees, plan.cut_rows])
@pytest.mark.parametrize("share", [True, False])
def test_passes_hold_every_sequence_once_within_the_limit(cut, share):
    for seed in range(60):
        sequences, limit, ranks = random_sequences(seed), 1 + seed % 30, 1 + seed % 4
        hands = plan.deal(cut(packs.Trie.of(entries_of(sequences), share), limit, ranks), ranks)
        assert len({len(hand) for hand in hands}) == 1
        owners = []
        for one in (one for hand in hands for one in hand if one is not None):
            pack = one.pack()
            assert one.tokens == pack.ids.numel() <= max(limit, *(x.length for x in pack.entries))
            read = pack.ids.flatten()[pack.scored].tolist()
            assert read == [token for x in pack.entries for token in sequences[x.owner]]
            owners += [x.owner for x in pack.entries]
        assert sorted(owners) == list(range(len(sequences)))


def test_cuts_fall_between_groups_and_leave_no_small_pass():
    """Filled to the limit, these would be 2,000 and 500 tokens, with one prompt in both."""
    passes = plan.cut_trees(packs.Trie.of(entries_of(groups(6, 200, [50] * 4))), 2000, 1)
    assert [one.tokens for one in passes] == [1200, 1200]


def test_ranks_get_like_work_however_uneven_the_sequences():
    draw = random.Random(0)
    lengths = [int(100 * draw.lognormvariate(0, 0.7)) + 1 for _ in range(16)]
    hands = plan.deal(plan.cut_trees(packs.Trie.of(entries_of(groups(9, 20, lengths))), 3000, 4), 4)
    loads = [sum(one.tokens for one in hand) for hand in hands]
    assert max(loads) < 1.1 * min(loads)


def lines_run(fn):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        fn()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("cut", [plan.cut_trees, plan.cut_rows])
@pytest.mark.parametrize("kind", ["groups", "one prompt", "all equal"])
@pytest.mark.parametrize("max_tokens", [50, 16_384, 10**9])
def test_planning_is_linear_in_the_ranks(cut, kind, max_tokens):
    def lines(ranks):
        sequences = {
            "groups": groups(ranks, 9, [1, 5, 2, 7]),
            "one prompt": groups(1, 9, [1, 5, 2, 7] * ranks),
            "all equal": [[3] * 11] * 4 * ranks,
        }[kind]
        trie = packs.Trie.of(entries_of(sequences))
        return lines_run(lambda: plan.deal(cut(trie, max_tokens, ranks), ranks))

    assert lines(1000) < 11 * lines(100)


def test_rows_are_of_like_length_and_a_prefix_has_none():
    sequences = [[1] * 400, [1] * 100, [2] * 390, *([i] * 20 for i in range(3, 9))]
    passes = plan.cut_rows(packs.Trie.of(entries_of(sequences)), 2000, 1)
    assert [one.pack().ids.shape for one in passes] == [(2, 400), (6, 20)]


def test_a_row_that_is_taken_many_times_sums_its_gradients_in_fp32(place):
    """In bf16, adding 1 to 256 changes nothing."""
    states = torch.zeros(1, 3, 8, dtype=torch.bfloat16, device=place.device, requires_grad=True)
    take_rows(states, torch.tensor([2] + [0] * 512), place.backend).sum().backward()
    assert states.grad[0, :, 0].tolist() == [512, 0, 1]
