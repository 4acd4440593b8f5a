"""The order of the data: a function of the seed and a count, so a resume needs only the count."""

import math

import numpy as np

from trueup.config import Config
from trueup.data.dataset import Dataset
from trueup.records import Group


class Batches:
    """Every row once an epoch. An epoch's last batch may be smaller."""

    def __init__(self, groups: Dataset, config: Config) -> None:
        self.groups, self.size = groups, config.train.batch_size
        self.seed, self.shuffle = config.seed, config.data.shuffle
        self.per_epoch = math.ceil(len(groups) / self.size)
        self.drawn = 0
        self._order: range | np.ndarray = range(len(groups))
        self._order_epoch = -1

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> list[Group]:
        epoch, batch = divmod(self.drawn, self.per_epoch)
        if self.shuffle and epoch != self._order_epoch:
            self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self.groups))
            self._order_epoch = epoch
        self.drawn += 1
        return [self.groups[i] for i in self._order[batch * self.size : (batch + 1) * self.size]]

    @property
    def epoch(self) -> float:
        return self.drawn / self.per_epoch

    def fingerprint(self) -> str:
        """Tells a resumed run whether its data is still the same."""
        return self.groups.fingerprint
