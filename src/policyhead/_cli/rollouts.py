"""Samples completions from a causal language model, and keeps what its head saw."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._head.records import Head
from policyhead._train.errors import UserError, reason

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE = 8
MAX_TOKENS = 96
PROMPTS = ("Why is the sky blue?", "Write a short poem about the sea.")


class Rollouts(NamedTuple):
    """Groups of `GROUP_SIZE` completions, one group for each prompt."""

    hidden: Tensor  # [B, T, H]; row t scored targets[t]
    head: Head
    targets: Tensor
    mask: Tensor
    example: str | None


def load(name: str) -> tuple[Any, Any]:
    """The model and its tokenizer; or, if the default cannot be had, a random model and None."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        if Path(name).exists() or not isinstance(error, OSError):
            raise UserError(f"{name} is not a causal language model: {reason(error)}") from None
        if name != DEFAULT_MODEL:
            raise UserError(f"could not load {name}: {reason(error)}") from None
        print(f"Could not download {name}: {reason(error)}")
    print("Using a randomly initialised model instead.")
    config = transformers.LlamaConfig(
        vocab_size=49_152, hidden_size=576, intermediate_size=1536, num_hidden_layers=2,
        num_attention_heads=9, initializer_range=0.1,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config).bfloat16(), None


def _prompt_ids(model: Any, tokenizer: Any, prompt: str) -> Tensor:
    if tokenizer is None:
        return torch.randint(model.config.vocab_size, (1, 16))
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}],
        add_generation_prompt=True, return_dict=True, return_tensors="pt",
    )["input_ids"]  # fmt: skip


@torch.no_grad()
def sample(model: Any, tokenizer: Any, device: torch.device) -> Rollouts:
    # Most CPUs have no bf16 arithmetic. The head's inputs are rounded back to bf16 below.
    model = model.to(device, torch.float32 if device.type == "cpu" else torch.bfloat16).eval()
    layer = model.get_output_embeddings()
    ends = model.generation_config.eos_token_id
    ends = torch.tensor([] if ends is None else ends, dtype=torch.int64, device=device)
    seen: list[Tensor] = []
    hook = layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][:, -1]))
    hidden: list[Tensor] = []
    targets: list[Tensor] = []
    for prompt in PROMPTS:
        ids = _prompt_ids(model, tokenizer, prompt).to(device).repeat(GROUP_SIZE, 1)
        seen.clear()
        drawn = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=MAX_TOKENS, do_sample=True,
            temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0,
        )[:, ids.shape[1] :]  # fmt: skip
        ended = torch.isin(drawn, ends)
        lengths = (ended.cumsum(1) == ended).sum(1).tolist()  # the end token counts
        for states, tokens, length in zip(torch.stack(seen, 1), drawn, lengths, strict=True):
            hidden.append(states[:length].bfloat16())
            targets.append(tokens[:length])
    hook.remove()
    example = None if tokenizer is None else tokenizer.decode(targets[0], skip_special_tokens=True)
    padded = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)
    head = Head(
        layer.weight.detach().bfloat16(),
        bias=None if layer.bias is None else layer.bias.detach().bfloat16(),
    )
    states = torch.nn.utils.rnn.pad_sequence(hidden, batch_first=True)
    return Rollouts(states, head, padded, padded != -100, example)
