"""A failure on one rank fails its own test, without a hang, and spares the next test."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import Ranks, on_both_ranks


def rank_and_sum(value):
    total = torch.tensor(value)
    dist.all_reduce(total)
    return dist.get_rank(), int(total)


def raises_while_the_other_waits():
    if dist.get_rank() == 1:
        raise KeyError("only here")
    dist.barrier()


def dies():
    if dist.get_rank() == 1:
        os._exit(1)


def needs_a_missing_library():
    pytest.importorskip("no_such_library")


@pytest.fixture
def own_pair():
    """Killing the shared pair would make it import every library again."""
    with Ranks(2) as ranks:
        yield ranks


@pytest.mark.slow
@pytest.mark.distributed
def test_the_ranks_start_again_after_a_failure(own_pair):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 1 failed.*KeyError: 'only here'"):
        own_pair.run(raises_while_the_other_waits)
    with pytest.raises(pytest.fail.Exception, match=r"Rank 1 failed\.\nIts process died"):
        own_pair.run(dies)
    assert own_pair.run(rank_and_sum, 3) == [(0, 6), (1, 6)]


def test_a_missing_library_skips_the_test_and_keeps_the_ranks(pair):
    before = pair.run(os.getpid)
    with pytest.raises(pytest.skip.Exception, match="no_such_library"):
        pair.run(needs_a_missing_library)
    assert pair.run(os.getpid) == before


@pytest.mark.filterwarnings("error:policyhead")
@on_both_ranks
def test_a_tests_body_runs_on_the_ranks_with_its_warning_filters():
    assert dist.get_world_size() == 2
    with pytest.raises(UserWarning):
        warnings.warn("policyhead objects", stacklevel=1)
