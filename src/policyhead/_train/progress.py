"""`checkpoint.json`: how far a checkpoint's run had come, and what it can be resumed with."""

from dataclasses import dataclass
from pathlib import Path

from policyhead._train import saved
from policyhead._train.config import Config
from policyhead._train.errors import TrainError, note

_FILE = "checkpoint.json"
# What a checkpoint's tensors mean depends on these.
_FIXED = ("model", "lora_rank", "lora_alpha", "lora_modules")
# A sharded optimizer's state brings its own copies of these back.
_FIXED_IF_SHARDED = ("weight_decay", "decay_biases_and_norms", "fused_adamw", "dtype")
REPLICATED = "replicated"


@dataclass
class Progress:
    """No random state is needed: every draw follows from the seed and the step."""

    step: int = 0
    prompts_seen: int = 0
    layout: str = REPLICATED

    def write(self, checkpoint: Path, config: Config) -> None:
        (checkpoint / _FILE).write_text(saved.text(config, **vars(self)), "utf-8")

    @classmethod
    def read(cls, checkpoint: Path, config: Config) -> "Progress":
        """Raises unless `config` can go on from there."""
        content = saved.read(checkpoint / _FILE, *vars(cls()), "settings")
        before, progress = content.pop("settings"), cls(**content)
        if progress.step > config.steps:
            raise TrainError(f"steps is {config.steps}, but {checkpoint} is past that")
        fixed = _FIXED + (_FIXED_IF_SHARDED if progress.layout != REPLICATED else ())
        changes = []
        for name, now in saved.settings_of(config).items():
            if (then := before.get(name, now)) == now:
                continue
            moved = name == "model" and Path(then).is_absolute() and not Path(then).exists()
            if name in fixed and not moved:
                raise TrainError(f"{checkpoint} has {name} = {then}, so it cannot go on with {now}")
            changes.append(f"{name} from {then} to {now}")
        if changes:
            note(f"changed since {checkpoint}: {'; '.join(changes)}")
        return progress
