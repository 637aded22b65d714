"""Draws completions from the policy, with the log-probability of each token."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import policyhead as ph
from policyhead._train.config import Config
from policyhead._train.devices import Devices


@dataclass(frozen=True)
class Completion:
    prompt_ids: list[int]
    ids: list[int]  # with the end token, unless truncated
    sampler_logp: list[float]
    truncated: bool


class _Draw:
    """A logits processor that does the drawing, and leaves `generate` one token to choose.

    Each completion has a random stream of its own, so what it says does not depend on the rank
    or the batch that it lands in. And we keep one number per token, not all the scores.
    """

    def __init__(self, seeds: Sequence[str], temperature: float) -> None:
        self.streams = [random.Random(seed) for seed in seeds]
        self.temperature = temperature
        self.logp: list[Tensor] = []

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        wide = torch.float32 if logits.device.type == "mps" else torch.float64
        ladder = (logits.to(wide) / self.temperature).softmax(1).cumsum(1)
        heights = ladder.new_tensor([[1 - stream.random()] for stream in self.streams])
        tokens = torch.searchsorted(ladder, heights * ladder[:, -1:])
        tokens = tokens.clamp(max=logits.shape[1] - 1)  # NaN logits are reported by the update
        self.logp.append(ph.token_logprobs(logits, tokens[:, 0], temperature=self.temperature).logp)
        return torch.full_like(logits, -math.inf).scatter(1, tokens, 0.0)


class Sampler:
    def __init__(
        self, model: Any, tokenizer: Any, config: Config, devices: Devices, stop: Callable[[], bool]
    ) -> None:
        """`model` is the prepared policy. Sampling is cut short as soon as `stop()` holds."""
        self.config, self.devices, self.stop = config, devices, stop
        self.model = devices.unwrapped(model)
        self.base = self.model.get_base_model() if config.lora_rank else self.model
        if devices.is_fsdp:
            torch.distributed.fsdp.register_fsdp_forward_method(self.model, "generate")
        ends = self.base.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}

    def __call__(self, prompts: Sequence[list[int]], seed: str) -> list[Completion]:
        """A completion for each prompt. Every rank passes all prompts and gets all completions."""
        rank, ranks, size = self.devices.rank, self.devices.size, self.config.sample_batch_size
        share = math.ceil(len(prompts) / ranks)
        numbers = range(len(prompts))[rank * share : (rank + 1) * share]
        mine: list[Completion] = []
        for start in range(0, share, size):
            if part := numbers[start : start + size]:
                mine += self._generate([prompts[i] for i in part], [f"{seed} {i}" for i in part])
            elif self.devices.shards_weights:  # the others need this rank's part of the weights
                self._generate(prompts[:1], [seed])
        return [completion for theirs in self.devices.gather(mine) for completion in theirs]

    @torch.no_grad()
    def _generate(self, prompts: Sequence[list[int]], seeds: list[str]) -> list[Completion]:
        device, pad = self.devices.device, min(self.ends, default=0)
        rows = [torch.tensor(ids) for ids in prompts]
        ids = pad_sequence(rows, True, pad, "left").to(device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left").to(device)
        draw = _Draw(seeds, self.config.temperature)
        # A model's own top-p or repetition penalty would sample from another policy than the
        # one that we train, and `generate` fills in whatever a passed config leaves open.
        own = self.base.generation_config
        self.base.generation_config = transformers.GenerationConfig(
            max_new_tokens=self.config.max_completion_length,
            eos_token_id=sorted(self.ends) or None,
            pad_token_id=pad,
            use_cache=True,
        )
        # A router's loss cannot be computed over a cache.
        routes = getattr(self.base.config.get_text_config(), "output_router_logits", False)
        try:
            with self.devices.accelerator.autocast():
                drawn = self.model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    logits_processor=[draw],
                    stopping_criteria=[lambda *_, **__: self.stop()],
                    synced_gpus=self.devices.shards_weights and self.devices.size > 1,
                    **({"output_router_logits": False} if routes else {}),
                )
        finally:
            self.base.generation_config = own
        tokens, logp = drawn[:, ids.shape[1] :].tolist(), torch.stack(draw.logp, 1).tolist()
        return list(map(self._cut, prompts, tokens, logp))

    def _cut(self, prompt: list[int], ids: list[int], logp: list[float]) -> Completion:
        end = next((i for i, token in enumerate(ids, 1) if token in self.ends), None)
        # `generate` may run a step too many and take its token back, but not from `logp`.
        return Completion(prompt, ids[:end], logp[: end or len(ids)], truncated=end is None)
