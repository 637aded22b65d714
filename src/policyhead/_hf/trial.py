"""Tiny forward passes that look for each way in which a layout could be wrong for a model.

The model's structure says whether the tree is worth trying. Then one sequence is run alone, in a
padded row, and in a tree. The tests that matter have no tolerance, so they are as strict in bf16 as
in fp32:

- A decoy branch lies between the sequence's prompt and its completion, and its embeddings are NaN.
  Any arithmetic that carries the decoy into another token makes that NaN too, however small the
  weight on it is.
- Every embedding must look up the same ids and positions for the sequence as it does alone.
- No number may be computed from a token's index in the row, which can matter only in a long row.
- Attention may be given no option and no mask that the tree's attention does not apply.
- Foreign code may not pick tokens by their place in the row; see `foreign.py`.

Dropout is left out of these passes, so that they can be compared. It treats every number alike, so
a rollout gets masks of the same distribution in any layout. No other noise is trusted to do so:
NEFTune's, for one, shrinks with the length of the row.
"""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from policyhead._head.records import Compute, Head
from policyhead._hf import adapters, attention, foreign, overrides, recurrent, wrappers
from policyhead._hf.attention import Attention, TreeMask, own_attention
from policyhead._hf.layout import Layout, Positions
from policyhead._hf.overrides import own_class
from policyhead._hf.router import RouterLoss, UnusualRouterLoss
from policyhead._hf.runner import Runner, ordinary_ids
from policyhead._hf.transform import LogitTransform, UnsupportedModel
from policyhead._packing import attention as trees
from policyhead._packing import packs
from policyhead._packing.packs import Pack
from policyhead._runtime import collectives, undo
from policyhead._runtime.operands import upload
from policyhead._runtime.torch_modes import RandomState, autocast_in_force, forked_random_state

T = TypeVar("T")
# The tree has 31 tokens. No other size in a model is likely to be that prime.
_OTHER_ROOT, _PROMPT, _BRANCHES = 2, 7, (2, 11, 9)
_LENGTH = _OTHER_ROOT + _PROMPT + sum(_BRANCHES)
_LEFT_PADDING = 24
# What `attention.attend` applies, and what no attention function reads.
_ATTENTION_KEYWORDS = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal"),
    *("policyhead_tree", "policyhead_backend"),
    *("position_ids", "cache_position", "return_dict", "output_hidden_states"),
}
_LEAK = "something other than attention carries one token into another"
_MOVES = ("getitem", "index", "gather", "scatter")  # parts of the names of torch's functions
_RANDOM = (
    "it draws random numbers that a tree cannot share, for dropout on attention weights or for "
    "noise such as neftune_noise_alpha's. Turn that off, usually with attention_dropout=0 in the "
    "model's config. TRL's disable_dropout=True is enough only where it is an nn.Dropout layer, "
    "and in a loop of your own model.eval() always is"
)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
_PLAIN = Compute(backend="torch")  # so that the trial compiles no kernel
_TAPPED = overrides.method("__call__")
# The compiler's stance and transformers' table of attention functions are the whole process's.
_one_at_a_time = threading.RLock()


class Subject(NamedTuple):
    """What is tried. The first four are a `Runner`'s arguments."""

    wrapper: Any
    model: Any
    device: torch.device
    evaluating: bool = False
    distrusted: str = ""  # why its foreign code may not be trusted with any other layout than alone
    group: "collectives.ProcessGroup | None" = None  # the ranks that are trying it too
    adapters: Sequence[Any] = ()  # PEFT's configs, which for a backbone its model holds
    is_backbone: bool = False  # then `wrapper` is its forward, and it has no logits


class _Arithmetic(TorchFunctionMode):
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


class _WithoutDropout(TorchFunctionMode):
    """Unlike eval mode, it leaves all else that a model does only in training to be tried."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.dropout:  # which hands on all but its input by keyword
            kwargs = kwargs | {"training": False}
        return func(*args, **kwargs or {})


class _Seen(NamedTuple):
    """Of one pass. Tensors have one row for each place in the pack."""

    states: Tensor  # what the head gets, or the logits
    lookups: list[Tensor]  # the ids that each embedding is asked for
    outputs: Any
    arithmetic: _Arithmetic
    autocast: torch.dtype | None  # at the head, where a wrapper's is in force too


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

    def poison(self, embeddings: Tensor) -> Tensor:
        return embeddings.masked_fill(self.places.to(embeddings.device)[:, None], torch.nan)

    def mask(self, *, mask_function: Any, device: Any = None, **options: Any) -> TreeMask:
        mask = _TrialMask(attention.tree_mask(**options).window)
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
        if "dropout" in given:
            return _RANDOM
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
            return attention.attend(module, query, key, value, attention_mask, **options)


class _Trial:
    def __init__(self, subject: Subject, layout: Layout) -> None:
        self.subject, self.layout, self.evaluating = subject, layout, subject.evaluating
        self.drops = True  # False leaves dropout out
        self.has_window, self.uses_row_index, self.tree_layers = False, False, 0
        ids = ordinary_ids(subject.model, _PROMPT + sum(_BRANCHES))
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

    def run(
        self, pack: Pack, decoy: _Decoy | None = None, layout: Layout | None = None, **options: Any
    ) -> _Seen:
        wrapper, model, device, *_ = self.subject
        lookups, places, first = [], pack.ids.numel(), model.get_input_embeddings()
        autocasts = []

        def keep(states: Tensor, head: Head | None) -> Tensor:
            autocasts.append(autocast_in_force(states.device))
            return states.flatten(0, 1)

        def tap(module: nn.Module, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output, ids = own(*args, **kwargs), next(iter(args), None)
            is_lookup = isinstance(module, nn.Embedding) and isinstance(ids, Tensor)
            if is_lookup and args[0].numel() % places == 0:
                lookups.append(args[0].reshape(places, args[0].numel() // places).cpu())
            return decoy.poison(output) if decoy is not None and module is first else output

        if decoy is not None:
            options["tree_attention"] = Attention("policyhead_trial", decoy.attend, decoy.mask)
        runner = Runner(
            wrapper, model, layout or self.layout, _PLAIN, device=device, evaluating=self.evaluating
        )
        for module in wrappers.modules(model):
            if isinstance(module, nn.Embedding) or module is first:
                runner.overrides.set(module, _TAPPED, functools.partial(tap, module))
        dropout = contextlib.nullcontext() if self.drops else _WithoutDropout()
        with undo.block(), dropout, _Arithmetic(places) as arithmetic:
            states, outputs = runner.hold().run(pack, keep, **options)
        return _Seen(states, lookups, outputs, arithmetic, autocasts[0])

    def run_without_noise(self) -> tuple[_Seen, bool]:
        """The sequence alone, for a model that draws random numbers; and whether only dropout does.

        All later passes leave the same out.
        """
        self.drops, before = False, RandomState(self.subject.device)
        alone = self.run(self.alone)
        if not before.has_moved():
            return alone, True
        self.evaluating = True
        return self.run(self.alone), False

    def run_to_its_logits(self, with_positions: bool) -> None:
        """A row in which a `foreign.Watcher` can tell the tokens' axis, in the logits too."""
        ids = ordinary_ids(self.subject.model, _LENGTH)
        positions = upload(torch.arange(_LENGTH, device="cpu")[None], self.subject.device)
        layout = dataclasses.replace(self.layout, transform=None)
        options = {"position_ids": positions} if with_positions else {}
        self.run(packs.one_row(ids), None, layout, **options)

    def reads_left_padding(self, alone: _Seen, by_attention_only: bool) -> bool:
        """As in TRL's batches: a mask, and no positions. Some models ignore the mask of one row."""
        if self.uses_row_index:
            return True
        own, found = self.alone.ids.expand(2, -1), []
        mask = (torch.arange(_LEFT_PADDING + own.shape[1], device="cpu") >= _LEFT_PADDING).long()
        mask = upload(mask.repeat(2, 1), self.subject.device)
        for padding in own[:, :1], own[:, 1:2]:
            ids = torch.cat([padding.expand(-1, _LEFT_PADDING), own], 1)
            try:
                states = self.run(self.alone._replace(ids=ids), attention_mask=mask).states
            except (torch.OutOfMemoryError, UnsupportedModel):
                raise
            except Exception:
                return True
            found.append(states[-own.shape[1] :])
        return not (_agree(found[0], alone) and (by_attention_only or torch.equal(*found)))

    def fault_in_rows(self, alone: _Seen) -> str | None:
        pack = packs.as_rows([[self._decoy], [self._own]])
        if _agree(self.run(pack).states[pack.scored[self._decoy.length :]], alone):
            return None
        return "a token's results depend on the tokens that follow it"

    def fault_in_tree(self, alone: _Seen) -> str | None:
        entries = [self._other_root, self._first, self._decoy, self._own]
        pack = packs.as_tree(packs.Trie(entries, [0, 0, _PROMPT, _PROMPT]))
        *_, in_decoy, own = pack.scored.split([entry.length for entry in pack.entries])
        decoy = _Decoy(_LENGTH, in_decoy[_PROMPT:], own_attention(self.subject.model))
        before = trees.reads()
        try:
            seen = self.run(pack, decoy)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return next(iter(decoy.faults), f"its forward fails on a tree ({error!r})")
        self.has_window, self.tree_layers = decoy.has_window, trees.reads() - before
        self.uses_row_index = seen.arithmetic.uses_row_index
        lookups = [ids[own].tolist() for ids in seen.lookups]
        if decoy.faults:
            return decoy.faults[0]
        if not torch.equal(seen.states.isnan().any(1).cpu(), decoy.places):
            return _LEAK
        if self.uses_row_index:
            return "it computes with a token's index in the row"
        if lookups != [ids.tolist() for ids in alone.lookups]:
            return "a token's embeddings depend on its place in the row"
        return None if _agree(seen.states[own], alone) else "it gives other results in a tree"


def _agree(states: Tensor, alone: _Seen) -> bool:
    return agree(states, alone.states, alone.arithmetic.is_rounded)


def agree(states: Tensor, expected: Tensor, is_rounded: bool) -> bool:
    """A net for gross faults only. In 16 bits, rounding may send a token to another expert."""
    states, expected = states.float(), expected.float()
    errors = (states - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)
    in_tf32 = states.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if is_rounded or in_tf32:
        return bool(errors.median() < 0.15)
    return bool(errors.max() < 1e-3)


def _structure(model: Any, configs: Sequence[Any]) -> tuple[str | None, bool]:
    """What speaks against the tree before anything is run, and whether it has recurrent layers."""
    config = model.config.get_text_config()
    parameters = inspect.signature(own_class(model).forward).parameters.values()
    takes_keywords = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if not (takes_keywords and any(p.name == "position_ids" for p in parameters)):
        return "its forward takes no position_ids, or hands no keywords to its layers", False
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' AttentionInterface", False
    if any(x.is_prompt_learning for x in configs):
        return "its adapter puts tokens in front of each row", False
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if unknown := sorted(others - recurrent.LAYER_TYPES):
        return f"it has {' and '.join(unknown)} layers", False
    if others and not recurrent.is_available():
        return "its recurrent layers need the package tree-recurrence to follow a tree", False
    return None, bool(others)


def _against_rows(model: Any, configs: Sequence[Any]) -> str | None:
    """What is known to make a result depend on the whole row, unseen by a short trial."""
    if any(map(adapters.is_activated, configs)):
        return "its adapter searches each row for the tokens that turn it on"
    if any(x.peft_type == "LILY" for x in configs):  # which shows only once it has been trained
        return "its adapter averages its router over all the tokens of a pass"
    compressors = filter(None, (getattr(x, "velora_config", None) for x in configs))
    if any(getattr(x, "init_type", None) != "random" for x in compressors):
        return "its adapter's backward takes the mean of all the tokens of a pass"
    if hasattr(model.config, "keep_window_size"):  # Doge
        return "the keys that its attention keeps depend on the row's length"
    if hasattr(model.config, "pad_index"):  # XLM
        return "it takes a row's length from the count of its padding ids, wherever they stand"
    return None


def _against_left_padding(model: Any, configs: Sequence[Any], positions: Positions) -> str | None:
    """A caller that gives no positions has them start at its padding. Ours start after it."""
    if positions.table is not None:
        return "its left padding moves the model's learnt positions"
    if any(x.is_prompt_learning for x in configs):
        return "its left padding lies between the adapter's tokens and the prompt"
    if model.config.model_type.startswith("hunyuan"):
        return "its left padding shows in the norm that follows its rotary embedding"
    return None


def _confirmed_router(trial: _Trial, router: RouterLoss | None, outputs: Any) -> RouterLoss | None:
    own = getattr(outputs, "aux_loss", None)
    if router is None or not isinstance(own, Tensor):
        return None
    with contextlib.suppress(RuntimeError, AttributeError):  # logits of another shape
        if router.agrees(router.sums(trial.alone, outputs), own):
            return router
    raise UnusualRouterLoss(
        f"the router loss of this {type(trial.subject.model).__name__} is not the usual one, which "
        "can be summed over a step's passes. Set output_router_logits=False in its config"
    )


def trying(device: torch.device, passes: Callable[[], T]) -> T:
    """Run a trial's passes. They build no graph, compile nothing and use up no random numbers."""
    from torch._dynamo import eval_frame

    with _one_at_a_time, undo.block():
        undo.on_exit(functools.partial(torch._C._set_grad_enabled, torch.is_grad_enabled()))
        torch._C._set_grad_enabled(False)
        undo.on_exit(functools.partial(eval_frame._set_stance, eval_frame._stance))
        torch.compiler.set_stance("force_eager")
        undo.enter(forked_random_state(device))
        return passes()


def examine(subject: Subject, transform: LogitTransform | None) -> Layout:
    """Try a model. With no `transform`, its first output is taken as it is.

    Raises:
        UnsupportedModel: if the model does not bear `transform` out.
    """
    if getattr(subject.model.config, "attention_type", None) == "block_sparse":  # BigBird
        raise ValueError("block-sparse attention is not causal; set attention_type='original_full'")
    return trying(subject.device, lambda: _examine(subject, transform))


def _examine(subject: Subject, transform: LogitTransform | None) -> Layout:
    wrapper, model, device, _, distrusted, group, configs, is_backbone = subject
    modules = wrappers.modules(model if is_backbone else wrapper)
    not_tree, is_recurrent = _structure(model, configs)
    takes_positions, positions = not_tree is None, Positions.of(model)
    trial = _Trial(subject, Layout(transform=transform, recurrent=is_recurrent, is_tried=False))
    with foreign.Watcher(_LENGTH) as watcher:
        router, before = RouterLoss.asked_for(model), RandomState(device)
        alone = trial.run(trial.alone, routers=router is not None)
        router, autocast = _confirmed_router(trial, router, alone.outputs), alone.autocast
        if is_random := before.has_moved():
            alone, is_only_dropout = trial.run_without_noise()
            not_tree = not_tree or (None if is_only_dropout else _RANDOM)
        not_rows = _against_rows(model, configs) or trial.fault_in_rows(alone)
        not_tree = not_tree or not_rows or trial.fault_in_tree(alone)
        # A sharded model's ranks must make the same passes, though their hooks may differ.
        if not is_backbone and any(collectives.gather(bool(watcher.effects), group, device)):
            trial.run_to_its_logits(takes_positions)
        left_padding = _against_left_padding(model, configs, positions)
        by_attention_only = not (not_tree or is_recurrent)
        # Rotary positions are relative, so a mask is all that the tree's usual models need.
        is_settled = left_padding or not_rows or (by_attention_only and positions.is_rotary)
        if not is_settled and trial.reads_left_padding(alone, by_attention_only):
            left_padding = "its left padding changes the model's results"
    if hook := foreign.hook_on_gradients(modules):
        not_rows = f"its hook {hook} may treat gradients by their place in the row"
    not_rows = distrusted or not_rows
    if watcher.picks_tokens:
        not_rows = "a hook or a layer of your own treats tokens by their place in the row"
        if transform is not None and any(
            map(foreign.has_foreign_forward, wrappers.nested(wrapper))
        ):
            raise UnsupportedModel("its own forward may treat its logits by their place too")
    return Layout(
        kind="alone" if not_rows else "rows" if not_tree else "tree",
        reason=not_rows or not_tree or "",
        share=not (not_rows or (is_random and not_tree)),
        has_dropout=is_random and not (not_rows or not_tree),
        why_not_left_padding=left_padding or "",
        positions=(positions,),
        transform=transform,
        recurrent=is_recurrent,
        tree_layers=trial.tree_layers,
        own_attention_is_fast=not (trial.has_window or "eager" in own_attention(model)),
        effects=frozenset(watcher.effects),
        router=router,
        outputs=alone.states.shape[1] if transform is None else transform.vocab_size,
        device=alone.states.device,
        dtype=alone.states.dtype,
        autocast=autocast,
        is_rounded=alone.arithmetic.is_rounded,
    )
