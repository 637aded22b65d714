"""Fixed launch settings. They depend on the GPU and the dtype, never on the number of rows."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton

from policyhead._kernels.elementwise import INTERPRETED

# The releases of Triton on which `matmul_hopper.py` was timed, and beat the portable kernel
# (`dense-896`, `dense-4096`). Gluon's lowering still changes, so each must earn its place here.
HOPPER_KERNEL_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., object]:
    """`kernel[grid]`, with fused multiply-adds. Triton 3.10 leaves them out unless asked."""
    return functools.partial(kernel[grid], enable_fp_fusion=True)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)  # triton.cdiv takes microseconds, and the GPU is waiting


def power_of_2(x: int) -> int:
    """The least that is not below `x`."""
    return 1 << (x - 1).bit_length()


class Gpu(NamedTuple):
    vendor: str  # "cuda" or "hip"
    generation: int  # major compute capability
    processors: int
    shared_bytes: int  # per block

    @property
    def has_tma(self) -> bool:
        return self.vendor == "cuda" and self.generation >= 9


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    persistent: bool = False  # one program per processor, looping over tiles
    split: bool = False  # store a tile in two halves
    overlapped: bool = False  # `matmul_hopper.py` does all but the fallback


@functools.cache
def describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        # The interpreter runs the TMA path too, but in 3.5 it refuses strides that TMA takes.
        return Gpu("cuda", 8 if triton.__version__.startswith("3.5.") else 9, 3, 227 << 10)
    properties = torch.cuda.get_device_properties(device)
    limits = triton.runtime.driver.active.utils.get_device_properties(device.index)
    vendor = "hip" if torch.version.hip else "cuda"
    return Gpu(vendor, properties.major, properties.multi_processor_count, limits["max_shared_mem"])


@functools.cache
def tiling(gpu: Gpu, dtype: torch.dtype, tma: bool) -> Tiling:
    stages = 2 if gpu.vendor == "hip" else 3
    if dtype == torch.float32:
        # TMA also stages the stored tile in shared memory, of which sm_120 has only 99 KiB.
        return Tiling(128, 64, 32, 4, 2 if tma and gpu.shared_bytes < 160 << 10 else stages)
    if tma and gpu.shared_bytes >= 227 << 10:
        timed = triton.__version__.startswith(HOPPER_KERNEL_RELEASES)
        overlapped = gpu.generation == 9 and timed and not INTERPRETED  # Gluon has no interpreter
        return Tiling(128, 256, 64, 8, 4, persistent=True, split=True, overlapped=overlapped)
    return Tiling(128, 128, 64 if gpu.shared_bytes >= 160 << 10 else 32, 8, stages)


def group(row_tile_bytes: int) -> int:
    """How many row tiles cross the vocabulary together: as many as stay in L2 meanwhile."""
    return 32 if row_tile_bytes <= 1 << 18 else 16 if row_tile_bytes < 1 << 20 else 8


def precision(gpu: Gpu, dtype: torch.dtype) -> str | None:
    """Triton's default for fp32 is one TF32 product, which would round the operands to 11 bits."""
    if dtype != torch.float32:
        return None
    return "tf32x3" if gpu.vendor == "cuda" else "ieee"


class AttentionTiling(NamedTuple):
    tile: int  # the tokens that a program owns
    block: int  # the tokens of the other side that it takes at a time
    warps: int
    stages: int


class AttentionTilings(NamedTuple):
    forward: AttentionTiling
    query_grad: AttentionTiling
    key_grad: AttentionTiling


# By the head's width, rounded up to a power of two. Up to 256, each is the fastest of four to ten
# that were timed on an H200, on four of the benchmark's workloads.
_HOPPER_ATTENTION = {
    64: ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((128, 32, 4, 4), (128, 64, 8, 3), (64, 64, 4, 2)),
    256: ((64, 64, 4, 3), (128, 16, 8, 3), (64, 64, 8, 2)),
}
# These have not been timed. They fit the 99 KiB of shared memory that the smallest GPUs have.
_PORTABLE_ATTENTION = {
    64: ((64, 64, 4, 2), (64, 64, 4, 2), (64, 32, 4, 2)),
    128: ((64, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    256: ((64, 32, 4, 2), (32, 32, 4, 1), (32, 32, 8, 1)),
    512: ((32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}


@functools.cache
def attention_tilings(gpu: Gpu, width: int) -> AttentionTilings:
    hopper = gpu.has_tma and gpu.generation == 9
    table = _PORTABLE_ATTENTION | (_HOPPER_ATTENTION if hopper else {})
    return AttentionTilings(*(AttentionTiling(*sizes) for sizes in table[max(width, 64)]))


class DecodingTiling(NamedTuple):
    keys: int  # that a program takes at a time
    warps: int
    stages: int


def decoding_tiling(gpu: Gpu, bytes_per_key: int) -> DecodingTiling:
    """A key's bytes include its value's. On an H100, ten other tilings were within 3% or slower."""
    keys = max(16, min(64, (32 << 10) // power_of_2(bytes_per_key)))
    return DecodingTiling(keys, 4, 3 if gpu.vendor == "cuda" and bytes_per_key <= 2048 else 1)
