"""Everything that can be read and checked before transformers is even imported."""

from dataclasses import dataclass
from pathlib import Path

from policyhead import Objective
from policyhead._train import objective, prompts
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, note, require
from policyhead._train.folder import Folder
from policyhead._train.progress import Progress
from policyhead._train.prompts import Prompt
from policyhead._train.rewards import Reward


@dataclass(frozen=True)
class Inputs:
    config: Config
    out: Folder
    prompts: list[Prompt]
    eval_prompts: list[Prompt]
    reward: Reward
    objective: Objective
    checkpoint: Path | None
    progress: Progress

    def check_folder_again(self) -> None:
        """Once it is locked: until then, another run may have been writing to it."""
        self.out.check(self.config)
        if self.config.resume and self.out.newest() != self.checkpoint:
            raise TrainError(f"another run has just saved to {self.out.path}; try again")


def read(config: Config) -> Inputs:
    out = Folder(config.output_dir)
    out.check(config)
    training = prompts.read(config.prompts)
    held_out = (
        [] if config.eval_prompts is None else prompts.read(config.eval_prompts, "eval_prompts")
    )
    require("accelerate", "matplotlib", "tqdm", "transformers", *["peft"] * bool(config.lora_rank))
    require(*config.log_with, in_extra=False)
    reward = Reward(config.reward)
    for prompt in (training[0], *held_out[:1]):
        reward.check(prompt)
    checkpoint = out.newest() if config.resume else None
    if config.resume and checkpoint is None:
        note(f"{out.path} has no checkpoint, so the run starts from step 0")
    progress = Progress.read(checkpoint, config) if checkpoint else Progress()
    loss = objective.build(config)
    return Inputs(config, out, training, held_out, reward, loss, checkpoint, progress)
