"""From scored completions to new weights. If you are writing a loop of your own, read this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import policyhead as ph
from policyhead._train.batches import MicroBatch
from policyhead._train.config import Config
from policyhead._train.devices import Devices
from policyhead._train.errors import TrainError


@dataclass(frozen=True)
class Learner:
    model: Any  # patched, and in its DDP, FSDP2 or DeepSpeed wrapper
    optimizer: Any
    objective: ph.Objective
    config: Config
    devices: Devices

    def update(
        self, micro_batches: Sequence[MicroBatch], learning_rate: float
    ) -> tuple[ph.Metrics, Tensor, float | None]:
        """One optimizer step. Returns this rank's metrics and loss, and the gradient's norm."""
        config, reduction = self.config, self.objective.reduction
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

        # Once per optimizer step, over every micro-batch of every rank whose gradients combine.
        weights = ph.loss_weights(
            [micro.mask for micro in micro_batches],
            reduction,
            seq_ids=[micro.seq_ids for micro in micro_batches],
            prompt_ids=[m.groups for m in micro_batches] if reduction == "prompt_mean" else None,
            max_length=config.max_completion_length if reduction == "fixed_length" else None,
            denominator=config.denominator,
            group=self.devices.group,
        )
        metrics, losses = ph.Metrics(), []
        for micro, weight in zip(micro_batches, weights, strict=True):
            with self.devices.accumulating(self.model, last=micro is micro_batches[-1]):
                out = self._loss(micro, weight)
                loss = out.loss  # not divided by the number of micro-batches: it is weighted
                if out.aux_loss is not None:
                    loss = loss + out.aux_loss * self._router_weight(micro, len(micro_batches))
                self.devices.accelerator.backward(loss)
            metrics += out.metrics
            losses.append(loss.detach())
        return metrics, torch.stack(losses).sum(), self._step()

    def _loss(self, micro: MicroBatch, weights: Tensor) -> ph.LossOutput:
        config = self.config
        batch = ph.Batch(
            targets=micro.targets,
            mask=micro.mask,
            seq_ids=micro.seq_ids,
            advantages=micro.advantages,
            weights=weights,
            old_logp=micro.old_logp,  # None while the policy is still the one that sampled
            ref_logp=micro.ref_logp,
            sampler_logp=micro.sampler_logp,
            group=self.devices.group,
        )
        # Through the wrapper, which gathers the head's weight and reduces the gradients.
        return self.model(
            **micro.inputs,
            policyhead=lambda hidden, head: ph.linear_policy_loss(
                hidden, head, batch, self.objective,
                temperature=config.temperature, entropy=config.log_entropy,
            ),
        )  # fmt: skip

    def _router_weight(self, micro: MicroBatch, count: int) -> float:
        """For a mixture of experts whose config sets `output_router_logits`. A dummy's is 0."""
        settings = self.devices.unwrapped(self.model).config.get_text_config()
        return settings.router_aux_loss_coef / count if len(micro.groups) else 0.0

    def _step(self) -> float | None:
        """DeepSpeed has clipped and stepped in the last backward; there this only reads."""
        accelerator, limit = self.devices.accelerator, self.config.max_grad_norm or math.inf
        norm = accelerator.clip_grad_norm_(self.model.parameters(), limit)
        norm = None if norm is None else float(norm)  # a host sync, before the weights are spoilt
        if norm is not None and not math.isfinite(norm):
            if self.devices.dtype != torch.float16:
                raise TrainError(
                    f"the gradient's norm is {norm}, so training stops; try a lower learning_rate"
                )
            norm = None  # the loss scaler skips this step, and lowers its scale
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    @torch.no_grad()
    def logp(self, micro: MicroBatch) -> Tensor:
        return self.model(
            **micro.inputs,
            policyhead=lambda hidden, head: ph.linear_logprobs(
                hidden, head, micro.targets, mask=micro.mask, temperature=self.config.temperature
            ),
        ).logp

    def learn(
        self, mini_batches: Sequence[Sequence[MicroBatch]], learning_rates: Sequence[float]
    ) -> dict[str, float]:
        """All the updates of one step, and their metrics over all ranks."""
        updates = list(mini_batches) * self.config.epochs
        for micro in (micro for micro_batches in mini_batches for micro in micro_batches):
            if self.config.old_logp == "sampler":
                micro.old_logp = micro.sampler_logp
            elif len(updates) > 1:
                micro.old_logp = self.logp(micro)
        results = [self.update(*pair) for pair in zip(updates, learning_rates, strict=True)]

        metrics, losses, norms = zip(*results, strict=True)
        merged = sum(metrics, ph.Metrics()).all_reduce(self.devices.group or "local")
        # The weights undo the mean over ranks that DDP takes, so the loss is that mean too.
        loss = sum(self.devices.gather(float(torch.stack(losses).mean()))) / self.devices.size
        return {
            "loss": loss,
            "grad_norm": max((norm for norm in norms if norm is not None), default=math.nan),
            "learning_rate": learning_rates[-1],
            **{name: float(value) for name, value in merged.items()},
        }
