"""The training-step benchmark compares like with like."""

import dataclasses

import pytest
import torch

from benchmarks import step
from tests import models

pytest.importorskip("transformers")


@pytest.mark.parametrize(("name", "millions"), [("step-0.5b", 494), ("step-1.7b", 1721)])
def test_the_models_have_qwens_sizes(name, millions):
    with torch.device("meta"):
        assert round(step.SHAPES[name].model().num_parameters() / 1e6) == millions


@pytest.mark.parametrize("name", step.SHAPES)
def test_every_head_gives_the_optimizer_the_same_gradient(name, monkeypatch):
    pytest.importorskip("trl.trainer.utils")  # or the benchmark puts a stand-in in its place
    sizes = {"width": 32, "mlp_width": 48, "layers": 1, "heads": 2, "kv_heads": 1, "vocab": 301}
    shape = dataclasses.replace(step.SHAPES[name], **sizes, sequences=2, prompt=3, completion=9)
    seen, update = [], torch.optim.AdamW.step

    def watched(optimizer):
        seen.append(torch.cat([p.grad.flatten() for p in optimizer.param_groups[0]["params"]]))
        update(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    contest = step.contest(shape, models.DEVICE)
    floor, *heads = (build()() for build in contest.contenders.values())
    assert floor == {}
    for out, grad in zip(heads, seen[1:], strict=True):
        # Both bounds are a few roundings to bf16.
        torch.testing.assert_close(out["logp"], contest.truth["logp"], atol=1e-2, rtol=0)
        assert (grad - seen[-1]).norm() <= 2e-2 * seen[-1].norm()
