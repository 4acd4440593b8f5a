"""Reads and checks a job's settings, data and rewards, before any weights are loaded."""

import math
from typing import Any

from trueup.config import Config
from trueup.config.data import Source
from trueup.data.batches import Batches
from trueup.data.dataset import Dataset
from trueup.data.lengths import settle_max_length
from trueup.data.load import load_groups
from trueup.data.template import Template
from trueup.device import fastest_dtype, pick_device
from trueup.errors import UserError, warn
from trueup.model.classifier import reward_tokenizer
from trueup.model.lora import settle_lora
from trueup.model.quantized import settle_quantize
from trueup.model.source import ModelSource, find_model
from trueup.model.vocabulary import extend_tokenizer
from trueup.parallel.world import World
from trueup.rewards import Scorer


class Job:
    """All but the weights. `config` is the user's, with what can be settled without them."""

    def __init__(self, config: Config, training: bool, world: World | None = None) -> None:
        self.training, self.world = training, world or World(pick_device())
        self.scorer = Scorer(config.rewards, self.world)
        self.source = source = find_model(
            config.model, config.revision, config.context_length, config.rope_scaling
        )
        self._check_kind_of_model(config)
        extend_tokenizer(source, config.chat_template, config.special_tokens)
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
            last_tokens = self.batches.groups.last_tokens
            self.reward_tokenizer = reward_tokenizer(source, last_tokens, self.template.is_chat)

    @property
    def longest_sequence(self) -> int:
        return max(rows.longest for rows in (self.batches.groups, *self.held_out.values()))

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
            "dtype": fastest_dtype(self.world.device) if config.dtype == "auto" else config.dtype,
            "lora": settle_lora(config, self.source),
            "data.max_length": settle_max_length(config, self.source.context_length),
            "rollout.samples": config.samples,
        }
        if config.data.chat == "auto":
            settled["data.chat"] = self.template.is_chat
        if config.ppo.critic == "auto":
            settled["ppo.critic"] = "separate" if self.critics_start() else "head"
        config = config.replace(settled)
        return config.replace({"quantize": settle_quantize(config, self.source, self.training)})

    def critics_start(self) -> ModelSource | None:
        """A reward model that can read the policy's own tokens."""
        vocabulary = self.source.tokenizer.get_vocab
        usable = (model.source for model in self.scorer.models if model.reads_packs)
        return next((s for s in usable if s.tokenizer.get_vocab() == vocabulary()), None)

    def _load(self, sources: list[Source], setting: str) -> Dataset:
        rows = load_groups(sources, setting, self.template, self.config, self.source.context_length)
        if rows:
            self.scorer.check_columns(rows.columns, setting)
        if rows.top_token >= self.source.embedding_rows:
            token = self.source.tokenizer.decode([rows.top_token])
            raise UserError(
                f"{rows.top_token_origin}: the model has no embedding for {token}, though its "
                "tokenizer has that token."
            )
        return rows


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
