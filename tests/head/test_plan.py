"""Which schedule a GPU gives each shape. Planning is arithmetic, so this needs no GPU."""

import dataclasses
import logging

import pytest
import torch

import policyhead as ph
from policyhead._head import plan
from tests.support.marks import cases

V, GIB = 151_936, 1 << 30
TOKEN = plan.KnownLoss("token", logp_only=True)


def budget(width=2048, trained=True, workspace=None, limits=plan.GPU, **changes):
    needs = plan.NeedsGrad(hidden=True, weight=trained, bias=False)
    shape = plan.Shape(V, width, needs, torch.bfloat16, accumulators=4 * V * width * trained)
    return plan.Budget.of(dataclasses.replace(shape, **changes), limits, workspace, prunes=False)


def sequences(*lengths):
    bounds = [sum(lengths[:i]) for i in range(len(lengths) + 1)]
    return plan.KnownLoss("sequence", True, lambda: bounds)


@cases(
    "options, rows, loss, expected",
    {
        "dense": ({}, 16_384, TOKEN, "single_pass over 4096 + 4096 + 4096 + 4096 rows, with"),
        "narrow": ({"width": 896}, 16_384, TOKEN, "single_pass over 8192 + 8192 rows, with an ear"),
        "no short last chunk": ({}, 8200, TOKEN, "single_pass over 2816 + 2816 + 2568 rows"),
        "tiny": ({}, 512, TOKEN, "kept_odds over 512 rows, with an early jacobian: keeping all"),
        "short": ({"width": 4096}, 1024, TOKEN, "single_pass over 1024 rows, with an early jac"),
        "medium": ({}, 6000, TOKEN, "kept_odds over 6000 rows: keeping all"),
        "two calls": ({}, 16_384, None, "kept_odds over 12032 + 4352 rows: the loss is not known"),
        "batch scope": (
            {},
            9000,
            plan.KnownLoss("batch", True),
            "kept_odds over 9000 rows: the obj",
        ),
        "sequences": (
            {},
            9000,
            sequences(3000, 1000, 0, 5000),
            "single_pass over 4000 + 5000 rows",
        ),
        "one long sequence": (
            {},
            20_000,
            sequences(20_000),
            "kept_odds over 11904 + 8096 rows: a seq",
        ),
        "frozen": ({"trained": False}, 8192, None, "frozen_head over 4096 + 4096 rows"),
        "extra ids": ({"extra_ids": True}, 8192, TOKEN, "single_pass over 4096 + 4096 rows:"),
        "support": ({"support": True}, 8192, TOKEN, "sums_only over 8192 rows: with a support"),
        "sharded": ({"sharded": True}, 8192, TOKEN, "kept_odds over 8192 rows: the ranks"),
        "fp16": ({"odds_dtype": torch.float16}, 8192, TOKEN, "sums_only over 8192 rows: fp16"),
        "small workspace": (
            {"workspace": GIB // 4},
            8192,
            TOKEN,
            "sums_only over 8192 rows: the wor",
        ),
        "no rows": ({}, 0, TOKEN, "sums_only over 0 rows: no gradient"),
    },
)
def test_the_schedule(options, rows, loss, expected):
    assert str(plan.plan(budget(**options), rows, loss)).startswith(expected)


@pytest.mark.parametrize(("width", "first"), [(896, 11_648), (2048, 8192), (4096, 11_136)])
def test_where_the_single_pass_begins(width, first):
    kinds = [plan.plan(budget(width), rows, TOKEN).kind for rows in (first - 128, first)]
    assert kinds == ["kept_odds", "single_pass"]


@pytest.mark.parametrize("width", [896, 4096, 8192])
def test_the_default_workspace_fits_the_device(width):
    def workspace(memory):
        found = budget(width, limits=plan.fitted(plan.GPU, memory * GIB))
        return found.free_bytes + found.backend_bytes

    assert workspace(12) <= 2 * GIB
    assert workspace(80) == workspace(141) >= 4 * GIB


@pytest.mark.parametrize(("width", "measured_gib"), [(2048, 1.5), (4096, 2.75)])
def test_inside_another_trainer_the_workspace_is_no_larger_than_its_own_heads(width, measured_gib):
    """With those workspaces, the benchmarks put the head's peak just under TRL's."""
    lean = plan.Budget.of(budget(width).shape, plan.GPU, None, prunes=False, lean=True)
    assert 0.9 * measured_gib * GIB < lean.free_bytes + lean.backend_bytes <= measured_gib * GIB


def test_a_call_logs_its_schedule():
    lines, logger = [], logging.getLogger("policyhead")
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        ph.linear_logprobs(torch.ones(3, 2), torch.ones(5, 2), torch.tensor([0, -100, 1]))
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert lines == ["sums_only over 2 rows: no gradient is needed"]
