"""The command line, the demo and the benchmark command, on small inputs."""

import functools
import itertools
import json
import re

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import head
from benchmarks.inputs import Shape
from benchmarks.timing import Contest, Result
from policyhead._cli import demo, main
from tests.support import models


@pytest.fixture
def offline(monkeypatch):
    transformers = pytest.importorskip("transformers")

    def refuse(*args, **kwargs):
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", refuse)


@pytest.fixture
def short(monkeypatch):
    monkeypatch.setattr(demo, "MAX_TOKENS", 4)
    monkeypatch.setattr(demo, "GROUP_SIZE", 2)


def rows(printed, name):
    found = re.findall(rf"^{name}  +(.*)$", printed, re.MULTILINE)
    return [[float(x) for x in re.sub("[%,]", "", row).split()] for row in found]


def assert_agreement(printed):
    difference = float(re.search(r"differ by (\S+) ", printed)[1])
    assert difference < (0.1 if torch.cuda.is_available() else 1e-4)  # a GPU works in bf16
    logp_error, *gradient_percents = rows(printed, "policyhead")[1]
    assert logp_error < 1e-3
    assert gradient_percents
    assert all(percent < 0.4 for percent in gradient_percents)


@pytest.mark.slow
def test_the_demo_says_when_it_has_no_model_and_still_compares(offline, short, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "randomly initialised" in printed
    assert "Rewarding low token ids" in printed
    assert f"backend: {'triton' if torch.cuda.is_available() else 'torch'}" in printed
    assert_agreement(printed)
    # A prompt is its question's bytes here, and a completion's last token is never an input.
    lengths = [len(question) for question in demo.QUESTIONS]
    assert rows(printed, "padded")[0][0] == 6 * (max(lengths) + 3)
    assert rows(printed, "policyhead")[0][0] <= sum(lengths) + 6 * 3


@pytest.mark.parametrize("family", ["phi", "gpt2", "gemma2"])  # a bias, learnt positions, a cap
def test_the_demo_runs_the_model_that_is_named(family, short, tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    models.build(family).save_pretrained(tmp_path)

    class Tokenizer:
        chat_template = None

        def __call__(self, text):
            return {"input_ids": [3 + len(word) for word in text.split()]}

        def decode(self, ids, skip_special_tokens):
            return "\x1b[2J" + ("Jupiter" if next(turns) else "Mars")

    turns = itertools.cycle([True, False])
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
    assert main(["demo", "--model", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Which planet .*\? 1 of 2 right. The first: \\x1b\[2JJupiter", printed)
    assert "Ties scored without a graph: 4." in printed
    run, backpropagated = rows(printed, "policyhead")[0]
    assert backpropagated < run < rows(printed, "padded")[0][0]
    assert_agreement(printed)


def test_the_demo_adds_up_a_step_in_which_both_samplers_run(offline, short, monkeypatch, capsys):
    mixin, shapes = pytest.importorskip("transformers").GenerationMixin, []
    generate, clock = mixin.generate, iter([1.0, 6.0, 4.0, 2.0])
    monkeypatch.setattr(mixin, "generate", lambda *x, **y: shapes.append(generate(*x, **y).shape))
    monkeypatch.setattr(demo, "_timed", lambda model, work: (next(clock), work()))
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert shapes == [(6, max(map(len, demo.QUESTIONS)) + 4)]
    table = [rows(printed, name) for name in ("sampling", "update", "both")]
    assert table == [[[6, 1, 6]], [[4, 2, 2]], [[10, 3, 3.3]]]


def test_the_demo_shows_a_wrong_gradient(offline, short, monkeypatch, capsys):
    right = demo.ph.forward_backward
    wrong = functools.partial(right, backward=lambda loss: (1.5 * loss).backward())
    monkeypatch.setattr(demo.ph, "forward_backward", wrong)
    assert main(["demo"]) == 0
    assert 0.4 < float(re.search(r"differ by (\S+) ", capsys.readouterr().out)[1]) < 0.6


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_folder_without_a_model_ends_in_one_line(command, tmp_path, capsys):
    pytest.importorskip("transformers")
    assert main([command, "--model", str(tmp_path)]) == 1
    assert re.fullmatch(
        r"policyhead: .* is not a causal language model.*\n", capsys.readouterr().err
    )


@pytest.mark.parametrize("command", ["demo", "doctor"])
def test_a_model_that_an_update_refuses_ends_in_one_line(command, short, monkeypatch, capsys):
    pytest.importorskip("transformers")
    model = models.build()
    model.config.attention_type = "block_sparse"  # as BigBird has it
    monkeypatch.setattr(demo, "load", lambda *_, **__: model)
    monkeypatch.setattr(demo, "_model_and_tokenizer", lambda *_: (model, None))
    monkeypatch.setattr(demo, "QUESTIONS", {"1+1": "2"})
    assert main([command, "--model", "sparse"]) == 1
    error = capsys.readouterr().err
    assert re.fullmatch(r"policyhead: an update cannot run on .*block-sparse.*\n", error)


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
    assert all(r["errors"] for r in results[1:])
    assert all(error < 1e-4 for r in results[1:] for error in r["errors"].values())
    assert "| eager |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_plots_the_speed_ups_that_it_measured(monkeypatch, tmp_path):
    figure = pytest.importorskip("matplotlib.figure").Figure
    measured = [
        Result("padded", ratio=1.0),
        Result("no padding", failure="out of memory"),
        Result("policyhead", ratio=0.25),
    ]
    contest = Contest("Update", {}, None, measure=lambda rounds: measured)
    monkeypatch.setitem(benchmarks.GPU_CASES, "update-agent", lambda device: contest)
    saved = {}
    monkeypatch.setattr(figure, "savefig", lambda x, path, **_: saved.update({path.name: x}))
    benchmarks.main(["update-agent", "--out", str(tmp_path)])
    (axes,) = saved["update.png"].axes
    bars = {x.get_label(): list(x.datavalues) for x in axes.containers}
    assert bars == {"padded": [1], "policyhead": [4]}
    assert [x.get_text() for x in axes.get_xticklabels()] == ["agent"]
