"""A training run from its folder's point of view: claim it, resume, loop, and save the model."""

import uuid
from contextlib import ExitStack

from trueup.errors import UserError, note
from trueup.job import Job
from trueup.learner import Learner
from trueup.loop import Loop
from trueup.preflight import quick
from trueup.records import Group, Metrics
from trueup.run.checkpoints import Checkpoints, find_branch, newest_whole, written_together
from trueup.run.folder import RunFolder, wait_until_seen
from trueup.run.sinks import Sinks
from trueup.signals import Stopped


def train_in(folder: RunFolder, job: Job) -> None:
    """Only the leader touches the folder, but for the processes' parts of a checkpoint."""
    world, fingerprints = job.world, job.fingerprints
    if len({*world.gather(str(fingerprints))}) > 1:
        raise UserError("data.train or model differs between the nodes. Give all the same files.")
    with ExitStack() as held:
        world.led(lambda: held.enter_context(folder.claimed()))
        wait_until_seen(folder.lock, world)
        earlier = world.led(lambda: folder.earlier_run(job.config, fingerprints))
        if world.led(folder.model.exists):
            note(f"This run has already finished. Its model is in {folder.model}.")
            return
        if earlier:
            job.config = folder.with_earlier_choices(job.config)
        run_id = world.led(lambda: earlier.get("run_id", uuid.uuid4().hex[:12]))
        _train(folder, job, fingerprints | {"run_id": run_id}, held)
    note(f"Saved the model in {folder.model}.")


def _train(folder: RunFolder, job: Job, identity: dict[str, str], held: ExitStack) -> None:
    world, origin = job.world, job.origin
    has_own = job.config.resume_from and world.led(lambda: newest_whole(folder.checkpoints))
    branch = None if has_own else find_branch(job.config, origin)
    checks = job.config.check.before_training != "none"
    if checks:
        quick.before_loading(job)
    learner = Learner(job)
    if checks:
        quick.before_training(learner)
    config, backend, method = learner.config, learner.backend, learner.method
    environment = learner.environment()
    world.led(lambda: folder.describe(config, environment | identity))
    layout = "" if backend.name == "single" else f", {world.size} processes under {backend.name}"
    note(
        f"{config.method} on {len(job.batches.groups):,} rows for {config.train.steps:,} steps: "
        f"{environment['trained_parameters']:,} parameters, {config.dtype}, "
        f"on {world.device}{layout}."
    )
    checkpoints = Checkpoints(
        folder.checkpoints, config, backend, job.batches, method.state, origin, learner.save
    )
    steps_done = checkpoints.restore(branch)
    log = _log_nothing
    if world.leads:
        folder.rewind_logs(steps_done)
        sinks = Sinks(folder, config, job.source.tokenizer, identity["run_id"], steps_done)
        log = held.enter_context(sinks).log
    loop = Loop(config, method, backend, job.batches, job.held_out, checkpoints, log)
    if signal := loop.run(steps_done):
        held.close()
        world.gather(None)  # the first process to exit ends the others, so the trackers go first
        raise Stopped(signal)

    parts = map(backend.part, backend.trainable.values())
    if not all(world.gather(all(part.isfinite().all() for part in parts))):
        raise UserError("The trained weights are not finite, so none are saved. Lower train.lr.")
    with written_together(folder.model, world) as path:
        learner.save(path)


def _log_nothing(metrics: Metrics, groups: list[Group]) -> None:
    pass
