"""How much of a device's memory a call may take by default, and what it leaves for others."""

import sys

import torch

_SHARE_OF_FREE = 0.8  # the rest covers the allocator's fragments
WITHOUT_A_GPU = 4 << 30
_LEFT_UNCACHED = 0.05  # of a GPU, for NCCL, cuBLAS, kernels' code and CUDA graphs
# These give their memory up between rollouts, and take it back from the driver, not from torch.
_ENGINES = ("vllm", "sglang")


def default_budget(device: torch.device, coming: int = 0) -> int:
    """A share of what is free now, less the bytes that are `coming` outside the budget."""
    if device.type != "cuda":
        return WITHOUT_A_GPU
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[f"{x}_bytes"]["all"]["current"] for x in ("reserved", "allocated"))
    usable = min(free + reserved, torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(0, int(_SHARE_OF_FREE * (usable - allocated - coming)))


def may_have_an_engine() -> bool:
    return any(x in sys.modules for x in _ENGINES)


def leave_room(device: torch.device, for_an_engine: bool = False) -> None:
    """Give back what torch's allocator caches, if anybody else needs it. To refill it is slow."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        if for_an_engine or free < _LEFT_UNCACHED * total:
            torch.cuda.empty_cache()
