"""Every kind of model gets the gradient of its rollouts run alone, on the tree where it can."""

import copy
import warnings

import pytest
import torch

import policyhead as ph
from policyhead._hf import recurrent
from tests.support import alone, architectures, models
from tests.support.architectures import DATA, check
from tests.support.models import assert_same

transformers = pytest.importorskip("transformers")
SMALL = ph.Packing(max_tokens=12)
recent = pytest.mark.skipif(
    not models.is_recent(), reason="an older transformers builds it otherwise"
)


def two_layers(name, **options):
    return models.build(name, **{"num_hidden_layers": 2} | options)


def layout_and_warnings(model, data=DATA, tolerance=1e-5, **options):
    """Of two steps, each of which must be right."""
    truth = alone.update(model, data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for packing in SMALL, None:
            work = check(model, truth, data, tolerance, **{"packing": packing} | options).work
    return work.layout, [str(x.message) for x in caught if "policyhead" in str(x.message)]


def reason_for_rows(model):
    with pytest.warns(UserWarning, match="policyhead: this .* not as a prefix tree"):
        work = ph.forward_backward(model, ph.Rollouts(**DATA), ph.objectives.dapo()).work
    assert work.layout == "rows"
    return work.reason


MIXED = ["sliding_attention", "full_attention"]
ON_THE_TREE = {
    "rotary positions": ("llama", {}),
    "learnt positions": ("gpt2", {}),
    "a scale by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "a window": ("mistral", {"sliding_window": 4}),
    "a window in some layers": ("gemma3_text", {"sliding_window": 4, "layer_types": MIXED}),
    "a soft cap": (
        "gemma2",
        {"attn_logit_softcapping": 0.5, "attn_implementation": "eager", "query_pre_attn_scalar": 3},
    ),
    "an unusual scale": ("granite", {"attention_multiplier": 0.7}),
    "grouped heads": ("qwen3", {"num_attention_heads": 6}),
    "experts": ("mixtral", {}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "sliding_window": 4}),
    "a bias on the head": ("phi", {}),
}


@pytest.mark.parametrize("name", ON_THE_TREE)
def test_a_feature_takes_the_tree(name):
    family, options = ON_THE_TREE[name]
    assert layout_and_warnings(two_layers(family, **options)) == ("tree", [])


SAMPLE = {
    "tree": "cohere2 deepseek_v3 gemma3 gemma4_text olmo3 opt phi3 qwen2_moe qwen3_moe smollm3",
    "rows": "bart bloom deepseek_v32 falcon jamba llama4_text mamba minimax roberta rwkv",
    "alone": "prophetnet xlnet",
}


@pytest.mark.parametrize(
    ("name", "layout"), [(name, layout) for layout in SAMPLE for name in SAMPLE[layout].split()]
)
def test_a_sample_of_architectures(name, layout):
    found, warned = layout_and_warnings(architectures.build(name), tolerance=1e-4)
    assert (found, len(warned)) == (layout, layout != "tree")


@recent
@pytest.mark.parametrize("number", [0, 1], ids=["small", "large"])
def test_gemma_4_as_published_takes_the_tree_and_the_sampler(number):
    """Its small models reuse keys and values, and slice their masks where that begins."""
    options = architectures.published("gemma4_text")[number]
    model = architectures.build("gemma4_text", experts_implementation="eager", **options).double()
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert layout_and_warnings(model) == ("tree", [])
    path, error = architectures.check_samples(model.eval())
    assert (path, error <= 1e-5) == ("fast", True)


@recent
def test_gemma_4_shares_within_a_call_that_keeps_only_the_last_logits():
    model = architectures.build("gemma4_text", num_kv_shared_layers=2).double()
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 3, 4]], device=models.DEVICE)
    found = []
    for packing in False, ph.Packing():
        ph.patch(model, packing=packing)
        with alone.watching(model) as passes:
            hidden = model(input_ids=ids, logits_to_keep=2, policyhead=lambda x, _: x)
        hidden.sin().sum().backward()
        found.append([hidden, *alone.taken(model)])
    assert passes[-1] == (7, True)
    assert_same(*found, 1e-5)


@pytest.mark.parametrize(
    "name",
    ["qwen3_5_text", "qwen3_next", "kimi_linear", pytest.param("lfm2", marks=recent), "bamba"],
)
def test_a_hybrid_takes_the_tree_with_tree_recurrence(name):
    pytest.importorskip("tree_recurrence")
    model = architectures.build(name).train()
    model.gradient_checkpointing_enable()
    assert layout_and_warnings(model, tolerance=1e-4) == ("tree", [])


def test_a_hybrid_takes_rows_without_it(monkeypatch):
    monkeypatch.setattr(recurrent, "is_available", lambda: False)
    layout, (warning,) = layout_and_warnings(architectures.build("qwen3_5_text"), tolerance=1e-4)
    assert layout == "rows"
    assert "tree-recurrence" in warning


def test_rows_still_merge_prefixes_and_leave_out_ties():
    model = two_layers("bloom")
    assert "position_ids" in reason_for_rows(model)
    with alone.watching(model) as seen:
        ph.forward_backward(model, ph.Rollouts(**DATA), ph.objectives.dapo())
    assert seen == [(2, False), (4 * 10, True)]  # the duplicate and the bare prompt have no row


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_too_small_for_any_tolerance_is_found(dtype, monkeypatch):
    monkeypatch.setattr(recurrent, "is_available", lambda: True)
    monkeypatch.setattr(recurrent, "_WRAPPED", {})
    hybrid = architectures.build("lfm2", initializer_range=0.07).to(dtype)
    assert "carries one token into another" in reason_for_rows(hybrid)

    def leak(module, args, states):
        return states + 1e-20 * torch.nn.functional.pad(states, (0, 0, 1, -1))

    model = two_layers("llama").to(dtype)
    model.model.layers[1].mlp.register_forward_hook(leak)
    assert "carries one token into another" in reason_for_rows(model)


@recent
def test_a_layer_that_reads_the_row_index_is_found_before_it_matters():
    """Llama 4 scales queries by their index over `floor_scale`, which no short row reaches."""
    full = {"layer_types": ["full_attention"] * 4, "attention_chunk_size": None}
    for floor_scale in 8192, 16:
        model = architectures.build("llama4_text", floor_scale=floor_scale, **full)
        layout, (warning,) = layout_and_warnings(model, tolerance=1e-4)
        assert layout == "rows"
        assert "index in the row" in warning


def test_an_embedding_of_the_previous_token_is_found():
    model = two_layers("llama")
    model.pairs = torch.nn.Embedding(models.VOCAB, 32).to(models.DEVICE)

    def add_previous(module, args, states):
        return states + 1e-9 * model.pairs(torch.nn.functional.pad(args[0], (1, -1)))

    model.model.embed_tokens.register_forward_hook(add_previous)
    assert "embeddings depend on its place" in reason_for_rows(model)


def test_an_option_of_attention_that_the_tree_lacks_is_found():
    model = two_layers("llama")
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, keywords: (args, keywords | {"slopes": 0.5}), with_kwargs=True
    )
    assert "its attention takes slopes" in reason_for_rows(model)


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    "options",
    [
        {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 8, "factor": 8.0}},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8},
    ],
)
def test_rotary_frequencies_that_depend_on_the_calls_length(options):
    """Rollouts of 6 to 11 tokens lie on both sides of 8, and each meets a model that is fresh."""
    model = two_layers("llama", **options)
    reset = torch.ones(1, 2, dtype=torch.long, device=models.DEVICE)
    with model.register_forward_pre_hook(lambda *_: model.model(reset) and None):
        truth = alone.update(model, DATA)
    check(model, truth, tolerance=1e-5)


def router_loss(model, data):
    """The model's own, on one padded batch."""
    rows = [
        torch.tensor(p + c) for p, c in zip(data["prompt_ids"], data["completion_ids"], strict=True)
    ]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(models.DEVICE)
    return model(ids, attention_mask=(ids != 0).long()).aux_loss


@pytest.mark.filterwarnings("ignore:policyhead")
@pytest.mark.parametrize("packing", [None, SMALL])
@pytest.mark.parametrize(
    ("name", "coef"),
    [
        ("mixtral", "router_aux_loss_coef"),
        pytest.param("jetmoe", "aux_loss_coef", marks=recent),
        ("jamba", "router_aux_loss_coef"),
    ],
)
def test_the_router_loss_counts_a_shared_token_once_for_each_rollout(name, coef, packing):
    model = architectures.build(name, output_router_logits=True, **{coef: 2.0})
    expected = router_loss(model, DATA)
    loss = alone.reinforce(alone.logps(model, DATA), DATA) + 2 * expected
    loss.backward()
    truth = alone.taken(model)
    out = ph.forward_backward(
        model, ph.Rollouts(**DATA), ph.objectives.reinforce(), packing=packing
    )
    assert_same([out.loss, out.metrics["router_loss"]], [loss.detach(), expected.detach()], 1e-5)
    assert_same(alone.taken(model), truth, 1e-4)
    assert "router loss" in out.work.reason


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_and_lora(reentrant, lora):
    model = two_layers("mistral", sliding_window=4).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = models.with_lora(model, modules_to_save=["lm_head"]) if lora else model
    assert layout_and_warnings(model) == ("tree", [])


def test_a_head_that_cannot_be_served_forms_its_logits():
    model = models.with_lora(
        two_layers("llama"), target_modules=["q_proj", "lm_head"], use_dora=True
    )
    layout, (warning,) = layout_and_warnings(model)
    assert layout == "tree"
    assert "forms all its logits" in warning


def test_prompt_tuning_takes_rows():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = two_layers("llama").eval()
    assert layout_and_warnings(model) == ("tree", [])  # which must not be remembered below
    layout, (warning,) = layout_and_warnings(peft.get_peft_model(model, config).eval())
    assert layout == "rows"
    assert "in front of each row" in warning


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"trainable_token_indices": [7, 12]},
    ],
)
def test_an_adapter_on_the_embedding_or_the_head(options):
    assert layout_and_warnings(models.with_lora(two_layers("llama"), **options)) == ("tree", [])


def test_trained_copies_of_a_tied_embedding_and_head():
    model = two_layers("llama", tie_word_embeddings=True)
    copies = {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    assert layout_and_warnings(models.with_lora(model, **copies)) == ("tree", [])


def shifted(states):
    return states + 0.5 * torch.nn.functional.pad(states, (0, 0, 1, -1))


def mix_in_a_pre_hook(model):
    model.model.layers[1].mlp.register_forward_pre_hook(lambda _, args: shifted(*args))


def mix_in_a_forward(model):
    own = model.model.layers[1].mlp.forward
    model.model.layers[1].mlp.forward = lambda states: own(shifted(states))


def scale_the_logits(model):
    own = model.forward

    def forward(*args, **keywords):
        outputs = own(*args, **keywords)
        outputs.logits = 2 * outputs.logits
        return outputs

    model.forward = forward


def look_ahead(model):
    model.config.is_causal = False


def steer_the_first_tokens(model):
    def steer(module, args):
        return torch.cat([args[0][:, :3] + 1, args[0][:, 3:]], 1)

    model.model.layers[1].mlp.register_forward_pre_hook(steer)


@pytest.mark.parametrize(
    "change",
    [mix_in_a_pre_hook, mix_in_a_forward, scale_the_logits, look_ahead, steer_the_first_tokens],
)
def test_a_change_after_the_first_step_is_seen(change):
    model = two_layers("llama")
    assert layout_and_warnings(model) == ("tree", [])
    change(model)
    assert len(layout_and_warnings(model)[1]) == 1


def test_noise_that_is_turned_on_later_is_not_shared():
    model = two_layers("llama")
    assert layout_and_warnings(model) == ("tree", [])
    model.model.embed_tokens.register_forward_hook(
        lambda module, args, x: x + torch.rand_like(x) if module.training else x
    )
    assert "draws random numbers" in reason_for_rows(model)


def test_a_model_whose_attention_depends_on_the_rows_length_runs_each_rollout_alone():
    model = architectures.build("doge", keep_window_size=4)
    assert layout_and_warnings(model, tolerance=1e-4)[0] == "alone"


def test_a_step_of_ties_leaves_no_nan_where_padding_has_an_embedding_of_zero():
    model = architectures.build("gemma3n_text")
    model.get_input_embeddings().weight.data[0] = 0
    ph.forward_backward(model, ph.Rollouts(**DATA)[-1], ph.objectives.dapo())
    assert not any(grad.any() for grad in alone.taken(model))


def error_of(model, truth):
    ours, exact = (torch.cat([x.flatten() for x in grads]) for grads in (alone.taken(model), truth))
    return float((ours - exact).norm() / exact.norm())


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_bf16_is_no_further_from_fp32_than_the_model_alone(weights):
    model, data = two_layers("qwen3"), alone.random_rollouts(0, count=40)
    truth = alone.update(model, data)[1]
    model.to(weights)
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        loss = alone.reinforce(alone.logps(model, data), data)
    loss.backward()
    theirs = error_of(model, truth)
    with torch.autocast(models.DEVICE.type, torch.bfloat16):
        ph.score(model, ph.Rollouts(**data))  # must leave no cast without a graph in the cache
        work = ph.forward_backward(model, ph.Rollouts(**data), ph.objectives.dapo()).work
    assert work.layout == "tree"
    assert error_of(model, truth) < 1.25 * theirs


@pytest.mark.slow
@pytest.mark.compile
@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_keeps_attention_in_its_graph_and_compiles_once_for_all_trees(whole):
    torch.compiler.reset()
    model, graphs = two_layers("gpt_neox").train(), []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plain, counts = copy.deepcopy(model), []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return graph

    if not whole:
        for layer in model.base_model.layers:
            layer.compile(backend=backend, fullgraph=True)
    wrapped = torch.compile(model, backend=backend) if whole else model
    for seed in range(4):
        data = alone.random_rollouts(seed, count=12)
        check(wrapped, alone.update(plain, data), data, 1e-5, packing=ph.Packing(ties="train"))
        counts.append(len(graphs))
    assert counts[1] == counts[-1]
    assert any("policyhead.tree_attention" in graph for graph in graphs)


def test_a_pad_id_inside_a_rollout_of_a_model_that_counts_them():
    model = architectures.build("xlm", pad_index=12)
    assert layout_and_warnings(model, tolerance=1e-4)[0] == "alone"


@recent
@pytest.mark.parametrize(
    ("name", "budget"),
    [("qwen4_exp_text", {"indexer_budget": 8}), ("deepseek_v32", {"index_topk": 8})],
)
def test_rollouts_past_a_sparse_indexers_budget(name, budget):
    data = alone.random_rollouts(1, count=6, longest=30)
    layout_and_warnings(architectures.build(name, **budget), data, tolerance=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activated_lora_with_checkpointing(reentrant):
    model = models.with_lora(two_layers("llama"), alora_invocation_tokens=[7, 8]).train()
    truth = alone.update(model, DATA)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with pytest.warns(UserWarning, match="searches each row"):
        ph.score(model, ph.Rollouts(**DATA))
    with pytest.raises(ValueError, match="with_kl needs"):
        ph.forward_backward(
            model, ph.Rollouts(**DATA), ph.objectives.with_kl(ph.objectives.dapo(), 1)
        )
    check(model, truth, tolerance=1e-5)


def test_an_adapter_whose_backward_takes_a_mean_over_tokens_runs_each_rollout_alone():
    peft = pytest.importorskip("peft")
    if not hasattr(peft, "VeloraConfig"):
        pytest.skip("this PEFT has no VeLoRA")
    config = peft.VeloraConfig(num_groups=4, init_type="batch_average")
    model = models.with_lora(models.build(), velora_config=config).train()
    with pytest.warns(UserWarning, match="one rollout at a time.*takes the mean"):
        architectures.check(model, alone.update(model, architectures.DATA))
