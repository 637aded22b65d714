"""Turns verl's micro-batches into `Rollouts`, and our scores into what verl's losses read."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.model import extract_multi_modal_inputs

from policyhead._head.records import LogProbs
from policyhead._packing.packs import ranges
from policyhead._runtime.operands import upload
from policyhead._update.rollouts import Rollouts

# A loss's inputs, by verl's names for them, and the fields of `LogProbs` that hold them.
_SCORES = {"log_probs": "logp", "entropy": "entropy"}
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")


def setting(data: TensorDict, name: str, default: Any = None) -> Any:
    """verl sends a batch's settings along with its tensors."""
    return tensordict_utils.get_non_tensor_data(data, name, default)


def lengths_of(nested: Any) -> Tensor:
    return nested.offsets().diff().cpu().long()


def temperatures_of(data: TensorDict) -> list[float]:
    """The different ones among its rows."""
    given = torch.as_tensor(data["temperature"], dtype=torch.float64, device="cpu")
    return given.unique().tolist()


def why_not_rollouts(data: TensorDict) -> str | None:
    """What a batch holds or asks for that `Rollouts` and their scores cannot express."""
    if "prompts" not in data or "responses" not in data or not data["input_ids"].is_nested:
        return "its batches are not unpadded prompts with responses"
    if asked := [name for name in _NEED_LOGITS if setting(data, name)]:
        return f"{asked[0]} needs all its logits"
    if extract_multi_modal_inputs(data.get("multi_modal_inputs", [])):
        return "its batches hold more than text"
    positions, lengths = data["position_ids"], lengths_of(data["input_ids"])
    if positions.dim() != 2 or not torch.equal(
        positions.values().cpu().long(), ranges(0 * lengths, lengths)
    ):
        return "its position_ids do not count each sequence's tokens from 0"
    return None


class MicroBatch:
    """One of verl's. Each row is a prompt and its response, with no padding.

    Args:
        data: as verl has cut it.
        every_token: score the prompts too, for a loss that may read them. Each row is then a
            rollout whose prompt is its first token.
    """

    def __init__(self, data: TensorDict, every_token: bool) -> None:
        self.data, self._lengths = data, lengths_of(data["input_ids"])
        if every_token:
            self.scored = self._lengths - 1
        elif data["responses"].is_nested:
            self.scored = lengths_of(data["responses"])
        else:
            self.scored = data["attention_mask"][:, data["prompts"].shape[1] :].sum(1).cpu().long()
        # In verl's outputs, a token's scores stand at the place of the token before it.
        self._places = ranges(self._lengths.cumsum(0) - self.scored - 1, self.scored)

    def __len__(self) -> int:
        return len(self.scored)

    def ids(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The prompts and the completions."""
        sizes = torch.stack([self._lengths - self.scored, self.scored], 1)
        parts = self.data["input_ids"].values().cpu().split(sizes.flatten().tolist())
        return parts[::2], parts[1::2]

    def along_responses(self, name: str) -> Tensor:
        """A field that verl keeps nested or padded, with the rows' real values end to end."""
        rows = zip(self.data[name].cpu().unbind(), self.scored.tolist(), strict=True)
        return torch.cat([row[:length] for row, length in rows])

    def width(self) -> int:
        """What verl's loss pads the responses to."""
        mask = self.data["response_mask"]
        return int(lengths_of(mask).max()) if mask.is_nested else mask.shape[1]

    def by_row(self, values: Tensor) -> Sequence[Tensor]:
        return values.split(self.scored.tolist())

    def model_output(self, scores: dict[str, Tensor]) -> dict[str, Tensor]:
        """As the engine would return it, but for NaN at the tokens that were not scored."""
        output = {}
        for name, values in scores.items():
            whole = values.new_full((int(self._lengths.sum()),), torch.nan)
            whole = whole.index_copy(0, upload(self._places, values.device), values)
            offsets = self.data["input_ids"].offsets().to(values.device)
            output[name] = torch.nested.nested_tensor_from_jagged(whole, offsets)
        return output


def rollouts_of(batches: Sequence[MicroBatch], **fields: Any) -> Rollouts:
    """Their rows in order. `fields` are further arguments of `Rollouts`."""
    prompts, completions = (
        list(itertools.chain(*rows)) for rows in zip(*(x.ids() for x in batches), strict=True)
    )
    return Rollouts(prompt_ids=prompts, completion_ids=completions, **fields)


def scores_of(batches: Sequence[MicroBatch], found: Sequence[Any]) -> list[dict[str, Tensor]]:
    """From each rollout's `LogProbs`, each micro-batch's scores end to end, by verl's names."""
    rest, scores = iter(found), []
    for batch in batches:
        own: list[LogProbs] = list(itertools.islice(rest, len(batch)))
        parts = {name: [getattr(x, field) for x in own] for name, field in _SCORES.items()}
        scores.append({name: torch.cat(x) for name, x in parts.items() if x[0] is not None})
    return scores
