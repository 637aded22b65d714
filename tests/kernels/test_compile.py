"""The kernels build for each GPU family, within its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.marks import slow

triton = pytest.importorskip("triton")


@pytest.mark.compile
@pytest.mark.parametrize(
    "gpu", ["sm_90", *map(slow, ["sm_80", "sm_86", "sm_100", "sm_120", "gfx942"])]
)
def test_kernels_compile(gpu):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["TRITON_DISABLE_LINE_INFO"] = "1"  # the same instructions, built sooner
    env["TRITON_DEFAULT_FP_FUSION"] = "0"  # as from Triton 3.10 on
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", gpu],
        cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout.splitlines()[-1])
    assert {"tile_kernel", "target_kernel", "fold_kernel", "sums_kernel", "key_grad_kernel"} <= set(
        report["kernels"]
    )
    overlaps = gpu == "sm_90" and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
    assert ("overlapped_kernel" in report["kernels"]) == overlaps
    assert report["shared_bytes"] <= report["shared_limit"]
    assert report["compiled_for_new_lengths"] == 0
    assert report["tma"] == (gpu in ("sm_90", "sm_100", "sm_120"))
    assert report["fused_multiply_add"]
    assert not report["atomics"]
