"""Reads a run folder, which may still be growing."""

import json
import math
import os
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from trueup.config.files import leaves, read_yaml
from trueup.config.secrets import without_secrets
from trueup.errors import UserError
from trueup.report.scores import FIELDS, Line

Folder = str | os.PathLike[str]
THUMBNAILS = "images"  # in a run's folder, each named by its key
OF_THE_ANSWERS = re.compile(r"(^|/)(reward|response_length|turns|tools)/|@")


@dataclass
class Curve:
    steps: np.ndarray
    values: np.ndarray  # NaN where the metric was not finite

    def __len__(self) -> int:
        return len(self.steps)

    def finite(self) -> "Curve":
        kept = np.isfinite(self.values)
        return Curve(self.steps[kept], self.values[kept])

    def in_spans(self, most: int) -> tuple["Curve", np.ndarray, np.ndarray]:
        """The means of at most `most` spans of steps, and each span's least and greatest value."""
        starts = np.linspace(0, len(self), min(most, len(self)), endpoint=False).astype(int)
        finite = np.isfinite(self.values)
        counts = np.add.reduceat(finite, starts)
        sums = np.add.reduceat(np.where(finite, self.values, 0), starts)
        middles = self.steps[(starts + np.append(starts[1:], len(self))) // 2]
        means = Curve(middles, sums / np.where(counts, counts, np.nan))
        return means, np.fmin.reduceat(self.values, starts), np.fmax.reduceat(self.values, starts)


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]  # by dotted name
    environment: dict[str, Any]
    curves: dict[str, Curve]
    damaged_lines: list[int]
    damaged_files: set[str] = field(default_factory=set)  # as far as they have been read

    @property
    def last_step(self) -> int:
        return int(max((curve.steps[-1] for curve in self.curves.values()), default=0))

    @property
    def evaluated_steps(self) -> list[int]:
        curves = filter(None, (self.curves.get(f"eval/{headline}") for headline in FIELDS))
        return sorted({int(step) for curve in curves for step in curve.steps})

    def metrics_at(self, step: float) -> dict[str, float]:
        found = ((name, curve.values[curve.steps == step]) for name, curve in self.curves.items())
        return {name: float(values[-1]) for name, values in found if len(values)}

    def evaluation(self, step: int) -> list[Line]:
        """Its rows. None at all if they were not saved, or if one is damaged."""
        name = f"eval/step-{step}.jsonl"
        try:
            with (self.folder / name).open(encoding="utf-8-sig") as file:
                return [_checked(json.loads(line)) for line in file if line.strip()]
        except FileNotFoundError:
            pass
        except (AttributeError, OSError, ValueError):
            self.damaged_files.add(name)
        return []


def _checked(line: Any) -> Line:
    kinds: dict[str, Any] = {"set": str, "row": int, "key": str, "rewards": dict | None}
    kinds |= dict.fromkeys(FIELDS.values(), int | float | None)
    kinds |= {"weight": int | float} if line.keys() & {"loss", "accuracy"} else {}
    if not all(isinstance(line.get(name), kind) for name, kind in kinds.items()):
        raise ValueError(line)
    return dict(line)


def is_measured_alike(environment: Mapping[str, Any], metric: str) -> bool:
    """In a run's first and last evaluation: a resume may bring other rewards, or other code."""
    kind = "answers_scoring" if OF_THE_ANSWERS.search(metric) else "loss_scoring"
    return environment.get(f"first_{kind}") == environment.get(kind)


def has_the_same_rows(environment: Mapping[str, Any]) -> bool:
    """In a run's first and last evaluation."""
    return environment.get("first_eval_fingerprint") == environment.get("eval_fingerprint")


def read_runs(folders: Sequence[Folder]) -> list[Run]:
    """Each once, however it is spelled."""
    return list({run.folder.resolve(): run for run in map(read_run, folders)}.values())


def names_of(runs: list[Run]) -> list[str]:
    """Each folder's name; or, where two are alike, its path below what all share."""
    folders = [run.folder.resolve() for run in runs]
    uses, shared = Counter(folder.name for folder in folders), os.path.commonpath(folders)
    return [f.name if uses[f.name] == 1 else os.path.relpath(f, shared) for f in folders]


def read_run(given: Folder) -> Run:
    folder = Path(given).expanduser()
    metrics = folder / "metrics.jsonl"
    try:
        environment = read_tree(folder / "environment.json")
        if not metrics.exists() and "run_format" not in environment:
            reason = "it has no metrics.jsonl" if folder.is_dir() else "there is no such folder"
            raise UserError(f"{given} is not a run: {reason}. Name the `output` of a run.")
        return Run(folder, read_tree(folder / "config.yaml"), environment, *_read_curves(metrics))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename or given}: {error.strerror}.") from None


def whole_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """A run that is under way, or was killed, can leave its last line unfinished."""
    if path.exists():
        with path.open("rb", buffering=2**20) as lines:
            if start:
                lines.seek(start)
                lines.readline()
            yield from (line for line in lines if line.endswith(b"\n"))


def _read_curves(path: Path) -> tuple[dict[str, Curve], list[int]]:
    points: dict[str, array[float]] = defaultdict(lambda: array("d"))
    damaged = []
    for number, line in enumerate(whole_lines(path), 1):
        try:
            metrics = json.loads(line)
            step = int(metrics.pop("step"))
        except (AttributeError, KeyError, TypeError, ValueError):
            damaged += [number] if line.strip() else []
            continue
        for name, value in metrics.items():
            if value is None or isinstance(value, int | float):
                points[name].extend((step, math.nan if value is None else value))
    curves = {name: Curve(*np.asarray(flat).reshape(-1, 2).T) for name, flat in points.items()}
    for curve in curves.values():
        curve.values[np.isinf(curve.values)] = np.nan
    return curves, damaged


def read_tree(path: Path) -> dict[str, Any]:
    """The values that are set, by dotted name. JSON is YAML too."""
    return leaves(without_secrets(read_yaml(path))) if path.exists() else {}
