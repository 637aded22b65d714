"""Lets wrappers find the tensors in a patched model's result, to put their backward hooks on."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from policyhead._head.records import LogProbs
from policyhead._loss.losses import LossOutput
from policyhead._loss.metrics import Metrics

_PLAIN_LEAVES = Tensor | Metrics | int | float | str | None


def _is_on_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def tensors(result: object) -> list[Tensor]:
    """Those that a backward can start from."""
    return list(filter(_is_on_graph, pytree.tree_leaves(result)))


def with_tensors(result: Any, replacements: Iterable[Tensor]) -> Any:
    leaves, layout = pytree.tree_flatten(result)
    rest = iter(replacements)
    return pytree.tree_unflatten([next(rest) if _is_on_graph(x) else x for x in leaves], layout)


class _AlsoATuple(tuple[Any, ...]):
    """A record that is also the tuple `(plain record, *tensors)`, and can be rebuilt from one."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __new__(cls, items: Iterable[Any] = (), /, **fields: Any) -> Any:
        if fields:  # from dataclasses.replace
            return cls.__bases__[-1](**fields)
        plain, *replacements = items
        plain = with_tensors(plain, replacements)
        self = super().__new__(cls, (plain, *replacements))
        vars(self).update(vars(plain))
        return self

    def __init__(self, items: Iterable[Any]) -> None:
        pass


class _LogProbs(_AlsoATuple, LogProbs):
    pass


class _LossOutput(_AlsoATuple, LossOutput):
    pass


def _is_record(value: object) -> bool:
    return isinstance(value, LogProbs | LossOutput)


def check(result: object) -> None:
    """A tensor inside another kind of object would be hidden, and get a wrong backward."""
    leaves = pytree.tree_leaves(result, is_leaf=_is_record)
    others = [x for x in leaves if not (_is_record(x) or isinstance(x, _PLAIN_LEAVES))]
    if others or not any(_is_record(x) or isinstance(x, Tensor) for x in leaves):
        raise TypeError(
            "the function passed as policyhead= must return tensors, LogProbs or LossOutputs, "
            f"alone or in tuples, lists and dicts; got {type([*others, result][0]).__name__}"
        )


def with_aux_loss(result: Any, aux_loss: Tensor) -> Any:
    if not any(map(_is_record, pytree.tree_leaves(result, is_leaf=_is_record))):
        raise ValueError(
            "the model has a router loss, which is handed over as aux_loss, so the function passed "
            "as policyhead= must return a LogProbs or a LossOutput among its results"
        )
    return _map_records(lambda record: dataclasses.replace(record, aux_loss=aux_loss), result)


def _map_records(change: Callable[[Any], Any], result: Any) -> Any:
    return pytree.tree_map(lambda x: change(x) if _is_record(x) else x, result, is_leaf=_is_record)


def as_deepspeed_output(result: Any) -> Any:
    """DeepSpeed looks only into tuples, lists and dicts. Finding nothing, it gives no gradients."""
    if "deepspeed.runtime.engine" not in sys.modules:
        return result
    return _map_records(
        lambda x: (_LogProbs if isinstance(x, LogProbs) else _LossOutput)([x, *tensors(x)]), result
    )


def _register(record: type[Any], as_tuple: type[Any]) -> None:
    """FSDP2 and DDP flatten a model's output as a pytree."""
    names = [field.name for field in dataclasses.fields(record)]

    def flatten(value: object) -> tuple[list[Any], None]:
        return [getattr(value, name) for name in names], None

    def rebuild(values: Iterable[Any], _: None) -> Any:
        return record(**dict(zip(names, values, strict=True)))

    pytree.register_pytree_node(record, flatten, rebuild)
    pytree.register_pytree_node(
        as_tuple, flatten, lambda *parts: as_deepspeed_output(rebuild(*parts))
    )


_register(LogProbs, _LogProbs)
_register(LossOutput, _LossOutput)
