"""The command line, the demo and the benchmark command, on small inputs."""

import functools
import json
import re

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import head
from benchmarks.inputs import Shape
from policyhead._cli import main, rollouts


@pytest.fixture
def offline(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def refuse(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", refuse)


@pytest.mark.slow
def test_the_demo_says_when_it_has_no_model_and_still_compares(offline, monkeypatch, capsys):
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


def test_no_random_model_stands_in_for_one_that_was_named(offline, capsys):
    assert main(["demo", "--model", "a/typo"]) == 1
    assert capsys.readouterr().err == "policyhead: could not load a/typo: no connection\n"


@pytest.mark.parametrize(
    "arguments", [[], ["docter"], ["doctor", "--dtype", "int8"], ["demo", "--mod", "x"]]
)
def test_a_wrong_command_line_ends_in_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(arguments)
    assert re.fullmatch(r"policyhead.*; see --help\n", capsys.readouterr().err)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert re.fullmatch(r"policyhead \d+\.\d+\.\d+\S*\n", capsys.readouterr().out)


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
