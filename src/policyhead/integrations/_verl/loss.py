"""verl's loss as an `Objective`. Its formula is never copied: only its gradient is taken.

verl divides by counts of the whole mini-batch, so most of its losses are sums over rows, and any
rows can be their batch. Such a loss is called in each pass, as a `RowLoss`. Any other loss must see
verl's own micro-batches, so it is called on the results of a scoring, and `given_gradients` then
carries its gradient into the passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.trainer.ppo import core_algos
from verl.utils import tensordict_utils
from verl.workers.utils.losses import ppo_loss

from policyhead._loss.objective import Objective, Tokens
from policyhead._runtime import checks
from policyhead._update.rollouts import Rollouts
from policyhead.integrations._verl.batches import MicroBatch, rollouts_of, setting

# The plug-in's own loss modes that follow their objective's scope, and how each makes it from the
# actor's config.
OBJECTIVES: dict[object, Callable[[Any], Objective]] = {}
# verl's loss modes that are sums over rows, and whether a row with no advantage has no gradient.
_ZERO_AT_TIES = {"dro": False} | dict.fromkeys(
    ("vanilla", "gspo", "sapo", "cispo", "gpg", "dppo_tv", "dppo_kl", "bypass_mode"), True
)
_FIELDS = ("old_log_probs", "advantages", "rollout_is_weights", "ref_log_prob")
_COUNTS = ("dp_size", "batch_num_tokens", "global_batch_size")


def actor_of(function: object) -> Any:
    """The actor's config if this is verl's `ppo_loss`, which reads only responses. Else None."""
    if isinstance(function, functools.partial) and function.func is ppo_loss:
        return function.keywords.get("config")
    return None


def _zero_at_ties(actor: Any) -> bool | None:
    """Of the policy's term. None if that is not known to be a sum over rows."""
    mode = actor.policy_loss.get("loss_mode", "vanilla")
    function = core_algos.get_policy_loss_fn(mode)
    if function in OBJECTIVES:
        objective = OBJECTIVES[function](actor)
        return None if objective.scope == "batch" else objective.zero_at_ties
    if getattr(function, "__module__", None) != core_algos.__name__:  # a user's, under verl's name
        return None
    correction = mode == "bypass_mode" and actor.policy_loss.get("rollout_correction")
    if correction and correction.get("rollout_is_batch_normalize"):
        return None
    return _ZERO_AT_TIES.get(mode)


class RowLoss:
    """The function of an objective that calls verl's `ppo_loss` on the rows that it is given."""

    def __init__(self, function: Any, data: TensorDict, zero_at_ties: bool) -> None:
        self._function, actor = function, actor_of(function)
        self._fields = [name for name in _FIELDS if name in data]
        self._counts = {name: setting(data, name) for name in _COUNTS}
        self._needs_entropy = bool(setting(data, "calculate_entropy") and actor.entropy_coeff)
        penalises = self._needs_entropy or (actor.use_kl_loss and actor.kl_loss_coef)
        self._zero_at_ties = zero_at_ties and not penalises
        # This mode divides by the padded width, so each row must keep that of its micro-batch.
        self._reads_width = (
            actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None
        )

    @classmethod
    def of(cls, function: Any, data: TensorDict) -> "RowLoss | None":
        """None unless the loss is a sum over rows, whichever micro-batches those are in."""
        if (actor := actor_of(function)) is None or (zero_at_ties := _zero_at_ties(actor)) is None:
            return None
        if setting(data, "global_batch_size") is None:  # verl then counts each micro-batch's rows
            return None
        return cls(function, data, zero_at_ties)

    def rollouts(self, batches: Sequence[MicroBatch]) -> Rollouts:
        """All that the loss reads rides in one extra, which takes one copy to the device."""
        masks, advantages, columns = list[Tensor](), list[Tensor](), list[Tensor]()
        for batch in batches:
            fields = {name: batch.along_responses(name) for name in self._fields}
            dtype = checks.accum_dtype(*(x.dtype for x in fields.values()))
            width = torch.full_like(fields["advantages"], batch.width(), dtype=dtype)
            columns += batch.by_row(
                torch.stack([*(x.to(dtype) for x in fields.values()), width], 1)
            )
            masks += batch.by_row(batch.along_responses("response_mask") != 0)
            # Only ties are told by these. A NaN must reach the gradient, for verl to skip the step.
            advantages += batch.by_row(fields["advantages"] != 0)
        extras = {" ".join(self._fields): columns}  # so that ranks with other fields are refused
        return rollouts_of(batches, mask=masks, advantages=advantages, extras=extras)

    def _loss(self, scores: Tensor, columns: Tensor, lengths: list[int], width: int) -> Tensor:
        """verl's, for these rows' live tokens as responses of this width to prompts of 1 token."""

        def padded(values: Tensor, width: int) -> Tensor:
            rows = pad_sequence(list(values.split(lengths)), batch_first=True)
            return F.pad(rows.movedim(2, 0), (0, width - rows.shape[1]))

        *fields, widths = padded(columns, width)
        # verl reads only lengths from these, row by row. On the host, that waits for no device.
        ones = torch.ones(len(lengths), 1 + width, dtype=torch.bool, device="cpu")
        layout = {"prompts": ones[:, :1], "responses": ones[:, 1:], "attention_mask": ones}
        given = dict(zip(self._fields, fields, strict=True)) | {"response_mask": widths != 0}
        data = TensorDict(layout | given, batch_size=[len(lengths)])
        tensordict_utils.assign_non_tensor(data, **self._counts)
        names = ["log_probs", "entropy"][: scores.shape[1]]
        output = dict(zip(names, padded(scores, 1 + width).flatten(1), strict=True))
        return self._function(model_output=output, data=data, dp_group=None)[0]

    def __call__(self, tokens: Tokens) -> Tensor:
        """Terms whose gradient is verl's. Their values mean nothing."""
        if not (len(tokens.logp) and tokens.logp.requires_grad):
            return 0 * tokens.logp
        scores, (columns,) = _scores(tokens, self._needs_entropy), tokens.extras.values()
        leaves, rows = scores.detach().requires_grad_(), tokens._sequences_for(scores).ids
        parts: list[tuple[Tensor | slice, int]] = [(slice(None), 0)]
        if self._reads_width:
            parts = [(columns[:, -1] == x, int(x)) for x in columns[:, -1].unique().tolist()]
        losses = []
        for part, width in parts:
            lengths = rows[part].unique_consecutive(return_counts=True)[1].tolist()  # a host sync
            losses.append(self._loss(leaves[part], columns[part], lengths, width or max(lengths)))
        (grads,) = torch.autograd.grad(losses, leaves)
        return (grads * scores).sum(1)

    def objective(self) -> Objective:
        return Objective(
            self,
            reduction="sum",
            scope="sequence",
            needs_entropy=self._needs_entropy,
            zero_at_ties=self._zero_at_ties,
        )


def _scores(tokens: Tokens, with_entropy: bool) -> Tensor:
    """`[n, 1]`, or with the entropy `[n, 2]`."""
    if with_entropy and tokens.entropy is not None:
        return torch.stack([tokens.logp, tokens.entropy], 1)
    return tokens.logp[:, None]


def given_gradients(
    batches: Sequence[MicroBatch], scores: Sequence[dict[str, Tensor]]
) -> tuple[Rollouts, Objective]:
    """A step in which the scores get the gradients that these leaves hold.

    A token that got none is masked, so a row that got none does not run at all.
    """
    rows, with_entropy = list[Tensor](), "entropy" in scores[0]
    for batch, own in zip(batches, scores, strict=True):
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in own.values()]
        rows += batch.by_row(torch.stack(grads, 1).cpu())
    masks = [(row != 0).any(1) for row in rows]

    def terms(tokens: Tokens) -> Tensor:
        return (tokens.extras["gradients"] * _scores(tokens, with_entropy)).sum(1)

    return rollouts_of(batches, mask=masks, extras={"gradients": rows}), Objective(
        terms, reduction="sum", scope="token", needs_entropy=with_entropy, needs_advantages=False
    )
