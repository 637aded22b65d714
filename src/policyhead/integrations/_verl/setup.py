"""Enters the plug-in into verl, at the place where that patches each model that it builds."""

from typing import Any

from verl.models.transformers import monkey_patch

from policyhead.integrations._verl import engine, head
from policyhead.integrations._verl.model import packing_of, remember_forward, share_within_calls

_verls_patch = monkey_patch.patch_forward_with_backends


def _patch(
    model: Any, use_fused_kernels: bool = False, fused_kernels_backend: str | None = None
) -> None:
    """verl calls this before it adds LoRA and FSDP."""
    remember_forward(model)
    _verls_patch(model, use_fused_kernels, fused_kernels_backend)
    if packing_of(model.config) is not None:
        share_within_calls(model)
        engine.install()
    if use_fused_kernels and fused_kernels_backend == "torch":
        head.serve(model)


def install() -> None:
    head.install()
    monkey_patch.patch_forward_with_backends = _patch
