"""Divides `Packing.memory_bytes` between copies of weights, a pass's tensors and the cache."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from policyhead._hf import adapters, parallel, wrappers
from policyhead._hf.layout import Layout
from policyhead._hf.projections import joined_adapter_size
from policyhead._packing.attention import PLAIN_TILE
from policyhead._runtime import checks
from policyhead._runtime.memory import default_budget
from policyhead._sample import attention
from policyhead._sample.cache import RESERVED_STATES, AttentionShape, Shapes, pages_for
from policyhead._sample.decode import steps_in_a_round
from policyhead._sample.forest import Segment
from policyhead._sample.job import Job

# From about 300 rows on, a step's matmuls are bound by arithmetic, and more rows gain little.
_MOST_ROWS, _MOST_PREFILL = 512, 8192
_LEAST_PREFILL = 64


def memory_for(job: Job, device: torch.device) -> int:
    return job.packing.memory_bytes or default_budget(device)


def _adapter_scratch(module: Any) -> int:
    """PEFT's layers other than plain LoRA form whole weights in each forward."""
    base = module._modules.get("base_layer")
    if base is None or adapters.is_plain_lora(module):
        return 0
    weights = (x for x in dict.values(base._parameters) if x is not None)
    largest = max(map(parallel.whole_size, weights), default=0)
    if hasattr(module, "trainable_tokens_delta"):
        return 3 * largest * base.weight.element_size()
    return 0 if isinstance(base, nn.Embedding) else 6 * 4 * largest


class Weights(NamedTuple):
    """In bytes."""

    gathered: int  # a whole copy of those that are sharded
    rounded: int  # 16-bit copies of those that autocast would round in every step
    largest: int  # one such copy, which a step makes if they are not kept
    scratch: int  # what adapters take, however few the tokens
    per_token: int  # the activations of one token in a pass, at their peak

    @classmethod
    def of(cls, model: Any, layout: Layout) -> "Weights":
        gathered, rounded, widest, stacked = 0, [0], 0, 0
        modules = wrappers.modules(model)
        for module in modules:
            for weight in filter(lambda x: x is not None, dict.values(module._parameters)):
                shape = parallel.whole_shape(weight)
                is_matrix = isinstance(module, nn.Linear) or len(shape) == 3
                if len(shape) == 3 and not isinstance(module, nn.Conv1d):  # a stack of experts
                    stacked = max(stacked, shape[0])
                dtype = (is_matrix and layout.autocast) or layout.dtype
                if parallel.is_shard(weight):
                    gathered += shape.numel() * dtype.itemsize
                elif is_matrix and layout.autocast not in (None, weight.dtype):
                    rounded.append(shape.numel() * dtype.itemsize)
            if (outputs := getattr(module, "out_features", None) or 0) < layout.outputs:
                widest = max(widest, outputs)
        config = model.config.get_text_config()
        hidden = wrappers.token_embedding(model).embedding_dim
        inner = getattr(config, "moe_intermediate_size", None) or getattr(
            config, "intermediate_size", 0
        )
        choices = getattr(config, "num_experts_per_tok", None) or 0
        # Each choice has its activations, and a place in every expert's list of members.
        experts = choices * (3 * (inner + hidden) + stacked) if isinstance(inner, int) else 0
        width = 8 * hidden + 4 * max(widest, hidden) + experts
        scratch = max(map(_adapter_scratch, modules))
        scratch += joined_adapter_size(modules) * layout.matmul_dtype.itemsize
        per_token = width * checks.accum_dtype(layout.dtype).itemsize
        return cls(gathered, sum(rounded), max(rounded), scratch, per_token)


class Sizes(NamedTuple):
    copies: bool  # whether the 16-bit copies are kept
    rows: int  # completions that run at once
    prefill: int  # tokens in one pass over prompts
    pages: int
    slots: int  # of recurrent states
    depth: int  # the most segments that a completion has


def sizes_for(
    job: Job,
    leaves: Sequence[Segment],
    layout: Layout,
    shapes: Shapes,
    weights: Weights,
    backend: str,
) -> Sizes:
    """Raises ValueError if the longest completion would not fit even alone."""
    memory, limit = memory_for(job, layout.device), job.packing.max_tokens
    pages = {x: pages_for(x.final_length) for leaf in leaves for x in (*leaf.path, leaf)}
    depth = 1 + max(len(leaf.path) for leaf in leaves)
    least = max(sum(pages[x] for x in (*leaf.path, leaf)) for leaf in leaves)
    longest = max(leaf.start + leaf.final_length for leaf in leaves)
    of_prompts = sum(count for segment, count in pages.items() if segment.completion is None)
    largest_first = sorted((pages[leaf] for leaf in leaves), reverse=True)

    wide = checks.accum_dtype(layout.dtype).itemsize
    layers = shapes.attention or [AttentionShape(0, 0, 0, 0, layout.dtype)]
    per_key = wide * max((x.heads + 2 * x.key_heads) * x.widths for x in layers)
    # Without its kernels, which take only 16 bits, the tree's attention forms tiles of scores.
    has_kernels = backend == "triton" and all(x.dtype.itemsize == 2 for x in layers)
    per_score = 0 if has_kernels else 3 * wide * max(x.heads for x in layers) + 8
    per_logit = job.distribution.bytes_per_logit() * wide // 4
    per_logit += steps_in_a_round(backend) * job.distribution.has_support
    parts = attention.most_parts(depth) * wide * max(x.heads * x.value_width for x in layers)
    per_row = per_logit * layout.outputs + weights.per_token + parts + 4 * shapes.state_bytes

    def beside_the_pages(copies: bool, rows: int, prefill: int) -> int:
        gathered_keys = longest + prefill
        scores = per_score * gathered_keys * min(gathered_keys, PLAIN_TILE)
        if backend != "triton":
            gathered_keys = max(gathered_keys, min(attention.PLAIN_TOKENS, rows * longest))
        scans = 4 * prefill * weights.per_token * bool(shapes.states)
        passes = rows * per_row + prefill * weights.per_token + gathered_keys * per_key + scans
        reserved = shapes.page_bytes + (RESERVED_STATES + depth) * shapes.state_bytes
        rounded = weights.rounded if copies else weights.largest
        return weights.gathered + rounded + weights.scratch + passes + scores + reserved

    def needs(copies: bool, rows: int, prefill: int) -> int:
        return beside_the_pages(copies, rows, prefill) + least * shapes.page_bytes

    least_prefill = min(_LEAST_PREFILL, limit or _LEAST_PREFILL, longest)
    smallest = {x: needs(x, 1, least_prefill) for x in (True, False)}
    if job.packing.memory_bytes is None and layout.device.type != "cuda":
        memory = max(memory, 2 * smallest[True])
    if (needed := min(smallest.values())) > memory:
        raise ValueError(
            f"one completion of {longest:,} tokens, its prompt included, needs {needed:,} bytes "
            f"beside the model, but there are only {memory:,}. Lower max_new_tokens, or "
            + (
                "raise memory_bytes"
                if job.packing.memory_bytes
                else "free some of the GPU's memory"
            )
        )
    copies = smallest[True] <= memory
    spare = memory - smallest[copies]
    # Of what is left, a quarter may go to longer passes and a quarter to more rows.
    most = min(
        limit or _MOST_PREFILL, sum(x.length for x in pages if x.completion is None) + longest
    )
    prefill = least_prefill + bisect.bisect(
        range(least_prefill + 1, most + 1),
        spare // 4,
        key=lambda x: needs(copies, 1, x) - smallest[copies],
    )
    most = min(len(leaves), job.most_rows or _MOST_ROWS, limit or _MOST_ROWS, _MOST_ROWS)
    rows = 1 + bisect.bisect(
        range(2, most + 1),
        spare // 4,
        key=lambda x: needs(copies, x, least_prefill) - smallest[copies],
    )
    fitting = (memory - beside_the_pages(copies, rows, prefill)) // max(shapes.page_bytes, 1)
    wanted = of_prompts + sum(largest_first[:rows])
    return Sizes(
        copies, rows, prefill, min(fitting, wanted), min(2 * rows + depth, len(pages)), depth
    )
