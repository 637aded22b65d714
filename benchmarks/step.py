"""A whole training step: forward, DAPO loss, backward and AdamW, with each head on one model.

The settings are TRL's defaults: fp32 weights, bf16 autocast and activation checkpointing.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from benchmarks import peers
from benchmarks.inputs import CLIP_HIGH, CLIP_LOW, surrogate
from benchmarks.timing import Contest, Run

Forward = Callable[[], tuple[Tensor, Tensor | None]]  # the loss, and logp


@dataclass(frozen=True)
class Shape:
    name: str
    family: str
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    vocab: int = 151_936
    sequences: int = 8
    prompt: int = 256
    completion: int = 1792
    options: Mapping[str, Any] = field(default_factory=dict)  # more of the config

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        import transformers

        config = transformers.AutoConfig.for_model(
            self.family,
            vocab_size=self.vocab,
            hidden_size=self.width,
            intermediate_size=self.mlp_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            use_cache=False,
            **{"head_dim": self.width // self.heads, "tie_word_embeddings": True, **self.options},
        )
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


class _Step:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        length = shape.prompt + shape.completion
        with device:
            self.model = ph.patch(shape.model().train())
            self.ids = torch.randint(shape.vocab, (shape.sequences, length))
            self.advantages = torch.randn(shape.sequences)
            self.mask = (torch.arange(1, length) >= shape.prompt).repeat(shape.sequences, 1)
        self.model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs={"use_reentrant": False}
        )
        self.targets, self.weights = self.ids[:, 1:], ph.loss_weights(self.mask, "token_mean")
        # All the work of an update, but every contender meets the same weights.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.0, fused=True)
        self.autocast = functools.partial(torch.autocast, device.type, torch.bfloat16)
        self.old_logp = self._exact_logp()  # so that no token is clipped, and none is skipped

    def hidden(self) -> Tensor:
        return self.model.model(self.ids).last_hidden_state[:, :-1]

    @torch.no_grad()
    def _exact_logp(self) -> Tensor:
        """An fp32 head on the backbone's own hidden states."""
        with self.autocast():
            hidden = self.hidden()
        weight = self.model.lm_head.weight
        rows = zip(hidden.float(), self.targets, strict=True)
        losses = [F.cross_entropy(h @ weight.T, t, reduction="none") for h, t in rows]
        return -torch.stack(losses) * self.mask

    def run(self, forward: Forward) -> Run:
        def step() -> dict[str, Tensor]:
            with self.autocast():
                loss, logp = forward()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            return {} if logp is None else {"logp": logp.detach()}

        return step

    def dapo(self, logp: Tensor) -> tuple[Tensor, Tensor]:
        losses = surrogate((logp - self.old_logp).exp(), self.advantages[:, None])
        return (losses * self.weights).sum(), logp

    def floor(self) -> Run:
        """A head with one column."""
        column = self.model.lm_head.weight[0].detach().clone()
        return self.run(lambda: (((self.hidden() @ column) * self.weights).sum(), None))

    def one_call(self) -> Run:
        objective = ph.objectives.dapo(clip_low=CLIP_LOW, clip_high=CLIP_HIGH)
        fields = ("targets", "mask", "advantages", "weights", "old_logp")
        batch = ph.Batch(**{name: getattr(self, name) for name in fields})

        def loss(hidden: Tensor, head: ph.Head) -> ph.LossOutput:
            return ph.linear_policy_loss(hidden[:, :-1], head, batch, objective, entropy=True)

        def forward() -> tuple[Tensor, Tensor]:
            out = self.model(self.ids, policyhead=loss)
            return out.loss, out.logprobs.logp

        return self.run(forward)

    def logprobs(self) -> Run:
        """What a patched TRL trainer runs."""

        def score(hidden: Tensor, head: ph.Head) -> ph.LogProbs:
            options = {"mask": self.mask, "entropy": True}
            return ph.linear_logprobs(hidden[:, :-1], head, self.targets, **options)

        return self.run(lambda: self.dapo(self.model(self.ids, policyhead=score).logp))

    def trl(self) -> Run:
        """TRL's kernel with the arguments that its GRPOTrainer gives it."""
        op = peers.load("trl.kernels.chunked_logprob", "ChunkedLogProbFunction")

        def forward() -> tuple[Tensor, Tensor]:
            hidden, targets = self.hidden()[self.mask], self.targets[self.mask]
            options = (1.0, 32768, None, 1.0, ("log_probs", "entropy"))
            logp = op.apply(hidden, self.model.lm_head.weight, None, targets, *options)[0]
            return self.dapo(torch.zeros_like(self.old_logp).masked_scatter(self.mask, logp))

        return self.run(forward)


def contest(shape: Shape, device: torch.device) -> Contest:
    step = _Step(shape, device)
    # The weights and AdamW's two moments outlast a step, so no peak includes them.
    resident = 3 * sum(p.nbytes for p in step.model.parameters()) / 2**30
    title = (
        f"Training step, {shape.name} ({shape.sequences} sequences of {shape.prompt} + "
        f"{shape.completion:,} tokens; peak is above {resident:.1f} GiB of weights and moments)"
    )
    contenders = {
        "floor: no head": step.floor,
        "policyhead": step.one_call,
        "policyhead, linear_logprobs": step.logprobs,
        "TRL": step.trl,
    }
    return Contest(title, contenders, {"logp": step.old_logp})


SHAPES = {
    "step-0.5b": Shape("Qwen2.5-0.5B", "qwen2", 896, 4864, 24, 14, 2),
    "step-1.7b": Shape("Qwen3-1.7B", "qwen3", 2048, 6144, 28, 16, 8),
}
CASES = {name: functools.partial(contest, shape) for name, shape in SHAPES.items()}
