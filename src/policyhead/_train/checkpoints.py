"""Saves and restores the state of a run, and exports the model to a folder and to the Hub."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from policyhead._train import folder
from policyhead._train.errors import TrainError, reason
from policyhead._train.folder import REPLICATED, Folder, Progress
from policyhead._train.model import Pretrained
from policyhead._train.update import Learner

_WEIGHTS, _OPTIMIZER, _SCALER = "weights.safetensors", "optimizer.safetensors", "scaler.json"


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def _read_into(tensors: dict[str, Tensor], path: Path) -> None:
    with safe_open(path, "pt") as file:
        if unmatched := tensors.keys() ^ set(file.keys()):
            raise ValueError(f"only one of the model and {path.name} has {min(unmatched)}")
        for name, tensor in tensors.items():
            if (saved := file.get_tensor(name)).shape != tensor.shape:
                raise ValueError(f"{name} has another shape in {path.name}")
            tensor.copy_(saved)


class Checkpoints:
    def __init__(self, out: Folder, learner: Learner, source: Pretrained) -> None:
        self.out, self.learner, self.source = out, learner, source
        self.reference = learner.reference
        self.ranks, self.accelerator = learner.ranks, learner.ranks.accelerator
        self.is_replicated = self.ranks.layout == REPLICATED
        shard = f"-{self.ranks.rank}" if self.ranks.shards_weights else ""
        self.reference_file = f"reference{shard}.safetensors"

    def _optimized(self) -> list[str]:
        """The names of the optimizer's parameters, in its order."""
        model = self.ranks.unwrapped(self.learner.model)
        names = {weight: name for name, weight in model.named_parameters()}
        return [names[p] for group in self.learner.optimizer.param_groups for p in group["params"]]

    def save(self, progress: Progress) -> None:
        path, config = self.out.checkpoint(progress.step), self.learner.config
        draft = folder.partial(path)

        def guarded(work: Callable[[], Any]) -> Callable[[], Any]:
            return folder.writing(path)(work)

        def finish() -> None:
            progress.write(draft, config)
            folder.publish(path)
            for old in self.out.own_checkpoints()[: -config.keep_checkpoints]:
                folder.remove(old)

        self.ranks.on_first(guarded(draft.mkdir))
        self.ranks.on_all(guarded(lambda: self._write_state(draft)))
        self.ranks.on_first(guarded(finish))

    def _write_state(self, draft: Path) -> None:
        is_first = self.ranks.rank == 0
        weights = self.ranks.shards(self.learner.model)
        if not self.is_replicated:
            self.accelerator.save_state(str(draft))
        elif is_first:
            _write(weights, draft / _WEIGHTS)
            names, state = self._optimized(), self.learner.optimizer.state_dict()["state"]
            moments = {f"{names[i]}.{key}": x for i in state for key, x in state[i].items()}
            _write(moments, draft / _OPTIMIZER)
            if self.accelerator.scaler is not None:
                (draft / _SCALER).write_text(json.dumps(self.accelerator.scaler.state_dict()))
        if self.reference and (is_first or self.ranks.shards_weights):
            _write(self.reference.weights, draft / self.reference_file)

    def restore(self, path: Path, progress: Progress) -> None:
        def work() -> None:
            try:
                self._read_state(path)
            except Exception as error:  # each reader has its own
                fault = f"it is damaged, or another model's ({reason(error)})"
                raise self.out.damaged(path, fault) from error

        self.ranks.on_first(lambda: self.out.verify(path, progress))
        self.ranks.on_all(work)

    def _read_state(self, path: Path) -> None:
        weights = self.ranks.shards(self.learner.model)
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

    def export(self, path: Path) -> None:
        """Saves the model in Hugging Face's format, for `from_pretrained`."""
        ranks, wrapped = self.ranks, self.learner.model
        model = ranks.unwrapped(wrapped)
        ranks.shards(wrapped)  # drops whole weights that sampling has left gathered
        gathered = self.accelerator.get_state_dict(wrapped) if ranks.shards_weights else None
        if gathered and ranks.is_fsdp:  # it gathers a tied weight once under each of its names
            names = dict(model.named_parameters(remove_duplicate=False)).keys()
            for name in names - dict(model.named_parameters()).keys():
                gathered.pop(name, None)

        def write() -> None:
            with folder.writing(path):
                self.source.save(model, folder.partial(path), gathered)
                folder.publish(path)

        ranks.on_first(write)


def open_repository(name: str) -> str:
    """Before training, so that a missing login costs no work. Returns the repository's id."""
    try:
        api = huggingface_hub.HfApi()
        repository = api.create_repo(name, private=True, exist_ok=True).repo_id
        is_private = api.repo_info(repository).private
    except Exception as error:
        raise TrainError(f"push_to_hub: cannot create {name}: {reason(error)}") from error
    if not is_private:
        raise TrainError(f"push_to_hub: {repository} is public; make it private, or name another")
    return repository


def _without_local_path(adapter: Path, model: str, copy: Path) -> Path:
    """PEFT writes down where the base model was loaded from. Only that folder's name may leave."""
    shutil.copytree(adapter, copy)
    for file in (*copy.glob("*config.json"), *copy.glob("*.md")):
        text = file.read_text("utf-8")
        for spelling in json.dumps(model)[1:-1], model:
            text = text.replace(spelling, json.dumps(Path(model).name)[1:-1])
        file.write_text(text, "utf-8")
    return copy


def upload(path: Path, repository: str, model: str) -> None:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sent = path
            if (path / "adapter_config.json").exists() and Path(model).is_absolute():
                sent = _without_local_path(path, model, Path(scratch, "adapter"))
            huggingface_hub.HfApi().upload_folder(repo_id=repository, folder_path=sent)
    except Exception as error:
        raise TrainError(
            f"the model is in {path}, but its upload failed ({reason(error)}); --resume retries"
        ) from error
