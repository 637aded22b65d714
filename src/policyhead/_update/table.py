"""Rollouts as flat tensors on the host: their checks, and their exchange between ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._loss.objective import Scope
from policyhead._loss.values import (
    LISTED_RULE,
    LOGP_FIELDS,
    NUMBER_FIELDS,
    listed_faults,
    without_gaps,
)
from policyhead._packing.packs import ranges
from policyhead._runtime import checks, collectives
from policyhead._runtime.operands import upload
from policyhead._update.ragged import RaggedIds

ID_LISTS = ("support", "extra_ids")
LABELS = ("groups", "episodes")  # the fields that give each rollout one integer


@dataclass(frozen=True, eq=False)
class Table:
    """A column has one row for each completion token, and its name is that of a `Batch` field."""

    ids: Tensor  # each rollout's prompt and then its completion, end to end
    prompt_lengths: Tensor
    completion_lengths: Tensor
    labels: dict[str, Tensor]  # those of `LABELS` that were given
    columns: dict[str, Any]  # tensors, but for the support, which is a `RaggedIds`
    extras: dict[str, Tensor]
    rank_sizes: Sequence[int] = ()  # how many rollouts each rank gave, if there are several ranks

    def __len__(self) -> int:
        return len(self.prompt_lengths)

    @cached_property
    def lengths(self) -> Tensor:
        return self.prompt_lengths + self.completion_lengths

    @cached_property
    def starts(self) -> Tensor:
        """Where each rollout starts in `ids`."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def first_rows(self) -> Tensor:
        """Where each rollout starts in a column."""
        return self.completion_lengths.cumsum(0) - self.completion_lengths

    @cached_property
    def targets(self) -> Tensor:
        return self.ids[ranges(self.starts + self.prompt_lengths, self.completion_lengths)]

    @cached_property
    def owners(self) -> Tensor:
        """Each completion token's rollout."""
        return torch.repeat_interleave(self.completion_lengths)

    @cached_property
    def live(self) -> Tensor:
        return self.columns.get("mask", torch.ones_like(self.targets)) != 0

    @cached_property
    def sequences(self) -> Tensor:
        """Each rollout's sequence, numbered from 0. The rollouts of an episode are one sequence."""
        if (episodes := self.labels.get("episodes")) is None:
            return torch.arange(len(self), device="cpu")
        return episodes.unique(return_inverse=True)[1]

    @cached_property
    def sequence_count(self) -> int:
        return int(self.sequences.max()) + 1 if len(self) else 0

    @property
    def has_turns(self) -> bool:
        """Whether any sequence consists of several rollouts."""
        return self.sequence_count < len(self)

    def joins_turns(self, scope: Scope) -> bool:
        """Whether an objective's terms depend on other rollouts just because those are turns."""
        return scope == "sequence" and self.has_turns

    def any_in_sequence(self, flags: Tensor) -> Tensor:
        """For each rollout, whether any rollout of its sequence is flagged."""
        return torch.isin(self.sequences, self.sequences[flags])

    def splits_a_sequence(self, parts: Iterable[Iterable[int]]) -> bool:
        """Whether two of these sets of rollouts have a sequence in common."""
        sequences = self.sequences.tolist()
        held = [{sequences[number] for number in part} for part in parts]
        return sum(map(len, held)) > len(set().union(*held))

    def groups_of_sequences(self) -> Tensor:
        groups = self.labels["groups"]
        found = groups.new_empty(self.sequence_count)
        found[self.sequences] = groups
        if (differs := found[self.sequences] != groups).any():
            number = int(differs.nonzero()[0, 0])
            self._refuse(
                number,
                f"it is in group {int(groups[number])}, but another turn of its episode is in "
                f"group {int(found[self.sequences[number]])}. Give all turns of an episode the "
                "group of its first prompt",
            )
        return found

    def last_where(self, flags: Tensor) -> Tensor:
        """For each rollout, the last of its completion's tokens that is flagged, or -1."""
        rows = F.pad(flags.nonzero()[:, 0], (1, 0), value=-1)
        before_end = torch.searchsorted(rows, self.first_rows + self.completion_lengths) - 1
        return (rows[before_end] - self.first_rows).clamp(min=-1)

    def _refuse(self, number: int, fault: str) -> None:
        for rank, size in enumerate(self.rank_sizes):
            if number < size:
                raise ValueError(f"rollout {number} of rank {rank}: {fault}")
            number -= size
        raise ValueError(f"rollout {number}: {fault}")

    def _forbid(self, wrong: Tensor, starts: Tensor, fault: Callable[[int, int], str]) -> None:
        """`fault` gets the first wrong place, and that place counted from its rollout's start."""
        if wrong.any():
            place = int(wrong.nonzero()[0, 0])
            number = int(torch.searchsorted(starts, place, right=True)) - 1
            self._refuse(number, fault(place, place - int(starts[number])))

    def _forbid_values(self, name: str, values: Tensor, wrong: Tensor, rule: str) -> None:
        def fault(row: int, token: int) -> str:
            found = values[row][wrong[row]][0].item()
            return f"its {name} has {found} at token {token} of the completion, but {rule}"

        self._forbid(wrong, self.first_rows, fault)

    def check_values(self) -> None:
        """What can be checked without a model. Masked positions may hold anything."""
        if not self.prompt_lengths.all():
            self._refuse(
                int(self.prompt_lengths.argmin()),
                "its prompt is empty, so nothing predicts its first token. Start the prompt with "
                "the model's BOS token",
            )
        self.check_finite(torch.float64)
        for name, values in self.columns.items():
            if name == "mask":
                self._forbid_values(name, values, self.live & (values != 1), "must be 0 or 1")
            if name in LOGP_FIELDS:
                unknown = checks.marks_unknown(values) & self.live
                self._forbid_values(name, values, unknown, checks.unknown_logp_rule(name))
        if (support := self.columns.get("support")) is not None:
            rows, absent = support.owners(), self.live.clone()
            absent[rows[support.ids == self.targets[rows]]] = False
            rule = "its support lacks that id, so the sampler could not have drawn it"
            self._forbid_values("completion_ids", self.targets, absent, rule)

    def check_finite(self, dtype: torch.dtype) -> None:
        """The loss is computed in `dtype`.

        Each pass checks this too, but by then others have added their gradients, and it raises
        on one rank only.
        """
        for name in NUMBER_FIELDS:
            if (values := self.columns.get(name)) is not None:
                wrong = ~without_gaps(name, values).to(dtype).isfinite() & self.live
                self._forbid_values(name, values, wrong, checks.finite_rule(dtype))
        ids = self.columns.get("extra_ids")
        for name, values, wrong in listed_faults(self.extras, ids, 1, dtype):
            self._forbid_values(name, values, wrong & self.live[:, None], LISTED_RULE)

    def check_against(self, inputs: int, outputs: int, positions: int | None) -> None:
        """The model embeds `inputs` ids, predicts `outputs`, and may have a table of positions."""
        self._forbid(
            (self.ids < 0) | (self.ids >= inputs),
            self.starts,
            lambda place, token: (
                f"token {token}, counted from the start of its prompt, has the id "
                f"{int(self.ids[place])}, but the model's vocabulary is [0, {inputs})"
            ),
        )
        rule = f"the model predicts only ids in [0, {outputs})"
        unknown = (self.targets >= outputs) & self.live
        self._forbid_values("completion_ids", self.targets, unknown, rule)
        for name in ID_LISTS:
            if (lists := self.columns.get(name)) is not None:
                lists = lists if isinstance(lists, RaggedIds) else RaggedIds.of_padded(lists)
                unknown = (lists.ids < -1) | (lists.ids >= outputs)
                found = torch.zeros_like(self.targets)  # one of each token's unknown ids, or 0
                found[lists.owners()[unknown]] = lists.ids[unknown]
                self._forbid_values(name, found, (found != 0) & self.live, rule)
        # The last token is only a target, so it needs no position.
        if positions is not None and len(self) and (longest := self.lengths.max()) > positions + 1:
            fault = f"it has {int(longest)} tokens, but the model has only {positions} positions"
            self._refuse(int(self.lengths.argmax()), fault)


def on_device(
    columns: Mapping[str, Any], rows: Tensor | slice, device: torch.device
) -> dict[str, Any]:
    """Those rows of each column, as a `Batch` takes them. A support is padded to their widest."""

    def part(column: Tensor | RaggedIds) -> Tensor:
        if isinstance(column, RaggedIds):
            return column.padded(rows, device, torch.int32)  # the dtype that the head works in
        is_double = column.dtype == torch.float64
        dtype = checks.float64_if_supported(device) if is_double else column.dtype
        return upload(column[rows].to(dtype), device)

    return {name: part(column) for name, column in columns.items()}


def joined(name: str, parts: Sequence[Any]) -> Tensor | RaggedIds:
    """The parts of the column of this name, end to end."""
    if name == "support":
        return RaggedIds.joined(parts)
    if name == "extra_ids":
        width = max(part.shape[1] for part in parts)
        parts = [F.pad(part, (0, width - part.shape[1]), value=-1) for part in parts]
    return torch.cat(list(parts))


def _exchanged(
    mine: Table, group: "collectives.ProcessGroup", near: collectives.Device
) -> list[Table]:
    """Every rank's table. Only tensors and Python's containers can travel."""
    nest = {field.name: getattr(mine, field.name) for field in fields(mine)}
    if (support := mine.columns.get("support")) is not None:
        nest["columns"] = mine.columns | {"support": [support.ids, support.counts]}
    tables = [Table(**theirs) for theirs in collectives.gather_tensors(nest, group, near)]
    for table in tables:
        if "support" in table.columns:
            table.columns["support"] = RaggedIds(*table.columns["support"])
    return tables


def gathered(
    mine: Table, group: "collectives.ProcessGroup | None", near: collectives.Device
) -> Table:
    """The rollouts of all ranks in rank order, off any graph that `extras` are on."""
    tables = [mine] if group is None or group.size() == 1 else _exchanged(mine, group, near)
    filled = [table for table in tables if len(table)] or tables[:1]

    def optional_fields(table: Table) -> list[str]:
        return sorted([*table.columns.keys() - {"mask"}, *table.extras, *table.labels])

    if len({tuple(optional_fields(table)) for table in filled}) > 1:
        raise ValueError(
            "the rollouts of all ranks must have the same fields, but theirs have "
            f"{[optional_fields(table) for table in tables]}"
        )

    def column(name: str) -> Tensor | RaggedIds:
        return joined(name, [x.live if name == "mask" else x.columns[name] for x in filled])

    def extra(key: str) -> Tensor:
        whole = torch.cat([table.extras[key] for table in filled])
        return whole.detach().requires_grad_(whole.requires_grad)

    return Table(
        ids=torch.cat([table.ids for table in tables]),
        prompt_lengths=torch.cat([table.prompt_lengths for table in tables]),
        completion_lengths=torch.cat([table.completion_lengths for table in tables]),
        labels={name: torch.cat([x.labels[name] for x in filled]) for name in filled[0].labels},
        columns={name: column(name) for name in dict.fromkeys(["mask", *filled[0].columns])},
        extras={key: extra(key) for key in filled[0].extras},
        rank_sizes=[len(table) for table in tables] if len(tables) > 1 else (),
    )
