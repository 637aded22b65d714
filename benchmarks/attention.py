"""Attention alone, forward and backward, over one pass of a workload, with Qwen3-1.7B's heads."""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import step
from benchmarks.timing import Contest, Run
from benchmarks.workloads import WORKLOADS, Workload
from policyhead._packing import packs, plan
from policyhead._packing.attention import tree_attention
from policyhead._runtime.operands import AttentionRules

_SHAPE = step.SHAPES["step-1.7b"]
_WIDTH = _SHAPE.width // _SHAPE.heads
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # all are [tokens, heads, width]


def first_tree(workload: Workload) -> packs.Tree:
    sequences = [x.prompt + x.completion for x in workload.samples(_SHAPE.vocab)]
    lengths = [len(x) for x in sequences]
    starts = [0, *itertools.accumulate(lengths)][:-1]
    ids = packs.integers(itertools.chain(*sequences))
    trie = packs.Trie.of(packs.entries_of(ids, starts, lengths, [0] * len(lengths)))
    tree = plan.cut_trees(trie, 12_288 if sum(lengths) > 16_384 else 16_384, ranks=1)[0].pack().tree
    assert tree is not None
    return tree


def _flash(tree: packs.Tree, device: torch.device) -> Attend:
    """Each unbranched run is a sequence of queries, with a copy of its ancestors' keys."""
    bounds = tree.segments()[0]
    seen = [(tree.ends[:end] >= end).nonzero()[:, 0] for end in bounds[1:].tolist()]
    key_bounds = torch.tensor([0, *itertools.accumulate(map(len, seen))])
    longest = int(bounds.diff().max()), int(key_bounds.diff().max())
    layout = bounds.int().to(device), key_bounds.int().to(device), *longest
    rows = torch.cat(seen).to(device)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if len(rows) > len(key):
            key, value = key.index_select(0, rows), value.index_select(0, rows)
        flash = torch.ops.aten._flash_attention_forward
        return flash(query, key, value, *layout, 0.0, True, False)[0]

    return attend


def _cudnn(sequences: int, *operands: Tensor) -> Tensor:
    """For sequences of one length that share nothing."""
    rows = (x.unflatten(0, (sequences, -1)).transpose(1, 2) for x in operands)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def contest(name: str, workload: Workload, device: torch.device) -> Contest:
    torch.manual_seed(0)
    tree = first_tree(workload)
    *operands, upstream = (
        torch.randn(len(tree.ends), heads, _WIDTH, dtype=torch.bfloat16, device=device)
        for heads in (_SHAPE.heads, _SHAPE.kv_heads, _SHAPE.kv_heads, _SHAPE.heads)
    )
    leaves = [x.requires_grad_() for x in operands]

    def through(attend: Attend) -> Run:
        def run() -> dict[str, Tensor]:
            grads = torch.autograd.grad(attend(*leaves), leaves, upstream)
            return dict(zip(("d query", "d key", "d value"), grads, strict=True))

        return run

    rules = AttentionRules(tree.ends, tree.positions, None, _WIDTH**-0.5, None)
    contenders = {
        "varlen FlashAttention 2": lambda: through(_flash(tree, device)),
        "policyhead": lambda: through(functools.partial(tree_attention, rules=rules)),
    }
    if workload.group_size == 1:
        contenders["cuDNN"] = lambda: through(functools.partial(_cudnn, workload.groups))
    title = f"Attention, kernel time, {name} ({len(tree.ends):,} tokens)"
    return Contest(title, contenders, None, kernel_time=True)


CASES = {
    f"attention-{name}": functools.partial(contest, name, WORKLOADS[name])
    for name in ("alike", "context")
}
