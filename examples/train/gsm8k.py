"""Two rewards for GSM8K, whose `answer` column ends in a line such as `#### 1,234`."""

import re

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def last_number(text):
    numbers = re.findall(NUMBER, text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def correct(completions, answer):
    """A question goes to a chat model as a message, so each completion is a list of one."""
    pairs = zip(completions, answer, strict=True)
    return [last_number(reply[0]["content"]) == last_number(gold) for reply, gold in pairs]


def marks_its_answer(completions):
    return [bool(re.search(rf"####\s*{NUMBER}\s*$", reply[0]["content"])) for reply in completions]
