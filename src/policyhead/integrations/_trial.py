"""Tiny forward passes that look for each way in which a layout could be wrong for a model.

One sequence is run alone, in a padded row, and in a tree. The tests that matter have no tolerance,
so they are as strict in bf16 as in fp32:

- A decoy branch lies between the sequence's prompt and its completion, and its embeddings are NaN.
  Any arithmetic that carries the decoy into another token makes that NaN too, however small the
  weight on it is.
- Every embedding must look up the same ids and positions for the sequence as it does alone.
- No number may be computed from a token's index in the row, which can matter only in a long row.
- Attention may be given no option and no mask that the tree's attention does not apply.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from policyhead._head.records import Head, LogProbs
from policyhead._packing import packs
from policyhead._packing.packs import Pack
from policyhead.integrations import _layers, _packed
from policyhead.integrations._packed import Attention, Runner, TreeMask

# The tree has 31 tokens. No other size in a model is likely to be that prime.
_OTHER_ROOT, _PROMPT, _BRANCHES = 2, 7, (2, 11, 9)
# What `_packed.attend` applies, and what no attention function reads.
_ATTENTION_KEYWORDS = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal"),
    *("policyhead_tree", "policyhead_backend"),
    *("position_ids", "cache_position", "return_dict", "output_hidden_states"),
}
_LEAK = "something other than attention carries one token into another"
_MOVES = ("getitem", "index", "gather", "scatter")  # parts of the names of torch's functions


class _Watcher(TorchFunctionMode):
    """Sees whether a pass rounds to 16 bits, and whether it computes with a token's row index."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.is_rounded, self.uses_row_index = length, False, False
        self._indices: dict[int, Tensor] = {}  # all that is computed from arange(length)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.is_rounded |= result.is_floating_point() and result.dtype.itemsize <= 2
            # Experts use row indices to move tokens about, which is harmless.
            moves = any(word in getattr(func, "__name__", "") for word in _MOVES)
            is_index = func is torch.arange and len(result) == self.length
            if is_index or any(id(x) in self._indices for x in (args[:1] if moves else args)):
                self._indices[id(result)] = result
                self.uses_row_index |= result.is_floating_point()
        return result


class Seen(NamedTuple):
    """Of one pass. Tensors have one row for each place in the pack."""

    states: Tensor  # what the head gets, or the logits
    lookups: list[Tensor]  # the ids that each embedding is asked for
    outputs: Any
    watcher: _Watcher


class _TrialMask(TreeMask):
    is_custom = False


class _Decoy:
    """A decoy branch, and an attention that notes faults.

    It raises as little as it can, since that would leave a sharded model in mid-forward.
    """

    def __init__(self, length: int, places: Tensor, own_attention: str) -> None:
        self.own_attention = own_attention
        self.places = torch.zeros(length, dtype=torch.bool, device="cpu")
        self.places[places] = True
        self.faults: list[str] = []
        self.has_window = False

    def poison(self, module: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(self.places.to(embeddings.device)[:, None], torch.nan)

    def mask(self, *, mask_function: Any, device: Any = None, **options: Any) -> TreeMask:
        mask = _TrialMask(_packed.tree_mask(**options).window)
        with torch._C.DisableTorchFunction():  # these indices are ours, not the model's
            rows = torch.arange(len(self.places), device=device)
            back, zero = rows[:, None] - rows, rows[:1, None]
            expected = (back >= 0) & (back < (mask.window or len(rows)))
            mask.is_custom = options.get("use_vmap") or not torch.equal(
                mask_function(zero, zero, rows[:, None], rows[None]), expected
            )
        return mask

    def _fault_in(
        self, operands: list[Tensor], mask: object, options: dict[str, Any]
    ) -> str | None:
        given = {name for name, x in options.items() if isinstance(x, Tensor) or x}
        if unknown := sorted(given - _ATTENTION_KEYWORDS):
            return f"its attention takes {', '.join(unknown)}"
        if "policyhead_tree" not in options or not isinstance(mask, _TrialMask):
            return "its layers do not hand their keywords and their mask on to attention"
        if self.own_attention == "sdpa" and given & {"softcap", "s_aux"}:
            return (
                "its SDPA ignores its soft cap or sinks; load it with attn_implementation='eager'"
            )
        if mask.is_custom:
            return "its attention mask is neither causal nor a sliding window"
        if options.get("sliding_window") not in (None, mask.window):
            return "its attention and its mask have different windows"
        if any(x.shape[0] != 1 or x.shape[2] != len(self.places) for x in operands):
            return "its attention does not take one query and one key for each token"
        self.has_window |= mask.window is not None
        return _LEAK if any(x[:, :, ~self.places].isnan().any() for x in operands) else None

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        if fault := self._fault_in([query, key, value], attention_mask, options):
            self.faults.append(fault)
            return value.new_zeros(*query.shape[:3], value.shape[3]).transpose(
                1, 2
            ).contiguous(), None
        with torch._C.DisableTorchFunction():
            # Attention itself would spread the NaN, as 0 times a masked value.
            query, key, value = (x.nan_to_num(0.0) for x in (query, key, value))
            return _packed.attend(module, query, key, value, attention_mask, **options)


def ordinary_ids(model: Any, count: int) -> Tensor:
    """Not the lowest. One may be padding, whose embedding of 0 some norms turn into NaN."""
    return (torch.arange(count, device="cpu") * 7 + 11) % _layers.token_embedding(
        model
    ).num_embeddings


class Trial:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.has_window = runner, False
        ids = ordinary_ids(runner.model, _PROMPT + sum(_BRANCHES))
        prompt, *branches = ids.split([_PROMPT, *_BRANCHES])
        # A scan takes the prompt's results from its first branch, and a chunked one spreads NaN
        # backwards along a sequence. So a short, clean branch comes before the decoy.
        self._first, self._decoy, self._own = (
            packs.entries_of(torch.cat([prompt, x]), [0], [_PROMPT + len(x)], [0])[0]
            for x in branches
        )
        # An unrelated sequence goes first, so that no token's index in the row is its position.
        self._other_root = packs.entries_of(ids, [_PROMPT], [_OTHER_ROOT], [0])[0]
        self.alone = packs.as_rows([[self._own]])

    def run(self, pack: Pack, routers: bool = False) -> Seen:
        lookups, places = [], pack.ids.numel()

        def keep(states: Tensor, head: Head | None) -> LogProbs:
            return LogProbs(states.flatten(0, 1))

        def record(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            if args and isinstance(args[0], Tensor) and args[0].numel() % places == 0:
                lookups.append(args[0].reshape(places, args[0].numel() // places).cpu())

        with contextlib.ExitStack() as stack:
            for module in self.runner.model.modules():
                if isinstance(module, nn.Embedding):
                    stack.enter_context(module.register_forward_hook(record))
            watcher = stack.enter_context(_Watcher(places))
            result, outputs = self.runner.run(pack, keep, routers=routers, confirm=True)
        return Seen(result.logp, lookups, outputs, watcher)

    def fault_in_rows(self, alone: Seen) -> str | None:
        pack = packs.as_rows([[self._decoy], [self._own]])
        if _agree(self.run(pack).states[pack.scored[self._decoy.length :]], alone):
            return None
        return "a token's results depend on the tokens that follow it"

    def fault_in_tree(self, alone: Seen) -> str | None:
        entries = [self._other_root, self._first, self._decoy, self._own]
        pack = packs.as_tree(packs.Trie(entries, [0, 0, _PROMPT, _PROMPT]))
        *_, in_decoy, own = pack.scored.split([entry.length for entry in pack.entries])
        decoy = _Decoy(
            pack.ids.numel(), in_decoy[_PROMPT:], _packed.own_attention(self.runner.model)
        )
        try:
            with (
                self.runner.on_trees(Attention("policyhead_trial", decoy.attend, decoy.mask)),
                self.runner.model.get_input_embeddings().register_forward_hook(decoy.poison),
            ):
                seen = self.run(pack)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return next(iter(decoy.faults), f"its forward fails on a tree ({error!r})")
        self.has_window = decoy.has_window
        lookups = [ids[own].tolist() for ids in seen.lookups]
        if decoy.faults:
            return decoy.faults[0]
        if not torch.equal(seen.states.isnan().any(1).cpu(), decoy.places):
            return _LEAK
        if seen.watcher.uses_row_index:
            return "it computes with a token's index in the row"
        if lookups != [ids.tolist() for ids in alone.lookups]:
            return "a token's embeddings depend on its place in the row"
        return None if _agree(seen.states[own], alone) else "it gives other results in a tree"


def _agree(states: Tensor, alone: Seen) -> bool:
    """A net for gross faults only. In 16 bits, rounding may send a token to another expert."""
    states, expected = states.float(), alone.states.float()
    errors = (states - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    in_tf32 = states.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if alone.watcher.is_rounded or in_tf32:
        return bool(errors.median() < 0.15)
    return bool(errors.max() < 1e-3)
