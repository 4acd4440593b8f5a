"""Turns the settings that are given in epochs or shares into steps."""

import math
from typing import Any

from trueup.config import Config
from trueup.errors import UserError, warn


def resolve_schedule(config: Config, steps_per_epoch: int) -> dict[str, Any]:
    train = config.train
    steps = train.steps or _round_up((train.epochs or 1) * steps_per_epoch)
    if (train.warmup_steps or 0) > steps:
        warn(f"train.warmup_steps is above the run's {steps} steps, so train.lr is never reached.")
    if train.min_lr > config.lr:
        raise UserError(f"train.min_lr is above train.lr, which is {config.lr}.")
    by_epoch = (name for name in ("eval", "checkpoint") if getattr(config, name).every == "epoch")
    return {f"{name}.every": steps_per_epoch for name in by_epoch} | {
        "train.steps": steps,
        "train.epochs": None,
        "train.warmup_steps": train.warmup_steps or _round_up((train.warmup_ratio or 0) * steps),
        "train.warmup_ratio": None,
        "train.lr": config.lr,
        "train.schedule": config.schedule,
    }


def _round_up(value: float) -> int:
    return math.ceil(value * (1 - 1e-12))  # 0.07 * 100 is a little over 7
