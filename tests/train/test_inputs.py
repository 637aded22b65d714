"""Prompts files as people save them, and reward functions as people write them."""

import json
import math
import re
import sys

import pytest
import torch

from policyhead._train import prompts
from policyhead._train.rewards import Reward
from policyhead._train.sums import TASK
from policyhead.train import TrainError

TRUTH = [("Add 1, 2; é", "3"), ('Say "hi"\nnow', "007")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in TRUTH]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Add 1, 2; é",3\n"Say ""hi""\nnow",007\n'
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def delimited(delimiter):
    return CSV.replace("t,", "t" + delimiter).replace('",', '"' + delimiter)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return prompts.read(tmp_path / name)


def columns_seen(found):
    seen = []
    reward = Reward(lambda **given: seen.append(given) or [0] * len(found))
    reward(found, *[[None] * len(found)] * 3)
    return seen[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", JSONL),
        ("p.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("p.jsonl", JSONL.replace("}\n", "},\n\ufeff")),
        ("p.jsonl", JSONL.encode("utf-16")),
        ("p.jsonl", JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"', 1)),
        ("p.jsonl", json.dumps(ROWS)),
        ("p.txt", JSONL),
        ("p.csv", f"```csv\n{CSV}```\n"),
        ("p.json", JSONL),
        ("p.JSON", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps({"version": 1, "data": ROWS})),
        ("p.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("p.json", json.dumps({k: {i: row[k] for i, row in enumerate(ROWS)} for k in ROWS[0]})),
        ("p.csv", CSV),
        ("p.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("p.csv", CSV.replace("\n", "\r")),
        ("p.csv", CSV.encode("cp1252")),
        ("p.csv", delimited(";")),
        ("p.csv", "sep=;\n" + delimited(";")),
        ("p.csv", delimited(", ")),
        ("p.tsv", delimited("\t").encode("utf-16")),
        ("p.csv", CSV.replace("prompt,answer", " Prompt,ANSWER ")),
        ("p.csv", "My prompts,\n\n" + CSV.replace("3\n", "3\n\n,\n \n") + ",\n"),
        ("p.csv", "Prompts\n\n" + CSV),
        ("p.csv", "Prompts,\n" + CSV),
        ("p.csv", CSV.replace("3\n", "3,,\nprompt,answer\n")),
        ("p.csv", ',prompt,answer\n0,"Add 1, 2; é",3\n1,"Say ""hi""\nnow",007\n'),
    ],
)
def test_each_way_of_saving_gives_the_same_rows(name, content, tmp_path):
    seen = columns_seen(read(tmp_path, name, content))
    assert list(zip(seen["prompts"], seen["answer"], strict=True)) == TRUTH


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.csv", "prompt\nAdd 1, 2; 3\n\n42\n", ["Add 1, 2; 3", "42"]),
        ("p.csv", "prompt\n" + "x" * 200_000, ["x" * 200_000]),
        ("p.csv", 'prompt\n"' + json.dumps(CHAT).replace('"', '""') + '"\n', [CHAT]),
        ("p.csv", f'messages,n\n"{CHAT}",1\n', [CHAT]),
        ("p.jsonl", json.dumps({"prompt": "a\u2028b "}, ensure_ascii=False), ["a\u2028b "]),
        ("p.jsonl", json.dumps({"messages": CHAT, "tags": ["x", "y"]}), [CHAT]),
        ("p.jsonl", json.dumps({"prompt": "one", "tests": ["x", "y"]}), ["one"]),
        ("p.jsonl", json.dumps(CHAT), [CHAT]),
        ("p.jsonl", json.dumps({"prompt": json.dumps(CHAT)}), [CHAT]),
        ("p.json", json.dumps(["one", "two", CHAT]), ["one", "two", CHAT]),
        ("p.json", json.dumps({"prompts": ["one", "two"]}), ["one", "two"]),
    ],
    ids=range(11),
)
def test_text_and_messages(name, content, expected, tmp_path):
    assert [prompt.content for prompt in read(tmp_path, name, content)] == expected


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    named = [{"role": "user", "content": "Yo", "name": "Al"}]
    rows = [{"Prompt": CHAT, "n": 1}, {"Prompt": None, "n": None}, {"Prompt": named, "n": None}]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    found = prompts.read(tmp_path / "p.parquet")
    assert [(p.content, p.columns) for p in found] == [(CHAT, {"n": 1}), (named, {"n": None})]
    assert found[1].where.endswith("p.parquet, row 3")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", JSONL + '\n{"prompt": "x"\n' + JSONL, "line 4: not JSON"),
        ("p.jsonl", JSONL + '{"prompt": "x\n"}\n', "line 3: not JSON"),
        ("p.jsonl", JSONL + '{"question": "x"}', "line 3: no column is called prompt"),
        ("p.jsonl", JSONL + '{"prompt": " ", "answer": 1}', "line 3: the prompt is empty"),
        ("p.jsonl", JSONL + '{"prompt": 5}', "line 3: a prompt is text or a list"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' occurs twice"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: two columns are called prompt"),
        ("p.jsonl", JSONL + '{"prompt": [{"role": "user"}]}', "line 3: a message needs"),
        ("p.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "line 1: .*assistant"),
        ("p.jsonl", b'\n{"prompt": "' + "привет".encode("cp1251") + b'"}', "line 2: not UTF-8"),
        ("p.json", '[\n{"prompt": "a"},\n\n{"prompt": null, "n": 1}\n]', "line 4: .* empty"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": oops}\n]', "line 3: not JSON"),
        ("p.json", json.dumps(ROWS)[:-1], "line 1: not JSON"),
        ("p.json", '[[{"role": "user", "content": " "}]]', "line 1: the prompt is empty"),
        ("p.json", '[\n{"prompt": "a"},\n]', "not JSON: .*comma before"),
        ("p.jsonl", "# mine\n" + JSONL, "line 1: not JSON: remove the comment"),
        ("p.jsonl", JSONL + "{'prompt': 'a'}", "line 3: .* double quotation marks"),
        ("p.jsonl", '{"question": "a", "choices": ["b", "c"]}', "line 1: no column is called"),
        ("p.json", "[]", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.csv", "prompt,answer\n", "holds no prompts"),
        ("p.csv", CSV + "a, b,3\n", "line 5: 3 cells, but the header has 2"),
        ("p.csv", CSV + "a\n", "line 5: 1 cells"),
        ("p.csv", CSV + ",3\n", "line 5: the prompt is empty"),
        ("p.csv", CSV + '"open,3\nb,4\n', "line 5: a quotation mark"),
        ("p.csv", "question,answer\na,b\n", "column called prompt; it starts 'question,answer'"),
        ("p.csv", "prompt,a,A\nx,1,2\n", "line 1: two columns are called a"),
        ("p.xlsx", b"PK\x03\x04", "workbook"),
    ],
)
def test_a_bad_row_is_named(name, content, message, tmp_path):
    with pytest.raises(TrainError, match=re.escape(name) + ".*" + message):
        read(tmp_path, name, content)


def test_every_turn_through_the_prompts_has_each_once_in_a_new_order():
    taken = [i for start in range(0, 60, 6) for i in prompts.order(20, 0, start, 6)]
    turns = [taken[:20], taken[20:40], taken[40:], prompts.order(20, 1, 0, 20)]
    assert all(sorted(turn) == list(range(20)) for turn in turns)
    assert len(set(map(tuple, turns))) == 4


PAIR = prompts.read([{"prompt": "one", "Ground Truth": [1]}, {"prompt": CHAT, "level": 2}])


def score(function):
    reward = Reward(function)
    reward.check(PAIR[0])
    return reward(PAIR, ["x", "y"], [[5, 0], [6]], [False, True])


def test_a_reward_gets_what_trl_would_pass_and_cannot_spoil_the_prompts():
    def function(prompts, completions, ground_truth, *, unused=7, **others):
        assert prompts == ["one", CHAT]
        assert completions == ["x", [{"role": "assistant", "content": "y"}]]
        assert (ground_truth, unused) == ([[1], None], 7)
        assert others == {
            "completion_ids": [[5, 0], [6]],
            "truncated": [False, True],
            "Ground Truth": [[1], None],
            "level": [None, 2],
        }
        prompts[1].clear()
        ground_truth[0].clear()
        return [1, 2]

    assert score(function) == score(function) == [1.0, 2.0]


async def later(completions):
    return [1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda: (True, False),
        lambda: torch.tensor([1, 0]),
        lambda: [torch.tensor(1.0), torch.tensor(False)],
        lambda: (x for x in (1, 0)),
        later,
    ],
)
def test_rewards_may_come_in_any_sequence(function):
    assert score(function) == [1.0, 0.0]


def test_none_means_no_reward():
    assert list(map(math.isnan, score(lambda: [None, 1]))) == [True, False]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: [1], "returned 1 values for 2 completions"),
        (lambda: 1.0, "returned 1.0 for 2 completions"),
        (lambda: None, "returned None for 2 completions"),
        (lambda: {0: 1, 1: 1}, "must return a list"),
        (lambda: [1, "2"], r"returned '2' for the prompt at prompts\[1\]"),
        (lambda: [math.inf, 1], "finite"),
        (lambda: torch.ones(2, 1), r"returned \[1.0\]"),
        (lambda: 1 / 0, r"raised ZeroDivisionError at .*test_inputs.py, line \d+: division"),
        (lambda answer: [1, 1], "needs answer, which is not a column .* Ground Truth, level"),
        (lambda completions, /: [1, 1], "by keyword"),
    ],
)
def test_a_bad_reward_gets_one_line(function, message):
    with pytest.raises(TrainError, match=message) as caught:
        score(function)
    assert "\n" not in str(caught.value)


def test_a_reward_file_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "reward_neighbour.py").write_text("ONE = 1")
    code = "import json\r\nfrom reward_neighbour import ONE\r\ndef f(): return json.loads('[1, 0]')"
    (tmp_path / "json.py").write_bytes(code.encode("utf-8-sig"))
    assert score(f"{tmp_path}/json.py:f") == [1.0, 0.0]


@pytest.mark.parametrize(
    ("code", "spec", "message"),
    [
        ("", "r.py", "must look like FILE.py:NAME"),
        ("", "missing.py:f", "there is no file"),
        ("def score(): ...", "r.py:scores", r"defines no scores \(did you mean score\?\)"),
        ("f = 3", "r.py:f", "is not a function"),
        ("\ndef f(:", "r.py:f", "SyntaxError.*line 2"),
        ("\nimport not_installed_anywhere", "r.py:f", "ModuleNotFoundError at .*r.py, line 2"),
    ],
)
def test_a_bad_reward_file(code, spec, message, tmp_path):
    (tmp_path / "r.py").write_text(code)
    with pytest.raises(TrainError, match=message):
        Reward(f"{tmp_path}/{spec}")


def test_the_built_in_task():
    training, held_out = (prompts.read(TASK[name]) for name in ("prompts", "eval_prompts"))
    sums = {p.content[1]["content"]: p.columns["answer"] for p in training + held_out}
    assert len(training + held_out) == 81
    assert sums == {f"What is {a} + {b}?": a + b for a in range(1, 10) for b in range(1, 10)}
    texts = ["1 + 1 = 2.", "12", "2, or 3", "2", "2", "two"]
    ids = [[0] * length for length in (12, 2, 5, 12, 13, 2)]
    truncated = [False, False, False, True, False, False]
    assert Reward(TASK["reward"])(training[:1] * 6, texts, ids, truncated) == [1, 0, 0, 0, 0, 0]
