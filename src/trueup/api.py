"""`train`, `evaluate` and `export`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trueup import loop
from trueup.config import Config
from trueup.errors import UserError
from trueup.job import Job
from trueup.launch import launch
from trueup.learner import Learner
from trueup.model.export import export
from trueup.parallel.world import World
from trueup.records import Metrics
from trueup.run.folder import RunFolder
from trueup.run.trackers import check_installed
from trueup.training import train_in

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
    return launch(_train, config)


def evaluate(config: Config) -> Metrics:
    """Scores `model` on `data.eval`. It writes no run folder."""
    config.require("data.eval")
    return launch(_evaluate, config)


def _train(config: Config, world: World) -> Result:
    job, folder = Job(config, training=True, world=world), RunFolder(str(config.output))
    with closing(job.scorer), _memory_advice():
        train_in(folder, job)
    return Result(folder.path, folder.model, world.led(folder.read_metrics))


def _evaluate(config: Config, world: World) -> Metrics:
    job = Job(config, training=False, world=world)
    with closing(job.scorer), _memory_advice():
        return loop.evaluate(Learner(job).method, job.held_out)


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device ran out of memory. Lower train.tokens_per_pack or rollout.kv_memory_gb, "
            "or set train.activation_checkpointing=true, parallel.backend=fsdp, parallel.sequence "
            "or parallel.offload: none changes the update. Or use lora."
        ) from error
