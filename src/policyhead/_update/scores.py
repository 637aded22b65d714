"""Each token's log-probability and its kin, as the passes find them."""

from typing import Any

import torch
from torch import Tensor

from policyhead._head.api import logprobs_of
from policyhead._head.problem import add_teacher, check_args
from policyhead._head.records import LogProbs
from policyhead._hf.layout import Layout
from policyhead._runtime import checks, collectives
from policyhead._runtime.divergences import Divergence
from policyhead._runtime.operands import upload
from policyhead._update.models import Live
from policyhead._update.request import Request
from policyhead._update.table import ID_LISTS, on_device


class Scores:
    """One row for each completion token of the step, 0 until a pass of this rank has scored it."""

    def __init__(
        self, request: Request, layout: Layout, divergence: Divergence | None = None
    ) -> None:
        self._request, self._device, self._divergence = request, layout.device, divergence
        table, self._dropped = request.table, list[Tensor]()
        shapes: dict[str, Any] = {"logp": (), "entropy": ()} if request.entropy else {"logp": ()}
        if request.teacher is not None:
            shapes["divergence"] = ()
        if "extra_ids" in table.columns:
            shapes["extra_logp"] = table.columns["extra_ids"].shape[1:]
        dtype, rows = checks.accum_dtype(layout.dtype), len(table.targets)
        self._kept = {
            name: torch.zeros(rows, *shape, dtype=dtype, device=layout.device)
            for name, shape in shapes.items()
        }

    def of(self, live: Live) -> LogProbs:
        """Run the head on a pass's live tokens."""
        request, table = self._request, self._request.table
        lists = {name: x for name, x in table.columns.items() if name in ID_LISTS}
        ids = on_device(lists | {"targets": table.targets}, live.rows, self._device)
        args = check_args(
            live.states, live.head, ids["targets"], None, request.temperature, request.entropy,
            ids.get("support"), ids.get("extra_ids"), live.compute,
        )  # fmt: skip
        if live.teacher is not None and self._divergence is not None:
            args = add_teacher(args, live.teacher, self._divergence)
        return logprobs_of(args)

    def keep(self, logprobs: LogProbs, rows: Tensor) -> None:
        rows = upload(rows, self._device)
        for name, scores in self._kept.items():
            scores[rows] = getattr(logprobs, name).detach().to(scores.dtype)

    def note_dropped(self, logprobs: LogProbs) -> None:
        """Call it after the backward, which is when a `tolerance` drops anything."""
        if logprobs.dropped_share is not None:
            self._dropped.append(logprobs.dropped_share)

    def of_all_ranks(self) -> dict[str, Any]:
        """What they have kept, by the fields of `LogProbs`. Every rank must call it."""
        return {name: collectives.summed(x, self._request.group) for name, x in self._kept.items()}

    def by_rollout(self, scores: dict[str, Any]) -> list[LogProbs]:
        """From `of_all_ranks`, those of the rollouts that this rank gave, in order."""
        table = self._request.table
        lengths = table.completion_lengths.tolist()
        parts = zip(*(x.split(lengths)[self._request.own] for x in scores.values()), strict=True)
        shared: dict[str, Any] = {
            "dropped_share": torch.stack(self._dropped).max() if self._dropped else None,
            "_unrestricted": "support" not in table.columns,
        }
        return [LogProbs(**dict(zip(scores, own, strict=True)) | shared) for own in parts]
