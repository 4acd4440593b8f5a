"""The one training loop."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from trueup.config import Config
from trueup.data.batches import Batches
from trueup.errors import UserError, warn
from trueup.methods.base import Method, timed
from trueup.optimizer import Optimizer, learning_rate
from trueup.records import Group, Metrics, count_tokens
from trueup.run.checkpoints import Checkpoints
from trueup.run.sinks import Sinks

MAX_SKIPPED_IN_A_ROW = 3


@dataclass
class Loop:
    config: Config
    method: Method
    optimizer: Optimizer
    batches: Batches
    held_out: list[Group]
    checkpoints: Checkpoints
    sinks: Sinks

    def run(self, steps_done: int) -> None:
        last, skipped = self.config.train.steps or 0, 0
        if steps_done == 0 and self.held_out:
            self.sinks.log({"step": 0} | evaluate(self.method, self.held_out), [])
        for step in range(steps_done + 1, last + 1):
            metrics, groups = self._step(step)
            if self.held_out and (step == last or _is_due(step, self.config.eval.every)):
                metrics |= evaluate(self.method, self.held_out)
            self.sinks.log(metrics, groups)
            skipped = skipped + 1 if metrics["skipped"] else 0
            if skipped:
                _report_skipped(metrics, give_up=skipped == min(MAX_SKIPPED_IN_A_ROW, last))
            elif _is_due(step, self.config.checkpoint.every):
                self.checkpoints.save(step)

    def _step(self, step: int) -> tuple[Metrics, list[Group]]:
        lr = learning_rate(self.config, step)
        metrics: Metrics = {"step": step, "lr": lr}
        with timed(metrics, "all"):
            groups, prepared = self.method.prepare(next(self.batches), step)
            with timed(metrics, "update"):
                results = [self._update(update, lr) for update in self.method.updates(groups)]
        for name in results[0] if results else ():
            metrics[name] = statistics.fmean(result[name] for result in results)
        metrics["skipped"] = int(not math.isfinite(metrics.get("grad_norm", math.nan)))
        metrics |= {"tokens": count_tokens(groups), "epoch": self.batches.epoch}
        return metrics | prepared, groups

    def _update(self, groups: list[Group], lr: float) -> Metrics:
        """Gradients add up over packs: each target's weight was fixed before packing."""
        sums: dict[str, Any] = defaultdict(float)  # tensors, so that no pack waits for the device
        counts: dict[str, int] = defaultdict(int)
        for pack in self.method.packs(groups):
            loss = self.method.loss(pack)
            self.optimizer.backward(loss.value)
            for name, values in ({"loss": loss.value} | loss.sums | loss.means).items():
                sums[name] += values.detach().sum()
            for name, values in loss.means.items():
                counts[name] += len(values)
        metrics = {name: float(total) / counts.get(name, 1) for name, total in sums.items()}

        loss_is_finite = math.isfinite(metrics["loss"])
        metrics["grad_norm"] = self.optimizer.step(lr, loss_is_finite)
        overflowed = loss_is_finite and not math.isfinite(metrics["grad_norm"])
        if overflowed and self.optimizer.lower_loss_scale():
            return self._update(groups, lr)  # float16: again, rather than lose the batch
        return metrics


def evaluate(method: Method, groups: list[Group]) -> Metrics:
    return {f"eval/{name}": value for name, value in method.evaluate(groups).items()}


def _is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _report_skipped(metrics: Metrics, give_up: bool) -> None:
    if "loss" in metrics:
        cause = "the loss or the gradient is not finite"
        advice = "Lower train.lr; or, with dtype float16, use bfloat16 or float32."
    else:
        cause, advice = "no completion has a reward", "Check the rewards and their columns."
    if give_up:
        raise UserError(
            f"Stopped at step {metrics['step']}: {cause}, step after step. "
            f"Checkpoints are as they were. {advice}"
        )
    warn(f"Step {metrics['step']} was skipped: {cause}.")
