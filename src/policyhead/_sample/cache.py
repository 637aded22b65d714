"""What the sampler keeps of earlier tokens: pages of keys and values, and recurrent states."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from policyhead._hf.twin import Rules
from policyhead._packing.packs import integers
from policyhead._runtime import checks
from policyhead._runtime.torch_modes import autocast_dtype
from policyhead._sample.forest import Segment

PAGE = 64  # tokens, which the attention kernel takes as one block
# Page 0 takes the writes of rows that hold no completion. So does one slot of states.
SCRATCH, ZEROS, RESERVED_STATES = 0, 1, 2


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class AttentionShape(NamedTuple):
    heads: int  # of the queries
    key_heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype

    @property
    def widths(self) -> int:
        return self.key_width + self.value_width


@dataclass
class Shapes:
    """What a model's layers store, in the order of their calls. As a `CachedPass` it fills itself.

    Attributes:
        attention: one for each layer of attention.
        states: the shape and dtype of each recurrent state, such as a convolution's last inputs.
    """

    attention: list[AttentionShape] = field(default_factory=list)
    states: list[tuple[tuple[int, ...], torch.dtype]] = field(default_factory=list)

    def attend(self, new: tuple[Tensor, Tensor, Tensor], rules: Rules) -> Tensor:
        query, key, value = new
        dtype = autocast_dtype(value.dtype, value.device)
        (_, heads, _), (_, key_heads, key_width) = query.shape, key.shape
        self.attention.append(AttentionShape(heads, key_heads, key_width, value.shape[2], dtype))
        return value.new_ones(*query.shape[:2], value.shape[2], dtype=dtype)

    def recur(self, kind: str, own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
        if kind == "convolution":
            reach = (args[1].shape[-1] - 1) * options.get("dilation", 1)
            self.states.append(((args[0].shape[1], reach), args[0].dtype))
        elif kind == "delta rule":
            _, key, value = args
            shape = value.shape[2], key.shape[3], value.shape[3]
            self.states.append((shape, checks.accum_dtype(value.dtype)))
        else:
            inputs, _, _, writes, _ = args
            shape = inputs.shape[2], inputs.shape[3], writes.shape[3]
            self.states.append((shape, checks.accum_dtype(inputs.dtype)))
        return own(*args, **options)

    @property
    def page_bytes(self) -> int:
        return PAGE * sum(x.key_heads * x.widths * x.dtype.itemsize for x in self.attention)

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.states)


class Cache:
    """The tensors, and which of their pages and slots are free.

    Attributes:
        attention: each layer's keys and values, as `[pages, key heads, PAGE, width]`.
        states: each recurrent state, with one row for each slot.
    """

    def __init__(self, shapes: Shapes, pages: int, slots: int, device: torch.device) -> None:
        self.shapes, self.device, self.size = shapes, device, pages
        self.attention = [
            tuple(
                torch.empty(1 + pages, x.key_heads, PAGE, width, dtype=x.dtype, device=device)
                for width in (x.key_width, x.value_width)
            )
            for x in shapes.attention
        ]
        self.states = [
            torch.zeros(RESERVED_STATES + slots, *shape, dtype=dtype, device=device)
            for shape, dtype in shapes.states
        ]
        self._free_pages = list(range(pages, 0, -1))
        self._free_slots = list(range(RESERVED_STATES, RESERVED_STATES + slots))

    def reserve(self, segments: Iterable[Segment], steps: int, spare_pages: int = 0) -> bool:
        """Give them all room for that many more steps; or give nothing, and return False."""
        needs = [(x, pages_for(x.length_after(steps)) - len(x.pages)) for x in segments]
        stateless = [x for x, _ in needs if x.state is None] if self.states else []
        pages = sum(count for _, count in needs if count > 0)
        if pages + spare_pages > len(self._free_pages) or len(stateless) > len(self._free_slots):
            return False
        for segment, count in needs:
            segment.pages += (self._free_pages.pop() for _ in range(count))
        for segment in stateless:
            segment.state = self._free_slots.pop()
        return True

    def release(self, segment: Segment) -> None:
        self._free_pages += segment.pages
        self._free_slots += [] if segment.state is None else [segment.state]
        segment.stored, segment.pages, segment.state = 0, [], None


def slots_of(segment: Segment, first: int, stop: int) -> Tensor:
    """Where those of its tokens lie, as page * PAGE + place."""
    numbers = torch.arange(first, stop, device="cpu")
    return integers(segment.pages)[numbers // PAGE] * PAGE + numbers % PAGE


def state_before(segment: Segment) -> int | None:
    """The slot whose states its next token starts from."""
    if segment.stored:
        return segment.state
    return ZEROS if segment.parent is None else segment.parent.state


def store(layer: tuple[Tensor, ...], slots: Tensor, key: Tensor, value: Tensor) -> None:
    pages, places = slots // PAGE, slots % PAGE
    for stored, new in zip(layer, (key, value), strict=True):
        stored[pages, :, places] = new.to(stored.dtype)


def load(layer: tuple[Tensor, ...], slots: Tensor) -> list[Tensor]:
    """The keys and the values, as `[*slots.shape, key heads, width]`."""
    pages, places = slots // PAGE, slots % PAGE
    return [stored[pages, :, places] for stored in layer]
