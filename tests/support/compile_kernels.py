"""Compiles what the launchers would launch on a given GPU, without that GPU.

Run as `python -m tests.support.compile_kernels sm_90`, in a process without TRITON_INTERPRET.
"""

import json
import re
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from policyhead._backends import triton as backend
from policyhead._backends import triton_attention, triton_layers, triton_sampling
from policyhead._kernels import ratio_clip, tuning
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import (
    AttentionRules,
    Comparison,
    Distribution,
    LogitGradCoefs,
    LogitRows,
    TokenOperand,
    VocabOperand,
)

GPUS = {
    "sm_80": (GPUTarget("cuda", 80, 32), tuning.Gpu("cuda", 8, 108, 163 << 10)),
    "sm_86": (GPUTarget("cuda", 86, 32), tuning.Gpu("cuda", 8, 84, 99 << 10)),
    "sm_90": (GPUTarget("cuda", 90, 32), tuning.Gpu("cuda", 9, 132, 227 << 10)),
    "sm_100": (GPUTarget("cuda", 100, 32), tuning.Gpu("cuda", 10, 148, 227 << 10)),
    "sm_120": (GPUTarget("cuda", 120, 32), tuning.Gpu("cuda", 12, 170, 99 << 10)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), tuning.Gpu("hip", 9, 304, 64 << 10)),
}


def compile_instead_of_launching(name):
    """Returns a list that gets each launch's compiled kernel."""
    target, gpu = GPUS[name]
    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    tuning.describe = lambda device: gpu
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: kernels.append(
        run(*args, **kwargs | {"warmup": True})
    )
    return kernels


def launch_all(dtype, full, n=256, H=512, V=1024):
    """`full` turns on every option of the head."""
    kernels = backend.TritonBackend(1 << 30)
    ids, vector = torch.zeros(n, dtype=torch.int64), torch.ones(n)
    rows = TokenOperand(torch.empty(n, H, dtype=dtype), ids, vector)
    options = (torch.empty(V, dtype=dtype), 30.0, True) if full else (None, None, False)
    vocab = VocabOperand(torch.empty(V, H, dtype=dtype), *options)
    coefs = LogitGradCoefs(vector, vector if full else None, vector)
    out = torch.empty(n, V, dtype=dtype)
    kernels.odds(rows, vocab, True, None if dtype == torch.float16 else out)
    kernels.recompute_grads(rows, vocab, vector, coefs, out)
    if full:
        logits = LogitRows(out, ids, ids, vector)
        kernels.odds_to_grads(out, ids, coefs)
        kernels.copy_rows(out, out, factors=vector, source_rows=ids, out_rows=ids)
        kernels.gather_logits(rows.hidden, vocab, ids.int()[:, None], vector, vector)
        kernels.sum_rows(out, ids.int(), vector, torch.arange(n + 1), out, ids)
        kernels.rescale(out, vector[0])
        kernels.column_mass(out, vector)
        kernels.keep_columns(out, torch.zeros(V, dtype=torch.int32), ids[0])
        kernels.partition(ids > 0, ids, V, vector[None])
        kernels.logit_stats(logits, True)
        kernels.logit_grads(logits, vector, coefs, ids, out, ids)
        distribution = Distribution(out.float(), vector, vector, vector)
        for kind in "reverse_kl", "forward_kl", "jsd":
            compared = Comparison(distribution, distribution, Divergence(kind, 0.5))
            stored = logits._replace(logits=out.float())
            *_, sums = kernels.paired_stats(stored, stored, compared.divergence, True)
            kernels.divergence(compared, sums)
            kernels.divergence_grads(compared, ids, coefs, vector, vector, 30.0, out)
        tables = backend.score_positions(out[None], ids[None], ids[None] > 0, 1.0)
        backend.write_position_grads(out[None], tables, vector[None], vector[None], out)


def launch_aggregate():
    ratio, penalty = (torch.ones(4, 64, requires_grad=True) for _ in range(2))
    advantages, options = torch.ones(4, 1).expand(4, 64), ratio_clip.Settings(0.8, 1.2, 0.1)
    for denominator in (None, 5.0, torch.tensor(5)):
        sum(
            ratio_clip.Aggregate.apply(ratio, advantages, ratio > 0, penalty, denominator, options)
        ).backward()


def launch_attention(width, full, n=2000):
    """The default is long enough to split a key tile, whose parts another kernel then sums."""
    ends, positions = torch.full((n,), n, dtype=torch.int32), torch.arange(n, dtype=torch.int32)
    rules = AttentionRules(ends, positions, 5 if full else None, 0.1, 3.0 if full else None)
    query, key = (torch.empty(n, heads, width, dtype=torch.bfloat16) for heads in (4, 2))
    out, log_sums = triton_attention.forward(
        query, key, key, torch.ones(4) if full else None, rules
    )
    triton_attention.backward(query, key, key, out, log_sums, out, rules)


def launch_layers(n=256):
    gain, weight = triton_layers.Gain(1, 1e-6), torch.empty(128, requires_grad=True)
    joint = torch.empty(1, n, 32, 128, dtype=torch.bfloat16, requires_grad=True)
    query, key = (x.transpose(1, 2) for x in joint.split([16, 8, 8], 2)[:2])
    results = [triton_layers.gate(joint.flatten(2), (1.6, 0.07))]
    for rotated, norms in (128, (weight, weight, gain)), (32, None):
        angles = torch.empty(1, n, rotated)
        results += triton_layers.rotate(query, key, (angles, angles), query.dtype, norms)
    states, weight = joint.flatten(2), torch.empty(4096, requires_grad=True)
    results += triton_layers.rms_norm(states.float(), states, weight, gain, joint.dtype)
    torch.autograd.backward(results, [torch.empty_like(x) for x in results])


def launch_sampling(width=128, dtype=torch.bfloat16, full=False, n=48):
    ids, small = torch.zeros(n, dtype=torch.int64), torch.zeros(n, dtype=torch.int32)
    query, key = (torch.empty(n, heads, width, dtype=dtype) for heads in (16, 2))
    cache = torch.empty(3, 2, 64, width, dtype=dtype)
    rules = (5, 0.1, 3.0, torch.ones(16)) if full else (None, 0.1, None, None)
    work = triton_sampling.Tasks(small, small, ids, ids, small, 32)
    triton_sampling.attend((query, key, key), (cache, cache), work, *rules)
    if full:
        return
    rates = torch.empty(n, 16, 1)
    triton_sampling.delta_step([key, key, query, rates, rates], query.float(), ids, True)
    triton_sampling.draw_tokens(torch.empty(n, 5000), 0.7, torch.empty(n, 2), 1024)
    for choices in 1, 600:  # few tokens for each expert, and many
        routes = triton_sampling.Routes(torch.zeros(2, choices, dtype=torch.int64), 8)
        routes.linear(torch.empty(2, 512, dtype=dtype), torch.empty(8, 256, 512, dtype=dtype), None)


def main(name):
    kernels = compile_instead_of_launching(name)
    launch_all(torch.bfloat16, full=True)
    launch_all(torch.float16, full=False)
    launch_all(torch.float32, full=False)
    launch_aggregate()
    launch_layers()
    launch_attention(128, full=False)
    launch_sampling()
    if name in ("sm_86", "sm_90"):  # the least shared memory, and the largest tiles
        launch_attention(256, full=True)
        launch_sampling(256, full=True)
        launch_sampling(256, torch.float32, full=True)
        launch_all(torch.bfloat16, full=True, H=1, V=1)  # Triton makes a constant of any 1
    first = {kernel.hash for kernel in kernels}
    for n in (1, 49, 4096):
        launch_all(torch.bfloat16, full=True, n=n)
        launch_attention(128, full=False, n=n)
        launch_layers(n)
        launch_sampling(n=n)
    assembly = "".join(kernel.asm.get("ptx") or kernel.asm["amdgcn"] for kernel in kernels)
    report = {
        "kernels": sorted({kernel.name for kernel in kernels}),
        "shared_bytes": max(kernel.metadata.shared for kernel in kernels),
        "shared_limit": GPUS[name][1].shared_bytes,
        "compiled_for_new_lengths": len({kernel.hash for kernel in kernels} - first),
        "fused_multiply_add": all(kernel.metadata.enable_fp_fusion for kernel in kernels),
        "tma": "cp.async.bulk.tensor" in assembly,
        "atomics": re.findall(r"\s(?:atom|red)\.\S+|\w+_atomic_\w+", assembly),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
