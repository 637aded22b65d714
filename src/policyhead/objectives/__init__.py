"""Policy objectives, and modifiers that compose with any of them in any order."""

from policyhead.objectives._clipped import bnpo, dapo, dr_grpo, gmpo, grpo, gspo, luspo, sapo
from policyhead.objectives._corrections import (
    with_off_policy_mask,
    with_sampler_correction,
    with_top_entropy,
)
from policyhead.objectives._covariance import clip_cov, kl_cov
from policyhead.objectives._distill import distill, distill_top_k, with_teacher
from policyhead.objectives._penalties import with_entropy, with_kl
from policyhead.objectives._reinforce import (
    cispo,
    cross_entropy,
    dppo,
    dro,
    ipo,
    reinforce,
    score_centering,
    vespo,
)

__all__ = [
    "bnpo",
    "cispo",
    "clip_cov",
    "cross_entropy",
    "dapo",
    "distill",
    "distill_top_k",
    "dppo",
    "dr_grpo",
    "dro",
    "gmpo",
    "grpo",
    "gspo",
    "ipo",
    "kl_cov",
    "luspo",
    "reinforce",
    "sapo",
    "score_centering",
    "vespo",
    "with_entropy",
    "with_kl",
    "with_off_policy_mask",
    "with_sampler_correction",
    "with_teacher",
    "with_top_entropy",
]
