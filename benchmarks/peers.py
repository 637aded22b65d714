"""Imports a peer's kernels without its trainer, so that `pip install --no-deps` is enough."""

import contextlib
import importlib
import importlib.machinery
import importlib.metadata
import sys
import types
from pathlib import Path
from typing import Any

import torch

DISTRIBUTIONS = ("trl", "liger-kernel", "verl", "fla-core")

# Modules that the kernels import for a helper or two, and that would pull in a whole trainer.
_STAND_INS: dict[str, dict[str, Any]] = {
    "trl.trainer.utils": {"maybe_gather_lm_head_ctx": lambda *_: contextlib.nullcontext()},
    "verl.utils.device": {
        "get_device_capability": lambda *_: torch.cuda.get_device_capability(),
        "get_device_name": lambda: "cuda",
        "get_torch_device": lambda: torch.cuda,
        "is_cuda_available": torch.cuda.is_available(),
    },
}
_HEAVY_PACKAGES = (
    "trl",
    "trl.trainer",
    "verl",
    "verl.utils",
    "verl.utils.kernel",
    "liger_kernel.transformers",
    "fla.modules",
    "fla.ops",
)


def _register(name: str, **attributes: Any) -> None:
    if name not in sys.modules:
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(attributes)


def load(module: str, name: str) -> Any:
    """`from module import name`. Raises ModuleNotFoundError if the peer is not installed."""
    top = module.partition(".")[0]
    spec = importlib.machinery.PathFinder.find_spec(top)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"{top} is not installed", name=top)
    root = Path(next(iter(spec.submodule_search_locations)))
    for package in _HEAVY_PACKAGES:
        first, *rest = package.split(".")
        if first == top:
            _register(package, __path__=[str(root.joinpath(*rest))])
    for stand_in, attributes in _STAND_INS.items():
        if stand_in.startswith(f"{top}."):
            _register(stand_in, **attributes)
    return getattr(importlib.import_module(module), name)


def versions() -> dict[str, str]:
    found = {}
    for name in ("torch", "triton", *DISTRIBUTIONS):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
