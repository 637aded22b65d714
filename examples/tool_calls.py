"""Episodes of several turns with a tool, whose output is seen by the model but not trained on.

The tool counts the words of the model's last turn, and the reward is for brevity. Run it with
`python examples/tool_calls.py`. It needs transformers.
"""

import torch
from own_loop import LONGEST_COMPLETION, QUESTIONS, prompt_for, set_up

import policyhead as ph

GROUP_SIZE, TURNS = 8, 2


def word_counter(text):
    return f"That was {len(text.split())} words. Say it more briefly."


def episodes(model, tokenizer, prompt):
    """For each of a group, all that follows the prompt, and a mask of what the model wrote.

    The ids that were sampled are kept as they are. Decoding the history and encoding it again
    could give other ids, which the model never drew.
    """
    completions, masks = [[] for _ in range(GROUP_SIZE)], [[] for _ in range(GROUP_SIZE)]
    for turn in range(1, TURNS + 1):
        histories = [prompt + completion for completion in completions]
        drawn = ph.sample(model, histories, max_new_tokens=LONGEST_COMPLETION)
        for completion, mask, written in zip(completions, masks, drawn.completion_ids, strict=True):
            completion += written
            mask += [1] * len(written)
            if turn < TURNS:
                result = word_counter(tokenizer.decode(written, skip_special_tokens=True))
                reply = prompt_for(tokenizer, result)
                completion += reply
                mask += [0] * len(reply)
    return completions, masks


def main():
    model, tokenizer, optimizer, steps = set_up(__doc__)
    for step in range(steps):
        prompt = prompt_for(tokenizer, QUESTIONS[step % len(QUESTIONS)])
        completions, masks = episodes(model, tokenizer, prompt)
        rewards = torch.tensor([-float(sum(mask)) for mask in masks])

        # For a template that rewrites the history between turns, see agent.py.
        rollouts = ph.Rollouts(
            prompt_ids=[prompt] * GROUP_SIZE,
            completion_ids=completions,
            mask=masks,
            advantages=ph.advantages.group_relative(rewards, GROUP_SIZE),
        )
        work = ph.forward_backward(model, rollouts, ph.objectives.dapo()).work
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step + 1}: reward {rewards.mean():.2f}, ran {work.run} of {work.given} tokens"
        )


if __name__ == "__main__":
    main()
