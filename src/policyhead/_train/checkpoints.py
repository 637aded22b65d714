"""Saves and restores the weights, the optimizer and the reference."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from policyhead._train import atomic
from policyhead._train.errors import TrainError, one_line
from policyhead._train.folder import Folder
from policyhead._train.progress import REPLICATED, Progress
from policyhead._train.reference import Reference
from policyhead._train.update import Learner

_WEIGHTS, _OPTIMIZER, _SCALER = "weights.safetensors", "optimizer.safetensors", "scaler.json"


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def _read_into(tensors: dict[str, Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        for name in tensors.keys() ^ set(file.keys()):
            raise ValueError(f"only one of the model and {path.name} has {name}")
        for name, tensor in tensors.items():
            if (saved := file.get_tensor(name)).shape != tensor.shape:
                raise ValueError(f"{name} has another shape in {path.name}")
            tensor.copy_(saved)


class Checkpoints:
    def __init__(self, out: Folder, learner: Learner, reference: Reference | None) -> None:
        self.out, self.learner, self.reference = out, learner, reference
        self.devices, self.accelerator = learner.devices, learner.devices.accelerator
        self.is_replicated = self.devices.layout == REPLICATED
        shard = f"-{self.devices.rank}" if self.devices.shards_weights else ""
        self.reference_file = f"reference{shard}.safetensors"

    def _optimized(self) -> list[str]:
        """The names of the optimizer's parameters, in its order."""
        model = self.devices.unwrapped(self.learner.model)
        names = {weight: name for name, weight in model.named_parameters()}
        return [names[p] for group in self.learner.optimizer.param_groups for p in group["params"]]

    def save(self, progress: Progress) -> None:
        path, config = self.out.checkpoint(progress.step), self.learner.config
        draft = atomic.partial(path)

        def guarded(work: Callable[[], Any]) -> Callable[[], Any]:
            return atomic.writing(path)(work)

        def finish() -> None:
            progress.write(draft, config)
            atomic.publish(path)
            for old in self.out.checkpoints()[: -config.keep_checkpoints]:
                atomic.remove(old)

        self.devices.on_first(guarded(draft.mkdir))
        self.devices.on_all(guarded(lambda: self._write_state(draft)))
        self.devices.on_first(guarded(finish))

    def _write_state(self, draft: Path) -> None:
        is_first = self.devices.rank == 0
        weights = self.devices.shards(self.learner.model)
        if not self.is_replicated:
            self.accelerator.save_state(str(draft))
        elif is_first:
            _write(weights, draft / _WEIGHTS)
            names, state = self._optimized(), self.learner.optimizer.state_dict()["state"]
            moments = {f"{names[i]}.{key}": x for i in state for key, x in state[i].items()}
            _write(moments, draft / _OPTIMIZER)
            if self.accelerator.scaler is not None:
                (draft / _SCALER).write_text(json.dumps(self.accelerator.scaler.state_dict()))
        if self.reference and (is_first or self.devices.shards_weights):
            _write(self.reference.weights, draft / self.reference_file)

    def restore(self, path: Path) -> None:
        def work() -> None:
            try:
                self._read_state(path)
            except Exception as error:  # each reader has its own
                raise TrainError(
                    f"cannot resume from {path}: {one_line(error)}. If it is damaged, move it "
                    "away to resume from the one before"
                ) from error

        self.devices.on_all(work)

    def _read_state(self, path: Path) -> None:
        weights = self.devices.shards(self.learner.model)
        if not self.is_replicated:
            self.accelerator.load_state(str(path))
        else:
            _read_into(weights, path / _WEIGHTS)
            numbers = {name: i for i, name in enumerate(self._optimized())}
            state: dict[int, dict[str, Tensor]] = {}
            for entry, tensor in load_file(path / _OPTIMIZER).items():
                name, _, key = entry.rpartition(".")
                state.setdefault(numbers[name], {})[key] = tensor.clone()  # off the file's map
            optimizer = self.learner.optimizer
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
            if self.accelerator.scaler is not None and (path / _SCALER).exists():
                self.accelerator.scaler.load_state_dict(json.loads((path / _SCALER).read_text()))
        # A run that had no reference gets the starting model, like any other.
        if self.reference and any(path.glob("reference*")):
            _read_into(self.reference.weights, path / self.reference_file)
