"""What a model does to its head's output: scale, soft cap and real vocabulary.

Configs name these in many ways, and one name divides in one model and multiplies in the next. So we
measure: the model's own `forward` runs with a head that returns known logits. No weight is read,
and the model may be sharded, offloaded or still on the meta device.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from policyhead._hf.overrides import own_class

_TINY, _HUGE = 2.0**-20, 2.0**40


class UnsupportedModel(ValueError):
    """The model's logits are not ones that a `Head` can describe."""


def probe_logits(width: int, device: torch.device | str) -> Tensor:
    """`[1, 1, width]` logits from -32 to 32, all exact in bf16."""
    steps = torch.arange(width, device=device) * 37 % 129 - 64
    return steps.view(1, 1, width).float() / 2


class LogitTransform(NamedTuple):
    logit_scale: float
    softcap: float | None
    vocab_size: int

    @classmethod
    def none(cls, layer: nn.Linear) -> "LogitTransform":
        return cls(1.0, None, layer.out_features)

    def confirm(self, logits: Tensor) -> None:
        """`check` on a real call, in which a model may round to bf16 at every step."""
        self.check(logits, 0 if self[:2] == (1, None) else 2e-2)

    def check(self, logits: Tensor, tolerance: float) -> None:
        """Raise unless these are what this transform makes of `probe_logits`."""
        expected = probe_logits(self.vocab_size, "cpu").double() * self.logit_scale
        if self.softcap is not None:
            expected = self.softcap * torch.tanh(expected / self.softcap)
        actual = logits.detach().cpu().double()
        same = actual.shape == expected.shape and torch.allclose(actual, expected, tolerance, 0)
        if not (same and self.logit_scale > 0):
            raise UnsupportedModel(
                "its logits are not its head's output under a scale and a soft cap: its forward "
                "changes them in another way"
            )


class _Output:
    """A backbone's output, with hidden states and nothing else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Probe:
    """Makes a weightless copy of a model, and answers its calls."""

    def __init__(self, head: nn.Module, width: int, logits: Tensor) -> None:
        self.head, self.logits, self.head_calls = head, logits, 0
        self.hidden = torch.ones(1, logits.shape[1], width, device="cpu")
        self.other_calls, self.follows_backbone = 0, False

    def weightless(self, module: nn.Module | None) -> Any:
        if module is None:
            return None
        inside = list(module.modules())
        holds_head = any(part is self.head for part in inside[1:])
        # FSDP1 moves the head's parameters to a module above it.
        if module is self.head or (not holds_head and any(part._parameters for part in inside)):
            return _Stub(self, module)
        copy = object.__new__(own_class(module))
        nn.Module.__init__(copy)  # no hooks
        bound = ("forward", "_compiled_call_impl")  # to the real module
        own = {name: x for name, x in vars(module).items() if name not in bound}
        vars(copy).update(own | vars(copy), _buffers=dict(module._buffers), training=False)
        copy._modules.update(
            {name: self.weightless(part) for name, part in module._modules.items()}
        )
        return copy

    def answer(self, module: nn.Module, first: object) -> Any:
        if self.head_calls:
            raise UnsupportedModel(f"it runs a {type(module).__name__} after its head")
        if module is self.head:
            self.head_calls += 1
            unchanged = isinstance(first, Tensor) and bool((first == 1).all())
            self.follows_backbone = unchanged and self.other_calls == 1
            return self.logits.clone()
        self.other_calls += 1
        is_layer = isinstance(first, Tensor) and first.is_floating_point()
        return self.hidden if is_layer or isinstance(module, nn.Embedding) else _Output(self.hidden)


class _Stub:
    """Stands in for a module that has weights."""

    def __init__(self, probe: _Probe, module: nn.Module) -> None:
        self._probe, self._module = probe, module
        self.weight = probe.hidden  # some models read its dtype or device

    def __call__(self, first: object = None, *args: Any, **kwargs: Any) -> Any:
        return self._probe.answer(self._module, first)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return self._probe.weightless(value) if isinstance(value, nn.Module) else value


def measure(
    model: nn.Module, head: nn.Module, layer: nn.Linear, replaced: Callable[..., Any] | None = None
) -> LogitTransform:
    """`head` is the module that `model` calls, and `layer` the linear layer in it.

    `replaced` is the class's own forward, if another has taken its place that hands the backbone's
    output straight to the head.
    """
    known = probe_logits(layer.out_features, "cpu").double()
    logits = torch.cat([known, torch.full_like(known, _TINY), torch.full_like(known, _HUGE)], 1)
    probe = _Probe(head, layer.in_features, logits)
    ids = torch.zeros(logits.shape[:2], dtype=torch.long, device="cpu")
    try:
        with torch.no_grad():
            copy, forward = probe.weightless(model), replaced or own_class(model).forward
            final = forward(copy, input_ids=ids, use_cache=False, return_dict=True).logits
    except UnsupportedModel:
        raise
    except Exception as error:
        raise UnsupportedModel(
            f"its forward could not be traced from token ids to logits ({error!r})"
        ) from error
    if not probe.head_calls or final.shape[:-1] != ids.shape:
        raise UnsupportedModel("its forward does not get one row of logits per token from its head")
    if replaced and not probe.follows_backbone:
        raise UnsupportedModel("it changes its hidden states between its backbone and its head")
    # The slope at 0, less float64's rounding; and the value far out.
    scale, limit = float(f"{final[0, 1, 0] / _TINY:.12g}"), float(final[0, 2, 0])
    capped = limit < scale * _HUGE / 2
    transform = LogitTransform(scale, limit if capped else None, final.shape[-1])
    transform.check(final[:, :1], 1e-5)
    return transform
