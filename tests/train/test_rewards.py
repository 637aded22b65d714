"""Reward functions as people write them."""

import asyncio
import contextlib
import decimal
import fractions
import functools
import math
import multiprocessing
import pickle
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from policyhead._train import prompts, user_code
from policyhead._train.interrupts import Interrupts
from policyhead._train.rewards import Reply, Reward, Rewards
from policyhead._train.sums import TASK
from policyhead.train import Config, TrainError
from tests.support import training

on_the_cpu, model = training.on_the_cpu, training.model
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
ROWS = [{"prompt": "one", "Ground Truth": [1]}, {"prompt": CHAT, "level": 2}]


def scores(reward, **settings):
    config = Config(prompts=ROWS, reward=reward, **settings)
    (pair, _), rewards = prompts.read(config), Rewards(config, user_code.Loader())
    rewards.check(pair)
    replies = [Reply(pair[0], "x", [5, 0], False), Reply(pair[1], "y", [6], True)]
    with Interrupts() as signals:
        return rewards(replies, 2, "the state", signals)


def score(reward, **settings):
    return [each.total for each in scores(reward, **settings).each]


def test_a_reward_gets_what_trl_would_pass_and_cannot_spoil_the_prompts():
    def function(prompts, completions, ground_truth, *, unused=7, **others):
        assert prompts == ["one", CHAT]
        assert completions == ["x", [{"role": "assistant", "content": "y"}]]
        assert (ground_truth, unused) == ([[1], None], 7)
        assert callable(others.pop("log_metric"))
        assert callable(others.pop("log_extra"))
        assert others == {
            "completion_texts": ["x", "y"],
            "trainer_state": "the state",
            "completion_ids": [[5, 0], [6]],
            "truncated": [False, True],
            "Ground Truth": [[1], None],
            "level": [None, 2],
        }
        prompts[1].clear()
        ground_truth[0].clear()
        return [1, 2]

    assert score(function) == score(function) == [1.0, 2.0]


def test_the_answer_may_go_by_another_name(capsys):
    assert score(lambda solution: [solution[0][0], 0]) == [1, 0]
    assert "gets the column Ground Truth as solution" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda solution: [], "needs solution, .* could be answer or output"),
        (lambda truncated: [], "both the trainer's argument and a column"),
    ],
)
def test_an_argument_that_could_mean_two_things_is_refused(reward, message):
    config = Config(
        prompts=[{"prompt": "a", "answer": 1, "Output": 2, "truncated": 3}], reward="r.py:f"
    )
    with pytest.raises(TrainError, match=message):
        Reward(reward, "f").check(prompts.read(config)[0])
    Reward(lambda output, **others: [], "f").check(prompts.read(config)[0])


def test_several_rewards_are_weighed_and_keep_their_own_names():
    def first(completions, value=None):
        return [value, None]

    rewards = [first, functools.partial(first, value=3), lambda: [1, None]]
    one, two = scores(rewards, reward_weights=[5, 2, -1]).each
    assert (one.total, list(one.parts)) == (5, ["first", "first-2", "<lambda>"])
    assert math.isnan(two.total)
    assert score([lambda: [1, 2], lambda: [10, 20]]) == [11, 22]


async def later(completions):
    return [1, 0]


@pytest.mark.parametrize(
    "function",
    [
        lambda: (True, False),
        lambda: torch.tensor([1, 0]),
        lambda: [torch.tensor(1.0), torch.tensor(False)],
        lambda: (x for x in (1, 0)),
        lambda: [decimal.Decimal(1), fractions.Fraction(0)],
        later,
    ],
)
def test_rewards_may_come_in_any_sequence(function):
    assert score(function) == [1.0, 0.0]


def test_async_rewards_share_one_event_loop():
    semaphore = asyncio.Semaphore(1)

    async def grade(value):
        async with semaphore:  # waiting for it binds it to the loop
            return await asyncio.sleep(0, value)

    async def reward():
        return await asyncio.gather(grade(1), grade(0))

    assert score(reward) == score(reward) == [1, 0]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_reward_can_terminate_its_child_and_set_an_alarm():
    def reward():
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # only the main thread may
        children = [
            multiprocessing.get_context("fork").Process(target=time.sleep, args=[20]) for _ in "ab"
        ]
        for child, delay in zip(children, (0, 0.1), strict=True):
            child.start()
            time.sleep(delay)
            child.terminate()
            child.join()
        return [child.exitcode for child in children]

    assert score(reward) == [-signal.SIGTERM] * 2


def catches_everything():
    for _ in range(3):
        with contextlib.suppress(BaseException):
            time.sleep(20)
    return [0, 0]


def cancels_alarms():
    signal.alarm(0)
    time.sleep(20)


@pytest.mark.parametrize(
    "hangs",
    [
        lambda: re.match("(a+)+b", "a" * 32),  # no other thread runs meanwhile
        lambda: asyncio.sleep(20),
        catches_everything,
        cancels_alarms,
    ],
)
def test_a_reward_that_passes_its_time_limit_leaves_its_completions_unscored(hangs):
    started = time.monotonic()
    result = scores([lambda: [1, 2], hangs], reward_timeout=0.05)
    assert time.monotonic() - started < 10
    assert [len(each.timed_out) for each in result.each] == [1, 1]
    assert all(math.isnan(each.total) for each in result.each)
    assert score(later, reward_timeout=20) == [1, 0]


@pytest.mark.usefixtures("on_the_cpu")
def test_a_run_goes_on_after_a_time_out_but_not_after_five_in_a_row(model, tmp_path, capsys):
    recorder, calls = training.Recorder(), iter(range(99))
    recorder.before = lambda _: next(calls) != 1 and time.sleep(20)
    with pytest.raises(TrainError, match=r"5 times in a row; .*checkpoint-6"):
        training.run(
            model,
            tmp_path,
            reward=recorder,
            reward_timeout=0.2,
            steps=9,
            max_completion_length=2,
            batch_size=4,
        )
    rows = training.metrics(tmp_path)
    assert [row["unscored_fraction"] for row in rows] == [1, 0, 1, 1, 1, 1]
    assert capsys.readouterr().err.count("longer than reward_timeout (0.2 s)") == 5


@pytest.mark.usefixtures("on_the_cpu")
def test_one_slow_group_of_four_is_the_only_one_left_unscored(model, tmp_path, capsys):
    """It is slow in each of five steps, which must not stop the run."""
    sizes = []

    def reward(prompts, log_metric, log_extra):
        sizes.append(len(prompts))
        log_metric("size", len(prompts))
        log_extra("size", [len(prompts)] * len(prompts))
        time.sleep(20 * ("c" in prompts))
        return [0, 1] * (len(prompts) // 2)

    rows = training.run(
        model, tmp_path, prompts=list("abcd"), reward=[reward, lambda prompts: [10] * len(prompts)],
        reward_timeout=0.25, steps=5, batch_size=8, group_size=2, max_completion_length=1,
    ).metrics  # fmt: skip
    assert sizes == [8, 2, 2, 2, 2] * 5
    names = "unscored_fraction", "reward", "reward/reward/size"
    assert [[row[name] for name in names] for row in rows] == [[0.25, 10.5, 2]] * 5
    for sample in training.samples(tmp_path, "step-000001"):
        is_slow = sample["prompt"] == "c"
        assert (sample["reward"] is None) == is_slow
        assert sample["extras"] == ({} if is_slow else {"size": "2"})
    assert "1 of 4 groups unscored; the first is that of prompts[2]" in capsys.readouterr().err


def test_the_command_ends_the_processes_that_a_reward_has_left_behind():
    code = """if True:
        import multiprocessing, time
        from policyhead import _cli
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[90])
        _cli._SECONDS_TO_EXIT, _cli._run = 0.1, lambda _: child.start() or 130
        _cli.main()
    """
    # The output ends only once the child has let go of it too.
    done = subprocess.run([sys.executable, "-c", code, "train"], capture_output=True, timeout=60)
    assert done.returncode == 130


async def raises(error):
    raise error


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
        (lambda: 1 / 0, r"raised ZeroDivisionError at .*test_rewards.py, line \d+: division"),
        (lambda: [10**5000, 1], r"a number beyond 1e\+30"),
        (lambda: raises(asyncio.CancelledError()), "raised CancelledError"),
        (lambda: raises(SystemExit(3)), "raised SystemExit"),
        (lambda: raises(OSError("\x1b[2J\n\r\u202e")), r"OSError.*: \\x1b\[2J \\u202e"),
        (lambda capital: [1, 1], "needs capital, which is not a column .* Ground Truth, level"),
        (lambda completions, /: [1, 1], "by keyword"),
    ],
)
def test_a_bad_reward_gets_one_line(function, message):
    with pytest.raises(TrainError, match=message) as caught:
        score(function)
    assert str(caught.value).isprintable()


def test_a_reward_file_may_import_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "reward_neighbour.py").write_text("ONE = 1")
    code = "import json\r\nfrom reward_neighbour import ONE\r\ndef f(): return json.loads('[1, 0]')"
    (tmp_path / "json.py").write_bytes(code.encode("utf-8-sig"))
    assert score(f"{tmp_path}/json.py:f") == [1.0, 0.0]


def test_files_of_one_name_can_each_send_their_functions_to_a_process_pool(tmp_path):
    load, functions = user_code.Loader(), []
    for name in ("a/reward.py", "b/reward.py", "b/reward.v2.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("def score(): pass")
        functions.append(load("reward", f"{tmp_path / name}:score"))
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_a_file_runs_once_for_all_its_rewards(tmp_path):
    (tmp_path / "r.py").write_text("n = iter(range(9))\nf = g = lambda: [next(n), 0]")
    assert scores([f"{tmp_path}/r.py:{x}" for x in "fg"]).each[0].parts == {"f": 0, "g": 1}


@pytest.mark.parametrize("separator", ":.")
def test_a_reward_of_trls_is_named_by_its_module(separator):
    pytest.importorskip("trl")
    config = Config(prompts=[CHAT], reward=f"trl.rewards{separator}think_format_reward")
    prompt = prompts.read(config)[0][0]
    replies = [Reply(prompt, text, [], False) for text in ("<think>a</think>b", "b")]
    result = Rewards(config, user_code.Loader())(replies, 1, None, Interrupts())
    assert [each.total for each in result.each] == [1, 0]


def test_a_module_that_is_missing_is_named():
    with pytest.raises(TrainError, match="No module named 'not_installed_anywhere'"):
        score("not_installed_anywhere.rewards:f")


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
        score(f"{tmp_path}/{spec}")


def test_the_example_for_gsm8k():
    file = Path(__file__).parents[2] / "examples/train/gsm8k.py"
    rewards = [f"{file}:{name}" for name in ("correct", "marks_its_answer")]
    config = Config(prompts=[{"prompt": CHAT, "answer": "2 * 617\n#### 1,234"}], reward=rewards)
    prompt = prompts.read(config)[0][0]
    replies = [Reply(prompt, x, [], False) for x in ("#### 1234", "1,234.", "1234 #### 7", "no")]
    result = Rewards(config, user_code.Loader())(replies, 1, None, Interrupts())
    assert [list(x.parts.values()) for x in result.each] == [[1, 1], [1, 0], [0, 1], [0, 0]]


def test_the_built_in_task():
    config = Config(**TASK)
    rows = [source[i] for source in prompts.read(config) for i in range(len(source))]
    sums = {p.content[1]["content"]: p.columns["answer"] for p in rows}
    assert len(rows) == 81
    assert sums == {f"What is {a} + {b}?": a + b for a in range(1, 10) for b in range(1, 10)}
    texts = ["1 + 1 = 2.", "12", "2, or 3", "2", "2", "two"]
    ids = [[0] * length for length in (12, 2, 5, 12, 13, 2)]
    truncated = [False, False, False, True, False, False]
    replies = list(map(Reply, rows[:1] * 6, texts, ids, truncated))
    result = Rewards(config, user_code.Loader())(replies, 1, None, Interrupts())
    assert [each.total for each in result.each] == [1, 0, 0, 0, 0, 0]


def test_completion_texts_are_text_for_messages_too():
    assert score(lambda completion_texts: [ord(x) for x in completion_texts]) == [120, 121]
