"""Real TRL trainers on tiny models, with a tokenizer made on the spot."""

import itertools
from unittest import mock

import torch

from tests import models

_RUNS = itertools.count()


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


def trainer(folder, kind="GRPO", family="llama", lora=False, **options):
    """Two steps of SGD, whose update is in proportion to the gradient."""
    import datasets
    import transformers
    import trl

    # TRL loads its reference from the policy's folder, which only the first rank writes.
    folder = folder / str(next(_RUNS))
    models.build(family, "cpu").save_pretrained(folder / "model")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    defaults = {
        "output_dir": str(folder / "run"),
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 6,
        "generation_kwargs": {"sequence_bias": [[[2], 3.0]]},  # so that some completions end early
        "temperature": 0.7,
        "beta": 0.1,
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
    return getattr(trl, f"{kind}Trainer")(
        model=models.with_lora(model) if lora else model,
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(**defaults | options),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer(),
    )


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

    failure = AssertionError("TRL's own head ran")
    return mock.patch("trl.trainer.utils._ChunkedLogProbFunction.apply", side_effect=failure)


def assert_same_logs(ours, theirs):
    for mine, expected in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert mine.keys() == expected.keys()
        for name, value in expected.items():
            if not any(word in name for word in ("time", "second", "profiling")):
                torch.testing.assert_close(mine[name], value, rtol=1e-4, atol=1e-5, msg=name)
