"""Chooses what the page shows, and draws its curves. page.html escapes every text."""

import heapq
import itertools
import json
import math
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from trueup.batch.images import marks_in
from trueup.report import rows
from trueup.report.history import THUMBNAILS, Curve, Run, is_measured_alike, names_of, whole_lines
from trueup.report.ranking import Ranking, entry_of
from trueup.report.scores import MEASURED_OTHERWISE, QUALIFIER, count_rows, digits_of, figures
from trueup.report.turns import episode

SIGNATURE = '<meta name="generator" content="trueup report">'
LONGEST_TEXT = 20_000  # characters
LONGEST_OF_A_ROW = 2_000
KEPT_OF_A_TURN = 500  # at least: an episode's turns share one text's length
# Patterns for the charts that stand in the open, in their order. The others are folded away.
LEADING = (
    *(
        "reward/mean",
        "(.+/)?(accuracy|margin|avg@.+|pass@(?!1$).+)",
        ".+/reward/mean",
        "reward/.+/mean",
    ),
    *(
        "response_length/mean",
        "response_length/cut_fraction",
        *("turns/mean", "tools/(calls|failures)", "timing/tools"),
        "groups/valid_fraction",
        "policy/(entropy|ref_kl)",
    ),
    *("value/loss", "(?!policy/).+/loss", "loss", "grad_norm", "lr"),
)
SCORES = r"eval/(.+/)?(loss|accuracy|margin|avg@.+|pass@.+|reward/(.+/)?mean)"
HEADLINES = ("eval/reward/mean", "reward/mean", "eval/accuracy", "accuracy", "eval/loss", "loss")
SHOWN = 3
MOST_PICTURES = 8  # of a prompt
MOST_BYTES = 2**30  # read from the file's end: a job's other processes wait meanwhile
# Inside a JSON string every quote is escaped, so no text of a user's matches these.
FIELDS = {
    key: re.compile(rb'"%b": ?([^,}]+)' % key.encode()) for key in ("reward", "step", "group")
}
MOST_POINTS = 150  # a longer curve is drawn as the means of spans, in a band of their extremes
MOST_DOTS = 40
SPIKE = 100  # times the median: above this, a linear axis would flatten all else


def render(runs: list[Run]) -> str:
    metrics = dict.fromkeys(name for run in runs for name in run.curves)
    metrics = {name: None for name in metrics if not QUALIFIER.fullmatch(name)}
    names = names_of(runs)
    ranking = Ranking(list(map(entry_of, runs, names)))
    shelves = rows.shelves(runs, ranking)
    charted = sorted({name.removeprefix("eval/") for name in metrics})
    order = LEADING if "reward/mean" in charted else ("loss", *LEADING)
    leading = dict.fromkeys(name for kind in order for name in charted if re.fullmatch(kind, name))
    settings = _side_by_side([run.settings for run in runs])
    contents = _side_by_side([_contents(run) for run in runs])
    return _template().render(
        signature=SIGNATURE,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        runs=[_summary(run, name) for run, name in zip(runs, names, strict=True)],
        ranking=ranking,
        shelves=shelves,
        longest=LONGEST_OF_A_ROW,
        pictures=partial(_pictures, runs),
        leading=[draw(name, runs) for name in leading],
        others=[draw(name, runs) for name in charted if name not in leading],
        averaged=any(len(curve) > MOST_POINTS for run in runs for curve in run.curves.values()),
        evaluations=_evaluations([name for name in metrics if re.fullmatch(SCORES, name)], runs),
        differences={
            name: values
            for name, values in (settings | contents).items()
            if len(set(values)) > 1 and name != "output"
        },
        settings=settings,
        environment=_side_by_side([run.environment for run in runs]),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "abridged": _abridged, "turns": _turns}
    return environment.get_template("page.html")


def _pictures(runs: list[Run], prompt: Any) -> list[str]:
    """Those of a prompt, in base64."""
    names = (f"{key:012x}.jpg" for key, _ in marks_in([str(prompt)])[:MOST_PICTURES])
    found = (
        filter(Path.is_file, [run.folder / THUMBNAILS / name for run in runs]) for name in names
    )
    return [b64encode(file.read_bytes()).decode() for files in found for file in list(files)[:1]]


def _contents(run: Run) -> dict[str, str]:
    """Equal settings may name files that were edited between two runs."""
    return {
        name.replace("_", " "): str(value)[-12:]
        for name, value in run.environment.items()
        if "_fingerprint" in name and not name.startswith("first_")
    }


def _summary(run: Run, name: str) -> dict[str, Any]:
    finite = {metric: curve.finite() for metric, curve in run.curves.items()}
    totals = {metric: curve.values.sum() for metric, curve in finite.items()}
    facts = {"steps": f"{run.last_step:,}"}
    if (planned := run.settings.get("train.steps", run.last_step)) != run.last_step:
        facts["steps"] += f" of {planned:,}"
    if seconds := totals.get("timing/all"):
        facts["time in steps"] = str(timedelta(seconds=round(seconds)))
        facts["tokens/s"] = f"{totals.get('tokens', 0) / seconds:,.0f}"
    notes = []
    if skipped := totals.get("skipped"):
        notes.append(f"Updates that were skipped, and changed nothing: {skipped:,.0f}.")
    if lines := run.damaged_lines:
        notes.append(
            f"metrics.jsonl is damaged at line {lines[0]:,}. Lines left out: {len(lines):,}."
        )
    notes += [f"{file} is damaged. Its rows are left out." for file in sorted(run.damaged_files)]
    notes += [
        f"{metric} {MEASURED_OTHERWISE}"
        for metric in HEADLINES
        if metric.startswith("eval/")
        and metric in run.metrics_at(min(run.evaluated_steps, default=0))
        and not is_measured_alike(run.environment, metric)
    ]
    headline = next((metric for metric in HEADLINES if finite.get(metric)), None)
    return {
        "name": name,
        "settings": run.settings,
        "finished": (run.folder / "model").exists(),
        "headline": headline and _headline(run, headline),
        "facts": facts,
        "notes": notes,
        "completions": best_and_worst(run.folder / "rollouts.jsonl"),
    }


def _headline(run: Run, metric: str) -> dict[str, Any]:
    """Its first and last value, and what the last one rests on."""
    steps = run.curves[metric].finite().steps
    digits = digits_of(run.metrics_at(steps[-1]), metric)
    ends = [figures(run.metrics_at(step), metric, digits) for step in np.unique(steps[[0, -1]])]
    _, bounds, count = ends[-1]
    basis = f"on {count_rows(count)}{bounds and f', 95% interval {bounds}'}" if count else ""
    return {"name": metric, "ends": [value for value, *_ in ends], "basis": basis}


def _evaluations(metrics: list[str], runs: list[Run]) -> list[tuple[str, int, list[Any]]]:
    """For each metric and run, the step and the figures of the first, last and best value."""
    found = []
    for metric in metrics:
        for index, run in enumerate(runs):
            if curve := run.curves.get(metric):
                badness = curve.values if metric.endswith("loss") else -curve.values
                chosen = (0, -1, np.nan_to_num(badness, nan=np.inf).argmin())
                steps = curve.steps[list(chosen)]
                cells = [(step, *figures(run.metrics_at(step), metric)) for step in steps]
                found.append((metric, index, cells))
    return found


def _side_by_side(trees: list[dict[str, Any]]) -> dict[str, list[str]]:
    def shown(value: Any) -> str:
        return (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        )

    names = dict.fromkeys(name for tree in trees for name in tree)
    return {name: [shown(tree.get(name, "")) for tree in trees] for name in names}


def _abridged(text: object, longest: int = LONGEST_TEXT) -> str:
    text, half = str(text), longest // 2
    if (extra := len(text) - longest) <= 0:
        return text
    return f"{text[:half]}\n[{extra:,} characters left out]\n{text[-half:]}"


def _turns(line: dict[str, Any], longest: int = LONGEST_TEXT) -> list[tuple[str, str, str]]:
    parts = episode(line.get("messages"))
    return [
        (kind, _abridged(who, 100), _abridged(text, max(KEPT_OF_A_TURN, longest // len(parts))))
        for kind, who, text in parts
    ]


class Scored(NamedTuple):
    reward: float
    step: int
    group: int
    line: bytes


class Extremes:
    """At most one of each group on either side. Of equal rewards, the latest step's."""

    def __init__(self) -> None:
        self.highest: list[Scored] = []
        self.lowest: list[Scored] = []

    def add(self, group: list[Scored]) -> None:
        self.highest = heapq.nlargest(SHOWN, [*self.highest, max(group)])
        self.lowest = heapq.nsmallest(
            SHOWN, [*self.lowest, min(group)], key=lambda one: (one.reward, -one.step)
        )

    def sides(self) -> dict[str, list[dict[str, Any]]]:
        return {"Best": list(_parse(self.highest)), "Worst": list(_parse(self.lowest))}


def best_and_worst(path: Path) -> dict[str, Extremes]:
    """By the stretch of the run that they come from."""
    start = max(0, path.stat().st_size - MOST_BYTES) if path.exists() else 0
    whole, last, steps = Extremes(), Extremes(), []
    for step, lines in itertools.groupby(_scored(path, start), lambda one: one.step):
        last = Extremes()
        steps.append(step)
        for _, members in itertools.groupby(lines, lambda one: one.group):
            group = list(members)
            whole.add(group)
            last.add(group)
    if not steps:
        return {}
    title = f"The end of rollouts.jsonl, from step {steps[0]:,}" if start else "The whole run"
    return {title: whole} | ({"The last step": last} if steps[1:] else {})


def _scored(path: Path, start: int) -> Iterator[Scored]:
    for line in whole_lines(path, start):
        with suppress(KeyError, TypeError, ValueError):  # damaged, or given no reward
            fields = _fields(line)
            if math.isfinite(reward := float(fields["reward"])):
                yield Scored(reward, int(fields["step"]), int(fields["group"]), line)


def _fields(line: bytes) -> Any:
    """Parsing every line's ids would be slow. But a tool call's arguments may have these keys."""
    head = line.partition(b'"messages":')[0]
    fields = {key: found[1] for key, field in FIELDS.items() if (found := field.search(head))}
    return fields if len(fields) == len(FIELDS) else json.loads(line)


def _parse(chosen: list[Scored]) -> Iterator[dict[str, Any]]:
    for one in chosen:
        with suppress(ValueError):  # a damaged line
            yield json.loads(one.line)


@dataclass
class Line:
    run: int
    color: int
    held_out: bool
    path: str
    band: str
    dots: str
    gaps: str  # a mark wherever it was not finite
    points: list[tuple[int, str]]  # for the readout


@dataclass
class Chart:
    name: str
    x: "Axis"
    y: "Axis"
    lines: list[Line]


class Axis:
    """From one tick to another; but an axis of `whole` steps ends at the last step."""

    def __init__(self, low: float, high: float, whole: bool = False, log: bool = False) -> None:
        self.log = log
        if log:
            low, high = math.log10(low), math.log10(high)
        if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
            low, high = (low - abs(low) / 10, high + abs(low) / 10) if low else (0, 1)
        power = 10.0 ** math.floor(math.log10((high - low) / 5))
        stride = next(n * power for n in (1, 2, 5, 10) if n * power >= (high - low) / 5)
        self.stride = max(stride, 1) if whole or log else stride
        self.low = math.floor(low / self.stride + 1e-9) * self.stride
        self.high = high if whole else math.ceil(high / self.stride - 1e-9) * self.stride

    def place(self, values: np.ndarray) -> np.ndarray:
        return (
            100 * ((np.log10(values) if self.log else values) - self.low) / (self.high - self.low)
        )

    def ticks(self) -> list[tuple[float, str]]:
        first, last = round(self.low / self.stride), math.floor(self.high / self.stride + 1e-9)
        values = np.arange(first, last + 1) * self.stride
        values = 10.0**values if self.log else values
        places = self.place(values).round(2)
        return [(place, _tick(value)) for place, value in zip(places, values, strict=True)]


def number(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def draw(name: str, runs: list[Run]) -> Chart:
    """The metric of every run, in training and in evaluation."""
    curves = {
        (index, bool(prefix)): curve
        for index, run in enumerate(runs)
        for prefix in ("", "eval/")
        if (curve := run.curves.get(prefix + name))
    }
    values = np.concatenate([curve.finite().values for curve in curves.values()])
    low, high = (values.min(), values.max()) if len(values) else (0, 0)
    y = Axis(low, high, log=low > 0 and high > SPIKE * np.median(values))
    x = Axis(0, max(1, *(run.last_step for run in runs)), whole=True)
    return Chart(name, x, y, [_line(*key, len(runs), curve, x, y) for key, curve in curves.items()])


def _line(run: int, held_out: bool, runs: int, curve: Curve, x: Axis, y: Axis) -> Line:
    means, lows, highs = curve.in_spans(MOST_POINTS)
    drawn = np.isfinite(means.values)

    def corners(values: np.ndarray) -> list[str]:
        places = zip(x.place(means.steps[drawn]), 100 - y.place(values[drawn]), strict=True)
        return [f"{across:.1f},{down:.1f}" for across, down in places]

    middle = corners(means.values)
    outline = corners(highs) + corners(lows)[::-1] if len(means) < len(curve) else []
    gaps = np.unique(x.place(curve.steps[np.isnan(curve.values)]).round(1))
    return Line(
        run,
        run if runs > 1 else int(held_out),
        held_out,
        path=" ".join(middle),
        band=" ".join(outline),
        dots="".join(f"M{corner}h0" for corner in middle) if len(middle) <= MOST_DOTS else "",
        gaps="".join(f"M{across},97v7" for across in gaps),
        points=[(int(s), number(v)) for s, v in zip(means.steps, means.values, strict=True)],
    )


def _tick(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{letter}"
    if 0 < abs(value) < 1e-3:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.4e}")
    return f"{value:g}"
