"""A whole update, from lists of token ids to AdamW's step, beside the usual ways to make it.

The settings are TRL's defaults: fp32 weights, bf16 autocast, activation checkpointing and SDPA.
Every contender makes an on-policy DAPO step and reports the entropy.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers, step
from benchmarks.inputs import surrogate
from benchmarks.timing import Contest, Run
from benchmarks.workloads import WORKLOADS, Sample, Workload

MAX_TOKENS = 16_384  # in one pass, for every contender
_LONGEST_IN_FP32 = 8192  # above this, the fp32 update would take many minutes
_STRIDE = 101  # errors are taken over every so-manyth entry of the gradient


def _varlen(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """The FlashAttention 2 that torch ships, on sequences laid end to end."""
    operands = (x[0].transpose(0, 1).bfloat16() for x in (query, key, value))
    bounds, longest = options["bounds"], options["longest"]
    out = torch.ops.aten._flash_attention_forward(
        *operands, bounds, bounds, longest, longest, 0.0, True, False, scale=options["scaling"]
    )
    return out[0][None], None


def sampled_gradient(model: Any) -> Tensor:
    return torch.cat([p.grad.flatten()[::_STRIDE] for p in model.parameters() if p.requires_grad])


class Update:
    def __init__(self, model: Any, samples: Sequence[Sample], max_tokens: int = MAX_TOKENS) -> None:
        self.model, self.samples, self.max_tokens = model, samples, max_tokens
        self.device, self.live = model.device, sum(len(x.completion) for x in samples)
        self.tensor = functools.partial(torch.tensor, device=self.device)
        self.autocast = functools.partial(torch.autocast, self.device.type, torch.bfloat16)
        # All the work of an update, but every contender meets the same weights.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()  # allocates its moments, which no peak should include
        self.optimizer.zero_grad()

    def run(self, accumulate: Callable[[], object]) -> Run:
        """Only the first call, which is not timed, returns the gradient."""
        calls = itertools.count()

        def update() -> dict[str, Tensor]:
            accumulate()
            self.optimizer.step()
            gradient = {} if next(calls) else {"d model": sampled_gradient(self.model)}
            self.optimizer.zero_grad()
            return gradient

        return update

    def exact(self) -> dict[str, Tensor]:
        """Each rollout alone in fp32, through the model's own logits. A tie would add 0."""
        for prompt, completion, advantage in (x for x in self.samples if x.advantage):
            ids = self.tensor([prompt + completion[:-1]])
            logits = self.model(ids, logits_to_keep=len(completion)).logits[0]
            losses = F.cross_entropy(logits, self.tensor(completion), reduction="sum")
            (advantage * losses / self.live).backward()
        gradient = {"d model": sampled_gradient(self.model)}
        self.optimizer.zero_grad()
        return gradient

    def _trls_loss(self, hidden: Tensor, samples: Sequence[Sample]) -> Tensor:
        """TRL's head on the completions' hidden states, as its GRPOTrainer calls it."""
        op = peers.load("trl.kernels.chunked_logprob", "ChunkedLogProbFunction")
        targets = self.tensor([token for x in samples for token in x.completion])
        advantages = self.tensor([x.advantage for x in samples for _ in x.completion])
        options = (1.0, 32768, None, 1.0, ("log_probs", "entropy"))
        logp = op.apply(hidden, self.model.lm_head.weight, None, targets, *options)[0]
        return surrogate((logp - logp.detach()).exp(), advantages).sum() / self.live

    def padded(self) -> None:
        """As in TRL: prompts padded on the left to the step's longest, completions on the right.

        TRL 1.20 sorts a step's rows by the completion's length, and so does this.
        """
        samples = sorted(self.samples, key=lambda x: len(x.completion))
        left = max(len(x.prompt) for x in samples)
        rows = max(1, self.max_tokens // (left + len(samples[-1].completion)))
        for first in range(0, len(samples), rows):
            part = samples[first : first + rows]
            right = len(part[-1].completion)
            ids = self.tensor(
                [[0] * (left - len(p)) + p + c + [0] * (right - len(c)) for p, c, _ in part]
            )
            with self.autocast():
                hidden = self.model.model(ids, attention_mask=(ids != 0).long()).last_hidden_state
                loss = self._trls_loss(hidden[:, left - 1 : -1][ids[:, left:] != 0], part)
            del hidden
            loss.backward()

    @contextlib.contextmanager
    def _varlen_attention(self) -> Iterator[None]:
        """On the CPU, transformers keeps the sequences apart with a mask."""
        from transformers import AttentionInterface

        AttentionInterface.register("varlen", _varlen)
        self.model.config._attn_implementation = "varlen" if self.device.type == "cuda" else "sdpa"
        try:
            yield
        finally:
            self.model.config._attn_implementation = "sdpa"

    def unpadded(self) -> None:
        """As in verl: sequences lie end to end, in the fewest micro-batches, filled evenly."""

        def tokens(samples: Sequence[Sample]) -> int:
            return sum(len(x.prompt) + len(x.completion) - 1 for x in samples)

        longest_first = sorted(self.samples, key=lambda x: -tokens([x]))
        for count in itertools.count(
            min(-(-tokens(self.samples) // self.max_tokens), len(self.samples))
        ):
            parts: list[list[Sample]] = [[] for _ in range(count)]
            for sample in longest_first:
                min(parts, key=tokens).append(sample)
            if all(tokens(part) <= self.max_tokens or len(part) == 1 for part in parts):
                break
        for part in parts:
            lengths = [tokens([x]) for x in part]
            bounds = [0, *itertools.accumulate(lengths)]
            ids = self.tensor([[token for x in part for token in x.prompt + x.completion[:-1]]])
            positions = torch.cat([torch.arange(n) for n in lengths]).to(self.device)[None]
            ends = zip(bounds[1:], part, strict=True)
            scored = torch.cat([torch.arange(end - len(x.completion), end) for end, x in ends])
            varlen = {"bounds": self.tensor(bounds).int(), "longest": max(lengths)}
            with self._varlen_attention():
                with self.autocast():
                    hidden = self.model.model(ids, position_ids=positions, **varlen)[0]
                    loss = self._trls_loss(hidden[0, scored], part)
                del hidden
                loss.backward()

    def ours(self, ties: Any = "score") -> ph.StepOutput:
        prompts, completions, advantages = zip(*self.samples, strict=True)
        rollouts = ph.Rollouts(
            prompt_ids=prompts, completion_ids=completions, advantages=advantages
        )
        limit = None if self.max_tokens == MAX_TOKENS else self.max_tokens  # that is its default
        options = {"entropy": True, "packing": ph.Packing(max_tokens=limit, ties=ties)}
        with self.autocast():
            return ph.forward_backward(self.model, rollouts, ph.objectives.dapo(), **options)

    def contenders(self) -> dict[str, Callable[[], Run]]:
        ways = {
            "padded, as in TRL": self.padded,
            "no padding, as in verl": self.unpadded,
            "policyhead": self.ours,
            'policyhead, ties="skip"': functools.partial(self.ours, "skip"),
        }
        return {name: functools.partial(self.run, way) for name, way in ways.items()}


def build(shape: step.Shape, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        model = shape.model().train()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model


def contest(name: str, workload: Workload, shape: step.Shape, device: torch.device) -> Contest:
    samples = workload.samples(shape.vocab)
    update = Update(build(shape, device), samples)
    work = update.ours().work
    update.optimizer.zero_grad()
    title = (
        f"Update, {name} ({shape.name}; {work.given:,} tokens given, {work.run:,} run, "
        f"{work.backpropagated:,} backpropagated)"
    )
    longest = max(len(x.prompt) + len(x.completion) for x in samples)
    truth = update.exact() if longest <= _LONGEST_IN_FP32 else None
    return Contest(title, update.contenders(), truth, takes_seconds=True)


CASES = {
    f"update-{name}": functools.partial(contest, name, workload, step.SHAPES["step-1.7b"])
    for name, workload in WORKLOADS.items()
}
