"""Converts two public files of real rollouts for `python -m benchmarks --rollouts`.

Both are under the MIT licence, and you download them yourself from GitHub:

gsm8k: grade_school_math/data/example_model_solutions.jsonl in openai/grade-school-math, by OpenAI.
    The four systems' solutions to a question are a group, and a correct one earns 1.
tau-trajectories, tau-turns: historical_trajectories/gpt-4o-airline.json in
    sierra-research/tau-bench, by Sierra. A task's four trials are a group. A trajectory is one
    rollout, scored from the agent's first turn on, or else each turn of the agent is a rollout.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import policyhead as ph
from policyhead._train.errors import reason

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, TASKS = 64, 6  # the first so many are about one step's worth
_SYSTEMS = "6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification"

Chat = list[dict[str, str]]
Row = dict[str, Any]


def _split(tokenizer: Any, chat: Chat, turn: int) -> Row:
    """The messages before `turn` are the prompt, and the others the completion."""
    prompt = tokenizer.apply_chat_template(chat[:turn], tokenize=False, add_generation_prompt=True)
    completion = tokenizer.apply_chat_template(chat, tokenize=False).removeprefix(prompt)
    # A sampler stops at the end token, before the newline that the template puts after it.
    texts = {"prompt_ids": prompt, "completion_ids": completion.removesuffix("\n")}
    return {key: tokenizer.encode(text, add_special_tokens=False) for key, text in texts.items()}


def gsm8k(text: str, tokenizer: Any) -> Iterator[Row]:
    for group, line in enumerate(text.strip().split("\n")[:QUESTIONS]):
        problem = json.loads(line)
        for answer in (problem[system] for system in _SYSTEMS):
            chat = [
                {"role": "user", "content": problem["question"]},
                {"role": "assistant", "content": answer["solution"]},
            ]
            yield _split(tokenizer, chat, 1) | {"group": group, "reward": int(answer["is_correct"])}


def _message(message: Row) -> dict[str, str]:
    """SmolLM2's template drops tool calls, so they are written into the text."""
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
    parts = filter(None, [message["content"], *calls])
    return {"role": message["role"], "content": "\n".join(parts)}


def _trials(text: str) -> Iterator[tuple[Chat, list[int], float]]:
    """Each trial's messages, the places of the agent's among them, and its advantage."""
    trials = sorted(
        (x for x in json.loads(text) if x["task_id"] < TASKS), key=lambda x: x["task_id"]
    )
    # Taken over trials, since over turns a long trial would weigh more in its group's mean.
    advantages = ph.advantages.group_relative(
        [x["reward"] for x in trials], [x["task_id"] for x in trials]
    )
    for trial, advantage in zip(trials, advantages.tolist(), strict=True):
        chat = [_message(x) for x in trial["traj"]]
        yield chat, [i for i, x in enumerate(chat) if x["role"] == "assistant"], advantage


def tau_trajectories(text: str, tokenizer: Any) -> Iterator[Row]:
    for chat, turns, advantage in _trials(text):
        yield _split(tokenizer, chat, turns[0]) | {"advantage": advantage}


def tau_turns(text: str, tokenizer: Any) -> Iterator[Row]:
    for chat, turns, advantage in _trials(text):
        for turn in turns:
            yield _split(tokenizer, chat[: turn + 1], turn) | {"advantage": advantage}


KINDS = {"gsm8k": gsm8k, "tau-trajectories": tau_trajectories, "tau-turns": tau_turns}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.public_rollouts",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("source", type=Path, help="the file that you downloaded")
    parser.add_argument("out", type=Path, help="the file of token ids to write")
    options = parser.parse_args(arguments)
    import transformers

    try:
        text = options.source.read_text("utf-8-sig")
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=1 << 30)
        rows = list(KINDS[options.kind](text, tokenizer))
        options.out.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    except OSError as error:
        parser.error(reason(error))
    except (ValueError, LookupError, TypeError) as error:
        fault = f"{type(error).__name__}: {reason(error)}"
        parser.error(f"{options.source} is not the file that {options.kind} needs ({fault})")
    print(f"Wrote {len(rows):,} rollouts to {options.out}")


if __name__ == "__main__":
    main()
