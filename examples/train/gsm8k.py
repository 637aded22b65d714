"""Two rewards for GSM8K, whose `answer` column ends in a line such as `#### 1,234`."""

import re

NUMBER = r"-?\d[\d,]*(?:\.\d+)?"


def last_number(text):
    numbers = re.findall(NUMBER, text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def correct(completion_texts, answer):
    pairs = zip(completion_texts, answer, strict=True)
    return [last_number(text) == last_number(gold) for text, gold in pairs]


def marks_its_answer(completion_texts):
    return [bool(re.search(rf"####\s*{NUMBER}\s*$", text)) for text in completion_texts]
