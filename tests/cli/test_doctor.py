"""`policyhead doctor` passes a backend that works, and only such a one."""

import re

import pytest
import torch

from policyhead._backends import interface as backend
from policyhead._cli import compare, doctor, main
from policyhead._packing import attention
from policyhead._sample import fast
from tests.support import models

GPU = torch.cuda.is_available()


@pytest.fixture
def small(monkeypatch):
    """It leaves out the whole model, over which the interpreter takes seconds."""
    monkeypatch.setattr(doctor, "_has_transformers", lambda: False)
    if not GPU:
        monkeypatch.setattr(compare, "SHAPE", compare.Shape(40, 32, 301, 16))


@pytest.fixture
def model_alone(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(compare, "SHAPE", compare.Shape(32, 32, 301, 16))
    for check in "check_head", "check_attention":
        monkeypatch.setattr(compare, check, lambda *_: ())


def verdicts(printed):
    return dict(re.findall(r"^(\w.*?) +\S+ +\S+  (ok|FAILED)$", printed, re.MULTILINE))


def failures(printed):
    return [" ".join(name.split()) for name, x in verdicts(printed).items() if x != "ok"]


@pytest.mark.slow
def test_it_names_and_passes_this_machines_backend(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"^torch +{re.escape(torch.__version__)}", printed, re.MULTILINE)
    assert re.search(rf"^backend +{'triton' if GPU else 'torch'}, as \w", printed, re.MULTILINE)
    assert list(verdicts(printed).values()) == ["ok"] * 18
    if GPU and torch.cuda.get_device_capability()[0] == 9:
        import triton

        matmul = "Gluon" if triton.__version__.startswith("3.6.") else "portable"
        assert re.search(rf"^matmul +{matmul}", printed, re.MULTILINE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_each_backend_and_dtype(place, dtype, small, capsys):
    assert main(["doctor", "--backend", place.backend, "--dtype", dtype]) == 0
    printed = capsys.readouterr().out
    assert f"{dtype})" in printed
    assert printed.endswith(f"The {place.backend} backend works.\n")
    assert ("\nmatmul " in printed) == (place.backend == "triton")


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_a_wrong_gradient_fails(place, factor, small, monkeypatch, capsys):
    kind = type(backend.create(place.backend, 1))
    right = kind.logit_grads

    def wrong(self, rows, shift, slopes, slots, out, out_rows):
        right(self, rows, shift, slopes, slots, out, out_rows)
        out *= factor

    monkeypatch.setattr(kind, "logit_grads", wrong)
    assert main(["doctor", "--backend", place.backend]) == 1
    printed, error = capsys.readouterr()
    assert failures(printed) == ["token_logprobs d logits"]
    assert re.fullmatch(rf"policyhead: the {place.backend} backend disagrees .*\n", error)


def test_attention_that_sees_another_branch_fails(place, small, monkeypatch, capsys):
    def leaking(query, key, value, rules, backend):
        rules = rules._replace(ends=torch.full_like(rules.ends, len(query)))
        return attention.tree_attention(query, key, value, rules, backend=backend)

    monkeypatch.setattr(compare, "tree_attention", leaking)
    assert main(["doctor", "--backend", place.backend]) == 1
    results = ["output", "d query", "d key", "d value"]
    assert failures(capsys.readouterr().out) == [f"tree attention {x}" for x in results]


def test_a_wrong_gradient_of_the_divergence_fails(place, small, monkeypatch, capsys):
    kind = type(backend.create(place.backend, 1))
    right = kind.divergence_grads

    def wrong(self, *args):
        right(self, *args)
        args[-1].mul_(1.02)

    monkeypatch.setattr(kind, "divergence_grads", wrong)
    assert main(["doctor", "--backend", place.backend]) == 1
    expected = ["linear_divergence d hidden", "linear_divergence d weight"]
    assert failures(capsys.readouterr().out) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", compare.MODEL_LIMITS)
def test_it_runs_the_samplers_and_the_layers_kernels(dtype, launches, capsys):
    assert main(["doctor", "--backend", "triton", "--dtype", dtype]) == 0
    assert list(verdicts(capsys.readouterr().out).values()) == ["ok"] * 18
    grads = {f"layers.{x}_grad_kernel" for x in ("norm", "gate", "rotary")}
    assert launches >= {"decode.parts_kernel", *grads}


@pytest.mark.parametrize(
    ("call", "fault", "expected"),
    [
        ("sample", {"temperature": 1e4}, ["sample logp", "sample draws"]),
        ("forward_backward", {"backward": torch.Tensor.backward}, ["forward_backward d model"]),
    ],
)
def test_a_wrong_sampler_or_update_fails(call, fault, expected, model_alone, monkeypatch, capsys):
    monkeypatch.setattr(compare, "SHAPE", compare.SHAPE._replace(tokens=640))  # for the draws
    right = getattr(compare.ph, call)
    monkeypatch.setattr(compare.ph, call, lambda *x, **y: right(*x, **y | fault))
    assert main(["doctor", "--backend", "torch"]) == 1
    assert failures(capsys.readouterr().out)[: len(expected)] == expected


def test_a_sampler_that_gives_way_to_generate_fails(model_alone, monkeypatch, capsys):
    monkeypatch.setattr(fast, "find_path", lambda *_: "no C compiler")
    assert main(["doctor", "--backend", "torch"]) == 1
    assert re.search("samples through generate.*no C compiler", capsys.readouterr().err)


def test_it_names_the_parts_of_a_model_that_are_fused(model_alone, tmp_path, monkeypatch, capsys):
    pytest.importorskip("triton")
    monkeypatch.setattr(doctor, "_has_transformers", lambda: False)
    monkeypatch.setattr(doctor, "_sampler", lambda *_: "")
    models.build("llama").save_pretrained(tmp_path)
    assert main(["doctor", "--backend", "triton", "--model", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^layers +fused in .*LlamaMLP, LlamaRMSNorm$", printed, re.MULTILINE)
    assert "were not checked, as they need transformers" in printed


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("llama", {}, r"tree: .*\nlayers .*\nsampler +ours"),
        (
            "llama",
            {"attention_dropout": 0.1},
            r"tree: .*\n +In training mode it takes rows",
        ),
        ("bloom", {}, r"rows: .*\n +It takes no tree, as its \w(.*\n)+sampler .*through generate"),
    ],
)
def test_it_says_which_layout_a_model_gets(family, options, expected, small, tmp_path, capsys):
    pytest.importorskip("transformers")
    models.build(family, **options).save_pretrained(tmp_path)
    assert main(["doctor", "--model", str(tmp_path)]) == 0
    assert re.search(rf"^layout +{expected}", capsys.readouterr().out, re.MULTILINE)


def test_a_backend_that_cannot_start_fails_with_its_reason(place, small, monkeypatch, capsys):
    def broken(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(backend.create(place.backend, 1)), "odds", broken)
    assert main(["doctor", "--backend", place.backend]) == 1
    *_, cause, last = capsys.readouterr().err.splitlines()
    assert cause == "RuntimeError: Failed to find C compiler"
    assert last.startswith(f"policyhead: the {place.backend} backend does not run")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_ends_in_one_line(device, capsys):
    assert main(["doctor", "--device", device]) == 1
    assert re.fullmatch(
        rf"policyhead: cannot use the device {device}: .+\n", capsys.readouterr().err
    )
