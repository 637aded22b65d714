"""Each script in `examples/` runs and learns. `train/test_command.py` runs `examples/train/`."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def rewards_of(tmp_path, monkeypatch, capsys):
    def run(script, *arguments, name="reward"):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)  # as for a script, whose folder is on the path
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return [float(x) for x in re.findall(rf"\b{name}[': ]+([-.\d]+)", capsys.readouterr().out)]

    return run


@pytest.fixture
def tiny(tmp_path):
    from tests.support import training

    model = training.save_model(tmp_path / "model", attention_dropout=0.0)
    return "--model", str(model), "--steps", "6", "--learning-rate", "0.03"


def test_every_script_has_a_test():
    tests = Path(__file__).read_text("utf-8")
    assert all(f'"{script.name}"' in tests for script in EXAMPLES.glob("*.py"))


def test_custom_objective(rewards_of):
    rewards = rewards_of("custom_objective.py")
    assert rewards[0] < 0.6
    assert rewards[-1] > 0.9


@pytest.mark.parametrize("script", ["own_loop.py", "tool_calls.py", "vllm_rollouts.py"])
def test_a_loop_of_your_own(rewards_of, tiny, script):
    rewards = rewards_of(script, *tiny)
    assert len(rewards) == 6
    assert rewards[-1] > rewards[0] / 2


def test_the_agent_learns_to_call_its_tool(rewards_of, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    import policyhead as ph
    from tests.support import training

    # Its words end in those that a call needs, and the template's markers are all unknown ones.
    monkeypatch.setattr(training, "WORDS", [*training.WORDS[:10], *"2345", "*", "x"])
    model = training.save_model(tmp_path / "model", attention_dropout=0.0)
    steps, update = [], ph.forward_backward

    def watched(model, rollouts, objective):
        steps.append(rollouts)
        return update(model, rollouts, objective)

    monkeypatch.setattr(ph, "forward_backward", watched)
    options = "--model", str(model), "--steps", "8", "--learning-rate", "0.03"
    rewards = rewards_of("agent.py", *options)
    assert rewards[0] < 0.1
    assert rewards[-1] > 0.2  # a call earns 0.25
    # The later turn of an episode does not continue the earlier, whose reasoning it lacks.
    last = steps[-1]
    _, reply, later, _ = (x for x in last if x.episodes[0] == last.episodes[-1])
    assert later.prompt_ids[0][: len(reply.prompt_ids[0])] != reply.prompt_ids[0]


def test_vllms_rollouts_are_scored_as_they_were_drawn(rewards_of, tiny):
    gaps = rewards_of("vllm_rollouts.py", *tiny, "--steps", "2", name="gap")
    assert len(gaps) == 2
    assert max(gaps) < 1e-4


def test_distillation(rewards_of, tiny):
    divergences = rewards_of("distillation.py", *tiny, name="KL")
    assert len(divergences) == 6
    assert divergences[-1] < divergences[0]


def test_trl_patch(rewards_of, tiny):
    pytest.importorskip("trl")
    from tests.support import trl_runs

    with trl_runs.without_trls_head():
        rewards = rewards_of("trl_patch.py", *tiny)
    assert len(rewards) == 6
    assert rewards[-1] > rewards[0] / 2
