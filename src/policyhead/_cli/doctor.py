"""`policyhead doctor`: what is installed, whether its backend is right, and a model's layout."""

import argparse
import importlib.metadata
import importlib.util
import platform
import traceback
from typing import Any

import torch

import policyhead as ph
from policyhead._backends import interface as backend
from policyhead._cli import compare, demo
from policyhead._hf.profile import Profile
from policyhead._train.errors import UserError, one_line, reason

_NEIGHBOURS = ("transformers", "accelerate", "trl", "verl")
_LAYOUTS = {
    "tree": "no padding, shared prefixes once, and no backward for ties",
    "rows": "little padding and no backward for ties, but a prompt runs for each completion",
    "alone": "no padding and no backward for ties, but each rollout takes a pass of its own",
}
_ROW = "{:<20}{:<10}{:>10}{:>10}  {}"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="show versions and the backend that would run, and check it against float64",
        description="Show versions, the device and the backend that would run. Then check that "
        "backend's log-probabilities, divergence from a teacher, attention over a prefix tree and "
        "all their gradients against float64, and exit with 1 if it fails.",
    )
    parser.add_argument(
        "--device", help="such as cuda:1 or cpu (default: the current GPU, or else the CPU)"
    )
    parser.add_argument(
        "--backend",
        choices=("auto", "triton", "torch"),
        default="auto",
        help="as in Compute(backend=...) (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=tuple(compare.GRADIENT_LIMITS),
        default="bfloat16",
        help="of the inputs that are checked, and of the model (default: %(default)s)",
    )
    parser.add_argument(
        "--model",
        help="also load this causal language model, by its name on the Hugging Face Hub or its "
        "folder, and say whether an update can share its prefixes (needs transformers)",
    )
    parser.set_defaults(run=run)


def _show(name: str, text: str) -> None:
    print(f"{name:<14}{text}", flush=True)


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        one = torch.ones((), device=name)
        one.item()
    except (AssertionError, ImportError, RuntimeError) as error:  # by what torch's build lacks
        raise UserError(f"cannot use the device {name}: {reason(error)}") from None
    return one.device


def _triton_version() -> str:
    """From the module, since its distribution's name differs between builds of torch."""
    if importlib.util.find_spec("triton") is None:
        return "not installed"
    try:
        return str(importlib.import_module("triton").__version__)
    except Exception as error:
        return f"does not import: {reason(error)}"


def _show_versions() -> None:
    _show("policyhead", ph.__version__)
    _show("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    build = next((f"{name} {version}" for name, version in builds.items() if version), "the CPU")
    _show("torch", f"{torch.__version__}, built for {build}")
    _show("Triton", _triton_version())
    for name in _NEIGHBOURS:
        for found in list(importlib.metadata.distributions(name=name))[:1]:
            _show(name, found.version)


def _about(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device) + ("" if torch.cuda.is_available() else "; torch sees no CUDA device")
    gpu = torch.cuda.get_device_properties(device)
    return (
        f"{device}, {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.total_memory / 2**30:.0f} GiB"
    )


def _why(chosen: str, requested: str, device: torch.device, dtype: torch.dtype) -> str:
    if requested != "auto":
        return "as asked"
    if chosen == "triton":
        return "as Triton is installed and this is an NVIDIA GPU, Ampere or newer"
    if device.type != "cuda":
        return "as the Triton kernels are for NVIDIA and AMD GPUs"
    if obstacle := backend._why_not_triton(device, dtype):
        return f"as the Triton backend cannot run: {obstacle}"
    return "as the Triton kernels are opt-in on AMD GPUs; check them with --backend triton"


def _matmul(device: torch.device, dtype: torch.dtype) -> str:
    from policyhead._kernels import tuning

    gpu = tuning.describe(device)
    if tuning.tiling(gpu, dtype, gpu.has_tma).overlapped:
        return "Gluon, warp-specialised for Hopper"
    portable = f"portable, with {'TMA' if gpu.has_tma else 'plain loads'}"
    if device.type != "cuda":
        return f"{portable}, in Triton's interpreter"
    if (gpu.vendor, gpu.generation) != ("cuda", 9):
        return portable
    needs = "16-bit inputs" if dtype.itemsize > 2 else "Triton 3.6 to 3.9"
    return f"{portable}; the faster Gluon one for Hopper needs {needs}"


def _show_layout(name: str, device: torch.device, dtype: torch.dtype) -> None:
    model = demo.load(name, "AutoModelForCausalLM", dtype=dtype).to(device)
    _show("model", f"{one_line(name)}, a {type(model).__name__}")
    try:
        layout, training = (Profile.of(model).layout(model.train(x), None) for x in (False, True))
    except ValueError as error:
        raise UserError(f"an update cannot run on {name}: {error}") from None
    _show("layout", f"{layout.kind}: {_LAYOUTS[layout.kind]}")
    if layout.reason:
        _show("", f"It takes no tree, as {one_line(layout.reason)}.")
    if (training.kind, training.share) != (layout.kind, layout.share):
        _show("", f"In training mode it takes {training.kind}, as {one_line(training.reason)}.")
    if layout.transform is None:
        _show("", "Its head is not a plain linear layer, so it forms all its logits.")


def _passes(device: torch.device, dtype: str, chosen: backend.BackendName) -> bool:
    tokens, width, vocab, _ = compare.SHAPE
    print(f"\nAgainst float64 ({tokens} tokens, H = {width}, V = {vocab:,}, {dtype}):\n")
    print(_ROW.format("", "", "error", "limit", "").rstrip(), flush=True)
    passed = True
    checks = compare.check_head, compare.check_attention
    for call, quantity, error, limit in (x for f in checks for x in f(device, dtype, chosen)):
        is_right = error <= limit  # false for NaN
        verdict = "ok" if is_right else "FAILED"
        print(_ROW.format(call, quantity, f"{error:.1e}", f"{limit:.0e}", verdict), flush=True)
        passed &= is_right
    print("\nThe error of logp is the largest; the others are relative, in norm.")
    return passed


def run(options: argparse.Namespace) -> None:
    _show_versions()
    device, dtype = _device(options.device), getattr(torch, options.dtype)
    _show("device", _about(device))
    try:
        chosen = backend.choose(options.backend, device, dtype)
    except ValueError as error:
        raise UserError(str(error)) from None
    _show("backend", f"{chosen}, {_why(chosen, options.backend, device, dtype)}")
    if options.model is not None:
        _show_layout(options.model, device, dtype)
    try:
        if chosen == "triton":
            _show("matmul", _matmul(device, dtype))
        fault = None if _passes(device, options.dtype, chosen) else "disagrees with float64"
    except BrokenPipeError:
        raise
    except Exception:
        traceback.print_exc()  # not the user's mistake, and what a bug report needs
        fault = "does not run"
    if fault:
        way_out = '; Compute(backend="torch") does without it' if chosen == "triton" else ""
        raise UserError(f"the {chosen} backend {fault} here{way_out}")
    print(f"The {chosen} backend works.")
