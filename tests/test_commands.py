"""The demo and the benchmark command, on small inputs."""

import functools
import json
import re

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import head
from benchmarks.inputs import Shape
from policyhead._cli import main, rollouts


def test_the_demo_says_when_it_has_no_model_and_still_compares(monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")

    def offline(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", offline)
    monkeypatch.setattr(rollouts, "MAX_TOKENS", 4)
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "randomly initialised" in printed
    assert f"backend: {'triton' if torch.cuda.is_available() else 'torch'}" in printed
    ours = re.search(r"^policyhead +(.*)$", printed, re.MULTILINE)[1].replace("%", "").split()
    logp_error, d_hidden_percent, d_weight_percent = map(float, ours[-3:])
    assert logp_error < 1e-3
    assert max(d_hidden_percent, d_weight_percent) < 0.4


def test_a_folder_without_a_model_ends_in_one_line(tmp_path, capsys):
    pytest.importorskip("transformers")
    assert main(["demo", "--model", str(tmp_path)]) == 1
    assert re.fullmatch(
        r"policyhead: .* is not a causal language model.*\n", capsys.readouterr().err
    )


def test_the_benchmark_writes_a_table_and_a_plot(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    shape = Shape(32, length=8, vocab=500, dtype=torch.float32, rollout=True)
    monkeypatch.setitem(
        benchmarks.CPU_CASES, "tiny", functools.partial(head.contest, "Tiny", shape)
    )
    benchmarks.main(["tiny", "--only", "policyhead,eager", "--rounds", "1", "--out", str(tmp_path)])
    (results,) = json.loads((tmp_path / "results.json").read_text())["cases"].values()
    assert [r["name"] for r in results[:2]] == ["floor", "policyhead"]
    assert all(max(r["errors"].values()) < 1e-4 for r in results[1:])
    assert "| eager |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
