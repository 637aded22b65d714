"""Tiny forward passes that find how far a model can be fused, and that it then gives the same."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from policyhead._head.records import Compute, LogProbs
from policyhead._hf import trial
from policyhead._hf.fusion import Reach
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

    def run(reach: Mapping[type, Reach] | None, evaluating: bool) -> tuple[Tensor, Any]:
        runner = Runner(
            wrapper, model, layout, compute, device=device, evaluating=evaluating, reach=reach,
            trying=True,
        )  # fmt: skip
        with undo.block():
            found = runner.hold().run(pack, lambda states, _: LogProbs(states))[0]
        return found.logp.flatten(0, 1), runner.fusion and runner.fusion.reach

    with trial.one_at_a_time, undo.block():
        trial.begin(device)
        own, reach = run(None, True)[0], dict[type, Reach]()
        try:
            # A forward may take other branches in training, where dropout rules out a comparison.
            for evaluating in (False, True) if model.training else (True,):
                fused, reach = run(reach, evaluating)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"our kernels fail in its layers ({error!r})"
    # A model that is NaN by itself tells nothing, and gets its error from the step.
    if own.isfinite().all() and not trial.agree(fused, own, layout.is_rounded):
        return "its layers give other results with our kernels"
    return reach
