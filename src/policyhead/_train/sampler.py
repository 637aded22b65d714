"""Shares a step's prompts out to the ranks, and has the library's sampler complete them."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

from policyhead._head.records import Compute
from policyhead._hf import wrappers
from policyhead._packing.plan import Packing
from policyhead._sample.api import completions_for, distribution_of, end_ids
from policyhead._sample.job import Completion, Job
from policyhead._sample.run import run_job
from policyhead._train.config import MAX_TOP_K, Config
from policyhead._train.distributed import Distributed
from policyhead._train.errors import TrainError, reason


class _Stopped(Exception):
    """A stop was asked for while sampling."""


class Sampler:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: Config,
        ranks: Distributed,
        stop: Callable[[], bool],
        teacher: Any = None,
    ) -> None:
        """`model` is the prepared policy. Sampling is cut short as soon as `stop()` holds."""
        self.config, self.ranks, self.stop, self.tokenizer = config, ranks, stop, tokenizer
        # Ranks that each have all the weights must not wait for one another in a wrapper.
        self.model = model if ranks.shards_weights else ranks.unwrapped(model)
        self.base = wrappers.unwrapped(model)
        self.ends = frozenset({*end_ids(self.base), tokenizer.eos_token_id} - {None})
        if teacher is not None:  # the student learns to say its end token, and would then run on
            self.ends |= set(end_ids(teacher))
        top_k = config.top_k or (None if config.top_p in (None, 1) else MAX_TOP_K)
        self.distribution = distribution_of(config.temperature, top_k, config.top_p, None)

    def __call__(self, prompts: Sequence[list[int]], seed: str) -> list[Completion]:
        """A completion for each prompt. Every rank passes all prompts and gets all completions."""
        numbers = self.ranks.share_of(range(len(prompts)))
        # A seed goes by the place in the whole step, so no draw depends on the rank or the batch.
        seeds = [random.Random(f"{seed} {i}").getrandbits(63) for i in numbers]
        parts = self.ranks.on_all(lambda: self._sample([prompts[i] for i in numbers], seeds))
        return [completion for theirs in parts for completion in theirs]

    def text_of(self, completion: Completion) -> str:
        # The end token is no part of the text, even where the tokenizer does not call it special.
        ids = completion.ids[:-1] if completion.has_stopped else completion.ids
        return self.tokenizer.decode(ids, skip_special_tokens=not self.config.keep_special_tokens)

    def _sample(self, prompts: list[list[int]], seeds: list[int]) -> list[Completion]:
        """After a stop, the completions are unfinished."""
        config, is_sharded = self.config, self.ranks.shards_weights

        def break_off(done: int, total: int) -> None:
            if self.stop():
                raise _Stopped

        def wind_down(done: int, total: int) -> None:
            if self.stop():
                for completion in completions:
                    completion.has_stopped = True

        try:
            completions = completions_for(
                self.base, prompts, config.max_completion_length, 1, seeds
            )
            job = Job(
                completions, self.distribution, self.ends, Packing(), Compute(),
                progress=break_off, most_rows=config.sample_batch_size,
            )  # fmt: skip
            if run_job(self.model, job, may_generate=not is_sharded):
                # In `generate`, the others need this rank's shards for every token, so it must
                # not leave them.
                run_job(self.model, dataclasses.replace(job, progress=wind_down))
        except _Stopped:
            pass
        except ValueError as error:
            raise TrainError(f"cannot sample: {reason(error)}") from error
        return completions
