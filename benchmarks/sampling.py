"""`policyhead.sample`, beside the bytes that any sampler must read and the usual samplers.

Every contender draws exactly the workload's number of tokens for each completion, at a temperature
of 1. policyhead is given the model as it is trained. The others get 16-bit weights beforehand.
"""

import copy
import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import policyhead as ph
from benchmarks import step
from benchmarks.timing import Contest, Run
from benchmarks.workloads import WORKLOADS, Sample, Workload
from policyhead._runtime import measure

# cuDNN plans anew for each length, which would slow a first `generate` of that length.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HYBRID = {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_UNTIED = {"head_dim": 128, "tie_word_embeddings": False}


class Model(NamedTuple):
    shape: step.Shape
    dtype: torch.dtype = torch.float32  # of the weights; it computes in bf16 either way
    lora: bool = False

    def build(self, device: torch.device) -> Any:
        torch.manual_seed(0)
        with device:
            model = self.shape.model(self.dtype).train()
            if self.lora:
                import peft

                model = peft.get_peft_model(model, lora_config())
        return model


def lora_config() -> Any:
    import peft

    return peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")


def bytes_to_read(model: Any, samples: Sequence[Sample]) -> int:
    """The 16-bit weights in each step, and each distinct key and value that is live in it.

    A recurrent layer's fp32 state is read and written. Of the experts, only one token's count.
    """
    config, lengths = model.config, [len(x.completion) for x in samples]
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = sum(
        p.numel() * (share if ".experts." in x else 1) for x, p in model.named_parameters()
    )
    if not config.tie_word_embeddings:  # only a few rows of the embedding are read
        weights -= model.get_input_embeddings().weight.numel()
    recurrent = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    # For each distinct prefix of a prompt, the number of steps in which a completion reads it.
    prefixes: dict[tuple[int, int], int] = {}
    steps: dict[int, int] = {}
    for prompt, completion, _ in samples:
        prefix = -1
        for token in prompt:
            prefix = prefixes.setdefault((prefix, token), len(prefixes))
            steps[prefix] = max(steps.get(prefix, 0), len(completion))
    keys = sum(steps.values()) + sum(n * (n - 1) // 2 for n in lengths)
    per_key = (
        4 * (config.num_hidden_layers - recurrent) * config.num_key_value_heads * config.head_dim
    )
    state = recurrent and (
        config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    )
    return int(2 * weights * max(lengths)) + keys * per_key + 8 * recurrent * state * sum(lengths)


@functools.cache
def _bytes_per_second(device: torch.device) -> float:
    """The best of many reads, since a low reading would flatter every sampler."""
    data = torch.ones(1 << 30 if device.type == "cuda" else 1 << 22, device=device)
    return data.nbytes / min(measure.seconds(data.sum, device) for _ in range(300))


class Samplers:
    def __init__(self, model: Any, samples: Sequence[Sample]) -> None:
        self.model, self.device = model, model.device
        self.prompts = [x.prompt for x in samples]
        self.lengths = [len(x.completion) for x in samples]

    def run(self, draw: Callable[[Sequence[int]], Sequence[Sequence[int]]]) -> Run:
        """A first call of a few tokens loads and compiles what it needs."""
        draw([4] * len(self.lengths))

        def sample() -> dict[str, Tensor]:
            if list(map(len, draw(self.lengths))) != self.lengths:
                raise ValueError("its completions have other lengths than the workload's")
            return {}

        return sample

    def ours(self, lengths: Sequence[int]) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16):
            rollouts = ph.sample(
                self.model, self.prompts, max_new_tokens=lengths, stop_ids=[], seed=0
            )
        return rollouts.completion_ids

    @functools.cached_property
    def rounded(self) -> Any:
        model = self.model if self.model.dtype == torch.bfloat16 else copy.deepcopy(self.model)
        return model.to(torch.bfloat16).eval()

    def _settings(self, **more: Any) -> Any:
        import transformers

        return transformers.GenerationConfig(
            do_sample=True, top_k=0, pad_token_id=0, eos_token_id=-1, use_cache=True,
            max_new_tokens=max(self.lengths), **more,
        )  # fmt: skip

    def generate(self, lengths: Sequence[int], **settings: Any) -> Any:
        """One padded batch, which runs until its longest completion has ended."""
        import transformers

        left = max(map(len, self.prompts))
        ids = torch.tensor([[0] * (left - len(x)) + x for x in self.prompts], device=self.device)
        with sdpa_kernel(_WITHOUT_CUDNN):
            out = self.rounded.generate(
                input_ids=ids,
                attention_mask=(ids != 0).long(),
                generation_config=self._settings(**settings),
                stopping_criteria=transformers.StoppingCriteriaList(
                    [
                        lambda rows, _: rows.new_full(
                            [len(rows)], rows.shape[1] >= left + max(lengths)
                        ).bool()
                    ]
                ),
            )
        return [row[:n] for row, n in zip(out[:, left:].tolist(), lengths, strict=True)]

    def continuous_batching(self) -> Run:
        import transformers

        settings = {
            "generation_config": self._settings(),
            "continuous_batching_config": transformers.ContinuousBatchingConfig(
                max_memory_percent=0.3
            ),
        }

        def draw(lengths: Sequence[int]) -> Any:
            # The manager stays on the model between calls, with its cache and its graphs.
            with self.rounded.continuous_batching_context_manager(
                **settings, persistent_manager=True
            ) as manager:
                pairs = zip(self.prompts, lengths, strict=True)
                names = [manager.add_request(x, max_new_tokens=n) for x, n in pairs]
                done = [manager.get_result(timeout=600) for _ in names]
            found = {x.request_id: x.generated_tokens for x in done}
            return [found[name] for name in names]

        return self.run(draw)

    def vllm(self) -> Run:
        """Without an adapter, and without the time that it takes to bring its weights in step."""
        import vllm

        with tempfile.TemporaryDirectory() as folder:
            self.model.config.save_pretrained(folder)
            engine = vllm.LLM(
                folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True,
                gpu_memory_utilization=0.4,
                max_model_len=max(map(len, self.prompts)) + max(self.lengths),
            )  # fmt: skip

        def draw(lengths: Sequence[int]) -> Any:
            engine.reset_prefix_cache()  # as new weights would force it to
            options = {"ignore_eos": True, "detokenize": False, "logprobs": 0}
            settings = [vllm.SamplingParams(max_tokens=n, **options) for n in lengths]
            prompts = [{"prompt_token_ids": x} for x in self.prompts]
            return [
                x.outputs[0].token_ids for x in engine.generate(prompts, settings, use_tqdm=False)
            ]

        return self.run(draw)

    def contenders(self) -> dict[str, Callable[[], Run]]:
        static = functools.partial(self.generate, cache_implementation="static")
        return {
            "policyhead": lambda: self.run(self.ours),
            "generate": lambda: self.run(self.generate),
            "static cache in generate, compiled": lambda: self.run(static),
            "continuous batching": self.continuous_batching,
            "vLLM": self.vllm,
        }


def contest(name: str, workload: Workload, model: Model, device: torch.device) -> Contest:
    samples, rate = workload.samples(model.shape.vocab), _bytes_per_second(device)
    samplers = Samplers(model.build(device), samples)
    first = measure.seconds(lambda: samplers.ours([2] * len(samples)), device)
    title = (
        f"Sampling, {name} ({model.shape.name}{' with LoRA' * model.lora}; "
        f"{sum(samplers.lengths):,} tokens; a first call of two tokens each took {first:.1f} s)"
    )
    floor = f"floor: bytes at {rate / 1e12:.2f} TB/s", bytes_to_read(samplers.model, samples) / rate
    return Contest(title, samplers.contenders(), {}, takes_seconds=True, floor=floor)


_SMALL, _SHORT = Model(step.SHAPES["step-1.7b"]), WORKLOADS["short"]
MODELS = {
    "8b-lora": Model(
        step.Shape("Qwen3-8B", "qwen3", 4096, 12288, 36, 32, 8, options=_UNTIED),
        torch.bfloat16,
        lora=True,
    ),
    "hybrid": Model(
        step.Shape("Qwen3.5-2B", "qwen3_5_text", 2048, 6144, 24, 8, 2, 248_320, options=_HYBRID)
    ),
    "experts": Model(
        step.Shape(
            "12 layers of Qwen3-30B-A3B",
            "qwen3_moe",
            2048,
            6144,
            12,
            32,
            4,
            options=_EXPERTS | _UNTIED,
        ),
        torch.bfloat16,
    ),
}
_CASES = {
    **{name: (WORKLOADS[name], _SMALL) for name in ("short", "context", "reasoning")},
    "64-groups": (_SHORT._replace(groups=64), _SMALL),
    "16k-prompt": (WORKLOADS["long-prompt"]._replace(system_prompt=16_384), _SMALL),
    **{name: (_SHORT, model) for name, model in MODELS.items()},
}
CASES = {f"sample-{name}": functools.partial(contest, name, *case) for name, case in _CASES.items()}
