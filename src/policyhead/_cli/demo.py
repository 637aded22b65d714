"""`policyhead demo`: one DAPO loss, by policyhead and by plain PyTorch, against float64."""

import argparse
import functools
import textwrap
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from policyhead._backends import interface as backend
from policyhead._cli import plain, rollouts
from policyhead._runtime import measure
from policyhead._train.errors import require

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]  # loss, logp, d hidden, d weight
_ROW = "{:<22}{:>10}{:>10}{:>12}{:>12}{:>12}{:>12}"


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="compare a DAPO loss and its gradients with plain PyTorch on sampled completions",
        description="Sample completions from a language model. Then compute a DAPO loss and its "
        "gradients with policyhead and with plain PyTorch, and show the time, the memory and the "
        "error against float64 of each. Needs transformers.",
    )
    parser.add_argument(
        "--model",
        default=rollouts.DEFAULT_MODEL,
        help="a causal language model's name on the Hugging Face Hub, or its folder "
        "(default: %(default)s)",
    )
    parser.set_defaults(run=run)


def _batch(sampled: rollouts.Rollouts) -> ph.Batch:
    """Rewards low token ids, which are common words; that tells any model's samples apart."""
    rewards = -(sampled.targets * sampled.mask).sum(1) / sampled.mask.sum(1)
    return ph.Batch(
        targets=sampled.targets,
        mask=sampled.mask,
        advantages=ph.advantages.group_relative(rewards, rollouts.GROUP_SIZE),
        weights=ph.loss_weights(sampled.mask, "token_mean", group="local"),
        old_logp=ph.linear_logprobs(sampled.hidden, sampled.head, sampled.targets).logp,
    )


def _ours(hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: ph.Batch) -> Outputs:
    out = ph.linear_policy_loss(hidden, ph.Head(weight, bias=bias), batch, ph.objectives.dapo())
    d_hidden, d_weight = torch.autograd.grad(out.loss, [hidden, weight])
    return out.loss.detach(), out.logprobs.logp[batch.mask], d_hidden, d_weight


def _plain(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, batch: ph.Batch, *, rounded: bool = False
) -> Outputs:
    """In its inputs' dtype."""
    logits = F.linear(hidden[batch.mask], weight, None if bias is None else bias.to(weight))
    loss, logp = plain.dapo(logits.bfloat16().float() if rounded else logits, batch)
    d_hidden, d_weight = torch.autograd.grad(loss, [hidden, weight])
    return loss.detach(), logp.detach(), d_hidden, d_weight


def _report(name: str, work: Callable[[], Outputs], exact: Outputs) -> None:
    device = exact[0].device
    if device.type == "cuda":
        work()  # compiles the kernels
    peak, (loss, logp, d_hidden, d_weight) = measure.peak_bytes(work, device)
    seconds = min(measure.seconds(work, device) for _ in range(5 if device.type == "cuda" else 1))
    print(
        _ROW.format(
            name,
            f"{1000 * seconds:,.1f}",
            f"{peak / 2**20:,.0f}",
            f"{loss:.6f}",
            f"{(logp - exact[1]).abs().max():.1e}",
            f"{measure.relative_error(d_hidden, exact[2]):.3%}",
            f"{measure.relative_error(d_weight, exact[3]):.3%}",
        ),
        flush=True,
    )


def compare(sampled: rollouts.Rollouts) -> None:
    batch, device = _batch(sampled), sampled.hidden.device

    def work(route: Callable[..., Outputs], dtype: torch.dtype) -> Callable[[], Outputs]:
        leaves = (
            t.detach().to(dtype).requires_grad_() for t in (sampled.hidden, sampled.head.weight)
        )
        return functools.partial(route, *leaves, sampled.head.bias, batch)

    vocab, width = sampled.head.weight.shape
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(
        f"\nDAPO loss and gradients of {int(sampled.mask.sum()):,} tokens (H = {width}, "
        f"V = {vocab:,}, bf16) on {where}.\n"
        f"policyhead's backend: {backend.choose('auto', device, torch.bfloat16)}.\n"
    )
    print(_ROW.format("", "time", "peak", "loss", "logp", "d hidden", "d weight"))
    print(_ROW.format("", "ms", "MiB", "", "max error", "error", "error"))
    exact = work(_plain, torch.float64)()
    print(_ROW.format("float64", "", "", f"{exact[0]:.6f}", "", "", "").rstrip(), flush=True)
    _report("policyhead", work(_ours, torch.bfloat16), exact)
    # Most CPUs would take minutes over a bf16 matmul, so there only its result is bf16.
    operands = torch.bfloat16 if device.type == "cuda" else torch.float32
    _report("PyTorch, bf16 logits", work(functools.partial(_plain, rounded=True), operands), exact)
    _report("PyTorch, all fp32", work(_plain, torch.float32), exact)
    print("\nRounding a gradient to bf16 costs 0.17% by itself.")


def run(options: argparse.Namespace) -> None:
    require("transformers", extra="demo")
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"Loading {options.model}", flush=True)
    model, tokenizer = rollouts.load(options.model)
    print(f"Sampling {len(rollouts.PROMPTS) * rollouts.GROUP_SIZE} completions", flush=True)
    sampled = rollouts.sample(model, tokenizer, device)
    del model
    if sampled.example is not None:
        print(f"  {rollouts.PROMPTS[0]} -> {textwrap.shorten(sampled.example, 70)}")
    compare(sampled)
