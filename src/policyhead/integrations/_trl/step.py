"""Runs the optimizer steps of TRL's GRPO and RLOO trainers, and their scoring, on the tree.

TRL shuffles a group over its micro-batches, so sharing needs the whole step. We let the trainer go
through its micro-steps as ever, but only collect their batches. At the last one we make the
step's gradient. Then TRL's loss runs on each of its own micro-batches once more, with the
log-probabilities that were found and no model, so the loss and every log are those of stock TRL.
"""

import dataclasses
import dis
import functools
import inspect
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._head.records import Compute, LogProbs
from policyhead._hf import parallel
from policyhead._hf.layout import Layout
from policyhead._hf.overrides import Overrides
from policyhead._hf.profile import Profile
from policyhead._hf.router import RouterLoss, UnusualRouterLoss
from policyhead._hf.wrappers import is_set, unwrapped, walking_once
from policyhead._packing.packs import integers
from policyhead._packing.plan import Packing
from policyhead._runtime import collectives, undo
from policyhead._runtime.operands import upload
from policyhead._update import dropout
from policyhead._update.accumulation import Accumulation, Backward
from policyhead._update.request import Request, checked_request
from policyhead._update.rollouts import Rollouts
from policyhead._update.step import StepOutput, run_scoring, run_step
from policyhead.integrations._trl import head, router, trainers
from policyhead.integrations._trl import loss as trl_loss
from policyhead.integrations._trl.loss import SCORER, Inputs, Irregular, TrlLoss

_SEAMS = ("training_step", SCORER)
_SCORER_ARGUMENTS = (
    "input_ids",
    "attention_mask",
    "logits_to_keep",
    "batch_size",
    "compute_entropy",
)
_OWN = "_policyhead_steps"  # the trainer's attribute
_ROUTER = "its router loss cannot be summed over passes. router_aux_loss_coef=0 turns it off"


def _is_trls(method: Any) -> bool:
    """Our scorer counts as the one that it stands in for."""
    steps = getattr(method, "__self__", None)
    return trainers.is_trls(steps.own[SCORER] if isinstance(steps, Regrouping) else method)


@functools.cache
def _read_from_self(function: Any) -> frozenset[str]:
    """The names that a method looks up on its own object."""
    pairs = itertools.pairwise(dis.get_instructions(inspect.unwrap(function)))
    return frozenset(
        second.argval
        for first, second in pairs
        if second.opname in ("LOAD_ATTR", "LOAD_METHOD")
        and (first.argval[-1] if isinstance(first.argval, tuple) and first.argval else first.argval)
        == "self"
    )


def _methods_of_the_loss(trainer: Any) -> list[str]:
    """The names of `_compute_loss` and of the methods that it calls, and they in turn."""
    names = ["compute_loss", "_compute_loss", SCORER]
    for name in names:
        if inspect.isfunction(method := getattr(type(trainer), name, None)):
            called = sorted(_read_from_self(method).difference(names))
            names += (x for x in called if inspect.isroutine(getattr(type(trainer), x, None)))
    return names


def _is_data_parallel(trainer: Any) -> bool:
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    return getattr(parallelism, "non_data_parallel_size", 1) == 1 and trainer.args.n_gpu <= 1


def _why_not_regrouped(trainer: Any) -> str | None:
    """What is known before training starts. `TrlLoss` finds the rest in each step."""
    methods = {x: getattr(trainer, x, None) for x in _methods_of_the_loss(trainer)}
    # Whoever wraps our `training_step` is outside it, and does no harm.
    methods["training_step"] = vars(trainer)[_OWN].own["training_step"]
    for name, method in methods.items():
        if not _is_trls(method):
            return f"its {name} is not TRL's own"
    has_fused_head = head.has_fused_head(unwrapped(trainer.model))
    if getattr(trainer, "aux_loss_enabled", False) and not has_fused_head:
        return _ROUTER  # such a TRL takes the model's own, whatever its formula is
    if trainer.args.use_liger_kernel and not has_fused_head:
        return "this TRL computes its loss with Liger. Set use_liger_kernel=False"
    if not _is_data_parallel(trainer):
        return (
            "its parallelism is not one process for each share of the data. Launch one for each "
            "GPU, with no tensor parallelism in parallelism_config"
        )
    if "lomo" in str(trainer.args.optim).lower():
        return "its optimizer steps inside the backward. Choose an optim other than LOMO"
    return None


class _ByAccelerate(Accumulation):
    """Reduces gradients just when the stock trainer would, so that no rank needs more memory."""

    def __init__(self, accelerator: Any, model: Any, backward: Backward) -> None:
        super().__init__(model, backward)
        self._accelerator = accelerator

    def prepare(self, last: bool) -> None:
        accelerator = self._accelerator
        always = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        _set_syncing(accelerator, last)  # under DeepSpeed, that backward also steps the optimizer
        if not (last or always or accelerator.distributed_type == "DEEPSPEED"):
            undo.enter(accelerator.no_sync(self.wrapper))


def _set_syncing(accelerator: Any, flag: bool) -> None:
    """Until the block ends."""
    undo.on_exit(
        functools.partial(setattr, accelerator, "sync_gradients", accelerator.sync_gradients)
    )
    accelerator.sync_gradients = flag


def _on_host(inputs: Inputs) -> Inputs:
    return {name: x.cpu() if isinstance(x, Tensor) else x for name, x in inputs.items()}


def _padded_tokens(inputs: Inputs) -> int:
    return inputs["prompt_ids"].numel() + inputs["completion_ids"].numel()


def _padded(found: Sequence[LogProbs | None], kept: Tensor, like: Tensor) -> Tensor:
    """`[2, rows, tokens]`: logp and entropy where `kept` is set. A skipped rollout has zeros."""
    kept = kept & torch.tensor([x is not None for x in found], device="cpu")[:, None]
    parts = [x.logp for x in found if x]
    parts += [x.logp if x.entropy is None else x.entropy for x in found if x]
    scores = torch.zeros(2, *kept.shape, device=like.device)
    if not parts:
        return scores
    return scores.masked_scatter(upload(kept, like.device), torch.cat(parts).to(scores))


class Regrouping:
    """One trainer's replacements for two of its methods."""

    def __init__(self, trainer: Any, packing: Packing, compute: Compute | None) -> None:
        self.trainer, self.packing, self.compute = trainer, packing, compute
        self._before = {name: vars(trainer)[name] for name in _SEAMS if name in vars(trainer)}
        self.own = {name: getattr(trainer, name) for name in _SEAMS}
        self._sharing = trainers.sharing_for(trainer, packing)
        self._known: trl_loss.Known = {}
        self._pending: list[Inputs] = []
        self._run: object = None  # the state of the `train` call that they belong to
        self._scored_in: int | None = None  # the step whose weights made the last generation
        self._are_fresh = True  # whether that is this step, for every pending batch

    def regroups(self) -> bool:
        """Asked in every step, since a method may be replaced at any time."""
        if (reason := _why_not_regrouped(self.trainer)) is not None:
            self._warn(reason)
        return reason is None

    def _warn(self, reason: str) -> None:
        note = f"keeps TRL's micro-batches, and shares prefixes within each where it can: {reason}"
        Profile.of(unwrapped(self.trainer.model)).warn_once(note)

    def note_split_groups(self) -> None:
        args = self.trainer.args
        if args.gradient_accumulation_steps % args.steps_per_generation and self.packing.share:
            # Not a warning, since a program that turns ours into errors must go on working.
            logging.getLogger("policyhead").warning(
                "policyhead shares a prompt only within an optimizer step, and with "
                "steps_per_generation=%d TRL shuffles its completions over several. Set that to "
                "gradient_accumulation_steps (%d) to run each prompt once. This costs only speed",
                args.steps_per_generation, args.gradient_accumulation_steps,
            )  # fmt: skip

    def _layout(self, wrapper: Any, group: "collectives.ProcessGroup | None") -> Layout:
        return Profile.of(unwrapped(wrapper)).layout(wrapper, group)

    def _group(self, together: bool = True) -> "collectives.ProcessGroup | None":
        is_distributed = self.trainer.accelerator.num_processes > 1
        return dist.group.WORLD if together and is_distributed else None

    def _why_results_differ(
        self,
        wrapper: Any,
        batches: Sequence[Inputs],
        group: "collectives.ProcessGroup | None",
        routers: bool = False,
    ) -> str | None:
        """Why TRL's padded rows may not get what their rollouts get alone. All ranks must ask."""
        try:
            layout = self._layout(wrapper, group)
        except UnusualRouterLoss as error:  # the model's own, which TRL does not use
            return str(error)
        if routers and not router.can_be_summed(wrapper, layout, group):
            return _ROUTER
        if layout.why_logits and head.has_fused_head(unwrapped(wrapper)):
            return f"TRL's head does not form the model's logits, and {layout.why_logits}"
        for inputs in batches:
            if trl_loss.has_gaps(inputs):
                return "its masks have gaps"
            width = _padded_tokens(inputs) // len(inputs["prompt_ids"])
            if reason := layout.why_padding_matters(width, not inputs["prompt_mask"].all()):
                return reason
        return None

    def _request(
        self,
        model: Any,
        rollouts: Rollouts,
        entropy: bool,
        group: "collectives.ProcessGroup | None",
        router_loss: RouterLoss | None = None,
    ) -> Request:
        trainer, packing = self.trainer, self.packing
        if packing.ties == "skip" and getattr(trainer, "use_adaptive_entropy", False):
            packing = dataclasses.replace(packing, ties="score")
            note = "scores its ties all the same: adaptive entropy reads every token's entropy"
            Profile.of(unwrapped(trainer.model)).warn_once(note)
        return checked_request(
            model, rollouts, temperature=head.temperature_of(trainer, unwrapped(model)),
            entropy=entropy, group="local" if group is None else group, packing=packing,
            compute=self.compute, router_loss=router_loss,
            engine_sleeps=getattr(trainer.args, "vllm_enable_sleep_mode", False),
            fp32_head=getattr(trainer.args, "cast_lm_head_to_fp32", False),
        )  # fmt: skip

    @undo.restoring
    def score(self, model: Any, *args: Any, **options: Any) -> Any:
        """The trainer's scorer. Without a graph, these are old, reference or evaluation scores."""
        own = functools.partial(self.own[SCORER], model, *args, **options)
        if (
            torch.is_grad_enabled()
            or not _is_trls(self.score)
            or not _is_data_parallel(self.trainer)
            or len(args) > len(_SCORER_ARGUMENTS)
        ):
            return self._sharing_within_calls(model, own)
        options = dict(zip(_SCORER_ARGUMENTS, args, strict=False)) | options
        ids, mask, length = (options[name] for name in _SCORER_ARGUMENTS[:3])
        host = Inputs()
        for name, x in ("ids", ids.cpu()), ("mask", mask.cpu()):
            host |= {f"prompt_{name}": x[:, :-length], f"completion_{name}": x[:, -length:]}
        if (support := options.get("sampling_mask")) is not None:
            host["sampling_mask"] = support.cpu()
        understood = (*_SCORER_ARGUMENTS, "sampling_mask")
        others = [x for x, value in options.items() if x not in understood and is_set(value)]
        # Only if stock TRL's call would need all ranks too, since one rank alone may be asking.
        group = self._group(together=parallel.shards_gradients(model))
        reason = self._why_results_differ(model, [host], group) or next(iter(others), None)
        if collectives.any_reason(reason, group, ids.device):
            return self._sharing_within_calls(model, own)
        rollouts, (kept,) = trl_loss.rollouts_of([host], with_loss=False)
        with_entropy = bool(options.get("compute_entropy"))
        request = self._request(model, rollouts, with_entropy, group)
        if trainers.is_trainer(self.trainer, "RLOOTrainer") and self.trainer.beta:
            because = (
                "unless beta is 0, RLOO puts each rollout's old scores into its group's rewards"
            )
            if dropout.must_keep_apart(request, self._layout(model, group), because):
                apart = dataclasses.replace(request.packing, share=False)
                request = dataclasses.replace(request, packing=apart)
        with self.trainer.accelerator.autocast():
            found, _ = run_scoring(request)
        logp, entropy = _padded(found, kept, ids)
        return trl_loss.scorer_result(self.trainer, logp, entropy if with_entropy else None)

    def _sharing_within_calls(self, wrapped: Any, call: Callable[[], Any]) -> Any:
        """A fused head shares by itself. Before TRL 1.15, the scorer calls the model for logits."""
        if not head.has_fused_head(model := unwrapped(wrapped)):
            holder = Overrides()
            self._sharing.add_to(holder, model, self.compute)
            holder.apply()
        return call()

    @undo.restoring
    def training_step(self, model: Any, *args: Any, **options: Any) -> Tensor:
        """TRL's own runs, with two of its calls answered here.

        `_compute_loss` only keeps the batch, and returns a stand-in. `backward` does nothing until
        the step's last micro-batch. So the earlier ones return a loss of 0 and leave no gradient.
        """
        if not self.regroups():
            return self.own["training_step"](model, *args, **options)
        trainer, accelerator = self.trainer, self.trainer.accelerator
        stand_in = torch.zeros((), device=accelerator.device, requires_grad=True)
        own_backward, losses = accelerator.backward, [stand_in.detach()]
        # TRL makes its next list while this one still lives, so the two never have one id.
        last_generation = id(getattr(trainer, "_buffered_inputs", None))

        def collect(_: Any, inputs: Inputs) -> Tensor:
            if id(getattr(trainer, "_buffered_inputs", None)) != last_generation:
                self._scored_in = trainer.state.global_step
            is_fresh = self._scored_in == trainer.state.global_step
            self._are_fresh = is_fresh and (self._are_fresh or not self._pending)
            self._pending.append(inputs)
            return stand_in.clone()

        def backward(loss: Tensor, **keywords: Any) -> None:
            if accelerator.sync_gradients:
                # What the trainer has done to the loss, such as divide it by the micro-batches.
                (scale,) = torch.autograd.grad(loss, stand_in)
                batches, self._pending = self._pending, []
                own = functools.partial(own_backward, **keywords)
                total = self._update(model, batches, lambda x: own(x * scale.to(x.device)))
                losses[0] = scale * total.to(scale.device)

        if self._run is not trainer.state:  # the last run may have ended in mid-step
            self._pending, self._run, self._scored_in = [], trainer.state, None
        if self._pending and model.training and not accelerator.sync_gradients:
            # No model runs in this micro-step, whose slowest part would be this walk.
            def train(mode: bool = True) -> Any:
                return model if mode and inner.training else type(model).train(model, mode)

            inner = unwrapped(model)  # a `rollout_func` may put only this one in eval mode
            undo.replace(model, train=train)
        undo.replace(trainer, _compute_loss=collect)
        undo.replace(accelerator, backward=backward)
        self.own["training_step"](model, *args, **options)
        return losses[0]

    def _is_on_policy(self, model: Any, group: "collectives.ProcessGroup | None") -> bool:
        """Whether RLOO's old scores for this step can differ from its new ones only by rounding.

        Its ratio sums their gaps over a whole completion. In 16 bits that would reach its clip,
        since the scoring's passes have other shapes than the update's.
        """
        trainer = self.trainer
        if not trainers.is_trainer(trainer, "RLOOTrainer"):
            return False
        layout = self._layout(model, group)
        makers = ("_prepare_inputs", "_generate_and_score_completions")
        is_stock = all(_is_trls(getattr(trainer, name)) for name in makers)
        return self._are_fresh and is_stock and layout.share and not layout.has_dropout

    @walking_once
    def _update(self, model: Any, batches: list[Inputs], backward: Backward) -> Tensor:
        """Makes the gradient of the sum of these micro-batches' losses, and returns that sum."""
        trainer, on_host = self.trainer, [_on_host(inputs) for inputs in batches]
        group, routers = self._group(), getattr(trainer, "aux_loss_enabled", False)
        reason = self._why_results_differ(model, on_host, group, routers)
        try:
            # The loss depends on which keys a batch has, so one batch of each kind is checked.
            kinds = {tuple(inputs): inputs for inputs in batches}
            loss, *_ = (TrlLoss(trainer, inputs, self._known) for inputs in kinds.values())
        except Irregular as irregular:
            reason = str(irregular)
        device = batches[0]["prompt_ids"].device
        if reason := collectives.any_reason(reason, group, device):
            self._warn(reason)
            return self._by_micro_batch(
                batches, _ByAccelerate(trainer.accelerator, model, backward)
            )

        is_on_policy = self._is_on_policy(model, group)
        rollouts, kept = trl_loss.rollouts_of(on_host, rank=trainer.accelerator.process_index)
        balance = None
        if routers:
            balance = router.of_step(model, loss.router_weight, [len(x) for x in kept], group)
        if self.packing.ties == "skip" and (routers or trl_loss.has_quantile(trainer)):
            note = "trains its ties all the same: a router loss or top_entropy_quantile reads them"
            Profile.of(unwrapped(model)).warn_once(note)
        request = self._request(model, rollouts, True, group, balance)
        # Our loss is made to be summed over the ranks. TRL's is made to be averaged.
        accumulation = _ByAccelerate(
            trainer.accelerator, model, lambda x: backward(x / request.ranks)
        )
        with trainer.accelerator.autocast():
            out = run_step(request, loss.objective(is_on_policy), None, accumulation)
        given = sum(collectives.gather(sum(map(_padded_tokens, batches)), request.group, device))
        trainers.log_saving(trainer, given, out.work.run, out.work.backpropagated)
        return self._logged(batches, kept, out, is_on_policy)

    def _by_micro_batch(self, batches: list[Inputs], accumulation: Accumulation) -> Tensor:
        model, losses = accumulation.wrapper, []
        accumulation.begin(len(batches))
        for number, inputs in enumerate(batches, 1):
            with undo.block():
                accumulation.prepare(last=number == len(batches))
                with self.trainer.compute_loss_context_manager():
                    loss = type(self.trainer)._compute_loss(self.trainer, model, inputs)
                accumulation.backward(loss)
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    @torch.no_grad()
    def _logged(
        self, batches: list[Inputs], kept: list[Tensor], out: StepOutput, is_on_policy: bool
    ) -> Tensor:
        """Runs TRL's loss on its own micro-batches for the logs, and returns the losses' sum."""
        # All that needs no host sync comes first, so that it is queued behind the backward.
        trainer, found, replays, losses = self.trainer, out.logprobs, [], []
        for inputs, mask in zip(batches, kept, strict=True):
            own, found = found[: len(mask)], found[len(mask) :]
            scores = _padded(own, mask, inputs["completion_ids"])
            if skipped := [row for row, x in enumerate(own) if x is None]:
                # A skipped tie stays in the denominators, as an on-policy row of the mean entropy.
                rows = upload(integers(skipped), scores.device)
                inputs = trl_loss.with_zero_logps(inputs, rows)
                scores[1, rows] = out.metrics.get("entropy", scores.new_zeros(())).to(scores)
            if is_on_policy:
                inputs = trl_loss.on_policy(inputs, scores[0])
            replays.append((inputs, scores))
        # TRL logs only means over micro-batches and ranks, so each is given the mean router loss.
        balance = out.metrics.get("router_loss")
        if balance is not None:
            balance = balance.to(scores) / (len(batches) * trainer.accelerator.num_processes)
        for number, (inputs, (logp, entropy)) in enumerate(replays, 1):
            with undo.block():
                _set_syncing(trainer.accelerator, number == len(batches))
                losses.append(trl_loss.loss_given(trainer, inputs, logp, entropy, balance))
        return torch.stack(losses).sum()


def install(trainer: Any, packing: Packing, compute: Compute | None) -> None:
    steps = Regrouping(trainer, packing, compute)
    vars(trainer).update({_OWN: steps, SCORER: steps.score, "training_step": steps.training_step})
    if steps.regroups():  # so that any warning comes now, and not in the first step
        steps.note_split_groups()


def remove(trainer: Any) -> None:
    if (steps := vars(trainer).pop(_OWN, None)) is not None:
        for name in _SEAMS:
            if getattr(vars(trainer).get(name), "__self__", None) is steps:
                del vars(trainer)[name]
        vars(trainer).update(steps._before)
