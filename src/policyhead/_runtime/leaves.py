"""Which tensors a backward would add a gradient to."""

from collections.abc import Collection, Iterable

from torch import Tensor


def leaves(outputs: Iterable[Tensor], stops: Collection[object] = ()) -> list[Tensor]:
    """Those that `outputs` depend on, by any way that avoids the autograd nodes in `stops`."""
    outputs = [x for x in outputs if x.requires_grad]
    found = [x for x in outputs if x.grad_fn is None]
    nodes, seen = [x.grad_fn for x in outputs], {None, *stops}
    for node in nodes:
        if node not in seen and node is not None:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
            if hasattr(node, "variable"):
                found.append(node.variable)
    return found
