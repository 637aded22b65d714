"""`loss_weights`: how much each token counts in an optimizer step."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._loss import counting
from policyhead._loss.counting import MicroBatch, Totals
from policyhead._loss.objective import REDUCTIONS
from policyhead._runtime import checks, collectives
from policyhead._runtime.torch_modes import eager


class _Rule(NamedTuple):
    """A token of sequence i weighs `1 / (count * divisor(i))`."""

    count: Callable[[Totals], int]
    divisor: Callable[[MicroBatch, int, Totals], int] = lambda batch, i, totals: 1
    per_sequence: bool = True


_RULES = {
    "token_mean": _Rule(lambda totals: totals.tokens, per_sequence=False),
    "sequence_mean": _Rule(lambda totals: totals.sequences, lambda batch, i, _: batch.lengths[i]),
    "fixed_length": _Rule(lambda totals: totals.sequences),
    "sequence_sum": _Rule(lambda totals: totals.sequences),
    "prompt_mean": _Rule(
        lambda totals: len(totals.prompt_tokens),
        lambda batch, i, totals: totals.prompt_tokens[(batch.prompts or [])[i]],
    ),
    "microbatch_mean": _Rule(
        lambda totals: totals.micro_batches,
        lambda batch, i, _: batch.tokens,
        per_sequence=False,
    ),
    "sum": _Rule(lambda totals: 1, per_sequence=False),
}


def _one_each(name: str, value: Any, count: int, single: bool) -> list[Any]:
    if value is None or single:
        return [value] * count
    if not isinstance(value, Sequence) or len(value) != count:
        raise ValueError(f"masks is a list of {count}, so {name} must be a list of {count} too")
    return list(value)


def _check_only_for(name: str, value: object, owner: str, reduction: str) -> None:
    if value is None and reduction == owner:
        raise ValueError(f"reduction={owner!r} needs {name}")
    if value is not None and reduction != owner:
        raise ValueError(f"{name} is for reduction={owner!r} only; {reduction!r} would ignore it")


def _check_context(context_group: Any, group: "collectives.ProcessGroup | None") -> None:
    collectives.check("context_group", context_group, local=False)
    if context_group is not None and context_group.size() > 1:
        members = [] if group is None else dist.get_process_group_ranks(group)
        if not set(dist.get_process_group_ranks(context_group)) <= set(members):
            raise ValueError(
                "group must include the ranks of context_group, since their gradients are "
                "combined too"
            )


@overload
def loss_weights(
    masks: Tensor,
    reduction: str,
    *,
    seq_ids: Tensor | None = None,
    num_sequences: int | None = None,
    prompt_ids: Tensor | None = None,
    max_length: int | None = None,
    denominator: float | Tensor | None = None,
    group: collectives.Group = None,
    context_group: "collectives.ProcessGroup | None" = None,
    grad_reduce: Literal["mean", "sum"] = "mean",
) -> Tensor: ...
@overload
def loss_weights(
    masks: Sequence[Tensor],
    reduction: str,
    *,
    seq_ids: Sequence[Tensor | None] | None = None,
    num_sequences: Sequence[int | None] | None = None,
    prompt_ids: Sequence[Tensor] | None = None,
    max_length: int | None = None,
    denominator: float | Tensor | None = None,
    group: collectives.Group = None,
    context_group: "collectives.ProcessGroup | None" = None,
    grad_reduce: Literal["mean", "sum"] = "mean",
) -> list[Tensor]: ...
@eager
def loss_weights(
    masks: Tensor | Sequence[Tensor],
    reduction: str,
    *,
    seq_ids: Tensor | Sequence[Tensor | None] | None = None,
    num_sequences: int | Sequence[int | None] | None = None,
    prompt_ids: Tensor | Sequence[Tensor] | None = None,
    max_length: int | None = None,
    denominator: float | Tensor | None = None,
    group: collectives.Group = None,
    context_group: "collectives.ProcessGroup | None" = None,
    grad_reduce: Literal["mean", "sum"] = "mean",
) -> Tensor | list[Tensor]:
    """Per-token weights that make a step's loss the same however the step is split.

    Call it once per optimizer step, on every rank, with all of this rank's masks for that step.
    One mask gives one tensor and a list gives a list: fp32 (float64 for a float64 mask), 0 where
    masked. With a list, `seq_ids`, `num_sequences` and `prompt_ids` are lists too.

    Args:
        masks: 1 where a token counts.
        reduction: usually `objective.reduction`. With N live tokens, B sequences, P prompts and
            K micro-batches in the step, a token weighs 1 over: `"token_mean"`, N;
            `"sequence_mean"`, B times its sequence's tokens; `"fixed_length"`, B times
            `max_length`; `"sequence_sum"`, B; `"prompt_mean"`, P times its prompt's tokens;
            `"microbatch_mean"`, K times its micro-batch's tokens; `"sum"`, 1.
        seq_ids: each position's sequence, from 0 in every micro-batch, or -1 for none. Without
            them each row of a 2-D mask is a sequence. A sequence with no live token counts in B.
            A micro-batch that is all -1 counts for nothing.
        num_sequences: a micro-batch's sequences, if some have no position at all.
        prompt_ids: one per sequence, the same on all ranks; for `"prompt_mean"`.
        max_length: for `"fixed_length"`.
        denominator: replaces N, B, P, K or 1.
        group: the ranks whose gradients are combined, context-parallel ones included. Required in
            a job of several ranks; `"local"` opts out.
        context_group: the ranks that each hold a part of every sequence.
        grad_reduce: how `group` combines gradients. DDP and FSDP take the `"mean"`, which the
            weights undo.

    Example:
        >>> loss_weights([torch.tensor([[1, 0]]), torch.tensor([[1, 1, 1]])], "token_mean")
        [tensor([[0.2500, 0.0000]]), tensor([[0.2500, 0.2500, 0.2500]])]
    """
    checks.choice("reduction", reduction, REDUCTIONS)
    checks.choice("grad_reduce", grad_reduce, ("mean", "sum"))
    _check_only_for("max_length", max_length, "fixed_length", reduction)
    _check_only_for("prompt_ids", prompt_ids, "prompt_mean", reduction)
    length = 1 if max_length is None else checks.count("max_length", max_length)
    ranks = collectives.resolve(group, "whose gradients are combined")
    _check_context(context_group, ranks)
    if not isinstance(masks, Tensor | Sequence):
        raise TypeError(f"masks must be a tensor or a list of them, got {type(masks).__name__}")
    single = isinstance(masks, Tensor)
    listed = [masks] if isinstance(masks, Tensor) else list(masks)
    columns = {"seq_ids": seq_ids, "num_sequences": num_sequences, "prompt_ids": prompt_ids}
    each = (_one_each(name, value, len(listed), single) for name, value in columns.items())
    batches = list(map(counting.read, listed, *each))

    rule = _RULES[reduction]
    if rule.per_sequence and not all(batch.has_sequences for batch in batches):
        raise ValueError(f"reduction={reduction!r} needs seq_ids, unless every mask is 2-D")
    if prompt_ids is not None and any(b.prompts is None and any(b.real) for b in batches):
        raise ValueError("prompt_ids must hold a tensor for every micro-batch that has sequences")
    near = listed[0].device if listed else None
    if context_group is not None:
        counting.join_shards(batches, context_group, near)
    owner = context_group is None or context_group.rank() == 0
    totals = counting.total(batches, ranks, owner, near)
    count: float = rule.count(totals)
    if denominator is not None:
        if isinstance(denominator, Tensor) and denominator.numel() == 1:
            denominator = denominator.item()
        lowest = {"above": 0} if totals.tokens else {"at_least": 0}
        count = checks.number("denominator", denominator, **lowest)
    scale = ranks.size() if ranks is not None and grad_reduce == "mean" else 1

    weights = []
    for mask, batch in zip(listed, batches, strict=True):
        table = [
            scale / (count * length * rule.divisor(batch, i, totals)) if tokens else 0.0
            for i, tokens in enumerate(batch.lengths)
        ]
        by_sequence = torch.tensor(
            [*table, 0.0], dtype=checks.accum_dtype(mask.dtype), device="cpu"
        )
        weights.append(by_sequence[torch.where(batch.live, batch.ids, -1)].to(mask.device))
    return weights[0] if single else weights
