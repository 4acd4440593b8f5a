"""Runs a method on its models: it computes the outputs that the method declares, and its loss."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup import plugins
from trueup.batch.packing import Pack, lay_out
from trueup.batch.records import Group, completions_of, count_tokens, only, timed
from trueup.config import Config
from trueup.device import upload
from trueup.engine.runner import PackRunner, Totals
from trueup.errors import SharedError
from trueup.methods import Loss, Online, Outputs, Step
from trueup.methods.base import plain
from trueup.methods.objectives import diagnostics, importance
from trueup.model.divergence import divergences
from trueup.model.experts import imbalance, watched_routing
from trueup.model.policy import Policy, ScalarModel
from trueup.rollout.rollouts import Rollouts


@dataclass
class Trainer:
    """It runs alike on every process. Only `runner` and `rollouts` divide work among them."""

    config: Config
    runner: PackRunner
    policy: Policy
    scalar: ScalarModel | None = None  # what gives the scores, or the values
    reference: Policy | None = None  # where that is not the model as it starts
    rollouts: Rollouts | None = None
    teacher: Policy | None = None

    def __post_init__(self) -> None:
        config, self.method = self.config, self.config.algorithm
        self.state: dict[str, Any] = self.rollouts.state if self.rollouts else {}
        self.own_loss = config.train.loss and plugins.find(config.train.loss, "train.loss")
        # With one update, its own forward pass gives the old log-probs.
        is_repeated = isinstance(self.method, Online) and self.method.is_repeated
        self.keeps_old = is_repeated or config.needs("values")
        if config.needs("ref_logprobs") and not self.reference:
            self.start = self.runner.snapshot(self.policy.model)

    def step(self, number: int, batches: Iterator[list[Group]] | None = None) -> Step:
        rollouts = self.rollouts if self.method.samples_replies else None
        return Step(number, self.config, batches or iter([]), self.state, self.logprobs, rollouts)

    def trial_step(self, groups: list[Group]) -> Step:
        """For an evaluation or a proof: it samples nothing, and leaves the state as it is."""
        return Step(1, self.config, repeat(groups), plain(self.state), self.logprobs)

    def updates(self, groups: list[Group], step: Step) -> Iterator[list[Group]]:
        """The groups of each update, with all the columns that the loss reads."""
        if is_rewarded := self.config.is_rewarded:
            groups = only(groups, lambda completion: completion.reward is not None)
        completions, timings = completions_of(groups), step.metrics if is_rewarded else {}
        with timed(timings, "ref"):
            if self.config.needs("ref_logprobs"):
                for index, values in enumerate(self.logprobs(groups, reference=True)):
                    completions[index]["ref_logprobs"] = values
        with timed(timings, "adv"):
            if self.keeps_old:
                found = self.runner.forward(groups, lambda pack: [*self.computed(pack).values()])
                for completion, old in zip(completions, found, strict=True):
                    completion.columns |= zip(("old_logprobs", "old_values"), old, strict=False)
            self.method.annotate(groups, step)
        return self.method.updates(groups, step)

    def forward_backward(self, groups: list[Group]) -> Totals:
        loss = self.loss
        if self.config.train.balance_loss and torch.is_grad_enabled():
            loss = partial(self._with_balance, count_tokens(groups))
        return self.runner.forward_backward(groups, loss, self.method.compares_completions)

    @torch.no_grad()
    def shares(self, groups: list[Group]) -> list[Loss]:
        """Each group's share of an update's loss. That is pure, so it can see one at a time."""
        found = iter(self.runner.forward(groups, lambda pack: [*self.computed(pack).values()]))
        names, losses = [name for name in self.method.outputs if name != "ref_logprobs"], []
        for pack in (lay_out([group], self.policy.device) for group in groups):
            arrays = map(np.concatenate, zip(*islice(found, len(pack.completions)), strict=True))
            outputs = (upload(array, torch.float32, pack.ids.device) for array in arrays)
            losses.append(self.loss_of(dict(zip(names, outputs, strict=True)), pack))
        return losses

    def logprobs(self, groups: list[Group], reference: bool = False) -> list[np.ndarray]:
        if reference and not self.config.needs("ref_logprobs"):
            raise SharedError("step.logprobs: add ref_logprobs to the method's outputs.")
        model = (reference and self.reference) or self.policy
        temperature = self.config.rollout.temperature
        is_rewound = reference and not self.reference
        with self.runner.rewound(self.start) if is_rewound else nullcontext():
            found = self.runner.forward(groups, lambda pack: [model.logprobs(pack, temperature)])
        return [values for (values,) in found]

    def computed(self, pack: Pack) -> dict[str, Tensor]:
        """The outputs that come from the models in training."""
        temperature, scalar = self.config.rollout.temperature, self.scalar
        if self.teacher:
            term = self.method.divergence  # type: ignore[attr-defined]
            return {"divergence": divergences(self.policy, self.teacher, pack, term)}
        if scalar is None:
            return {"logprobs": self.policy.logprobs(pack, temperature)}
        if self.config.needs("scores"):
            return {"scores": scalar(pack)}
        logprobs, states = self.policy.logprobs_and_states(pack, temperature)
        values = scalar.read(pack, states) if scalar.body is self.policy else scalar(pack)
        return {"logprobs": logprobs, "values": values}

    def loss(self, pack: Pack) -> Loss:
        return self.loss_of(self.computed(pack), pack)

    def loss_of(self, computed: dict[str, Tensor], pack: Pack) -> Loss:
        outputs, means = Outputs(**computed), {}
        if self.config.needs("ref_logprobs"):
            outputs.ref_logprobs = pack["ref_logprobs"]
        if self.rollouts and self.config.is_rewarded:
            now, sampled = outputs.logprobs.detach(), pack["sampler_logprobs"]
            outputs.old_logprobs = old = pack["old_logprobs"] if self.keeps_old else now
            means = diagnostics(now, old, sampled)
            if self.rollouts.served:
                pack.weight = pack.weight * importance(old, sampled)
        found = (self.own_loss or self.method.loss)(outputs, pack)
        loss = found if isinstance(found, Loss) else Loss(found)
        sums = {"policy/loss": loss.value} if self.config.is_rewarded else {}
        return Loss(loss.value, sums | loss.sums, means | loss.means)

    def _with_balance(self, all_tokens: int, pack: Pack) -> Loss:
        """It multiplies two means over the pack, so this one term depends on the layout."""
        with watched_routing(self.policy.model) as routing:
            loss = self.loss(pack)
        term = imbalance(routing) * count_tokens(pack.groups) / all_tokens
        loss.sums["balance_loss"] = term
        loss.value = loss.value + self.config.train.balance_loss * term
        return loss
