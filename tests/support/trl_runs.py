"""Real TRL trainers on tiny models, with a tokenizer made on the spot."""

import contextlib
import itertools
import warnings
from unittest import mock

import pytest
import torch

import policyhead as ph
from tests.support import alone, chores, models

_RUNS = itertools.count()
SAVED, BACKWARD_SAVED = "policyhead/tokens_saved", "policyhead/backward_saved"
# For a run of so few completions that they might all end at once, and give no gradient.
LONGER = {"generation_kwargs": {"sequence_bias": [[[2], 1.0]]}}
GREEDY = {"generation_kwargs": {"do_sample": False}}


def tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, models.VOCAB))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def trainer(folder, kind="GRPO", family="llama", lora=False, extra=None, model=None, **options):
    """Two steps of SGD, whose update is in proportion to the gradient.

    `options` go to the config, and `extra` to the trainer. A `model` takes the place of `family`.
    """
    import datasets
    import transformers
    import trl

    # TRL loads its reference from the policy's folder, which only the first rank writes.
    folder = folder / str(next(_RUNS))
    (model or models.build(family, "cpu")).save_pretrained(folder / "model")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    defaults = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": 4,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": models.DEVICE.type == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    prompts = [" ".join(f"w{3 + i + j}" for j in range(1 + i % 3)) for i in range(32)]
    answers = [" ".join(f"w{40 + j + i % 7}" for j in range(1 + i % 4)) for i in range(33)]
    arguments = {}
    if kind in ("GRPO", "RLOO"):
        columns, arguments = {}, {"reward_funcs": reward}
        defaults |= {"num_generations": 2, "max_completion_length": 6, "temperature": 0.7}
        defaults["pad_to_multiple_of"] = None  # on an H100, TRL would pad to 128
        # The bias makes some completions end early. It also leaves the sampling to `generate`, so
        # a patched trainer draws what the stock one does.
        defaults |= {"beta": 0.1, "generation_kwargs": {"sequence_bias": [[[2], 3.0]]}}
    elif kind == "Distillation":
        columns, prompts = {}, [f"w20 w21 w22 {prompt}" for prompt in prompts]
        arguments = {
            "teacher_model": models.build(
                "gemma2", "cpu", hidden_size=24, attn_logit_softcapping=None
            )
        }
        defaults |= {"max_completion_length": 6, "temperature": 0.7}
        defaults |= {"generation_kwargs": {"sequence_bias": [[[2], 3.0]]}}
    else:
        prompts = [f"w20 w21 w22 {prompt} " for prompt in prompts]
        columns = {
            "SFT": {"completion": answers[1:]},
            "DPO": {"chosen": answers[1:], "rejected": answers[:-1]},
            "KTO": {"completion": answers[1:], "label": [i % 2 == 0 for i in range(32)]},
        }[kind]
    return getattr(trl, f"{kind}Trainer")(
        model=models.with_lora(model) if lora else model,
        args=getattr(trl, f"{kind}Config")(**defaults | options),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts} | columns),
        processing_class=tokenizer(),
        **arguments | (extra or {}),
    )


def scripted(prompts, trainer):
    """A `rollout_func` with a shared system prompt, tool output, and every third group tied."""
    out = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for row, prompt in enumerate(prompts):
        own = tokenizer()(prompt)["input_ids"]
        variant = 0 if own[0] % 3 == 0 else row % trainer.num_generations
        completion = [30 + variant, *range(40, 41 + (own[0] + 2 * variant) % 4), 2]
        out["prompt_ids"].append([*range(50, 60), *own])
        out["completion_ids"].append(completion)
        out["logprobs"].append([-4.0 - 0.1 * variant] * len(completion))
        out["env_mask"].append([int(i != 1 + variant) for i in range(len(completion))])
    return out


def without_a_baseline(trainer):
    """A greedy group's completions are all alike, so its own advantages would give no gradient."""
    if own := getattr(trainer, "_generate_and_score_completions", None):

        def with_advantages(inputs):
            batch = own(inputs)
            if "advantages" in batch:
                batch["advantages"] = batch["completion_ids"].sum(1) % 3 + 1.0
            return batch

        trainer._generate_and_score_completions = with_advantages
    return trainer


def recorded(trainer):
    """A list that gets the result of each of the trainer's turns of sampling."""
    turns, own = [], trainer._generate_single_turn

    def record(*args, **kwargs):
        turns.append(own(*args, **kwargs))
        return turns[-1]

    trainer._generate_single_turn = record
    return turns


def update(trainer):
    """Trains, and returns how each trained parameter moved."""
    trained = [p for p in trainer.model.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained]
    trainer.train()
    return [p.detach() - start for p, start in zip(trained, before, strict=True)]


def scores(trainer, model, data):
    """TRL's own way to the log-probabilities and entropies of `Rollouts`."""
    logp, entropy, _ = trainer._get_per_token_logps_and_entropies(
        model, *data.inputs.values(), data.targets.shape[1], compute_entropy=True
    )
    return logp * data.mask, entropy * data.mask


def without_trls_head():
    """While this is active, any use of TRL's kernel fails."""
    from trl.trainer import utils

    if not hasattr(utils, "add_fused_lm_head"):
        return contextlib.nullcontext()
    failure = AssertionError("TRL's own head ran")
    return mock.patch("trl.trainer.utils._ChunkedLogProbFunction.apply", side_effect=failure)


def without_generate():
    """While this is active, any sampling by transformers fails."""
    failure = AssertionError("generate ran")
    return mock.patch("transformers.GenerationMixin._sample", side_effect=failure)


def assert_same_logs(ours, theirs):
    for mine, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert mine.keys() - {SAVED, BACKWARD_SAVED} == expected.keys() - {SAVED, BACKWARD_SAVED}
        for name, value in expected.items():
            if not any(word in name for word in ("time", "second", "profiling", "policyhead/")):
                torch.testing.assert_close(
                    mine[name],
                    value,
                    rtol=1e-4,
                    atol=1e-5,
                    msg=f"{name}: {mine[name]}, not {value}",
                )


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Its state is process-wide, and would bind whichever test comes next."""
    from accelerate.state import AcceleratorState

    with chores.skipped():
        yield
    AcceleratorState._reset_state(True)


def compare(folder, packing=None, change=lambda trainer: None, **options):
    """A patched trainer, once it has made the stock one's update and logs.

    It has `notes`, the warnings that it gave, and `passes`, ours and the stock trainer's.
    """
    theirs = trainer(folder, **options)
    change(theirs)
    with alone.watching(theirs.model) as stock_passes:
        expected = update(theirs)
    ours = trainer(folder, **options)
    change(ours)
    with warnings.catch_warnings(record=True) as caught, alone.watching(ours.model) as passes:
        warnings.simplefilter("always")
        assert ph.patch(ours, packing=packing) is ours
        with without_trls_head():
            models.assert_same(update(ours), expected, 1e-4)
    assert_same_logs(ours, theirs)
    ours.notes = [str(x.message) for x in caught if "policyhead" in str(x.message)]
    ours.passes = passes, stock_passes
    return ours
