"""Process groups: what a `group` argument means, and small exchanges between ranks."""

import json
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

ProcessGroup: TypeAlias = "dist.ProcessGroup"
Group: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"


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


def gather_vectors(vector: Tensor, group: "ProcessGroup | None") -> list[Tensor]:
    """Every rank's vector, of any length, in rank order. Two collectives."""
    if group is None or group.size() == 1:
        return [vector]
    device = _device_for(group)
    lengths = [torch.empty(1, dtype=torch.int64, device=device) for _ in range(group.size())]
    dist.all_gather(lengths, torch.tensor([len(vector)], device=device), group)
    counts = torch.cat(lengths).tolist()
    mine = torch.nn.functional.pad(vector.to(device), (0, max(*counts, 1) - len(vector)))
    everyone = [torch.empty_like(mine) for _ in counts]
    dist.all_gather(everyone, mine, group)
    return [part[:count].to(vector.device) for part, count in zip(everyone, counts, strict=True)]


def _device_for(group: ProcessGroup) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "gloo" in str(dist.get_backend(group)):
        return torch.device("cpu")
    return accelerator


def gather(value: Any, group: "ProcessGroup | None") -> list[Any]:
    """Every rank's JSON value. `all_gather_object` would need NumPy."""
    if group is None or group.size() == 1:
        return [value]
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(bytes(part.tolist())) for part in gather_vectors(text, group)]
