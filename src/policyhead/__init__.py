"""Rollouts to log-probabilities, policy losses and gradients, with each token computed once."""

from policyhead import _released, advantages, objectives, testing  # noqa: F401
from policyhead._head.api import linear_divergence, linear_logprobs, linear_top_k, token_logprobs
from policyhead._head.records import Compute, Head, LogProbs, Teacher
from policyhead._loss.batch import Batch
from policyhead._loss.losses import LossOutput, linear_policy_loss, policy_loss
from policyhead._loss.metrics import Metrics
from policyhead._loss.objective import Objective, Terms, Tokens
from policyhead._loss.ratio_clip import ratio_clip_aggregate
from policyhead._loss.weights import loss_weights
from policyhead._packing.plan import Packing
from policyhead._sample.api import sample
from policyhead._update.api import forward_backward, score
from policyhead._update.plan import Work
from policyhead._update.rollouts import Rollouts
from policyhead._update.step import StepOutput
from policyhead.integrations._patch import patch, unpatch

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Compute",
    "Head",
    "LogProbs",
    "LossOutput",
    "Metrics",
    "Objective",
    "Packing",
    "Rollouts",
    "StepOutput",
    "Teacher",
    "Terms",
    "Tokens",
    "Work",
    "advantages",
    "forward_backward",
    "linear_divergence",
    "linear_logprobs",
    "linear_policy_loss",
    "linear_top_k",
    "loss_weights",
    "objectives",
    "patch",
    "policy_loss",
    "ratio_clip_aggregate",
    "sample",
    "score",
    "testing",
    "token_logprobs",
    "unpatch",
]
