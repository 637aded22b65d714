"""A reward for `policyhead train`: name the capital, and little else."""


def short_and_right(completions, capital, **kwargs):
    """`capital` is a column of the prompts file. Each argument has one entry per completion."""
    rewards = []
    for messages, city in zip(completions, capital, strict=True):
        reply = messages[0]["content"]  # for a text prompt, the completion is the text itself
        is_right = city.lower() in reply.lower()
        rewards.append(len(city) / len(reply) if is_right else 0.0)
    return rewards
