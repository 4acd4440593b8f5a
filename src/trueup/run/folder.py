"""The run folder: who may write to it, and whether this is the run that it already holds."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from trueup.atomic import written_whole
from trueup.batch.images import Album
from trueup.batch.records import json_lines
from trueup.config import Config
from trueup.config.files import as_yaml, leaves
from trueup.data.prompts import Past
from trueup.distributed.world import World
from trueup.errors import UserError, first_line, warn
from trueup.model.record import run_of
from trueup.report.history import THUMBNAILS, read_tree, whole_lines

FORMAT = 2
THUMBNAIL = 256  # pixels on the longer side
SHARED_FOLDER_SECONDS = 20  # a network file system shows a new file late
OUR_NAMES = (
    *("config.yaml", "metrics.jsonl", "rollouts.jsonl", "checkpoints", "model"),
    *("environment.json", "trained_prompts.npy", "eval/step-*.jsonl"),
)
INPUTS = {
    "data_fingerprint": "the rows of data.train",
    "weights_fingerprint": "the weights of model",
    "files_fingerprint": "the config, tokenizer, chat template or stop tokens of model",
    "frozen_fingerprint": "the weights of the teacher or the reference",
    "model_fingerprint": "the files of model",  # format 1's
}
ALSO_FREE = re.compile(
    r"data\.((train|eval)\.\d+\.)?(columns|tags|encoding)\b|rewards\.\d+\.(timeout|retries)$"
)
MEMORY_SETTINGS = (
    "train.tokens_per_pack",
    "train.activation_checkpointing",
    "rollout.kv_memory_gb",
)
# These change speed, memory or what is recorded, and never the weights.
FREE_TO_CHANGE = (
    "output",
    "log.",
    "callbacks",
    "eval.",
    "checkpoint.",
    "parallel.",
    "check.",
    "train.compile",
    "train.max_hours",
    "rollout.early_rewards",
    "rollout.servers",
    "vision.fetch",
    "rollout.timeout",
    "rollout.tool_timeout",
    "rollout.retries",
    "rollout.sync_folder",
    *MEMORY_SETTINGS,
)


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = Path(output).expanduser()
        self.config, self.environment = self.path / "config.yaml", self.path / "environment.json"
        self.metrics, self.rollouts = self.path / "metrics.jsonl", self.path / "rollouts.jsonl"
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.lock, self.settings = self.path / ".lock", self.path / ".settings.json"
        self.trained_prompts, self.log = self.path / "trained_prompts.npy", self.path / "log.txt"
        self.evaluations = self.path / "eval"

    @property
    def has_progress(self) -> bool:
        """A run that failed before its first step has nothing to lose, and may start as another."""
        if "run_format" not in self.read_environment():
            return False
        saved = self.model.exists() or self.checkpoints.exists()
        return saved or any(line["step"] for line in self.read_metrics())

    @property
    def first_format(self) -> int:
        """The one that it began in, whose way of holding rows out it keeps."""
        environment = self.read_environment() if self.has_progress else {}
        return int(environment.get("first_format", environment.get("run_format", FORMAT)))

    @property
    def nearest_existing(self) -> Path:
        path = self.path.absolute()
        return next(place for place in (path, *path.parents) if os.path.lexists(place))

    @property
    def beside(self) -> Path | None:
        """A folder for scratch files that is outside this one and on its disk, if there is one."""
        place = self.nearest_existing
        if place == self.path.absolute():
            place = place.resolve().parent
        is_same_disk = place.stat().st_dev == self.nearest_existing.stat().st_dev
        return place if is_same_disk and os.access(place, os.W_OK) else None

    def check_free(self, config: Config) -> None:
        """What would stop `claimed`, found out without leaving anything behind."""
        try:
            TemporaryFile(dir=self.nearest_existing).close()
        except OSError as error:
            raise UserError(f"output: cannot write to {self.path}: {error.strerror}.") from None
        if self.lock.exists():
            with self.claimed():
                pass
        self._check_ours(self.read_environment())
        for source in config.data.train + config.data.eval:
            data = Path(source.path or os.devnull).expanduser().resolve()
            if data.is_dir() and self.path.resolve().is_relative_to(data):
                raise UserError(
                    f"output: {self.path} is inside the data folder {source.path}, so the run's "
                    "own files would be read as data. Choose another output."
                )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        lock = FileLock(self.lock, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(f"output: another run is writing to {self.path}.") from None
        except OSError as error:
            raise UserError(f"output: cannot write to {self.path}: {error.strerror}.") from None
        try:
            yield
        finally:
            lock.release()

    def earlier_run(
        self, config: Config, fingerprint: Callable[[str], str | None]
    ) -> dict[str, Any]:
        """The environment of the run that this one continues; empty if this is a new one."""
        environment = self.read_environment()
        self._check_ours(environment)
        if not self.has_progress:
            return {}
        before = self._read_settings()
        if edits := _changes(before, read_tree(self.config) or before):
            raise UserError(
                f"output: {self.config} has been edited: {'; '.join(edits)}. Undo that to resume. "
                "To change a setting, choose another output, and this run as resume_from."
            )
        now = leaves(config.as_plain())
        if "weights_fingerprint" in environment and Path(config.model).expanduser().is_dir():
            now["model"] = before.get("model")  # a folder is known by what it holds
        # Where these only score the model, a run may take them up or change them as it goes on.
        free = [] if config.is_rewarded else ["rewards"]
        free += [] if config.algorithm.samples_replies else ["rollout."]
        changes = _changes(before, now, *free) or [
            f"{what} have changed"
            for name, what in INPUTS.items()
            if name in environment and environment[name] != fingerprint(name)
        ]
        if changes and "weights" in changes[0] and (began := environment.get("model_path")):
            changes[0] += f" (it began from {began})"
        if changes:
            raise UserError(
                f"output: {self.path} holds another run: {'; '.join(changes)}. "
                "Choose another output; there, resume_from carries on from this run's checkpoint."
            )
        return environment

    def with_earlier_choices(self, config: Config) -> Config:
        """`auto` goes by the memory that is free, and another choice would round differently."""
        before, now = self._read_settings(), leaves(config.as_plain())
        layout = [n for n in before | now if n.startswith("parallel.") and now.get(n) != "auto"]
        if any(before.get(name) != now.get(name) for name in {*layout} - {"parallel.timeout"}):
            return config
        names = (*MEMORY_SETTINGS, "parallel.backend")
        return config.replace({n: before[n] for n in before.keys() & names if now.get(n) == "auto"})

    def describe(self, config: Config, environment: dict[str, Any]) -> None:
        with written_whole(self.environment) as path:
            text = json.dumps({"run_format": FORMAT} | environment, indent=2)
            path.write_text(text + "\n", encoding="utf-8")
        with written_whole(self.settings) as path:  # the user may edit config.yaml
            path.write_text(json.dumps(leaves(config.as_plain())), encoding="utf-8")
        with written_whole(self.config) as path:
            path.write_text(as_yaml(config.as_plain()), encoding="utf-8")

    def read_environment(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.environment.read_text(encoding="utf-8")))
        except (OSError, TypeError, ValueError):
            return {}

    def read_metrics(self) -> list[dict[str, Any]]:
        return [line for line, _ in _lines(self.metrics) if line]

    def rewind(self, log: Path, last_step: int) -> None:
        """Sets damaged lines and those of later steps aside, so that each is logged once."""
        size, lines = 0, _lines(log)
        for line, text in lines:
            if not (line and line["step"] <= last_step):
                break
            size += len(text)
        if not log.exists() or size == log.stat().st_size:
            return
        aside = self.aside(log.name)
        with log.open("rb") as source, aside.open("wb") as rest:
            source.seek(size)
            shutil.copyfileobj(source, rest)
        os.truncate(log, size)
        damaged = 0
        with log.open("ab") as kept:
            for line, text in _lines(aside):
                damaged += line is None and text.endswith(b"\n")
                if line and line["step"] <= last_step:
                    kept.write(text)
        if damaged:
            warn(f"{log} has {damaged:,} damaged lines. They are moved to {aside}.")

    def write_evaluation(self, step: int, lines: list[dict[str, Any]]) -> None:
        file = self.evaluations / f"step-{step}.jsonl"
        try:
            self.evaluations.mkdir(exist_ok=True)
            with written_whole(file) as path:
                path.write_bytes(json_lines(lines))
        except OSError as error:
            raise UserError(
                f"Cannot write {file}: {error.strerror}. The same command resumes."
            ) from None

    def keep_images(self, images: Album) -> None:
        """Small copies, for the report."""
        for key, opened in images.items():
            if not (file := self.path / THUMBNAILS / f"{key:012x}.jpg").exists():
                (image := opened()).thumbnail((THUMBNAIL, THUMBNAIL))
                with suppress(OSError):  # it is not worth the run
                    file.parent.mkdir(exist_ok=True)
                    image.save(file)

    def read_evaluation(self, step: int) -> list[dict[str, Any]]:
        with suppress(OSError, ValueError):
            return list(map(json.loads, whole_lines(self.evaluations / f"step-{step}.jsonl")))
        return []

    def rewind_evaluations(self, last_step: int) -> None:
        for file in self.evaluations.glob("step-*.jsonl"):
            if (step := file.stem.removeprefix("step-")).isdigit() and int(step) > last_step:
                file.replace(self.aside(f"eval-{file.name}"))

    def aside(self, name: str) -> Path:
        """An unused path, for what a resume would otherwise overwrite."""
        (folder := self.path / "superseded").mkdir(exist_ok=True)
        return next(p for p in (folder / f"{n}-{name}" for n in count(1)) if not p.exists())

    def _check_ours(self, environment: dict[str, Any]) -> None:
        if environment.get("run_format", 0) > FORMAT:
            raise UserError(f"output: {self.path} was written by a newer trueup. Upgrade trueup.")
        for name in () if "run_format" in environment else OUR_NAMES:
            for found in self.path.glob(name):
                raise UserError(
                    f"output: {self.path} is not a run folder, and its "
                    f"{found.relative_to(self.path)} would be overwritten. Choose another output."
                )
        for name in () if "run_format" in environment else ("config.json", "adapter_config.json"):
            if (self.path / name).exists():
                raise UserError(
                    f"output: {self.path} is a model's own folder, with its {name}. A run there "
                    "would be taken for that model. Choose another output."
                )

    def _read_settings(self) -> dict[str, Any]:
        if not self.settings.exists():
            return read_tree(self.config)
        try:
            return dict(json.loads(self.settings.read_bytes()))
        except ValueError:
            raise UserError(
                f"{self.settings} is damaged. Remove it, to go by config.yaml."
            ) from None


def wait_until_seen(path: Path, world: World) -> None:
    """Something that the leader has made."""
    deadline = time.monotonic() + SHARED_FOLDER_SECONDS
    while not path.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"output: process {world.rank} does not see {path.parent}. Every process writes "
                "its part of a checkpoint, so choose a folder that all nodes share."
            )
        time.sleep(0.5)


def is_free_to_change(name: str) -> bool:
    return name.startswith(FREE_TO_CHANGE) or bool(ALSO_FREE.match(name))


def _changes(before: dict[str, Any], now: dict[str, Any], *free: str) -> list[str]:
    """How the rows are read may change, as long as their fingerprint does not."""
    return [
        f"{name} was {before.get(name)!r:.60} and is now {now.get(name)!r:.60}"
        for name in before | now
        if _spelled(name, before.get(name)) != _spelled(name, now.get(name))
        and not (name.startswith(free) or is_free_to_change(name))
    ]


def _spelled(name: str, value: Any) -> Any:
    is_a_path = name in ("model", "teacher", "resume_from") or name.endswith(".path")
    return Path(value).expanduser().resolve() if is_a_path and isinstance(value, str) else value


def _lines(path: Path) -> Iterator[tuple[dict[str, Any] | None, bytes]]:
    """Each line's object, or None if it is damaged or a kill has left it unfinished."""
    if path.exists():
        with path.open("rb") as lines:
            for text in lines:
                try:
                    line = json.loads(text)
                    is_whole = text.endswith(b"\n") and isinstance(line["step"], int)
                except (KeyError, TypeError, ValueError):
                    is_whole = False
                yield line if is_whole else None, text


def first_format(config: Config) -> int:
    """Of the run that the job resumes, or branches from."""
    if config.output and (own := RunFolder(config.output)).has_progress:
        return own.first_format
    if not config.resume_from:
        return FORMAT
    if run := run_of(config.resume_from):
        return RunFolder(str(run)).first_format
    state = read_tree(Path(config.resume_from).expanduser() / "state.json")
    return int(state.get("origin.first_format", state.get("format", FORMAT)))


def past_of(config: Config, models_run: Path | None, training: bool) -> Past:
    runs = filter(None, (models_run, config.resume_from and run_of(config.resume_from)))
    earlier = [RunFolder(str(run)) for run in runs]
    own = RunFolder(config.output) if config.output else None
    if own and own.has_progress and (training or config.data.holdout):
        earlier = [own]  # it has taken theirs over
    past = Past(splits_by_position=training and first_format(config) == 1)
    for folder in earlier:
        environment = folder.read_environment()
        is_by_position = environment.get("splits_by_position", environment["run_format"] == 1)
        past.splits_by_position |= is_by_position and "data.holdout" in read_tree(folder.config)
        if folder.trained_prompts.exists():
            past.trained = np.union1d(past.trained, _read(folder.trained_prompts))
    return past


def remember_prompts(folder: RunFolder, past: Past, keys: np.ndarray) -> None:
    with written_whole(folder.trained_prompts) as path, path.open("wb") as file:
        np.save(file, np.union1d(past.trained, keys))


def _read(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False), np.uint64)
    except (EOFError, OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Remove it.") from None
