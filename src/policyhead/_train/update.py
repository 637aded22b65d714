"""From scored completions to new weights. If you are writing a loop of your own, read this."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import policyhead as ph
from policyhead._sample.job import Completion
from policyhead._train.config import Config
from policyhead._train.distributed import Distributed
from policyhead._train.errors import TrainError, reason
from policyhead._train.optimizer import adamw, schedule
from policyhead._train.reference import Reference
from policyhead._update.ragged import RaggedIds
from policyhead._update.stale import StaleRollouts


def mini_batches(config: Config) -> list[range]:
    """The completions of each update. A group stays whole, so that its prompt is run only once.

    Groups are cut only if there are more mini-batches than groups.
    """
    count = config.mini_batches
    unit = config.group_size if count * config.group_size <= config.batch_size else 1
    bounds = (config.batch_size // unit * i // count * unit for i in range(count + 1))
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


class Learner:
    """Holds the policy in its DDP, FSDP2 or DeepSpeed wrapper, and makes its updates."""

    def __init__(
        self, model: Any, teacher: Any, objective: ph.Objective, config: Config, ranks: Distributed
    ) -> None:
        self.teacher, self.objective, self.config, self.ranks = teacher, objective, config, ranks
        optimizer = adamw(model, config)
        self.is_half_updated = False  # from a step's first change to the weights until its end
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "is_half_updated", True))
        self.model, self.optimizer = ranks.prepare(model, optimizer)
        self.model.eval()  # dropout would make two passes over the same tokens disagree
        self.reference = Reference(self.model, ranks) if config.reference else None
        self._learning_rate = schedule(config)

    def check_model(self) -> None:
        """One short pass, so that a model that cannot be trained is refused before the run."""
        try:
            self._logp(ph.Rollouts(prompt_ids=[[1]], completion_ids=[[1]]), ph.Packing())
        except (ValueError, TypeError) as error:
            raise TrainError(f"cannot train {self.config.model}: {reason(error)}") from error

    def learn(
        self, completions: Sequence[Completion], advantages: Tensor, step: int
    ) -> dict[str, float]:
        """Makes all the updates of the step after `step`. Returns the metrics of all ranks."""
        config, packing = self.config, self._packing(completions)
        # Each rank passes a part. `forward_backward` then shares the work out anew, by prefixes.
        parts = [self.ranks.share_of(members) for members in mini_batches(config)]
        batches = [self._rollouts(completions, advantages, part) for part in parts]
        if self.reference:
            with self.reference.swapped_in():
                batches = [dataclasses.replace(x, ref_logp=self._logp(x, packing)) for x in batches]
        updates = config.epochs * config.mini_batches
        if config.old_logp == "sampler":
            batches = [dataclasses.replace(x, old_logp=x.sampler_logp) for x in batches]
        elif updates > 1:  # a single update is on-policy, and needs no old_logp
            batches = [dataclasses.replace(x, old_logp=self._logp(x, packing)) for x in batches]

        metrics, losses, norms = ph.Metrics(), [], []
        for number in range(updates):
            learning_rate = self._learning_rate(step * updates + number)
            rollouts = batches[number % len(batches)]
            if number == 0 and config.old_logp != "sampler":
                # The policy is still the one that sampled, so the update can check that it did.
                rollouts = dataclasses.replace(rollouts, old_logp=None)
            try:
                out, norm = self._update(rollouts, packing, learning_rate)
            except StaleRollouts as error:
                raise TrainError(
                    f"the samples come from another policy than the one that is trained, at a KL "
                    f"of {error.kl:.2g} nats a token. If that is rounding, try --dtype float32; "
                    "or correct for it with --sampler-correction 2"
                ) from error
            metrics += out.metrics
            losses.append(out.loss)
            norms.append(norm)
        if self.reference and config.reference_tau and (step + 1) % config.reference_every == 0:
            self.reference.follow(config.reference_tau)
        return {
            "loss": float(torch.stack(losses).mean()),
            "grad_norm": max((norm for norm in norms if norm is not None), default=math.nan),
            "learning_rate": learning_rate,
            **{name: float(value) for name, value in metrics.items()},
        }

    def _update(
        self, rollouts: ph.Rollouts, packing: ph.Packing, learning_rate: float
    ) -> tuple[ph.StepOutput, float | None]:
        """One optimizer step. Also returns the gradient's norm, unless the step was skipped."""
        config, accelerator = self.config, self.ranks.accelerator
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        is_fixed_length = self.objective.reduction == "fixed_length"
        out = ph.forward_backward(
            self.model,
            rollouts,
            self.objective,
            temperature=config.temperature,
            entropy=config.log_entropy,
            max_length=config.max_completion_length if is_fixed_length else None,
            group=self.ranks.group,
            backward=accelerator.backward,
            packing=packing,
            teacher=self.teacher,
        )
        # DeepSpeed has clipped and stepped by now, so there the rest only reads the norm.
        norm = accelerator.clip_grad_norm_(
            self.model.parameters(), config.max_grad_norm or math.inf
        )
        norm = None if norm is None else float(norm)  # a host sync, before the weights are spoilt
        if norm is not None and not math.isfinite(norm):
            if self.ranks.dtype != torch.float16:
                raise TrainError(
                    f"the gradient's norm is {norm}, so training stops; try a lower learning_rate"
                )
            norm = None  # the loss scaler skips this step, and lowers its scale
        self.optimizer.step()
        self.optimizer.zero_grad()
        return out, norm

    def _rollouts(
        self, completions: Sequence[Completion], advantages: Tensor, numbers: range
    ) -> ph.Rollouts:
        config, chosen = self.config, [completions[i] for i in numbers]
        return ph.Rollouts(
            prompt_ids=[x.prompt for x in chosen],
            completion_ids=[x.ids for x in chosen],
            advantages=advantages[numbers.start : numbers.stop],
            mask=[[x.has_stopped or not config.mask_truncated] * len(x.ids) for x in chosen],
            sampler_logp=[x.logp for x in chosen],
            support=[RaggedIds.joined(x.support) for x in chosen]
            if completions[0].support
            else None,
            groups=[i // config.group_size for i in numbers],
        )

    def _packing(self, completions: Sequence[Completion]) -> ph.Packing:
        config, limits = self.config, []
        if config.pack_length:
            limits.append(config.pack_length)
        if config.micro_batch_size:
            longest = max(len(x.prompt) + len(x.ids) - 1 for x in completions)
            limits.append(config.micro_batch_size * longest)
        return ph.Packing(
            max_tokens=min(limits, default=None), _recomputes=config.activation_checkpointing
        )

    def _logp(self, rollouts: ph.Rollouts, packing: ph.Packing) -> list[Tensor]:
        scores = ph.score(
            self.model,
            rollouts,
            temperature=self.config.temperature,
            group=self.ranks.group,
            packing=packing,
        )
        return [x.logp for x in scores]
