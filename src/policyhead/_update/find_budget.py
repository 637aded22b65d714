"""Finds a call's `Budget`: the memory that it has, and what its models need of that.

Every rank must come to the same plan, so all that is read here is agreed between them.
"""

import functools
import itertools
from typing import Any

from torch import nn

from policyhead._backends import interface as backends
from policyhead._backends.matmul import padded_width
from policyhead._hf import adapters, footprint, parallel, wrappers
from policyhead._hf.footprint import Footprint
from policyhead._hf.head import head_of
from policyhead._hf.profile import Profile
from policyhead._hf.projections import joined_adapter_size
from policyhead._hf.recomputation import decoder_layers
from policyhead._hf.runner import Runner
from policyhead._runtime import checks, collectives, memory, undo
from policyhead._update.budget import Budget, Needs, Shape
from policyhead._update.ragged import RaggedIds
from policyhead._update.request import Request

# For each token: its scores and its weight, and what an objective and its metrics make of them.
_RESULT_BYTES, _LOSS_BYTES = 32, 512
_LISTED_ID_BYTES = 64  # for each id of a support: the id, its logit, and the sorting of both


def _of_all_ranks(value: Any, request: Request) -> list[Any]:
    """Of those that share the step's rollouts, and of those that split its models with them."""
    device = parallel.device_of(request.wrapper)
    everyone = collectives.gather(value, request.group, device)
    for group in request.tensor_parallel_groups():
        everyone = list(itertools.chain(*collectives.gather(everyone, group, device)))
    return everyone


def budget_for(request: Request, runners: list[Runner], trains: bool) -> Budget:
    """`runners` hold the model, and then its teacher if it has one."""
    wrapper, packing, table = request.wrapper, request.packing, request.table
    device, to_come = runners[0].device, _gradients_to_come(wrapper) if trains else 0
    own = packing.memory_bytes or memory.default_budget(device, to_come)
    share = Profile.of(runners[0].model).share_of_memory
    to_borrow = _unallocated_gradients(wrapper) if trains else 0
    mine = int(own * share), packing.memory_bytes, int(to_borrow * share)
    sizes, limits, unallocated = zip(*_of_all_ranks(mine, request), strict=True)
    size, limit = min(sizes), min(filter(None, limits), default=None)
    is_small = size >= len(table.ids) * sum(map(_generous_bytes_per_token, runners))
    if is_small and not (limit or packing._recomputes or device.type == "cuda"):
        return Budget(size, workspace=request.compute.workspace_bytes)
    model, *teacher = (_needs(x, request, trains and x is runners[0]) for x in runners)
    per_token, widest = _RESULT_BYTES, 0
    for column in (*table.columns.values(), *table.extras.values()) if len(table.targets) else ():
        if isinstance(column, RaggedIds):  # a pass pads these to its widest
            widest += int(column.counts.max())
        else:
            per_token += 8 * column[0].numel()
    return Budget(
        size, limit, model, next(iter(teacher), None), held=per_token * len(table.targets),
        for_each_scored=_LOSS_BYTES + 4 * per_token + _LISTED_ID_BYTES * widest,
        workspace=request.compute.workspace_bytes, device=device, unallocated=min(unallocated),
    )  # fmt: skip


def _generous_bytes_per_token(runner: Runner) -> int:
    """Several times what any model keeps. A step that fits even so is not worth measuring for."""
    layers = getattr(runner.model.config.get_text_config(), "num_hidden_layers", 1)
    width = wrappers.token_embedding(runner.model).embedding_dim
    return 1024 * layers * width + 16 * runner.layout.outputs


def _gradient_bytes(weights: list[Any]) -> int:
    return sum(parallel.whole_size(x) * x.element_size() for x in weights if x.requires_grad)


def _gradients_to_come(wrapper: Any) -> int:
    """The bytes of those that a step will allocate. Until it ends, a shard's may lie whole."""
    if parallel.shards_gradients(wrapper):
        whole = parallel.whole_gradient_bytes(wrapper)
        return whole // collectives.world_size() + whole * parallel.may_hold_whole(wrapper, whole)
    return _gradient_bytes([x for x in wrappers.trained_parameters(wrapper) if x.grad is None])


def _unallocated_gradients(wrapper: Any) -> int:
    """Their bytes, if a step will allocate them all, one by one, and else 0."""
    weights = wrappers.trained_parameters(wrapper)
    is_wrapped = parallel.shards_gradients(wrapper) or parallel.engine_of(wrapper) is not None
    if is_wrapped or parallel.replicas(wrapper) or any(x.grad is not None for x in weights):
        return 0
    return _gradient_bytes(weights)


def _weights_in(layer: Any) -> int:
    """FSDP1 takes a layer's weights away, and 4 bits halve their count, but its sizes stay."""
    linears = (x for x in wrappers.modules(layer) if isinstance(x, nn.Linear))
    declared = sum(x.in_features * x.out_features for x in linears)
    return max(declared, sum(map(parallel.whole_size, wrappers.parameters(layer))))


def _shape_of(runner: Runner) -> Shape:
    wrapper, model, layout = runner.wrapper, runner.model, runner.layout
    wide, dtype = checks.accum_dtype(layout.dtype).itemsize, layout.matmul_dtype
    embedding, layers = wrappers.token_embedding(model), decoder_layers(model)
    of_head, table = wrappers.parameters(head_of(model)), layout.outputs * embedding.embedding_dim
    is_gathered, largest = parallel.shards_weights(wrapper), max(map(_weights_in, layers))
    linears = (x for x in wrappers.modules(model.base_model) if isinstance(x, nn.Linear))
    weights = (x for layer in linears for x in wrappers.parameters(layer))
    wider = sum(x.numel() for x in weights if x.element_size() > dtype.itemsize)
    is_trained = any(x.requires_grad and parallel.whole_size(x) >= table for x in of_head)
    # An adapter on the head is joined to a copy of its weight.
    is_copied = len(of_head) > 2 or any(x.dtype != dtype for x in of_head)
    is_narrow = is_gathered or any(x.element_size() < wide for x in of_head)
    on_triton = backends.runs_triton(runner.compute.backend, layout.device, dtype)
    tables = [x for x in wrappers.modules(model) if isinstance(x, nn.Embedding)]  # Gemma 4 has two
    tuners = adapters.configs_of(wrappers.modules(wrapper))
    joined = 0 if runner.fusion is None else joined_adapter_size(wrappers.modules(model))
    return Shape(
        state=embedding.embedding_dim * wide,
        logits=padded_width(layout.outputs) * wide,
        forms_logits=layout.transform is None,
        copies=0 if is_gathered else wider * dtype.itemsize,
        # A unit and the next are gathered at once, each with a buffer and a gradient.
        gathered=is_gathered * (2 * table + 2 * largest) * 3 * layout.dtype.itemsize,
        head_copies=table * (dtype.itemsize * is_copied + wide * (is_trained and is_narrow)),
        head_gradient=_gradient_bytes(of_head),
        embedding_gradient=sum(_gradient_bytes(wrappers.parameters(x)) for x in tables),
        layer_gradient=max(_gradient_bytes(wrappers.parameters(x)) for x in layers),
        layer_weights=largest,
        odds=padded_width(layout.outputs) * (dtype.itemsize if on_triton else wide),
        embedded=max(sum(x.embedding_dim for x in tables), embedding.embedding_dim) * wide,
        adapters=joined * dtype.itemsize,
        virtual_tokens=max((getattr(x, "num_virtual_tokens", 0) for x in tuners), default=0),
    )


def _needs(runner: Runner, request: Request, has_graph: bool) -> Needs:
    wrapper, layout, compute, group = runner.wrapper, runner.layout, runner.compute, request.group
    profile = Profile.of(runner.model)
    reach = None if runner.fusion is None else runner.fusion.reach
    # Freezing a weight changes what is kept for it, but not the layout.
    state = compute.backend, has_graph, *(x.requires_grad for x in wrappers.parameters(wrapper))

    def shape() -> Shape:
        everyone = _of_all_ranks(_shape_of(runner), request)
        return Shape(*map(max, zip(*everyone, strict=True)))

    def measure(on_tree: bool) -> Footprint:
        with undo.block():
            undo.on_exit(lambda: parallel.reshard(wrapper))
            found = footprint.measure(
                wrapper, runner.model, layout, compute, reach, on_tree=on_tree, has_graph=has_graph
            )
        return Footprint.most_of(_of_all_ranks(found, request))

    @functools.cache
    def of(on_tree: bool) -> Footprint:
        question = "footprint", on_tree, state, request.ranks
        found = profile.finding(layout, question, functools.partial(measure, on_tree), group)
        return found.recomputing() if request.packing._recomputes else found

    return Needs(profile.finding(layout, ("shape", state, request.ranks), shape, group), of)
