"""Bad input raises, naming the argument."""

import os
import subprocess
import sys

import pytest
import torch

import policyhead as ph
from policyhead import objectives

IDS = torch.tensor([[0, 1, 2], [3, 4, -100]])
ONES = torch.ones(2, 3)
PER_CALL = [
    ({"targets": IDS + 1}, r"targets must lie in \[0, 5\).*found 5 at position \(1, 1\)"),
    ({"mask": ONES}, r"targets must lie in \[0, 5\).*found -100"),
    ({"targets": IDS[:, :2]}, "targets must have one id for each row"),
    ({"targets": IDS.float()}, "targets must hold integers"),
    ({"targets": IDS.tolist()}, "targets must be a tensor"),
    ({"targets": IDS.to("meta")}, "targets is on meta"),
    ({"mask": ONES[0]}, "mask must have the shape of targets"),
    ({"mask": (IDS >= 0) * 0.5}, "mask must hold only 0 and 1"),
    ({"temperature": 0}, "temperature must be above 0"),
    ({"temperature": float("nan")}, "temperature must be finite"),
    ({"temperature": -ONES}, "temperature must be finite and above 0"),
    ({"temperature": ONES[0]}, "temperature must have the shape of targets"),
    ({"temperature": ONES.clone().requires_grad_()}, "temperature gets no gradient"),
    ({"compute": ph.Compute(round_logits=True)}, "round_logits rounds logits to their inputs"),
    ({"entropy": "yes"}, "entropy must be True or False"),
    ({"compute": "triton"}, "compute must be a policyhead.Compute"),
]


def on(place, arguments):
    def moved(x):
        return x.to(place.device) if isinstance(x, torch.Tensor) and not x.is_meta else x

    return {"compute": place.compute()} | {name: moved(x) for name, x in arguments.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *PER_CALL,
        ({"head": torch.ones(4, 5)}, r"head weight must be \[V, H\] with H = 4"),
        ({"head": torch.ones(0)}, "If ZeRO-3 or FSDP has sharded it, make this call inside"),
        ({"head": torch.nn.Linear(4, 5)}, "leaves out any adapter"),
        ({"head": torch.ones(5, 4, dtype=torch.int8)}, "head weight must be bfloat16"),
        ({"head": torch.ones(5, 4, device="meta")}, "head weight is on meta"),
        ({"hidden": torch.ones(2, 3, 4, dtype=torch.int64)}, "hidden must be bfloat16"),
    ],
)
def test_linear_logprobs(place, change, message):
    arguments = {"hidden": torch.ones(2, 3, 4), "head": torch.ones(5, 4), "targets": IDS}
    with pytest.raises((ValueError, TypeError), match=message):
        ph.linear_logprobs(**on(place, arguments | change))


@pytest.mark.parametrize(("change", "message"), PER_CALL)
def test_token_logprobs(place, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ph.token_logprobs(**on(place, {"logits": torch.ones(2, 3, 5), "targets": IDS} | change))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(4)}, "bias must have the shape"),
        ({"softcap": 0}, "softcap must be above 0"),
        ({"logit_scale": -1}, "logit_scale must be above 0"),
        ({"vocab_size": 6}, "vocab_size=6 exceeds"),
        ({"vocab_size": 4}, r"targets must lie in \[0, 4\)"),
    ],
)
def test_head(options, message):
    with pytest.raises(ValueError, match=message):
        ph.linear_logprobs(torch.ones(2, 3, 4), ph.Head(torch.ones(5, 4), **options), IDS)


@pytest.mark.parametrize(
    "options", [{"backend": "cuda"}, {"workspace_bytes": 0}, {"round_logits": 1}], ids=str
)
def test_compute(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ph.Compute(**options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"advantages": torch.ones(3)}, r"advantages must have the shape.*\(2,\) or \(2, 1\)"),
        ({"advantages": torch.ones(1, 3)}, "advantages must have the shape"),
        ({"weights": torch.ones(2, 1)}, "weights must have the shape"),
        ({"old_logp": torch.ones(2, 4)}, "old_logp must have the shape"),
        ({"ref_logp": None}, r"with_kl needs Batch\(ref_logp"),
        ({"seq_ids": torch.full((2, 3), -1)}, "seq_ids must be 0, 1, 2"),
        ({"seq_ids": torch.full((2, 3), 2)}, "advantages has 2 entries.*seq_ids reaches 2"),
        ({"extras": {"x": torch.ones(5)}}, r"extras\['x'\] must have the shape"),
        ({"group": "world"}, "group must be a torch.distributed process group"),
    ],
)
def test_batch(change, message):
    fields = {"targets": IDS, "mask": None, "advantages": torch.ones(2), "weights": ONES}
    objective = objectives.with_kl(objectives.grpo(), 0.1)
    with pytest.raises((ValueError, TypeError), match=message):
        ph.policy_loss(-ONES, ph.Batch(**fields | {"ref_logp": -ONES} | change), objective)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda t: t.logp.sum(), {}, "the objective's policy must have the shape"),
        (lambda t: None, {}, "must return Terms or a tensor"),
        (lambda t: ph.Terms(t.logp, metrics={"m": 1.0}), {}, "metric 'm' must be a tensor"),
        (lambda t: t.sequence_sum(t.logp), {"scope": "token"}, "use scope='sequence'"),
        (lambda t: t.sequence_sum(t.logp), {}, "needs seq_ids"),
        (lambda t: t.entropy, {"needs_entropy": True}, "pass entropy=True"),
        (lambda t: t.logp, {"scope": "row"}, "scope must be one of"),
    ],
)
def test_objective(fn, options, message):
    flat = ONES.flatten()
    batch = ph.Batch(targets=IDS.flatten(), mask=None, advantages=flat, weights=flat)
    with pytest.raises((ValueError, TypeError), match=message):
        ph.policy_loss(-flat, batch, ph.Objective(fn, reduction="sum", **options))


def test_triton_refuses_float64():
    with pytest.raises(ValueError, match=r"backend='triton' cannot run.*float64"):
        ph.token_logprobs(torch.ones(2, 3, 5).double(), IDS, compute=ph.Compute(backend="triton"))


@pytest.mark.parametrize(
    ("prelude", "reason"),
    [("", "it needs a GPU"), ("sys.modules['triton'] = None", "Triton is not installed")],
)
def test_the_core_needs_only_torch_and_triton_never_falls_back(prelude, reason):
    if not prelude:
        pytest.importorskip("triton")
    program = f"""
import sys, torch
{prelude}
import policyhead as ph
inputs = torch.ones(1, 2, requires_grad=True), torch.ones(3, 2), torch.tensor([0])
ph.linear_logprobs(*inputs).logp.sum().backward()
print([name for name in ("triton", "transformers") if sys.modules.get(name)])
ph.linear_logprobs(*inputs, compute=ph.Compute(backend="triton"))
"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False
    )
    assert done.stdout == "[]\n", done.stderr
    assert "backend='triton' cannot run" in done.stderr
    assert reason in done.stderr
