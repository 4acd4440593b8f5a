"""GRPO: a clipped policy gradient, with each completion compared to the others of its prompt."""

from collections.abc import Iterator
from dataclasses import replace

from trueup.config import Config
from trueup.methods.base import Loss, Method, timed
from trueup.methods.rollouts import Rollouts, spread
from trueup.model.policy import Policy
from trueup.objectives.advantages import group_advantages
from trueup.objectives.policy import clipped_surrogate, kl_estimate
from trueup.objectives.weights import weigh
from trueup.packing import Pack
from trueup.records import Group, Metrics, completions_of


class Grpo(Method):
    def __init__(self, policy: Policy, config: Config, rollouts: Rollouts) -> None:
        super().__init__(policy, config)
        self.rollouts, self.temperature = rollouts, config.rollout.temperature
        self.reference = policy.snapshot() if config.grpo.kl else None

    def prepare(self, groups: list[Group], step: int) -> tuple[list[Group], Metrics]:
        groups, metrics = self.rollouts.collect(groups, step)
        rewarded = _rewarded(groups)
        for group in rewarded:
            advantages = group_advantages([c.reward or 0.0 for c in group.completions])
            for completion, advantage in zip(group.completions, advantages, strict=True):
                completion.advantage = advantage
        with timed(metrics, "ref"):
            self._score_with_reference(rewarded)
        completions = completions_of(rewarded)
        metrics |= spread("advantage", [c.advantage for c in completions])
        metrics |= spread("return", [c.reward or 0.0 for c in completions])
        metrics["groups/valid_fraction"] = sum(map(_has_signal, rewarded)) / len(groups)
        return groups, metrics

    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        if not (groups := _rewarded(groups)):
            return
        weigh(
            completions_of(groups), self.config.train.normalize, self.config.rollout.max_new_tokens
        )
        if not self.config.grpo.kl:
            # The others have a gradient of 0. One stays, so that the step still has its metrics.
            groups = [group for group in groups if _has_signal(group)] or groups[:1]
        for _ in range(self.config.grpo.updates):
            yield groups

    def loss(self, pack: Pack) -> Loss:
        settings, weight = self.config.grpo, pack.weight
        logprobs = self.policy.logprobs(pack, self.temperature)
        old = logprobs.detach()
        if pack.completions[0].old_logprobs:
            old = pack.per_target(lambda c: c.old_logprobs)
        elif settings.updates > 1:  # the first update's own forward pass gives them
            for completion, values in pack.by_completion(old):
                completion.old_logprobs = values

        advantage = pack.per_completion(lambda c: c.advantage)
        term, clipped = clipped_surrogate(logprobs - old, advantage, settings.clip)
        value = (weight * term).sum()
        loss = Loss(value, sums={"policy/loss": value})
        loss.means["policy/clip_fraction"] = clipped
        loss.means["policy/ppo_kl"] = old - logprobs
        loss.means["sampler/logprob_gap"] = (
            old - pack.per_target(lambda c: c.sampler_logprobs)
        ).abs()
        if settings.kl:
            kl = kl_estimate(logprobs, pack.per_target(lambda c: c.ref_logprobs))
            loss.value = value + settings.kl * (weight * kl).sum()
            loss.means["policy/ref_kl"] = kl
        return loss

    def evaluate(self, groups: list[Group]) -> Metrics:
        return self.rollouts.evaluate(groups)

    def _score_with_reference(self, groups: list[Group]) -> None:
        if self.reference is None:
            return
        with self.policy.rewound(self.reference):
            for pack in self.packs(groups):
                logprobs = self.policy.logprobs(pack, self.temperature)
                for completion, values in pack.by_completion(logprobs):
                    completion.ref_logprobs = values


def _rewarded(groups: list[Group]) -> list[Group]:
    kept = (
        replace(group, completions=[c for c in group.completions if c.reward is not None])
        for group in groups
    )
    return [group for group in kept if group.completions]


def _has_signal(group: Group) -> bool:
    return any(completion.advantage for completion in group.completions)
