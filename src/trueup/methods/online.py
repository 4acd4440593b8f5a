"""What the RL methods share: they sample their completions, and may judge each by its group."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from trueup.batch.records import Completion, Group, completions_of, summarise
from trueup.errors import warn
from trueup.fields import Section, Share
from trueup.methods.base import Method, Step
from trueup.methods.objectives import group_advantages, weigh

ONE_UPDATE = "with one update a rollout, where the ratio is 1"


class Updates(Section):
    epochs: PositiveInt = 1
    """Passes over each rollout, which gives epochs x minibatches updates."""
    minibatches: PositiveInt = 1
    """Updates a pass. A minibatch holds whole groups."""
    clip: PositiveFloat = 0.2
    """How far the ratio p / p_old may move from 1. It needs more than one update a rollout."""


class Refill(Section):
    min_valid: Share = 0.0
    """The share of groups whose rewards must differ. Below it, [more are
    sampled](methods/gpg.md#resampling). 0 turns that off."""
    max_rounds: PositiveInt = 20
    """The most batches of prompts that a step samples."""


class Online(Method):
    """Its loss also gets `outputs.old_logprobs`: those before the step's first update."""

    rows = "prompts"
    default_samples = 8

    @property
    def passes(self) -> tuple[int, int]:
        """Over a rollout, and the updates in each."""
        return getattr(self.settings, "epochs", 1), getattr(self.settings, "minibatches", 1)

    @property
    def is_repeated(self) -> bool:
        """Whether a rollout may give several updates."""
        return self.passes != (1, 1) or self.has_own_updates

    def collect(self, step: Step) -> list[Group]:
        groups = self.sample(next(step.batches), step, 0)
        step.metrics |= _rollouts(step).finish(groups, step.batches, step.number)
        return groups

    def sample(self, prompts: list[Group], step: Step, attempt: int) -> list[Group]:
        groups = _rollouts(step).collect(prompts, (step.number, attempt), step.metrics)
        for completion in completions_of(groups):
            if completion.reward is not None:
                completion.reward -= self.penalty(completion, step.config.rollout.max_new_tokens)
        return groups

    def penalty(self, completion: Completion, limit: int) -> float:
        """For its length, where `limit` is the most tokens that it could have."""
        return 0.0

    def updates(self, groups: list[Group], step: Step) -> Iterator[list[Group]]:
        """Of whole groups, which go on sharing their prompts."""
        (epochs, minibatches), config, count = self.passes, step.config, len(groups)
        for epoch in range(epochs if groups else 0):
            random = np.random.default_rng([config.seed, step.number, epoch])
            for part in np.array_split(random.permutation(count), min(minibatches, count)):
                chosen = [groups[index] for index in sorted(part)]
                samples = [[completion] for completion in completions_of(chosen)]
                weigh(samples, config.train.normalize, config.rollout.max_new_tokens)
                yield chosen


class GroupRelative(Online):
    """A completion's baseline is the other completions of its prompt."""

    class Settings(Refill):
        pass

    def idle_settings(self) -> dict[str, str]:
        return {} if self.settings.min_valid else {"max_rounds": "when min_valid is 0"}

    def collect(self, step: Step) -> list[Group]:
        """Draws new prompts until enough groups have differing rewards."""
        groups = sampled = self.sample(next(step.batches), step, 0)
        size, rounds = len(groups), 1
        while (valid := sum(g.rewards_differ for g in sampled)) / size < self.settings.min_valid:
            if rounds == self.settings.max_rounds:
                warn(
                    f"Step {step.number}: after {rounds} rounds, only {valid} groups have "
                    "differing rewards. The prompts may be too hard or too easy."
                )
            if rounds == self.settings.max_rounds or not (prompts := next(step.batches, None)):
                break
            sampled = sampled + self.sample(prompts, step, rounds)
            groups = sorted(sampled, key=lambda group: group.rewards_differ, reverse=True)[:size]
            rounds += 1
        # Rewards are reported over all that was sampled: the refilled batch would flatter them.
        step.metrics |= _rollouts(step).finish(sampled, step.batches, step.number)
        step.metrics["groups/rounds"] = rounds
        return groups

    def annotate(self, groups: list[Group], step: Step) -> None:
        kind, completions = getattr(self.settings, "advantage", "mean"), completions_of(groups)
        for group in groups:
            advantages = group_advantages([c.reward or 0.0 for c in group.completions], kind)
            for completion, advantage in zip(group.completions, advantages, strict=True):
                completion["advantage"] = advantage
        step.metrics |= summarise("advantage", [c["advantage"] for c in completions])
        step.metrics |= summarise("return", [c.reward or 0.0 for c in completions])


def with_signal(groups: list[Group]) -> list[Group]:
    """The others have a gradient of 0. One always stays, so that the step has its metrics."""
    return [g for g in groups if any(c["advantage"] for c in g.completions)] or groups[:1]


def _rollouts(step: Step) -> Any:
    assert step.rollouts, "a method whose rows are prompts has a sampler"
    return step.rollouts
