"""What the loop asks of a method."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trueup.config import Config
from trueup.model.policy import Policy
from trueup.packing import Pack, make_packs
from trueup.records import Group, Metrics


@dataclass
class Loss:
    """One pack's share of an update."""

    value: Tensor  # sum(weight * term)
    sums: dict[str, Tensor] = field(default_factory=dict)  # metrics that add up over packs
    means: dict[str, Tensor] = field(default_factory=dict)  # [N]; metrics averaged over targets


class Method(ABC):
    compares_completions = False  # if so, a group is never split across packs

    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy, self.config = policy, config
        self.trainable = dict(policy.trainable)
        self.state: dict[str, float] = {}  # kept in checkpoints

    def prepare(self, batches: Iterator[list[Group]], step: int) -> tuple[list[Group], Metrics]:
        """Takes the step's batch, and samples, scores and annotates it."""
        groups = next(batches)
        self.annotate(groups)
        return groups, {}

    def annotate(self, groups: list[Group]) -> None:  # noqa: B027 (most methods need none)
        """For methods that sample nothing: what must be known of a batch before its loss."""

    @abstractmethod
    def updates(self, groups: list[Group], step: int) -> Iterator[list[Group]]:
        """The groups of each update, their completions weighed over the whole of it."""

    @abstractmethod
    def loss(self, pack: Pack) -> Loss: ...

    @torch.no_grad()
    def evaluate(self, groups: list[Group]) -> Metrics:
        self.annotate(groups)
        return self.add_up(next(self.updates(groups, step=0)), lambda _: None)

    def add_up(self, groups: list[Group], backward: Callable[[Tensor], None]) -> Metrics:
        """Losses and gradients add up over packs: each target's weight was fixed before packing."""
        sums: dict[str, Any] = defaultdict(float)  # tensors, so that no pack waits for the device
        counts: dict[str, int] = defaultdict(int)
        for pack in self.packs(groups):
            loss = self.loss(pack)
            backward(loss.value)
            for name, values in ({"loss": loss.value} | loss.sums | loss.means).items():
                sums[name] += values.detach().sum()
            for name, values in loss.means.items():
                counts[name] += len(values)
        return {name: float(total) / counts.get(name, 1) for name, total in sums.items()}

    def packs(self, groups: list[Group]) -> Iterator[Pack]:
        budget = int(self.config.train.tokens_per_pack)
        return make_packs(groups, budget, self.policy.device, self.compares_completions)

    def score_with_reference(self, reference: dict[str, Tensor], groups: list[Group]) -> None:
        with self.policy.rewound(reference):
            for pack in self.packs(groups):
                logprobs = self.policy.logprobs(pack, self.config.rollout.temperature)
                for completion, values in pack.by_completion(logprobs):
                    completion.ref_logprobs = values


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    key = f"timing/{name}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - started
