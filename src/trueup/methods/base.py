"""What the loop asks of a method."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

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
    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy, self.config = policy, config

    def prepare(self, groups: list[Group], step: int) -> tuple[list[Group], Metrics]:
        """Samples, scores and annotates a batch."""
        return groups, {}

    @abstractmethod
    def updates(self, groups: list[Group]) -> Iterator[list[Group]]:
        """The groups of each update, their completions weighed over the whole of it."""

    @abstractmethod
    def loss(self, pack: Pack) -> Loss: ...

    @abstractmethod
    def evaluate(self, groups: list[Group]) -> Metrics: ...

    def packs(self, groups: list[Group]) -> Iterator[Pack]:
        return make_packs(groups, int(self.config.train.tokens_per_pack), self.policy.device)


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    metrics[f"timing/{name}"] = time.perf_counter() - started
