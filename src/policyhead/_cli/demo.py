"""`policyhead demo`: one RL step of a real model, in the usual way and by policyhead."""

import argparse
import dataclasses
import functools
import inspect
import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import policyhead as ph
from policyhead._backends import interface as backend
from policyhead._cli import compare
from policyhead._runtime import measure
from policyhead._train.errors import TrainError, one_line, reason, require

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, MAX_TOKENS = 4, 16
QUESTIONS = {  # and the word that earns a reward of 1
    "Which planet is the largest in the solar system?": "jupiter",
    "What is 6 times 7?": "42",
    "What is 37 times 43?": "1591",
}
T = TypeVar("T")


class Seconds(NamedTuple):
    stock: float
    ours: float


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "demo",
        help="time one RL step, sampling included, in the usual way and with policyhead",
        description="Sample groups of answers from a language model, with generate and with "
        "policyhead. Then compute one DAPO update's gradient on a padded batch and with "
        "policyhead. Show the tokens run, the gradients' difference and the times. Needs "
        "transformers.",
    )
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a causal language model's name on the Hugging Face Hub, or its folder "
        "(default: %(default)s)",
    )
    parser.set_defaults(run=run)


def load(name: str, part: str, *, stand_in: bool = False, **options: Any) -> Any:
    """`part` names one of transformers' Auto classes. With `stand_in`, None if it is not found."""
    require("transformers", extra="demo")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, part).from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        if Path(name).exists() or not isinstance(error, OSError):
            raise TrainError(f"{name} is not a causal language model: {reason(error)}") from None
        if not stand_in:
            raise TrainError(f"could not load {name}: {reason(error)}") from None
        print(f"Could not download {name}: {reason(error)}")
        return None


def _model_and_tokenizer(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """If the default cannot be downloaded, a random model and None."""
    model = load(name, "AutoModelForCausalLM", stand_in=name == DEFAULT_MODEL, dtype=dtype)
    if model is not None:
        return model, load(name, "AutoTokenizer")
    import transformers

    print("Using a randomly initialised model instead.")
    config = transformers.LlamaConfig(
        vocab_size=8192, hidden_size=256, intermediate_size=1024, num_hidden_layers=4,
        num_attention_heads=4,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), None


def _prompt_ids(tokenizer: Any, question: str) -> list[int]:
    if tokenizer is None:
        return list(question.encode())
    if tokenizer.chat_template is None:
        return tokenizer(question)["input_ids"]
    chat = [{"role": "user", "content": question}]
    encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return encoded["input_ids"]


def _row(name: str, *cells: str) -> str:
    return f"{name:<14}" + "".join(f"{cell:>16}" for cell in cells)


def _generate(model: Any, prompts: list[list[int]]) -> None:
    """The usual sampling: prompts padded on the left, and a copy of one for each completion."""
    rows = [torch.tensor(prompt, device=model.device) for prompt in prompts]
    ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
    model.generate(
        ids.clamp(min=0), attention_mask=(ids >= 0).long(), pad_token_id=0, use_cache=True,
        do_sample=True, temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0, num_beams=1,
        num_return_sequences=GROUP_SIZE, max_new_tokens=MAX_TOKENS,
    )  # fmt: skip


def _timed(model: Any, work: Callable[[], T]) -> tuple[float, T]:
    """Its seconds and its result. The model's gradients are then those of one call."""
    if model.device.type == "cuda":
        work()  # compiles the kernels
    model.zero_grad()
    results = []
    return measure.seconds(lambda: results.append(work()), model.device), results[0]


def _sample(model: Any, prompts: list[list[int]]) -> tuple[Seconds, ph.Rollouts]:
    draw = functools.partial(ph.sample, model, seed=0)
    try:
        draw([prompts[0][:1]], max_new_tokens=1)  # a model's first call tries it, and is not timed
        ours, drawn = _timed(model, lambda: draw(prompts, n=GROUP_SIZE, max_new_tokens=MAX_TOKENS))
    except ValueError as error:
        raise TrainError(f"an update cannot run on this model: {error}") from None
    stock, _ = _timed(model, lambda: _generate(model, prompts))
    return Seconds(stock, ours), drawn


def _rewarded(drawn: ph.Rollouts, tokenizer: Any) -> ph.Rollouts:
    completions: Any = drawn.completion_ids
    rewards: list[Any] = []
    for number, (question, answer) in enumerate(QUESTIONS.items()):
        group = completions[number * GROUP_SIZE : (number + 1) * GROUP_SIZE]
        texts = [""] * GROUP_SIZE
        if tokenizer is not None:
            texts = [tokenizer.decode(x, skip_special_tokens=True) for x in group]
        right = [answer in text.lower() for text in texts]
        example = one_line(textwrap.shorten(texts[0], 60, placeholder="..."))
        print(f"  {question} {sum(right)} of {GROUP_SIZE} right. The first: {example}", flush=True)
        rewards += right
    advantages = ph.advantages.group_relative(rewards, GROUP_SIZE)
    if not advantages.any():
        print("Every group is tied, so there is no gradient. Rewarding low token ids instead.")
        rewards = [-sum(x) / len(x) for x in completions]
        advantages = ph.advantages.group_relative(rewards, GROUP_SIZE)
    if not advantages.any():
        raise TrainError("the model gives one answer to each question, so there is no gradient")
    return dataclasses.replace(drawn, advantages=advantages)


class _Padded:
    """The usual update: a padded row for each rollout, and logits where any row needs them."""

    def __init__(self, model: Any, rollouts: Any) -> None:
        pairs = list(zip(rollouts.prompt_ids, rollouts.completion_ids, strict=True))
        rows = pad_sequence([torch.tensor(prompt + ids) for prompt, ids in pairs], batch_first=True)
        # Padding is on the right, where a causal model needs no mask.
        self.model, self.ids = model, rows[:, :-1].to(model.device)
        targets = [
            F.pad(torch.tensor(ids), (len(prompt) - 1, 0), value=-100) for prompt, ids in pairs
        ]
        first = min(map(len, rollouts.prompt_ids)) - 1
        self.targets = pad_sequence(targets, batch_first=True, padding_value=-100)[:, first:]
        advantages = torch.as_tensor(rollouts.advantages).float()[:, None].expand_as(self.targets)
        self.dapo = compare.Dapo(self.targets.flatten(), advantages.flatten())

    def update(self) -> None:
        kept = self.targets.shape[1]
        can_cut = "logits_to_keep" in inspect.signature(self.model.forward).parameters
        options = {"logits_to_keep": kept} if can_cut else {}

        def keep(_: object, inputs: tuple[Tensor, ...]) -> None:
            self.hidden = inputs[0].detach()[:, -kept:].flatten(0, 1)

        with self.model.get_output_embeddings().register_forward_pre_hook(keep):
            logits = self.model(self.ids, use_cache=False, **options).logits[:, -kept:]
        self.dapo.plain(logits.flatten(0, 1).float())[0].backward()


def _gradients(model: Any) -> list[Tensor]:
    trained = (p for p in model.parameters() if p.requires_grad)
    return [(torch.zeros_like(p) if p.grad is None else p.grad).cpu() for p in trained]


def _compare_updates(model: Any, rollouts: ph.Rollouts, padded: _Padded) -> Seconds:
    print("\nThe gradient of one DAPO update on these answers:\n")
    print(_row("", "tokens run", "backpropagated"), flush=True)
    try:
        ph.score(model, rollouts[0])  # whatever sampling left untried is tried now, and not timed
    except ValueError as error:
        raise TrainError(f"an update cannot run on this model: {error}") from None
    slow, _ = _timed(model, padded.update)
    theirs = _gradients(model)
    print(_row("padded", *[f"{padded.ids.numel():,}"] * 2), flush=True)
    fast, out = _timed(model, lambda: ph.forward_backward(model, rollouts, ph.objectives.dapo()))
    ours = _gradients(model)
    model.zero_grad()
    print(_row("policyhead", f"{out.work.run:,}", f"{out.work.backpropagated:,}"))
    gap = math.hypot(*((a.float() - b).norm() for a, b in zip(ours, theirs, strict=True)))
    gap /= math.hypot(*(x.float().norm() for x in theirs))
    print(f"\nThe gradients differ by {gap:.1e} of their norm.")
    if model.device.type == "cuda":
        print("Any two bf16 updates differ by a few percent, from rounding alone.")
    print(one_line(out.work.reason))
    return Seconds(slow, fast)


def _show_step(sampling: Seconds, update: Seconds, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    where = f"{torch.cuda.get_device_name()}, in bf16" if on_gpu else "the CPU, in fp32"
    print(f"\nThe whole step in seconds, on {where}:\n")
    print(_row("", "stock", "policyhead", "speed-up"))
    both = Seconds(sampling.stock + update.stock, sampling.ours + update.ours)
    for name, (stock, ours) in {"sampling": sampling, "update": update, "both": both}.items():
        print(_row(name, f"{stock:.2f}", f"{ours:.2f}", f"{stock / ours:.1f}"))
    print("\nStock is transformers' generate and the padded update.")
    print("The optimizer's step would be the same for both, and is left out.")
    if on_gpu:
        print("So few tokens leave a GPU waiting for Python, so these times say little.")
    else:
        print("On a CPU the times follow the tokens. On a GPU, sampling gains far more.")


def _compare_heads(layer: Any, padded: _Padded, device: torch.device) -> None:
    live = padded.dapo.targets >= 0
    dapo = compare.Dapo(padded.dapo.targets[live], padded.dapo.advantages[live])
    inputs = {"hidden": padded.hidden.cpu()[live].bfloat16(), "weight": layer.weight.bfloat16()}
    bias = None if layer.bias is None else layer.bias.detach().bfloat16()

    def ours(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        head = ph.Head(weight, bias=bias)
        out = ph.linear_policy_loss(hidden, head, dapo.batch(device), ph.objectives.dapo())
        return out.loss, out.logprobs.logp

    def plain(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        if hidden.dtype == torch.float64:
            return dapo.plain(F.linear(hidden, weight, None if bias is None else bias.to(weight)))
        # Most CPUs would take minutes over a bf16 matmul, so only its result is bf16.
        logits = F.linear(hidden.float(), weight.float(), None if bias is None else bias.float())
        return dapo.plain(logits.bfloat16().float())

    chosen = backend.choose("auto", device, torch.bfloat16)
    print(f"\nThe output layer alone in bf16, as errors against float64 (backend: {chosen}):\n")
    print(_row("", "logp", "d hidden", "d weight"), flush=True)
    for name, calculation in ("bf16 logits", plain), ("policyhead", ours):
        errors = compare.against_float64(calculation, plain, inputs, device)
        print(_row(name, f"{errors.largest:.1e}", *(f"{x:.2%}" for x in errors.gradients.values())))
    print("\nRounding a gradient to bf16 costs 0.17% by itself.")


def run(options: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    print(f"Loading {one_line(options.model)}", flush=True)
    # Most CPUs have no bf16 arithmetic.
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model, tokenizer = _model_and_tokenizer(options.model, dtype)
    model.to(device).eval()
    print(
        f"Sampling {GROUP_SIZE} answers to each question, with policyhead and generate", flush=True
    )
    sampling, drawn = _sample(model, [_prompt_ids(tokenizer, question) for question in QUESTIONS])
    rollouts = _rewarded(drawn, tokenizer)
    padded = _Padded(model, rollouts)
    _show_step(sampling, _compare_updates(model, rollouts, padded), device)
    _compare_heads(model.get_output_embeddings(), padded, device)
