"""`sample`: from its arguments to a job, and from the job to `Rollouts`."""

import collections
import itertools
import numbers
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn

from policyhead._head.records import Compute
from policyhead._hf import parallel, wrappers
from policyhead._hf.layout import Positions
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, collectives, undo
from policyhead._runtime.torch_modes import eager
from policyhead._sample.draw import Distribution
from policyhead._sample.job import Completion, Job, Progress, prompt_digest, stream_of
from policyhead._sample.run import ranks_of, run_job
from policyhead._update.ragged import RaggedIds
from policyhead._update.request import causal_model, compute_for
from policyhead._update.rollouts import Rollouts

_COLDEST = 1e-30  # below this temperature, the scaled logits would leave the range of fp32


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _ids(name: str, value: Any, vocabulary: int) -> list[int]:
    ids = _listed(value)
    if isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
        raise TypeError(f"{name} must be a list of token ids, got {type(value).__name__}")
    ids = [x if type(x) is int else _listed(x) for x in ids]
    for token in ids:
        if type(token) is not int and (isinstance(token, bool) or not isinstance(token, int)):
            raise TypeError(f"{name} must be a list of token ids, but holds {token!r}")
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"{name} has the id {token}, but the model's vocabulary is [0, {vocabulary})"
            )
    return list(map(int, ids))


def _for_each_prompt(name: str, value: Any, count: int, at_least: int) -> list[int]:
    value = _listed(value)
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [checks.count(name, value, at_least=at_least)] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but there are {count} prompts")
    return [
        checks.count(f"{name} of prompt {i}", x, at_least=at_least) for i, x in enumerate(value)
    ]


def distribution_of(
    temperature: float, top_k: int | None, top_p: float | None, min_p: float | None
) -> Distribution:
    """Settings that keep every token become None."""
    if top_p is not None and checks.number("top_p", top_p, above=0, at_most=1) == 1:
        top_p = None
    if 0 < (temperature := checks.number("temperature", temperature, at_least=0)) < _COLDEST:
        raise ValueError(f"temperature must be 0 or at least {_COLDEST}, got {temperature}")
    return Distribution(
        temperature=temperature,
        top_k=None if top_k is None else checks.count("top_k", top_k, at_least=0) or None,
        top_p=top_p,
        min_p=None
        if min_p is None
        else checks.number("min_p", min_p, at_least=0, at_most=1) or None,
    )


def _special_ids(model: Any, name: str) -> list[int]:
    """As the generation config has them, or else the model's own."""
    for holder in getattr(model, "generation_config", None), model.config.get_text_config():
        if (ids := _listed(getattr(holder, name, None))) is not None:
            return [ids] if isinstance(ids, int) else [int(x) for x in ids if x is not None]
    return []


def end_ids(model: Any) -> list[int]:
    return _special_ids(model, "eos_token_id")


def completions_for(
    model: Any, prompt_ids: Any, max_new_tokens: Any, n: int, seed: Any
) -> list[Completion]:
    """Each prompt's `n` completions side by side, as yet empty."""
    given = _listed(prompt_ids)
    if isinstance(given, str) or not isinstance(given, Sequence):
        hint = "; pass its input_ids" * isinstance(given, Mapping)
        raise TypeError(
            f"prompt_ids must be a list of prompts, got {type(prompt_ids).__name__}{hint}"
        )
    vocabulary = wrappers.token_embedding(model).num_embeddings
    prompts = [_ids(f"prompt {i}", prompt, vocabulary) for i, prompt in enumerate(given)]
    limits = _for_each_prompt("max_new_tokens", max_new_tokens, len(prompts), at_least=1)
    n, table = checks.count("n", n), Positions.of(model).table
    for number, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        if not prompt:
            raise ValueError(f"prompt {number} is empty; start it with the model's BOS token")
        if table is not None and len(prompt) + limit > table + 1:  # the last token takes none
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens and may get {limit} more, but the model "
                f"has only {table} positions"
            )
    seed = int(torch.randint(1 << 62, (), device="cpu")) if seed is None else _listed(seed)
    seeds = _for_each_prompt("seed", seed, len(prompts), at_least=-(1 << 64))
    completions, seen = list[Completion](), collections.Counter[bytes]()
    for group, (prompt, limit, own) in enumerate(zip(prompts, limits, seeds, strict=True)):
        digest = prompt_digest(own, prompt)
        # Under one seed for all, a prompt that is given again gets other completions.
        first = seen[digest] if isinstance(seed, numbers.Integral) else 0
        seen[digest] += n
        completions += (
            Completion(group, prompt, limit, stream_of(digest, first + i)) for i in range(n)
        )
    return completions


def _refuse_padding(prompts: dict[int, list[int]], model: Any, is_one_array: bool) -> None:
    """A padded batch has rows of one length, with unlike runs of a pad or end token at one side.

    `generate` would mask those. Here there is no mask, so they would be part of the prompt. In a
    list, a run that is longer by one may be chance.
    """
    if len(set(map(len, prompts.values()))) != 1:
        return
    pads = {*end_ids(model), *_special_ids(model, "pad_token_id")}
    for pad, step in itertools.product(pads, (1, -1)):
        runs = {i: len([*itertools.takewhile(pad.__eq__, x[::step])]) for i, x in prompts.items()}
        longest = max(runs, key=runs.__getitem__)
        if runs[longest] - min(runs.values()) >= (1 if is_one_array else 2):
            raise ValueError(
                f"prompt {longest} seems to be padded with the id {pad}, which the model would "
                "read as part of it. Pass each prompt's own ids as a list, with no padding"
            )


def rollouts_of(job: Job) -> Rollouts:
    completions, distribution = job.completions, job.distribution
    return Rollouts(
        prompt_ids=[x.prompt for x in completions],
        completion_ids=[x.ids for x in completions],
        sampler_logp=[x.logp for x in completions],
        support=[RaggedIds.joined(x.support) for x in completions]
        if distribution.has_support
        else None,
        groups=[x.group for x in completions],
        truncated=[not x.has_stopped for x in completions],
        temperature=distribution.temperature or None,
    )


def _progress_bar() -> Progress:
    from tqdm.auto import tqdm  # which transformers needs too

    bar = tqdm(desc="sampling", unit=" completions")
    undo.on_exit(bar.close)

    def show(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    return show


@eager
@undo.restoring
def sample(
    model: nn.Module,
    prompt_ids: Sequence[Sequence[int] | Tensor] | Tensor,
    *,
    max_new_tokens: int | Sequence[int],
    n: int = 1,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    stop_ids: Collection[int] | Tensor | None = None,
    seed: int | Sequence[int] | None = None,
    packing: Packing | None = None,
    compute: Compute | None = None,
    progress: bool | Progress = False,
) -> Rollouts:
    """Draw completions from the model that is being trained, with no second copy of it.

    A prefix that prompts share is run and stored once, and the work follows the completions that
    are still going. Dropout is off, the model's generation config gives only its end tokens, and
    the model is left as it was. Under FSDP or ZeRO-3, all ranks must call it, each with its own
    prompts, however few.

    Args:
        model: a Hugging Face causal model, bare or wrapped, as for `forward_backward`.
        prompt_ids: each prompt's token ids, with no padding.
        max_new_tokens: one number, or one for each prompt.
        n: completions of each prompt.
        temperature: 0 is greedy.
        top_k: draw from only this many of the likeliest tokens.
        top_p: and from the fewest of those that hold this share of their probability.
        min_p: and only from tokens at least this many times as likely as the likeliest.
        stop_ids: the tokens that end a completion. None means the model's end tokens.
        seed: one number, or one for each prompt. None draws one from torch's generator. But for
            rounding, a completion depends only on its seed, its prompt and its number.
        packing: `memory_bytes` bounds all that the call allocates, and `max_tokens` one pass.
        compute: its `backend` chooses between the kernels and plain PyTorch.
        progress: True shows a bar. A function is given the completions that are done, and all.

    Returns:
        Each prompt's `n` completions side by side, in the order of `prompt_ids`. A completion is a
        list of ids that includes its end token. They have `groups`, `sampler_logp`, `truncated`,
        `temperature`, and under top-k, top-p or min-p a `support`.

    Raises:
        ValueError: before any work, for a bad prompt or setting, which it names; and for logits
            that are NaN.
    """
    is_model = wrappers.unwrapped(model) is not None
    group, device = (ranks_of(model), parallel.device_of(model)) if is_model else (None, None)
    with collectives.failing_together(group, device):
        inner, outer = causal_model(model), wrappers.generating(model)
        chosen = Packing() if packing is None else packing
        checks.instance("packing", chosen, Packing)
        if not (isinstance(progress, bool) or callable(progress)):
            raise TypeError(f"progress must be True, False or a function, got {progress!r}")
        if (how := compute_for(inner, compute)).round_logits and compute is not None:
            raise ValueError("sample does not take round_logits; leave it out")
        vocabulary = wrappers.token_embedding(inner).num_embeddings
        given = list(stop_ids) if isinstance(stop_ids, Set) else stop_ids
        stops = end_ids(outer) if given is None else _ids("stop_ids", given, vocabulary)
        distribution = distribution_of(temperature, top_k, top_p, min_p)
        completions = completions_for(inner, prompt_ids, max_new_tokens, n, seed)
        prompts = {x.group: x.prompt for x in completions}
        _refuse_padding(prompts, outer, is_one_array=hasattr(prompt_ids, "shape"))
    show = _progress_bar() if progress is True else progress or None
    job = Job(completions, distribution, frozenset(stops), chosen, how, show)
    run_job(model, job)
    return rollouts_of(job)
