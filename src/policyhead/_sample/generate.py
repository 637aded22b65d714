"""Samples from any causal model through its own `generate`, with our streams and our drawing.

Some models' `generate` is wrong under left padding, and a few models' cache is wrong in a batch.
So a trial finds the first of three ways that gives the model's own logits.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from policyhead._head.records import Compute
from policyhead._hf import adapters, foreign, overrides, parallel, trial, wrappers
from policyhead._hf.layout import Layout, Positions
from policyhead._hf.profile import Profile
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._runtime import checks, collectives, undo
from policyhead._runtime.operands import upload
from policyhead._sample import budget
from policyhead._sample.draw import Drawer
from policyhead._sample.job import Completion, Job, uniforms
from policyhead._update.ragged import RaggedIds

# Left-padded batches; batches of equal prompts' lengths; and those with no cache at all.
Way = Literal["padded", "by length", "uncached"]
# Gets each row's next logits, and returns their tokens and whether all the rows are done.
Choose = Callable[[Tensor], tuple[Tensor, bool]]
_MOST_ROWS, _TRIAL_STEPS = 64, 3
_SETTINGS = overrides.constant("generation_config", when_compiled=None)


def _steps_that_a_cache_lasts(positions: Positions, length: int) -> float:
    """From a row of that length on. Other rotary frequencies make all its stored keys wrong."""
    if positions.rescaled_above is None:
        return math.inf
    if length <= positions.rescaled_above:
        return positions.rescaled_above - length + 1
    return 1 if positions.is_dynamic else math.inf


def _match_rescaling_to_mode(backbone: Any) -> None:
    """RWKV divides its weights in its first forward in eval mode."""
    if backbone.training == backbone.layers_are_rescaled:
        backbone._rescale_layers()


class Generator:
    """Holds the model in eval mode until the block ends. A sharded model's ranks keep in step."""

    def __init__(
        self, wrapper: Any, layout: Layout, group: "collectives.ProcessGroup | None"
    ) -> None:
        import transformers

        self._wrapper, self._layout, self._group = wrapper, layout, group
        self._model, self._outer = wrappers.unwrapped(wrapper), wrappers.generating(wrapper)
        self._idle: list[int] = ordinary_ids(self._model, 2).tolist()
        if hasattr(backbone := self._model.base_model, "_rescale_layers"):
            undo.on_exit(lambda: _match_rescaling_to_mode(backbone))
        undo.on_exit(lambda: parallel.reshard(wrapper))
        self._runner = Runner(
            wrapper, self._model, Layout("alone"), Compute(backend="torch"), evaluating=True
        ).hold()
        # The model's own top-p or repetition penalty would sample from another policy than the
        # one that is trained, and `generate` fills in whatever a passed config leaves open.
        # PEFT hands its config down, which under prompt tuning reaches the backbone.
        empty = transformers.GenerationConfig()
        for holder in self._outer, self._model, self._model.base_model:
            self._runner.overrides.set(holder, _SETTINGS, empty)
        # The caller's autocast would keep its 16-bit copies past the next optimizer step.
        undo.on_exit(torch.clear_autocast_cache)

    def _autocast(self) -> Any:
        dtype = self._layout.autocast
        return torch.autocast(self._layout.device.type, dtype, dtype is not None)

    def _last_logits(self, ids: Tensor) -> Tensor:
        with undo.block(), self._autocast():
            undo.on_exit(lambda: adapters.drop_replay_hooks(wrappers.modules(self._model)))
            return self._runner.call({"input_ids": ids, "use_cache": False}).logits[:, -1]

    def _uploaded(self, values: Any) -> Tensor:
        return upload(torch.tensor(values, device="cpu"), self._runner.device)

    def _generate(self, ids: Tensor, mask: Tensor, steps: int, choose: Choose) -> None:
        done = [False]

        def process(_: Tensor, logits: Tensor) -> Tensor:
            tokens, done[0] = choose(logits)
            return torch.full_like(logits, -math.inf).scatter(1, tokens[:, None], 0.0)

        has_routers = hasattr(self._model.config.get_text_config(), "output_router_logits")
        with undo.block(), self._autocast():
            undo.on_exit(lambda: adapters.drop_row_hooks(wrappers.modules(self._model)))
            self._runner.overrides.calling()
            self._outer.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=steps, do_sample=False,
                use_cache=True, pad_token_id=self._idle[0], synced_gpus=False,
                logits_processor=[process], stopping_criteria=[lambda *_, **__: done[0]],
                **{"output_router_logits": False} if has_routers else {},
            )  # fmt: skip

    def run(self, way: Way, prompts: Sequence[list[int]], steps: int, choose: Choose) -> None:
        """Go on until `choose` says that all are done, which must be within `steps`.

        Every rank makes the same number of passes. One that is done, or has no prompts, runs idle
        tokens, since its own rows might outgrow the model's positions.
        """
        (positions,), drawn = self._layout.positions, list[Tensor]()
        is_done, all_are_done = not prompts, False

        def step(logits: Tensor) -> tuple[Tensor, bool]:
            nonlocal is_done, all_are_done
            with collectives.failing_together(self._group, self._layout.device) as done:
                tokens, is_done = (logits.argmax(1), True) if is_done else choose(logits)
                drawn.append(tokens.to(self._runner.device))
                done.mine = is_done
            all_are_done = all(done.everyone)
            return drawn[-1].to(logits.device), is_done

        def advance(ids: Tensor, mask: Tensor, most: int, then: Choose) -> None:
            if way == "uncached":
                then(self._last_logits(ids))
            else:
                self._generate(ids, mask, most, then)

        idle, width = self._uploaded([self._idle]), max(map(len, prompts), default=0)
        ids = self._uploaded([x[-1:] * (width - len(x)) + x for x in prompts])
        mask = self._uploaded([[0] * (width - len(x)) + [1] * len(x) for x in prompts])
        if positions.is_dynamic:  # a short call resets the frequencies that a longer one has left
            self._last_logits(idle)
        with contextlib.nullcontext() if way == "uncached" else self._root_gathered():
            while not is_done:
                rows = torch.column_stack([ids, *drawn])
                most = min(steps - len(drawn), _steps_that_a_cache_lasts(positions, rows.shape[1]))
                advance(rows, F.pad(mask, (0, len(drawn)), value=1), int(most), step)
            while not all_are_done:
                advance(idle, torch.ones_like(idle), 1, step)

    def _root_gathered(self) -> Any:
        """`generate` goes past the forward in which FSDP's root would gather its weights."""
        if units := parallel.fsdp2_units(self._wrapper):
            units[0].unshard()
        if units := parallel.fsdp1_units(self._wrapper):
            return units[0].summon_full_params(units[0], recurse=False, writeback=False)
        return contextlib.nullcontext()

    def _is_right(self, way: Way, prompts: list[list[int]]) -> bool:
        """Whether a few steps of that way give the logits of the model's plain forward."""
        token, found = self._idle[1], list[Tensor]()

        def force(logits: Tensor) -> tuple[Tensor, bool]:
            found.append(logits.clone())
            return torch.full((len(prompts),), token, device="cpu"), len(found) == _TRIAL_STEPS

        expected = [
            torch.cat(
                [self._last_logits(self._uploaded([x + [token] * i])) for i in range(_TRIAL_STEPS)]
            )
            for x in prompts
        ]
        try:
            self.run(way, prompts, _TRIAL_STEPS, force)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return False
        # Row by row, or the median of `agree` might pass over the one that is padded.
        rows = zip(torch.stack(found, 1), expected, strict=True)
        return all(trial.agree(*pair, self._layout.is_rounded) for pair in rows)

    def _find_way(self) -> Way:
        layout, ids = self._layout, ordinary_ids(self._model, 19).tolist()[3:]
        if layout.kind == "alone":
            return "uncached"
        cases: dict[Way, list[list[int]]] = {
            "padded": [ids[:12], ids[12:]],
            "by length": [ids[:6], ids[6:12]],
        }
        # In 16 bits, only the layout's exact trial can see a small leak from the padding.
        if layout.is_rounded and layout.why_not_left_padding:
            del cases["padded"]
        for way, prompts in cases.items():
            if all(collectives.gather(self._is_right(way, prompts), self._group, layout.device)):
                return way
        return "uncached"

    def _way(self) -> Way:
        """Foreign code may act otherwise in each call, so no earlier trial holds for it."""
        is_foreign = bool(foreign.code_in(wrappers.modules(self._wrapper)))
        if any(collectives.gather(is_foreign, self._group, self._layout.device)):
            return self._find_way()
        return Profile.of(self._model).finding(self._layout, "way", self._find_way, self._group)

    def _batches(self, job: Job, way: Way, memory: int) -> Iterator[list[Completion]]:
        model, layout, (positions,) = self._model, self._layout, self._layout.positions
        layers = getattr(model.config.get_text_config(), "num_hidden_layers", 1)
        per_token = 2 * layers * wrappers.token_embedding(model).embedding_dim
        per_token = per_token * layout.dtype.itemsize + budget.Weights.of(model, layout).per_token
        per_token += 4 * layout.outputs * (way == "uncached")
        per_row = job.distribution.bytes_per_logit() * layout.outputs
        most_rows = 1 if layout.kind == "alone" else job.most_rows or _MOST_ROWS
        # A finished row runs on with its batch, but must not pass the model's last position.
        most_asked = max((len(x.prompt) + x.limit for x in job.completions), default=0)

        def fit_together(batch: list[Completion]) -> bool:
            width = len(batch[-1].prompt)
            longest = width + max(x.limit for x in batch) - 1  # the last token is never run
            # Padding counts towards the length by which a model treats its positions.
            may_pad = way == "padded" and not positions.regime(longest)
            return (
                len(batch) <= most_rows
                and (may_pad or len(batch[0].prompt) == width)
                and longest < most_asked
                and len(batch) * width <= (job.packing.max_tokens or math.inf)
                and len(batch) * (per_row + per_token * longest) <= memory
            )

        batch: list[Completion] = []
        for completion in sorted(job.completions, key=lambda x: len(x.prompt)):
            if batch and not fit_together([*batch, completion]):
                yield batch
                batch = []
            batch.append(completion)
        if batch:
            yield batch

    def _as_its_peers(self, job: Job) -> int:
        """Tensor-parallel ranks must run the same tokens. So they take the random streams of the
        first, and the least of their budgets, which is returned.
        """
        memory = budget.memory_for(job, self._layout.device)
        for group in parallel.tensor_parallel_groups(self._wrapper):
            mine = memory, [x.stream for x in job.completions]
            everyone = collectives.gather(mine, group, self._layout.device)
            memory = min(size for size, _ in everyone)
            for completion, stream in zip(job.completions, everyone[0][1], strict=True):
                completion.stream = stream
        return memory

    def complete(self, job: Job) -> None:
        """Run all the job's completions to their ends."""
        device, way = self._layout.device, self._way()
        batches = list(self._batches(job, way, self._as_its_peers(job)))
        drawer = Drawer(job.distribution, device, "torch")
        # A rank that has run out of prompts still has shards that the others need.
        batches += [[]] * (
            max(collectives.gather(len(batches), self._group, device)) - len(batches)
        )
        for batch in batches:
            steps = max((x.limit for x in batch), default=0)
            choose = functools.partial(_draw_next, job, drawer, batch)
            self.run(way, [x.prompt for x in batch], steps, choose)
        if self._layout.positions[0].is_dynamic:
            self._last_logits(self._uploaded([self._idle]))


def _draw_next(
    job: Job, drawer: Drawer, batch: list[Completion], logits: Tensor
) -> tuple[Tensor, bool]:
    wide = logits.to(checks.accum_dtype(logits.dtype), copy=True)
    drawn = drawer(wide, upload(uniforms(batch, 1)[0], logits.device))
    ids, logp = drawn.tokens.tolist(), drawn.logp.tolist()
    for row, completion in enumerate(batch):
        if completion.remaining:
            kept = None if drawn.kept is None else drawn.kept[row].nonzero().T.cpu()
            support = None if kept is None else RaggedIds.of_padded(kept)
            job.extend(completion, ids[row : row + 1], logp[row : row + 1], support)
    job.report()
    return drawn.tokens, not any(x.remaining for x in batch)
