"""The head's public records."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from policyhead._head.softmax import RowOutputs
from policyhead._runtime import checks, collectives
from policyhead._runtime.live import LiveIndex

Adapter: TypeAlias = tuple[Tensor | Callable[[Tensor], Tensor], Tensor]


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
            gradient. With `group` it counts the rows of all ranks.
        group: the tensor-parallel ranks that each hold some of the weight's rows. They pass the
            same hidden states and tokens, compute the same loss, and all get the whole d hidden.
            The weight and the bias may then be DTensors, sharded on their first axis.
        vocab_start: with `group`, the id of this rank's first row. A DTensor knows its own.
        adapter: `(down, up)` of `[r, H]` and `[V, r]`, as in LoRA: the weight is then
            `weight + up @ down`, which is never formed. Put LoRA's scaling into either. For
            dropout, `down` may be a function from `[..., H]` to `[..., r]`.
    """

    weight: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    vocab_size: int | None = None
    group: "collectives.ProcessGroup | None" = None
    vocab_start: int = 0
    adapter: Adapter | None = None
    # What `patch(compute=...)` was given, for the calls on this head that bring none of their own.
    _compute: "Compute | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.number("logit_scale", self.logit_scale, above=0)
        if self.softcap is not None:
            checks.number("softcap", self.softcap, above=0)
        if self.vocab_size is not None:
            checks.count("vocab_size", self.vocab_size)
        if self.group is not None:
            collectives.check("group", self.group, local=False)
        if checks.count("vocab_start", self.vocab_start, at_least=0) and self.group is None:
            raise ValueError("vocab_start needs group, the ranks that hold the other rows")
        if self.vocab_start and checks.is_dtensor(self.weight):
            raise ValueError("a DTensor knows where its rows lie; leave out vocab_start")
        for name, tensor in (("head weight", self.weight), ("bias", self.bias)):
            declared = self.group is not None and checks.is_dtensor(tensor)
            if not declared and (tensor is not None or name != "bias"):
                checks.floats(name, tensor)
        if self.adapter is not None:
            if not (isinstance(self.adapter, tuple) and len(self.adapter) == 2):
                raise TypeError(
                    f"adapter must be a pair (down, up), got {type(self.adapter).__name__}"
                )
            if self.group is not None:
                raise ValueError("a head that is cut over a group cannot have an adapter")


@dataclass(frozen=True, eq=False)
class Teacher:
    """A second model at the student's positions. It gets no gradient.

    Args:
        hidden: `[..., H]`, one row for each of the student's. H may differ from the student's.
        head: its `[V, H]` weight or `Head`, with its own bias, scale, soft cap and padding. Its
            real vocabulary must be the student's.
    """

    hidden: Tensor
    head: Head | Tensor

    def __post_init__(self) -> None:
        checks.floats("the teacher's hidden", self.hidden)
        if not isinstance(self.head, Head):
            checks.floats("the teacher's head", self.head)


@dataclass(frozen=True, kw_only=True)
class Compute:
    """How to compute. Only `round_logits` and `tolerance` change a result by more than rounding.

    Args:
        backend: `"auto"` takes Triton where it can run and PyTorch elsewhere. `"triton"` raises
            where it cannot run. In a whole update, Triton also brings the tree's attention kernels
            and fuses the model's layers; `"torch"` does neither.
        workspace_bytes: a bound on scratch memory, fp32 accumulators included and the returned
            gradients not. None leaves room for the fastest schedule.
        overwrite_logits: lets the backward of `token_logprobs` write its gradient over the logits.
        round_logits: rounds the matmul's result, bias included, to its operands' dtype, as a
            sampler with a 16-bit head does. That dtype must be bf16 or fp16.
        tolerance: lets the backward matmuls leave out the lightest part of the vocabulary, up to
            this share of each chunk's gradient (its absolute sum over the logits). Those rows of
            the weight get no gradient from that chunk. Log-probabilities and the loss stay exact.
    """

    backend: Literal["auto", "triton", "torch"] = "auto"
    workspace_bytes: int | None = None
    overwrite_logits: bool = False
    round_logits: bool = False
    tolerance: float = 0.0
    _lean: bool = field(default=False, repr=False)  # see `lean_compute`

    def __post_init__(self) -> None:
        checks.choice("backend", self.backend, ("auto", "triton", "torch"))
        if self.workspace_bytes is not None:
            checks.count("workspace_bytes", self.workspace_bytes)
        checks.flag("overwrite_logits", self.overwrite_logits)
        checks.flag("round_logits", self.round_logits)
        checks.number("tolerance", self.tolerance, at_least=0, at_most=0.5)


@dataclass(frozen=True, eq=False)
class LogProbs:
    """Per-token results in the shape of `targets`: fp32 (float64 for float64), 0 where masked.

    Attributes:
        logp: the target's log-probability.
        entropy: of the whole distribution, in nats; None unless asked for.
        extra_logp: `[..., M]`, at `extra_ids`, normalised as `logp` is; 0 at an id of -1.
        dropped_share: with `Compute(tolerance=...)`, a scalar: the largest share of a chunk's
            gradient that was left out. Read it after the backward, which may raise it.
        aux_loss: from a patched mixture-of-experts model, its router loss, not yet weighted.
        divergence: from a teacher, if the objective has one.
    """

    logp: Tensor
    entropy: Tensor | None = None
    extra_logp: Tensor | None = None
    _: KW_ONLY
    dropped_share: Tensor | None = None
    aux_loss: Tensor | None = None
    divergence: Tensor | None = None
    _unrestricted: bool = field(default=False, repr=False)  # known to have had no support


class TopK(NamedTuple):
    """`[..., K]` each, the most likely first. Where masked or banned, they are -1 and -inf."""

    ids: Tensor
    logp: Tensor


def as_logprobs(
    live: LiveIndex, outputs: RowOutputs, has_support: bool, dropped_share: Tensor | None
) -> LogProbs:
    logp, entropy, extra_logp, divergence = outputs.map(live.scatter)
    return LogProbs(
        logp, entropy, extra_logp, divergence=divergence, dropped_share=dropped_share,
        _unrestricted=not has_support,
    )  # fmt: skip


_DEFAULT = Compute()


def checked_compute(compute: Compute | None) -> Compute:
    if compute is None:
        return _DEFAULT
    checks.instance("compute", compute, Compute)
    return compute


def lean_compute(head: Head) -> Compute:
    """The head's settings, for a call that stands in for another trainer's chunked head.

    The default workspace is then no larger than that head's, so the step's peak does not rise.
    """
    return replace(checked_compute(head._compute), _lean=True)
