"""Runs the mini-batches of verl's FSDP engine on the tree: its updates, and its log-probabilities.

verl balances a mini-batch over ranks and micro-batches by length, which scatters each prompt's
responses, so sharing needs all of it. verl still cuts its micro-batches, but the model never sees
them. Its loss runs on each with the scores that were found, so every metric is verl's own.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils

from policyhead._hf import parallel, wrappers
from policyhead._hf.profile import Profile
from policyhead._loss.objective import Objective
from policyhead._packing.plan import Packing
from policyhead._runtime import collectives, undo
from policyhead._runtime.torch_modes import without_autocast
from policyhead._update.accumulation import Accumulation, Backward
from policyhead._update.plan import Work
from policyhead._update.request import Request, checked_request
from policyhead._update.rollouts import Rollouts
from policyhead._update.step import StepOutput, run_scoring, run_step
from policyhead.integrations._verl import batches, model
from policyhead.integrations._verl.batches import MicroBatch, setting
from policyhead.integrations._verl.loss import RowLoss, actor_of, given_gradients

_ENGINE = "verl.workers.engine.fsdp.transformer_impl", "FSDPEngineWithLMHead"
# The tree takes the place of these, so a subclass that has its own must not be given it.
_REPLACED = ("forward_step", "prepare_model_inputs", "prepare_model_outputs")
Output = dict[str, Any]


class _ByEngine(Accumulation):
    """Holds reductions back as verl would, if the budget has left room for whole gradients."""

    def __init__(self, engine: Any, backward: Backward) -> None:
        super().__init__(engine.module, backward)
        self._engine = engine
        self._defers = parallel.whole_gradients_fit(self.wrapper, engine.get_data_parallel_group())

    def begin(self, passes: int) -> None:
        super().begin(passes)
        undo.on_failure(functools.partial(model.reset_offloading, self.wrapper))

    def prepare(self, last: bool) -> None:
        if self._defers:
            undo.enter(self._engine._gradient_sync_context(is_last_micro_batch=last))


def _why_engine_differs(engine: Any) -> str | None:
    stock = wrappers.imported(*_ENGINE)
    for name in _REPLACED:
        if getattr(getattr(engine, name), "__func__", None) is not getattr(stock, name):
            return f"its engine's {name} is not verl's own"
    if engine.engine_config.strategy not in ("fsdp", "fsdp2") or engine.use_ulysses_sp:
        return "its ranks do not each hold whole sequences"
    if engine._qat_enabled:
        return "quantization-aware training observes each micro-batch"
    if model.is_verls(model.own_forward(wrappers.unwrapped(engine.module))):
        return "verl has rewritten its forward"
    return None


class _MiniBatch:
    """One call of the engine's `forward_backward_batch`. Every rank must make the same calls."""

    def __init__(
        self,
        engine: Any,
        data: TensorDict,
        loss_function: Any,
        forward_only: bool,
        packing: Packing,
    ) -> None:
        self._engine, self._data, self._packing = engine, data, packing
        self._loss_function, self._forward_only = loss_function, forward_only
        self._group = engine.get_data_parallel_group()
        self._model = wrappers.unwrapped(engine.module)
        self._device = parallel.device_of(engine.module)
        # The counts that verl's own method would give its loss.
        tokens = collectives.summed(data["loss_mask"].sum().to(self._device), self._group).item()
        tensordict_utils.assign_non_tensor(
            data, sp_size=1, dp_size=self._group.size(), batch_num_tokens=tokens
        )
        self._keeps_scores = forward_only or setting(data, "return_model_output", False)
        # A pass scores only the tokens that it trains on, and a caller may want the others too.
        self._row_loss = None if self._keeps_scores else RowLoss.of(loss_function, data)
        self._works: list[Work] = []

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        if (dtype := self._engine._autocast_dtype) == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, dtype)

    @undo.restoring
    def why_not_on_the_tree(self) -> str | None:
        data, engine = self._data, self._engine
        reason = _why_engine_differs(engine) or batches.why_not_rollouts(data)
        mine: list[Any] = [reason, [], 0]
        if reason is None:
            longest = int(batches.lengths_of(data["input_ids"]).max())
            mine = [None, batches.temperatures_of(data), longest]
        everyone = collectives.gather(mine, self._group, self._device)
        reasons, each, lengths = zip(*everyone, strict=True)
        if any(reasons):
            return next(filter(None, reasons))
        temperatures = set().union(*each)
        if len(temperatures) > 1 or min(temperatures) <= 0:
            return "its rows do not have one temperature above 0"
        model.make_plain(self._model)
        with self._autocast():
            layout = Profile.of(self._model).layout(engine.module, self._group)
        if layout.kind != "tree":
            return layout.reason
        if layout.has_dropout and self._row_loss is None and not self._forward_only:
            return "its loss is scored first, and dropout would draw other masks for the backward"
        return layout.why_padding_matters(max(lengths), on_the_left=False)

    def _request(self, rollouts: Rollouts) -> Request:
        """verl's loss has no term for a router, whatever the model's config says."""
        return checked_request(
            self._engine.module, rollouts, temperature=batches.temperatures_of(self._data)[0],
            entropy=bool(setting(self._data, "calculate_entropy")), group=self._group,
            packing=self._packing, compute=None, router_loss=None, engine_sleeps=True,
        )  # fmt: skip

    def _score(self, parts: list[MicroBatch]) -> list[dict[str, Tensor]]:
        found, work = run_scoring(self._request(batches.rollouts_of(parts)))
        self._works.append(work)
        return batches.scores_of(parts, found)

    def _train(self, rollouts: Rollouts, objective: Objective, backward: Backward) -> StepOutput:
        request = self._request(rollouts)
        # Our loss is made to be summed over the ranks. verl's is made to be averaged.
        accumulation = _ByEngine(self._engine, lambda loss: backward(loss / request.ranks))
        out = run_step(request, objective, None, accumulation)
        self._works.append(out.work)
        return out

    def _backward(self, loss: Tensor) -> None:
        scaler = self._engine.scaler  # in fp16
        with without_autocast(self._device):
            (loss if scaler is None else scaler.scale(loss)).backward()

    def _output(self, part: MicroBatch, scores: dict[str, Tensor], backward: bool) -> Output:
        """What verl's `forward_step` reports. With `backward`, the scores get their gradients."""
        for values in scores.values():  # a loss may report on its gradient, as ours do
            values.requires_grad_(not self._forward_only)
        given, loss, metrics = part.model_output(scores), torch.ones((), device="cpu"), {}
        if self._loss_function is not None:
            loss, metrics = self._loss_function(
                model_output=given, data=part.data.to(self._device), dp_group=self._group
            )
        if backward:
            self._backward(loss)
        output = {"loss": loss.item(), "metrics": metrics}  # a host sync, as in verl
        if self._keeps_scores:
            output["model_output"] = {name: x.detach() for name, x in given.items()}
        return output

    def _outputs(self, parts: list[MicroBatch]) -> list[Output]:
        def outputs(scores: list[dict[str, Tensor]], backward: bool = False) -> list[Output]:
            return [self._output(*pair, backward) for pair in zip(parts, scores, strict=True)]

        if self._forward_only:
            with torch.no_grad():
                return outputs(self._score(parts))
        if (loss := self._row_loss) is not None:
            out = self._train(loss.rollouts(parts), loss.objective(), self._backward)
            return outputs(batches.scores_of(parts, out.logprobs))
        found = outputs(scores := self._score(parts), backward=True)
        self._train(*given_gradients(parts, scores), Tensor.backward)  # they hold any loss scale
        return found

    def _savings(self) -> dict[str, list[float]]:
        """Of the tokens that verl would have run, the shares with no forward and no backward."""
        works, given = self._works, self._works[0].given
        counts = {"tokens": sum(x.run for x in works)}
        if not self._forward_only:
            counts["backward"] = works[-1].backpropagated
        return {f"policyhead/{name}_saved": [1 - count / given] for name, count in counts.items()}

    @undo.restoring
    def run(self) -> Output:
        # Importing this loads all of verl's engines, which a process without one must be spared.
        from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

        data, function = self._data, self._loss_function
        cut, indices = prepare_micro_batches(data, self._group)
        every_token = function is not None and actor_of(function) is None
        model.make_plain(self._model)
        with self._autocast():
            outputs = self._outputs([MicroBatch(part, every_token) for part in cut])
        result = postprocess_batch_func(outputs, indices, data)
        result["metrics"].update(self._savings())
        return result


def _on_the_tree(own: Callable[..., Output]) -> Callable[..., Output]:
    @functools.wraps(own)
    def forward_backward_batch(
        engine: Any, data: TensorDict, loss_function: Any, forward_only: bool = False
    ) -> Output:
        config = engine.model_config
        packing = model.packing_of(config.hf_config)
        if packing is not None and config.model_type == "language_model":
            batch = _MiniBatch(engine, data, loss_function, forward_only, packing)
            if (reason := batch.why_not_on_the_tree()) is None:
                return batch.run()
            note = "keeps verl's micro-batches, and shares prefixes within each where it can"
            Profile.of(wrappers.unwrapped(engine.module)).warn_once(f"{note}: {reason}")
        return own(engine, data, loss_function, forward_only)

    return forward_backward_batch


def install() -> None:
    """Call it when verl builds a model. If an FSDP engine is doing so, its class is imported."""
    kind = wrappers.imported(*_ENGINE)
    if kind and "forward_backward_batch" not in vars(kind):  # verl's own is inherited
        kind.forward_backward_batch = _on_the_tree(kind.forward_backward_batch)
