"""`train`, `evaluate` and `export`."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trueup import loop
from trueup.atomic import written_whole
from trueup.config import Config
from trueup.errors import UserError, note
from trueup.job import Job
from trueup.model.export import export
from trueup.optimizer import Optimizer
from trueup.records import Metrics
from trueup.run.checkpoints import Checkpoints
from trueup.run.folder import RunFolder
from trueup.run.sinks import Sinks
from trueup.run.trackers import check_installed

__all__ = ["Result", "evaluate", "export", "train"]


@dataclass(frozen=True)
class Result:
    output: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(config: Config) -> Result:
    """Trains, or resumes the same run where it left off, and saves the model."""
    config.require("output", "data.train")
    check_installed(config.log)
    job, folder = Job(config, training=True), RunFolder(str(config.output))
    with closing(job.scorer), folder.claimed(), _memory_advice():
        identity = {
            "data_fingerprint": job.batches.fingerprint(),
            "model_fingerprint": job.source.fingerprint(),
        }
        earlier = folder.earlier_run(job.config, identity)
        if folder.model.exists():
            note(f"This run has already finished. Its model is in {folder.model}.")
        else:
            _train(job, folder, identity | {"run_id": earlier.get("run_id", uuid.uuid4().hex[:12])})
        return Result(folder.path, folder.model, folder.read_metrics())


def evaluate(config: Config) -> Metrics:
    """Scores `model` on `data.eval`, and writes nothing."""
    config.require("data.eval")
    job = Job(config, training=False)
    with closing(job.scorer), _memory_advice():
        return loop.evaluate(job.load_method(), job.held_out)


def _train(job: Job, folder: RunFolder, identity: dict[str, str]) -> None:
    method = job.load_method()
    config, environment = job.config, job.environment(method)
    folder.describe(config, environment | identity)
    note(
        f"{config.method} on {len(job.batches.groups):,} rows for {config.train.steps:,} steps: "
        f"{environment['trained_parameters']:,} parameters, {config.dtype}, on {job.device}."
    )
    optimizer = Optimizer(method.trainable, config)
    checkpoints = Checkpoints(
        folder.checkpoints, config.checkpoint.keep, optimizer, job.batches, method.state
    )
    steps_done = checkpoints.restore_newest()
    folder.rewind_logs(steps_done)
    with Sinks(folder, config, job.source.tokenizer, identity["run_id"], steps_done) as sinks:
        loop.Loop(config, method, optimizer, job.batches, job.held_out, checkpoints, sinks).run(
            steps_done
        )
        if not all(parameter.isfinite().all() for parameter in method.trainable.values()):
            raise UserError(
                "The trained weights are not finite, so none are saved. Lower train.lr."
            )
        with written_whole(folder.model) as path:
            job.save(method, path)
    note(f"Saved the model in {folder.model}.")


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device ran out of memory. Lower train.tokens_per_pack or rollout.kv_memory_gb, "
            "or set train.activation_checkpointing=true: none changes the update. Or use lora."
        ) from error
