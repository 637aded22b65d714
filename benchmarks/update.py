"""A whole update, from lists of token ids to AdamW's step, beside its floor and the usual ways.

The settings are TRL's defaults: fp32 weights, bf16 autocast, activation checkpointing and SDPA.
Every contender makes an on-policy DAPO step and reports the entropy.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers, sampling, step
from benchmarks.inputs import surrogate
from benchmarks.timing import Contest, Run
from benchmarks.workloads import WORKLOADS, Sample, Workload
from policyhead._runtime import measure

MAX_TOKENS = 16_384  # in one pass, for the other contenders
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
        trained = [x for x in model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
        for parameter in trained:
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
        dtypes = {x: x.dtype for x in self.model.parameters()}
        for parameter in dtypes:
            parameter.data = parameter.data.float()
        for prompt, completion, advantage in (x for x in self.samples if x.advantage):
            ids = self.tensor([prompt + completion[:-1]])
            logits = self.model(ids, logits_to_keep=len(completion)).logits[0]
            losses = F.cross_entropy(logits, self.tensor(completion), reduction="sum")
            (advantage * losses / self.live).backward()
        gradient = {"d model": sampled_gradient(self.model)}
        self.optimizer.zero_grad()
        for parameter, dtype in dtypes.items():
            parameter.data = parameter.data.to(dtype)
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
                [[-1] * (left - len(p)) + p + c + [-1] * (right - len(c)) for p, c, _ in part]
            )
            ids, real = ids.clamp(min=0), ids >= 0  # a real rollout may hold the id 0
            with self.autocast():
                hidden = self.model.model(ids, attention_mask=real.long()).last_hidden_state
                loss = self._trls_loss(hidden[:, left - 1 : -1][real[:, left:]], part)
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

    def ours(self, ties: Any = "score", memory_bytes: int | None = None) -> ph.StepOutput:
        prompts, completions, advantages = zip(*self.samples, strict=True)
        rollouts = ph.Rollouts(
            prompt_ids=prompts, completion_ids=completions, advantages=advantages
        )
        limit = None if self.max_tokens == MAX_TOKENS else self.max_tokens
        packing = ph.Packing(max_tokens=limit, memory_bytes=memory_bytes, ties=ties)
        options = {"entropy": True, "packing": packing}
        with self.autocast():
            return ph.forward_backward(self.model, rollouts, ph.objectives.dapo(), **options)

    def contenders(self) -> dict[str, Callable[[], Run]]:
        ways = {
            "padded, as in TRL": self.padded,
            "no padding, as in verl": self.unpadded,
            "policyhead": self.ours,
            'policyhead, ties="skip"': functools.partial(self.ours, "skip"),
            "policyhead, in 10 GiB": functools.partial(self.ours, memory_bytes=10 << 30),
            "policyhead, in 5 GiB": functools.partial(self.ours, memory_bytes=5 << 30),
        }
        return {name: functools.partial(self.run, way) for name, way in ways.items()}


def build(shape: step.Shape, device: torch.device) -> Any:
    return _checkpointed(sampling.Model(shape).build(device))


def _checkpointed(model: Any) -> Any:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _matrices(config: Any) -> list[tuple[int, int]]:
    """The inputs and outputs of a layer's four matmuls."""
    width, inner = config.hidden_size, config.intermediate_size
    heads, keys = (
        x * config.head_dim for x in (config.num_attention_heads, config.num_key_value_heads)
    )
    return [(width, heads + 2 * keys), (heads, width), (width, 2 * inner), (inner, width)]


def matmul_rate(config: Any, device: torch.device) -> float:
    """The FLOP/s that the device sustains on a layer's matmuls and their gradients, in bf16."""
    tokens, rounds = (8192, 2 * config.num_hidden_layers) if device.type == "cuda" else (64, 1)
    randn = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    operands = [(randn(tokens, i), randn(o, i), randn(tokens, o)) for i, o in _matrices(config)]

    def multiply() -> None:
        for states, weight, grad in operands * rounds:
            torch.mm(states, weight.T), torch.mm(grad, weight), torch.mm(grad.T, states)

    multiply()  # the clock settles
    work = 6 * tokens * rounds * sum(i * o for i, o in _matrices(config))
    return work / min(measure.seconds(multiply, device) for _ in range(4))


def least_flops(config: Any, samples: Sequence[Sample], is_frozen: bool) -> float:
    """Of each distinct token once: a forward, and a backward unless it is only in ties."""
    layers, weights = config.num_hidden_layers, sum(i * o for i, o in _matrices(config))

    def forward(samples: Sequence[Sample]) -> tuple[float, float]:
        tokens, pairs, before = 0, 0.0, list[int]()
        for row in sorted(x.prompt + x.completion[:-1] for x in samples):
            shared, before = sum(itertools.takewhile(bool, map(operator.eq, before, row))), row
            tokens, pairs = tokens + len(row) - shared, pairs + (len(row) ** 2 - shared**2) / 2
        head = sum(len(x.completion) for x in samples) * config.hidden_size * config.vocab_size
        attention = 4 * pairs * config.num_attention_heads * config.head_dim * layers
        return 2 * (tokens * weights * layers + head), attention

    linear, attention = forward([x for x in samples if x.advantage])
    return sum(forward(samples)) + linear * (1 if is_frozen else 2) + 2.5 * attention


def contest(name: str, workload: Workload, model: sampling.Model, device: torch.device) -> Contest:
    return contest_on(name, workload.samples(model.shape.vocab), model, device)


def contest_on(
    name: str, samples: Sequence[Sample], model: sampling.Model, device: torch.device
) -> Contest:
    update = Update(_checkpointed(model.build(device)), samples)
    work, config = update.ours().work, update.model.config
    update.optimizer.zero_grad()
    title = (
        f"Update, {name} ({model.shape.name}{' with LoRA' * model.lora}; {work.given:,} tokens "
        f"given, {work.run:,} run, {work.backpropagated:,} backpropagated; {work.passes} passes)"
    )
    longest = max(len(x.prompt) + len(x.completion) for x in samples)
    truth = update.exact() if longest <= _LONGEST_IN_FP32 else None
    rate = matmul_rate(config, device)
    least = least_flops(config, samples, model.lora) / rate
    floor = f"floor: matmuls at {rate / 1e12:.3g} TFLOP/s", least
    return Contest(title, update.contenders(), truth, takes_seconds=True, floor=floor, by_kind=True)


_QWEN3_SMALL = step.Shape("Qwen3-0.6B", "qwen3", 1024, 3072, 28, 16, 8, options={"head_dim": 128})
_USUAL = sampling.Model(step.SHAPES["step-1.7b"])
MODELS = {
    "1.7b": _USUAL,
    "0.6b": sampling.Model(_QWEN3_SMALL),
    "8b-lora": sampling.MODELS["8b-lora"],
    "tiny": sampling.Model(step.Shape("a tiny Qwen3", "qwen3", 32, 64, 1, 2, 1)),  # for a CPU
}
SETTINGS = {
    **{name: (workload, _USUAL) for name, workload in WORKLOADS.items()},
    **{name: (WORKLOADS["short"], MODELS[name]) for name in ("8b-lora", "0.6b")},
}
CASES = {f"update-{name}": functools.partial(contest, name, *x) for name, x in SETTINGS.items()}
