"""Everything that can be read and checked before transformers is even imported."""

from dataclasses import dataclass
from pathlib import Path

from policyhead import Objective
from policyhead._train import prompts, settings, user_code
from policyhead._train.config import Config, objective_of
from policyhead._train.errors import TrainError, note, require
from policyhead._train.folder import Folder, Progress
from policyhead._train.prompts import Prompts
from policyhead._train.rewards import Rewards


@dataclass(frozen=True)
class Inputs:
    config: Config  # with whole paths
    out: Folder
    prompts: Prompts
    eval_prompts: Prompts | None
    rewards: Rewards
    objective: Objective
    checkpoint: Path | None
    progress: Progress

    def check_folder_again(self) -> None:
        """Call it once the folder is locked: until then, another run may have been writing."""
        self.out.check(self.config)
        if self.config.resume and self.out.newest() != self.checkpoint:
            raise TrainError(f"another run has just saved to {self.out.path}; try again")


def read(given: Config) -> Inputs:
    packages = ("accelerate", "matplotlib", "tqdm", "transformers")
    require(*packages, *["peft"] * bool(given.lora_rank))
    require(*given.log_with, *["bitsandbytes"] * given.load_in_4bit, extra=None)
    config = settings.with_whole_paths(given)  # before any of the user's code has run
    out = Folder(config.output_dir)
    out.check(config)
    training, held_out = prompts.read(given)  # so that messages name files as the user did
    load = user_code.Loader()
    rewards = Rewards(config, load)
    for source in filter(None, (training, held_out)):
        rewards.check(source)
    checkpoint = out.newest() if config.resume else None
    if config.resume and checkpoint is None:
        note(f"{out.path} has no checkpoint, so the run starts from step 0")
    progress = out.progress(checkpoint, config) if checkpoint else Progress(frozen_towers=True)
    if progress.prompts_digest not in ("", training.digest):
        note(
            f"the rows of {training.name} have changed since {checkpoint}, so some prompts may "
            "come again and others be left out"
        )
    objective = objective_of(config, load)
    return Inputs(config, out, training, held_out, rewards, objective, checkpoint, progress)
