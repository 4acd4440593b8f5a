"""`train`, `check`, `evaluate`, `predict` and `export`."""

import gc
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trueup import preflight
from trueup.batch.records import Metrics
from trueup.config import Config, load_config
from trueup.config.files import config_to_score
from trueup.device import CPU, naming_out_of_memory, plain_torch
from trueup.distributed.world import World
from trueup.errors import Problems, UserError, warnings_given
from trueup.launch import launch, resolve_launch
from trueup.preflight.findings import Findings
from trueup.preflight.inspection import checked_learner, inspect
from trueup.run.export import export
from trueup.run.folder import RunFolder
from trueup.run.transcript import Transcript
from trueup.signals import outliving_the_terminal
from trueup.training.assemble import Learner
from trueup.training.evaluation import Evaluation, evaluate_sets
from trueup.training.job import Job
from trueup.training.loop import Deadline
from trueup.training.prediction import file_to_predict, job_to_predict, predict_into
from trueup.training.resume import train_in

__all__ = ["Findings", "Result", "check", "evaluate", "export", "predict", "train"]
Settings = Config | str | os.PathLike[str]  # or a YAML file of them


@dataclass(frozen=True)
class Result:
    output: Path
    model: Path
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    @property
    def finished(self) -> bool:
        """False if it has stopped at `train.max_hours`, and so has no model yet."""
        return self.model.exists()


@plain_torch()
def train(config: Settings) -> Result:
    """Trains, or resumes the same run where it left off, and saves the model."""
    config, started = _loaded(config), time.time()
    config.require("output", "data.train")
    if config.check.before_training == "full" and not RunFolder(str(config.output)).model.exists():
        check(config.replace({"check.weights": True}))
        gc.collect()  # the rehearsal's models
    problems = Problems()
    settled = resolve_launch(config, problems)
    if problems:  # no process will start, so the job's other problems are found here
        inspect(settled, World(CPU), problems)
        problems.raise_any()
    return launch(partial(_train, started=started), config)


@plain_torch()
def check(config: Settings, known_problems: Sequence[str] = ()) -> Findings:
    """Rehearses the job and prints what it finds. One `UserError` has all of the problems."""
    config = _loaded(config)
    warnings_given.clear()
    findings, rehearses = Findings(Problems(known_problems)), preflight.loads_weights(config)
    settled = resolve_launch(
        config, findings.problems, here=rehearses or not config.check.device_gb
    )
    if rest := preflight.without_weights(settled, findings):
        findings = launch(partial(_advised, rest), config)
    findings.warnings = list(dict.fromkeys(warnings_given + findings.warnings))
    preflight.conclude(findings, rehearses)
    return findings


def evaluate(config: Settings) -> Metrics:
    """Scores `model`, or the run that a path names, on `data.eval`. It writes no run folder."""
    return evaluation(config).metrics


@plain_torch()
def evaluation(config: Settings) -> Evaluation:
    return launch(_evaluate, _to_score(config))


@plain_torch()
def predict(config: Settings) -> Path:
    """Answers each row of `data.eval` into the JSONL file `output`, and returns that file."""
    config = _to_score(config)
    config.require("output")
    return launch(_predict, config)


def _to_score(config: Settings) -> Config:
    is_a_path = isinstance(config, str | os.PathLike)
    config = config_to_score([str(config)]) if is_a_path else _loaded(config)
    config.require("data.holdout" if config.data.holdout else "data.eval")
    return config


def _loaded(config: Settings) -> Config:
    if isinstance(config, str | os.PathLike):
        return load_config([os.fspath(config)])
    if not isinstance(config, Config):
        raise UserError(f"Expected a trueup.Config or a YAML file's path, not {config!r:.60}.")
    return config


@outliving_the_terminal()
def _train(config: Config, world: World, started: float = 0.0) -> Result:
    problems, folder = Problems(), RunFolder(str(config.output))
    with (transcript := Transcript(config)).recording(world.is_main):
        job = inspect(config, world, problems)
        Problems(problem for theirs in world.gather(problems) for problem in theirs).raise_any()
        assert job
        with closing(job.scorer), _memory_advice():
            deadline = Deadline(config.train.max_hours, started)
            train_in(folder, job, checked_learner, transcript, deadline)
    return Result(folder.path, folder.model, world.on_main(folder.read_metrics))


def _evaluate(config: Config, world: World) -> Evaluation:
    job = Job(config, training=False, world=world)
    with closing(job.scorer), _memory_advice():
        return evaluate_sets(Learner(job).trainer, job.template, job.held_out)


def _predict(config: Config, world: World) -> Path:
    path, job = file_to_predict(str(config.output)), job_to_predict(config, world)
    with closing(job.scorer), _memory_advice():
        return predict_into(path, job)


def _advised(task: preflight.Task, config: Config, world: World) -> Findings:
    with _memory_advice():
        findings = task(config, world)
    findings.warnings += warnings_given  # this may be another process
    return findings


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        with naming_out_of_memory():
            yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The device ran out of memory. Lower train.tokens_per_pack or rollout.kv_memory_gb, "
            "or set train.activation_checkpointing=true, parallel.backend=fsdp, parallel.sequence "
            "or parallel.offload: none changes the update. Or use lora."
        ) from error
