"""What only an installed wheel with nothing but torch can show. `.ci/torch-alone` runs these."""

import importlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import policyhead as ph
from policyhead._cli import main


def test_this_is_the_wheel_and_nothing_else_is_here():
    assert Path(ph.__file__).is_relative_to(sys.prefix)
    assert importlib.metadata.version("policyhead") == ph.__version__
    assert not any(map(importlib.util.find_spec, ["numpy", "transformers", "triton"]))


@pytest.mark.parametrize(
    "name", ["compat.fla", "compat.liger", "compat.open_instruct", "compat.rl_kernel", "train"]
)
def test_a_public_module_imports(name):
    assert importlib.import_module(f"policyhead.{name}").__all__


def test_the_installed_command_passes_its_own_check():
    command = Path(sys.executable).with_name("policyhead")
    done = subprocess.run([command, "doctor"], capture_output=True, text=True, check=True)
    assert re.search(r"^Triton +not installed$", done.stdout, re.MULTILINE)
    assert done.stdout.endswith("The torch backend works.\n")


@pytest.mark.parametrize("command", ["demo", "train"])
def test_a_missing_extra_ends_in_commands_that_install_it(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    packages, extra = re.findall(r"`pip install (.*?)`", line)
    assert extra == f'".[{command}]"'
    requirements = importlib.metadata.requires("policyhead")
    in_extra = {re.match(r"[\w-]+", r)[0] for r in requirements if f"extra == '{command}'" in r}
    assert "transformers" in packages.split()
    assert set(packages.split()) <= in_extra


def test_asking_for_the_kernels_says_what_to_install():
    with pytest.raises(ValueError, match="pip install triton"):
        ph.token_logprobs(
            torch.zeros(1, 2), torch.tensor([0]), compute=ph.Compute(backend="triton")
        )
