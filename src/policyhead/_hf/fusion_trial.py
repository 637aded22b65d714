"""Tiny forward passes that find how far a model can be fused, and that it then gives the same."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import Compute
from policyhead._hf import trial
from policyhead._hf.forwards import Forwards
from policyhead._hf.fusion import Fusion, Reach
from policyhead._hf.layout import Layout
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._packing import packs
from policyhead._runtime import undo

_WIDTH = 3  # two rows, since some views that serve one row fail on more


def examine(
    wrapper: Any, model: Any, layout: Layout, compute: Compute, device: torch.device
) -> dict[type, Reach] | str:
    """The classes of parent that cannot take all of it. A string says why nothing can be fused."""
    layout = dataclasses.replace(layout, transform=None, is_tried=False)
    rows = 1 if layout.kind == "alone" else 2
    ids, starts = ordinary_ids(model, rows * _WIDTH), range(0, rows * _WIDTH, _WIDTH)
    pack = packs.as_rows([[x] for x in packs.entries_of(ids, starts, [_WIDTH] * rows, [0] * rows)])

    def run(fusion: Fusion | None, evaluating: bool = True) -> Tensor:
        forwards = None if fusion is None else Forwards(fusion, None)
        runner = Runner(
            wrapper, model, layout, compute, device=device, evaluating=evaluating, forwards=forwards
        )
        with undo.block():
            return runner.hold().run(pack)[0].flatten(0, 1)

    def compare() -> dict[type, Reach] | str:
        own, fusion = run(None), Fusion(compute.backend, {}, trying=True)
        try:
            # A forward may take other branches in training, where dropout rules out a comparison.
            for evaluating in (False, True) if model.training else (True,):
                fused = run(fusion, evaluating)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"our kernels fail in its layers ({error!r})"
        # A model that is NaN by itself tells nothing, and gets its error from the step.
        if own.isfinite().all() and not trial.agree(fused, own, layout.is_rounded):
            return "its layers give other results with our kernels"
        return fusion.reach

    return trial.trying(device, compare)
