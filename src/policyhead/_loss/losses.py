"""`policy_loss` and `linear_policy_loss`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from policyhead._head import execute
from policyhead._head.api import logprobs_of
from policyhead._head.plan import plan
from policyhead._head.problem import add_teacher, as_head, check_args, prepare
from policyhead._head.records import Compute, Head, LogProbs, as_logprobs
from policyhead._head.softmax import RowOutputs
from policyhead._loss.batch import Batch
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, check_advantages, check_teacher
from policyhead._loss.tokens import (
    ChunkedLoss,
    Evaluation,
    TokenBatch,
    objective_grad,
    private_graph,
)
from policyhead._loss.values import device_checks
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
    tokens: TokenBatch,
    dropped_share: Tensor | None,
    result: Evaluation,
    outputs: RowOutputs,
    nonzero: Tensor | None,
) -> LossOutput:
    # Copies, since these may be the caller's own tensors, or ones that the backward reads.
    outputs = outputs.map(lambda x: x.detach().clone())
    logprobs = as_logprobs(tokens.live, outputs, tokens.batch.support is not None, dropped_share)
    return LossOutput(result.loss, logprobs, tokens.metrics(result.metrics, outputs, nonzero))


def _whole_loss(tokens: TokenBatch, dropped: Tensor | None, outputs: RowOutputs) -> LossOutput:
    """The loss of all live tokens at once, on the graph of `outputs`."""
    if torch.compiler.is_compiling():  # no gradient can be formed early, so no `gradient_share`
        return _output(tokens, dropped, tokens.evaluate(slice(None), outputs), outputs, None)
    # Fresh nodes, so that the early differentiation fires none of the caller's hooks.
    outputs, rows = outputs.map(lambda x: x.view_as(x)), slice(0, len(outputs.logp))
    if not (torch.is_grad_enabled() and outputs.logp.requires_grad):
        return _output(tokens, dropped, tokens.evaluate(rows, outputs), outputs, None)
    with private_graph():
        result = tokens.evaluate(rows, outputs)
    nonzero = objective_grad(result.loss, outputs).has_gradient()
    if not result.loss.requires_grad:  # a constant: the backward must still reach the model
        result = result._replace(loss=result.loss + outputs.logp[:0].sum())
    return _output(tokens, dropped, result, outputs, nonzero)


def _check(batch: Batch, objective: Objective) -> None:
    checks.instance("batch", batch, Batch)
    checks.instance("objective", objective, Objective)
    check_advantages(objective, batch.advantages)


def _lacking(need: str, remedy: str) -> ValueError:
    return ValueError(f"this {need}, but logprobs has none; {remedy}")


def _given(given: LogProbs, batch: Batch, objective: Objective) -> RowOutputs:
    """Checked, and in the shape of the targets."""
    device, shape = batch.targets.device, batch.targets.shape
    checks.shaped("logprobs", checks.floats("logprobs", given.logp, device), shape)
    for name, values in (("entropy", given.entropy), ("divergence", given.divergence)):
        if values is not None:
            name = f"logprobs.{name}"
            checks.shaped(name, checks.floats(name, values, device), shape)
    if given.extra_logp is not None:
        name = "logprobs.extra_logp"
        extra = checks.floats(name, given.extra_logp, device)
        wanted = shape + extra.shape[-1:] if batch.extra_ids is None else batch.extra_ids.shape
        checks.shaped(name, extra, torch.Size(wanted), like="extra_ids")
    calls = "linear_logprobs or token_logprobs"
    if objective.needs_entropy and given.entropy is None:
        raise _lacking("objective needs the entropy", f"pass entropy=True to {calls}")
    if batch.extra_ids is not None and given.extra_logp is None:
        raise _lacking("batch has extra_ids", f"pass them to {calls}")
    if batch.support is not None and given._unrestricted:
        raise _lacking("batch has a support", f"pass it to {calls}")
    if objective._divergence is not None and given.divergence is None:
        remedy = "call linear_policy_loss, or set LogProbs(divergence=linear_divergence(...))"
        raise _lacking("objective needs the divergence from a teacher", remedy)
    return RowOutputs(given.logp, given.entropy, given.extra_logp, given.divergence)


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
    logprobs = logprobs if isinstance(logprobs, LogProbs) else LogProbs(logprobs)
    given = _given(logprobs, batch, objective)
    dtype = checks.accum_dtype(given.logp.dtype)
    if torch.compiler.is_compiling():
        from policyhead._loss import traced

        tokens = traced.token_batch(batch, objective, dtype)
    else:
        tokens = TokenBatch(batch, objective, device_checks(batch, dtype).sync(), dtype)
    outputs = given.map(lambda x: tokens.live.gather(x).to(dtype))
    out = _whole_loss(tokens, logprobs.dropped_share, outputs)
    return out if logprobs.aux_loss is None else replace(out, aux_loss=logprobs.aux_loss)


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

    With `Batch(teacher=...)` it also gives the objective the divergence, in one matmul more.

    With an objective of token or sequence scope, a large call forms its gradients here, a chunk at
    a time, and `backward` only scales them. So evaluate under `torch.no_grad()`.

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
    args = check_args(
        hidden, as_head(head), batch.targets, batch.mask, temperature, entropy, batch.support,
        batch.extra_ids, compute,
    )  # fmt: skip
    check_teacher(objective, batch.teacher)
    if batch.teacher is not None and objective._divergence is not None:
        args = add_teacher(args, batch.teacher, objective._divergence)
    if torch.compiler.is_compiling() or args.takes_two_calls:
        return policy_loss(logprobs_of(args), batch, objective)
    problem = prepare(args, device_checks(batch, checks.accum_dtype(args.dtype)))  # the host sync
    tokens = TokenBatch(batch, objective, problem.live, problem.scales.dtype)
    schedule = plan(problem.budget, len(problem.live), tokens.known_loss())
    if schedule.kind != "single_pass":  # the head runs first, and autograd brings it the gradient
        outputs = execute.score(problem, schedule, args.inputs)
        return _whole_loss(tokens, problem.dropped_share, outputs)
    # The head calls the objective for each chunk and forms its gradients there and then.
    loss = ChunkedLoss(tokens)
    work = execute.SinglePass(problem, schedule, args.inputs, loss.differentiate)
    result, outputs, nonzero = loss.joined()
    result = result._replace(loss=work.attach(result.loss, args.inputs))
    return _output(tokens, problem.dropped_share, result, outputs, nonzero)
