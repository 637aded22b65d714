"""`policyhead doctor`: what is installed, whether its backend is right, and what a model gets."""

import argparse
import importlib.metadata
import importlib.util
import platform
import traceback
import warnings
from typing import Any

import torch

import policyhead as ph
from policyhead._backends import interface as backend
from policyhead._cli import compare, demo
from policyhead._hf import recomputation
from policyhead._hf.fusion import Fusion
from policyhead._hf.layout import Layout
from policyhead._hf.profile import Profile
from policyhead._train.errors import TrainError, one_line, reason

_NEIGHBOURS = ("transformers", "accelerate", "trl", "verl")
_LAYOUTS = {
    "tree": "no padding, shared prefixes once, and no backward for ties",
    "rows": "little padding and no backward for ties, but a prompt runs for each completion",
    "alone": "no padding and no backward for ties, but each rollout takes a pass of its own",
}
_FALLBACK = "policyhead: this "  # starts the warning that a model takes a slower path
_ROW = "{:<20}{:<10}{:>10}{:>10}  {}"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="show versions and the backend that would run, and check it against float64",
        description="Show versions, the device and the backend that would run. Then check that "
        "backend's log-probabilities, divergence from a teacher, attention over a prefix tree and "
        "all their gradients against float64. With transformers installed, also check the "
        "sampler and an update through the fused layers, on a small model. Exit with 1 if a check "
        "fails.",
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
        "folder, and say whether it gets the prefix tree, the fused layers and the fast sampler "
        "(needs transformers)",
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
        raise TrainError(f"cannot use the device {name}: {reason(error)}") from None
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


def _layers(model: Any, layout: Layout, compute: ph.Compute) -> str:
    if compute.backend != "triton":
        return "its own, as the fused ones need the triton backend"
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _FALLBACK)
        reach = Profile.of(model).reach(model, layout, compute, None)
    if reach is None:
        return f"its own. {_fallbacks(caught)}"
    parts = [x for x in model.modules() if x is not model.get_output_embeddings()]
    methods = Fusion(compute.backend, reach).methods(parts, recomputation.decoder_layers(model))
    names = sorted({type(module).__name__ for module, _, _ in methods})
    return f"fused in {', '.join(names)}" if names else "its own, as none has a fused form"


def _sampler(model: Any, compute: ph.Compute) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _FALLBACK)
        ph.sample(model, [[1]], max_new_tokens=1, compute=compute)
    has_graphs = compute.backend == "triton" and model.device.type == "cuda"
    ours = "ours: shared prefixes once, on a paged cache" + ", in CUDA graphs" * has_graphs
    return _fallbacks(caught) or ours


def _fallbacks(caught: list[warnings.WarningMessage]) -> str:
    notes = (str(x.message) for x in caught if str(x.message).startswith(_FALLBACK))
    return " ".join(f"This {one_line(note.removeprefix(_FALLBACK))}." for note in notes)


def _show_model(name: str, device: torch.device, dtype: torch.dtype, compute: ph.Compute) -> None:
    model = demo.load(name, "AutoModelForCausalLM", dtype=dtype).to(device)
    _show("model", f"{one_line(name)}, a {type(model).__name__}")
    try:
        layout, training = (Profile.of(model).layout(model.train(x), None) for x in (False, True))
    except ValueError as error:
        raise TrainError(f"an update cannot run on {name}: {error}") from None
    _show("layout", f"{layout.kind}: {_LAYOUTS[layout.kind]}")
    if layout.reason:
        _show("", f"It takes no tree, as {one_line(layout.reason)}.")
    if (training.kind, training.share) != (layout.kind, layout.share):
        _show("", f"In training mode it takes {training.kind}, as {one_line(training.reason)}.")
    if layout.transform is None:
        _show("", "Its head is not a plain linear layer, so it forms all its logits.")
    _show("layers", _layers(model.eval(), layout, compute))
    try:
        _show("sampler", _sampler(model, compute))
    except ValueError as error:
        raise TrainError(f"cannot sample from {name}: {error}") from None


def _has_transformers() -> bool:
    found = importlib.metadata.distributions(name="transformers")
    return any(int(x.version.partition(".")[0]) >= 5 for x in found)


def _passes(device: torch.device, dtype: str, chosen: backend.BackendName) -> bool:
    tokens, width, vocab, _ = compare.SHAPE
    print(f"\nAgainst float64 ({tokens} tokens, H = {width}, V = {vocab:,}, {dtype}):\n")
    print(_ROW.format("", "", "error", "limit", "").rstrip(), flush=True)
    passed = True
    checks = [compare.check_head, compare.check_attention]
    checks += [compare.check_model] * _has_transformers()
    for call, quantity, error, limit in (x for f in checks for x in f(device, dtype, chosen)):
        is_right = error <= limit  # false for NaN
        verdict = "ok" if is_right else "FAILED"
        print(_ROW.format(call, quantity, f"{error:.1e}", f"{limit:.0e}", verdict), flush=True)
        passed &= is_right
    print("\nThe error of logp is the largest; the others are relative, in norm.")
    if compare.check_model in checks:
        layers = "fused" if chosen == "triton" else "its own"
        print("That of the draws is in standard deviations of their mean logp.")
        print(f"sample and forward_backward ran a small Qwen3, with {layers} layers.")
    else:
        print("The sampler and the fused layers were not checked, as they need transformers 5.")
    return passed


def run(options: argparse.Namespace) -> None:
    _show_versions()
    device, dtype = _device(options.device), getattr(torch, options.dtype)
    _show("device", _about(device))
    try:
        chosen = backend.choose(options.backend, device, dtype)
    except ValueError as error:
        raise TrainError(str(error)) from None
    _show("backend", f"{chosen}, {_why(chosen, options.backend, device, dtype)}")
    if options.model is not None:
        _show_model(options.model, device, dtype, ph.Compute(backend=chosen))
    try:
        if chosen == "triton":
            _show("matmul", _matmul(device, dtype))
        with warnings.catch_warnings():
            # A slower path would give the right numbers, and hide the fault that led to it.
            warnings.filterwarnings("error", _FALLBACK)
            fault = None if _passes(device, options.dtype, chosen) else "disagrees with float64"
    except BrokenPipeError:
        raise
    except Exception:
        traceback.print_exc()  # not the user's mistake, and what a bug report needs
        fault = "does not run"
    if fault:
        way_out = '; Compute(backend="torch") does without it' if chosen == "triton" else ""
        raise TrainError(f"the {chosen} backend {fault} here{way_out}")
    print(f"The {chosen} backend works.")
