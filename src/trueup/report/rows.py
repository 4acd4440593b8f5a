"""Chooses the held-out rows that the page shows: the worst, and those that changed most."""

import heapq
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trueup.report.history import Run, is_measured_alike
from trueup.report.ranking import Entry, Ranking, reward_labels
from trueup.report.scores import (
    FIELDS,
    MEASURED_OTHERWISE,
    Change,
    Row,
    compare,
    describe_change,
    scored,
)
from trueup.report.turns import as_text

SHOWN = 5  # on either side
MOST_RUNS = 4  # of a sweep, the best


@dataclass
class Card:
    row: Row
    scores: list[tuple[str, float, dict[str, Any]]]  # whose, the score, and a typical sample

    @property
    def line(self) -> Any:
        return self.row.lines[0]

    @property
    def prompt(self) -> str:
        return as_text(self.line.get("prompt"))

    @property
    def answer(self) -> str:
        return as_text(self.line.get("answer"))


@dataclass
class Shelf:
    title: str
    score: str  # its name
    sentences: list[str] = field(default_factory=list)
    sides: dict[str, list[Card]] = field(default_factory=dict)


def shelves(runs: list[Run], ranking: Ranking) -> dict[int, list[Shelf]]:
    """By run, the best first."""
    found: dict[int, list[Shelf]] = {}
    leader = ranking.standings[0].entry.name
    for standing in [one for one in ranking.standings if one.entry.lines][:MOST_RUNS]:
        entry = standing.entry
        own = found[standing.index] = []
        if change := standing.change:
            sides = _sides(change, leader, entry.name)
            own.append(
                Shelf(f"Against {leader}", FIELDS[change.headline], [change.sentence()], sides)
            )
        headlines = (name for name in (ranking.headline, *FIELDS) if scored(entry.lines, name))
        if headline := next(headlines, None):
            own.append(_worst(entry, headline))
            own += _since_the_first(runs[standing.index], entry, headline)
    return found


def _since_the_first(run: Run, entry: Entry, headline: str) -> list[Shelf]:
    first = run.evaluated_steps[0]
    if first == entry.step or not (lines := run.evaluation(first)):
        return []
    shelf = Shelf(f"From step {first:,} to step {entry.step:,}", FIELDS[headline])
    change = compare(scored(lines, headline), scored(entry.lines, headline), headline)
    if headline == "reward/mean" and reward_labels(lines) != reward_labels(entry.lines):
        shelf.sentences = ["The two were scored by different rewards, and do not compare."]
    elif not is_measured_alike(run.environment, headline):
        shelf.sentences = [f"eval/{headline} {MEASURED_OTHERWISE}"]
    elif change:
        is_alike = partial(is_measured_alike, run.environment)
        shelf.sentences = describe_change(lines, entry.lines, is_alike)
        shelf.sides = _sides(change, f"step {first:,}", f"step {entry.step:,}")
    else:
        shelf.sentences = ["The two share no scored rows, or a score is not finite."]
    return [shelf]


def _sides(change: Change, before: str, after: str) -> dict[str, list[Card]]:
    sides = {}
    for name, sign in (("Better", 1), ("Worse", -1)):
        if pairs := [pair for pair in change.pairs if sign * pair.gain > 0]:
            most = heapq.nlargest(SHOWN, pairs, key=lambda pair: abs(pair.gain))
            sides[f"{name}: {len(most)} of {len(pairs):,}"] = [
                Card(pair.after, [_score(before, pair.before), _score(after, pair.after)])
                for pair in most
            ]
    return sides


def _worst(entry: Entry, headline: str) -> Shelf:
    def badness(row: Row) -> float:
        if math.isnan(row.value):
            return math.inf
        return row.value if headline == "loss" else -row.value

    rows = [row for own in scored(entry.lines, headline).values() for row in own.values()]
    shelf = Shelf(f"The worst rows at step {entry.step:,}", FIELDS[headline])
    best = min(map(badness, rows))
    if worse := [row for row in rows if badness(row) > best]:
        if headline != "loss":
            shelf.sentences = [f"{len(worse):,} of {len(rows):,} score less than {-best:.4g}."]
    else:
        shelf.sentences = ["Every row has the same score."]
    shown = heapq.nlargest(2 * SHOWN, worse or rows, key=badness)
    shelf.sides = {"": [Card(row, [_score("", row)]) for row in shown]}
    shelf.sentences.append(f"eval/step-{entry.step}.jsonl has every row.")
    return shelf


def _score(whose: str, row: Row) -> tuple[str, float, dict[str, Any]]:
    def distance(line: Any) -> float:
        return math.inf if line.get("reward") is None else abs(line["reward"] - row.value)

    return whose, row.value, dict(min(row.lines, key=distance))
