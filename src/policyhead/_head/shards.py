"""A vocabulary that is cut over ranks: where this rank's rows lie, and what ranks exchange."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from policyhead._runtime import checks, collectives


class Shard(NamedTuple):
    group: "collectives.ProcessGroup"
    start: int
    rows: int  # the real ones, which may be none
    vocab: int  # of all ranks

    def local(self, ids: Tensor) -> Tensor:
        """Ids counted from this shard's start, and -1 for those outside it."""
        ids = ids - self.start
        return ids.masked_fill((ids < 0) | (ids >= self.rows), -1)

    def summed(self, tensor: Tensor) -> Tensor:
        """In place."""
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gathered(self, tensor: Tensor) -> Tensor:
        """Every rank's, along a new last axis."""
        everyone = tensor.new_zeros(*tensor.shape, self.group.size())
        everyone[..., self.group.rank()] = tensor
        return self.summed(everyone)


def local_part(name: str, tensor: Any, group: "collectives.ProcessGroup", cut: bool = True) -> Any:
    """A DTensor's own rows, if it is `cut` over `group` alone or else not at all."""
    if not checks.is_dtensor(tensor):
        return tensor
    mesh, ranks = tensor.device_mesh, dist.get_process_group_ranks(group)
    cuts = [(axis, how) for axis, how in enumerate(tensor.placements) if not how.is_replicate()]
    over_group = [
        how.is_shard(0) and dist.get_process_group_ranks(mesh.get_group(axis)) == ranks
        for axis, how in cuts
    ]
    if over_group != [True] * cut:
        expected = "Shard(0) over the head's group and otherwise " if cut else ""
        raise ValueError(
            f"{name} is a DTensor placed as {tuple(tensor.placements)}, but must be "
            f"{expected}replicated. Under FSDP2, make this call inside the forward of the module "
            "that owns the weight"
        )
    return tensor.to_local()


def lifted(bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A bias that bans all of a shard's rows, less its largest entry; and that entry, or else 0.

    Logits that are all -inf, or too low for `dtype` to tell apart, have no softmax of their own.
    """
    top = bias.max()
    offset = top.where(top.to(dtype) < -1 / torch.finfo(dtype).eps, 0.0)
    return (bias - offset).masked_fill_(bias == offset, 0.0), offset.to(dtype)


def locate(
    group: "collectives.ProcessGroup",
    start: int | None,
    rows: int,
    vocab_size: int | None,
    targets: Tensor,
) -> Shard:
    """Check that the shards tile one vocabulary. With no `start`, they lie in the ranks' order.

    `targets` is -1 where masked. Every rank raises, or none does.
    """
    flat = targets.reshape(-1)
    digest = ((flat + 2) * torch.arange(1, len(flat) + 1, device=flat.device)).sum()
    layout = flat.new_tensor([start or 0, rows, vocab_size or 0])
    everyone = Shard(group, 0, 0, 0).gathered(torch.cat([layout, digest[None]]))
    # A host sync: the vocabulary's size bounds the targets.
    starts, lengths, sizes, digests = everyone.tolist()
    if len(set(digests)) > 1 or len(set(sizes)) > 1:
        raise ValueError(
            "the ranks of the head's group must pass the same targets, mask and vocab_size. That "
            "group is the tensor-parallel one; FSDP's ranks, which hold different tokens, are not"
        )
    if start is None:
        starts = [sum(lengths[:rank]) for rank in range(len(lengths))]
    end = 0
    for first, length in sorted(zip(starts, lengths, strict=True)):
        if length and first != end:
            raise ValueError(
                "the ranks' rows must cover the vocabulary once, but vocab_start is "
                f"{starts} and their lengths are {lengths}"
            )
        end += length
    if (vocab := vocab_size or end) > end:
        raise ValueError(f"vocab_size={vocab} exceeds the {end} rows of all ranks")
    start = starts[group.rank()]
    return Shard(group, start, max(0, min(rows, vocab - start)), vocab)
