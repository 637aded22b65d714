"""The head's public records."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from torch import Tensor

from policyhead import _checks
from policyhead._live import Live


@dataclass(frozen=True, eq=False)
class Head:
    """A language model's output layer.

    Logits are formed in this order: matmul, `bias`, `logit_scale`, `softcap`, temperature.

    Args:
        weight: `[V, H]`, as `torch.nn.Linear` stores it.
        bias: `[V]`.
        logit_scale: multiplies the logits.
        softcap: turns a logit `z` into `softcap * tanh(z / softcap)`.
        vocab_size: the real rows of a padded weight. The rest are never read and get a zero
            gradient.
    """

    weight: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    _compute: "Compute | None" = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        _checks.number("logit_scale", self.logit_scale, above=0)
        if self.softcap is not None:
            _checks.number("softcap", self.softcap, above=0)
        if self.vocab_size is not None:
            _checks.count("vocab_size", self.vocab_size)
        _checks.floats("head weight", self.weight)
        if self.bias is not None:
            _checks.floats("bias", self.bias)


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How to compute. Only `round_logits` changes a result by more than rounding.

    Args:
        backend: `"auto"` takes Triton where it can run and PyTorch elsewhere. `"triton"` raises
            where it cannot run.
        workspace_bytes: a bound on scratch memory, fp32 accumulators included and the returned
            gradients not. None leaves room for the fastest schedule.
        overwrite_logits: lets the backward of `token_logprobs` write its gradient over the logits.
        round_logits: rounds the matmul's result, bias included, to its operands' dtype, as a
            sampler with a 16-bit head does. That dtype must be bf16 or fp16.
    """

    backend: Literal["auto", "triton", "torch"] = "auto"
    workspace_bytes: int | None = None
    overwrite_logits: bool = False
    round_logits: bool = False

    def __post_init__(self) -> None:
        _checks.choice("backend", self.backend, ("auto", "triton", "torch"))
        if self.workspace_bytes is not None:
            _checks.count("workspace_bytes", self.workspace_bytes)
        _checks.flag("overwrite_logits", self.overwrite_logits)
        _checks.flag("round_logits", self.round_logits)


@dataclass(frozen=True, eq=False)
class LogProbs:
    """Per-token results in the shape of `targets`: fp32 (float64 for float64), 0 where masked.

    Attributes:
        logp: the target's log-probability.
        entropy: of the whole distribution, in nats; None unless asked for.
        aux_loss: from a patched mixture-of-experts model, its router loss, not yet weighted.
    """

    logp: Tensor
    entropy: Tensor | None = None
    _: KW_ONLY
    aux_loss: Tensor | None = None


def spread(live: Live, logp: Tensor, entropy: Tensor | None) -> LogProbs:
    return LogProbs(live.spread(logp), None if entropy is None else live.spread(entropy))


def checked_compute(compute: Compute | None) -> Compute:
    if compute is None:
        return Compute()
    _checks.instance("compute", compute, Compute)
    return compute


def with_default_compute(head: Head, compute: Compute | None) -> Head:
    """A head whose calls use `compute` unless they are given their own."""
    bound = replace(head)
    object.__setattr__(bound, "_compute", compute)
    return bound
