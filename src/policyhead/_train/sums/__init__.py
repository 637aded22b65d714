"""The built-in task: the 81 sums of two digits, about half of them held out.

It is files like a user's, so the trainer knows nothing of it. Saved runs hold these files' paths,
so they must stay where they are.
"""

from pathlib import Path
from typing import Any

from policyhead._train.sums.reward import MAX_TOKENS

_HERE = Path(__file__).resolve().parent
TASK = {
    "prompts": str(_HERE / "prompts.jsonl"),
    "eval_prompts": str(_HERE / "eval.jsonl"),
    "reward": f"{_HERE / 'reward.py'}:brief_and_right",
}
SETTINGS: dict[str, Any] = {
    "steps": 8,
    "max_completion_length": MAX_TOKENS,
    "learning_rate": 2e-5,
    "eval_on_start": True,
}
ABOUT = (
    f"Built-in task: 'What is a + b?'. A right answer that ends within {MAX_TOKENS} tokens gets a "
    "reward of 1.\nThe model mostly learns brevity, not arithmetic."
)
