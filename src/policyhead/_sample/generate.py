"""Samples from any causal model through its own `generate`, with our streams and our drawing.

Some models' `generate` is wrong under left padding, and a few models' cache is wrong in a batch.
So a trial finds the first of three ways that gives the model's own logits.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from policyhead._head.records import Compute
from policyhead._hf import adapters, overrides, parallel, trial, wrappers
from policyhead._hf.layout import Layout
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._runtime import checks, collectives, undo
from policyhead._runtime.operands import upload
from policyhead._sample import budget
from policyhead._sample.draw import Drawer
from policyhead._sample.job import Completion, Job, uniforms
from policyhead._update.ragged import RaggedIds

# Left-padded batches; batches of equal prompts' lengths; and those with no cache at all.
Way = Literal["padded", "by length", "uncached"]
# Gets each row's next logits, and returns its token and whether it is done.
Choose = Callable[[Tensor], tuple[Tensor, list[bool]]]
_MOST_ROWS = 64
_SETTINGS = overrides.constant("generation_config", when_compiled=None)


class Generator:
    """Holds the model in eval mode until the block ends. A sharded model's ranks keep in step."""

    def __init__(
        self, wrapper: Any, layout: Layout, group: "collectives.ProcessGroup | None"
    ) -> None:
        import transformers

        self._wrapper, self._layout, self._group = wrapper, layout, group
        self._model, chain = wrappers.unwrapped(wrapper), list(wrappers.nested(wrapper))
        # PEFT's own `generate` brings in its prompts and its rows' offsets.
        self._outer = next(
            (x for x in chain if wrappers.is_a(x, "peft.peft_model", "PeftModel")), self._model
        )
        if hasattr(backbone := self._model.base_model, "_rescale_layers"):  # RWKV's, by its mode
            undo.on_exit(
                lambda: (
                    backbone.training == backbone.layers_are_rescaled and backbone._rescale_layers()
                )
            )
        undo.on_exit(lambda: parallel.reshard(wrapper))
        self._runner = Runner(
            wrapper, self._model, Layout("alone"), Compute(backend="torch"), evaluating=True
        ).hold()
        # The model's own top-p or repetition penalty would sample from another policy than the
        # one that is trained, and `generate` fills in whatever a passed config leaves open.
        for holder in {id(x): x for x in (self._outer, self._model)}.values():
            self._runner.overrides.set(holder, _SETTINGS, transformers.GenerationConfig())

    def _autocast(self) -> Any:
        dtype = self._layout.autocast
        return torch.autocast(self._layout.device.type, dtype, dtype is not None)

    def _last_logits(self, ids: Tensor) -> Tensor:
        with undo.block(), self._autocast():
            undo.on_exit(lambda: adapters.drop_replay_hooks(wrappers.modules(self._model)))
            return self._runner.call({"input_ids": ids, "use_cache": False}).logits[:, -1]

    def run(self, way: Way, prompts: Sequence[list[int]], steps: int, choose: Choose) -> None:
        """With several ranks, `steps` must be the same on all."""
        width, pad, device = max(map(len, prompts)), prompts[0][-1], self._runner.device
        rows = [
            ([pad] * (width - len(x)) + x, [0] * (width - len(x)) + [1] * len(x)) for x in prompts
        ]
        ids, mask = upload(torch.tensor(rows, device="cpu"), device).unbind(1)
        done = [False] * len(prompts)

        def all_done() -> bool:
            return all(collectives.gather(all(done), self._group, device))

        def process(_: Tensor, logits: Tensor) -> Tensor:
            tokens, done[:] = choose(logits)
            return torch.full_like(logits, -math.inf).scatter(1, tokens[:, None], 0.0)

        if way == "uncached":
            while not all_done():
                tokens = process(ids, self._last_logits(ids)).argmax(1, keepdim=True)
                ids = torch.cat([ids, tokens.to(device)], 1)
            return
        has_routers = hasattr(self._model.config.get_text_config(), "output_router_logits")
        with undo.block(), self._autocast(), self._root_gathered():
            self._runner.overrides.calling()
            self._outer.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=steps, do_sample=False,
                use_cache=True, pad_token_id=pad, synced_gpus=False, logits_processor=[process],
                stopping_criteria=[lambda *_, **__: all_done()],
                **{"output_router_logits": False} if has_routers else {},
            )  # fmt: skip

    def _root_gathered(self) -> Any:
        """`generate` goes past the forward in which FSDP's root would gather its weights."""
        for unit in parallel.fsdp2_units(self._wrapper)[:1]:
            unit.unshard()
        for unit in parallel.fsdp1_units(self._wrapper)[:1]:
            return unit.summon_full_params(unit, recurse=False, writeback=False)
        return contextlib.nullcontext()

    def find_way(self) -> Way:
        layout = self._layout
        if layout.kind == "alone":
            return "uncached"
        token, *ids = ordinary_ids(self._model, 20).tolist()
        cases: dict[Way, list[list[int]]] = {
            "padded": [ids[:12], ids[12:16]],
            "by length": [ids[:6], ids[6:12]],
        }
        for way, prompts in cases.items():
            found: list[Tensor] = []

            def force(logits: Tensor, found: list[Tensor] = found) -> tuple[Tensor, list[bool]]:
                found.append(logits.clone())
                return torch.full((2,), token, device=logits.device), [len(found) >= 3] * 2

            rows = [x + [token] * step for step in range(3) for x in prompts]
            expected = [
                self._last_logits(upload(torch.tensor([x], device="cpu"), self._runner.device))
                for x in rows
            ]
            try:
                self.run(way, prompts, 3, force)
            except torch.OutOfMemoryError:
                raise
            except Exception:
                continue
            # The median of `agree` must not pass over the one row that is padded.
            parts = zip(
                torch.stack(found[:3], 1),
                torch.cat(expected).unflatten(0, (3, 2)).unbind(1),
                strict=True,
            )
            is_right = all(trial.agree(*pair, layout.is_rounded) for pair in parts)
            # In 16 bits, only the layout's exact trial can see a small leak from the padding.
            is_right &= not (way == "padded" and layout.is_rounded and layout.left_padding)
            if all(collectives.gather(is_right, self._group, layout.device)):
                return way
        return "uncached"


def _batches(job: Job, model: Any, layout: Layout, way: Way) -> Iterator[list[Completion]]:
    config, memory = model.config.get_text_config(), budget.memory_for(job, layout.device)
    hidden = wrappers.token_embedding(model).embedding_dim
    per_token = 2 * getattr(config, "num_hidden_layers", 1) * hidden * layout.dtype.itemsize
    per_token += budget.Weights.of(model, layout).per_token + 4 * layout.outputs * (
        way == "uncached"
    )
    by_length = sorted(job.completions, key=lambda x: len(x.prompt))
    for _, group in itertools.groupby(by_length, lambda x: 0 if way == "padded" else len(x.prompt)):
        members = list(group)
        width = len(members[-1].prompt)
        per_row = per_token * (width + max(x.limit for x in members))
        per_row += job.distribution.bytes_per_logit() * layout.outputs
        limits = memory // per_row, (job.packing.max_tokens or _MOST_ROWS * width) // width
        size = 1 if layout.kind == "alone" else max(1, min(*limits, job.most_rows or _MOST_ROWS))
        yield from (members[first : first + size] for first in range(0, len(members), size))


def sample(job: Job, generator: Generator, layout: Layout, way: Way) -> None:
    model, group, device = generator._model, generator._group, layout.device
    drawer, batches = (
        Drawer(job.distribution, device, "torch"),
        list(_batches(job, model, layout, way)),
    )
    for number in range(max(collectives.gather(len(batches), group, device))):
        # A rank that has run out of prompts still has shards that the others need.
        idle = Completion(0, ordinary_ids(model, 2).tolist(), limit=0, stream=0)
        batch = batches[number] if number < len(batches) else [idle]

        def choose(logits: Tensor, batch: list[Completion] = batch) -> tuple[Tensor, list[bool]]:
            wide = logits.to(checks.accum_dtype(logits.dtype), copy=True)
            drawn = drawer(wide, upload(uniforms(batch, 1)[0], logits.device))
            ids, logp = drawn.tokens.tolist(), drawn.logp.tolist()
            for row, completion in enumerate(batch):
                if completion.remaining:
                    kept = None if drawn.kept is None else drawn.kept[row].nonzero().T.cpu()
                    support = None if kept is None else RaggedIds.of_padded(kept)
                    job.extend(completion, ids[row : row + 1], logp[row : row + 1], support)
            job.report()
            return drawn.tokens, [not x.remaining for x in batch]

        steps = max(collectives.gather(max(x.limit for x in batch), group, device))
        generator.run(way, [x.prompt for x in batch], steps, choose)
