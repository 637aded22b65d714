import contextlib
import gc
import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from policyhead._head import plan
from tests.support import interpreter
from tests.support.helpers import Place
from tests.support.ranks import Ranks

GPU = torch.cuda.is_available()
interpreter.speed_up()


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the marks
def pytest_collection_modifyitems(items):
    """One xdist worker gets all the tests that take `pair`, so only one pair is started."""
    for item in items:
        if "pair" in item.fixturenames:
            item.add_marker(pytest.mark.distributed)
            item.add_marker(pytest.mark.xdist_group("pair"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers hold


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report at exit that they were never freed


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pair():
    """Two processes in a gloo group. `pair.run(function, *args)` calls the function on both."""
    with Ranks(2) as ranks:
        yield ranks


@pytest.fixture(params=["torch", "triton"])
def place(request):
    """A backend, on the GPU if there is one; otherwise Triton runs in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return Place(request.param, torch.device("cuda" if GPU else "cpu"))


@pytest.fixture
def launches(monkeypatch):
    """A set that gets `module.kernel` for each Triton kernel that is launched.

    PyTorch gives the same numbers, so a result alone does not show that a kernel ran.
    """
    names = set()
    with contextlib.suppress(ImportError):
        from triton.runtime import KernelInterface

        on_grid = KernelInterface.__getitem__

        def noted(kernel, grid):
            names.add(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")
            return on_grid(kernel, grid)

        monkeypatch.setattr(KernelInterface, "__getitem__", noted)
    return names


@pytest.fixture
def schedules(monkeypatch):
    """A list that gets the schedule of each call of the head, so that a test can name its route."""
    made = []
    monkeypatch.setattr(plan._log, "debug", lambda _, schedule: made.append(schedule))
    return made


@pytest.fixture
def overlap_work():
    return 1 << 13


@pytest.fixture
def small_chunks(monkeypatch, overlap_work):
    """Makes a few dozen rows take the schedules that many thousands take in real use."""
    sizes = {"chunk": 16, "least_chunk": 4, "tile": 128}
    limits = plan.Limits(1 << 24, 1 << 20, skip_work=0, overlap_work=overlap_work, **sizes)
    monkeypatch.setattr(plan, "limits_for", lambda device: limits)


@pytest.fixture
def one_row_chunks(monkeypatch):
    """Makes two rows enough for the single pass."""
    limits = plan.CPU._replace(chunk=1, least_chunk=1)
    monkeypatch.setattr(plan, "limits_for", lambda device: limits)


@pytest.fixture
def real_place(place):
    """For inputs too large for the interpreter, and for memory, which it does not model."""
    if place.backend == "triton" and not GPU:
        pytest.skip("needs a CUDA device")
    return place
