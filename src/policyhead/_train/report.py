"""What a run shows: metrics in a file, a progress bar, trackers and a plot; and samples."""

import json
import math
import os
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from policyhead._train import folder, settings
from policyhead._train.config import Config
from policyhead._train.distributed import Distributed
from policyhead._train.errors import TrainError, one_line, printable, reason
from policyhead._train.folder import Folder
from policyhead._train.rewards import Reply, Score, Scores

Row = dict[str, Any]


def _mean(values: Iterable[float]) -> float:
    """Of those that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def summary(replies: Sequence[Reply], scores: Scores) -> dict[str, float]:
    """The metrics that a step and an evaluation have in common."""
    totals = [score.total for score in scores.each if not math.isnan(score.total)]
    by_name: dict[str, list[float]] = {}
    for score in scores.each:
        if len(score.parts) > 1:
            for name, value in score.parts.items():
                by_name.setdefault(f"reward/{name}", []).append(value)
    for name, value in scores.metrics:
        by_name.setdefault(name, []).append(value)
    return {
        "reward": _mean(totals),
        "reward_std": statistics.pstdev(totals) if totals else math.nan,
        **{name: _mean(values) for name, values in by_name.items()},
        "unscored_fraction": 1 - len(totals) / len(replies),
        "completion_length": _mean(len(reply.ids) for reply in replies),
        "truncated_fraction": _mean(reply.truncated for reply in replies),
    }


def _for_json(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _block(text: str) -> str:
    """A Markdown code block, whose fence is too long for any text in it to close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{printable(text)}\n{fence}"


def _table(values: Mapping[str, object]) -> str:
    return "\n".join(f"{one_line(name)}: {one_line(x, 2000)}" for name, x in values.items())


def _markdown(title: str, groups: Sequence[Sequence[tuple[Reply, Score]]]) -> str:
    """Each prompt, and then its completions. Only code blocks hold a user's or a model's text."""
    parts = [f"# {title}"]
    for number, group in enumerate(groups, 1):
        prompt = group[0][0].prompt
        text = prompt.content
        if not isinstance(text, str):
            text = "\n".join(f"[{x['role']}] {x.get('content', '')}" for x in text)
        about = _table({"from": prompt.where} | prompt.columns)
        parts += [f"## Prompt {number}", _block(text), _block(about)]
        for reply, score in group:
            reward = "No reward" if math.isnan(score.total) else f"Reward {score.total:.4g}"
            length = f"{len(reply.ids)} tokens" + ", truncated" * reply.truncated
            parts += [f"### {reward}, {length}", _block(reply.text)]
            each = {name: f"{x:.4g}" for name, x in score.parts.items() if len(score.parts) > 1}
            if details := each | score.extras:
                parts.append(_block(_table(details)))
    return "\n\n".join(parts) + "\n"


def _rows_until(out: Folder, step: int) -> list[Row]:
    """Later steps will be run again, and a kill may have cut the last line short."""
    rows = []
    for line in out.metrics.read_bytes().splitlines() if out.metrics.exists() else []:
        try:
            if (row := json.loads(line))["step"] <= step:
                rows.append(row)
        except (ValueError, KeyError, TypeError):
            continue
    return rows


def _line(row: Row) -> str:
    return json.dumps(row, default=str) + "\n"


class Report:
    """Every rank calls it with the same rows, and the first writes them.

    A run that overwrites another leaves the folder alone until it has finished a step of its own.
    """

    def __init__(self, out: Folder, config: Config, ranks: Distributed, step: int) -> None:
        self.out, self.config, self.ranks = out, config, ranks
        self.rows: list[Row] = ranks.on_first(lambda: _rows_until(out, step) if step else [])
        kept = list(self.rows)
        self._held: list[Callable[[], None]] | None = [lambda: self._open(step, kept)]
        if not ranks.on_first(lambda: config.overwrite and out.holds_a_run()):
            self.start_writing()
        self.bar = tqdm(total=config.steps, initial=step, unit="step", disable=ranks.rank > 0)

    def start_writing(self) -> None:
        held, self._held = self._held or [], None
        for write in held:
            self._write(write)

    def _write(self, write: Callable[[], None]) -> None:
        if self._held is None:
            self.ranks.on_first(write)
        else:
            self._held.append(write)

    def _open(self, step: int, rows: list[Row]) -> None:
        self.out.begin(self.config, step)
        folder.write_text(self.out.metrics, "".join(map(_line, rows)))
        if self.config.log_with:
            self._start_trackers(step)

    def _start_trackers(self, step: int) -> None:
        from accelerate import tracking

        for name in dict.fromkeys(self.config.log_with):
            try:
                if name == "tensorboard":
                    # It hides what an earlier attempt logged after the checkpoint.
                    tracker = tracking.TensorBoardTracker(
                        self.out.tensorboard.name, self.out.path, purge_step=step and step + 1
                    )
                else:
                    tracker = tracking.WandBTracker(
                        os.environ.get("WANDB_PROJECT", "policyhead"),
                        dir=str(self.out.path),
                        config=settings.as_json(self.config),
                    )
                tracker.start()
            except Exception as error:  # a missing login, above all
                raise TrainError(f"log_with {name}: {reason(error)}") from error
            self.ranks.accelerator.trackers.append(tracker)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        known = {name: value for name, value in values.items() if math.isfinite(value)}
        row = {"step": step} | _for_json(values)
        self.rows.append(row)

        def write() -> None:
            with folder.writing(self.out.metrics), self.out.metrics.open("a") as file:
                file.write(_line(row))
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must not outlive its steps' metrics
            self.ranks.accelerator.log(known, step=step)

        self._write(write)
        if "reward" in values:
            shown = {x: f"{known[x]:.3f}" for x in ("reward", "divergence") if x in known}
            self.bar.set_postfix(shown, refresh=False)
            self.bar.update()

    def samples(
        self, kind: str, step: int, replies: Sequence[Reply], scores: Scores, group_size: int
    ) -> None:
        """Writes the first groups, each with its best completion first, for people and programs."""
        pairs, groups = list(zip(replies, scores.each, strict=True)), []
        for start in range(0, min(len(pairs), self.config.log_samples), group_size):
            group = pairs[start : start + group_size]
            group.sort(key=lambda x: math.inf if math.isnan(x[1].total) else -x[1].total)
            groups.append(group[: self.config.log_samples - start])
        rows = [
            {
                "step": step,
                "source": reply.prompt.where,
                "prompt": reply.prompt.content,
                "completion": reply.text,
                "truncated": reply.truncated,
                **_for_json({"reward": score.total}),
                "rewards": _for_json(score.parts),
                "extras": score.extras,
            }
            for group in groups
            for reply, score in group
        ]
        path = self.out.samples / f"{kind}-{step:06}"
        title = f"Step {step}" if kind == "step" else f"Evaluation after step {step}"

        def write() -> None:
            with folder.writing(path):
                path.parent.mkdir(exist_ok=True)
                folder.write_text(path.with_suffix(".md"), _markdown(title, groups))
                folder.write_text(path.with_suffix(".jsonl"), "".join(map(_line, rows)))

        if rows:
            self._write(write)

    def has_only_ties(self) -> bool:
        return all(row.get("tied_fraction", 1) == 1 for row in self.rows)

    def has_evaluated(self, step: int) -> bool:
        return any(row["step"] == step and "eval_reward" in row for row in self.rows)

    def close(self) -> None:
        self.bar.close()
        for tracker in self.ranks.accelerator.trackers:
            tracker.finish()

    def plot(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        curves = {"reward": ("training", ".-"), "eval_reward": ("eval", "o--")}
        for name in dict.fromkeys(name for row in self.rows for name in row):
            if re.fullmatch("reward/[^/]+", name):
                # Between two dollar signs, matplotlib would read a name as a formula.
                curves[name] = one_line(name).replace("$", r"\$"), ":"
        for name, (label, style) in curves.items():
            if points := [(r["step"], r[name]) for r in self.rows if r.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="step", ylabel="mean reward")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        with folder.writing(self.out.plot):
            figure.savefig(folder.partial(self.out.plot), format="png", dpi=120)
            folder.publish(self.out.plot)
