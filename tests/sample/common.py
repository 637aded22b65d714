"""What the sampler's tests share. They all take the plain PyTorch backend."""

import contextlib
import re

import pytest
import torch

import policyhead as ph
from tests.support import architectures, growing, models

transformers = pytest.importorskip("transformers")
TORCH = ph.Compute(backend="torch")
quiet = pytest.mark.filterwarnings("ignore:policyhead")
# A model for the fast path, and one for `generate`.
both_paths = pytest.mark.parametrize("family", ["llama", "bloom"])
recent = pytest.mark.skipif(
    not models.is_recent(), reason="an older transformers builds it otherwise"
)


def tiny(family="llama", **options):
    return models.build(family, **{"num_hidden_layers": 2} | options).eval()


def sampled(model, prompts=growing.PROMPTS, **options):
    return architectures.sampled(model, prompts, **{"compute": TORCH} | options)


def sample(model, prompts=growing.PROMPTS, **options):
    return sampled(model, prompts, **options)[0]


def path_of_right_samples(model, prompts=growing.PROMPTS, **options):
    rollouts, path = sampled(model, prompts, **options)
    assert growing.gap(model, rollouts) <= 1e-5
    return path


def assert_equal(rollouts, expected):
    assert list(rollouts.completion_ids) == list(expected.completion_ids)
    ours, exact = (growing.flat(x.sampler_logp) for x in (rollouts, expected))
    torch.testing.assert_close(ours, exact, atol=1e-5, rtol=0)


def least_memory(model, prompts, **options):
    """The bytes that the error for too small a budget asks for."""
    with pytest.raises(ValueError, match=r"needs [\d,]+ bytes.*raise memory_bytes") as error:
        sample(model, prompts, packing=ph.Packing(memory_bytes=1), **options)
    return int(re.search(r"needs ([\d,]+)", str(error.value))[1].replace(",", ""))


@contextlib.contextmanager
def counting():
    """A list that gets each pass's count of tokens. A global hook also sees the model's twin."""
    passes = []

    def note(module, args):
        if isinstance(module, torch.nn.Embedding):
            passes.append(args[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes


def passes_of(model, prompts, **options):
    """The rollouts, and the tokens of each pass. The trial and the check of hooks are left out."""
    with counting() as passes:
        sample(model, [[5]], max_new_tokens=1)
        passes.clear()
        rollouts = sample(model, prompts, **options)
    assert passes[0] == 2
    return rollouts, passes[1:]
