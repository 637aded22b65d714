"""A patched trainer samples with our sampler, from the distribution of TRL's `generate`."""

import functools
import logging
from unittest import mock

import pytest
import torch

import policyhead as ph
from tests.support import models, trl_runs
from tests.support.marks import cases, older_trl, slow
from tests.support.trl_runs import GREEDY, fresh_accelerate, recorded, without_generate  # noqa: F401

pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("error:policyhead")

PROMPTS = [[5, 6, 7, 8], [9], [5, 6, 10]]
SAMPLED = {"generation_kwargs": None, "beta": 0.0}


def turn(trainer, prompts=PROMPTS, **fields):
    """The completions of one call of the method in which TRL calls `generate`."""
    parameters = type(trainer)._generate_single_turn.__code__.co_varnames[:5]
    more = [1] if "num_generations" in parameters else []
    return trainer._generate_single_turn(prompts, None, fields, *more)[0]


@cases(
    "options",
    {
        "GRPO, evaluated": older_trl({"eval_strategy": "steps", "eval_steps": 2}),
        "LoRA, checkpointing": {"lora": True, "gradient_checkpointing": True},
        "RLOO, top-k of 1": {"kind": "RLOO", "top_k": 1, **SAMPLED},
        "distillation": slow({"kind": "Distillation"}),
    },
)
def test_a_greedy_run_is_the_stock_one(tmp_path, options):
    import datasets

    extra = {}
    if "eval_steps" in options:
        extra["eval_dataset"] = datasets.Dataset.from_dict({"prompt": ["w7 w8", "w9"]})
    build = functools.partial(trl_runs.trainer, tmp_path, extra=extra, **GREEDY | options)
    stock = trl_runs.without_a_baseline(build())
    expected_turns, expected = recorded(stock), trl_runs.update(stock)
    ours = ph.patch(trl_runs.without_a_baseline(build()), packing=ph.Packing(memory_bytes=1 << 29))
    turns = recorded(ours)
    with without_generate():
        models.assert_same(trl_runs.update(ours), expected, 1e-4)
    assert turns == expected_turns
    assert len(turns) == 2 + ("eval_steps" in options)
    trl_runs.assert_same_logs(ours, stock)


def test_the_turn_after_a_tool_is_the_stock_one(tmp_path):
    def run(change):
        trainer = change(trl_runs.trainer(tmp_path, **GREEDY | {"max_completion_length": 12}))
        call = {"type": "function", "function": {"name": "look", "arguments": {}}}
        trainer._sync_tool_dicts, trainer._async_tool_dicts = [{"look": lambda: "w9"}], [{}]
        trainer._get_tool_suffix_ids = lambda *_: [9, 10]
        asking = [[{"role": "assistant", "content": "", "tool_calls": [call]}]]
        prompts, answer = [[{"role": "user", "content": "w5"}]], {"role": "assistant"}
        with mock.patch("trl.trainer.grpo_trainer.parse_response", return_value=answer):
            return trainer._tool_call_loop(prompts, [[5]], [[6, 2]], asking, None, None, None, {})

    expected = run(lambda trainer: trainer)
    with without_generate():
        assert run(ph.patch) == expected
    assert expected[0][0][:5] == [1, 1, 0, 0, 1]  # the mask of what the model wrote


@pytest.mark.older_trl
def test_the_rows_are_those_of_generate(tmp_path):
    """TRL does not cut at an end token that only the generation config has, so padding shows."""
    trainer = trl_runs.trainer(tmp_path, **GREEDY)
    config, free = trainer.generation_config, turn(trainer)
    config.suppress_tokens = [free[1][0], 10_000]
    config.eos_token_id = [2, turn(trainer)[0][1]]
    expected = turn(trainer)
    assert expected[0][-1] == config.pad_token_id
    assert expected[1][0] != free[1][0]
    with without_generate():
        assert turn(ph.patch(trainer)) == expected


def test_a_shared_prompt_is_run_once_and_memory_bytes_bounds_the_sampler(tmp_path):
    trainer = trl_runs.trainer(tmp_path, max_completion_length=3, **SAMPLED)
    ph.patch(trainer, compute=ph.Compute(backend="torch"))  # a graph would hide its steps
    trainer.generation_config.suppress_tokens, prompts = [2], [list(range(10, 50))] * 4
    turn(trainer, prompts)  # the first call makes the trials
    with mock.patch("torch.nn.functional.embedding", wraps=torch.nn.functional.embedding) as spy:
        turn(trainer, prompts)
    assert 40 + 4 * 2 <= sum(x.args[0].numel() for x in spy.call_args_list) <= 40 + 4 * 3
    with pytest.raises(ValueError, match="raise memory_bytes"):
        turn(ph.patch(trainer, packing=ph.Packing(memory_bytes=1)))


def test_the_distribution_is_stocks_with_a_min_p_from_the_model(tmp_path):
    model = models.build("llama", "cpu", initializer_range=0.1)
    model.generation_config.update(do_sample=True, min_p=0.2)
    trainer = trl_runs.trainer(tmp_path, model=model, max_completion_length=1, **SAMPLED)
    with torch.no_grad():
        p = (model(torch.tensor([[5, 6]])).logits[0, -1].double() / 0.7).softmax(0)
    kept = p >= 0.2 * p.max()
    assert kept.sum() > 2
    assert p[~kept].sum() > 0.1
    p, count = p * kept / p[kept].sum(), 2000

    def check():
        torch.manual_seed(0)
        drawn = torch.tensor(turn(trainer, [[5, 6]] * count))[:, 0].bincount(minlength=len(p))
        assert ((drawn - count * p).abs() <= 4 * (count * p * (1 - p)).sqrt()).all()

    check()
    ph.patch(trainer)
    with without_generate():
        check()


def test_a_generation_config_on_the_adapters_model_is_followed(tmp_path):
    import transformers

    trainer = ph.patch(trl_runs.trainer(tmp_path, lora=True, **SAMPLED))
    banned = list(range(10, models.VOCAB))
    trainer.model.generation_config = transformers.GenerationConfig(suppress_tokens=banned)
    with without_generate():
        assert max(map(max, turn(trainer))) < 10


def test_a_seed_repeats_and_calls_and_ranks_differ(tmp_path):
    trainer = ph.patch(trl_runs.trainer(tmp_path, **SAMPLED))

    def seeded():
        torch.manual_seed(3)
        return turn(trainer, PROMPTS * 2)

    first = seeded()
    assert first[:3] != first[3:]
    assert turn(trainer, PROMPTS * 2) != first
    assert seeded() == first
    with mock.patch.object(type(trainer.accelerator), "process_index", 1):
        assert seeded() != first


@pytest.mark.slow
def test_a_resumed_run_repeats(tmp_path):
    saving = SAMPLED | {"save_strategy": "steps", "save_steps": 1}
    whole, resumed = (ph.patch(trl_runs.trainer(tmp_path, **saving)) for _ in range(2))
    expected, turns = recorded(whole), recorded(resumed)
    with without_generate():
        whole.train()
        resumed.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-1")
    assert turns == expected[1:]


@pytest.mark.parametrize("lora", [False, True])
def test_it_samples_under_autocast(tmp_path, lora):
    options = SAMPLED | {"bf16": True, "gradient_checkpointing": True, "max_steps": 1}
    trainer = ph.patch(trl_runs.trainer(tmp_path, lora=lora, **options))
    with without_generate():
        assert any(move.any() for move in trl_runs.update(trainer))


def under_fsdp1(trainer):
    """Only a stand-in for its root, since FSDP1 needs a process group."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    root = object.__new__(FullyShardedDataParallel)
    torch.nn.Module.__init__(root)
    root._fsdp_wrapped_module = trainer.model_wrapped
    trainer.model_wrapped = root


def with_its_own_generate(trainer):
    trainer.model.generate = functools.partial(trainer.model.generate)


def with_a_steering_hook(trainer):
    trainer.model.model.norm.register_forward_hook(lambda _, __, out: out + 0.1)


def setting(**values):
    return lambda trainer: trainer.generation_config.update(**values)


@cases(
    "change, fields, reason",
    {
        "a penalty": (setting(repetition_penalty=1.5), {}, "has repetition_penalty"),
        "an id of 0": (setting(forced_eos_token_id=0), {}, "has forced_eos_token_id"),
        "the model's setting": (
            lambda trainer: trainer.model.generation_config.update(no_repeat_ngram_size=1),
            {},
            "has no_repeat_ngram_size",
        ),
        "no limit": (setting(max_new_tokens=None, max_length=130), {}, "no max_completion_length"),
        "another input": (setting(), {"position_ids": [[0, 1, 2, 3]] * 3}, "given position_ids"),
        "another generate": (with_its_own_generate, {}, "a generate of its own"),
        "FSDP1": (under_fsdp1, {}, "FSDP1"),
        "no fast path": (with_a_steering_hook, {}, "hook"),
    },
)
def test_what_is_not_served_goes_to_generate(tmp_path, change, fields, reason):
    trainer = trl_runs.trainer(tmp_path, beta=0.0, **GREEDY)
    change(trainer)
    expected = turn(trainer, **fields)
    ph.patch(trainer)
    with mock.patch.object(logging.getLogger("policyhead"), "handle") as log:
        assert [turn(trainer, **fields) for _ in range(2)] == [expected] * 2
    assert [reason in call.args[0].getMessage() for call in log.call_args_list] == [True]


def test_it_is_turned_off_and_undone(tmp_path):
    trainer = trl_runs.trainer(tmp_path, **SAMPLED)
    kind, own = type(trainer.model), functools.partial(trainer._generate_single_turn)
    trainer._generate_single_turn = own
    for undo in (
        functools.partial(ph.patch, sampling=False),
        functools.partial(ph.patch, packing=False),
        ph.unpatch,
    ):
        with without_generate():
            turn(ph.patch(ph.patch(trainer)))
        assert type(trainer.model) is kind
        assert undo(trainer)._generate_single_turn is own
    recorded(ph.patch(trainer))  # which holds on to our method
    with without_generate(), pytest.raises(AssertionError, match="generate ran"):
        turn(ph.unpatch(trainer))


def test_options_that_nothing_would_read(tmp_path):
    bounded, model = ph.Packing(memory_bytes=1 << 26), models.build("llama", "cpu")
    grpo, sft = trl_runs.trainer(tmp_path, **SAMPLED), trl_runs.trainer(tmp_path, kind="SFT")
    for target in model, sft:
        assert ph.patch(target, sampling=False) is target
        with pytest.raises(ValueError, match="your own batches decide the memory"):
            ph.patch(target, packing=bounded)
    with pytest.raises(ValueError, match=r"longest rollout.*memory_bytes is 1\."):
        ph.patch(grpo, packing=ph.Packing(memory_bytes=1), sampling=False).train()
    with pytest.raises(TypeError, match="sampling"):
        ph.patch(grpo, sampling="no")
