"""`policy_loss` and `linear_policy_loss`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager
from policyhead._head.job import Call
from policyhead._head.linear import Score
from policyhead._head.records import Compute, Head, LogProbs, spread
from policyhead._head.single_pass import SinglePass
from policyhead._loss import chunked, evaluate
from policyhead._loss.batch import Batch
from policyhead._loss.evaluate import Evaluation, LiveBatch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective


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
    tokens: LiveBatch,
    result: Evaluation,
    logp: Tensor,
    entropy: Tensor | None,
    active: Tensor | None,
) -> LossOutput:
    # Copies, since these may be the caller's own tensors, or ones that the backward reads.
    logp, entropy = logp.detach().clone(), None if entropy is None else entropy.detach().clone()
    metrics = tokens.metrics(result.metrics, logp, entropy, active)
    return LossOutput(result.loss, spread(tokens.live, logp, entropy), metrics)


def _whole(tokens: LiveBatch, logp: Tensor, entropy: Tensor | None) -> LossOutput:
    """The loss of all live tokens at once, on the graph of `logp` and `entropy`."""
    # Fresh nodes, so that the early differentiation fires none of the caller's hooks.
    logp, entropy = logp.view_as(logp), None if entropy is None else entropy.view_as(entropy)
    rows = slice(0, len(logp))
    if not (torch.is_grad_enabled() and logp.requires_grad):
        return _output(tokens, tokens.evaluate(rows, logp, entropy), logp, entropy, None)
    with evaluate.private_graph():
        result = tokens.evaluate(rows, logp, entropy)
    active = evaluate.differentiate(result.loss, logp, entropy).active()
    if not result.loss.requires_grad:  # a constant: the backward must still reach the model
        result = result._replace(loss=result.loss + logp[:0].sum())
    return _output(tokens, result, logp, entropy, active)


@eager
def policy_loss(logprobs: LogProbs | Tensor, batch: Batch, objective: Objective) -> LossOutput:
    """The loss of log-probabilities that exist already.

    Args:
        logprobs: from `linear_logprobs` or `token_logprobs`, or a tensor of logp in the shape of
            `batch.targets`.
        batch: the micro-batch.
        objective: from `policyhead.objectives`, or your own.
    """
    census = evaluate.start(batch, objective)
    given = logprobs if isinstance(logprobs, LogProbs) else LogProbs(logprobs)
    for name, values in (("logprobs", given.logp), ("logprobs.entropy", given.entropy)):
        if values is not None or name == "logprobs":
            values = _checks.floats(name, values, batch.targets.device)
            _checks.shaped(name, values, batch.targets.shape)
    if objective.needs_entropy and given.entropy is None:
        raise ValueError(
            "this objective needs the entropy, but logprobs has none; pass entropy=True to "
            "linear_logprobs or token_logprobs"
        )
    tokens = LiveBatch(batch, objective, census, _checks.wide(given.logp.dtype))
    entropy = None if given.entropy is None else tokens.live.take(given.entropy).to(tokens.dtype)
    return _whole(tokens, tokens.live.take(given.logp).to(tokens.dtype), entropy)


@eager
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
    _checks.flag("entropy", entropy)
    census = evaluate.start(batch, objective)
    call = Call(hidden, head, batch.targets, compute)
    call.check_values(census, temperature)
    tokens = LiveBatch(batch, objective, census, call.sum_dtype)
    job = call.job(tokens.live, temperature, entropy or objective.needs_entropy)
    cuts = chunked.cut(job, hidden, tokens)
    if cuts is None:
        return _whole(tokens, *Score.apply(job, *call.inputs))
    work, chunks = SinglePass(job, cuts, not objective.needs_entropy), chunked.Chunks(tokens)
    work.run(*call.inputs, chunks)
    result, logp, entropies, active = chunks.joined()
    result = result._replace(loss=work.attach(result.loss, *call.inputs))
    return _output(tokens, result, logp, entropies, active)
