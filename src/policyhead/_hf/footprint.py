"""How much memory a model's layers take in a pass, measured on a small one.

Counting the tensors themselves serves any architecture, adapter and kernel. Each layer builds a
graph of its own that goes no further, so the wrappers around it see a forward with no graph.
"""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from policyhead._head.records import Compute
from policyhead._hf import recomputation, recurrent, trial, wrappers
from policyhead._hf.forwards import Forwards
from policyhead._hf.fusion import Fusion, Reach
from policyhead._hf.layout import Layout
from policyhead._hf.recomputation import Recompute
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._packing import packs
from policyhead._packing.attention import PLAIN_TILE, bytes_per_score
from policyhead._packing.packs import Pack

# Primes, so that no other size is a multiple. A scan pads to chunks, and needs the longer pass.
_TOKENS, _TOKENS_IF_RECURRENT = 61, 191
_SCAN_CHUNK = 128


class Size(NamedTuple):
    """What the memory of a pass grows with."""

    passes: int
    tokens: int
    pairs: int  # of tokens in padded rows, for which a model's own attention may store scores
    scanned: int  # the tokens that a recurrent layer reads in a tree, which repeats its prefixes
    scores: int  # in a tile of the tree's attention

    @classmethod
    def of(cls, tokens: int, rows: int, width: int, on_tree: bool) -> "Size":
        """For a tree, `rows` counts its paths and `width` is the longest."""
        if on_tree:
            scores = min(tokens, PLAIN_TILE) * min(tokens, width + PLAIN_TILE)
            return cls(1, tokens, 0, rows * -(-width // _SCAN_CHUNK) * _SCAN_CHUNK, scores)
        return cls(1, tokens, rows * width * width, 0, 0)


class Cost(NamedTuple):
    """Bytes for each unit of a `Size`, whose fields come in the same order."""

    fixed: int = 0
    token: int = 0
    pair: int = 0
    scanned: int = 0
    score: int = 0

    def at(self, size: Size) -> int:
        return sum(map(operator.mul, self, size))


_FIXED, _TOKEN, _PAIR, _SCANNED = map(Cost._fields.index, ("fixed", "token", "pair", "scanned"))


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


def most(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(max, zip(*costs, strict=True)))


class Footprint(NamedTuple):
    """The default is that of a model too small to matter."""

    working: Cost = Cost()  # the most that one layer's forward holds at once
    # What all the layers keep for the backward, under each choice that there is, the fastest first.
    kept: tuple[Cost, ...] = (Cost(),)
    choices: tuple[Recompute, ...] = (Recompute(),)

    def recomputing(self) -> "Footprint":
        """With only the choices that recompute all the layers that they can."""
        return self._replace(kept=self.kept[-2:], choices=self.choices[-2:])

    @staticmethod
    def most_of(everyone: Iterable[Any]) -> "Footprint":
        """From every rank's, as JSON has them, so that all make the same plan."""
        workings, kepts, choices = zip(*everyone, strict=True)
        fewest = min(choices, key=len)  # a rank whose layers are not ours to choose for has one
        kept = zip(*kepts, strict=False)
        return Footprint(
            most(workings), tuple(map(most, kept)), tuple(Recompute(*x) for x in fewest)
        )


class _Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors made inside, by the field of `Size` that each follows.

    One that is computed from the layer's inputs grows with the tokens, even if its shape does not
    say so, as with an expert's share of them.
    """

    def __init__(self, inputs: Any, tokens: int) -> None:
        super().__init__()
        self.alive, self.peak, self._tokens = list(Cost()), list(Cost()), tokens
        self.attention = self.per_score = 0  # its results, and the tiles that its operator hides
        self._grows = weakref.WeakSet[Any](map(Tensor.untyped_storage, _tensors(inputs)))

    def _free(self, field: int, size: int) -> None:
        self.alive[field] -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {x.untyped_storage() for x in _tensors((args, kwargs))}
        result, grows = func(*args, **kwargs or {}), any(x in self._grows for x in given)
        if is_attention := func.name() == "policyhead::tree_attention":
            self.per_score = max(
                self.per_score, bytes_per_score(args[0], args[1], args[2], args[-1])
            )
        for tensor in _tensors(result):
            if (storage := tensor.untyped_storage()) in given:
                continue
            given.add(storage)
            axes = sum(size > 0 and size % self._tokens == 0 for size in tensor.shape)
            field = _PAIR if axes > 1 else _TOKEN if axes or grows else _FIXED
            field = _SCANNED if recurrent.is_scanning() else field
            if field != _FIXED:
                self._grows.add(storage)
            self.alive[field] += (size := storage.nbytes())
            self.peak[field] = max(self.peak[field], self.alive[field])
            self.attention += size * is_attention
            weakref.finalize(storage, self._free, field, size)
        return result


def _tensors(nest: Any) -> list[Tensor]:
    """Those that have memory of their own. A DTensor's is that of its local part."""
    found = (getattr(x, "_local_tensor", x) for x in tree_leaves(nest) if isinstance(x, Tensor))
    is_wrapper = torch.utils._python_dispatch.is_traceable_wrapper_subclass
    return [x for x in found if x.layout == torch.strided and not is_wrapper(x)]


class _Layer(NamedTuple):
    working: Cost
    kept: Cost  # its input included
    input: Cost
    attention: Cost


def _pack(model: Any, layout: Layout, on_tree: bool) -> tuple[Pack, Size]:
    tokens = _TOKENS_IF_RECURRENT if layout.recurrent or not on_tree else _TOKENS
    if any(x.table is not None and x.table < tokens for x in layout.positions):
        tokens = 13
    ids, rows, width = ordinary_ids(model, tokens), 1, tokens
    if not on_tree:
        pack = packs.one_row(ids)
    else:  # a prompt of a third of them, and two completions
        rows, width = 2, 2 * -(-tokens // 3)
        second = torch.cat([ids[: width // 2], ids[width:]])
        entries = packs.entries_of(
            torch.cat([ids, second]), [0, tokens], [width, len(second)], [0, 0]
        )
        pack = packs.as_tree(packs.Trie(entries, [0, width // 2]))
    return pack, Size.of(tokens, rows, width, on_tree)


def _rounded_experts(layer: Any, layout: Layout) -> int:
    """Autocast copies an expert's weights only if it gets a token, which here it may not."""
    stacks = (x for x in wrappers.parameters(layer) if x.dim() == 3)
    return sum(2 * x.numel() for x in stacks if layout.autocast not in (None, x.dtype))


def measure(
    wrapper: Any,
    model: Any,
    layout: Layout,
    compute: Compute,
    reach: Mapping[type, Reach] | None,
    *,
    on_tree: bool,
    has_graph: bool,
) -> Footprint:
    """Without `has_graph`, only `working` means anything."""
    (pack, size), found = _pack(model, layout, on_tree), list[_Layer]()

    def cost(counted: Iterable[int]) -> Cost:
        return Cost(*(-(-x // max(unit, 1)) for x, unit in zip(counted, size, strict=True)))

    def tap(layer: Any, forward: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        first = next(x for x in _tensors((args, options)) if x.is_floating_point())
        leaf = first.detach().requires_grad_(has_graph)
        args = tuple(leaf if x is first else x for x in args)
        options = {name: leaf if x is first else x for name, x in options.items()}
        with torch.set_grad_enabled(has_graph), _Allocations(leaf, size.tokens) as made:
            result = forward(*args, **options)
        # Its result stands for its input, which the layer before has made.
        experts = Cost(_rounded_experts(layer, layout))
        working, kept = (most([cost(x), experts]) for x in (made.peak, made.alive))
        of_tokens = (cost(Cost(token=x)) for x in (first.nbytes, made.attention))
        found.append(_Layer(working._replace(score=made.per_score), kept, *of_tokens))
        return tree_map_only(Tensor, Tensor.detach, result)

    bare = dataclasses.replace(layout, transform=None, is_tried=False)
    forwards = Forwards(None if reach is None else Fusion(compute.backend, reach), Recompute(), tap)
    runner = Runner(wrapper, model, bare, compute, forwards=forwards)
    trial.trying(runner.device, lambda: runner.hold().run(pack))
    count = len(found)
    if not forwards.chooses:
        is_flagged = any(map(recomputation.is_flagged, wrappers.modules(model)))
        choices = [Recompute(count * is_flagged, True)]
    else:  # to recompute the last layer would free nothing
        choices = [*map(Recompute, range(count)), Recompute(count - 1, True)]
    kept = map(functools.partial(_kept, found), choices)
    return Footprint(most(x.working for x in found), tuple(kept), tuple(choices))


def _kept(layers: list[_Layer], choice: Recompute) -> Cost:
    """A recomputed layer takes the memory that the later ones have freed by then."""
    again, others = layers[: choice.layers], layers[choice.layers :]
    outputs = (x.attention for x in again if not choice.attention)
    whole = most([total(x.kept for x in others), *(x.kept for x in again)])
    return total(itertools.chain([whole], outputs, (x.input for x in again)))
