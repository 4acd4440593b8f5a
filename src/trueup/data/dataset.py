"""The groups of one data setting. Each is made when it is asked for, so few are in memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import overload

from trueup.data.store import Store
from trueup.data.summary import Summary
from trueup.records import Group


@dataclass
class Part:
    """One source."""

    store: Store
    summary: Summary
    decode: Callable[[bytes], Group]


class Dataset(Sequence[Group]):
    """Every access gives a new group: what is written on one is not there the next time."""

    def __init__(self, parts: Sequence[Part] = ()) -> None:
        self._parts = parts
        self._starts = list(accumulate((part.summary.kept for part in parts), initial=0))
        self.summary = summary = Summary()
        for part in parts:
            summary.extend(part.summary)
        self.longest = summary.longest
        self.last_tokens = summary.last_tokens  # of the completions
        self.columns = list(summary.columns)
        self.top_token, self.top_token_origin = summary.top_token, summary.top_token_origin
        self.fingerprint = f"{summary.digest:064x}"  # of the rows and their order

    def __len__(self) -> int:
        return self.summary.kept

    def __iter__(self) -> Iterator[Group]:
        return map(self._group, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Group: ...
    @overload
    def __getitem__(self, index: slice) -> list[Group]: ...
    def __getitem__(self, index: int | slice) -> Group | list[Group]:
        chosen = range(len(self))[index]
        return list(map(self._group, chosen)) if isinstance(chosen, range) else self._group(chosen)

    def _group(self, index: int) -> Group:
        number = bisect_right(self._starts, index) - 1
        part = self._parts[number]
        return part.decode(part.store[index - self._starts[number]])
