"""Assembles a job in the order that finds mistakes soonest: the weights load last."""

import math
import os
import platform
from importlib.metadata import version
from typing import Any

from trueup.config import Config
from trueup.data.batches import Batches
from trueup.data.groups import load_groups
from trueup.data.lengths import length_of, settle_max_length
from trueup.data.template import Template
from trueup.device import fastest_dtype, pick_device
from trueup.errors import UserError
from trueup.methods.base import Method
from trueup.methods.grpo import Grpo
from trueup.methods.rollouts import Rollouts
from trueup.methods.sft import Sft
from trueup.model.load import load_policy, warn_if_cannot_stop
from trueup.model.lora import settle_lora
from trueup.model.memory import settle_memory
from trueup.model.source import find_model
from trueup.rewards import Scorer

LIBRARIES = ("trueup", "torch", "transformers", "peft")


class Job:
    """`config` starts as the user's, and has every `auto` resolved once the method is loaded."""

    def __init__(self, config: Config, training: bool) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("trueup runs in one process. Start it without a launcher.")
        self.training, self.device = training, pick_device()
        self.scorer = Scorer(config.rewards)
        self.source = source = find_model(config)
        self.template = Template(source.tokenizer, source.stop_ids, config.data.chat is not False)
        self.config = config = config.replace(
            {
                "dtype": fastest_dtype(self.device) if config.dtype == "auto" else config.dtype,
                "lora": settle_lora(config, source),
                "data.chat": self.template.is_chat
                if config.data.chat == "auto"
                else config.data.chat,
                "data.max_length": settle_max_length(config, source.context_length),
            }
        )
        sources = {
            "data.train": config.data.train if training else [],
            "data.eval": config.data.eval,
        }
        groups = {}
        for name in sources:
            groups[name] = load_groups(
                sources[name], name, self.template, config, source.context_length
            )
            self.scorer.check_columns(groups[name], name)
        self.batches, self.held_out = Batches(groups["data.train"], config), groups["data.eval"]
        if training:
            self.config = config.replace(_settle_schedule(config, self.batches.per_epoch))

    def load_method(self) -> Method:
        policy = load_policy(self.source, self.config, self.device, self.training)
        end_of_turn = self.template.end_of_turn
        if self.training and self.template.is_chat and end_of_turn is not None:
            warn_if_cannot_stop(policy, end_of_turn, self.source.tokenizer.decode([end_of_turn]))
        longest = max(length_of(g, self.config) for g in self.batches.groups + self.held_out)
        self.config = self.config.replace(settle_memory(self.config, policy, longest))
        if self.training and self.config.train.activation_checkpointing:
            policy.checkpoint_activations()
        if self.config.method == "sft":
            return Sft(policy, self.config)
        return Grpo(policy, self.config, Rollouts(policy, self.template, self.scorer, self.config))

    def environment(self, method: Method) -> dict[str, Any]:
        return {
            "world_size": 1,
            "backend": "single",
            "device": str(self.device),
            "dtype": self.config.dtype,
            "attention": "packed" if method.policy.packed else "stock",
            "trained_parameters": sum(p.numel() for p in method.policy.trainable.values()),
            "versions": {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        }


def _settle_schedule(config: Config, steps_per_epoch: int) -> dict[str, Any]:
    train = config.train
    steps = train.steps or _round_up((train.epochs or 1) * steps_per_epoch)
    if train.min_lr > config.lr:
        raise UserError(f"train.min_lr is above train.lr, which is {config.lr}.")
    return {
        "train.steps": steps,
        "train.epochs": None,
        "train.warmup_steps": train.warmup_steps or _round_up((train.warmup_ratio or 0) * steps),
        "train.warmup_ratio": None,
        "train.lr": config.lr,
        "train.schedule": config.schedule,
    }


def _round_up(value: float) -> int:
    return math.ceil(value * (1 - 1e-12))  # 0.07 * 100 is a little over 7
