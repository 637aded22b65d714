"""When rollouts may share the masks of dropout on a prefix that they share.

Each rollout then still gets masks of the model's own distribution, but they are no longer
independent of the others'. That leaves the expected gradient as it is if, and only if, the loss is
a sum over rollouts.
"""

from dataclasses import replace

from policyhead._hf import wrappers
from policyhead._hf.layout import Layout, dropout_note
from policyhead._hf.profile import Profile
from policyhead._loss.objective import Objective
from policyhead._runtime import collectives
from policyhead._update.request import Request


def must_keep_apart(request: Request, layout: Layout, because: str) -> bool:
    """For a loss that is no sum over rollouts. If so, it says why. Every rank must ask."""
    if not request.packing.share:
        return False
    if is_on := any(collectives.gather(layout.has_dropout, request.group, layout.device)):
        Profile.of(wrappers.unwrapped(request.wrapper)).warn_once(dropout_note(because))
    return is_on


def layout_for(request: Request, layout: Layout, objective: Objective) -> Layout:
    """The model's layout, with no sharing if that would change this step's expected gradient."""
    if objective.scope == "batch":
        because = "the loss has batch scope, as it has with TRL's top_entropy_quantile"
    elif request.table.joins_turns(objective.scope):
        because = "the loss has sequence scope, and so joins the turns of an episode"
    elif layout.router is not None and layout.router.joins_rollouts:
        because = "the router loss joins several rollouts unless router_aux_loss_coef is 0"
    else:
        return layout
    return replace(layout, share=False) if must_keep_apart(request, layout, because) else layout
