"""Policy objectives, and modifiers that compose with any of them in any order."""

from policyhead.objectives._clipped import dapo, grpo
from policyhead.objectives._penalties import with_kl

__all__ = ["dapo", "grpo", "with_kl"]
