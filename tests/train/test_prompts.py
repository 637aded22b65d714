"""Prompts as people save them, as public datasets lay them out, and as tokens."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest

from policyhead._train import files, prompts, tables
from policyhead._train.encoder import Encoder
from policyhead._train.order import row_at
from policyhead._train.rows import Source
from policyhead.train import Config, TrainError
from tests.support import training

datasets = pytest.importorskip("datasets")
arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
model = training.model

TRUTH = [("Add 1, 2; é", "3"), ('Say "hi"\nnow', "007")]
ROWS = [{"prompt": prompt, "answer": answer} for prompt, answer in TRUTH]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Add 1, 2; é",3\n"Say ""hi""\nnow",007\n'
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


def delimited(delimiter):
    return CSV.replace("t,", "t" + delimiter).replace('",', '"' + delimiter)


def config(source, **settings):
    return Config(prompts=source, reward="r.py:f", **settings)


def prompts_of(source, **settings):
    found, _ = prompts.read(config(source, **settings))
    return [found[i] for i in range(len(found))]


def read(tmp_path, name, content, **settings):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return prompts_of(tmp_path / name, **settings)


def pairs(found):
    return [(x.content, {k.lower(): v for k, v in x.columns.items()}["answer"]) for x in found]


def as_arrow(writer):
    table, file = arrow.Table.from_pylist(ROWS), io.BytesIO()
    with writer(file, table.schema) as opened:
        opened.write_table(table)
    return file.getvalue()


def if_short(value):
    return value if isinstance(value, str) and len(value) < 50 else ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", JSONL),
        ("p.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("p.jsonl", JSONL.replace("}\n", "},\n\ufeff")),
        ("p.jsonl", JSONL.encode("utf-16")),
        ("p.jsonl", JSONL.encode("utf-16-le")),
        ("p.jsonl", ("\ufeff" + JSONL).encode("utf-16-be")),
        ("p.jsonl", JSONL.encode("utf-32")),
        ("p [1].jsonl", JSONL),
        ("p.jsonl.gz", gzip.compress(JSONL.encode())),
        ("p.jsonl.XZ", lzma.compress(JSONL.encode())),
        ("p.parquet.gzip", as_arrow(parquet.ParquetWriter)),  # as pandas names a plain one
        ("p.parquet.gz", gzip.compress(as_arrow(parquet.ParquetWriter))),
        ("p.jsonl", json.dumps(ROWS, indent=2)),
        ("p.jsonl", JSONL + '{"prompt": NaN, "about": {"source": ""}}'),
        ("p.csv.zst", arrow.compress(CSV.encode(), "zstd", asbytes=True)),
        ("p.csv.bz2", bz2.compress(CSV.encode())),
        ("p.arrow", as_arrow(arrow.ipc.new_stream)),
        ("p.feather", as_arrow(arrow.ipc.new_file)),
        ("p.pq", as_arrow(parquet.ParquetWriter)),
        ("p.csv", CSV.replace("prompt", "Question")),
        ("p.jsonl", JSONL.replace('"prompt"', '"Prompt"').replace('"answer"', '"ANSWER"', 1)),
        ("p.jsonl", json.dumps(ROWS)),
        ("p.txt", JSONL),
        ("p.json", JSONL),
        ("p.JSON", json.dumps(ROWS, indent=2)),
        ("p.json", json.dumps({"version": 1, "data": ROWS})),
        ("p.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]})),
        ("p.json", json.dumps({k: {i: row[k] for i, row in enumerate(ROWS)} for k in ROWS[0]})),
        ("p.csv", CSV),
        ("p.csv", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("p.csv", CSV.replace("\n", "\r")),
        ("p.csv", delimited(";")),
        ("p.csv", "sep=;\n" + delimited(";")),
        ("p.csv", delimited(", ")),
        ("p.tsv", delimited("\t").encode("utf-16")),
        ("p.csv", CSV.replace("prompt,answer", " Prompt,ANSWER ")),
        ("p.csv", "My prompts,\n\n" + CSV.replace("3\n", "3\n\n,\n \n") + ",\n"),
        ("p.csv", "Set 3\nby Al\n" + CSV),
        ("p.csv", "Topic,Sums\nAuthor,Al\n\n" + CSV),
        ("p.json", json.dumps({"instruction": "Answer these.", "data": ROWS})),
        ("p.csv", CSV.replace("3\n", "3,,\nprompt,answer\n")),
        ("p.csv", ',prompt,answer\n0,"Add 1, 2; é",3\n1,"Say ""hi""\nnow",007\n'),
    ],
    ids=if_short,
)
def test_each_way_of_saving_gives_the_same_rows(name, content, tmp_path):
    assert pairs(read(tmp_path, name, content)) == TRUTH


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
        ("p.csv", "prompt,source\nWhat is 2+2?,messages\nA city,web", ["What is 2+2?", "A city"]),
        ("p.csv", 'prompt\n"Ask, question, reply"\nb', ["Ask, question, reply", "b"]),
        ("p.csv", "Mine\n\nprompt\na\nb", ["a", "b"]),
        ("p.csv", 'problem,n\n"a\n\nprompt,b",1\nc,2', ["a\n\nprompt,b", "c"]),
        ("p.jsonl", json.dumps({"prompt": '[{"from": "A"}] Why?'}), ['[{"from": "A"}] Why?']),
        ("p.csv", "question,kind\na,prompt\nb,web", ["a", "b"]),
        ("p.jsonl", json.dumps({"prompt": None, "messages": CHAT}), [CHAT]),
        ("p.jsonl", json.dumps({"question": "a", "choices": ["b", "c"]}), ["a"]),
        ("p.jsonl", json.dumps({"question": "a", "prompt": "b"}), ["b"]),
    ],
    ids=if_short,
)
def test_text_and_messages(name, content, expected, tmp_path):
    assert [prompt.content for prompt in read(tmp_path, name, content)] == expected


def test_parquet(tmp_path):
    named = [{"role": "user", "content": "Yo", "name": "Al"}]
    rows = [{"Prompt": CHAT, "n": 1}, {"Prompt": None, "n": None}, {"Prompt": named, "n": None}]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    found = prompts_of(tmp_path / "p.parquet")
    assert [(p.content, p.columns) for p in found] == [(CHAT, {"n": 1}), (named, {"n": None})]
    assert found[1].where.endswith("p.parquet, row 3")


def test_parquet_with_a_map_and_a_blank_row_that_has_a_struct(tmp_path):
    tags = arrow.array([[("k", 1)], None], arrow.map_(arrow.string(), arrow.int8()))
    table = arrow.table({"prompt": ["a", None], "tags": tags, "about": [{"n": 1}, {"n": None}]})
    parquet.write_table(table, tmp_path / "p.parquet")
    (prompt,) = prompts_of(tmp_path / "p.parquet")
    assert prompt.columns == {"tags": [("k", 1)], "about": {"n": 1}}


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this `datasets` has no Json feature")
def test_parquet_whose_messages_datasets_has_saved_as_json(tmp_path):
    features = datasets.Features(prompt=datasets.List(datasets.Json()))
    datasets.Dataset.from_list([{"prompt": CHAT}], features).to_parquet(tmp_path / "p.parquet")
    assert prompts_of(tmp_path / "p.parquet")[0].content == CHAT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", JSONL + '\n{"prompt": "x"\n' + JSONL, "line 4: not JSON"),
        ("p.jsonl", JSONL + '{"prompt": "x\n"}\n', "line 3: not JSON"),
        ("p.jsonl", JSONL + '{"question": "x"}', "line 3: this row has no prompt"),
        ("p.jsonl", JSONL + '{"prompt": " ", "answer": 1}', "line 3: the prompt is empty"),
        ("p.jsonl", JSONL + '{"prompt": 5}', "line 3: a prompt is text or a list"),
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: the key 'prompt' occurs twice"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "line 1: two columns are called prompt"),
        ("p.jsonl", JSONL + '{"prompt": [{"role": "user"}]}', "line 3: a message needs"),
        ("p.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "line 1: .*assistant"),
        ("p.json", '[\n{"prompt": "a"},\n\n{"prompt": null, "n": 1}\n]', "row 2: .* empty"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": oops}\n]', "line 3: not JSON"),
        ("p.json", json.dumps(ROWS)[:-1], "line 1: not JSON"),
        ("p.json", '[[{"role": "user", "content": " "}]]', "row 1: the prompt is empty"),
        ("p.json", '[\n{"prompt": "a"},\n]', "not JSON: .*comma before"),
        ("p.jsonl", "# mine\n" + JSONL, "line 1: not JSON: remove the comment"),
        ("p.jsonl", JSONL + "{'prompt': 'a'}", "line 3: .* double quotation marks"),
        ("p.jsonl", '{"task": "a", "tests": ["b", "c"]}', "columns are task, tests; .*-column"),
        ("p.json", '[[{"from": "human.", "value": "a"}]]', "from 'human.'; use one of human"),
        ("p.json", "[]", "holds no prompts"),
        ("p.csv", "", "holds no prompts"),
        ("p.csv", "prompt,answer\n", "holds no prompts"),
        ("p.csv", CSV + "a, b,3\n", "line 5: 3 cells, but the header has 2"),
        ("p.csv", CSV + "a\n", "line 5: 1 cells"),
        ("p.csv", "Mine\n" + CSV + "a\n", "line 6: 1 cells"),
        ("p.csv", CSV + ",3\n", "line 5: the prompt is empty"),
        ("p.csv", CSV + '"open,3\nb,4\n', "line 5: a quotation mark"),
        ("p.csv", "task;answer\na;b\n", "columns are task, answer; .* --prompt-column"),
        ("p.csv", "prompt,a,A\nx,1,2\n", "line 1: two columns are called a"),
        ("p.xlsx", b"PK\x03\x04\x14\0\0\0", "workbook"),
        ("p.jsonl", gzip.compress(JSONL.encode()), r"compressed file's name with .* \.gz"),
        ("p.csv.zst", arrow.compress(CSV.encode(), "zstd", asbytes=True)[:-3], "Truncated"),
        ("p.jsonl.gz", JSONL, r"Not a gzipped file.* take \.gz off its name"),
        ("p.csv", CSV.replace("3", "3\0"), "line 2 holds a NUL"),
        ("p.jsonl", JSONL * 20 + "\0", "line 41 holds a NUL"),
        ("p.jsonl", '{"prompt": "x"\n' + JSONL, "line 1: not JSON: .* brackets"),
        ("p.jsonl", JSONL.replace("\n", ""), "line 1: .* each row on a line of its own"),
        ("p.json", json.dumps(ROWS[0], indent=1) * 2, "line 4: .* each row on a line of its own"),
        ("p.json", '[\n{"a": 1, "a": 2}]', "line 1 or later: the key 'a' occurs twice"),
        ("p.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "ended before"),
        ("p.parquet", as_arrow(parquet.ParquetWriter)[:-9], "not a whole Parquet"),
        ("p.jsonl", JSONL + "[" * 100_000, "line 3: values may be nested at most 64"),
        ("p.jsonl", '{"prompt": "a", "b": ' + "[" * 64 + "]" * 64 + "}", "nested at most 64"),
        ("p.csv", "prompt\n[{'role':" + "[" * 100_000, "line 2: .* not valid JSON"),
        ("p.jsonl", '{"prompt": "a", "n": ' + "9" * 5000 + "}", "line 1: .* 4,300 digits"),
        ("p.jsonl", json.dumps({"prompt": "a " * 2_500_000}), "line 1: .* most is 1,000,000"),
        ("p.json", json.dumps([dict.fromkeys(range(20_000), 1)]), "more than 1,000 columns"),
        ("p.csv", ",".join(map(str, range(20_000))), r"columns are 0, 1, .* 19, \.\.\.;"),
        ("p.jsonl", JSONL + r'{"prompt": "a\ud83d"}', r"line 3: .*\\ud83d, which is half"),
        ("p.csv", "\x1b[2J,b\n1,2", r"columns are \\x1b\[2J, b"),
    ],
    ids=if_short,
)
def test_a_bad_row_is_named(name, content, message, tmp_path):
    with pytest.raises(TrainError, match=re.escape(name) + ".*" + message) as caught:
        read(tmp_path, name, content)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 600


def test_a_compressed_file_is_refused_once_it_has_passed_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(TrainError, match="more than 1,000 bytes"):
        read(tmp_path, "p.jsonl.gz", gzip.compress(JSONL.encode() * 100))


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("p.csv", "prompt\nпривет".encode("cp1251"), 2),  # noqa: RUF001
        ("p.csv", CSV.replace("\n", "\r").encode("cp1252"), 2),
        ("p.jsonl", JSONL.encode() + b'{"prompt": "\xff"}', 3),
        ("p.csv", CSV.encode("utf-8-sig") + b"\x92", 5),
        ("p.csv", b"prompt\r\n" + b"a\r\n" * 50_000 + b"\x92", 50_002),
        ("p.csv", CSV.encode("utf-16") + b"a", 5),
    ],
    ids=if_short,
)
def test_text_that_is_not_unicode_is_refused_with_its_line(tmp_path, name, content, line):
    with pytest.raises(TrainError, match=f"line {line}: .* save the file as UTF-8"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "title",
    [
        "Prompts\n",
        "Prompts,\nby Al,\n,\n",
        "Problem,Addition\n",
        "Problem\nSet 3\n",
        "Be brief,Instruction\nAl,Author\n\n",
    ],
)
def test_a_title_that_names_a_prompt_column_is_not_guessed_at(title, tmp_path):
    with pytest.raises(TrainError, match=r"line 1 and line \d both name a prompt column"):
        read(tmp_path, "p.csv", title + CSV)


def test_prompt_column_settles_which_line_is_the_header(tmp_path):
    assert pairs(read(tmp_path, "p.csv", "Prompts\n" + CSV, prompt_column="prompt")) == TRUTH
    found = read(tmp_path, "p.csv", "prompt\nAsk, question, reply", prompt_column="prompt")
    assert [x.content for x in found] == ["Ask, question, reply"]


@pytest.mark.parametrize("name", ["p.jsonl", "p.csv"])
def test_a_file_is_held_in_about_its_own_size(name, tmp_path):
    rows = [{"prompt": f"{i} \N{GRINNING FACE} " + "word " * 30, "n": "7"} for i in range(8000)]
    lines = [f"{x['prompt']},7" if name == "p.csv" else json.dumps(x) for x in rows]
    (path := tmp_path / name).write_text(
        "prompt,n\n" * (name == "p.csv") + "\n".join(lines), "utf-8"
    )
    read(tmp_path, "first.csv", CSV)  # the imports
    tracemalloc.start()
    try:
        source = Source("prompts", str(path), None, None, ["prompt"])
        (shard,) = tables.read(source)
        last = row_at(7999, 8000, 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert shard.rows[last] == rows[last]
    assert peak < 1.6 * path.stat().st_size


@pytest.mark.parametrize("indent", [None, 1])
def test_what_must_be_parsed_in_one_piece_has_a_lower_limit(indent, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PIECE", 1000)
    assert len(read(tmp_path, "p.json", JSONL * 50)) == 100
    with pytest.raises(TrainError, match="at most 1,000 characters; save the rows as JSON Lines"):
        read(tmp_path, "p.json", json.dumps(ROWS * 50, indent=indent))


@pytest.mark.parametrize(
    ("name", "content", "target"),
    [
        ("p.csv", CSV, "policyhead._train.rows.PackedRows.append"),
        ("p.parquet", as_arrow(parquet.ParquetWriter), "pyarrow.parquet.ParquetFile"),
    ],
    ids=if_short,
)
def test_running_out_of_memory_names_the_file(name, content, target, tmp_path):
    with (
        mock.patch(target, side_effect=arrow.ArrowMemoryError),
        pytest.raises(TrainError, match=f"{name} does not fit in memory"),
    ):
        read(tmp_path, name, content)


@pytest.mark.parametrize("row", ["Total,10", 'Subtotal:,"1,200.5"\nmore,1', "GRAND TOTAL,"])
def test_a_row_of_totals_is_refused(tmp_path, row):
    with pytest.raises(TrainError, match="line 5 is a row of totals"):
        read(tmp_path, "p.csv", CSV + row)
    assert len(read(tmp_path, "p.csv", CSV + "Total,Gesamt\nTotal of 1 and 2?,3")) == 4


def test_a_code_fence_is_named(tmp_path):
    with pytest.raises(TrainError, match="Markdown code fence"):
        read(tmp_path, "p.csv", f"```csv\n{CSV}```\n")


def test_a_messages_text_parts_are_its_text():
    parts = [{"type": "text", "text": "What is "}, {"type": "text", "text": "this?", "image": None}]
    (prompt,) = prompts_of([{"prompt": [{"role": "user", "content": parts}]}])
    assert prompt.content == [{"role": "user", "content": "What is this?"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "images": ["a.png"]},
        {"prompt": "a", "Image": {"bytes": b"1"}},
        {"prompt": "a", "video": "clips/a.MP4"},
        {
            "prompt": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
            ]
        },
    ],
)
def test_a_row_with_more_than_text_is_refused(row):
    fine = {"prompt": "a", "images": [], "image": "python:3.12", "audio": None}
    assert len(prompts_of([fine])) == 1
    with pytest.raises(TrainError, match=r"prompts\[1\]: only text"):
        prompts_of([fine, row])


def test_values_keep_their_types(tmp_path):
    answers = ["2024-01-01", 2**70, 0.1 + 0.2, [1, "a"], None]
    rows = "\n".join(json.dumps({"prompt": "a", "answer": answer}) for answer in answers)
    assert pairs(read(tmp_path, "p.jsonl", rows)) == [("a", answer) for answer in answers]


ASKED = [{"role": "user", "content": "Hi"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
LAYOUTS = {
    "GSM8K": ({"question": "Hi", "answer": "#### 1"}, "Hi", {"answer": "#### 1"}),
    "MATH": ({"problem": "Hi", "level": "Level 1", "solution": "1"}, "Hi", {"solution": "1"}),
    "Alpaca": ({"instruction": "Add", "input": "1", "output": "3"}, "Add\n\n1", {"output": "3"}),
    "Alpaca with no input": ({"instruction": "Hi", "input": "", "output": "3"}, "Hi", {}),
    "Alpaca from pandas": ({"instruction": "Hi", "input": float("nan")}, "Hi", {}),
    "ShareGPT with ChatGPT's own name": (
        {"conversations": [SHAREGPT[0], {"from": "chatgpt", "value": "Ho"}]},
        ASKED, {"answer": "Ho"},
    ),
    "ShareGPT": ({"conversations": SHAREGPT, "system": "Be brief."}, CHAT, {"answer": "Ho"}),
    "messages": (
        {"messages": [*ASKED, {"role": "assistant", "content": "Ho"}]}, ASKED, {"answer": "Ho"},
    ),
    "verl": (
        {"data_source": "x", "prompt": ASKED, "reward_model": {"ground_truth": "1"}},
        ASKED, {"ground_truth": "1", "data_source": "x"},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layouts_of_public_datasets(name, tmp_path):
    row, content, columns = LAYOUTS[name]
    parquet.write_table(arrow.Table.from_pylist([row]), tmp_path / "p.parquet")
    for (prompt,) in read(tmp_path, "p.json", json.dumps(row)), prompts_of(tmp_path / "p.parquet"):
        assert prompt.content == content
        assert prompt.columns.items() >= columns.items()


def test_prompt_column_names_any_other(tmp_path):
    (prompt,) = read(tmp_path, "p.csv", "Title\nMy Task;prompt\na;b", prompt_column="my task")
    assert (prompt.content, prompt.columns["prompt"]) == ("a", "b")


def test_naming_alpacas_column_keeps_its_input():
    (prompt,) = prompts_of([LAYOUTS["Alpaca"][0]], prompt_column="instruction")
    assert prompt.content == "Add\n\n1"


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for i, row in enumerate(ROWS):
        Path(f"data/train-{i}.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    Path("data/test.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "held", "answer": "out"}'))


def test_a_glob_and_a_folder_with_its_splits(shards):
    assert pairs(prompts_of("data/train-*")) == pairs(prompts_of("data")) == TRUTH
    assert prompts_of("data/train-*")[1].where == "data/train-1.jsonl.gz, line 1"
    _, held_out = prompts.read(config("data", eval_split="test"))
    assert pairs([held_out[0]]) == [("held", "out")]
    for source, settings, message in (
        ("data", {"split": "dev"}, "no split dev, only train, test"),
        ("data", {"dataset_config": "main"}, "(?i)config.*main"),
        ("data/*.csv", {}, "no file matches"),
        ("data/typo", {}, "cannot read data/typo"),
    ):
        with pytest.raises(TrainError, match=message):
            prompts_of(source, **settings)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("prompts.csv", "test.csv"), "no split holds prompts.csv"),
        (("train.txt", "more.txt"), "no split holds more.txt"),
        (("train-1.csv", "train-2.csv", "train.jsonl"), "no split holds train.jsonl"),
        (("Train.csv", "Test.csv"), "lower case; rename Test.csv"),
    ],
)
def test_a_folders_test_file_is_not_trained_on_unasked(names, message, tmp_path):
    for name in names:
        (tmp_path / name).write_text(CSV, "utf-8")
    with pytest.raises(TrainError, match=message):
        prompts_of(tmp_path)


def test_a_file_of_another_format_is_not_left_out_but_a_datasets_own_notes_are(shards):
    for name in "dataset_infos.json", "LICENSE.txt":
        Path("data", name).write_text("{}", "utf-8")
    Path("link").symlink_to("data")
    assert pairs(prompts_of("link")) == TRUTH
    Path("data/more.csv").write_text(CSV, "utf-8")
    with pytest.raises(TrainError, match=r"link: no split holds more\.csv;"):
        prompts_of("link")


def test_a_dataset_that_is_set_to_give_arrays(tmp_path):
    rows = datasets.Dataset.from_list([{"prompt": CHAT, "n": [1, 2]}]).with_format("numpy")
    rows.save_to_disk(tmp_path / "saved")
    for (prompt,) in prompts_of(rows), prompts_of(tmp_path / "saved"):
        assert (prompt.content, prompt.columns) == (CHAT, {"n": [1, 2]})


def test_a_folder_whose_readme_lists_its_configs(tmp_path):
    """As a clone of GSM8K's repository does."""
    lines = ["---", "configs:"]
    for name, row in zip(("main", "socratic"), ROWS, strict=True):
        (tmp_path / name).mkdir()
        parquet.write_table(arrow.Table.from_pylist([row]), tmp_path / name / "train-0.parquet")
        files = f"[{{split: train, path: {name}/train-*}}]"
        lines.append(f"- {{config_name: {name}, data_files: {files}}}")
    (tmp_path / "README.md").write_text("\n".join([*lines, "---", ""]))
    assert pairs(prompts_of(tmp_path, dataset_config="socratic")) == TRUTH[1:]
    with pytest.raises(TrainError, match=r"main.*socratic"):
        prompts_of(tmp_path)


def test_a_dataset_from_python_and_from_save_to_disk(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=rows.select([0]), dev=rows).save_to_disk(tmp_path / "saved")
    assert pairs(prompts_of(rows)) == pairs(prompts_of(tmp_path / "saved", split="dev")) == TRUTH


def test_a_dataset_on_the_hub_is_asked_for_by_its_config_and_split():
    settings = {"dataset_config": "main", "eval_split": "test[:9]"}
    with mock.patch("datasets.load_dataset", return_value=datasets.Dataset.from_list(ROWS)) as load:
        assert pairs(prompts_of("owner/sums", **settings)) == TRUTH
    splits = ("train", "test[:9]")
    assert load.call_args_list == [mock.call("owner/sums", "main", split=x) for x in splits]


def encoded(tokenizer, row, **settings):
    given = config([row], **settings)
    ((prompt, ids),), _ = Encoder(tokenizer, given, None).first(prompts.read(given)[0], 1)
    return " ".join(training.WORDS[i] for i in ids), isinstance(prompt.content, list)


@pytest.fixture
def tokenizer(model):
    return training.transformers.AutoTokenizer.from_pretrained(model)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "a"}, {}, "a"),
        ({"prompt": "a"}, {"text_prompts": "chat"}, "user a assistant"),
        ({"prompt": "a"}, {"system_prompt": "b"}, "system b user a assistant"),
        ({"question": "a"}, {}, "user a assistant"),
        ({"question": "a"}, {"text_prompts": "raw"}, "a"),
        ([{"role": "user", "content": "a"}], {}, "user a assistant"),
        (
            [{"role": "system", "content": "c"}, {"role": "user", "content": "a"}],
            {"system_prompt": "b"},
            "system b c user a assistant",
        ),
    ],
)
def test_what_goes_through_the_chat_template(row, settings, expected, tokenizer):
    assert encoded(tokenizer, row, **settings) == (expected, "user" in expected)


def test_the_same_rows_give_the_same_tokens_from_every_format(tokenizer, tmp_path):
    tokenizer.chat_template += (
        "{% for x in tools or [] %} {{ x | join(' ') }}{% endfor %} {{ last }}"
    )
    chat = [{"role": "system", "content": "c"}, {"role": "user", "content": 'a , "b"\nd é'}]
    rows = [
        {"messages": chat, "tools": [{"e": 1}, {"f": 2}], "chat_template_kwargs": {"last": "g"}},
        {"messages": chat[1:], "tools": None, "chat_template_kwargs": None},
        {"messages": [{"role": "user", "content": "k"}], "tools": [], "chat_template_kwargs": {}},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "p.json").write_text(json.dumps(rows, indent=2))
    with (tmp_path / "p.csv").open("w", newline="") as file:
        cells = [["" if x is None else json.dumps(x) for x in row.values()] for row in rows]
        csv.writer(file).writerows([rows[0], *cells])
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    texts = [
        "system c user a <unk> <unk> d <unk> assistant e f g",
        "user a <unk> <unk> d <unk> assistant",
        "user k assistant",
    ]
    expected = [list(map(training.WORDS.index, text.split())) for text in texts]
    paths = [tmp_path / f"p.{kind}" for kind in ("jsonl", "json", "csv", "parquet")]
    for source in *paths, rows, datasets.Dataset.from_list(rows):
        settings = config(source)
        found, _ = Encoder(tokenizer, settings, None).first(prompts.read(settings)[0], 3)
        assert [x.ids for x in found] == expected, source


def test_a_chat_template_gets_its_arguments(tokenizer):
    tokenizer.chat_template += "{% if enable_thinking is false %} k{% endif %}"
    off = {"enable_thinking": False}
    assert encoded(tokenizer, "a", chat_template_kwargs=off)[0] == "user a assistant k"


@pytest.mark.parametrize("form", ["list", "table", "text"])
def test_a_rows_tools_and_template_arguments_reach_the_template_as_written(form, tokenizer):
    tokenizer.chat_template += (
        "{% for x in tools or [] %} {{ x | join(' ') }}{% endfor %} {{ last }}"
    )
    rows = [
        {"question": "a", "tools": [{"b": 1}, {"c": 2}], "chat_template_kwargs": {"last": "d"}},
        {"question": "a", "tools": None, "chat_template_kwargs": None},
    ]
    if form == "text":
        rows = [
            {k: x if k == "question" else x and json.dumps(x) for k, x in row.items()}
            for row in rows
        ]
    settings = config(
        datasets.Dataset.from_list(rows) if form == "table" else rows,
        chat_template_kwargs={"last": "e"},
    )
    found, _ = Encoder(tokenizer, settings, None).first(prompts.read(settings)[0], 2)
    assert [tokenizer.decode(x.ids) for x in found] == [
        "user a assistant b c d",
        "user a assistant e",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a", "tools": [{"b": 1}]}, "drops the row's tools"),
        ({"question": "a", "chat_template_kwargs": {"last": 1}}, "does not use last"),
        ({"question": "a", "tools": "a hammer"}, "tools must be JSON"),
        (
            {
                "messages": [*ASKED, {"role": "assistant", "content": "a"}],
                "chat_template_kwargs": {"continue_final_message": 1, "add_generation_prompt": 0},
            },
            "continue_final_message cannot go on",
        ),
        ({"prompt": "a", "tools": [{"b": 1}]}, "--text-prompts chat or raw"),
    ],
)
def test_what_a_row_says_is_never_left_out(row, message, tokenizer):
    with pytest.raises(TrainError, match=message):
        encoded(tokenizer, row)


def test_sharegpts_function_call_is_a_tool_call():
    call = {"name": "look", "arguments": {"up": 1}}
    turns = {"human": "a", "function_call": json.dumps(call), "observation": "b"}
    (prompt,) = prompts_of([{"conversations": [{"from": k, "value": x} for k, x in turns.items()]}])
    assert [x["role"] for x in prompt.content] == ["user", "assistant", "tool"]
    assert prompt.content[1]["tool_calls"] == [{"type": "function", "function": call}]


def test_a_row_that_holds_a_columns_name_is_no_header(tmp_path):
    with pytest.raises(TrainError, match=r"no prompt column.*text, kind"):
        read(tmp_path, "p.csv", "text,kind,answer\nWhy?,question,a\nWhat is it?,riddle,b")
    with pytest.raises(TrainError, match="no prompt column"):
        read(tmp_path, "p.csv", "text,kind,answer\nHm,riddle,\nWhy?,question,a\nIt?,riddle,b")
    with pytest.raises(TrainError, match=r"no prompt column.*text, kind"):
        read(tmp_path, "p.csv", "Mine\ntext,kind\nWhy?,question\nIt?,riddle")
    with pytest.raises(TrainError, match=r"no prompt column.* are word;"):
        read(tmp_path, "p.csv", "word\napple\nproblem\npear")


def test_a_template_that_is_missing_or_drops_a_message_is_refused(tokenizer):
    tokenizer.chat_template = "{% for m in messages if m.role == 'user' %}{{m.content}}{% endfor %}"
    with pytest.raises(TrainError, match=r"prompts\[0\]: .* drops the role 'human'"):
        encoded(tokenizer, [{"role": "human", "content": "b"}, *ASKED])
    with pytest.raises(TrainError, match="drops the role 'system'"):
        encoded(tokenizer, "a", system_prompt="b")
    tokenizer.chat_template = None
    with pytest.raises(TrainError, match=r"prompts\[0\]: the model has no chat template"):
        encoded(tokenizer, ASKED)
    assert encoded(tokenizer, {"question": "a"}) == ("a", False)


def test_mistrals_tokenizer_has_no_template_and_is_never_given_its_own_text():
    class MistralCommonBackend:
        def apply_chat_template(self, conversation, add_generation_prompt=False):
            return {"input_ids": [3, 5, 4]}

    assert encoded(MistralCommonBackend(), {"question": "a"}) == ("user a assistant", True)


def test_every_turn_through_the_prompts_has_each_once_in_a_new_order():
    taken = [row_at(position, 20, 0) for position in range(60)]
    turns = [taken[:20], taken[20:40], taken[40:], [row_at(i, 20, 1) for i in range(20)]]
    assert all(sorted(turn) == list(range(20)) for turn in turns)
    assert len(set(map(tuple, turns))) == 4


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_the_order_is_the_one_that_released_checkpoints_rest_on(size):
    released = random.Random("3 prompts 1").sample(range(size), size)
    assert [row_at(size + i, size, 3) for i in range(size)] == released


def test_a_shard_that_fits_no_split_is_refused(tmp_path):
    for name in "train-1.jsonl", "part-2.jsonl":
        (tmp_path / name).write_text(JSONL, "utf-8")
    with pytest.raises(TrainError, match=r"no split holds part-2\.jsonl"):
        prompts_of(tmp_path)
