"""The installed Liger and FLA, for the drop-ins to be compared with."""

import importlib

import pytest
import torch

from benchmarks import peers

triton = pytest.importorskip("triton")
tl = triton.language


def liger(name):
    pytest.importorskip("liger_kernel")
    packages = {
        "LigerFusedLinearGRPOFunction": "chunked_loss",
        "LigerFusedLinearGRPOLoss": "chunked_loss",
        "triton_grpo_loss": "transformers",
        "fused_selective_log_softmax": "ops",
    }
    source = f"liger_kernel.{packages[name]}.grpo_loss"
    try:  # first, since what `peers.load` leaves behind would mislead other tests
        return getattr(importlib.import_module(source), name)
    except ImportError:
        return peers.load(source, name)


@triton.jit
def _expm1(x):
    return (tl.exp(x.to(tl.float64)) - 1).to(tl.float32)


def fla():
    ops = pytest.importorskip("fla.modules.grpo.ops")
    # Autotuning compiles 48 kernels. The interpreter has neither it nor libdevice.
    del ops.grpo_fwd_kernel.configs[1:]
    if not torch.cuda.is_available():
        ops.expm1 = _expm1
    return ops
