"""Compares a calculation and its gradients with plain PyTorch in float64, for `doctor` and `demo`.

The plain calculations share no code with those that they are compared to.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import policyhead as ph
from policyhead._backends.interface import BackendName
from policyhead._packing.attention import tree_attention
from policyhead._runtime import measure
from policyhead._runtime.operands import AttentionRules

# A function of some inputs, which returns a loss and the values that the loss was formed from.
Calculation = Callable[..., tuple[Tensor, Tensor]]
Row = tuple[str, str, float, float]  # a call, one of its results, the error and its limit

VALUE_LIMIT = 1e-4  # logits rounded to 16 bits would miss it
GRADIENT_LIMITS = {"bfloat16": 5e-3, "float16": 6e-4, "float32": 1e-5}
# Attention rounds its probabilities, its output and each gradient to the dtype.
ATTENTION_LIMITS = {"bfloat16": 8e-3, "float16": 1e-3, "float32": 1e-5}
# A whole model rounds every activation. These bound a token's logp, and each gradient in norm.
MODEL_LIMITS = {"bfloat16": (2e-1, 1e-1), "float16": (3e-2, 2e-2), "float32": (1e-4, 1e-4)}
_DRAWS_LIMIT = 5.0  # standard deviations
_LOSS_SCALE = 1024.0  # as in fp16 training, where a mean's gradients would underflow


class Errors(NamedTuple):
    largest: float  # of any one value
    relative: float  # of all values, in norm
    gradients: dict[str, float]  # relative, in norm, by input


def against_float64(
    calculation: Calculation, plain: Calculation, inputs: Mapping[str, Tensor], device: torch.device
) -> Errors:
    """`plain` runs on the CPU, since not every device has float64."""

    def results(function: Calculation, tensors: Iterator[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in tensors]
        loss, values = function(*leaves)
        grads = torch.autograd.grad(_LOSS_SCALE * loss, leaves)
        return [x.detach().cpu() for x in (values, *grads)]

    found = results(calculation, (x.to(device) for x in inputs.values()))
    exact = results(plain, (x.cpu().double() for x in inputs.values()))
    relative, *gradients = map(measure.relative_error, found, exact)
    largest = float((found[0] - exact[0]).abs().max())
    return Errors(largest, relative, dict(zip(inputs, gradients, strict=True)))


class Dapo(NamedTuple):
    """A DAPO loss over flat tokens, of which those with a target of -100 are masked."""

    targets: Tensor
    advantages: Tensor
    old_logp: Tensor | None = None

    def plain(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        targets, advantages = self.targets.to(logits.device), self.advantages.to(logits.device)
        logp = -F.cross_entropy(logits, targets, reduction="none")
        ratio = (logp - (logp.detach() if self.old_logp is None else self.old_logp)).exp()
        gains = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
        return -gains[targets >= 0].mean(), logp

    def batch(self, device: torch.device) -> ph.Batch:
        """The same tokens, for policyhead."""
        mask = (self.targets >= 0).to(device)
        return ph.Batch(
            targets=self.targets.to(device),
            mask=mask,
            advantages=self.advantages.to(device),
            weights=ph.loss_weights(mask[None], "token_mean", group="local")[0],
            old_logp=None if self.old_logp is None else self.old_logp.to(device),
        )


class Shape(NamedTuple):
    tokens: int
    width: int
    vocab: int
    head_width: int  # of attention


# Ragged last tiles, more tiles than Hopper has processors, and more steps than pipeline stages.
SHAPE = Shape(400, 320, 12_301, 128)


def _random_head(random: torch.Generator, dtype: str) -> dict[str, Tensor]:
    hidden = torch.randn(SHAPE.tokens, SHAPE.width, generator=random)
    weight = torch.randn(SHAPE.vocab, SHAPE.width, generator=random) * 3 / SHAPE.width**0.5
    return {"hidden": hidden.to(getattr(torch, dtype)), "weight": weight.to(getattr(torch, dtype))}


def _random_dapo(logits: Tensor, random: torch.Generator) -> Dapo:
    targets = torch.multinomial(logits.softmax(-1), 1, generator=random)[:, 0]
    logp = -F.cross_entropy(logits, targets, reduction="none")
    # Some tokens clip, and none is so near the edge that rounding could tip it.
    drifts = torch.tensor([-0.5, -0.1, 0.1, 0.5])[torch.randint(4, logp.shape, generator=random)]
    live = torch.rand(logp.shape, generator=random) < 0.9
    return Dapo(targets.where(live, -100), torch.linspace(-1, 1, len(logp)), logp + drifts)


def check_head(device: torch.device, dtype: str, backend: BackendName) -> Iterator[Row]:
    """A DAPO loss through each of the three calls, and the reverse KL from a teacher."""
    random, compute = torch.Generator().manual_seed(0), ph.Compute(backend=backend)
    student, teacher = _random_head(random, dtype), _random_head(random, dtype)
    logits = student["hidden"].float() @ student["weight"].float().T
    dapo = _random_dapo(logits, random)
    batch, objective = dapo.batch(device), ph.objectives.dapo()

    def linear_policy_loss(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        out = ph.linear_policy_loss(hidden, weight, batch, objective, compute=compute)
        return out.loss, out.logprobs.logp

    def linear_logprobs(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        scores = ph.linear_logprobs(hidden, weight, batch.targets, compute=compute)
        return ph.policy_loss(scores, batch, objective).loss, scores.logp

    def token_logprobs(logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = ph.token_logprobs(logits, batch.targets, compute=compute)
        return ph.policy_loss(scores, batch, objective).loss, scores.logp

    def linear_divergence(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        theirs = ph.Teacher(teacher["hidden"].to(device), teacher["weight"].to(device))
        kl = ph.linear_divergence(hidden, weight, theirs, compute=compute)
        return kl.mean(), kl

    def plain_dapo(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        return dapo.plain(hidden @ weight.T)

    def plain_kl(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        log_p = (hidden @ weight.T).log_softmax(-1)
        log_q = (teacher["hidden"].double() @ teacher["weight"].double().T).log_softmax(-1)
        kl = (log_p.exp() * (log_p - log_q)).sum(-1)
        return kl.mean(), kl

    checks: list[tuple[Calculation, Calculation, dict[str, Tensor], str]] = [
        (linear_policy_loss, plain_dapo, student, "logp"),
        (linear_logprobs, plain_dapo, student, "logp"),
        (token_logprobs, dapo.plain, {"logits": logits.to(getattr(torch, dtype))}, "logp"),
        (linear_divergence, plain_kl, student, "KL"),
    ]
    for call, plain, inputs, value in checks:
        errors = against_float64(call, plain, inputs, device)
        # A KL between random heads is about 10 nats, so its error is taken relative to that.
        error = errors.relative if value == "KL" else errors.largest
        yield call.__name__, value, error, VALUE_LIMIT
        for name, error in errors.gradients.items():
            yield call.__name__, f"d {name}", error, GRADIENT_LIMITS[dtype]


def check_attention(device: torch.device, dtype: str, backend: BackendName) -> Iterator[Row]:
    """A prompt and its three completions as one tree, against each completion run alone."""
    n, scale = SHAPE.tokens, SHAPE.head_width**-0.5
    prompt, *branches = torch.arange(n).tensor_split([n * 3 // 8, n // 2, n // 2 + 1])
    ends = torch.cat([torch.full_like(prompt, n), *(x[-1].expand_as(x) + 1 for x in branches)])
    positions = torch.cat([prompt, *(x - x[0] + len(prompt) for x in branches)])
    rules = AttentionRules(ends.int(), positions.int(), None, scale, None)
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    inputs = {
        name: draw(n, heads, SHAPE.head_width).to(getattr(torch, dtype))
        for name, heads in {"query": 4, "key": 2, "value": 2}.items()
    }
    d_out = draw(inputs["query"].shape) / _LOSS_SCALE

    def on_tree(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        out = tree_attention(query, key, value, rules, backend=backend)
        return (out * d_out.to(device)).sum(), out

    def alone(*operands: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.zeros_like(operands[0])
        for rows in (torch.cat([prompt, branch]) for branch in branches):
            q, k, v = (x[rows].transpose(0, 1) for x in operands)
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            out[rows] = mixed.transpose(0, 1)
        return (out * d_out).sum(), out

    errors = against_float64(on_tree, alone, inputs, device)
    yield "tree attention", "output", errors.relative, ATTENTION_LIMITS[dtype]
    for name, error in errors.gradients.items():
        yield "tree attention", f"d {name}", error, ATTENTION_LIMITS[dtype]


def _random_model(dtype: str) -> Any:
    """A small Qwen3, which has a part for each of the layers' kernels."""
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=SHAPE.vocab, hidden_size=SHAPE.width, intermediate_size=2 * SHAPE.width,
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2,
        head_dim=SHAPE.head_width, initializer_range=SHAPE.width**-0.5,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        for scale in (x for x in model.parameters() if x.dim() == 1):
            torch.nn.init.uniform_(scale, 0.5, 1.5)  # at 1, a kernel could ignore it unseen
    return model


def check_model(device: torch.device, dtype: str, backend: BackendName) -> Iterator[Row]:
    """A small model samples and is updated, against each rollout alone in its own layers."""
    model, compute = _random_model(dtype), ph.Compute(backend=backend)
    plain, (logp_limit, gradient_limit) = copy.deepcopy(model).double(), MODEL_LIMITS[dtype]
    model.to(device)
    start = list(range(SHAPE.tokens // 4))  # shared, and longer than a page of the cache
    drawn: Any = ph.sample(
        model, [[*start, 7], [*start, 8, 9]], n=2, max_new_tokens=SHAPE.tokens // 16,
        stop_ids=[], seed=0, compute=compute,
    )  # fmt: skip
    pairs = zip(drawn.prompt_ids, drawn.completion_ids, strict=True)
    logits = [plain(torch.tensor([p + c[:-1]]), logits_to_keep=len(c)).logits for p, c in pairs]
    log_p = torch.cat(logits).log_softmax(-1)
    logp = log_p.gather(-1, torch.tensor(drawn.completion_ids)[..., None])[..., 0]
    with torch.no_grad():
        error = float((torch.stack(list(drawn.sampler_logp)).cpu() - logp).abs().max())
        # Tokens that were drawn from `log_p` have, on average, a logp of minus its entropy.
        mean, square = ((log_p.exp() * log_p**power).sum(-1) for power in (1, 2))
        deviations = float((logp - mean).sum().abs() / (square - mean**2).sum().sqrt())
    yield "sample", "logp", error, logp_limit
    yield "sample", "draws", deviations, _DRAWS_LIMIT

    advantages = torch.linspace(-1, 1, len(logp))
    rollouts = dataclasses.replace(drawn, advantages=advantages, sampler_logp=None)
    ph.forward_backward(
        model, rollouts, ph.objectives.dapo(), compute=compute,
        backward=lambda loss: (_LOSS_SCALE * loss).backward(),
    )  # fmt: skip
    (-_LOSS_SCALE * advantages[:, None] * logp).mean().backward()
    # The worst of the parameters, since in one norm the head's gradient would hide a layer's.
    errors = [
        measure.relative_error(ours.grad.cpu(), exact.grad)
        for ours, exact in zip(model.parameters(), plain.parameters(), strict=True)
    ]
    yield "forward_backward", "d model", float(torch.tensor(errors).max()), gradient_limit
