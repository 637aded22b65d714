"""`linear_logprobs`: log-probabilities from hidden states, without the logits."""

from typing import Any

import torch
from torch import Tensor

from policyhead import _checks
from policyhead._eager import eager
from policyhead._first_order import first_order
from policyhead._head import softmax, two_pass
from policyhead._head.backend import working_on
from policyhead._head.job import Call, Job, Operands
from policyhead._head.records import Compute, Head, LogProbs, spread
from policyhead._live import Census
from policyhead._operands import Sums


class Score(torch.autograd.Function):
    """The live rows' logp and entropy."""

    @staticmethod
    def forward(
        ctx: Any, job: Job, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        with working_on(hidden.device):
            sums, odds, jacobian = two_pass.forward(Operands(job, hidden, weight, bias))
            ctx.job, ctx.spent = job, False
            ctx.set_materialize_grads(False)
            ctx.save_for_backward(hidden, weight, bias, odds, jacobian, *sums)
            return softmax.scores(sums, job.entropy)

    @staticmethod
    @first_order
    def backward(
        ctx: Any, logp_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, odds, jacobian, *vectors = ctx.saved_tensors
        sums = Sums(*vectors)
        with working_on(hidden.device):
            operands = Operands(ctx.job, hidden, weight, bias)
            if odds is not None:
                odds = odds.data  # we restore what we overwrite, so autograd need not object
                if ctx.spent:
                    two_pass.refill(operands, odds)
            ctx.spent = True
            upstream = softmax.Upstream.of(logp_grad, entropy_grad, sums)
            saved = two_pass.Saved(sums, odds, jacobian)
            return None, *two_pass.backward(operands, saved, upstream)


@eager
def linear_logprobs(
    hidden: Tensor,
    head: Head | Tensor,
    targets: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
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
        compute: backend and memory settings.

    Example:
        >>> hidden, weight = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0], [0.0, 0.0]])
        >>> linear_logprobs(hidden, weight, torch.tensor([0])).logp
        tensor([-0.3133])
    """
    _checks.flag("entropy", entropy)
    call = Call(hidden, head, targets, compute)
    census = Census.of(targets, mask)
    call.check_values(census, temperature)
    live = census.finish()
    return spread(live, *Score.apply(call.job(live, temperature, entropy), *call.inputs))
