"""Bad arguments, NaN logits, errors and interrupts."""

import contextlib
import gc
import math
import random

import pytest
import torch

import policyhead as ph
from tests.sample.common import TORCH, assert_equal, both_paths, counting, quiet, sample, tiny
from tests.support import architectures, interrupts, models
from tests.support.marks import slow

pytestmark = quiet
BAD = [
    ({"prompt_ids": "text"}, TypeError, "prompt_ids must be a list of prompts"),
    ({"prompt_ids": {"input_ids": [[5]]}}, TypeError, "got dict; pass its input_ids"),
    ({"prompt_ids": [5, 6]}, TypeError, "prompt 0 must be a list of token ids"),
    ({"prompt_ids": [[5], "text"]}, TypeError, "prompt 1 must be a list of token ids"),
    ({"prompt_ids": [[5], {5, 6}]}, TypeError, "prompt 1 must be a list of token ids"),
    ({"prompt_ids": [[5], [[6]]]}, TypeError, "prompt 1 must be a list of token ids"),
    ({"prompt_ids": [[5], [6.0]]}, TypeError, "prompt 1 .* holds 6.0"),
    ({"prompt_ids": [[5], [True]]}, TypeError, "prompt 1 .* holds True"),
    ({"prompt_ids": [[5], [torch.tensor(6.5)]]}, TypeError, "prompt 1 .* holds"),
    ({"prompt_ids": [[5], [torch.tensor([6, 7])]]}, TypeError, "prompt 1 .* holds"),
    ({"prompt_ids": [[5], []]}, ValueError, "prompt 1 is empty"),
    ({"prompt_ids": [[5], [67]]}, ValueError, "prompt 1 has the id 67"),
    ({"prompt_ids": [[5], [-100]]}, ValueError, "prompt 1 has the id -100"),
    ({"prompt_ids": [[5], [5] * 64]}, ValueError, "prompt 1 has 64 tokens .* only 64 positions"),
    ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
    ({"max_new_tokens": None}, TypeError, "max_new_tokens"),
    ({"max_new_tokens": [1]}, ValueError, "max_new_tokens has 1 entries, but there are 2"),
    ({"max_new_tokens": [1, 0]}, ValueError, "max_new_tokens of prompt 1"),
    ({"n": 0}, ValueError, "^n "),
    ({"n": 1.5}, TypeError, "^n "),
    ({"temperature": -1}, ValueError, "temperature"),
    ({"temperature": math.nan}, ValueError, "temperature"),
    ({"temperature": math.inf}, ValueError, "temperature"),
    ({"temperature": 1e-39}, ValueError, "temperature must be 0 or at least"),
    ({"temperature": None}, TypeError, "temperature"),
    ({"top_k": -1}, ValueError, "top_k"),
    ({"top_k": 0.5}, TypeError, "top_k"),
    ({"top_p": 0}, ValueError, "top_p"),
    ({"top_p": 1.1}, ValueError, "top_p"),
    ({"min_p": 1.1}, ValueError, "min_p"),
    ({"stop_ids": 2}, TypeError, "stop_ids"),
    ({"stop_ids": ["</s>"]}, TypeError, "stop_ids"),
    ({"stop_ids": [67]}, ValueError, "stop_ids has the id 67"),
    ({"seed": 0.5}, TypeError, "seed"),
    ({"seed": [1, 2, 3]}, ValueError, "seed has 3 entries"),
    ({"packing": 512}, TypeError, "packing"),
    ({"compute": "torch"}, TypeError, "compute"),
    ({"compute": ph.Compute(round_logits=True)}, ValueError, "round_logits"),
    ({"progress": "yes"}, TypeError, "progress"),
    ({"model": torch.nn.Linear(2, 2)}, TypeError, "model"),
]


@pytest.fixture(scope="module")
def gpt2():
    return tiny("gpt2")


@pytest.mark.parametrize(("arguments", "kind", "message"), BAD)
def test_a_bad_argument_is_named_before_any_work(gpt2, arguments, kind, message):
    usual = {"model": gpt2, "prompt_ids": [[5], [6]], "max_new_tokens": 2}
    with counting() as passes, pytest.raises(kind, match=message):
        ph.sample(**usual | arguments)
    assert not passes


@pytest.mark.parametrize(
    ("prompts", "padded"),
    [
        (torch.tensor([[5, 6, 7], [40, 6, 7]]), 1),
        (torch.tensor([[5, 41, 41], [5, 6, 7]]), 0),
        ([[41, 5, 6, 7], [41, 41, 41, 7]], 1),
        (torch.tensor([[41, 6, 7], [41, 8, 9]]), None),  # some models begin with their end token
        ([[40, 6, 7], [5, 6, 7]], None),
        ([[40, 40, 7], [5, 6]], None),
    ],
)
def test_a_padded_batch_is_refused(prompts, padded):
    model = tiny()
    model.generation_config.pad_token_id = torch.tensor([40])
    model.generation_config.eos_token_id = [41]
    if padded is None:
        assert len(sample(model, prompts, max_new_tokens=1)) == 2
    else:
        with pytest.raises(ValueError, match=f"prompt {padded} seems to be padded"):
            sample(model, prompts, max_new_tokens=1)


@both_paths
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.9}])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_logits_that_are_not_finite_raise(family, settings, value):
    model = tiny(family, num_hidden_layers=1, tie_word_embeddings=False)
    with torch.no_grad():
        model.get_input_embeddings().weight[41] = value
    with pytest.raises(ValueError, match="prompt 1: the model's logits are NaN"):
        sample(model, [[5, 6], [5, 41, 7]], max_new_tokens=1, **settings)


@both_paths
def test_a_model_that_was_nan_at_first_samples_once_it_is_mended(family):
    model = tiny(family)
    weight = next(x for name, x in model.named_parameters() if "mlp" in name).detach()
    saved = weight.clone()
    weight.fill_(math.nan)
    with pytest.raises(ValueError, match="logits are NaN"):
        sample(model)
    weight.copy_(saved)
    assert_equal(sample(model), sample(tiny(family)))


def _bytes_of_tensors():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta)
    return sum(
        {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()
    )


@contextlib.contextmanager
def _without_the_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.parametrize("fails", [False, True])
def test_no_cache_or_copy_outlives_the_call(fails):
    """Under autocast there are copies of the weights. The error is kept, as a handler would."""
    model = tiny()

    def progress(done, total):
        assert _bytes_of_tensors() > before + 100_000
        if fails:
            raise KeyError

    with torch.autocast(models.DEVICE.type, torch.bfloat16), _without_the_collector():
        sample(model)
        before = _bytes_of_tensors()
        with pytest.raises(KeyError) if fails else contextlib.nullcontext() as _kept:
            sample(model, n=4, max_new_tokens=1, progress=progress)
        assert _bytes_of_tensors() < before + 2000


@pytest.mark.parametrize("name", ["llama", "bloom", slow("lfm2")])
@pytest.mark.parametrize("is_first_call", [False, slow(True)])
def test_a_ctrl_c_anywhere_leaves_the_model_as_it_was(name, is_first_call):
    def fresh():
        model = architectures.build(name) if name == "lfm2" else tiny(name, num_hidden_layers=1)
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
        return model.train()

    def work():
        return ph.sample(model, [[5, 6, 7], [5, 8]], max_new_tokens=2, seed=0, compute=TORCH)

    model = fresh()
    expected, draw = work(), random.Random(0)
    model = fresh() if is_first_call else model
    moments, _ = interrupts.interrupted(work)
    for moment in draw.sample(range(moments), 6 if is_first_call else 40):
        model = fresh() if is_first_call else model
        before, settings = interrupts.picture(model), model.generation_config
        _, _kept = interrupts.interrupted(work, moment)
        assert interrupts.picture(model) == before, moment
        assert model.generation_config is settings
        if is_first_call:
            assert_equal(work(), expected)
    assert_equal(work(), expected)
