"""One call's arguments, checked on every rank before any model runs.

Every rank then holds the rollouts of all ranks and makes the same plan. So a rank may run any
rollout, the work can be balanced, and a prompt is shared even if its completions came from several.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from policyhead._head.records import Compute, checked_compute
from policyhead._hf import parallel, patched, wrappers
from policyhead._hf.head import head_of, refusal
from policyhead._hf.router import RouterLoss
from policyhead._hf.transform import UnsupportedModel
from policyhead._packing.plan import Packing
from policyhead._runtime import checks, collectives, memory
from policyhead._update import table as tables
from policyhead._update.rollouts import Rollouts
from policyhead._update.table import Table


@dataclass(frozen=True)
class Request:
    """Make one with `checked_request`, whose arguments these are."""

    wrapper: Any
    teacher: Any
    table: Table  # of all ranks
    own_table: Table  # this rank's, before the exchange: its extras lead back to the caller's
    temperature: float
    entropy: bool
    packing: Packing
    compute: Compute
    group: "collectives.ProcessGroup | None"
    engine_sleeps: bool
    fp32_head: bool
    router_loss: RouterLoss | Literal["config"] | None

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    def tensor_parallel_groups(self) -> list["collectives.ProcessGroup"]:
        """The model's, and then its teacher's."""
        models = (x for x in (self.wrapper, self.teacher) if x is not None)
        return [group for x in models for group in parallel.tensor_parallel_groups(x)]

    @property
    def own(self) -> slice:
        """This rank's rollouts in `table`."""
        first = sum(self.table.rank_sizes[: self.rank])
        return slice(first, first + len(self.own_table))


def causal_model(wrapper: object, name: str = "model") -> Any:
    model = wrappers.unwrapped(wrapper)
    if model is None:
        *_, inner = wrappers.nested(wrapper)
        raise TypeError(
            f"{name} must be a Hugging Face causal model, got {type(inner).__name__}. With any "
            "other model, call linear_logprobs or linear_policy_loss on its hidden states"
        )
    try:
        head_of(model)
    except UnsupportedModel as reason:
        raise refusal(model, reason) from None
    return model


def compute_for(model: Any, compute: Compute | None) -> Compute:
    """None takes the one that the model was patched with."""
    if compute is None and (forward := patched.installed(model)) is not None:
        compute = forward.compute
    return checked_compute(compute)


def _temperature(given: float | None, rollouts: Rollouts) -> float | None:
    """None if this rank has no say, since it has no rollouts and was told nothing."""
    if given is None:
        return rollouts.temperature or (1.0 if len(rollouts) else None)
    given = checks.number("temperature", given, above=0)
    if rollouts.temperature not in (None, given):
        raise ValueError(
            f"temperature is {given}, but the rollouts were sampled at {rollouts.temperature}. "
            "Leave the argument out"
        )
    return given


def _agreed(everyone: list[dict[str, str | None]]) -> dict[str, str | None]:
    """Each setting's one value on all ranks, where None has no say.

    With different settings, the ranks would run some rollouts twice and others never.
    """
    found = {}
    for name in dict.fromkeys(name for settings in everyone for name in settings):
        values = list(dict.fromkeys(filter(None, (x.get(name) for x in everyone))))
        if len(values) > 1:
            raise ValueError(f"{name} must be the same on all ranks, but is {' and '.join(values)}")
        found[name] = next(iter(values), None)
    return found


def checked_request(
    wrapper: Any,
    rollouts: Rollouts,
    *,
    temperature: float | None,
    entropy: bool,
    group: collectives.Group,
    packing: Packing | None,
    compute: Compute | None,
    teacher: Any = None,
    engine_sleeps: bool | None = None,
    fp32_head: bool = False,
    router_loss: RouterLoss | Literal["config"] | None = "config",
    check_more: Callable[[], dict[str, object]] = dict,
) -> Request:
    """The arguments are those of `forward_backward`, and these.

    Args:
        engine_sleeps: a sampler on this GPU will wake into the memory that we use. None assumes so
            if one has been imported.
        fp32_head: run the head in fp32 under autocast too.
        router_loss: the one to add. `"config"` takes that which the model's config asks for.
        check_more: the caller's own checks. It returns settings that all ranks must share.
    """
    ranks = collectives.resolve(group, "that share this step's work")
    near = None if wrappers.unwrapped(wrapper) is None else parallel.device_of(wrapper)
    packing = Packing() if packing is None else packing

    with collectives.failing_together(ranks, near) as exchange:
        compute_for(causal_model(wrapper), compute)
        checks.instance("rollouts", rollouts, Rollouts)
        checks.flag("entropy", entropy)
        checks.instance("packing", packing, Packing)
        parallel.check_group(wrapper, ranks)
        if teacher is not None:
            causal_model(teacher, "teacher")
            parallel.check_group(teacher, ranks)
        # Each rank may have a budget of its own, and the least is taken.
        shared = {"packing": replace(packing, memory_bytes=None), "entropy": entropy}
        exchange.mine = {name: repr(x) for name, x in (shared | check_more()).items()}
        own = _temperature(temperature, rollouts)
        exchange.mine["temperature"] = None if own is None else repr(own)

    settings = _agreed(exchange.everyone)
    sleeps = memory.may_have_an_engine() if engine_sleeps is None else engine_sleeps
    return Request(
        wrapper, teacher, tables.gathered(rollouts._table, ranks, near), rollouts._table,
        float(settings["temperature"] or 1), entropy, packing,
        compute_for(wrappers.unwrapped(wrapper), compute), ranks, sleeps, fp32_head, router_loss,
    )  # fmt: skip
