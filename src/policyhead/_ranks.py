"""Process groups: what a `group` argument means, and small exchanges between ranks."""

import json
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist

ProcessGroup: TypeAlias = "dist.ProcessGroup"
Group: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"


def check(name: str, group: object, *, local: bool = True) -> None:
    if group is None or (local and isinstance(group, str) and group == "local"):
        return
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        options = "a torch.distributed process group" + (" or 'local'" if local else "")
        raise TypeError(f"{name} must be {options}, got {group!r}")


def resolve(group: Group, purpose: str) -> "ProcessGroup | None":
    """The group to talk to, or None for this rank alone."""
    check("group", group)
    distributed = dist.is_available() and dist.is_initialized()
    if group is None and distributed and dist.get_world_size() > 1:
        raise ValueError(
            f"group is required in a job of several ranks: pass the ranks {purpose} "
            "(often torch.distributed.group.WORLD), or group='local' for this rank alone"
        )
    return None if group is None or isinstance(group, str) else group


def gather(value: Any, group: "ProcessGroup | None") -> list[Any]:
    """Every rank's JSON value, in rank order. Two collectives.

    `all_gather_object` would need NumPy, and would unpickle what other ranks send.
    """
    if group is None or group.size() == 1:
        return [value]
    backend = str(dist.get_backend(group))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = "cpu" if "gloo" in backend or accelerator is None else accelerator
    text = json.dumps(value).encode()
    longest = torch.tensor([len(text)], device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    mine = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    return [json.loads(bytes(part.tolist())) for part in everyone]
