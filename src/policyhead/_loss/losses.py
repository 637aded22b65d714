"""`policy_loss` and `linear_policy_loss`."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from policyhead._head.api import scores_of, traced
from policyhead._head.job import Call
from policyhead._head.records import Compute, Head, LogProbs, spread
from policyhead._head.request import Query
from policyhead._head.single_pass import SinglePass
from policyhead._head.softmax import Scores
from policyhead._loss import chunked, early, evaluate
from policyhead._loss.batch import Batch
from policyhead._loss.evaluate import Evaluation, LiveBatch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, check_advantages
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import eager_unless_fullgraph


@dataclass(frozen=True, eq=False)
class LossOutput:
    """A micro-batch's loss, and what was learnt on the way.

    Attributes:
        loss: a scalar, already weighted for the whole optimizer step. Call `backward` on it as it
            is, without dividing by the number of micro-batches.
        logprobs: detached.
        metrics: detached.
        aux_loss: from a patched mixture-of-experts model, its router loss. It is not in `loss`.
    """

    loss: Tensor
    logprobs: LogProbs
    metrics: Metrics
    aux_loss: Tensor | None = None


def _output(
    tokens: LiveBatch, result: Evaluation, scores: Scores, active: Tensor | None
) -> LossOutput:
    # Copies, since these may be the caller's own tensors, or ones that the backward reads.
    scores = scores.map(lambda x: x.detach().clone())
    logprobs = spread(tokens.live, scores, tokens.batch.support is not None, tokens.dropped)
    return LossOutput(result.loss, logprobs, tokens.metrics(result.metrics, scores, active))


def _whole(tokens: LiveBatch, scores: Scores) -> LossOutput:
    """The loss of all live tokens at once, on the graph of `scores`."""
    # Fresh nodes, so that the early differentiation fires none of the caller's hooks.
    scores, rows = scores.map(lambda x: x.view_as(x)), slice(0, len(scores.logp))
    if not (torch.is_grad_enabled() and scores.logp.requires_grad):
        return _output(tokens, tokens.evaluate(rows, scores), scores, None)
    with early.private_graph():
        result = tokens.evaluate(rows, scores)
    active = early.differentiate(result.loss, scores).active()
    if not result.loss.requires_grad:  # a constant: the backward must still reach the model
        result = result._replace(loss=result.loss + scores.logp[:0].sum())
    return _output(tokens, result, scores, active)


def _traced(given: Scores, batch: Batch, objective: Objective, dtype: torch.dtype) -> LossOutput:
    """No gradient can be formed early here, so `gradient_share` is not reported."""
    from policyhead._loss.traced import TracedBatch

    tokens = TracedBatch(batch, objective, dtype)
    scores = given.map(lambda x: tokens.live.take(x).to(dtype))
    return _output(tokens, tokens.evaluate(slice(None), scores), scores, None)


def _check(batch: Batch, objective: Objective) -> None:
    checks.instance("batch", batch, Batch)
    checks.instance("objective", objective, Objective)
    check_advantages(objective, batch.advantages)


def _given(logprobs: LogProbs | Tensor, batch: Batch, objective: Objective) -> Scores:
    """Checked, and in the shape of the targets."""
    given = logprobs if isinstance(logprobs, LogProbs) else LogProbs(logprobs)
    device, shape = batch.targets.device, batch.targets.shape
    checks.shaped("logprobs", checks.floats("logprobs", given.logp, device), shape)
    if given.entropy is not None:
        name = "logprobs.entropy"
        checks.shaped(name, checks.floats(name, given.entropy, device), shape)
    if given.extra_logp is not None:
        name = "logprobs.extra_logp"
        extra = checks.floats(name, given.extra_logp, device)
        wanted = shape + extra.shape[-1:] if batch.extra_ids is None else batch.extra_ids.shape
        checks.shaped(name, extra, torch.Size(wanted), like="extra_ids")
    for lacking, what, option in (
        (
            objective.needs_entropy and given.entropy is None,
            "objective needs the entropy",
            "entropy=True",
        ),
        (batch.extra_ids is not None and given.extra_logp is None, "batch has extra_ids", "them"),
        (batch.support is not None and given._unrestricted, "batch has a support", "it"),
    ):
        if lacking:
            raise ValueError(
                f"this {what}, but logprobs has none; pass {option} to linear_logprobs or "
                "token_logprobs"
            )
    return Scores(given.logp, given.entropy, given.extra_logp)


@eager_unless_fullgraph
def policy_loss(logprobs: LogProbs | Tensor, batch: Batch, objective: Objective) -> LossOutput:
    """The loss of log-probabilities that exist already.

    Args:
        logprobs: from `linear_logprobs` or `token_logprobs`, or a tensor of logp in the shape of
            `batch.targets`.
        batch: the micro-batch.
        objective: from `policyhead.objectives`, or your own.
    """
    _check(batch, objective)
    given = _given(logprobs, batch, objective)
    dtype = checks.accum_dtype(given.logp.dtype)
    if torch.compiler.is_compiling():
        return _traced(given, batch, objective, dtype)
    device_checks = evaluate.census_of(batch.targets, batch.mask, batch.seq_ids)
    live = evaluate.finish(batch.seq_ids, device_checks)
    tokens = LiveBatch(
        batch, objective, device_checks, live, dtype, getattr(logprobs, "dropped_share", None)
    )
    return _whole(tokens, given.map(lambda x: live.take(x).to(dtype)))


@eager_unless_fullgraph
def linear_policy_loss(
    hidden: Tensor,
    head: Head | Tensor,
    batch: Batch,
    objective: Objective,
    *,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    compute: Compute | None = None,
) -> LossOutput:
    """`policy_loss(linear_logprobs(...), ...)`, up to rounding, in three matmuls.

    Where the objective's scope allows, the gradients are formed here, a chunk of tokens at a time,
    and `backward` only scales them. So evaluate under `torch.no_grad()`.

    Args:
        hidden: `[..., H]`. Row t scores `batch.targets[t]`.
        head: a `[V, H]` weight or a `Head`.
        batch: the micro-batch.
        objective: from `policyhead.objectives`, or your own.
        temperature: a number, or one per token.
        entropy: report the entropy even if the objective does not need it.
        compute: backend and memory settings.
    """
    checks.flag("entropy", entropy)
    _check(batch, objective)
    entropy = entropy or objective.needs_entropy
    query = Query(batch.targets, batch.mask, temperature, entropy, batch.support, batch.extra_ids)
    call = Call(hidden, head, query, compute)
    if torch.compiler.is_compiling():
        return policy_loss(traced(call), batch, objective)
    device_checks = evaluate.census_of(batch.targets, batch.mask, batch.seq_ids)
    job = call.job(device_checks, functools.partial(evaluate.finish, batch.seq_ids))
    tokens = LiveBatch(batch, objective, device_checks, job.live, job.scales.dtype, job.dropped)
    cuts = chunked.cut(job, hidden, tokens)
    if cuts is None:
        return _whole(tokens, scores_of(call, job))
    work, chunks = SinglePass(job, cuts, not objective.needs_entropy), chunked.Chunks(tokens)
    work.run(*call.inputs, chunks)
    result, scores, active = chunks.joined()
    result = result._replace(loss=work.attach(result.loss, *call.inputs))
    return _output(tokens, result, scores, active)
