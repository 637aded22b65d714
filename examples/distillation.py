"""On-policy distillation: a student with a fifth of its teacher's layers learns to follow it.

The student samples, and the loss is its exact KL from the teacher at every position. Run it with
`python examples/distillation.py --steps 30`. It needs transformers.
"""

import copy

import torch
from own_loop import LONGEST_COMPLETION, QUESTIONS, prompt_for, set_up

import policyhead as ph

GROUP_SIZE = 4


def smaller(teacher):
    """A copy that keeps the teacher's first layers and its last one."""
    student, layers = copy.deepcopy(teacher), teacher.config.num_hidden_layers
    student.config.num_hidden_layers = kept = max(1, layers // 5)
    del student.model.layers[kept - 1 : -1]
    student.model.layers[-1].self_attn.layer_idx = kept - 1  # its place in a cache
    return student


def main():
    teacher, tokenizer, optimizer, steps = set_up(__doc__, learning_rate=3e-4)
    student = smaller(teacher)
    optimizer = torch.optim.AdamW(student.parameters(), lr=optimizer.defaults["lr"])
    prompts = [prompt_for(tokenizer, question) for question in QUESTIONS]
    for step in range(steps):
        rollouts = ph.sample(student, prompts, n=GROUP_SIZE, max_new_tokens=LONGEST_COMPLETION)
        out = ph.forward_backward(student, rollouts, ph.objectives.distill(), teacher=teacher)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: KL {out.loss:.4f}, ran {out.work.run} of {out.work.given} tokens")


if __name__ == "__main__":
    main()
