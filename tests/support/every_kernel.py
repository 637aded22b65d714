"""Launches every kernel on awkward sizes, for a memory checker. It needs a GPU.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer python -m tests.support.every_kernel
"""

import torch

import policyhead as ph
from policyhead._backends import triton_layers
from policyhead._head import plan
from policyhead.compat import fla
from tests.packing.test_tree_attention import errors
from tests.support import architectures
from tests.support.helpers import Place, Problem


def main():
    place = Place("triton", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    plan.limits_for = lambda device: plan.Limits(1 << 24, 1 << 20, 130, 4, 128, 0, 1 << 20)
    for width in (72, 37):  # TMA, and plain loads
        problem = Problem.random(place, torch.bfloat16, (3, 131), width, 1003, bias=True)
        problem.hidden.data[0, :3] *= 40  # these take the fallback
        problem.bias.data[100:] -= 9
        problem.targets %= 100
        batch = problem.batch(advantages=place.tensor([1.0, 0.0, -1.0]))
        for compute in place.compute(), place.compute(tolerance=0.05):
            ph.linear_policy_loss(
                problem.hidden, problem.head, batch, ph.objectives.dapo(), entropy=True,
                compute=compute,
            ).loss.backward()  # fmt: skip
        support, extra_ids = problem.lists()
        for workspace in None, 300_000:
            out = problem.ours(place.compute(workspace_bytes=workspace), extra_ids=extra_ids)
            (out.entropy.sum() + out.extra_logp.sum()).backward()
        problem.ours(place.compute(), support=support).logp.sum().backward()
        teacher = ph.Teacher(problem.hidden.flip(0), problem.head)
        for kind in "reverse_kl", "forward_kl", "jsd":
            ph.linear_divergence(
                problem.hidden, problem.head, teacher, kind=kind, compute=place.compute()
            ).sum().backward()
    logits = (problem.hidden @ problem.weight.T).detach().requires_grad_()
    out = ph.token_logprobs(logits, problem.targets, mask=problem.mask, compute=place.compute())
    ph.ratio_clip_aggregate(
        out.logp.exp(), batch.advantages, problem.mask, compute=place.compute()
    ).total.backward()
    ref_logp, ids = out.logp[:, 1:].detach(), problem.targets
    fla.fused_grpo_loss(logits, ref_logp, ids, batch.advantages).sum().backward()
    for widths in (128, 128), (24, 40):
        sequences = [[0] * 140 + [i] * 45 for i in range(1, 20)]
        errors(place, torch.bfloat16, sequences, widths=widths, window=170, sinks=True)
    query = torch.randn(2, 9, 7, 20, device=place.device, requires_grad=True)
    norms = query[0, 0, 0], query[0, 0, 1], triton_layers.Gain(0, 1e-6)
    for angles in query.detach()[:, 0], query.detach()[:1, 0, :, :6]:
        turned = triton_layers.rotate(query, query[:, :1], (angles, angles), query.dtype, norms)
        sum(turned).sum().backward()
    normed, total = triton_layers.rms_norm(query, query, *norms[1:], query.dtype)
    triton_layers.gate(normed + total, (1.0, 0.0)).sum().backward()
    for name in "gpt_oss", "qwen3_5_text":
        model, prompts = architectures.build(name), [[5] * 70, [5] * 65 + [6], [7]]
        ph.sample(model, prompts, n=3, max_new_tokens=[2, 19, 67], compute=place.compute())
    print("finite:", all(x.grad.isfinite().all() for x in (*problem.leaves, logits)))


if __name__ == "__main__":
    main()
