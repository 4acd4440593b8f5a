"""Assembles a job in the order that finds mistakes soonest: the weights load last."""

import math
import os
import platform
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from trueup.config import Config
from trueup.config.sections import Source
from trueup.data.batches import Batches
from trueup.data.groups import load_groups
from trueup.data.lengths import length_of, settle_max_length
from trueup.data.template import Template
from trueup.device import fastest_dtype, pick_device
from trueup.errors import UserError, warn
from trueup.methods.base import Method
from trueup.methods.dpo import Dpo
from trueup.methods.gpg import Gpg
from trueup.methods.grpo import Grpo
from trueup.methods.kto import Kto
from trueup.methods.ppo import Ppo
from trueup.methods.reward import Reward
from trueup.methods.rollouts import Rollouts
from trueup.methods.sft import Sft
from trueup.model.load import Loader, warn_if_cannot_stop
from trueup.model.lora import adapter_settings, settle_lora
from trueup.model.memory import settle_memory
from trueup.model.policy import Policy, ScalarModel
from trueup.model.save import reward_tokenizer, save_policy, save_reward_model
from trueup.model.source import ModelSource, find_model
from trueup.records import Group, completions_of
from trueup.rewards import Scorer

OFFLINE: dict[str, type[Method]] = {"sft": Sft, "dpo": Dpo, "kto": Kto}
LIBRARIES = ("trueup", "torch", "transformers", "peft")


class Job:
    """`config` starts as the user's, and has every `auto` resolved once the method is loaded."""

    def __init__(self, config: Config, training: bool) -> None:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise UserError("trueup runs in one process. Start it without a launcher.")
        self.training, self.device = training, pick_device()
        self.scorer = Scorer(config.rewards)
        self.source = source = find_model(config.model, config.revision, config.context_length)
        self._check_kind_of_model(config)
        self.template = Template(source.tokenizer, source.stop_ids, config.data.chat is not False)
        self.config = config = self._settle(config.with_preset())

        self.batches = Batches(
            self._load(config.data.train if training else [], "data.train"), config
        )
        names = dict.fromkeys(source.name for source in config.data.eval)
        self.held_out = {
            name or "": self._load([s for s in config.data.eval if s.name == name], "data.eval")
            for name in names
        }
        if training:
            self.config = config.replace(_settle_schedule(config, self.batches.per_epoch))
        if config.method == "reward":
            last_tokens = {completion.ids[-1] for completion in completions_of(self.batches.groups)}
            self.reward_tokenizer = reward_tokenizer(source, last_tokens, self.template.is_chat)

    def load_method(self) -> Method:
        config = self.config
        loader = Loader(self.device, getattr(torch, config.dtype), config.seed)
        if config.method == "reward":
            model = loader.scalar(self.source, config.lora, self.training)
            self._settle_memory([model.body])
            return Reward(model, self.config)

        policy = loader.policy(self.source, config.lora, self.training)
        end_of_turn = self.template.end_of_turn
        if self.training and self.template.is_chat and end_of_turn is not None:
            warn_if_cannot_stop(policy, end_of_turn, self.source.tokenizer.decode([end_of_turn]))
        for reward_model in self.scorer.models:
            reward_model.load(loader)
        critic = None
        if self.training and config.method == "ppo" and config.ppo.critic == "separate":
            start = self._critics_start() or self.source
            critic = loader.scalar(
                start, config.lora and (adapter_settings(start) or config.lora), True
            )
        self._settle_memory([policy, critic.body] if critic else [policy])

        if not config.is_rl:
            return OFFLINE[config.method](policy, self.config)
        rollouts = Rollouts(policy, self.template, self.scorer, self.config)
        if config.method == "ppo":
            return Ppo(policy, self.config, rollouts, critic or ScalarModel.on(policy))
        return {"grpo": Grpo, "gpg": Gpg}[config.method](policy, self.config, rollouts)

    def save(self, method: Method, folder: Path) -> None:
        if isinstance(method, Reward):
            save_reward_model(method.model, self.source, self.reward_tokenizer, folder)
        else:
            save_policy(method.policy, self.source, self.template.stop_ids, folder)

    def environment(self, method: Method) -> dict[str, Any]:
        return {
            "world_size": 1,
            "backend": "single",
            "device": str(self.device),
            "dtype": self.config.dtype,
            "attention": "packed" if method.policy.packed else "stock",
            "trained_parameters": sum(p.numel() for p in method.trainable.values()),
            "versions": {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES},
        }

    def _check_kind_of_model(self, config: Config) -> None:
        if self.source.is_classifier and config.method != "reward":
            raise UserError(
                f"model: {config.model} is a reward model. To be rewarded by it, name it in "
                "rewards, as {model: ...}; to train or evaluate it, set method=reward."
            )
        needs_reference = config.method == "kto" or (
            config.method == "dpo" and config.dpo.needs_reference
        )
        if needs_reference and not self.training:
            warn(
                f"{config.method} measures a model against its own start, so outside a run these "
                "metrics say nothing. A run's own are in its metrics.jsonl."
            )

    def _settle(self, config: Config) -> Config:
        settled = {
            "dtype": fastest_dtype(self.device) if config.dtype == "auto" else config.dtype,
            "lora": settle_lora(config, self.source),
            "data.max_length": settle_max_length(config, self.source.context_length),
            "rollout.samples": config.samples,
        }
        if config.data.chat == "auto":
            settled["data.chat"] = self.template.is_chat
        if config.ppo.critic == "auto":
            settled["ppo.critic"] = "separate" if self._critics_start() else "head"
        return config.replace(settled)

    def _critics_start(self) -> ModelSource | None:
        """A reward model that can read the policy's own tokens."""
        vocabulary = self.source.tokenizer.get_vocab
        usable = (model.source for model in self.scorer.models if model.reads_packs)
        return next((s for s in usable if s.tokenizer.get_vocab() == vocabulary()), None)

    def _load(self, sources: list[Source], setting: str) -> list[Group]:
        groups = load_groups(
            sources, setting, self.template, self.config, self.source.context_length
        )
        self.scorer.check_columns(groups, setting)
        rows = self.source.embedding_rows
        for group in groups if len(self.source.tokenizer) > rows else ():
            token = max(chain(group.prompt, *(c.ids for c in group.completions)))
            if token >= rows:
                raise UserError(
                    f"{group.row and group.row.origin}: the model has no embedding for "
                    f"{self.source.tokenizer.decode([token])}, though its tokenizer has that token."
                )
        return groups

    def _settle_memory(self, trained: list[Policy]) -> None:
        sets = (self.batches.groups, *self.held_out.values())
        longest = max(length_of(group, self.config) for groups in sets for group in groups)
        self.config = self.config.replace(settle_memory(self.config, trained, longest))
        for reward_model in self.scorer.models:
            reward_model.tokens_per_pack = int(self.config.train.tokens_per_pack)
        if self.training and self.config.train.activation_checkpointing:
            for model in trained:
                model.checkpoint_activations()


def _settle_schedule(config: Config, steps_per_epoch: int) -> dict[str, Any]:
    train = config.train
    steps = train.steps or _round_up((train.epochs or 1) * steps_per_epoch)
    if (train.warmup_steps or 0) > steps:
        warn(f"train.warmup_steps is above the run's {steps} steps, so train.lr is never reached.")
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
