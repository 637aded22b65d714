"""A run: sample, score, update and save, step after step."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator, Sequence

import torch
import transformers

import policyhead as ph
from policyhead._sample.job import Completion
from policyhead._train import checkpoints, model, prompts, report
from policyhead._train.distributed import Distributed
from policyhead._train.encoder import EncodedPrompt, Encoder
from policyhead._train.errors import TrainError, note
from policyhead._train.folder import REPLICATED
from policyhead._train.inputs import Inputs
from policyhead._train.interrupts import Interrupts
from policyhead._train.report import Report, Row
from policyhead._train.rewards import Reply, Score, Scores
from policyhead._train.sampler import Sampler
from policyhead._train.update import Learner

# After so many steps without a signal we say so, and after so many time-outs in a row we stop.
_PATIENCE = 5


def run(inputs: Inputs) -> list[Row]:
    config, out = inputs.config, inputs.out
    ranks = Distributed(config)
    with contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(out.locked()))
        ranks.on_first(inputs.check_folder_again)
        this = _Run(inputs, ranks)
        name = config.push_to_hub
        repository = ranks.on_first(lambda: name and checkpoints.open_repository(name))
        log = Report(out, config, ranks, this.progress.step)
        with this.signals:
            with contextlib.closing(log), this.saving_on_an_error():
                this.train(log)
            this.checkpoints.export(out.final)
            ranks.on_first(log.plot)
        if repository:
            ranks.on_first(lambda: checkpoints.upload(out.final, repository, str(config.model)))
    return log.rows


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Run:
    def __init__(self, inputs: Inputs, ranks: Distributed) -> None:
        self.inputs, self.ranks = inputs, ranks
        self.config = config = inputs.config
        if inputs.checkpoint and inputs.progress.layout != ranks.layout:
            raise TrainError(
                f"{inputs.checkpoint} was saved as {inputs.progress.layout}, and cannot go on as "
                f"{ranks.layout}; launch it as before"
            )
        self.progress = dataclasses.replace(
            inputs.progress, layout=ranks.layout, prompts_digest=inputs.prompts.digest
        )
        self.saved_step, self.timeouts_in_a_row = self.progress.step, 0
        self.signals, self.noted_masking = Interrupts(), False

        source = model.Pretrained(config.model)
        teacher_source = model.Pretrained(config.teacher) if config.teacher else None
        contexts = [x.context for x in (source, teacher_source) if x and x.context]
        self.encoder = Encoder(source.tokenizer, config, min(contexts, default=None))
        self.encoder.first(inputs.prompts, prompts.ROWS_TRIED_FIRST)
        self.held_out = self._held_out()

        teacher = teacher_source and model.teacher(teacher_source, source, ranks)
        policy = model.policy(source, config, ranks, self.progress.frozen_towers)
        self.learner = Learner(policy, teacher, inputs.objective, config, ranks)
        self.checkpoints = checkpoints.Checkpoints(inputs.out, self.learner, source)
        if inputs.checkpoint:
            self.checkpoints.restore(inputs.checkpoint, inputs.progress)
            note(f"resuming from {inputs.checkpoint}")
        self.learner.check_model()
        self.sampler = Sampler(
            self.learner.model,
            source.tokenizer,
            config,
            ranks,
            lambda: self.signals.stop_asked,
            teacher,
        )

    def _held_out(self) -> list[EncodedPrompt]:
        """They are all tokenised now, so that a bad one does not wait for the end of the run."""
        if (source := self.inputs.eval_prompts) is None:
            return []
        kept, skipped = self.encoder.first(source, len(source))
        if not kept:
            raise self.encoder.all_too_long(source)
        if skipped:
            note(f"{source.name}: {skipped} of {len(source)} prompts are too long, and skipped")
        return kept

    def train(self, log: Report) -> None:
        config, progress = self.config, self.progress
        self._evaluate_if_due(log)
        while progress.step < config.steps:
            self._step(log)
            step = progress.step
            if step == _PATIENCE and self.inputs.objective.needs_advantages and log.has_only_ties():
                note("no group's rewards have differed yet, so there is nothing to learn from")
            # Before the checkpoint, since a run that resumes from it will not come here again.
            if _is_multiple(step, config.export_every):
                self.checkpoints.export(self.inputs.out.export(step))
            if _is_multiple(step, config.checkpoint_every) or step == config.steps:
                self._save()
            self._evaluate_if_due(log)

    def _step(self, log: Report) -> None:
        config, progress = self.config, self.progress
        started, size = time.perf_counter(), config.group_size
        groups = config.batch_size // size
        chosen, skipped = self.encoder.take(self.inputs.prompts, progress.prompts_seen, groups)
        completions, replies, scores, sampling_seconds = self._roll_out(
            [prompt for prompt in chosen for _ in range(size)],
            f"{config.seed} step {progress.step}",
            size,
        )
        rewards = torch.tensor([score.total for score in scores.each], dtype=torch.float64)
        advantages = ph.advantages.group_relative(rewards, size, scale=config.advantage_scale)
        updating = time.perf_counter()
        learnt = self.learner.learn(completions, advantages, progress.step)
        times = {
            "sampling_seconds": sampling_seconds,
            "update_seconds": time.perf_counter() - updating,
        }
        progress.step += 1
        progress.prompts_seen += groups + skipped
        self.learner.is_half_updated = False

        log.start_writing()
        step = progress.step
        if step in (1, config.steps) or _is_multiple(step, config.log_samples_every):
            log.samples("step", step, replies, scores, size)
        values = report.summary(replies, scores)
        values["tied_fraction"] = float((advantages.view(groups, size) == 0).all(1).double().mean())
        if config.mask_truncated and values["truncated_fraction"] == 1 and not self.noted_masking:
            self.noted_masking = True
            note(
                f"step {step} had no loss, since every completion was truncated and so masked; if "
                "that goes on, raise max_completion_length"
            )
        if config.skip_overlong_prompts:
            values["skipped_prompts"] = skipped
        log.metrics(step, values | learnt | times | {"seconds": time.perf_counter() - started})

    def _evaluate_if_due(self, log: Report) -> None:
        config, step = self.config, self.progress.step
        is_due = _is_multiple(step, config.eval_every) if step else config.eval_on_start
        if self.held_out and (is_due or step == config.steps) and not log.has_evaluated(step):
            # The same draws every time, so that a change in the score is the model's.
            _, replies, scores, _ = self._roll_out(self.held_out, f"{config.seed} eval", 1)
            log.samples("eval", step, replies, scores, 1)
            summary = report.summary(replies, scores)
            log.metrics(step, {f"eval_{name}": value for name, value in summary.items()})

    def _roll_out(
        self, chosen: Sequence[EncodedPrompt], seed: str, group_size: int
    ) -> tuple[list[Completion], list[Reply], Scores, float]:
        """Samples a completion for each prompt, and scores it. Every rank gets all of them.

        The last result is the seconds that sampling took.
        """
        self._stop_if_asked()
        # For the rewards and the objective, which may use the global generators.
        transformers.set_seed(random.Random(f"{seed} {self.ranks.rank}").getrandbits(32))
        started = time.perf_counter()
        completions = self.sampler([prompt.ids for prompt in chosen], seed)
        seconds = time.perf_counter() - started
        self._stop_if_asked()
        replies = [
            Reply(prompt, self.sampler.text_of(x), x.ids, not x.has_stopped)
            for (prompt, _), x in zip(chosen, completions, strict=True)
        ]
        try:
            scores = self._score(replies, group_size)
        except TrainError:
            self._stop_if_asked()  # Ctrl-C also reaches the programs that a reward runs
            raise
        self._stop_if_asked()
        self._count_timeouts(replies[::group_size], scores.each[::group_size])
        return completions, replies, scores, seconds

    def _score(self, replies: Sequence[Reply], group_size: int) -> Scores:
        """The ranks share the work, but a group is never split between calls of a reward."""
        config, progress = self.config, self.progress
        groups = self.ranks.share_of(range(len(replies) // group_size))
        mine = replies[groups.start * group_size : groups.stop * group_size]
        state = transformers.TrainerState(
            global_step=progress.step,
            max_steps=config.steps,
            epoch=progress.prompts_seen / len(self.inputs.prompts),
            is_world_process_zero=self.ranks.rank == 0,
            is_local_process_zero=self.ranks.accelerator.is_local_main_process,
        )
        parts = self.ranks.on_all(
            lambda: self.inputs.rewards(mine, group_size, state, self.signals)
        )
        return Scores(
            each=[score for part in parts for score in part.each],
            metrics=[metric for part in parts for metric in part.metrics],
        )

    def _count_timeouts(self, replies: Sequence[Reply], scores: Sequence[Score]) -> None:
        """Takes one completion of each group. Only a step that lost them all counts as failed."""
        late = [x.prompt.where for x, score in zip(replies, scores, strict=True) if score.timed_out]
        self.timeouts_in_a_row = self.timeouts_in_a_row + 1 if len(late) == len(scores) else 0
        if late:
            names = " and ".join(sorted({name for score in scores for name in score.timed_out}))
            seconds = self.config.reward_timeout
            message = f"reward {names} took longer than reward_timeout ({seconds:g} s)"
            if self.timeouts_in_a_row == _PATIENCE:
                raise TrainError(f"{message} on every group, {_PATIENCE} times in a row")
            note(
                f"{message}, which leaves {len(late)} of {len(scores)} groups unscored; the first "
                f"is that of {late[0]}"
            )

    def _save(self) -> str:
        """Saves the last finished step, and says where the run can go on from."""
        if self.saved_step < self.progress.step:
            self.checkpoints.save(self.progress)
            self.saved_step = self.progress.step
        path = self.inputs.out.checkpoint(self.saved_step)
        return f"--resume goes on from {path}" if self.saved_step else "no step was finished"

    def _stop_if_asked(self) -> None:
        """Call it only between steps' updates, when the weights are those of a finished step."""
        if any(self.ranks.gather(self.signals.stop_asked)):
            note(f"stopped; {self._save()}")
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def saving_on_an_error(self) -> Iterator[None]:
        """A TrainError reaches all ranks, so they save together.

        After any other, such as running out of memory, other processes would not join the save.
        """
        try:
            yield
        except Exception as error:
            is_alone = self.ranks.size == 1 and self.ranks.layout == REPLICATED
            outcome = None
            if (is_alone or isinstance(error, TrainError)) and not self.learner.is_half_updated:
                with contextlib.suppress(TrainError):  # the first error matters more
                    outcome = self._save()
            if outcome and isinstance(error, TrainError):
                raise TrainError(f"{error}; {outcome}") from error.__cause__
            if outcome:
                note(f"failed; {outcome}")
            raise
