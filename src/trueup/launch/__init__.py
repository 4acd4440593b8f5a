"""Starts a job's processes, or joins those of an outside launcher, and runs a task on each."""

import os
from importlib.util import find_spec
from typing import TypeVar

import torch

from trueup.config import Config
from trueup.config.deepspeed import with_deepspeed_file
from trueup.device import pick_device
from trueup.errors import UserError
from trueup.launch.joining import Task, run_alone, run_under_torchrun
from trueup.launch.local import run_local
from trueup.parallel.world import World
from trueup.signals import Stopped, stop

T = TypeVar("T")


def launch(task: Task[T], config: Config) -> T:
    """Returns the leader's result."""
    try:
        return _launch(task, config)
    except Stopped as stopped:
        stop(*stopped.args)


def _launch(task: Task[T], config: Config) -> T:
    settings = config.parallel
    for needed in {"deepspeed", "ray"} & {settings.named_backend, settings.launcher}:
        if find_spec(needed) is None:
            raise UserError(f"parallel: this needs {needed}. Install trueup[{needed}].")
    config = with_deepspeed_file(config)
    if settings.launcher == "ray":
        if "WORLD_SIZE" in os.environ:
            raise UserError("parallel.launcher is ray, which starts the processes. Drop torchrun.")
        from trueup.launch.on_ray import run_on_ray

        return run_on_ray(task, config)

    if outside := int(os.environ.get("WORLD_SIZE", 0)):
        if settings.processes not in (None, outside):
            raise UserError(
                f"parallel.processes is {settings.processes}, but the launcher started {outside}."
            )
        return run_under_torchrun(task, config.with_processes(outside))

    accelerators = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if (settings.processes or 0) > accelerators > 0:
        raise UserError(
            f"parallel.processes is {settings.processes}, but this machine has {accelerators} "
            "accelerators. For several machines, use torchrun or parallel.launcher=ray."
        )
    config = config.with_processes(settings.processes or accelerators or 1)
    if config.parallel.processes != 1:
        return run_local(task, config)
    if settings.named_backend in ("fsdp", "deepspeed"):
        return run_alone(task, config)
    return task(config, World(pick_device()))
