"""Pickles tiny patched models with a release's own code, and records their log-probabilities.

    git archive COMMIT src | tar -x -C FOLDER
    PYTHONPATH=FOLDER/src python tests/stored/write.py tests/stored/COMMIT

What it wrote for a release stands for users' files, so add folders and never write one again.
7f2f183 and d156ed3 were written with torch 2.16, transformers 5.27 and TRL 1.20.
"""

import json
import lzma
import pickle
import sys
import tempfile
from pathlib import Path

import datasets
import tokenizers
import torch
import transformers
import trl
from trl.trainer.utils import add_fused_lm_head

import policyhead as ph

IDS = torch.tensor([[3, 4, 5, 6, 7, 2], [3, 4, 5, 6, 8, 9], [3, 4, 5, 10, 11, 2]])
SIZES = {
    "vocab_size": 12, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "initializer_range": 0.5,
    "max_position_embeddings": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def build(family="llama", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


def from_a_trainer():
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(SIZES["vocab_size"])})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", bos_token="w1", eos_token="w2"
    )
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder, temperature=0.7, use_cpu=True, bf16=False, gradient_checkpointing=False
        )
        trainer = trl.GRPOTrainer(
            build(),
            lambda completions, **_: [0.0] * len(completions),
            config,
            train_dataset=datasets.Dataset.from_dict({"prompt": ["w3"]}),
            processing_class=tokenizer,
        )
        return ph.patch(trainer).model


def patched_models():
    yield "plain", ph.patch(build())
    # No field is at its default, and a call that uses so small a workspace says so.
    compute = ph.Compute(
        backend="torch", workspace_bytes=1, overwrite_logits=True, round_logits=True, tolerance=0.1
    )
    yield "compute", ph.patch(build(), compute=compute)
    yield "softcap", ph.patch(build("gemma2", final_logit_softcapping=2.0))
    yield "scale", ph.patch(build("granite", logits_scaling=4.0))
    yield "trl", from_a_trainer()
    if hasattr(ph, "Packing"):
        yield "sharing", ph.patch(build(), packing=ph.Packing())
        yield "unshared", ph.patch(build(), packing=ph.Packing(share=False))
        model = build()
        add_fused_lm_head(model, 0.7, True, ("log_probs", "mean_logits"))
        yield "trl-options", ph.patch(model)


def score(hidden, head):
    return ph.linear_logprobs(hidden[:, :-1], head, IDS[:, 1:], compute=ph.Compute())


def main(folder):
    folder.mkdir()
    logps = {}
    for name, model in patched_models():
        # The call comes first, so that the pickle holds whatever a call leaves on a model.
        logps[name] = model(input_ids=IDS, policyhead=score).logp.tolist()
        (folder / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(model)))
    (folder / "logp.json").write_text(json.dumps({"ids": IDS.tolist(), "logp": logps}) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
