"""The tokens that are run, the memory, the seeds and the shape of the result."""

import dataclasses
import random
from unittest import mock

import pytest
import torch

import policyhead as ph
from policyhead._runtime.measure import peak_bytes
from policyhead._sample import budget
from tests.sample.common import (
    TORCH,
    assert_equal,
    both_paths,
    least_memory,
    passes_of,
    quiet,
    sample,
    tiny,
)
from tests.support import architectures, growing, models
from tests.support.growing import PROMPTS
from tests.support.marks import cases, slow

pytestmark = quiet


def test_a_shared_prefix_is_run_once_and_a_finished_completion_never():
    rollouts, passes = passes_of(tiny(), PROMPTS, n=3, max_new_tokens=9, stop_ids=range(12))
    lengths = [len(x) for x in rollouts.completion_ids]
    assert len(set(lengths)) > 3
    # A prompt's last token is the first step of each of its completions.
    prefixes = {tuple(x[:i]) for x in PROMPTS for i in range(1, len(x))}
    assert passes == [len(prefixes), *(sum(x > i for x in lengths) for i in range(max(lengths)))]


def test_without_sharing_each_completion_runs_its_prompt():
    model = tiny()
    rollouts, passes = passes_of(model, PROMPTS, n=2, packing=ph.Packing(share=False))
    assert sum(passes) == 2 * sum(len(x) - 1 + 5 for x in PROMPTS)
    assert_equal(rollouts, sample(model, n=2))


@pytest.mark.parametrize("most", [1, 3])
def test_max_tokens_bounds_every_pass(most):
    model = tiny()
    expected, usual = passes_of(model, PROMPTS, n=2)
    rollouts, passes = passes_of(model, PROMPTS, n=2, packing=ph.Packing(max_tokens=most))
    assert (max(passes), sum(passes)) == (most, sum(usual))
    assert_equal(rollouts, expected)


def test_max_tokens_and_memory_bytes_bound_the_batches_of_generate():
    model = tiny("bloom")
    expected = sample(model, n=2)
    for packing, most in (ph.Packing(max_tokens=8), 8), (ph.Packing(memory_bytes=1), 7):
        with mock.patch.object(model, "generate", wraps=model.generate) as generate:
            assert_equal(sample(model, n=2, packing=packing), expected)
        assert max(x.kwargs["input_ids"].numel() for x in generate.call_args_list) <= most


def _dense_or_hybrid(name):
    if name == "dense":
        return tiny("mistral", sliding_window=70)
    pytest.importorskip("tree_recurrence")
    if not models.is_recent():
        pytest.skip("an older transformers builds it otherwise")
    return architectures.build(name, initializer_range=0.1)


@pytest.mark.parametrize("name", ["dense", slow("qwen3_5_text"), slow("bamba")])
def test_completions_that_are_set_aside_go_on_as_they_would_have(name, monkeypatch):
    model, sizes_for = _dense_or_hybrid(name), budget.sizes_for
    prompts, options = PROMPTS[:2], {"n": 2, "max_new_tokens": [135, 131]}
    expected, usual = passes_of(model, prompts, **options)
    # Each of the four needs three pages in the end, and is let in if there are two for it.
    monkeypatch.setattr(
        budget, "sizes_for", lambda *x: sizes_for(*x)._replace(pages=10, prefill=50)
    )
    rollouts, passes = passes_of(model, prompts, **options)
    assert sum(passes) >= sum(usual) + 128
    assert_equal(rollouts, expected)


@pytest.mark.parametrize("name", ["dense", "lfm2"])
def test_the_memory_that_one_completion_is_said_to_need_suffices(name):
    model = _dense_or_hybrid(name)
    prompts, options = [[*range(3, 60)] * 2, *PROMPTS[:2]], {"max_new_tokens": [3, 66, 4], "n": 2}
    least = least_memory(model, prompts, **options)
    with pytest.raises(ValueError, match=f"needs {least:,} bytes"):
        sample(model, prompts, packing=ph.Packing(memory_bytes=least - 1), **options)
    expected = sample(model, prompts, **options)
    for memory in least, least * 3 // 2:
        packing = ph.Packing(memory_bytes=memory)
        assert_equal(sample(model, prompts, packing=packing, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_forests_in_any_budget(seed):
    draw, prompts = random.Random(seed), [[5]]
    for _ in range(7):
        start = draw.choice(prompts)
        more = [draw.randrange(3, 60) for _ in range(draw.choice([0, 1, 3, 70]))]
        prompts.append(start[: draw.randint(1, len(start))] + more)
    model = _dense_or_hybrid(["dense", "lfm2"][seed % 2])
    options = {"n": 2, "max_new_tokens": [draw.choice([1, 5, 20]) for _ in prompts]}
    options |= {"stop_ids": [3, 4]}
    expected = sample(model, prompts, **options)
    assert growing.gap(model, expected[::3]) <= 1e-5
    memory = int(least_memory(model, prompts, **options) * draw.uniform(1, 2))
    packing = ph.Packing(memory_bytes=memory, max_tokens=draw.choice([None, 7, 33]))
    assert_equal(sample(model, prompts, packing=packing, **options), expected)


@both_paths
def test_a_completion_depends_on_nothing_else_in_the_batch(family):
    model = tiny(family)
    whole = sample(model, n=2)
    assert_equal(sample(model, PROMPTS[::-1], n=2), whole[[8, 9, 6, 7, 4, 5, 2, 3, 0, 1]])
    assert_equal(sample(model, PROMPTS[1:2]), whole[2:3])
    shorter = sample(model, n=2, max_new_tokens=3).completion_ids
    assert list(shorter) == [x[:3] for x in whole.completion_ids]


def test_seeds():
    model, prompts = tiny(), [[5, 6], [5, 6], [7]]

    def drawn(seed):
        return list(map(tuple, sample(model, prompts, n=2, seed=seed).completion_ids))

    first, second = drawn(1), drawn(2)
    assert len({*first, *second}) == 12  # also of the prompt that is given twice
    assert drawn(1) == first
    assert drawn([1, 2, 2]) == drawn(torch.tensor([1, 2, 2])) == first[:2] + second[:2] + second[4:]
    assert drawn([1, 1, 1])[2:4] == first[:2]


@both_paths
def test_torchs_generator_is_advanced_only_for_a_missing_seed(family):
    model = tiny(family)
    torch.manual_seed(11)
    before = torch.get_rng_state()
    sample(model, seed=3)
    assert torch.equal(torch.get_rng_state(), before)
    first, second = (sample(model, seed=None).completion_ids for _ in range(2))
    assert (first != second, torch.initial_seed()) == (True, 11)
    torch.manual_seed(11)
    assert sample(model, seed=None).completion_ids == first


@both_paths
def test_stop_ids_limits_and_truncated(family):
    model, limits = tiny(family), [1, 8, 3, 8, 6]
    model.generation_config.eos_token_id = ends = list(range(10))
    whole = sample(model, n=2, max_new_tokens=limits, stop_ids=[])
    assert [len(x) for x in whole.completion_ids] == [x for x in limits for _ in range(2)]
    assert all(whole.truncated)
    last = whole.completion_ids[4][-1]  # a stop at the very limit is no truncation
    for given, stops in (None, ends), ({last}, [last]), (torch.arange(50, 60), range(50, 60)):
        rollouts = sample(model, n=2, max_new_tokens=limits, stop_ids=given)
        expected = [
            x[: next((i + 1 for i, token in enumerate(x) if token in stops), None)]
            for x in whole.completion_ids
        ]
        assert list(rollouts.completion_ids) == expected
        assert list(rollouts.truncated) == [x[-1] not in stops for x in expected]
        assert not all(rollouts.truncated)


@both_paths
def test_forms_of_prompts(family):
    model, matrix = tiny(family), torch.tensor([[5, 6], [7, 8]])
    assert len(sample(model, [], top_k=3)) == 0
    assert growing.gap(model, sample(model, [[5], [6], [5]], n=2)) <= 1e-5
    expected = sample(model, matrix.tolist())
    for prompts in matrix, list(matrix.int()), ((5, 6), range(7, 9)):
        assert_equal(sample(model, prompts), expected)


@both_paths
def test_progress(family, capsys):
    model, seen = tiny(family), []
    sample(model, n=2, max_new_tokens=[1, 2, 2, 3, 1], progress=lambda *x: seen.append(x))
    assert seen == [(4, 10), (8, 10), (10, 10)]
    assert not capsys.readouterr().err
    sample(model, progress=True)
    assert "5/5" in capsys.readouterr().err


def test_the_result_keeps_its_form():
    model = tiny()
    with torch.inference_mode():
        rollouts = sample(model, n=2, temperature=0.7, top_k=4)
    assert [int(x) for x in rollouts.groups] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert list(rollouts.prompt_ids) == [x for x in PROMPTS for _ in range(2)]
    part = dataclasses.replace(rollouts, advantages=[1.0] * 10)[2:5]
    assert part.completion_ids == rollouts.completion_ids[2:5]
    assert {type(x) for x in (*part.completion_ids, *part.prompt_ids)} == {list}
    assert (part.temperature, part.truncated) == (0.7, (True,) * 3)
    assert [x.tolist() for x in part.support] == [x.tolist() for x in rollouts.support[2:5]]
    assert sample(model, temperature=0).temperature is None


def test_prompts_that_fit_one_at_a_time_fit_however_many_branch_off_them():
    model, text = tiny(max_position_embeddings=200), [3 + i % 50 for i in range(150)]
    prompts = [text[:end] for end in range(1, 151)]
    packing = ph.Packing(memory_bytes=least_memory(model, [text], max_new_tokens=1))
    settings = {"max_new_tokens": 1, "n": 1, "seed": 0}
    assert_equal(
        sample(model, prompts, packing=packing, **settings), sample(model, prompts, **settings)
    )


@cases(
    "length, adapter",
    {
        "a long prompt": (1200, None),
        "DoRA": (3, {"use_dora": True, "target_modules": ["up_proj"]}),
        "LoRA of a high rank": (3, {"r": 256, "target_modules": "all-linear"}),
        "trainable tokens": (3, {"trainable_token_indices": [5]}),
    },
)
def test_the_peak_is_within_the_least_budget(length, adapter):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 2000}
    model = tiny("qwen2", vocab_size=8000, **sizes)
    model = (models.with_lora(model, **adapter) if adapter else model).eval()
    prompts = [[5 + i % 40 for i in range(length)]]
    least = least_memory(model, prompts, max_new_tokens=2, n=1)
    options = {"max_new_tokens": 2, "packing": ph.Packing(memory_bytes=least), "compute": TORCH}
    assert peak_bytes(lambda: ph.sample(model, prompts, **options), models.DEVICE)[0] <= least
