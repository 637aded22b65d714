"""AdamW, and its learning rate at each update."""

import math
from collections.abc import Callable

import torch
import transformers
from torch import nn

from policyhead._train.config import Config
from policyhead._train.distributed import axes


def adamw(model: nn.Module, config: Config) -> torch.optim.AdamW:
    decays: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for weight in model.parameters():
        if weight.requires_grad:
            decays[axes(weight) > 1 or config.decay_biases_and_norms].append(weight)
    groups = [
        {"params": weights, "weight_decay": config.weight_decay * decay}
        for decay, weights in decays.items()
        if weights
    ]
    return torch.optim.AdamW(groups, lr=config.learning_rate, fused=config.fused_adamw or None)


def schedule(config: Config) -> Callable[[int], float]:
    """The learning rate as a function of the update's number, so it has no state to save."""
    per_step = config.epochs * config.mini_batches
    updates = config.steps * per_step
    warmup = config.warmup_steps * per_step or math.ceil(round(config.warmup_ratio * updates, 9))
    name: str = config.lr_schedule
    options = {}
    if name == "constant" or warmup >= updates:  # its plain "constant" ignores the warm-up
        name = "constant_with_warmup"
    if name == "polynomial":
        options = {"lr_end": 0.0, "power": 2.0}  # at its default power it is linear
    unit = torch.optim.SGD([torch.zeros(())], lr=1.0)
    (factor,) = transformers.get_scheduler(name, unit, warmup, updates, options).lr_lambdas
    return lambda update: config.learning_rate * factor(update)
