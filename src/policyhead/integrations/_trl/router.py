"""TRL's router loss, which each micro-batch has for itself, as one `RouterLoss` for the step."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from policyhead._head.records import Compute
from policyhead._hf import parallel
from policyhead._hf.layout import Layout
from policyhead._hf.profile import Profile
from policyhead._hf.router import RouterLoss
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._hf.wrappers import unwrapped
from policyhead._packing import packs
from policyhead._runtime import collectives, undo
from policyhead.integrations._trl import head

_TOKENS = 13  # of the trial


def of_step(
    wrapper: Any, weight: float, rows: Sequence[int], group: "collectives.ProcessGroup | None"
) -> RouterLoss:
    """`rows` are the sizes of this rank's micro-batches. Every rank must call it."""
    sizes = itertools.chain(*collectives.gather(rows, group, parallel.device_of(wrapper)))
    batches = [number for number, size in enumerate(sizes) for _ in range(size)]
    config = unwrapped(wrapper).config.get_text_config()
    return RouterLoss(weight, config.num_experts_per_tok, batches)


@undo.restoring
def _gives_trls_loss(wrapper: Any, layout: Layout) -> bool:
    model = unwrapped(wrapper)
    undo.on_exit(lambda: parallel.reshard(wrapper))
    undo.on_failure(lambda: parallel.end_forward(wrapper))
    runner = Runner(wrapper, model, layout, Compute(backend="torch"), evaluating=True).hold()
    pack = packs.one_row(ordinary_ids(model, _TOKENS))
    with torch.no_grad():
        _, outputs = runner.run(pack, routers=True)
    config = model.config.get_text_config()
    router, logits = RouterLoss(1.0, config.num_experts_per_tok), tuple(outputs.router_logits)
    sums = router.sums(pack, outputs)
    return router.agrees(sums, head.router_loss(logits, config, None, sums))


def can_be_summed(wrapper: Any, layout: Layout, group: "collectives.ProcessGroup | None") -> bool:
    """Whether the model hands out router logits that give TRL's loss. Every rank must ask."""

    def find() -> bool:
        try:
            return _gives_trls_loss(wrapper, layout)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # some models have a coefficient and no experts
            return False

    return Profile.of(unwrapped(wrapper)).finding(layout, "TRL's router loss", find, group)
