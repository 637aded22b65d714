"""`Rollouts`: what a sampler returns, checked and copied into flat tensors."""

import numbers
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from policyhead._hf.layout import Layout
from policyhead._loss.batch import extra_name
from policyhead._loss.objective import Objective, check_advantages
from policyhead._packing.packs import integers
from policyhead._packing.plan import Packing
from policyhead._runtime import checks
from policyhead._update.plan import Work, plan_step
from policyhead._update.ragged import RaggedIds
from policyhead._update.table import ID_LISTS, LABELS, Table, joined

# One entry for each rollout: a list, a tuple, a tensor or a NumPy array, as its entries may be.
PerRollout: TypeAlias = Sequence[Any] | Tensor


def _on_host(value: Any) -> Tensor:
    """A copy, so that the caller may reuse its own."""
    return torch.as_tensor(value, device="cpu").clone()


def _ids(value: Any) -> Tensor:
    if isinstance(value, list | tuple | range):
        return integers(value)
    ids = _on_host(value)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"got {ids.dtype}")
    return ids.long()


def _numbers(value: Any) -> Tensor:
    if isinstance(value, list | tuple) and value:
        return torch.frombuffer(array("d", value), dtype=torch.float64)
    if isinstance(value, float):
        return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
    return _on_host(value).detach().double()


def _flag(value: Any) -> Tensor:
    if (flag := _on_host(value)).dtype != torch.bool:
        raise TypeError(f"got {flag.dtype}")
    return flag


def _support(value: Any) -> RaggedIds | Tensor:
    """A tensor only if it has the wrong shape, for `_read` to report."""
    if isinstance(value, RaggedIds):
        return value
    if isinstance(value, list | tuple):
        return RaggedIds.of_lists(value)
    ids = _ids(value)
    return RaggedIds.of_padded(ids) if ids.dim() == 2 else ids


def _extra_ids(value: Any) -> Tensor:
    """They stay a matrix, since `extra_logp` and `extras` match them column by column."""
    return RaggedIds.of_lists(value)[:] if isinstance(value, list | tuple) else _ids(value)


# How to read a field's entry for one rollout, the axes that it may have, and what it is in words.
_Kind: TypeAlias = tuple[Callable[[Any], Any], range, str]
_TOKEN_IDS: _Kind = _ids, range(1, 2), "a list of token ids"
_PER_TOKEN: _Kind = _numbers, range(1, 2), "a list of numbers"
_EITHER: _Kind = _numbers, range(2), "a number, or a list of numbers"
_EXTRA: _Kind = _on_host, range(64), "a number, or a list or tensor with one entry for each token"
_KINDS: dict[str, _Kind] = {
    "prompt_ids": _TOKEN_IDS,
    "completion_ids": _TOKEN_IDS,
    "advantages": _EITHER,
    "mask": _PER_TOKEN,
    "old_logp": _PER_TOKEN,
    "ref_logp": _PER_TOKEN,
    "sampler_logp": _PER_TOKEN,
    "policy_weights": _EITHER,
    "support": (_support, range(2, 3), "a list of token ids for each token"),
    "extra_ids": (_extra_ids, range(2, 3), "a list of token ids for each token"),
    "groups": (_ids, range(1), "an integer"),
    "episodes": (_ids, range(1), "an integer"),
    "truncated": (_flag, range(1), "True or False"),
}
_ONE_BY_DEFAULT = ("mask", "policy_weights")


def _read(name: str, values: Any, kind: _Kind, count: int | None) -> list[Any]:
    read, axes, description = kind
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must have one entry for each rollout, got {type(values).__name__}")
    if 0 in axes and getattr(values, "shape", ())[1:] == (1,):  # as advantages often come
        values = values[:, 0]  # type: ignore[index]
    if isinstance(values, Tensor):
        values = values.cpu()
    entries, rule = [], f"its {name} must be {description}"
    for number, value in enumerate(values):
        try:
            entries.append(read(value))
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise TypeError(f"rollout {number}: {rule} ({error})") from None
        if isinstance(entries[-1], Tensor) and entries[-1].dim() not in axes:
            raise ValueError(f"rollout {number}: {rule}, but has shape {tuple(entries[-1].shape)}")
    if count not in (None, len(entries)):
        raise ValueError(f"{name} has {len(entries)} entries, but there are {count} prompts")
    return entries


def _as_kept(name: str, values: Any, entries: list[Any]) -> tuple[Any, ...]:
    """What a caller reads back. Ids that came as lists stay lists, for a tokenizer or a reward."""
    are_lists = isinstance(values, list | tuple) and all(isinstance(x, list) for x in values)
    if name in ("truncated", "episodes") or (_KINDS[name] is _TOKEN_IDS and are_lists):
        return tuple(x.tolist() for x in entries)
    return tuple(entries)


def _column(name: str, entries: list[Any], lengths: list[int]) -> Any:
    """One row for each completion token."""
    parts = [
        entry.expand(length) if isinstance(entry, Tensor) and not entry.dim() else entry
        for entry, length in zip(entries, lengths, strict=True)
    ]
    for number, (entry, length) in enumerate(zip(parts, lengths, strict=True)):
        if len(entry) != length:
            raise ValueError(
                f"rollout {number}: its {name} has {len(entry)} entries, but its completion has "
                f"{length} tokens. Per-token fields run along the completion, without the prompt"
            )
    if name in ID_LISTS:
        return joined(name, parts)
    filled = [(number, part) for number, part in enumerate(parts) if len(part)] or [(0, parts[0])]
    for number, part in filled:
        if part.shape[1:] != filled[0][1].shape[1:]:
            raise ValueError(
                f"rollout {number}: its {name} has shape {tuple(part.shape[1:])} for each token, "
                f"but an earlier rollout's has {tuple(filled[0][1].shape[1:])}"
            )
    return torch.cat([part for _, part in filled])


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Rollouts:
    """The rollouts of one optimizer step, as a sampler returns them: unpadded and unshifted.

    Each field but `temperature` has one entry for each rollout, and an entry is a list or a tensor,
    on any device. Per-token fields run along the completion. The values are copied, and only
    `extras` can get a gradient. `len`, slices, lists of indices and `dataclasses.replace` work as
    usual. `a + b` and `sum` put rollouts end to end, and keep their `groups` and `episodes`.

    Args:
        prompt_ids: at least one token each.
        completion_ids: everything after the prompt, later turns and tool output included.
        advantages: per rollout or per token. None for an objective that needs none.
        mask: per token: 0 where the policy did not write it, as for tool output. None means all 1.
        old_logp: per token, under the policy at the start of the update. None means on-policy.
        ref_logp: per token, under the reference policy.
        sampler_logp: per token, as the sampler reported it; NaN where it did not.
        policy_weights: per rollout or per token. They scale the policy term, never a KL.
        support: for each token, the ids that the sampler could draw under top-k or top-p. The
            lists may have any lengths, and are kept without padding.
        extra_ids: for each token, more ids to score. The objective gets `Tokens.extra_logp`.
        groups: each rollout's prompt id, the same on all ranks; for `"prompt_mean"`.
        extras: more fields for a custom objective, by name: per rollout or per token.
        temperature: one number above 0, at which all of them were sampled. They are scored at it.
        truncated: per rollout: True if it reached its limit and no end token. No loss reads it; to
            leave those out, give them a `mask` of 0.
        episodes: each rollout's episode id, for turns that must be separate rollouts. Those with
            one id, on whichever ranks, count as one sequence in the reduction and in an objective
            of sequence scope. None makes each rollout a sequence.

    Example:
        >>> rollouts = Rollouts(prompt_ids=[[5, 6], [5, 6]], completion_ids=[[7, 2], [2]])
        >>> rollouts[1:]
        Rollouts(1 rollouts, 2 prompt tokens, 1 completion tokens)
    """

    prompt_ids: PerRollout
    completion_ids: PerRollout
    advantages: PerRollout | None = None
    mask: PerRollout | None = None
    old_logp: PerRollout | None = None
    ref_logp: PerRollout | None = None
    sampler_logp: PerRollout | None = None
    policy_weights: PerRollout | None = None
    support: PerRollout | None = None
    extra_ids: PerRollout | None = None
    groups: PerRollout | None = None
    extras: Mapping[str, PerRollout] | None = None
    temperature: float | None = None
    truncated: PerRollout | None = None
    episodes: PerRollout | None = None
    _table: Table = field(init=False)

    def __post_init__(self) -> None:
        if not (self.extras is None or isinstance(self.extras, Mapping)):
            raise TypeError(f"extras must map names to fields, got {type(self.extras).__name__}")
        if self.temperature is not None:
            temperature = checks.number("temperature", self.temperature, above=0)
            object.__setattr__(self, "temperature", temperature)
        given: dict[str, list[Tensor]] = {}
        for name, kind in _KINDS.items():
            if (values := getattr(self, name)) is not None or kind is _TOKEN_IDS:
                count = len(given["prompt_ids"]) if given else None
                given[name] = _read(name, values, kind, count)
                object.__setattr__(self, name, _as_kept(name, values, given[name]))
        given.pop("truncated", None)
        extras = {
            key: _read(extra_name(key), values, _EXTRA, len(self))
            for key, values in (self.extras or {}).items()
        }
        if self.extras is not None:
            object.__setattr__(self, "extras", extras)
        object.__setattr__(self, "_table", _table_of(given, extras))

    def work(self, objective: Objective, *, packing: Packing | None = None) -> Work:
        """The tokens that `forward_backward` would run, counted without a model.

        The counts are those of one rank, and of a model that takes the tree and has no router
        loss. `policyhead doctor --model` says whether yours takes it.

        Args:
            objective: it decides whether a rollout with no advantage needs a backward.
            packing: as for `forward_backward`. `Packing(share=False, ties="train")` counts an
                update that only removes the padding.

        Example:
            >>> from policyhead import objectives
            >>> rollouts = Rollouts(
            ...     prompt_ids=[[5, 6, 7]] * 2, completion_ids=[[8, 2], [9, 2]], advantages=[1, -1]
            ... )
            >>> work = rollouts.work(objectives.dapo())
            >>> work.given, work.run
            (10, 5)
        """
        checks.instance("objective", objective, Objective)
        packing = Packing() if packing is None else packing
        checks.instance("packing", packing, Packing)
        if len(self):
            check_advantages(objective, self.advantages)
        return plan_step(self._table, packing, objective, Layout(), ranks=1).work()

    def __len__(self) -> int:
        return len(self.prompt_ids)

    def __getitem__(self, index: int | slice | Sequence[int] | Tensor) -> "Rollouts":
        """Those rollouts. A single index gives a `Rollouts` of one."""
        every = range(len(self))
        if isinstance(index, slice):
            chosen = list(every[index])
        elif isinstance(index, numbers.Integral):
            chosen = [every[int(index)]]
        else:
            places = _on_host(index.tolist() if hasattr(index, "tolist") else index)
            places = places if places.numel() else places.long()
            chosen = integers(every)[places].flatten().tolist()

        def part(values: Any) -> Any:
            if isinstance(values, Mapping):
                return {key: part(entries) for key, entries in values.items()}
            return None if values is None else [values[i] for i in chosen]

        return replace(self, **{name: part(getattr(self, name)) for name in (*_KINDS, "extras")})

    def __add__(self, other: "Rollouts") -> "Rollouts":
        if not isinstance(other, Rollouts):
            return NotImplemented
        if not (len(self) and len(other)):
            return self if len(self) else other
        if self.temperature != other.temperature:
            raise ValueError(
                "rollouts are scored at one temperature, so they cannot be added if one side has "
                f"temperature={self.temperature} and the other temperature={other.temperature}"
            )
        _check_groups_apart(self, other)
        given = [x for x in _KINDS if not (getattr(self, x) is None and getattr(other, x) is None)]
        fields: dict[str, Any] = {
            x: _added(x, _entries(self, x), _entries(other, x)) for x in given
        }
        left, right = self.extras or {}, other.extras or {}
        extras = {x: _added(extra_name(x), left.get(x), right.get(x)) for x in {**left, **right}}
        return replace(self, **fields, extras=extras or None)

    def __radd__(self, other: int) -> "Rollouts":
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __iter__(self) -> Iterator["Rollouts"]:
        return (self[number] for number in range(len(self)))

    def __repr__(self) -> str:
        prompts, completions = int(self._table.prompt_lengths.sum()), len(self._table.targets)
        return (
            f"Rollouts({len(self)} rollouts, {prompts} prompt tokens, "
            f"{completions} completion tokens)"
        )


def _entries(rollouts: Rollouts, name: str) -> PerRollout | None:
    """A field's entries. Where None stands for 1 at every token, that is spelt out."""
    if (values := getattr(rollouts, name)) is None and name in _ONE_BY_DEFAULT:
        return [[1.0] * len(ids) for ids in rollouts.completion_ids]
    return values


def _added(name: str, left: PerRollout | None, right: PerRollout | None) -> list[Any]:
    if left is None or right is None:
        raise ValueError(
            f"only the rollouts on the {'right' if left is None else 'left'} of + have {name}. "
            "Give it to both or to neither, with dataclasses.replace"
        )
    return [*left, *right]


def _check_groups_apart(left: Rollouts, right: Rollouts) -> None:
    """Each call of `sample` numbers its groups from 0, so their sum would merge unrelated ones.

    The later turns of an episode have prompts of their own, and so are not checked.
    """
    if left.groups is None or right.groups is None or left.episodes is not None:
        return
    prompts: tuple[dict[int, set[tuple[int, ...]]], ...] = {}, {}
    for rollouts, found in zip((left, right), prompts, strict=True):
        for group, ids in zip(rollouts._table.labels["groups"], rollouts.prompt_ids, strict=True):
            found.setdefault(int(group), set()).add(tuple(_ids(ids).tolist()))
    for number in sorted(prompts[0].keys() & prompts[1].keys()):
        if not prompts[0][number] & prompts[1][number]:
            raise ValueError(
                f"group {number} has one prompt on the left of + and another on the right. With "
                "dataclasses.replace, first give them different groups, or groups=None, or, if "
                "they are turns, their episodes"
            )


def _table_of(given: dict[str, list[Tensor]], extras: dict[str, list[Tensor]]) -> Table:
    prompts, completions = given.pop("prompt_ids"), given.pop("completion_ids")
    if not prompts:
        return Table(integers([]), integers([]), integers([]), {}, {}, {})
    labels = {name: torch.stack(given.pop(name)) for name in LABELS if name in given}
    lengths = [ids.shape[0] for ids in completions]
    table = Table(
        ids=torch.cat([ids for pair in zip(prompts, completions, strict=True) for ids in pair]),
        prompt_lengths=integers(map(len, prompts)),
        completion_lengths=integers(lengths),
        labels=labels,
        columns={name: _column(name, entries, lengths) for name, entries in given.items()},
        extras={key: _column(extra_name(key), entries, lengths) for key, entries in extras.items()},
    )
    table.check_values()
    return table
