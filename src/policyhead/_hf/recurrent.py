"""Makes the convolutions and scans of hybrid models follow a prefix tree, by `tree-recurrence`.

These layers read their row in order, so one branch's state would run on into the next. In
transformers they call a few module-level functions and hand them the model's keywords. The
package's own `install` wraps those, but at 0.1.1 it refuses the layers of transformers 5.27.

These are the only globals of another library that we replace. No instance can reach them, since
other module-level functions call them in turn. A call that carries no tree goes straight through,
so other models and threads do not notice, and the last runner to leave puts them back. `trial.py`
finds any layer that the wrappers have missed.
"""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from policyhead._hf.wrappers import modeling_files
from policyhead._packing.attention import count_read
from policyhead._packing.packs import Tree
from policyhead._runtime.torch_modes import eager

LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid"}
Function = Callable[..., Any]
_thread = threading.local()


def is_available() -> bool:
    return importlib.util.find_spec("tree_recurrence") is not None


@functools.lru_cache(maxsize=1)  # a pass's layers all ask for the same one
def _plan(tree: Tree) -> Any:
    from tree_recurrence import TreePlan

    bounds, parents = tree.segments()
    return TreePlan.from_kwargs({"tree_cu_seqlens_q": bounds, "tree_segment_parents": parents})


def _convolution(
    own: Function, tree: Tree, states: Tensor, weight: Tensor, *rest: Any, **options: Any
) -> Tensor:
    from tree_recurrence import tree_conv

    def convolve(row: Tensor, _: Tensor) -> Tensor:
        return own(row.mT, weight, *rest, **options).mT

    reach = (weight.shape[-1] - 1) * options.get("dilation", 1) + 1
    return tree_conv(convolve, states.mT, _plan(tree), reach).mT


def _delta_rule(
    own: Function, tree: Tree, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Only FLA's kernels take sequences of several lengths, and can fork a state at a branch."""
    from tree_recurrence import padded_scan, tree_scan

    def run(inputs: Sequence[Tensor], **changes: Any) -> Any:
        return own(*inputs[:3], g=inputs[3], beta=inputs[4], **options | changes)

    def forking(inputs: Sequence[Tensor], bounds: Tensor, states: Tensor | None) -> Any:
        return run(inputs, cu_seqlens=bounds, initial_state=states, output_final_state=True)

    by_fla = g.is_cuda and "fla.ops" in sys.modules  # any folder named fla would import as "fla"
    scan = forking if by_fla else padded_scan(lambda inputs, _: run(inputs)[0])
    return tree_scan(scan, [*qkv, g, beta], _plan(tree), forkable=by_fla), None


def _state_space(own: Function, tree: Tree, *operands: Tensor, **options: Any) -> Tensor:
    from tree_recurrence import padded_scan, tree_scan

    states, step, decay, writes, reads = operands  # Mamba 2's x, dt, A, B and C
    scan = padded_scan(lambda x, _: own(x[0], x[1], decay, x[2], x[3], **options))
    return tree_scan(scan, [states, step, writes, reads], _plan(tree), forkable=False)


def _unfused(*_: Any, **__: Any) -> None:
    """None tells a Mamba 2 layer to call its convolution and its scan one after the other."""


# The functions that we wrap, and what each is.
_WRAPPED = {
    "causal_conv1d_fn": "convolution",
    "torch_chunk_gated_delta_rule": "delta rule",
    "chunk_kimi_delta_attention": "delta rule",
    "mamba2_chunk_scan": "state space",
    "mamba2_split_conv1d_scan_combined": "fused state space",
}
_ON_TREES: dict[str, Function] = {
    "convolution": _convolution,
    "delta rule": _delta_rule,
    "state space": _state_space,
    "fused state space": _unfused,
}


@eager
def _on_tree(name: str, own: Function, tree: Any, *args: Any, **options: Any) -> Any:
    if not isinstance(tree, Tree):  # a pass of the sampler's, which keeps the states itself
        if _WRAPPED[name] == "fused state space":  # which then calls two of the others
            return _unfused()
        return tree.recur(_WRAPPED[name], own, *args, **options)
    count_read()
    _thread.is_scanning = _WRAPPED[name] != "convolution"
    try:
        return _ON_TREES[_WRAPPED[name]](own, tree, *args, **options)
    finally:
        _thread.is_scanning = False


def is_scanning() -> bool:
    """Whether this thread is in a scan, which reads a shared prefix once for each of its paths."""
    return getattr(_thread, "is_scanning", False)


@functools.cache  # or torch.compile would meet a new function in every pass
def _wrapped(name: str, own: Function) -> Function:
    def call(*args: Any, policyhead_tree: Tree | None = None, **options: Any) -> Any:
        if policyhead_tree is None:
            return own(*args, **options)
        return _on_tree(name, own, policyhead_tree, *args, **options)

    vars(call)[_OWN] = own
    return call


_OWN = "policyhead_own"
_holders: dict[ModuleType, set["FollowingTrees"]] = {}
_lock = threading.RLock()


class FollowingTrees:
    """One runner's hold on the functions that these layers call."""

    def __init__(self, modules: list[Any]) -> None:
        self._files = [x for x in modeling_files(modules) if vars(x).keys() & _WRAPPED]

    def install(self) -> None:
        with _lock:
            for file in self._files:
                _holders.setdefault(file, set()).add(self)
                _rewrap(file)

    def remove(self) -> None:
        with _lock:
            for file in self._files:
                _holders.setdefault(file, set()).discard(self)
                _rewrap(file)


def _rewrap(file: ModuleType) -> None:
    names = vars(file)
    for name in names.keys() & _WRAPPED:
        own = getattr(names[name], _OWN, names[name])
        names[name] = _wrapped(name, own) if _holders[file] else own
