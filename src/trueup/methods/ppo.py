"""PPO: a clipped policy gradient against a learned critic, with a KL penalty in the reward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from trueup.batch.records import Completion, Group, completions_of, summarise
from trueup.fields import Auto, Share
from trueup.methods.base import Loss, Outputs, Step
from trueup.methods.objectives import clipped_surrogate, clipped_value_error, gae, whiten
from trueup.methods.online import ONE_UPDATE, Online, Updates

if TYPE_CHECKING:
    from trueup.batch.packing import Pack

MAX_KL_ERROR = 0.2  # the adaptive weight treats a larger relative miss as this one


class Ppo(Online):
    class Settings(Updates):
        critic: Auto | Literal["head", "separate"] = "auto"
        """`head`: a value head on the policy. `separate`: a model of its own, started from the
        reward model if one has the policy's vocabulary, else from the policy. `auto`: `separate` if
        there is such a reward model."""
        gamma: Share = 1.0
        """The discount for each token."""
        gae_lambda: Share = 0.95
        """Of generalised advantage estimation. Lower relies more on the critic."""
        value_clip: PositiveFloat = 0.2
        """How far the critic's value may move. It needs more than one update a rollout."""
        value_weight: PositiveFloat = 0.1
        """The weight of the critic's term in the loss."""
        kl: NonNegativeFloat = 0.05
        """The KL weight; with a target, its first value."""
        kl_target: PositiveFloat | None = None
        """Nats a completion. The weight then adapts to hold it."""
        kl_horizon: PositiveInt = 10_000
        """Completions. Each step changes the weight by its relative miss, at most 20%, times
        completions / horizon."""
        whiten_rewards: bool = False
        """To a mean of 0 and a variance of 1 over the rollout, for rewards of unknown scale."""
        unfinished_penalty: NonNegativeFloat = 0.0
        """Taken from the reward of a reply that hits `rollout.max_new_tokens`."""

    settings: Settings
    outputs = ("logprobs", "ref_logprobs", "values")
    default_samples = 1
    loss_settings = ("clip", "value_clip", "value_weight")

    def idle_settings(self) -> dict[str, str]:
        idle = dict.fromkeys(() if self.is_repeated else ("clip", "value_clip"), ONE_UPDATE)
        if self.settings.kl_target is None:
            idle["kl_horizon"] = "without ppo.kl_target"
        if self.settings.kl == 0:
            idle["kl_target"] = "when ppo.kl starts at 0"
        return idle

    def penalty(self, completion: Completion, limit: int) -> float:
        return 0.0 if completion.finished else self.settings.unfinished_penalty

    def annotate(self, groups: list[Group], step: Step) -> None:
        if not (completions := completions_of(groups)):
            return
        settings, raw = self.settings, []
        kls = [(c["old_logprobs"] - c["ref_logprobs"]).astype(float) for c in completions]
        kl_weight = self._kl_weight(kls, step)
        scores = np.array([completion.reward for completion in completions])
        (scores,) = whiten([scores]) if settings.whiten_rewards else [scores]
        for completion, kl, score in zip(completions, kls, scores, strict=True):
            rewards = -kl_weight * kl
            rewards[-1] += score
            raw.append(gae(rewards, completion["old_values"], settings.gamma, settings.gae_lambda))
            completion["return"] = raw[-1] + completion["old_values"]
        for completion, advantages in zip(completions, whiten(raw), strict=True):
            completion["advantage"] = advantages
        for name, column in (("advantage",) * 2, ("return",) * 2, ("value", "old_values")):
            step.metrics |= summarise(name, np.concatenate([c[column] for c in completions]))

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        settings, clip = self.settings, self.settings.clip
        log_ratio = outputs.logprobs - outputs.old_logprobs
        terms, clipped = clipped_surrogate(log_ratio, pack["advantage"], clip, clip)
        old, returns = pack["old_values"], pack["return"]
        errors = clipped_value_error(outputs.values, old, returns, settings.value_clip)
        policy, value = (pack.weight * terms).sum(), (pack.weight * errors).sum()
        sums = {"policy/loss": policy, "value/loss": value}
        return Loss(policy + settings.value_weight * value, sums, {"policy/clip_fraction": clipped})

    def _kl_weight(self, kls: list[np.ndarray], step: Step) -> float:
        """This step's. It also adapts the next one's."""
        settings, state, tokens = self.settings, step.state, np.concatenate(kls)
        # A branch keeps the adapted weight only if it adapts too, and from the same `ppo.kl`.
        goes_on = settings.kl_target and state.get("first_kl_weight") == settings.kl
        weight: float = state["kl_weight"] if goes_on else settings.kl
        kl = tokens.sum().item() / len(kls)
        if target := settings.kl_target:
            error = max(-MAX_KL_ERROR, min(MAX_KL_ERROR, kl / target - 1))
            pace = min(1.0, len(kls) / settings.kl_horizon)
            state |= {"kl_weight": weight * (1 + error * pace), "first_kl_weight": settings.kl}
        step.metrics["policy/ref_kl"] = tokens.mean().item()
        step.metrics |= {"ppo/kl": kl, "ppo/kl_weight": weight}
        return weight
