"""Where metrics go: a JSON Lines file, a progress bar, trackers and a plot."""

import json
import math
import os
from typing import Any

from tqdm.auto import tqdm

from policyhead._train import atomic, saved
from policyhead._train.config import Config
from policyhead._train.devices import Devices
from policyhead._train.errors import TrainError, one_line
from policyhead._train.folder import Folder

Row = dict[str, Any]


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
    return json.dumps(row) + "\n"


class Report:
    """Every rank calls it with the same rows, and the first writes them."""

    def __init__(self, out: Folder, config: Config, devices: Devices, step: int) -> None:
        self.out, self.config, self.devices = out, config, devices
        self.rows = devices.on_first(lambda: self._open(step))
        self.bar = tqdm(total=config.steps, initial=step, unit="step", disable=devices.rank > 0)

    def _open(self, step: int) -> list[Row]:
        rows = _rows_until(self.out, step) if step else []
        atomic.write_text(self.out.metrics, "".join(map(_line, rows)))
        if self.config.log_with:
            self._start_trackers(step)
        return rows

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
                        config=saved.settings_of(self.config),
                    )
                tracker.start()
            except Exception as error:  # a missing login, above all
                raise TrainError(f"log_with {name}: {one_line(error)}") from error
            self.devices.accelerator.trackers.append(tracker)

    def log(self, step: int, values: dict[str, float]) -> None:
        known = {name: value for name, value in values.items() if math.isfinite(value)}
        row = {"step": step} | {name: known.get(name) for name in values}  # JSON has no NaN
        self.rows.append(row)

        def write() -> None:
            with atomic.writing(self.out.metrics), self.out.metrics.open("a") as file:
                file.write(_line(row))
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must not outlive its steps' metrics
            self.devices.accelerator.log(known, step=step)

        self.devices.on_first(write)
        if "reward" in values:
            self.bar.set_postfix(reward=f"{values['reward']:.3f}", refresh=False)
            self.bar.update()

    def has_evaluated(self, step: int) -> bool:
        return any(row["step"] == step and "eval_reward" in row for row in self.rows)

    def close(self) -> None:
        self.bar.close()
        for tracker in self.devices.accelerator.trackers:
            tracker.finish()

    def plot(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for name, label, style in (("reward", "training", ".-"), ("eval_reward", "eval", "o--")):
            if points := [(r["step"], r[name]) for r in self.rows if r.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(xlabel="step", ylabel="mean reward")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
        with atomic.writing(self.out.plot):
            figure.savefig(atomic.partial(self.out.plot), format="png", dpi=120)
            atomic.publish(self.out.plot)
