"""Checks that a model keeps the sequences of a packed row apart."""

import torch

from policyhead._train import batches
from policyhead._train.errors import TrainError
from policyhead._train.sampling import Completion
from policyhead._train.update import Learner


def check(learner: Learner) -> None:
    """Recurrent layers and some attention code ignore the positions, and would leak in silence."""

    def after(neighbour: list[int]) -> torch.Tensor:
        pair = [Completion(ids[:1], ids[1:], [0.0] * 3, True) for ids in (neighbour, [1, 2, 3, 4])]
        samples = [batches.Sample(completion, 0.0, 0) for completion in pair]
        return learner.logp(batches.collate(samples, True, learner.devices.device))[0, 3:]

    # Rows of equal shape round alike, but for the experts of a mixture.
    rounding = 1e-4 if learner.devices.dtype == torch.float32 else 0.05
    gap = float((after([5, 6, 7, 8]) - after([8, 3, 5, 2])).abs().max())
    if max(learner.devices.gather(gap)) * learner.config.temperature > rounding:
        raise TrainError(
            f"{learner.config.model} lets the sequences of a packed row see each other; "
            "leave pack_length out"
        )
