"""The start and the end of a spawned process in a gloo group on loopback."""

import datetime
import os
import sys

import torch
import torch.distributed as dist


def join(rank, store, size=2):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=5), size, rank)


def leave():
    """A group that is still referenced keeps its threads, and they may abort Python's shutdown."""
    dist.barrier()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
