"""Answers the call of `generate` in TRL's GRPO, RLOO and distillation trainers with our sampler.

TRL's own `_generate_single_turn` still runs, so it pads the prompts, gathers ZeRO-3's weights and
cuts the completions as ever. We draw from the distribution that `generate` would have drawn from,
and return the rows that it would have returned. A call that we cannot serve so goes on to it.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._head.records import Compute
from policyhead._hf import overrides, parallel, wrappers
from policyhead._packing.plan import Packing
from policyhead._runtime import collectives, undo
from policyhead._sample.api import completions_for, distribution_of
from policyhead._sample.draw import Distribution
from policyhead._sample.job import Job
from policyhead._sample.run import run_job
from policyhead._update.request import causal_model, compute_for
from policyhead.integrations._trl import trainers

_SEAM, _OWN = "_generate_single_turn", "_policyhead_sampling"  # the trainer's attributes
_INPUTS = {"input_ids", "attention_mask", "generation_config"}
_SERVED = {
    "do_sample", "temperature", "top_k", "top_p", "min_p", "suppress_tokens", "max_new_tokens",
    "eos_token_id", "pad_token_id",
}  # fmt: skip
# These change no draw. Any other setting, also one that is yet to come, is left to `generate`.
_HARMLESS = {
    "use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size",
    "disable_compile", "compile_config", "continuous_batching_config", "renormalize_logits",
    "max_length", "length_penalty", "early_stopping", "bos_token_id", "decoder_start_token_id",
    "transformers_version",
}  # fmt: skip
_OTHER_SAMPLERS = ("use_vllm", "use_transformers_continuous_batching", "use_transformers_paged")


def has_seam(trainer: Any) -> bool:
    is_known = trainers.is_trainer(trainer, *trainers.BY_STEP, "DistillationTrainer")
    return is_known and hasattr(trainer, _SEAM)


def calls_generate(trainer: Any) -> bool:
    """After a `rollout_func`, only the turns that follow a tool's call come to `generate`."""
    if not has_seam(trainer) or any(getattr(trainer, x, False) for x in _OTHER_SAMPLERS):
        return False
    return getattr(trainer, "rollout_func", None) is None or bool(getattr(trainer, "tools", None))


def _has_stock_generate(outer: Any) -> bool:
    from transformers import GenerationMixin

    for part in wrappers.nested(outer):
        if (own := vars(part).get("generate")) is not None:
            module = getattr(own, "__globals__", {}).get("__name__", "")
            if not module.startswith("torch.distributed.fsdp"):  # which only gathers weights
                return False
    kind = overrides.own_class(wrappers.unwrapped(outer))
    return getattr(kind, "generate", None) is GenerationMixin.generate


def _unserved_settings(config: Any) -> list[str]:
    neutral = config._get_default_generation_params() | {"min_new_tokens": 0, "guidance_scale": 1}
    # `generate` reads no entry that its own config lacks, such as a model's `chat_format`.
    names = (x for x in vars(type(config)()) if not x.startswith("_"))
    found = [
        name
        for name in names
        if name not in _SERVED | _HARMLESS
        and wrappers.is_set(value := getattr(config, name))
        and value != neutral.get(name)
    ]
    return found + ["a quantized cache"] * (config.cache_implementation == "quantized")


def _id_list(ids: Any) -> list[int]:
    return [] if ids is None else torch.as_tensor(ids, device="cpu").flatten().tolist()


def _distribution(config: Any, vocabulary: int) -> Distribution:
    banned = tuple(x for x in _id_list(config.suppress_tokens) if 0 <= x < vocabulary)
    if not config.do_sample:
        return Distribution(0.0, banned_ids=banned, keeps_support=False)
    if config.temperature == 0:  # to us that is greedy, but `generate` refuses it
        raise ValueError("its temperature is 0")
    cut = distribution_of(config.temperature, config.top_k, config.top_p, config.min_p)
    return dataclasses.replace(cut, banned_ids=banned, keeps_support=False)


def _prompts(ids: Tensor, mask: Tensor) -> list[list[int]]:
    ids, live = ids.cpu(), mask.cpu() != 0
    if (live[:, :-1] & ~live[:, 1:]).any():
        raise ValueError("its prompts are not padded on the left")
    return [row[kept].tolist() for row, kept in zip(ids, live, strict=True)]


def _rows(ids: Tensor, job: Job, config: Any) -> Tensor:
    """As `generate` returns them: each prompt, its completion, and padding up to the longest."""
    width = max(len(x.ids) for x in job.completions)
    pad = (_id_list(config.pad_token_id) + _id_list(config.eos_token_id))[:1]
    rows = [x.ids + pad * (width - len(x.ids)) for x in job.completions]
    return torch.cat([ids, ids.new_tensor(rows)], 1)


class Sampling:
    """One trainer's `_generate_single_turn`."""

    def __init__(self, trainer: Any, packing: Packing, compute: Compute | None) -> None:
        self.trainer, self.packing, self.compute = trainer, packing, compute
        self.before, self._own = vars(trainer).get(_SEAM), getattr(trainer, _SEAM)
        self._said: set[str] = set()

    @undo.restoring
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = wrappers.generating(self.trainer.model_wrapped)
        # Somebody who has wrapped this method may go on calling it after `unpatch`.
        if outer is not None and vars(self.trainer).get(_OWN) is self:
            holder = overrides.Overrides()
            holder.set(
                outer, overrides.redirect("generate"), functools.partial(self._answer, outer)
            )
            holder.apply()
        return self._own(*args, **kwargs)

    def _is_zero3(self) -> bool:
        return getattr(self.trainer.args.deepspeed_plugin, "zero_stage", 0) == 3

    def _any_reason(self, reason: str | None, outer: Any, device: torch.device) -> str:
        """Any rank's reason, if the ranks are sharded: there `generate` waits for all of them."""
        is_together = self._is_zero3() or parallel.fsdp2_units(outer)
        group = dist.group.WORLD if is_together and collectives.world_size() > 1 else None
        return collectives.any_reason(reason, group, device)

    def _answer(self, outer: Any, own: Callable[..., Any], /, *args: Any, **inputs: Any) -> Any:
        device, reason = self.trainer.accelerator.device, None
        try:
            job, config = self._job(outer, args, inputs)
        except (TypeError, ValueError) as error:  # `generate` may serve it, or has its own error
            reason = str(error)
        reason = self._any_reason(reason, outer, device)
        reason = reason or self._any_reason(run_job(outer, job, may_generate=False), outer, device)
        if not reason:
            return _rows(inputs["input_ids"], job, config)
        if (kind := re.sub(r"\d+", "", reason)) not in self._said:
            self._said.add(kind)
            # Not a warning, since a program that turns ours into errors must go on working.
            logging.getLogger("policyhead").warning(
                "policyhead leaves sampling to TRL's generate: %s. This costs only speed", reason
            )
        return own(*args, **inputs)

    def _job(self, outer: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> tuple[Job, Any]:
        """With the settings as `generate` would merge them. Raises ValueError with a reason."""
        trainer, model = self.trainer, causal_model(outer)
        if others := sorted(inputs.keys() - _INPUTS):
            raise ValueError(f"it is also given {', '.join(others)}")
        if args or any(inputs.get(name) is None for name in _INPUTS):
            raise ValueError("it is not called as TRL 1.0 to 1.20 call it")
        if not _has_stock_generate(outer):
            raise ValueError("the model has a generate of its own")
        if parallel.fsdp1_units(trainer.model_wrapped):
            raise ValueError("the model is sharded by FSDP1")
        if self._is_zero3() and not trainer.args.ds3_gather_for_generation:
            raise ValueError("ds3_gather_for_generation is off")
        with undo.block():  # PEFT's model may have a config of its own, which it hands down
            undo.replace(model, generation_config=outer.generation_config)
            config, _ = model._prepare_generation_config(inputs["generation_config"])
        if unserved := _unserved_settings(config):
            raise ValueError(f"its generation config has {', '.join(unserved)}")
        if config.max_new_tokens is None:
            raise ValueError("it has no max_completion_length")
        distribution = _distribution(config, wrappers.token_embedding(model).num_embeddings)
        ids, seed = inputs["input_ids"], 0
        prompts = _prompts(ids, inputs["attention_mask"])
        if distribution.temperature:
            # From the generator that `generate` would use, which the trainer seeds and saves. The
            # rank goes in too, since a program may have seeded all its ranks alike.
            seed = int(torch.randint(1 << 62, (), device=ids.device))
            seed += trainer.accelerator.process_index << 62
        completions = completions_for(model, prompts, config.max_new_tokens, 1, seed)
        ends, compute = frozenset(_id_list(config.eos_token_id)), compute_for(model, self.compute)
        return Job(completions, distribution, ends, self.packing, compute), config


def install(trainer: Any, packing: Packing, compute: Compute | None) -> None:
    vars(trainer).update(dict.fromkeys((_OWN, _SEAM), Sampling(trainer, packing, compute)))


def remove(trainer: Any) -> None:
    """Take our method off the trainer. Somebody else's stays."""
    own = vars(trainer)
    if (sampling := own.pop(_OWN, None)) is not None and own.get(_SEAM) is sampling:
        del own[_SEAM]
        if sampling.before is not None:
            own[_SEAM] = sampling.before
