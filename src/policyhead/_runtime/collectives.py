"""Process groups: what a `group` argument means, and small exchanges between ranks."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

ProcessGroup: TypeAlias = "dist.ProcessGroup"
Group: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"
Device: TypeAlias = torch.device | None


def check(name: str, group: object, *, local: bool = True) -> None:
    if group is None or (local and isinstance(group, str) and group == "local"):
        return
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        options = "a torch.distributed process group" + (" or 'local'" if local else "")
        raise TypeError(f"{name} must be {options}, got {group!r}")


def has_default_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if has_default_group() else 1


def resolve(group: Group, purpose: str) -> "ProcessGroup | None":
    """The group to talk to, or None for this rank alone."""
    check("group", group)
    if group is None and world_size() > 1:
        raise ValueError(
            f"group is required in a job of several ranks: pass the ranks {purpose} "
            "(often torch.distributed.group.WORLD), or group='local' for this rank alone"
        )
    return None if group is None or isinstance(group, str) else group


def gather_vectors(
    vector: Tensor, group: "ProcessGroup | None", near: Device = None
) -> list[Tensor]:
    """Every rank's vector, of any length, in rank order. Two collectives."""
    if group is None or group.size() == 1:
        return [vector]
    device = _device_for(group, near or vector.device)
    lengths = [torch.empty(1, dtype=torch.int64, device=device) for _ in range(group.size())]
    dist.all_gather(lengths, torch.tensor([len(vector)], device=device), group)
    counts = torch.cat(lengths).tolist()
    mine = torch.nn.functional.pad(vector.to(device), (0, max(*counts, 1) - len(vector)))
    everyone = [torch.empty_like(mine) for _ in counts]
    dist.all_gather(everyone, mine, group)
    return [part[:count].to(vector.device) for part, count in zip(everyone, counts, strict=True)]


def _device_for(group: ProcessGroup, near: torch.device) -> torch.device:
    """The group's own GPU, or else that of the data: a rank need not have set its current one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "gloo" in str(dist.get_backend(group)):
        return torch.device("cpu")
    return group.bound_device_id or (near if near.type == accelerator.type else accelerator)


def gather(value: Any, group: "ProcessGroup | None", near: Device = None) -> list[Any]:
    """Every rank's JSON value, about data on the device `near`. `all_gather_object` needs NumPy."""
    if group is None or group.size() == 1:
        return [value]
    return [json.loads(part) for part in _gather_bytes(json.dumps(value).encode(), group, near)]


def any_reason(reason: str | None, group: "ProcessGroup | None", near: Device) -> str:
    """The first rank's that has one, or else an empty string. So all ranks take the same branch."""
    return next(filter(None, gather(reason, group, near)), "")


@dataclass
class Exchange:
    """A JSON value that a block of `failing_together` sets, and after the block every rank's."""

    mine: Any = None
    everyone: list[Any] = field(default_factory=list)


@contextlib.contextmanager
def failing_together(group: "ProcessGroup | None", near: Device) -> Iterator[Exchange]:
    """If the block raises on one rank, raise on all. Otherwise the others would wait for it.

    That takes a `gather`, which can carry the block's result too.
    """
    exchange = Exchange()
    try:
        yield exchange
    except Exception as error:
        gather([f"{type(error).__name__}: {error}", None], group, near)
        raise
    for rank, (fault, value) in enumerate(gather([None, exchange.mine], group, near)):
        if fault is not None:
            raise ValueError(f"the call failed on rank {rank}, with {fault}")
        exchange.everyone.append(value)


def gather_tensors(nest: Any, group: "ProcessGroup", near: Device) -> list[Any]:
    """Every rank's dict or list of host tensors, in one exchange however many they are."""
    file = io.BytesIO()
    torch.save(nest, file)
    parts = _gather_bytes(file.getvalue(), group, near)
    return [torch.load(io.BytesIO(part), weights_only=True) for part in parts]


def _gather_bytes(mine: bytes, group: "ProcessGroup", near: Device) -> list[bytearray]:
    parts = gather_vectors(torch.frombuffer(bytearray(mine), dtype=torch.uint8), group, near)
    everyone = [bytearray(len(part)) for part in parts]
    for buffer, part in zip(everyone, parts, strict=True):
        torch.frombuffer(buffer, dtype=torch.uint8).copy_(part)
    return everyone


def summed(tensor: Tensor, group: "ProcessGroup | None") -> Tensor:
    """The sum of every rank's tensor."""
    if group is None or group.size() == 1:
        return tensor
    total = tensor.to(_device_for(group, tensor.device), copy=True)
    dist.all_reduce(total, group=group)
    return total.to(tensor.device)
