"""A failure on one rank fails its own test, without a hang, and spares the next test."""

import os

import pytest
import torch
import torch.distributed as dist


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


@pytest.mark.slow
def test_the_pair_starts_again_after_a_failure(pair):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)Rank 1 failed.*KeyError: 'only here'"):
        pair.run(raises_while_the_other_waits)
    with pytest.raises(pytest.fail.Exception, match=r"Rank 1 failed\.\nIts process died"):
        pair.run(dies)
    assert pair.run(rank_and_sum, 3) == [(0, 6), (1, 6)]
