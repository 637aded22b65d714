"""An agent that reasons, calls a calculator and answers, under Qwen3's chat template.

That template leaves the reasoning of earlier turns out of the history. So no one sequence holds all
that the model wrote as the model saw it, and each turn must be trained after the prompt that it
really had. `episodes` makes those rollouts count as one sequence.

Run it with `python examples/agent.py`. It needs transformers, and TRL for its copy of the template,
which suits any model with ChatML's tokens.
"""

import dataclasses
import random
import re

import torch
from own_loop import set_up
from trl.chat_template_utils import qwen3_chat_template

import policyhead as ph

GROUP_SIZE, REASONING, LONGEST_REPLY = 12, 8, 16
SYSTEM = "You have a calculator. To use it, reply with an expression such as 2 * 3."


def calculator(reply):
    """The value of the first product in the reply, or None if the reply is no call."""
    call = re.search(r"(\d+) *\* *(\d+)", reply)
    return call and int(call[1]) * int(call[2])


def take_turns(model, tokenizer, chats):
    """Adds a turn to each of these chats, which are keyed by episode. Returns what was sampled.

    The reasoning is closed after a fixed number of tokens, so it and the reply are a rollout each.
    The second continues the first, and the update runs their common tokens once.
    """

    def encoded(text):
        return tokenizer.encode(text, add_special_tokens=False)

    def sampled(prompts, **options):
        rollouts = ph.sample(model, prompts, **options)
        return dataclasses.replace(rollouts, episodes=list(chats), groups=None)

    texts = tokenizer.apply_chat_template(
        list(chats.values()), chat_template=qwen3_chat_template, add_generation_prompt=True,
        tokenize=False,
    )  # fmt: skip
    prompts = [encoded(text + "<think>\n") for text in texts]
    thoughts = sampled(prompts, max_new_tokens=REASONING)
    pairs = zip(prompts, thoughts.completion_ids, strict=True)
    prompts = [prompt + thought + encoded("\n</think>\n\n") for prompt, thought in pairs]
    replies = sampled(prompts, max_new_tokens=LONGEST_REPLY)
    for chat, *written in zip(
        chats.values(), thoughts.completion_ids, replies.completion_ids, strict=True
    ):
        thought, reply = tokenizer.batch_decode(written, skip_special_tokens=True)
        chat.append({"role": "assistant", "reasoning_content": thought, "content": reply})
    return thoughts + replies


def play(model, tokenizer, a, b):
    """A group of episodes on one question: their rollouts, and each episode's reward."""
    question = {"role": "user", "content": f"What is {a} times {b}?"}
    chats = {i: [{"role": "system", "content": SYSTEM}, question] for i in range(GROUP_SIZE)}
    rollouts, rewards = take_turns(model, tokenizer, chats), torch.zeros(GROUP_SIZE)

    # Only the episodes that called the tool go on, so they have more rollouts than the others.
    going = {}
    for episode, chat in chats.items():
        if (result := calculator(chat[-1]["content"])) is not None:
            chat.append({"role": "tool", "content": str(result)})
            chat.append({"role": "user", "content": "So what is the answer?"})
            going[episode] = chat
            rewards[episode] += 0.25 + 0.25 * (result == a * b)
    if going:
        rollouts += take_turns(model, tokenizer, going)
    for episode, chat in going.items():
        rewards[episode] += 0.5 * (str(a * b) in re.findall(r"\d+", chat[-1]["content"]))
    return rollouts, rewards


def main():
    model, tokenizer, optimizer, steps = set_up(__doc__)
    numbers = random.Random(0)
    for step in range(steps):
        rollouts, rewards = play(model, tokenizer, *numbers.sample(range(12, 100), 2))

        # Rewards are compared between episodes. Each rollout then gets its episode's advantage.
        advantages = ph.advantages.group_relative(rewards, GROUP_SIZE)
        rollouts = dataclasses.replace(rollouts, advantages=advantages[list(rollouts.episodes)])
        work = ph.forward_backward(model, rollouts, ph.objectives.gspo()).work
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step + 1}: reward {rewards.mean():.2f}, {len(rollouts)} rollouts, "
            f"ran {work.run} of {work.given} tokens"
        )


if __name__ == "__main__":
    main()
