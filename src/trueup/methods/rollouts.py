"""What every RL method does with prompts: sample, decode, score, and summarise."""

import statistics
from collections.abc import Sequence

from trueup.config import Config
from trueup.data.template import Template
from trueup.methods.base import timed
from trueup.model.policy import Policy
from trueup.records import Group, Metrics, completions_of
from trueup.rewards import Scorer
from trueup.sampling import Request, Stop, make_sampler

EVAL_CHUNK = 2048  # completions held at once by the sampler and the rewards


class Rollouts:
    def __init__(self, policy: Policy, template: Template, scorer: Scorer, config: Config) -> None:
        self.template, self.scorer, self.config = template, scorer, config
        stop = Stop(template.stop_ids, config.rollout.stop, template.tokenizer)
        self.sampler = make_sampler(policy, stop, config)

    def collect(self, prompts: list[Group], step: int) -> tuple[list[Group], Metrics]:
        rollout = self.config.rollout
        # The built-in sampler reads the trainer's own weights, so there is nothing to send.
        metrics = {"timing/sync": 0.0}
        with timed(metrics, "gen"):
            groups = self._sample(prompts, rollout.samples, rollout.temperature, (step, 0))
        with timed(metrics, "adv"):
            self.scorer.score(groups)
        completions = completions_of(groups)
        tokens = sum(len(completion.ids) for completion in completions)
        metrics["policy/entropy"] = sum(completion.entropy for completion in completions) / tokens
        return groups, metrics | self._summarise(groups)

    def evaluate(self, prompts: list[Group]) -> Metrics:
        """Always with the draws of step 0, so that evaluations differ only by the model."""
        settings = self.config.eval
        size = max(1, EVAL_CHUNK // settings.samples)
        groups = []
        for start in range(0, len(prompts), size):
            chunk = prompts[start : start + size]
            sampled = self._sample(chunk, settings.samples, settings.temperature, (0, start))
            self.scorer.score(sampled)
            groups += sampled
        return self._summarise(groups)

    def _sample(
        self, prompts: list[Group], samples: int, temperature: float, draw: tuple[int, int]
    ) -> list[Group]:
        rollout, ids = self.config.rollout, [group.prompt for group in prompts]
        key = (self.config.seed, *draw)
        request = Request(ids, samples, rollout.max_new_tokens, temperature, rollout.top_p, key)
        sampled = zip(prompts, self.sampler.sample(request), strict=True)
        groups = [Group(group.prompt, completions, group.row) for group, completions in sampled]
        for completion in completions_of(groups):
            closed = completion.ids[-1] in self.template.stop_ids
            completion.text = self.template.tokenizer.decode(
                completion.ids[:-1] if closed else completion.ids, skip_special_tokens=True
            )
        return groups

    def _summarise(self, groups: list[Group]) -> Metrics:
        completions = completions_of(groups)
        metrics = spread("reward", [c.reward for c in completions if c.reward is not None])
        for label in self.scorer.functions:
            given = [score for c in completions if (score := c.rewards[label]) is not None]
            if given:
                metrics[f"reward/{label}/mean"] = statistics.fmean(given)
            metrics[f"reward/{label}/missing"] = len(completions) - len(given)
        metrics |= spread("response_length", [len(c.ids) for c in completions])
        metrics["response_length/cut_fraction"] = statistics.fmean(
            not c.finished for c in completions
        )
        return metrics | spread("prompt_length", [len(group.prompt) for group in groups])


def spread(name: str, values: Sequence[float]) -> Metrics:
    if not values:
        return {}
    mean = statistics.fmean(values)
    return {f"{name}/mean": mean, f"{name}/min": min(values), f"{name}/max": max(values)}
