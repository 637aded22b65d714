"""Processes in a gloo group on loopback, which run one test's function after another."""

import contextlib
import datetime
import functools
import gc
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import chores, interpreter

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_both_ranks(test):
    """Makes a test's body run on both ranks of `pair`. Its fixtures and parameters are pickled."""

    @functools.wraps(test)
    def send(pair, **arguments):
        pair.run(_run_body, send, arguments)

    names = ["pair", *inspect.signature(test).parameters]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    send.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return send


def _run_body(test, arguments):
    test.__wrapped__(**arguments)


class _Skipped(str):
    """A rank's reason for skipping the test."""


class Ranks(contextlib.AbstractContextManager):
    """Starting the processes costs more than most tests do, so they stay alive between tests."""

    def __init__(self, size):
        self.size, self.processes = size, {}

    def run(self, function, *args, **kwargs):
        """Calls the function on every rank, and returns the ranks' results in order.

        The function, which must stand at the top level of a module, and its arguments are pickled.
        Each call starts from seed 0, and its changes to the environment and to the warning filters
        are undone. Anything else that it patches, it must restore. A warning that is an error in
        the test is one on the ranks too, and if they all call `pytest.skip`, the test is skipped.

        If a rank raises or dies, the test fails at once. The others may be waiting for that rank
        in a collective, so all are killed, and the next call starts new ones.
        """
        errors = [rule for rule in warnings.filters if rule[0] == "error"]
        call = pickle.dumps((function, args, kwargs, errors))
        try:
            if not self.processes:
                self._start()
            for pipe in self.processes:
                pipe.send_bytes(call)
            results = self._results()
        except BaseException:
            self._kill()
            raise
        if all(isinstance(result, _Skipped) for result in results):
            pytest.skip(results[0])
        assert not any(isinstance(result, _Skipped) for result in results), results
        return results

    def __exit__(self, *error):
        self._kill()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        store = Path(self.folder.name, "store")
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, self.size, store))
            process.start()
            theirs.close()  # so that the rank's death ends the pipe
            self.processes[ours] = process

    def _results(self):
        waiting, results = {pipe: rank for rank, pipe in enumerate(self.processes)}, {}
        while waiting:
            for pipe in multiprocessing.connection.wait(waiting):
                rank = waiting.pop(pipe)
                try:
                    results[rank], error = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    error = "Its process died."
                if error:
                    pytest.fail(f"Rank {rank} failed.\n{error}", pytrace=False)
        return [results[rank] for rank in range(self.size)]

    def _kill(self):
        for pipe, process in self.processes.items():
            process.kill()
            process.join()
            pipe.close()
        if self.processes:
            self.folder.cleanup()
        self.processes = {}


def _serve(pipe, rank, size, store):
    # Accelerate and DeepSpeed read what torchrun would set.
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in launch.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu")
    join(rank, store, size)
    interpreter.speed_up()
    while True:
        call = pipe.recv_bytes()
        try:
            function, args, kwargs, errors = pickle.loads(call)
            gc.freeze()  # or every full collection walks all that the function's module imported
            torch.manual_seed(0)
            with mock.patch.dict(os.environ), warnings.catch_warnings(), chores.skipped():
                warnings.filters[:0] = errors
                reply = pickle.dumps((function(*args, **kwargs), None))
        except pytest.skip.Exception as skip:
            reply = pickle.dumps((_Skipped(skip.msg), None))
        except BaseException:  # pytest's own failures are not Exceptions
            reply = pickle.dumps((None, traceback.format_exc()))
        sys.stdout.flush()
        pipe.send_bytes(reply)


def join(rank, store, size=2):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=5), size, rank)


def leave():
    """A group that is still referenced keeps its threads, and they may abort Python's shutdown."""
    dist.barrier()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
