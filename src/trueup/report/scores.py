"""The saved rows of an evaluation: their intervals, and the paired test between two."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from trueup.report import noise

Line = Mapping[str, Any]
FIELDS = {"reward/mean": "reward", "accuracy": "accuracy", "loss": "loss"}  # the best first
HEADLINE = re.compile(r"eval/(?:(?!reward/)([^/]+)/)?(reward/mean|accuracy|loss)")
QUALIFIER = re.compile(r"eval/(.+/)?(rows|(reward/mean|accuracy|loss)_(low|high|rows))")
MEASURED_OTHERWISE = "was measured in another way at the start, and does not compare with that."


class Row(NamedTuple):
    value: float
    weight: float
    lines: list[Line]  # one for each sample


Rows = dict[tuple[str, int], Row]  # by key, and by which of the identical rows it is
Sets = dict[str, Rows]


def scored(lines: Iterable[Line], headline: str) -> Sets:
    """The rows that count towards a headline of FIELDS."""
    field = FIELDS[headline]
    samples: dict[tuple[str, int], list[Line]] = {}
    for line in lines:
        if field in line:
            samples.setdefault((line["set"], line["row"]), []).append(line)
    sets: Sets = {}
    copies: Counter[tuple[str, str]] = Counter()
    for (name, _), own in samples.items():
        if field == "reward":
            rewards = [line[field] for line in own if line[field] is not None]
            value, weight = fmean(rewards or [0]), len(rewards)
        else:
            value, weight = own[0][field], own[0]["weight"]
        copies[name, key := own[0]["key"]] += 1
        if weight:
            row = Row(math.nan if value is None else value, weight, own)
            sets.setdefault(name, {})[key, copies[name, key]] = row
    return sets


def _arrays(rows: Iterable[Row]) -> tuple[np.ndarray, np.ndarray]:
    values, weights = np.array([row[:2] for row in rows], float).T
    return values, weights / weights.sum()


def intervals(lines: Iterable[Line]) -> dict[str, float]:
    """`eval/rows`, and each headline's `_low` and `_high`; `_rows` too if it left rows out."""
    lines = list(lines)
    counts = Counter(name for name, _ in {(line["set"], line["row"]): 0 for line in lines})
    counts[""] = counts[""] or counts.total()
    metrics: dict[str, float] = {metric_name(name, "rows"): n for name, n in counts.items() if n}
    for headline in FIELDS:
        sets = scored(lines, headline)
        found = {name: _estimate(rows, headline) for name, rows in sets.items()}
        if found and "" not in found:
            # Each set's distances to its bounds add as independent errors do.
            means, lows, highs, sizes = np.array(list(found.values())).T
            below, above = (math.hypot(*(means - side)) / len(means) for side in (lows, highs))
            found[""] = means.mean(), means.mean() - below, means.mean() + above, sizes.sum()
        for name, (_, low, high, size) in found.items():
            metric = metric_name(name, headline)
            if math.isfinite(low + high):
                metrics |= {f"{metric}_low": float(low), f"{metric}_high": float(high)}
            if size != counts[name]:
                metrics[f"{metric}_rows"] = int(size)
    return metrics


def _estimate(rows: Rows, headline: str) -> tuple[float, float, float, int]:
    values, shares = _arrays(rows.values())
    is_share = headline != "loss" and values.min() >= 0 and values.max() <= 1
    bounds = noise.interval(values, shares, is_share) if np.isfinite(values).all() else None
    low, high = bounds or (math.nan, math.nan)
    return shares @ values, low, high, len(rows)


def metric_name(set_name: str, name: str) -> str:
    return f"eval/{set_name}/{name}" if set_name else f"eval/{name}"


def digits_of(metrics: Mapping[str, Any], name: str) -> int:
    """After the point: enough to show two of the interval's width."""
    width = (metrics.get(f"{name}_high") or 0) - (metrics.get(f"{name}_low") or 0)
    return max(2, 1 - math.floor(math.log10(max(width, 1e-9)))) if 0 < width < 1 else 2


def figures(metrics: Mapping[str, Any], name: str, digits: int = 0) -> tuple[str, str, int]:
    """A metric and its interval, in the digits that matter, and its rows. Empty where unknown."""
    value, low, high = (metrics.get(name + end) for end in ("", "_low", "_high"))
    found = HEADLINE.fullmatch(name)
    rows = metrics.get(f"{name}_rows") or (found and metrics.get(metric_name(found[1], "rows")))
    if value is None or not math.isfinite(value):
        return "not finite", "", int(rows or 0)
    if low is None or high is None:
        return f"{value:.4g}", "", int(rows or 0)
    digits = digits or digits_of(metrics, name)
    return f"{value:.{digits}f}", f"{low:.{digits}f} to {high:.{digits}f}", int(rows or 0)


def describe(metrics: Mapping[str, Any]) -> list[str]:
    sentences = []
    for name in filter(HEADLINE.fullmatch, metrics):
        value, bounds, rows = figures(metrics, name)
        on_rows = f" on {count_rows(rows)}" if rows else ""
        sentences.append(f"{name} is {value}{on_rows}{bounds and f' (95% interval {bounds})'}.")
    return sentences


def count_rows(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


class Pair(NamedTuple):
    before: Row
    after: Row
    gain: float  # above 0 if the row got better, which for a loss is lower


@dataclass
class Change:
    """Of a headline, over the rows that both evaluations scored."""

    headline: str
    before: float
    after: float
    p: float
    pairs: list[Pair]
    unmatched: int  # rows that only one scored
    alpha: float = noise.ALPHA

    @property
    def is_real(self) -> bool:
        return self.p < self.alpha

    @property
    def is_gain(self) -> bool:
        return (self.after < self.before) == (self.headline == "loss")

    @property
    def p_text(self) -> str:
        return "p < 0.001" if self.p < 0.001 else f"p = {self.p:.{2 + (self.p < 0.1)}f}"

    def sentence(self, set_name: str = "") -> str:
        name, rows = metric_name(set_name, self.headline), count_rows(len(self.pairs))
        rows = f"the {rows} that both scored" if self.unmatched else rows
        better = sum(pair.gain > 0 for pair in self.pairs)
        worse = sum(pair.gain < 0 for pair in self.pairs)
        if not better + worse:
            return f"{name} stayed at {self.after:.4g} on {rows}: no row's score changed."
        verdict = "The difference could be noise"
        if self.is_real:
            verdict = f"It is {'better' if self.is_gain else 'worse'} by more than noise"
        return (
            f"{name} went from {self.before:.4g} to {self.after:.4g} on {rows}: {better:,} got "
            f"better and {worse:,} worse. {verdict} ({self.p_text})."
        )


def compare(before: Sets, after: Sets, headline: str) -> Change | None:
    """The paired test. None if they share no row, or a score is not finite."""
    pairs: list[Pair] = []
    differences: list[float] = []
    means = []
    if "" in before and "" in after:  # the plain headline is then this set's alone
        before, after = {"": before[""]}, {"": after[""]}
    for name, rows in before.items():
        if not (shared := [key for key in rows if key in after.get(name, ())]):
            continue
        old, new = ([sets[name][key] for key in shared] for sets in (before, after))
        (first, first_shares), (second, second_shares) = _arrays(old), _arrays(new)
        means.append((first_shares @ first, second_shares @ second))
        if not math.isfinite(middle := fmean(means[-1])):
            return None
        second = np.where(np.isclose(first, second, rtol=1e-5, atol=1e-12), first, second)
        gains = first - second if headline == "loss" else second - first
        pairs += map(Pair, old, new, gains.tolist())
        # These add up to the difference of the means, even if a row's two weights differ.
        parts = second_shares * (second - middle) - first_shares * (first - middle)
        by_key: dict[str, float] = {}  # identical rows win or lose together, so they count once
        for (key, _), part in zip(shared, np.where(gains, parts, 0).tolist(), strict=True):
            by_key[key] = by_key.get(key, 0) + part
        differences += by_key.values()
    if not pairs:
        return None
    unmatched = sum(len(rows) for sets in (before, after) for rows in sets.values())
    start, end = np.mean(means, axis=0).tolist()
    p = noise.p_value(np.array(differences))
    return Change(headline, start, end, p, pairs, unmatched - 2 * len(pairs))


def describe_change(
    before_lines: Iterable[Line],
    after_lines: Iterable[Line],
    is_alike: Callable[[str], bool] = lambda headline: True,
) -> list[str]:
    """A sentence for each headline that both have, and for each named set's."""
    before_lines, after_lines, sentences = list(before_lines), list(after_lines), []
    for headline in FIELDS:
        before, after = scored(before_lines, headline), scored(after_lines, headline)
        if before and after and not is_alike(headline):
            sentences.append(f"eval/{headline} {MEASURED_OTHERWISE}")
            continue
        parts = {"": (before, after)} | {
            name: ({name: before[name]}, {name: after[name]})
            for name in before
            if name and name in after
        }
        for name, (old, new) in parts.items():
            if change := compare(old, new, headline):
                sentences.append(change.sentence(name))
    return sentences
