"""TRL's own `_compute_loss` as an `Objective`, so that any group of rollouts can be its batch.

TRL's loss is called with log-probabilities that we hand it, and only its gradient is kept. Its
normaliser belongs to a micro-batch, though: a constant, the batch's rows, or its live tokens. So
each rollout's gradient is rescaled from the batch that it is in now to the micro-batch that TRL had
put it in. Which normaliser TRL uses is not read from its config. It is measured on a made-up step,
and if none of them reproduces TRL's gradient, the step is not regrouped. The result is kept
until a setting of the trainer changes.

`top_entropy_quantile` keeps a token by the entropies of its whole micro-batch. With it, the
objective has batch scope, so it sees all the step's entropies at once and can choose as TRL would.
A router loss is no function of the scores. Here we measure only its weight; see `router.py`.
"""

import collections
import functools
import inspect
import numbers
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from policyhead._loss.objective import Objective, Tokens
from policyhead._packing.packs import integers
from policyhead._runtime import checks, undo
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
_BEHAVIOUR = {"old_per_token_logps", "sampling_per_token_logps", "old_logps"}  # set the ratios
# What adaptive entropy changes in every call of the loss.
_STATE = ("entropy_coef", "_last_world_entropy", "_entropy_window_stats")


class Irregular(ValueError):
    """A step cannot be regrouped with the same update."""


@functools.lru_cache(8)
def _returns_router_loss(scorer: Any) -> bool:
    return "compute_aux_loss" in inspect.signature(scorer).parameters


def scorer_result(
    trainer: Any, logp: Tensor, entropy: Tensor | None, router_loss: Tensor | None = None
) -> tuple[Any, ...]:
    """Newer releases return the router's loss as well."""
    is_newer = _returns_router_loss(getattr(type(trainer), SCORER))
    return (logp, entropy, router_loss) if is_newer else (logp, entropy)


def loss_given(
    trainer: Any, inputs: Inputs, logp: Tensor, entropy: Tensor, router_loss: Tensor | None
) -> Tensor:
    """TRL's loss, with its logs and all that it exchanges between ranks, but no model."""
    result = scorer_result(trainer, logp, entropy, router_loss)
    with undo.block():
        undo.replace(trainer, **{SCORER: lambda *_, **__: result})
        return type(trainer)._compute_loss(trainer, None, inputs)


def _keep_to_itself(trainer: Any) -> None:
    """Until the block ends, the trainer is on the host, logs nothing and waits for no rank."""
    exchanges = "gather", "gather_for_metrics", "pad_across_processes", "reduce"
    alone = types.SimpleNamespace(
        num_processes=trainer.accelerator.num_processes,
        device=torch.device("cpu"),
        sync_gradients=False,
        **dict.fromkeys(exchanges, lambda x, *_, **__: x),
    )
    unread = collections.defaultdict[str, Any](lambda: collections.defaultdict(list))
    state = {name: vars(trainer)[name] for name in _STATE if name in vars(trainer)}
    if "_entropy_window_stats" in state:
        state["_entropy_window_stats"] = None  # it lies on the GPU
    undo.replace(trainer, accelerator=alone, _metrics=unread, **state)


def _gradients(
    trainer: Any, inputs: Inputs, scores: Tensor, router_loss: float = 1.0
) -> tuple[Tensor, float]:
    """`[rows, tokens, 2]` for logp and entropy, and the one for the router loss."""
    with undo.block(), torch.enable_grad():
        _keep_to_itself(trainer)
        given = *scores.unbind(-1), scores.new_tensor(router_loss)
        leaves = [x.detach().contiguous().requires_grad_() for x in given]
        loss = loss_given(trainer, inputs, *leaves)
        *of_scores, of_router = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return torch.stack(of_scores, -1), float(of_router)


def has_quantile(trainer: Any) -> bool:
    return getattr(trainer, "top_entropy_quantile", 1) < 1


def _chosen_by_entropy(trainer: Any, entropy: Tensor, steps: Tensor, ranks: Tensor) -> Tensor:
    """`[n, 2]`: whether the quantile keeps each token, and how many it keeps of its micro-batch.

    TRL takes it over the micro-batches that all ranks have in the same micro-step.
    """
    chosen, counts = torch.zeros_like(entropy), torch.zeros_like(entropy)
    with undo.block():
        _keep_to_itself(trainer)
        for step in steps.unique():
            own = (steps == step).nonzero()[:, 0]
            row, level = entropy[own][None], 1 - trainer.top_entropy_quantile
            chosen[own] = trainer.get_high_entropy_mask(row, torch.ones_like(row), level)[0].to(row)
            counts[own] = torch.bincount(ranks[own], chosen[own]).to(row)[ranks[own]]
    return torch.stack([chosen, counts], 1)


def live_tokens(inputs: Inputs) -> Tensor:
    return (inputs["completion_mask"] * inputs.get("tool_mask", 1)) != 0


def has_gaps(inputs: Inputs) -> bool:
    """Whether a row's masks hide a token between two others, whose positions TRL would keep."""
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1) != 0
    starts = mask & ~torch.nn.functional.pad(mask, (1, -1))
    follows_prompt = mask[:, inputs["prompt_mask"].shape[1] - 1]
    return bool((starts.sum(1) > 1).any() or not follows_prompt.all())


def with_zero_logps(inputs: Inputs, rows: Tensor) -> Inputs:
    """The micro-batch with every model's log-probabilities set to 0 in these rows."""
    names = inputs.keys() & (_PER_TOKEN | _BEHAVIOUR)
    return inputs | {name: inputs[name].index_fill(0, rows, 0) for name in names}


def on_policy(inputs: Inputs, logp: Tensor) -> Inputs:
    """RLOO's micro-batch with these scores as its old ones, so that every ratio is exactly 1."""
    return inputs | {"old_logps": (logp.detach() * inputs["completion_mask"]).sum(1)}


def _column_names(inputs: Inputs) -> list[str]:
    return [*sorted(inputs.keys() - _TOKENS), "rows", "tokens", "micro-step", "rank"]


def _loss_columns(inputs: Inputs, step: int, rank: int = 0) -> Tensor:
    """All that the loss needs of a micro-batch, as `[rows, tokens, column]`.

    It is one tensor so that it takes one copy to the device, and one back for each chunk.
    """
    live = live_tokens(inputs)
    counts = integers([len(live), step, rank])
    given = inputs | dict(zip(("rows", "micro-step", "rank"), counts, strict=True))
    given["tokens"] = live.sum()
    columns = [given[name] for name in _column_names(inputs)]
    dtype = checks.accum_dtype(*(x.dtype for x in columns))
    return torch.stack(
        [(x[:, None] if x.dim() == 1 else x).to(dtype).expand(live.shape) for x in columns], -1
    )


def _unpadded(padded: dict[str, Tensor], kept: Tensor) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """Each tensor's rows, with only the tokens that are kept."""
    places, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1).tolist()
    for name, values in padded.items():
        yield name, values.flatten(0, 1).index_select(0, places).split(lengths)


def rollouts_of(
    micro_batches: Sequence[Inputs], with_loss: bool = True, rank: int = 0
) -> tuple[Rollouts, list[Tensor]]:
    """Their rows without the padding, and for each a mask of the completion tokens kept."""
    fields = collections.defaultdict[str, list[Tensor]](list)
    kept_masks, extra_names = [], set()
    for step, inputs in enumerate(micro_batches):
        kept_masks.append(inputs["completion_mask"] != 0)
        own = {"completion_ids": inputs["completion_ids"], "mask": live_tokens(inputs)}
        if inputs.get("sampling_mask") is not None:
            own["support"] = inputs["sampling_mask"]
        if with_loss:
            names, columns = _column_names(inputs), _loss_columns(inputs, step, rank)
            # Named after its columns, so that batches or ranks with other columns are refused.
            extra_names.add(" ".join(names))
            own |= {" ".join(names): columns, "advantages": columns[..., names.index("advantages")]}
        prompts = _unpadded({"prompt_ids": inputs["prompt_ids"]}, inputs["prompt_mask"] != 0)
        for name, rows in (*prompts, *_unpadded(own, kept_masks[-1])):
            fields[name] += rows
    extras = {name: fields.pop(name) for name in extra_names}
    return Rollouts(**fields, extras=extras, temperature=None), kept_masks


class _Findings(NamedTuple):
    """What the made-up step shows of the loss."""

    normalisers: list[str]  # of its gradients for logp and for the entropy
    needs_entropy: bool
    zero_at_ties: bool
    router_weight: float  # of one micro-batch's router loss


def _settings(trainer: Any) -> list[object]:
    """What the findings may rest on. A callback can change any of it between two steps."""
    loss = type(trainer)._compute_loss
    # By `getattr`, since a subclass may schedule the KL's weight with a property.
    read = {name: getattr(trainer, name, None) for name in inspect.unwrap(loss).__code__.co_names}
    # The loss's helpers may read any public attribute. The private ones hold running totals.
    public = [(name, x) for name, x in vars(trainer).items() if not name.startswith("_")]
    plain = {
        (name, x)
        for name, x in (*read.items(), *public, *vars(trainer.args).items())
        if isinstance(x, float | int | str | numbers.Real)
    }
    # A loss that reads the step's number, or a tensor, may change in every step.
    drifts = "state" in read or any(isinstance(x, Tensor) for x in read.values())
    return [loss, plain, trainer.state.global_step if drifts else None]


# For each kind of batch, the last findings and the settings that they were made under.
Known = dict[object, tuple[object, _Findings]]


class TrlLoss:
    """Makes the objective. Raises Irregular if the step's loss cannot be regrouped."""

    def __init__(self, trainer: Any, sample: Inputs, known: Known) -> None:
        expected = _TOKENS | _PER_TOKEN | _PER_ROLLOUT_OR_TOKEN | {_PER_GENERATION}
        if unknown := sorted(sample.keys() - expected):
            raise Irregular(f"its batches have {', '.join(unknown)}")
        self.trainer = trainer
        # A subclass's advantages, or vLLM's correction, may be per token. The rest say by name.
        self._axes = {name: x.dim() for name, x in sample.items() if name not in _TOKENS}
        self._per_rollout = {name for name, axes in self._axes.items() if axes == 1}
        if "sequence" in getattr(trainer, "vllm_importance_sampling_mode", ""):
            self._per_rollout |= self._axes.keys() & {"importance_sampling_ratio"}
        self._has_quantile = has_quantile(trainer)
        names = [*_column_names(sample), "chosen", "chosen tokens"]  # see `_choice`
        self._places = {name: place for place, name in enumerate(names)}
        settings = _settings(trainer)
        kind = *self._axes.items(), "tool_mask" in sample
        if kind not in known or known[kind][0] != settings:
            known[kind] = settings, self._measure(has_tools="tool_mask" in sample)
        self._findings = known[kind][1]

    def _made_up_step(self, has_tools: bool) -> tuple[list[Inputs], list[Tensor]]:
        """Two micro-batches of unlike sizes, the same on every rank, and their scores."""
        generator = torch.Generator().manual_seed(0)
        batches, scores = [], []
        for number, lengths in enumerate(([2, 3, 1], [5, 0, 4, 6, 3])):
            mask = torch.arange(max(lengths), device="cpu") < integers(lengths)[:, None]
            options: Inputs = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
            uniform = functools.partial(torch.rand, mask.shape, **options)
            logp, entropy, ones = -1 - uniform(), 1 + uniform(), torch.ones_like(mask).long()
            # A quantile then keeps all of the first batch and a part of the second. So its counts
            # are never in the proportion of their tokens.
            entropy = entropy if number else torch.full_like(entropy, 1.5)
            inputs = {"prompt_ids": ones, "prompt_mask": ones, "completion_ids": ones}
            inputs["completion_mask"] = mask.long()
            if has_tools:
                inputs["tool_mask"] = (uniform() < 0.8).long()
            # Half the rows are exactly on-policy, so that even a narrow clip or mask leaves some.
            is_off_policy = (torch.arange(len(mask), device="cpu")[:, None] + number) % 2 == 0
            typical = dict.fromkeys(_PER_TOKEN, logp) | {"old_logps": (logp * mask).sum(1, True)}
            for name in self._axes:
                noise = (uniform() - 0.5) / 10 * (is_off_policy if name in _BEHAVIOUR else 1)
                values = typical.get(name, float(name != "advantages")) + noise
                inputs[name] = self._shaped(name, values)
            inputs["advantages"][0] = 0  # to see whether such a rollout, a tie, has a gradient
            batches.append(inputs)
            scores.append(torch.stack([logp, entropy], -1))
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

    def _measure(self, has_tools: bool) -> _Findings:
        batches, scores = self._made_up_step(has_tools)
        masks = [live_tokens(inputs) for inputs in batches]

        def flat(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat([x[live] for x, live in zip(tensors, masks, strict=True)])

        columns = flat(_loss_columns(inputs, step) for step, inputs in enumerate(batches))
        lengths = torch.cat([live.sum(1) for live in masks])
        try:
            own = [_gradients(self.trainer, *x) for x in zip(batches, scores, (2, 3), strict=True)]
            if self._has_quantile:
                columns = torch.cat([columns, self._choice(flat(scores)[:, 1], columns)], 1)
            found, factors = self._regrouped(flat(scores), columns, lengths[lengths > 0].tolist())
        except Exception as error:
            raise Irregular(f"its loss does not run on a made-up batch ({error!r})") from error
        expected, (weight, second_weight) = flat(x for x, _ in own), (x for _, x in own)
        if not expected[:, 0].any():  # which every normaliser would fit
            raise Irregular("its loss has no gradient on a made-up batch")
        normalisers = []
        for ours, theirs in zip(found.T, expected.T, strict=True):
            errors = {
                name: (ours * factor - theirs).abs().max() for name, factor in factors.items()
            }
            fitting = [name for name, error in errors.items() if error <= 1e-5 * theirs.abs().max()]
            if len(fitting) > 1 and theirs.any():
                raise Irregular("a made-up batch does not show how its loss is normalised")
            normalisers.append(next(iter(fitting), ""))
        if not all(normalisers) or weight != second_weight:
            raise Irregular("a rollout's loss depends on the others in its micro-batch")
        ties = columns[:, self._places["advantages"]] == 0
        return _Findings(normalisers, bool(expected[:, 1].any()), not expected[ties].any(), weight)

    def _choice(self, entropy: Tensor, columns: Tensor) -> Tensor:
        """The two last columns, which only a quantile has. It needs all the step's tokens."""
        steps, ranks = (columns[:, self._places[name]].long() for name in ("micro-step", "rank"))
        return _chosen_by_entropy(self.trainer, entropy, steps, ranks)

    def _regrouped(
        self, scores: Tensor, columns: Tensor, lengths: list[int], is_on_policy: bool = False
    ) -> tuple[Tensor, dict[str, Tensor | int]]:
        """TRL's gradient for these rollouts' live tokens as one batch, and each possible factor."""

        def padded(values: Tensor) -> Tensor:
            return pad_sequence(list(values.split(lengths)), batch_first=True)

        by_column = padded(columns).movedim(2, 0).contiguous()
        inputs = {name: self._shaped(name, by_column[self._places[name]]) for name in self._axes}
        mask = (by_column[self._places["rows"]] != 0).long()
        inputs |= dict.fromkeys(
            ["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask
        )
        if is_on_policy:
            inputs = on_policy(inputs, padded(scores[:, 0]))
        rows, tokens = (columns[:, self._places[name]] for name in ("rows", "tokens"))
        factors: dict[str, Tensor | int] = {
            "constant": 1, "rows": len(lengths) / rows, "tokens": sum(lengths) / tokens
        }  # fmt: skip
        with undo.block():
            if self._has_quantile:
                chosen = by_column[self._places["chosen"]] != 0
                undo.replace(self.trainer, get_high_entropy_mask=lambda *_, **__: chosen)
                # An entropy bonus is then a mean over the chosen tokens.
                counts = columns[:, self._places["chosen tokens"]]
                factors["chosen tokens"] = chosen.sum() / counts.clamp(min=1)
            found, _ = _gradients(self.trainer, inputs, padded(scores))
        unpadded = torch.cat([row[:length] for row, length in zip(found, lengths, strict=True)])
        return unpadded, factors

    def _rescaled(self, given: Tensor, is_on_policy: bool) -> Tensor:
        """`[n, 2]` gradients, from each token's two scores, its rollout and its columns."""
        scores, rollouts, columns = given[:, :2], given[:, 2], given[:, 3:]
        if _PER_GENERATION in self._places:
            # Each generation batch has a token count of its own, and TRL's loss takes only one.
            counts = columns[:, self._places[_PER_GENERATION]]
            if not (same := counts == counts[0]).all():
                grads = torch.empty_like(scores)
                for part in same, ~same:
                    grads[part] = self._rescaled(given[part], is_on_policy)
                return grads
        lengths = rollouts.unique_consecutive(return_counts=True)[1].tolist()
        found, factors = self._regrouped(scores, columns, lengths, is_on_policy)
        pairs = zip(found.T, self._findings.normalisers, strict=True)
        return torch.stack([grad * factors[name] for grad, name in pairs], 1)

    def _terms(self, is_on_policy: bool, tokens: Tokens) -> Tensor:
        """Terms whose gradient is TRL's. Their values mean nothing."""
        logp = tokens.logp
        if not (len(logp) and logp.requires_grad):
            return 0 * logp
        entropy = logp.detach() if tokens.entropy is None else tokens.entropy
        (columns,) = tokens.extras.values()
        given = logp.detach(), entropy.detach(), tokens._sequences_for(logp).ids, columns
        # On the host, where TRL's many small operations and reads cost one host sync in all.
        on_host = torch.column_stack(given).cpu()
        if self._has_quantile:
            choice = self._choice(on_host[:, 1], on_host[:, 3:])
            on_host = torch.cat([on_host, choice], 1)
        grads = self._rescaled(on_host, is_on_policy)
        d_logp, d_entropy = upload(grads.to(logp.dtype), logp.device).T
        if self._findings.needs_entropy:
            return d_logp * logp + d_entropy * entropy
        return d_logp * logp

    @property
    def router_weight(self) -> float:
        return self._findings.router_weight

    def objective(self, is_on_policy: bool) -> Objective:
        """With `is_on_policy`, it takes each rollout's own scores for RLOO's old ones."""
        _, needs_entropy, zero_at_ties, _ = self._findings
        return Objective(
            functools.partial(self._terms, is_on_policy),
            reduction="sum",
            scope="batch" if self._has_quantile else "sequence",
            needs_entropy=needs_entropy,
            zero_at_ties=zero_at_ties,
        )
