"""The one training loop."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from trueup import signals
from trueup.batch.records import Group, Metrics, count_tokens, timed
from trueup.config import Config
from trueup.data.dataset import Batches
from trueup.engine.backend import Backend
from trueup.engine.optimizer import learning_rate
from trueup.engine.runner import Totals, read
from trueup.errors import SharedError, UserError, first_line, note, warn
from trueup.methods.base import plain
from trueup.run.alarms import Alarms
from trueup.run.checkpoints import Checkpoints
from trueup.run.sinks import Sinks
from trueup.training.trainer import Trainer

MAX_SKIPPED_IN_A_ROW = 3
OUT_OF_TIME = -1
SPARE_TIME = 0.01  # of train.max_hours, for a first checkpoint that is slower than any step


@dataclass
class Finished:
    """The last step that was taken whole, and how things stood after it."""

    step: int
    updates: int
    batches_drawn: int
    method_state: dict[str, Any]
    unevaluated: Metrics | None = None


@dataclass
class Deadline:
    """It leaves room for the slowest step so far, with its evaluation and its checkpoint."""

    hours: float | None
    started: float  # by the clock, since another process may have read it
    slowest: float = 0.0
    looked: float | None = None

    def is_near(self, writing: float = 0.0) -> bool:
        """`writing` has the seconds of a checkpoint that no step has waited for."""
        now = time.time()
        self.slowest, self.looked = max(self.slowest, now - (self.looked or now) + writing), now
        room = 3600 * (self.hours or math.inf) * (1 - SPARE_TIME)
        return now + 2 * self.slowest > self.started + room


@dataclass
class Loop:
    config: Config
    trainer: Trainer
    backend: Backend
    batches: Batches
    evaluate: Callable[[int], Metrics] | None  # at a step; it saves its rows
    checkpoints: Checkpoints
    sinks: Sinks | None  # the main process has them
    callbacks: Callable[[Metrics, Path | None], set[str]]
    deadline: Deadline
    finished: Finished | None = None
    last: int = 0  # the step that the run ends at

    @signals.deferring_stops()
    def run(self, steps_done: int, is_new: bool, unevaluated: Metrics | None) -> int | None:
        """Returns the signal, if one has stopped it early; or OUT_OF_TIME."""
        try:
            ending = self._run(steps_done, is_new, unevaluated)
            self.checkpoints.background.wait()
            return ending
        except signals.Stopped as stopped:
            note("The rewards were broken off, and with them this step. The same command resumes.")
            self._save_finished()
            return int(stopped.args[0])
        except (Exception, SystemExit) as error:
            # Saving takes every process, and no shards that are gathered halfway through a pass.
            is_alone = self.backend.world.size == 1
            is_between_passes = isinstance(error, UserError) or not self.backend.lockstep
            if isinstance(error, SharedError) or (is_alone and is_between_passes):
                self._save_finished()
            raise
        finally:
            try:
                self.checkpoints.background.wait()
            except Exception as error:  # the first failure is the one to report
                warn(f"Step {self.checkpoints.tried} could not be saved: {first_line(error)}")

    def _run(self, steps_done: int, is_new: bool, unevaluated: Metrics | None) -> int | None:
        self.last, skipped, alarms = self.config.train.steps or 0, 0, Alarms(self.config)
        self.deadline.slowest = self.checkpoints.slowest
        self.deadline.is_near()
        if is_new and self.evaluate:
            metrics = {"step": steps_done} | self.evaluate(steps_done)
            if self.sinks:
                self.sinks.log(metrics, [])
            self.checkpoints.is_best(metrics, is_start=True)  # a wrong name is noticed now
        if unevaluated:
            self._evaluate_and_log(unevaluated, [])
            self.checkpoints.save(steps_done)
        step = steps_done
        if self.checkpoints.is_out_of_patience or self.checkpoints.is_stopped:
            self.last = step
        self.deadline.is_near()
        while (step := step + 1) <= self.last:
            metrics, groups = take_step(self.trainer, self.batches, step, self.batches.read_ahead)
            metrics["epoch"] = self.batches.epoch
            skipped = 0 if math.isfinite(metrics["grad_norm"]) else skipped + 1
            if not skipped:
                counts = self.backend.optimizer.steps, self.batches.drawn
                self.finished = Finished(step, *counts, plain(self.trainer.state), metrics)
            is_best, is_asked_for = self._evaluate_and_log(metrics, groups)
            alarms.watch(metrics)
            if skipped:
                limit = min(2, step) if step == self.last else MAX_SKIPPED_IN_A_ROW
                _report_not_finite(step, give_up=skipped >= limit)
            elif metrics["skipped"] and metrics["grad_norm"]:
                warn(f"Step {step}: {metrics['skipped']} updates were not finite, and are skipped.")
            is_late = self.deadline.is_near(self.checkpoints.background.seconds)
            own = signals.requested + [OUT_OF_TIME] * is_late
            self.checkpoints.slowest = self.deadline.slowest
            stops = [number for theirs in self.backend.world.gather(own) for number in theirs]
            is_due = not skipped and self.checkpoints.is_due(step)
            if is_best or is_due or is_asked_for or stops:
                goes_on = not stops and step < self.last
                self.checkpoints.save(step, is_kept=is_asked_for, goes_on=goes_on)
            self.checkpoints.background.check()
            if stops and step < self.last:
                why = ", to keep within train.max_hours" * (max(stops) == OUT_OF_TIME)
                note(f"Stopped after step {step}{why}. The same command resumes.")
                return max(stops)
        return None

    def _evaluate_and_log(self, metrics: Metrics, groups: list[Group]) -> tuple[bool, bool]:
        """Returns whether the step is the best so far, and whether a checkpoint is asked for."""
        step, every = int(metrics["step"]), int(self.config.eval.every or 0)
        is_due = step == self.last or (every and step % every == 0)

        def is_best() -> bool:
            return math.isfinite(metrics["grad_norm"]) and self.checkpoints.is_best(metrics)

        try:
            metrics |= self.evaluate(step) if self.evaluate and is_due else {}
            if self.config.callbacks:  # they may read it
                self.checkpoints.background.wait()
            written, self.checkpoints.newest = self.checkpoints.newest, None
            wishes, best = self.callbacks(metrics, written), is_best()
            self.checkpoints.is_stopped = "stop" in wishes
            if self.checkpoints.is_out_of_patience and step < self.last:
                note(f"The run is finished at step {step}: checkpoint.best.patience has run out.")
                wishes.add("stop")
            elif "stop" in wishes and step < self.last:
                note(f"A callback has finished the run at step {step}.")
            if "stop" in wishes and step < self.last:
                self.last = step
                if self.evaluate and not is_due:
                    metrics |= self.evaluate(step)
                    best = best or (self.checkpoints.goes_by_evaluation and is_best())
        finally:
            if self.sinks:
                self.sinks.log(metrics, groups)
        if self.finished:
            self.finished.unevaluated = None
        is_last = "stop" in wishes and self.config.checkpoint.every is not None
        return best, "save" in wishes or is_last

    def _save_finished(self) -> None:
        """Unless the step that failed has moved the weights already."""
        finished, optimizer = self.finished, self.backend.optimizer
        if not finished or finished.step <= self.checkpoints.tried:
            return
        if optimizer.is_stepping or optimizer.steps != finished.updates:
            return
        self.batches.drawn = finished.batches_drawn
        self.trainer.state.clear()
        self.trainer.state.update(finished.method_state)
        try:
            self.checkpoints.save(finished.step, finished.unevaluated)
        except Exception as error:  # the first failure is the one to report
            warn(f"Step {finished.step} could not be saved: {first_line(error)}")
        else:
            note(f"Saved step {finished.step}. The same command resumes.")


def take_step(
    trainer: Trainer,
    batches: Iterator[list[Group]],
    step: int,
    meanwhile: Callable[[], object] = lambda: None,
) -> tuple[Metrics, list[Group]]:
    lr, backend = learning_rate(trainer.config, step), trainer.runner.backend
    metrics: Metrics = {"step": step, "lr": lr, "loss": 0.0, "grad_norm": 0.0}
    with timed(metrics, "all"):
        context = trainer.step(step, batches)
        updates = trainer.updates(groups := trainer.method.collect(context), context)
        with timed(metrics, "update"):
            results = []
            for index, some in enumerate(updates):
                with backend.dropping((trainer.config.seed, step, index)):
                    work = partial(trainer.forward_backward, some)
                    results.append(update(backend, work, lr, meanwhile))
        if trainer.rollouts:  # so that nothing is under way between steps
            trainer.rollouts.wait_for_next(context.metrics)
    made = [result for result in results if math.isfinite(result["grad_norm"])]
    for name in results[0] if results else ():
        metrics[name] = statistics.fmean(result[name] for result in made or results)
    metrics["skipped"] = len(results) - len(made) if results else 1
    if backend.optimizer.scales_loss:
        metrics["loss_scale"] = backend.optimizer.loss_scale
    trainer.state |= plain(trainer.state)
    metrics["tokens"] = count_tokens(groups)
    return metrics | plain(context.metrics, "step.metrics"), groups


def update(
    backend: Backend,
    forward_backward: Callable[[], Totals],
    lr: float,
    meanwhile: Callable[[], object] = lambda: None,
) -> Metrics:
    """`forward_backward` leaves the gradients, and returns the loss among its metrics."""
    optimizer, before = backend.optimizer, backend.optimizer.numbers()
    while True:
        totals = forward_backward()
        optimizer.is_stepping = True
        totals["grad_norm"] = optimizer.step(lr, totals["loss"])
        meanwhile()  # the device is still at work
        metrics = read(totals)
        if is_made := math.isfinite(metrics["grad_norm"]):
            optimizer.count_step()
        optimizer.is_stepping = False
        if is_made:
            return metrics
        # float16: again at a lower scale, rather than lose the batch.
        if not (math.isfinite(metrics["loss"]) and optimizer.lower_loss_scale()):
            optimizer.restore_numbers(before)  # the scale was not the cause
            return metrics


def _report_not_finite(step: int, give_up: bool) -> None:
    cause = "the loss or the gradient is not finite"
    if give_up:
        raise SharedError(
            f"Stopped at step {step}: {cause}, step after step. None of those changed the weights. "
            "Lower train.lr; or, with dtype float16, use bfloat16 or float32."
        )
    warn(f"Step {step} was skipped: {cause}.")
