"""The trained model: to `final/` in Hugging Face's format, and to the Hub if asked."""

from pathlib import Path
from typing import Any

import huggingface_hub

from policyhead._train import atomic
from policyhead._train.errors import TrainError, one_line
from policyhead._train.update import Learner


def save(learner: Learner, tokenizer: Any, path: Path) -> None:
    devices = learner.devices
    model = devices.unwrapped(learner.model)
    devices.shards(learner.model)  # drops whole weights that sampling has left gathered
    gathered = devices.accelerator.get_state_dict(learner.model) if devices.shards_weights else None
    if gathered and devices.is_fsdp:  # it gathers a tied weight once under each of its names
        names = dict(model.named_parameters(remove_duplicate=False)).keys()
        for name in names - dict(model.named_parameters()).keys():
            gathered.pop(name, None)

    def write() -> None:
        with atomic.writing(path):
            model.save_pretrained(atomic.partial(path), state_dict=gathered)
            tokenizer.save_pretrained(atomic.partial(path))
            atomic.publish(path)

    devices.on_first(write)


def open_repository(name: str) -> str:
    """Before training, so that a missing login costs no work. Returns the repository's id."""
    try:
        return huggingface_hub.HfApi().create_repo(name, private=True, exist_ok=True).repo_id
    except Exception as error:
        raise TrainError(f"push_to_hub: cannot create {name}: {one_line(error)}") from error


def upload(path: Path, repository: str) -> None:
    try:
        huggingface_hub.HfApi().upload_folder(repo_id=repository, folder_path=path)
    except Exception as error:
        raise TrainError(
            f"the model is in {path}, but its upload failed ({one_line(error)}); --resume retries"
        ) from error
