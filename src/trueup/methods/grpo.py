"""GRPO and its presets: a clipped policy gradient, with each prompt's group as the baseline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from trueup.batch.records import Completion, Group, only
from trueup.fields import Share
from trueup.methods.base import Loss, Outputs, Step
from trueup.methods.objectives import capped_surrogate, clipped_surrogate, kl_estimate
from trueup.methods.online import ONE_UPDATE, GroupRelative, Refill, Updates, with_signal

if TYPE_CHECKING:
    from trueup.batch.packing import Pack

PRESETS: dict[str, dict[str, Any]] = {
    "original": {"train.normalize": "sample", "grpo.kl": 0.04},
    "dr_grpo": {"train.normalize": "constant", "grpo.advantage": "mean"},
    "dapo": {
        "grpo.clip_high": 0.28,
        "grpo.min_valid": 1.0,
        "grpo.mask_unfinished": True,
        "grpo.length_penalty_span": 0.2,
    },
    "gspo": {
        "train.normalize": "sample",
        "grpo.loss": "sequence",
        "grpo.clip": 3e-4,
        "grpo.clip_high": 4e-4,
    },
    "cispo": {"grpo.loss": "cispo"},
    "rloo": {"grpo.advantage": "leave_one_out"},
}


class Grpo(GroupRelative):
    class Settings(Updates, Refill):
        preset: Literal["original", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] | None = None
        """A [published variant](methods/grpo.md#presets). A setting that you give wins over it."""
        advantage: Literal["std", "mean", "leave_one_out"] = "std"
        """`std`: the reward less its group's mean, over the group's spread. `mean`: no division.
        `leave_one_out`: the reward less the mean of the others."""
        loss: Literal["token", "sequence", "cispo"] = "token"
        """`token`: a ratio rho for each token. `sequence`: one a completion, exp(mean log rho).
        `cispo`: -min(rho, max_ratio) A log p, with no gradient through rho."""
        clip_high: PositiveFloat | None = None
        """How far the ratio may rise, where that differs from `grpo.clip`."""
        max_ratio: PositiveFloat = 5.0
        """`cispo`: the cap on the ratio."""
        kl: NonNegativeFloat = 0.0
        """The weight of the KL term."""
        mask_unfinished: bool = False
        """Completions that hit the token limit count in their group's mean, but are not trained."""
        length_penalty_span: Share = 0.0
        """Over this last share of `rollout.max_new_tokens`, the reward falls linearly by up to
        1."""

    settings: Settings
    loss_settings = ("loss", "clip", "clip_high", "max_ratio")

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logprobs", "ref_logprobs") if self.settings.kl else ("logprobs",)

    def implied_settings(self) -> dict[str, Any]:
        preset = PRESETS.get(self.settings.preset or "", {})  # a subclass has its own section
        return {name.replace("grpo.", f"{self.name()}."): v for name, v in preset.items()}

    def idle_settings(self) -> dict[str, str]:
        loss = self.settings.loss
        unused = ("clip", "clip_high") if loss == "cispo" else ("max_ratio",)
        idle = super().idle_settings() | dict.fromkeys(unused, f"with grpo.loss {loss}")
        if not self.is_repeated:
            idle |= dict.fromkeys(("clip", "clip_high", "max_ratio"), ONE_UPDATE)
        return idle

    def penalty(self, completion: Completion, limit: int) -> float:
        span = self.settings.length_penalty_span * limit
        spent: int = completion.columns.get("spent", len(completion.ids))  # of an episode's limit
        return max(0.0, 1 - (limit - spent) / span) if span else 0.0

    def updates(self, groups: list[Group], step: Step) -> Iterator[list[Group]]:
        trained = only(groups, lambda c: c.finished or not self.settings.mask_unfinished)
        for minibatch in super().updates(trained, step):
            yield minibatch if self.settings.kl else with_signal(minibatch)

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        settings, logprobs, old = self.settings, outputs.logprobs, outputs.old_logprobs
        advantage, log_ratio = pack["advantage"], logprobs - old
        if settings.loss == "sequence":
            log_ratio = pack.mean_by_completion(log_ratio)[pack.owner]
        if settings.loss == "cispo":
            terms, clipped = capped_surrogate(logprobs, old, advantage, settings.max_ratio)
        else:
            above = settings.clip_high or settings.clip
            terms, clipped = clipped_surrogate(log_ratio, advantage, settings.clip, above)
        value = (pack.weight * terms).sum()
        loss = Loss(value, {"policy/loss": value}, {"policy/clip_fraction": clipped})
        if settings.kl:
            loss.means["policy/ref_kl"] = kl = kl_estimate(logprobs, outputs.ref_logprobs)
            loss.value = value + settings.kl * (pack.weight * kl).sum()
        return loss
