"""TRL's own `_compute_loss` as an `Objective`, so that any group of rollouts can be its batch.

TRL's loss is called with log-probabilities that we hand it, and only its gradient is kept. Its
normaliser belongs to a micro-batch, though: a constant, the batch's rows, or its live tokens. So
each rollout's gradient is rescaled from the batch that it is in now to the micro-batch that TRL had
put it in. Which normaliser TRL uses is not read from its config. It is measured on a made-up step,
and if none of the three reproduces TRL's gradient, the step is not regrouped.
"""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from policyhead._loss.objective import Objective, Tokens
from policyhead._packing.packs import integers
from policyhead._runtime.operands import upload
from policyhead._update.rollouts import Rollouts

Inputs = dict[str, Any]  # one of TRL's micro-batches
SCORER = "_get_per_token_logps_and_entropies"

# The entries of a micro-batch that say which tokens there are, and those that only the loss reads.
_TOKENS = {
    "prompt_ids",
    "prompt_mask",
    "completion_ids",
    "completion_mask",
    "tool_mask",
    "sampling_mask",
}
_PER_TOKEN = {"old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"}
_PER_ROLLOUT_OR_TOKEN = {"advantages", "old_logps", "importance_sampling_ratio"}
_PER_GENERATION = "num_items_in_batch"
_NORMALISERS = ("constant", "rows", "tokens")
# What adaptive entropy changes in every call of the loss.
_STATE = ("entropy_coef", "_last_world_entropy", "_entropy_window_stats")


class Irregular(ValueError):
    """A step cannot be regrouped with the same update."""


@contextlib.contextmanager
def replaced(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def scorer_result(trainer: Any, logp: Tensor, entropy: Tensor | None) -> tuple[Any, ...]:
    """Newer releases return the router's loss as well."""
    parameters = inspect.signature(getattr(type(trainer), SCORER)).parameters
    return (logp, entropy, None) if "compute_aux_loss" in parameters else (logp, entropy)


def loss_given(trainer: Any, inputs: Inputs, logp: Tensor, entropy: Tensor) -> Tensor:
    """TRL's loss, with its logs and all that it exchanges between ranks, but no model."""
    result = scorer_result(trainer, logp, entropy)
    with replaced(trainer, **{SCORER: lambda *_, **__: result}):
        return type(trainer)._compute_loss(trainer, None, inputs)


def _gradients(trainer: Any, inputs: Inputs, scores: Tensor) -> Tensor:
    """`[2, rows, tokens]`, for logp and entropy. It logs nothing and waits for no other rank."""
    alone = types.SimpleNamespace(
        num_processes=trainer.accelerator.num_processes,
        device=scores.device,
        sync_gradients=False,
        **dict.fromkeys(("gather", "gather_for_metrics", "reduce"), lambda x, *_, **__: x),
    )
    unread = collections.defaultdict[str, Any](lambda: collections.defaultdict(list))
    state = {name: vars(trainer)[name] for name in _STATE if name in vars(trainer)}
    if "_entropy_window_stats" in state:
        state["_entropy_window_stats"] = None  # it lies on the GPU
    with replaced(trainer, accelerator=alone, _metrics=unread, **state), torch.enable_grad():
        scores = scores.detach().requires_grad_()
        return torch.autograd.grad(loss_given(trainer, inputs, *scores), scores)[0]


def live_tokens(inputs: Inputs) -> Tensor:
    return (inputs["completion_mask"] * inputs.get("tool_mask", 1)) != 0


def _loss_columns(inputs: Inputs) -> dict[str, Tensor]:
    """All that the loss needs of a micro-batch, with one value for each of its tokens."""
    live = live_tokens(inputs)
    columns = {name: x for name, x in inputs.items() if name not in _TOKENS}
    columns |= {"rows": torch.tensor(len(live)), "tokens": live.sum()}
    return {
        name: (x[:, None] if x.dim() == 1 else x).expand(live.shape) for name, x in columns.items()
    }


def rollouts_of(
    micro_batches: Sequence[Inputs], with_loss: bool = True
) -> tuple[Rollouts, list[Tensor]]:
    """Their rows without the padding, and for each a mask of the completion tokens kept."""
    fields, extras = (collections.defaultdict[str, list[Tensor]](list) for _ in range(2))
    kept_masks = []
    for inputs in micro_batches:
        kept = inputs["completion_mask"] != 0
        kept_masks.append(kept)
        own = {"completion_ids": inputs["completion_ids"], "mask": live_tokens(inputs)}
        if inputs.get("sampling_mask") is not None:
            own["support"] = inputs["sampling_mask"]
        columns = _loss_columns(inputs) if with_loss else {}
        if with_loss:
            own["advantages"] = columns["advantages"]
        prompts = inputs["prompt_mask"] != 0
        fields["prompt_ids"] += inputs["prompt_ids"][prompts].split(prompts.sum(1).tolist())
        for target, source in (fields, own), (extras, columns):
            for name, values in source.items():
                target[name] += values[kept].split(kept.sum(1).tolist())
    return Rollouts(**fields, extras=extras), kept_masks


class TrlLoss:
    """The objective's function. Raises Irregular if the step's loss cannot be regrouped."""

    def __init__(self, trainer: Any, sample: Inputs) -> None:
        known = _TOKENS | _PER_TOKEN | _PER_ROLLOUT_OR_TOKEN | {_PER_GENERATION}
        if unknown := sorted(sample.keys() - known):
            raise Irregular(f"its batches have {', '.join(unknown)}")
        self.trainer = trainer
        # A subclass's advantages, or vLLM's correction, may be per token. The rest say by name.
        self._axes = {name: x.dim() for name, x in sample.items() if name not in _TOKENS}
        self._per_rollout = {name for name, axes in self._axes.items() if axes == 1}
        if "sequence" in getattr(trainer, "vllm_importance_sampling_mode", ""):
            self._per_rollout |= self._axes.keys() & {"importance_sampling_ratio"}
        self._measure(has_tools="tool_mask" in sample)

    def _made_up_step(self, has_tools: bool) -> tuple[list[Inputs], list[Tensor]]:
        """Two micro-batches of unlike sizes, the same on every rank, and their scores."""
        generator = torch.Generator().manual_seed(0)
        batches, scores = [], []
        for lengths in [2, 3, 1], [5, 0, 4, 6, 3]:
            mask = torch.arange(max(lengths), device="cpu") < integers(lengths)[:, None]
            options: Inputs = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
            uniform = functools.partial(torch.rand, mask.shape, **options)
            logp, entropy, ones = -1 - uniform(), 1 + uniform(), torch.ones_like(mask).long()
            inputs = {"prompt_ids": ones, "prompt_mask": ones, "completion_ids": ones}
            inputs["completion_mask"] = mask.long()
            if has_tools:
                inputs["tool_mask"] = (uniform() < 0.8).long()
            # Near enough to on-policy that no clip or mask hides a token.
            typical = dict.fromkeys(_PER_TOKEN, logp) | {"old_logps": (logp * mask).sum(1, True)}
            for name in self._axes:
                values = typical.get(name, float(name != "advantages")) + (uniform() - 0.5) / 10
                inputs[name] = self._shaped(name, values)
            inputs["advantages"][0] = 0  # to see whether such a rollout, a tie, has a gradient
            batches.append(inputs)
            scores.append(torch.stack([logp, entropy]))
        if _PER_GENERATION in self._axes:
            batches[1][_PER_GENERATION] = batches[0][_PER_GENERATION]
        return batches, scores

    def _shaped(self, name: str, values: Tensor) -> Tensor:
        """From one value for each token to the shape that TRL gave."""
        if name == _PER_GENERATION:
            return values[0, 0]
        if name in self._per_rollout:
            return values[:, 0] if self._axes[name] == 1 else values[:, :1]
        return values

    def _measure(self, has_tools: bool) -> None:
        batches, scores = self._made_up_step(has_tools)
        masks = [live_tokens(inputs) for inputs in batches]

        def flat(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([x[..., live] for x, live in zip(tensors, masks, strict=True)], -1)

        columns = [_loss_columns(inputs) for inputs in batches]
        extras = {name: flat([x[name] for x in columns]) for name in columns[0]}
        lengths = torch.cat([live.sum(1) for live in masks])
        try:
            expected = flat(
                [_gradients(self.trainer, *x) for x in zip(batches, scores, strict=True)]
            )
            found, factors = self._regrouped(flat(scores), extras, lengths[lengths > 0].tolist())
        except Exception as error:
            raise Irregular(f"its loss does not run on a made-up batch ({error!r})") from error
        self.normalisers = []
        for ours, theirs in zip(found, expected, strict=True):
            errors = {
                name: (ours * factor - theirs).abs().max() for name, factor in factors.items()
            }
            fitting = (name for name, error in errors.items() if error <= 1e-5 * theirs.abs().max())
            self.normalisers.append(next(fitting, ""))
        if not all(self.normalisers):
            raise Irregular("a rollout's loss depends on the others in its micro-batch")
        self.needs_entropy = bool(expected[1].any())
        self.zero_at_ties = not expected[:, extras["advantages"] == 0].any()

    def _regrouped(
        self, scores: Tensor, extras: dict[str, Tensor], lengths: list[int]
    ) -> tuple[Tensor, dict[str, Tensor | int]]:
        """TRL's gradient for these rollouts' live tokens as one batch, and each possible factor."""

        def padded(values: Tensor) -> Tensor:
            return pad_sequence(list(values.split(lengths)), batch_first=True)

        mask = padded(torch.ones_like(extras["rows"]))
        inputs = {name: self._shaped(name, padded(extras[name])) for name in self._axes}
        inputs |= dict.fromkeys(
            ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask
        )
        found = _gradients(self.trainer, inputs, padded(scores.T).permute(2, 0, 1))
        factors = 1, len(lengths) / extras["rows"], sum(lengths) / extras["tokens"]
        return found[:, mask != 0], dict(zip(_NORMALISERS, factors, strict=True))

    def __call__(self, tokens: Tokens) -> Tensor:
        """Terms whose gradient is TRL's. Their values mean nothing."""
        logp, entropy = (
            tokens.logp,
            tokens.logp.detach() if tokens.entropy is None else tokens.entropy,
        )
        if not (len(logp) and logp.requires_grad):
            return 0 * logp
        # On the host, where TRL's many small operations and reads cost one wait in all.
        given = {"scores": torch.stack([logp, entropy], 1).detach(), **tokens.extras}
        given["rollout"] = tokens._sequences_for(logp).ids
        given = {name: x.cpu() for name, x in given.items()}
        grads = torch.empty_like(given["scores"])
        # Each generation batch has a token count of its own.
        generations = given.get(_PER_GENERATION, given["rows"] * 0)
        for generation in generations.unique():
            extras = {name: x[generations == generation] for name, x in given.items()}
            lengths = extras["rollout"].unique_consecutive(return_counts=True)[1].tolist()
            found, factors = self._regrouped(extras.pop("scores").T, extras, lengths)
            scaled = [x * factors[name] for x, name in zip(found, self.normalisers, strict=True)]
            grads[generations == generation] = torch.stack(scaled, 1).to(grads.dtype)
        d_logp, d_entropy = upload(grads, logp.device).T
        return d_logp * logp + d_entropy * entropy if self.needs_entropy else d_logp * logp

    def objective(self) -> Objective:
        promises = {"needs_entropy": self.needs_entropy, "zero_at_ties": self.zero_at_ties}
        return Objective(self, reduction="sum", scope="sequence", **promises)
