"""The loss's half of the single pass: where to cut the tokens, and the objective per chunk."""

import itertools

import torch
from torch import Tensor

from policyhead._backends.matmul import spans
from policyhead._head import single_pass
from policyhead._head.job import Job
from policyhead._head.softmax import Scores, Upstream
from policyhead._loss import early
from policyhead._loss.evaluate import Evaluation, LiveBatch


def cut(job: Job, hidden: Tensor, tokens: LiveBatch) -> list[slice] | None:
    """Chunks that the objective's scope allows, or None if the loss takes two passes."""
    n, scope = len(job.live), tokens.objective.scope
    if not n or scope == "batch" or not single_pass.can_run(job, hidden):
        return None
    step = job.plan.single_pass_rows(n)
    if step is None or scope == "token":
        return None if step is None else spans(n, step)
    sequences = tokens.sequences
    if sequences is None or sequences.group is not None:  # ranks would cut at different places
        return None
    ends = list(dict.fromkeys(sequences.host_offsets))
    step = job.plan.single_pass_rows(n, max(b - a for a, b in itertools.pairwise(ends)))
    if step is None:
        return None
    cuts = [0]
    for previous, end in itertools.pairwise(ends):
        if end - cuts[-1] > step:
            cuts.append(previous)
    return list(itertools.starmap(slice, itertools.pairwise([*cuts, n])))


def _has_other_leaves(loss: Tensor, known: tuple[Tensor | None, ...]) -> bool:
    """Whether the objective trains something of its own, such as a value head in `extras`."""
    seen, stack = set(), [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        if leaf is not None and all(leaf is not tensor for tensor in known):
            return True
        stack.extend(parent for parent, _ in node.next_functions)
    return False


class Chunks:
    """Called by the head for each chunk; keeps what the whole batch's result needs."""

    def __init__(self, tokens: LiveBatch) -> None:
        self.tokens = tokens
        self._parts: list[tuple[Evaluation, Scores, Upstream]] = []

    def __call__(self, rows: slice, logp: Tensor, entropy: Tensor | None) -> Upstream:
        scores = Scores(logp, entropy)
        leaves = scores.map(lambda x: x.detach().requires_grad_())
        with torch.enable_grad(), early.private_graph():
            result = self.tokens.evaluate(rows, leaves)
            upstream = Upstream(*early.differentiate(result.loss, leaves)[:2])
        if not _has_other_leaves(result.loss, leaves):
            result = result._replace(loss=result.loss.detach())
        self._parts.append((result, scores, upstream))
        return upstream

    def joined(self) -> tuple[Evaluation, Scores, Tensor]:
        """The whole batch's evaluation and scores, and which rows carried a gradient."""
        results, scores, upstreams = zip(*self._parts, strict=True)
        logps, entropies, _ = zip(*scores, strict=True)
        loss = torch.stack([result.loss for result in results]).sum()
        names = dict.fromkeys(name for result in results for name in result.metrics)
        metrics = {
            name: torch.cat([result.metrics[name] for result in results if name in result.metrics])
            for name in names
        }
        entropy = None if entropies[0] is None else torch.cat(entropies)
        active = torch.cat([upstream.active() for upstream in upstreams])
        return Evaluation(loss, metrics), Scores(torch.cat(logps), entropy), active
