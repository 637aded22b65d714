"""The head's public functions, from hidden states or from logits."""

from dataclasses import replace

import torch
from torch import Tensor

from policyhead._head import divergence, execute
from policyhead._head.plan import plan
from policyhead._head.problem import HeadArgs, Operands, add_teacher, as_head, check_args, prepare
from policyhead._head.records import Compute, Head, LogProbs, Teacher, TopK, as_logprobs
from policyhead._runtime import checks
from policyhead._runtime.divergences import Divergence, Kind
from policyhead._runtime.torch_modes import eager, eager_unless_fullgraph, working_on


def logprobs_of(args: HeadArgs) -> LogProbs:
    if torch.compiler.is_compiling():
        from policyhead._head import custom_ops

        return custom_ops.logprobs(args)
    if args.takes_two_calls:
        taught = logprobs_of(args._replace(support=None, extra_ids=None, entropy=False))
        exact = logprobs_of(args._replace(teacher=None, tolerance=0.0))  # one share is reported
        return replace(exact, divergence=taught.divergence, dropped_share=taught.dropped_share)
    problem = prepare(args)
    outputs = execute.score(problem, problem.schedule(), args.inputs)
    return as_logprobs(problem.live, outputs, args.support is not None, problem.dropped_share)


@eager_unless_fullgraph
def linear_logprobs(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    support: Tensor | None = None,
    extra_ids: Tensor | None = None,
    compute: Compute | None = None,
) -> LogProbs:
    """`log_softmax(hidden @ weight.T / temperature)` at `targets`, in bounded memory.

    Differentiable in `hidden` and in the head's weight and bias.

    Args:
        hidden: `[..., H]`. Row t scores `targets[t]`: nothing is shifted here.
        head: a `[V, H]` weight or a `Head`.
        targets: `[...]` token ids.
        mask: `[...]`, 1 where a token counts. None means `targets != -100`. Whatever lies at a
            masked position is never read.
        temperature: a number, or one per token.
        entropy: also return the entropy, which is differentiable too.
        support: `[..., K]`, the ids that the sampler could draw under top-k or top-p, padded with
            -1. `logp` is normalised over them; the entropy stays that of the whole vocabulary.
            It must hold every live target. An id that repeats counts once.
        extra_ids: `[..., M]`, more ids to score, padded with -1. They share `logp`'s normaliser,
            even one that lies outside the support.
        compute: backend and memory settings.

    Example:
        >>> hidden, weight = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0], [0.0, 0.0]])
        >>> linear_logprobs(hidden, weight, torch.tensor([0])).logp
        tensor([-0.3133])
    """
    tokens = (targets, mask, temperature, entropy, support, extra_ids)
    return logprobs_of(check_args(hidden, as_head(head), *tokens, compute))


@eager_unless_fullgraph
def token_logprobs(
    logits: Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    support: Tensor | None = None,
    extra_ids: Tensor | None = None,
    compute: Compute | None = None,
) -> LogProbs:
    """`log_softmax(logits / temperature)` at `targets`, with no copy of the logits.

    Args:
        logits: `[..., V]`, with any strides. Row t scores `targets[t]`. Entries may be -inf.
        targets: `[...]` token ids.
        mask: `[...]`, 1 where a token counts. None means `targets != -100`.
        temperature: a number, or one per token.
        entropy: also return the entropy, which is differentiable too.
        support: as for `linear_logprobs`.
        extra_ids: as for `linear_logprobs`.
        compute: backend and memory settings. With `overwrite_logits`, the backward writes its
            gradient over the logits, unless their rows overlap or are not contiguous.

    Example:
        >>> token_logprobs(torch.tensor([[2.0, 0.0]]), torch.tensor([0]), temperature=2.0).logp
        tensor([-0.3133])
    """
    tokens = (targets, mask, temperature, entropy, support, extra_ids)
    return logprobs_of(check_args(logits, None, *tokens, compute))


def _without_targets(
    hidden: Tensor,
    head: Head | Tensor,
    mask: Tensor | None,
    temperature: float | Tensor,
    compute: Compute | None,
) -> HeadArgs:
    """A target only sets a row's shift, so any id will do."""
    ids = checks.floats("hidden", hidden).new_zeros(hidden.shape[:-1], dtype=torch.int64)
    if mask is not None:
        checks.shaped("mask", checks.tensor("mask", mask), ids.shape, like="hidden's leading axes")
    return check_args(hidden, as_head(head), ids, mask, temperature, False, None, None, compute)


@eager
def linear_divergence(
    hidden: Tensor,
    head: Head | Tensor,
    teacher: Teacher,
    *,
    kind: Kind = "reverse_kl",
    beta: float = 0.5,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    compute: Compute | None = None,
) -> Tensor:
    """Each token's exact divergence from a teacher, over the whole vocabulary, in bounded memory.

    Differentiable in `hidden` and in the student's head. The backward forms both models' logits
    again; `linear_policy_loss` with `objectives.distill` does not, and so is the faster.

    Args:
        hidden: the student's, `[..., H]`.
        head: the student's `[V, H]` weight or `Head`.
        teacher: its hidden states at the same positions, and its head.
        kind: with student p and teacher q: `"reverse_kl"`, KL(p || q); `"forward_kl"`,
            KL(q || p); or `"jsd"`, `beta * KL(q || m) + (1 - beta) * KL(p || m)`.
        beta: for `"jsd"`, the teacher's share of the mixture m. It lies between 0 and 1.
        mask: `[...]`, 1 where a token counts. None means all. The others are never read.
        temperature: a number, or one per token. It divides the logits of both models.
        compute: backend and memory settings.

    Returns:
        `[...]` in fp32 (float64 for float64), 0 where masked.

    Example:
        >>> hidden, weight = torch.tensor([[1.0]]), torch.tensor([[1.0], [0.0]])
        >>> linear_divergence(hidden, weight, Teacher(hidden, -weight))
        tensor([0.4621])
    """
    args = _without_targets(hidden, head, mask, temperature, compute)
    result = logprobs_of(add_teacher(args, teacher, Divergence(kind, beta))).divergence
    assert result is not None
    return result


@eager
@torch.no_grad()
def linear_top_k(
    hidden: Tensor,
    head: Head | Tensor,
    k: int,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    compute: Compute | None = None,
) -> TopK:
    """Each position's `k` most likely ids and their log-probabilities, in bounded memory.

    There is no gradient. The other arguments are those of `linear_divergence`.

    Returns:
        `ids` and `logp`, both `[..., k]`, the most likely first. At a masked position, and for an
        id whose logit is -inf, they are -1 and -inf. That is the padding that `extra_ids` and
        `objectives.distill_top_k` take.

    Example:
        >>> linear_top_k(torch.tensor([[1.0]]), torch.tensor([[0.0], [2.0], [1.0]]), 2).ids
        tensor([[1, 2]])
    """
    args = _without_targets(hidden, head, mask, temperature, compute)
    if args.group is not None:
        raise ValueError("linear_top_k cannot take a head that is cut over a group")
    if checks.count("k", k) > args.vocab:
        raise ValueError(f"k={k} exceeds the vocabulary's {args.vocab} ids")
    problem = prepare(args._replace(top_k=True))
    schedule, live = plan(problem.budget, len(problem.live)), problem.live
    with working_on(hidden.device):
        ids, logp = divergence.top_k(Operands(problem, *args.inputs), schedule, k)
    ids = live.scatter(ids + 1) - 1
    return TopK(ids, live.scatter(logp).masked_fill(ids < 0, -torch.inf))
