"""A tiny model and task for the trainer's tests, and a trainer written from the papers."""

import copy
import json
import math
from unittest import mock

import pytest
import torch

from policyhead.train import Config, train
from tests.support import chores

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.torch")

WORDS = ["<end>", "<unk>", "system", "user", "assistant", *"abcdefghijk"]
PROMPTS = ["a", "b c d", "e f", "g h i j k", "c a", "d d b a", "k"]
ROWS = [{"prompt": prompt, "wanted": WORDS[5 + i % 3]} for i, prompt in enumerate(PROMPTS)]
SIZES = {
    "vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None,
}  # fmt: skip
REWARD_FILE = """
def score(completions, wanted, **_):
    return [text.split().count(word) + len(text) / 7 for text, word in zip(completions, wanted)]
"""
_PLOT = "policyhead._train.report.Report.plot"
# On a GPU the default is bfloat16.
SETTINGS = {
    "steps": 2, "batch_size": 12, "group_size": 4, "max_completion_length": 9,
    "learning_rate": 1e-2, "dtype": "float32",
}  # fmt: skip


@pytest.fixture(scope="module")
def on_the_cpu():
    """A GPU's backward pass rounds differently from run to run."""
    from accelerate.state import AcceleratorState

    with pytest.MonkeyPatch.context() as patches, chores.skipped():
        patches.setenv("ACCELERATE_USE_CPU", "true")
        AcceleratorState._reset_state(reset_partial_state=True)
        yield
        AcceleratorState._reset_state(reset_partial_state=True)


def save_model(path, kind="llama", **options):
    """With dropout and a sampling recipe of its own, both of which the trainer must turn off."""
    vocabulary = tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>")
    inner = tokenizers.Tokenizer(vocabulary)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
        "{% if add_generation_prompt %}assistant{% endif %}"
    )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"attention_dropout": 0.3} | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.generation_config.update(do_sample=True, top_k=3, repetition_penalty=1.5)
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def load(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()


def weights(path):
    (file,) = path.glob("*.safetensors")
    return {name: x.clone() for name, x in safetensors.load_file(file).items()}


def metrics(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [
        {name: value for name, value in row.items() if not name.endswith("seconds")} for row in rows
    ]


def assert_same_run(a, b):
    assert metrics(a) == metrics(b)
    torch.testing.assert_close(weights(a / "final"), weights(b / "final"), rtol=0, atol=0)


def assert_close_together(actual, expected, error, start=None):
    """The relative error of all tensors as one vector, measured from `start`."""
    assert actual.keys() == expected.keys()
    gap = sum((actual[k].double() - expected[k]).square().sum() for k in expected)
    size = sum((expected[k].double() - (start[k] if start else 0)).square().sum() for k in expected)
    assert size > 0
    assert (gap / size).sqrt() <= error, f"relative error {(gap / size).sqrt():.3g}"


class Recorder:
    """A reward function that keeps (prompt ids, completion ids, reward) for each call."""

    def __init__(self, before=lambda calls: None):
        self.calls, self.before = [], before

    def __call__(self, prompts, completions, completion_ids, wanted):
        self.before(len(self.calls))
        rewards = [
            t.split().count(w) + len(t) / 7 for t, w in zip(completions, wanted, strict=True)
        ]
        ids = [[WORDS.index(word) for word in prompt.split()] for prompt in prompts]
        self.calls.append(list(zip(ids, completion_ids, rewards, strict=True)))
        return rewards


def samples(folder, name):
    return list(map(json.loads, (folder / f"samples/{name}.jsonl").read_text().splitlines()))


def run(model, folder, **settings):
    """The plot and the flushes would take as long as the run. The command's tests have them."""
    given = {"model": model, "output_dir": folder, "prompts": ROWS, "reward": Recorder()}
    with mock.patch(_PLOT, return_value=None), mock.patch("os.fsync"):
        return train(Config(**given | SETTINGS | settings))


def kept_tokens(logits, top_k, top_p):
    """What transformers' own samplers leave."""
    if top_k:
        logits = transformers.TopKLogitsWarper(top_k)(None, logits)
    if top_p:
        logits = transformers.TopPLogitsWarper(top_p)(None, logits)
    return logits.isfinite()


def logits_of(model, prompt, completion, temperature=1.0):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits / temperature


def token_logp(model, prompt, completion, temperature=1.0, kept=None):
    """One sequence at a time, from whole logits. Also the entropy."""
    logits = logits_of(model, prompt, completion, temperature)
    table = logits.log_softmax(-1)
    sampled = table if kept is None else logits.masked_fill(~kept, -math.inf).log_softmax(-1)
    return sampled[range(len(completion)), completion], -(table.exp() * table).sum(-1)


def clipped(ratio, advantage, low=0.2, high=0.28):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def token_mean(losses, groups):
    return torch.cat(losses).mean()


class Textbook:
    """GRPO with AdamW in float64, on recorded rollouts. It shares no code with the trainer."""

    def __init__(self, model, *, surrogate=clipped, reduce=token_mean, temperature=1.0, kl=0.0,
                 tau=0.0, every=1, epochs=1, clip=1.0, decay=lambda name: 0.0, scale=True,
                 rate=lambda update: 1e-2, estimator=lambda x: (-x).exp() + x - 1,
                 top_k=None, top_p=None, kl_by_ratio=False):  # fmt: skip
        vars(self).update({name: x for name, x in locals().items() if name != "self"})
        self.model = model.double()
        self.reference = copy.deepcopy(self.model)
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.first = {name: torch.zeros_like(p) for name, p in self.trained.items()}
        self.second = copy.deepcopy(self.first)
        self.updates, self.rows = 0, []

    def step(self, rollouts, mini_batches=None):
        rewards = torch.tensor([reward for _, _, reward in rollouts]).double().view(-1, 4)
        advantages = rewards - rewards.mean(1, keepdim=True)
        if self.scale:
            advantages = advantages / (rewards.std(1, keepdim=True) + 1e-4)
        kept = [None] * len(rollouts)

        def score(model, i):
            return token_logp(model, *rollouts[i][:2], self.temperature, kept[i])

        with torch.no_grad():
            if self.top_k or self.top_p:
                logits = (logits_of(self.model, *x[:2], self.temperature) for x in rollouts)
                kept = [kept_tokens(x, self.top_k, self.top_p) for x in logits]
            old, ref = (
                [score(model, i)[0] for i in range(len(rollouts))]
                for model in (self.model, self.reference)
            )
        losses, norms, kls, entropies = [], [], [], []
        for members in (mini_batches or [range(len(rollouts))]) * self.epochs:
            terms = []
            for i in members:
                logp, entropy = score(self.model, i)
                ratio = (logp - old[i]).exp()
                kls.append(self.estimator(logp - ref[i]) * (ratio if self.kl_by_ratio else 1))
                entropies.append(entropy)
                policy = self.surrogate(ratio, advantages.view(-1)[i])
                terms.append(policy + self.kl * kls[-1])
            losses.append(self.reduce(terms, [i // 4 for i in members]))
            norms.append(self.adamw(torch.autograd.grad(losses[-1], list(self.trained.values()))))
        self.rows.append({
            "loss": torch.stack(losses).mean().item(), "grad_norm": max(norms),
            "kl": torch.cat(kls).mean().item(), "entropy": torch.cat(entropies).mean().item(),
            "reward": rewards.mean().item(), "learning_rate": self.rate(self.updates - 1),
        })  # fmt: skip
        if len(self.rows) % self.every == 0:
            for behind, p in zip(self.reference.parameters(), self.model.parameters(), strict=True):
                behind.data = (1 - self.tau) * behind.data + self.tau * p.data

    def adamw(self, grads):
        norm = math.sqrt(sum(g.square().sum() for g in grads))
        shrink = min(1, self.clip / (norm + 1e-6))
        rate = self.rate(self.updates)
        self.updates += 1
        for (name, p), g in zip(self.trained.items(), grads, strict=True):
            self.first[name] = 0.9 * self.first[name] + 0.1 * shrink * g
            self.second[name] = 0.999 * self.second[name] + 0.001 * (shrink * g) ** 2
            mean = self.first[name] / (1 - 0.9**self.updates)
            spread = (self.second[name] / (1 - 0.999**self.updates)).sqrt()
            p.data = p.data * (1 - rate * self.decay(name)) - rate * mean / (spread + 1e-8)
        return norm
