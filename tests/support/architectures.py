"""Every causal architecture of the installed transformers, built tiny and checked against itself.

`python -m tests.support.architectures` checks them all, or those that are named, and counts them by
the layout of their update and by the path of their samples. `--samples` checks only the samples.
Each is built as `published` says, and so some are built in several ways.
"""

import collections
import functools
import sys
import warnings
from unittest import mock

import torch

import policyhead as ph
from policyhead._sample.generate import Generator
from tests.support import alone, growing
from tests.support.models import DEVICE, assert_same

VOCAB = 128
# A config's field is set to the size whose names include its own.
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: """hidden_size n_embd d_model embed_dim emb_dim dim embedding_size word_embed_proj_dim
        input_embedding_size output_embedding_size lru_width attention_hidden_size embedding_dim
        d_embed""",
    48: """intermediate_size ffn_dim d_ff n_inner dff decoder_ffn_dim encoder_ffn_dim d_inner
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size feed_forward_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size
        prefix_dense_intermediate_size""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
        num_decoder_layers num_experts num_local_experts n_routed_experts moe_num_experts
        sliding_window mamba_n_heads mamba_num_heads linear_num_value_heads n_mamba_heads""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads
        encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_experts_per_tok
        moe_k moe_topk moe_top_k top_k_experts linear_num_key_heads index_n_heads linear_num_heads
        swa_num_attention_heads swa_num_key_value_heads zero_expert_num eos_token_id""",
    16: """head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank global_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim
        hidden_size_per_layer_input o_lora_rank swa_head_dim linear_head_dim qk_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size
        mamba_chunk_size chunk_size""",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace o_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.2: "initializer_range init_std",
}
_FIELDS = {name: size for size, names in _SIZES.items() for name in names.split()}
_FIELDS |= {"is_decoder": True, "causal": True, "is_encoder_decoder": False}
# What an architecture needs beyond that, to fit together or to have each of its kinds of layer.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_MAMBA = {"mamba_expand": 2, "mamba_headdim": 16, "mamba_d_ssm": 64}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64}
_QWEN4 |= {"indexer_compress_ratio": 4, "ngram_vocab_size_base": 200, "ple_embed_dim": 32}
_SPECIAL = {
    "bailing_hybrid": {"num_experts_per_token": 2, "num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "bigbird_pegasus": {"attention_type": "original_full"},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen4_exp": _QWEN4,
    "qwen4_exp_text": _QWEN4,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32} | _MAMBA,
    "zaya": {"num_experts_per_tok": 1},
}
# These are set even where the default is None.
_NEEDED = {"num_key_value_heads", "pad_token_id", "head_dim", "num_experts_per_tok"}
_NEEDED |= {"n_routed_experts"}
# What published checkpoints turn on and a config's defaults leave off. Each item is one build.
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERT_GROUPS = {"n_group": 2, "topk_group": 1}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WITH_YARN = {"rope_parameters": _ROPE | _YARN, "max_position_embeddings": 64}
_WINDOW = {"sliding_window": 4}
_CAP = {"final_logit_softcapping": 30.0}
_SHARED_KEYS = _CAP | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_KEYS_AS_VALUES = _CAP | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
_GEMMA4_EXPERTS |= {"moe_intermediate_size": 48}
_PUBLISHED = {
    "cohere": [{}, _GROUPED | {"use_qk_norm": True}],
    "deepseek_v2": [
        _WITH_YARN | {"q_lora_rank": None},
        _WITH_YARN | _EXPERT_GROUPS | {"topk_method": "group_limited_greedy"},
    ],
    "deepseek_v3": [_WITH_YARN],
    "dots1": [{"norm_topk_prob": True}],
    "falcon": [{}, {"new_decoder_architecture": True}, {"alibi": True, "parallel_attn": False}],
    "gemma3n gemma3n_text": [{"num_kv_shared_layers": 2}],
    "gemma4 gemma4_text": [_SHARED_KEYS, _KEYS_AS_VALUES | _GEMMA4_EXPERTS],
    "gemma4_unified gemma4_unified_text": [_SHARED_KEYS, _CAP | {"attention_k_eq_v": True}],
    "glm4_moe": [{"use_qk_norm": True, "attention_bias": True}],
    "granite granitemoe": [
        _GROUPED | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22}
        | {"attention_multiplier": 0.1, "logits_scaling": 8.0}
    ],
    "granitemoehybrid": [_GROUPED | {"position_embedding_type": x} for x in ("nope", "rope")],
    "granitemoeshared": [{"shared_intermediate_size": 48}],
    "llama": [_GROUPED | {"rope_parameters": _ROPE | _LLAMA3, "tie_word_embeddings": True}],
    "marian mbart blenderbot blenderbot-small pegasus trocr": [{"scale_embedding": True}],
    "mistral": [{}, {"sliding_window": None}],
    "nemotron_h": [{}, {"moe_latent_size": 16}],
    "olmo": [{"clip_qkv": 8.0}],
    "phi3": [_WINDOW | _GROUPED | {"partial_rotary_factor": 0.75}],
    "phimoe starcoder2": [_WINDOW],
    "qwen2 qwen3": [_GROUPED | {"tie_word_embeddings": True}, _GROUPED | _WITH_YARN],
    "qwen3_moe": [{"norm_topk_prob": True}],
    "stablelm": [{}, _GROUPED | {"qk_layernorm": True, "use_parallel_residual": True}],
    "zamba2": [{}, {"use_mem_rope": True, "use_shared_attention_adapter": True}],
}  # fmt: skip
_MOST_PARAMETERS = 100_000_000


def _shrunk(config):
    """The arguments of a tiny config that has this one's structure."""
    import transformers

    fields, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = {"model_type": value.model_type} | _shrunk(value)
        elif name in _FIELDS and (value is not None or name in _NEEDED):
            fields[name] = _FIELDS[name]
        elif isinstance(value, list | tuple) and len(value) == layers:
            kinds = [x for i, x in enumerate(value) if x not in value[:i]]
            fields[name] = (kinds * 4)[:4]
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            fields[name] = min(value, VOCAB - 1)
    if "qk_rope_head_dim" in fields and "head_dim" in fields:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    return fields


def published(name):
    """Options for `build`. They also bring back the groups that the tiny sizes have merged."""
    import transformers

    default, groups = vars(transformers.CONFIG_MAPPING[name]().get_text_config()), {}
    if 0 < (default.get("num_key_value_heads") or 0) < default.get("num_attention_heads", 0):
        groups |= _GROUPED
    if (default.get("n_group") or 1) > 1:
        groups |= _EXPERT_GROUPS
    groups |= {x: 2 for x in ("n_groups", "mamba_n_groups") if (default.get(x) or 1) > 1}
    builds = next((x for names, x in _PUBLISHED.items() if name in names.split()), [{}])
    return [groups | options for options in builds]


def build(name, **options):
    import transformers

    kind = transformers.CONFIG_MAPPING[name]
    special = _SPECIAL.get(name, {})
    fields = _shrunk(kind())
    fields.get("text_config", fields).update(special | options)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(kind(**fields)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(kind(**fields), dtype=torch.float32)
    # Gates, sinks and adapters that start at 0 would hide whatever lies behind them.
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    # Gemma 3n's own fp32 gradient is 3e-5 off at these sizes, and its rounding would hide a fault.
    # That of Zamba 2 with its adapters is 6e-4 off.
    is_wide = name.startswith("gemma3n") or options.get("use_shared_attention_adapter")
    return model.to(DEVICE, torch.float64 if is_wide else None).eval()


# Beside the fixture: a second prompt that shares a part, a later turn, and a tie.
DATA = {
    "prompt_ids": [*alone.FIXTURE["prompt_ids"], [6, 7, 20], [*alone.PROMPT, 2, 21], [22]],
    "completion_ids": [*alone.FIXTURE["completion_ids"], [23, 24, 2], [25, 26, 27, 2], [28, 2]],
    "advantages": [*alone.FIXTURE["advantages"], -1.0, 0.7, 0.0],
}


def check(model, truth, data=DATA, tolerance=1e-4, **options):
    """The output, once it has been found equal to `truth`."""
    out = ph.forward_backward(model, ph.Rollouts(**data), ph.objectives.dapo(), **options)
    ours = torch.cat([x.logp for x in out.logprobs]).double().cpu()
    torch.testing.assert_close(ours, torch.cat(truth[0]), atol=tolerance, rtol=tolerance)
    assert_same(alone.taken(model), truth[1], tolerance)
    return out


def sampled(model, prompts=growing.PROMPTS, **options):
    """The rollouts, and `"fast"` or the way in which `generate` was run."""
    options = {"max_new_tokens": 5, "stop_ids": [], "seed": 0} | options
    with mock.patch.object(Generator, "run", autospec=True, side_effect=Generator.run) as run:
        rollouts = ph.sample(model, prompts, **options)
    return rollouts, run.call_args.args[1] if run.called else "fast"


def check_samples(model, **options):
    """The path, and the largest error: of greedy samples, and of drawn ones after a step."""
    greedy, path = sampled(model, temperature=0, **options)
    error = growing.gap(model, greedy)
    growing.step(model)
    drawn, again = sampled(model, **options)
    assert again == path
    return path, max(error, growing.gap(model, drawn))


def _update_of(_, model, truth):
    # With a budget the layers are measured, as on a GPU they always are.
    work = check(model, truth, packing=ph.Packing(memory_bytes=1 << 32)).work
    return work.layout, work.reason


def _own_rounding(model, **options):
    """Of its forward on its samples, against float64, in which the model is left."""
    rollouts, _ = sampled(model, **options)
    narrow = growing.logps(model, rollouts)
    model.double().set_experts_implementation("eager")
    return float((narrow - growing.logps(model, rollouts)).abs().max())


def _samples_of(rebuild, model, _):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path, error = check_samples(model)
    detail = f"error {error:.1e}"
    if error > 1e-5:
        # It is rounding if it goes away in float64, and the model's own fp32 is about as far off.
        own = max(_own_rounding(rebuild(), n=8), _own_rounding(model, n=8))
        wide = growing.gap(model, sampled(model)[0])
        path = f"{path}, above 1e-5 by rounding" if wide <= 1e-5 and error < 10 * own else "WRONG"
        detail += f", and {wide:.1e} in float64, from which its own fp32 forward is {own:.1e} off"
    notes = [str(x.message).partition("prompt: ")[2] for x in caught]
    return path, ". ".join([detail, *filter(None, notes)])


def _builds(names):
    """Each build's title, and a function that makes it."""
    for name in names:
        try:
            builds = published(name)
        except Exception:  # a config with no defaults, which `build` will report
            builds = [{}]
        for number, options in enumerate(builds, 1):
            title = name if number == 1 else f"{name} ({number})"
            yield title, functools.partial(build, name, **options)


def main(arguments):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    warnings.simplefilter("ignore")
    names = [x for x in arguments if x != "--samples"]
    checks = {"update": _update_of} if names == arguments else {}
    outcomes = collections.defaultdict(list)
    for name, rebuild in _builds(names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        for title, examine in (checks | {"samples": _samples_of}).items():
            outcome = "not built"
            try:
                model = rebuild()
                truth = alone.update(model, DATA)
                outcome = "WRONG"
                outcome, detail = examine(rebuild, model, truth)
            except Exception as error:
                detail = " ".join(repr(error).split())
            print(f"{name}, {title}: {outcome}. {detail[:200]}", flush=True)
            outcomes[title, outcome].append(name)
    for (title, outcome), members in sorted(outcomes.items()):
        print(f"\n{title}, {len(members)} {outcome}: {', '.join(members)}")
    return any(outcome == "WRONG" for _, outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
