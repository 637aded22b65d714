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

from policyhead._runtime import checks, undo
from policyhead._train.config import MAX_TOP_K, Config
from policyhead._train.distributed import Distributed


@dataclass(frozen=True)
class Completion:
    prompt_ids: list[int]
    ids: list[int]  # with the end token, unless truncated
    sampler_logp: list[float]
    truncated: bool
    support: Tensor | None  # under top-k or top-p, the ids that each token was drawn from, and -1


class _Draw:
    """A logits processor that does the drawing, and leaves `generate` one token to choose.

    Each completion has a random stream of its own, so what it says does not depend on the rank
    or the batch that it lands in. And we keep one number per token, not all the scores.
    """

    def __init__(self, seeds: Sequence[str], config: Config) -> None:
        self._streams = [random.Random(seed) for seed in seeds]
        self._temperature, self._top_k = config.temperature, config.top_k
        self._top_p = None if config.top_p == 1 else config.top_p
        self.logp: list[Tensor] = []
        self.supports: list[Tensor] = []

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        wide = checks.float64_if_supported(logits.device)
        p, support = (logits.to(wide) / self._temperature).softmax(1), None
        if self._top_k or self._top_p:
            p, support = self._truncated(p)
            self.supports.append(support.int())
        ladder = p.cumsum(1)
        heights = ladder.new_tensor([[1 - stream.random()] for stream in self._streams])
        tokens = torch.searchsorted(ladder, heights * ladder[:, -1:])
        tokens = tokens.clamp(max=p.shape[1] - 1)  # NaN logits are reported by the update
        self.logp.append((p.gather(1, tokens) / ladder[:, -1:]).log()[:, 0].float())
        if support is not None:
            tokens = support.gather(1, tokens)
        return torch.full_like(logits, -math.inf).scatter(1, tokens, 0.0)

    def _truncated(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities and ids that are kept. As in transformers, top-p follows top-k."""
        p, ids = p.topk(min(self._top_k or MAX_TOP_K, p.shape[1]))
        if self._top_p is None:
            return p, ids
        total = p.sum(1, keepdim=True) if self._top_k else 1.0
        is_dropped = p.cumsum(1) - p >= self._top_p * total
        return p.masked_fill(is_dropped, 0.0), ids.masked_fill(is_dropped, -1)


class Sampler:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: Config,
        ranks: Distributed,
        stop: Callable[[], bool],
    ) -> None:
        """`model` is the prepared policy. Sampling is cut short as soon as `stop()` holds."""
        self.config, self.ranks, self.stop = config, ranks, stop
        self.model, self.tokenizer = ranks.unwrapped(model), tokenizer
        self.base = self.model.get_base_model() if config.lora_rank else self.model
        if ranks.is_fsdp:
            torch.distributed.fsdp.register_fsdp_forward_method(self.model, "generate")
        ends = self.base.generation_config.eos_token_id
        self.ends = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}

    def __call__(self, prompts: Sequence[list[int]], seed: str) -> list[Completion]:
        """A completion for each prompt. Every rank passes all prompts and gets all completions."""
        numbers, size = self.ranks.share_of(range(len(prompts))), self.config.sample_batch_size
        mine: list[Completion] = []
        for start in range(0, math.ceil(len(prompts) / self.ranks.size), size):
            if part := numbers[start : start + size]:
                mine += self._generate([prompts[i] for i in part], [f"{seed} {i}" for i in part])
            elif self.ranks.shards_weights:  # the others need this rank's part of the weights
                self._generate(prompts[:1], [seed])
        return [completion for theirs in self.ranks.gather(mine) for completion in theirs]

    def text_of(self, completion: Completion) -> str:
        # The end token is no part of the text, even where the tokenizer does not call it special.
        ids = completion.ids if completion.truncated else completion.ids[:-1]
        return self.tokenizer.decode(ids, skip_special_tokens=not self.config.keep_special_tokens)

    @undo.restoring
    @torch.no_grad()
    def _generate(self, prompts: Sequence[list[int]], seeds: list[str]) -> list[Completion]:
        device, pad = self.ranks.device, min(self.ends, default=0)
        rows = [torch.tensor(ids) for ids in prompts]
        ids = pad_sequence(rows, True, pad, "left").to(device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left").to(device)
        draw = _Draw(seeds, self.config)
        # A model's own top-p or repetition penalty would sample from another policy than the
        # one that we train, and `generate` fills in whatever a passed config leaves open.
        plain = transformers.GenerationConfig(
            max_new_tokens=self.config.max_completion_length,
            eos_token_id=sorted(self.ends) or None,
            pad_token_id=pad,
            use_cache=True,
        )
        # A router's loss cannot be computed over a cache.
        routes = getattr(self.base.config.get_text_config(), "output_router_logits", False)
        undo.replace(self.base, generation_config=plain)
        with self.ranks.accelerator.autocast():
            drawn = self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                logits_processor=[draw],
                stopping_criteria=[lambda *_, **__: self.stop()],
                synced_gpus=self.ranks.shards_weights and self.ranks.size > 1,
                **({"output_router_logits": False} if routes else {}),
            )
        tokens, logp = drawn[:, ids.shape[1] :].tolist(), torch.stack(draw.logp, 1).tolist()
        supports = torch.stack(draw.supports, 1).cpu() if draw.supports else [None] * len(prompts)
        return list(map(self._cut, prompts, tokens, logp, supports))

    def _cut(
        self, prompt: list[int], ids: list[int], logp: list[float], support: Tensor | None
    ) -> Completion:
        end = next((i for i, token in enumerate(ids, 1) if token in self.ends), None)
        # `generate` may run a step too many and take its token back, but not from `logp`.
        length = end or len(ids)
        if support is not None:
            support = support[:length, (support[:length] >= 0).any(0)]
        return Completion(prompt, ids[:length], logp[:length], end is None, support)
