"""A run: sample, score, update and save, step after step."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence

import transformers
from torch import Tensor

import policyhead as ph
from policyhead._train import (
    adamw,
    batches,
    encoding,
    export,
    interrupts,
    packing,
    policy,
    prompts,
    scoring,
)
from policyhead._train.checkpoints import Checkpoints
from policyhead._train.devices import Devices
from policyhead._train.errors import TrainError, note
from policyhead._train.inputs import Inputs
from policyhead._train.progress import REPLICATED, Progress
from policyhead._train.reference import Reference
from policyhead._train.report import Report, Row
from policyhead._train.sampling import Completion, Sampler
from policyhead._train.update import Learner

_PATIENCE = 5  # steps without a signal before we say so


class _Run:
    def __init__(self, inputs: Inputs, devices: Devices) -> None:
        self.inputs, self.devices = inputs, devices
        self.config = config = inputs.config
        if inputs.checkpoint and inputs.progress.layout != devices.layout:
            raise TrainError(
                f"{inputs.checkpoint} was saved as {inputs.progress.layout}, and cannot go on as "
                f"{devices.layout}; launch it as before"
            )
        self.progress = Progress(inputs.progress.step, inputs.progress.prompts_seen, devices.layout)
        self.saved_step = self.progress.step
        self.stop: Callable[[], bool] = lambda: False

        self.tokenizer, context = policy.load_text_side(config)
        limits = {"the model's context": context}
        self.held_out = encoding.encode(inputs.eval_prompts, self.tokenizer, config, limits)
        limits["pack_length"] = config.pack_length
        self.problems = encoding.encode(inputs.prompts, self.tokenizer, config, limits)

        model = policy.load(config, devices)
        optimizer = adamw.build(model, config)
        self.is_half_updated = False  # from a step's first change to the weights until its end
        optimizer.register_step_pre_hook(lambda *_: setattr(self, "is_half_updated", True))
        model, optimizer = devices.prepare(model, optimizer)
        model.eval()  # dropout would make two passes over the same tokens disagree
        self.learner = Learner(model, optimizer, inputs.objective, config, devices)
        self.learning_rates = adamw.learning_rates(config)
        self.reference = Reference(model, devices) if config.reference else None
        self.checkpoints = Checkpoints(inputs.out, self.learner, self.reference)
        if inputs.checkpoint:
            self.checkpoints.restore(inputs.checkpoint)
            note(f"resuming from {inputs.checkpoint}")
        if config.pack_length:
            packing.check(self.learner)
        self.sampler = Sampler(model, self.tokenizer, config, devices, lambda: self.stop())

    def _save(self) -> str:
        """Where the run can go on from."""
        if self.saved_step < self.progress.step:
            self.checkpoints.save(self.progress)
            self.saved_step = self.progress.step
        path = self.inputs.out.checkpoint(self.saved_step)
        return f"--resume goes on from {path}" if self.saved_step else "no step was finished"

    @contextlib.contextmanager
    def saving_on_a_crash(self) -> Iterator[None]:
        """Such as running out of memory. Other processes would not join the save."""
        try:
            yield
        except Exception as error:
            is_alone = self.devices.size == 1 and self.devices.layout == REPLICATED
            if is_alone and not (self.is_half_updated or isinstance(error, TrainError)):
                with contextlib.suppress(TrainError):  # the first error matters more
                    note(f"failed; {self._save()}")
            raise

    def _stop_if_asked(self) -> None:
        """Only between updates, when the weights are those of a finished step."""
        if any(self.devices.gather(self.stop())):
            note(f"stopped; {self._save()}")
            raise KeyboardInterrupt

    def _attempt(
        self, problems: Sequence[encoding.Problem], seed: str, group_size: int
    ) -> tuple[list[Completion], Tensor]:
        self._stop_if_asked()
        # For the reward function and the objective, which may use the global generators.
        transformers.set_seed(random.Random(f"{seed} {self.devices.rank}").getrandbits(32))
        completions = self.sampler([problem.ids for problem in problems], seed)
        self._stop_if_asked()
        try:
            rewards = scoring.score(
                self.inputs.reward, problems, completions, self.tokenizer, self.devices, group_size
            )
        except TrainError as error:
            self._stop_if_asked()  # Ctrl-C also reaches the programs that a reward runs
            raise TrainError(f"{error}; {self._save()}") from error.__cause__
        self._stop_if_asked()
        return completions, rewards

    def _step(self) -> dict[str, float]:
        config, devices, progress = self.config, self.devices, self.progress
        started, seed = time.perf_counter(), f"{config.seed} step {progress.step}"
        size, groups = config.group_size, config.batch_size // config.group_size
        chosen = prompts.order(len(self.problems), config.seed, progress.prompts_seen, groups)
        problems = [self.problems[i] for i in chosen for _ in range(size)]
        completions, rewards = self._attempt(problems, seed, size)
        advantages = ph.advantages.group_relative(rewards, size, scale=config.advantage_scale)
        samples = [
            batches.Sample(completion, float(advantages[i]), i // size)
            for i, completion in enumerate(completions)
        ]
        mini_batches = [
            [batches.collate(members, bool(config.pack_length), devices.device) for members in mine]
            for mine in batches.deal(samples, config, seed, devices.rank, devices.size)
        ]
        if self.reference:
            with self.reference.swapped_in():
                for micro in (micro for mine in mini_batches for micro in mine):
                    micro.ref_logp = self.learner.logp(micro)
        updates = config.epochs * config.mini_batches
        rates = self.learning_rates[progress.step * updates : (progress.step + 1) * updates]
        learnt = self.learner.learn(mini_batches, rates)

        progress.step += 1
        progress.prompts_seen += groups
        if self.reference and config.reference_tau and progress.step % config.reference_every == 0:
            self.reference.follow(config.reference_tau)
        self.is_half_updated = False
        tied = (advantages.view(groups, size) == 0).all(1)
        return {
            **scoring.summary(completions, rewards),
            "tied_fraction": float(tied.double().mean()),
            **learnt,
            "seconds": time.perf_counter() - started,
        }

    def _evaluate_if_due(self, report: Report) -> None:
        config, step = self.config, self.progress.step
        is_due = _is_multiple(step, config.eval_every) if step else config.eval_on_start
        if self.held_out and (is_due or step == config.steps) and not report.has_evaluated(step):
            # The same draws every time, so that a change in the score is the model's.
            summary = scoring.summary(*self._attempt(self.held_out, f"{config.seed} eval", 1))
            report.log(step, {f"eval_{name}": value for name, value in summary.items()})

    def train(self, report: Report) -> None:
        config, progress = self.config, self.progress
        self._evaluate_if_due(report)
        while progress.step < config.steps:
            values = self._step()
            report.log(progress.step, values)
            step = progress.step
            if step == _PATIENCE and all(row.get("tied_fraction", 1) == 1 for row in report.rows):
                note("no group's rewards have differed yet, so there is nothing to learn from")
            if _is_multiple(step, config.checkpoint_every) or step == config.steps:
                self._save()
            self._evaluate_if_due(report)


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def run(inputs: Inputs) -> list[Row]:
    config, out = inputs.config, inputs.out
    devices = Devices(config)
    with contextlib.ExitStack() as stack:
        devices.on_first(lambda: stack.enter_context(out.locked()))
        devices.on_first(inputs.check_folder_again)
        this = _Run(inputs, devices)
        name = config.push_to_hub
        repository = devices.on_first(lambda: name and export.open_repository(name))
        devices.on_first(lambda: out.begin(config))
        report = Report(out, config, devices, this.progress.step)
        with (
            contextlib.closing(report),
            interrupts.deferred() as this.stop,
            this.saving_on_a_crash(),
        ):
            this.train(report)
        export.save(this.learner, this.tokenizer, out.final)
        devices.on_first(report.plot)
        if repository:
            devices.on_first(lambda: export.upload(out.final, repository))
    return report.rows
