"""Models in the order of their scores, each tested against the leader."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.cells import cell_len

from trueup.config import Config
from trueup.errors import printable
from trueup.report import noise
from trueup.report.history import Run
from trueup.report.scores import (
    FIELDS,
    Change,
    Line,
    Sets,
    compare,
    count_rows,
    digits_of,
    figures,
    scored,
)

BESIDE_THE_POINT = re.compile(r"output$|log\.|check\.")
OF_REWARDS = re.compile(r"environment\b|rewards\b(?!\.\d+\.(timeout|retries)$)")
OF_THE_LOSS = ("teacher", "train.normalize", "train.loss")  # beside the method's own section
MOST_SETTINGS = 4
LONGEST_VALUE = 40  # characters


@dataclass
class Entry:
    name: str
    metrics: Mapping[str, Any]
    lines: Sequence[Line]
    settings: Mapping[str, Any]  # by dotted name
    environment: Mapping[str, Any] = field(default_factory=dict)  # for its fingerprints
    step: int | None = None


def entry_of(run: Run, name: str) -> Entry:
    """Its last evaluation; or without one, its last tenth of training."""
    if steps := run.evaluated_steps:
        metrics, lines = run.metrics_at(steps[-1]), run.evaluation(steps[-1])
        metrics = {metric: metrics[metric] for metric in metrics if metric.startswith("eval/")}
        return Entry(name, metrics, lines, run.settings, run.environment, steps[-1])
    curves = {metric: run.curves[metric].finite() for metric in FIELDS if metric in run.curves}
    means = {m: float(c.values[len(c) * 9 // 10 :].mean()) for m, c in curves.items() if c}
    return Entry(name, means, [], run.settings, run.environment, run.last_step)


@dataclass
class Standing:
    index: int  # among the entries
    entry: Entry
    rank: int | None = None
    score: str = ""
    interval: str = ""
    rows: int = 0
    verdict: str = ""
    change: Change | None = None  # from the leader to this one
    settings: str = ""


class Ranking:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.metric = _best_shared(entries)
        self.headline = self.metric.removeprefix("eval/")
        self.notes: dict[str, list[str]] = {}  # each with the names that it is about
        everyone = map(Standing, range(len(entries)), entries)
        self.standings = sorted(everyone, key=self._badness)
        # Luck has a part in who leads, so every pair that could have been tested counts.
        self.scored = sum(math.isfinite(self._badness(one)) for one in self.standings)
        self.alpha = noise.ALPHA / max(1, math.comb(self.scored, 2))
        digits = max(digits_of(entry.metrics, self.metric) for entry in entries)
        leader = self.standings[0].entry
        leaders_rows = scored(leader.lines, self.headline)
        for place, (standing, settings) in enumerate(
            zip(self.standings, _differing([one.entry for one in self.standings]), strict=True)
        ):
            entry, standing.settings = standing.entry, settings
            if _differ(leader, entry, "data_fingerprint"):
                self._note(entry, "Trained on other data than the leader")
            if self.metric not in entry.metrics:
                standing.score = "none"
                continue
            shown = figures(entry.metrics, self.metric, digits)
            standing.score, standing.interval, standing.rows = shown
            if math.isfinite(badness := self._badness(standing)):
                standing.rank = 1 + sum(self._badness(one) < badness for one in self.standings)
                if place and self.metric != self.headline:
                    self._test(standing, leader, leaders_rows)

    @property
    def caption(self) -> str:
        if not any(self.metric in entry.metrics for entry in self.entries):
            return "There is no score to rank by yet."
        if self.metric == self.headline:
            return (
                f"With no held-out rows, this goes by {self.metric} in the last tenth of training, "
                "which favours a run that has memorised its rows. Set data.eval or data.holdout."
            )
        if any(one.change and self.alpha <= one.change.p < noise.ALPHA for one in self.standings):
            return (
                f"The best of {self.scored} may lead by luck, so a difference counts only at "
                f"p < {self.alpha:.2g}."
            )
        return ""

    @property
    def remarks(self) -> list[str]:
        named = [f"{note}: {', '.join(names)}." for note, names in self.notes.items()]
        return [self.caption, *named] if self.caption else named

    def _badness(self, standing: Standing) -> float:
        value = standing.entry.metrics.get(self.metric)
        if value is None or not math.isfinite(value):
            return math.inf
        return float(value if self.headline == "loss" else -value)

    def _note(self, entry: Entry, note: str) -> None:
        self.notes.setdefault(note, []).append(entry.name)

    def _test(self, standing: Standing, leader: Entry, leaders_rows: Sets) -> None:
        entry = standing.entry
        change = compare(leaders_rows, scored(entry.lines, self.headline), self.headline)
        are_saved = bool(leader.lines and entry.lines)
        keys = [sorted((x["set"], x["key"]) for x in _rows(one)) for one in (leader, entry)]
        if keys[0] != keys[1] if are_saved else _differ(leader, entry, "eval_fingerprint"):
            self._note(entry, "Scored on other rows than the leader")
        if obstacle := _obstacle(leader, entry, self.headline, change):
            self._note(entry, obstacle)
            standing.verdict = "does not compare"
        elif change:
            change.alpha = self.alpha
            standing.change, standing.verdict = change, _verdict(change)
        else:
            standing.verdict = "no rows in common" if are_saved else "no saved rows to test"
        if self.headline == "loss" and not obstacle and _may_count_otherwise(leader, entry, change):
            self._note(entry, "Perhaps of another tokenizer, whose losses would not compare")


def _best_shared(entries: Sequence[Entry]) -> str:
    """If they share none, the one that most of them have."""

    def holders(metric: str) -> int:
        return sum(metric in entry.metrics for entry in entries)

    held_out = max((f"eval/{headline}" for headline in FIELDS), key=holders)
    return held_out if holders(held_out) else max(FIELDS, key=holders)


def _rows(entry: Entry) -> list[Line]:
    return [line for line in entry.lines if not line.get("sample")]


def _verdict(change: Change) -> str:
    if not any(pair.gain for pair in change.pairs):
        verdict = "the same on every row"
    elif change.is_real:
        verdict = f"{'better' if change.is_gain else 'worse'} ({change.p_text})"
    else:
        verdict = f"could be noise ({change.p_text})"
    return verdict + (f", of {count_rows(len(change.pairs))} in common" if change.unmatched else "")


def _differ(one: Entry, other: Entry, *kinds: str) -> bool:
    """In a fingerprint that both have, and whose name starts so."""
    names = (name for name in one.environment if name.startswith(kinds))
    pairs = ((one.environment[name], other.environment.get(name)) for name in names)
    return any(ours and theirs and ours != theirs for ours, theirs in pairs)


def _obstacle(one: Entry, other: Entry, headline: str, change: Change | None) -> str | None:
    """Why their scores are not on one scale."""
    names = one.settings.keys() | other.settings.keys() if one.settings and other.settings else ()
    changed = [name for name in names if one.settings.get(name) != other.settings.get(name)]
    if headline == "reward/mean":
        labels = [reward_labels(entry.lines) for entry in (one, other)]
        if (
            (all(labels) and labels[0] != labels[1])
            or any(map(OF_REWARDS.match, changed))
            or _differ(one, other, "reward_fingerprints", "code_fingerprints.environment")
        ):
            return "Scored by other rewards than the leader"
    if headline == "loss":
        if "method" in changed:
            return "Of another method than the leader, so the losses do not compare"
        if any(n in OF_THE_LOSS or n.partition(".")[0] not in Config.model_fields for n in changed):
            return "Of other settings of the loss than the leader, so the losses do not compare"
        if _differ(one, other, "code_fingerprints.method", "code_fingerprints.train.loss"):
            return "Of other code of the loss than the leader, so the losses do not compare"
        if _differ(one, other, "frozen_fingerprint"):
            return "Of another teacher or reference than the leader, so the losses do not compare"
        if change and _varies(_proportions(change)):
            return "Of another tokenizer, template or length limit, so the losses do not compare"
    return None


def _proportions(change: Change) -> dict[str, list[float]]:
    """By set. A row weighs as its tokens do, but those of a sampled reply vary by themselves."""
    found: dict[str, list[float]] = {}
    for before, after, _ in change.pairs:
        if "reply" not in (line := before.lines[0]):
            found.setdefault(line["set"], []).append(after.weight / before.weight)
    return found


def _varies(by_set: dict[str, list[float]]) -> bool:
    return any(max(values) > 1.0001 * min(values) for values in by_set.values())


def reward_labels(lines: Sequence[Line]) -> set[str]:
    return {label for line in lines for label in line.get("rewards") or ()}


def _may_count_otherwise(one: Entry, other: Entry, change: Change | None) -> bool:
    """Rows that weigh as their tokens do, and alike in both, settle it."""
    if change and len({pair.before.weight for pair in change.pairs}) > 1:
        return False
    return _differ(one, other, "files_fingerprint")


def _differing(entries: Sequence[Entry]) -> list[str]:
    """Each one's values of the settings that are not the same in all that have settings."""
    trees = [entry.settings for entry in entries if entry.settings]
    names = [
        name
        for name in dict.fromkeys(name for tree in trees for name in tree)
        if any(tree.get(name) != trees[0].get(name) for tree in trees)
        and not BESIDE_THE_POINT.match(name)
    ]
    texts = []
    for entry in entries:
        own = [name for name in names if name in entry.settings]
        own = [name for name in own if (name, entry.settings[name]) != ("model", entry.name)]
        parts = [f"{name}={_short(entry.settings[name])}" for name in own[:MOST_SETTINGS]]
        more = [f"and {len(own) - len(parts)} more"] if own[MOST_SETTINGS:] else []
        texts.append(" ".join(parts + more))
    return texts


def _short(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    half = LONGEST_VALUE // 2
    return text if len(text) <= LONGEST_VALUE else f"{text[: half - 3]}...{text[-half:]}"


def table(entries: Sequence[Entry]) -> str:
    """Plain text. A column with nothing in it is left out."""
    ranking = Ranking(entries)
    titles = ["", "", "step", ranking.metric, "95% interval", "rows", "against the leader"]
    rows = [[*titles, "settings that differ"]] + [
        [
            *(str(one.rank or "-"), one.entry.name),
            "" if one.entry.step is None else f"{one.entry.step:,}",
            *(one.score, one.interval, f"{one.rows:,}" if one.rows else ""),
            *(one.verdict, one.settings),
        ]
        for one in ranking.standings
    ]
    columns = [list(map(_one_line, cells)) for cells in zip(*rows, strict=True) if any(cells[1:])]
    padded = [
        [cell + " " * (max(map(cell_len, cells)) - cell_len(cell)) for cell in cells]
        for cells in columns
    ]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    return "\n".join([*lines, *map(_one_line, ranking.remarks)])


def _one_line(text: str) -> str:
    return printable(" ".join(text.split())).encode(errors="replace").decode()
