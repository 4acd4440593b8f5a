"""Answers or scores each row into a JSONL file, a chunk at a time, going on where it left off."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from trueup.batch.records import Group, json_lines, turns_of
from trueup.cache import digest_of_json
from trueup.config import Config
from trueup.config.files import leaves
from trueup.data.groups import questions_of
from trueup.distributed.world import World
from trueup.errors import UserError, note
from trueup.report.scores import describe, intervals
from trueup.run.folder import FREE_TO_CHANGE
from trueup.training.assemble import Learner
from trueup.training.job import Job

NAME = "predictions.jsonl"  # where `output` is a folder
OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zst")
CPU_CHUNK, ACCELERATOR_CHUNK = 256, 1024  # replies for each process; a kill loses at most these
PLACE = re.compile(r"(.*?)(?:, row \d+)?, (?:line|row) (\d+)", re.DOTALL)
DECIDING = (
    "seed",
    "dtype",
    "quantize",
    "chat_template",
    "rope_scaling.",
    "data.chat",
    "tools",
    "environment",
    "rewards",
    "rollout.",
    "vision.",
)
LACKS_A_COLUMN = re.compile("needs the column|no column|has neither")
OF_THE_REPLY = (
    "completion",
    "answer",
    "reasoning",
    "chosen",
    "rejected",
    "ranked",
    "scores",
    "label",
)
Line = dict[str, Any]


@dataclass
class Asked:
    set: str
    number: int  # among the set's rows, which fixes its draws
    group: Group

    @property
    def source(self) -> Line:
        found = PLACE.fullmatch(self.group.row.origin)
        assert found, "every origin ends with a line or a row"
        return {"file": found[1], "line": int(found[2])} | ({"set": self.set} if self.set else {})


def job_to_predict(config: Config, world: World) -> Job:
    """New rows may lack the replies and answers that a run's settings name."""
    try:
        return Job(config, training=False, world=world, predicts=True)
    except UserError as error:
        if not LACKS_A_COLUMN.search(str(error)):
            raise
        columns = {k: v for k, v in config.data.columns.items() if k not in OF_THE_REPLY}
        with suppress(UserError):
            bare = config.replace({"rewards": [], "data.columns": columns})
            job = Job(bare, training=False, world=world, predicts=True)
            note("The rows have no answers, so the predictions are not scored.")
            return job
        raise


def file_to_predict(output: str) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or output.endswith(os.sep):
        return path / NAME
    if path.suffix.lower() in OTHER_FORMATS:
        raise UserError(f"output: predict writes JSONL, not {path.suffix}. Name a .jsonl file.")
    return path


def predict_into(path: Path, job: Job) -> Path:
    world = job.world
    identity, size = _identity(job), CPU_CHUNK if world.device.type == "cpu" else ACCELERATOR_CHUNK
    size = max(1, size // job.config.eval.samples) * world.size
    with ExitStack() as held:
        world.on_main(lambda: held.enter_context(_claimed(path, identity)))
        done = world.on_main(lambda: _rows_done(path, job))
        rows = islice(_rows(job), done, None)
        if first := next(rows, None):
            note(f"Going on after row {done:,}." if done else f"Running {job.config.model}.")
            learner, show = Learner(job), held.enter_context(_progress(job, done))
            for _, of_set in groupby(chain([first], rows), lambda row: row.set):
                while chunk := list(islice(of_set, size)):
                    text = json_lines(_lines(learner, chunk))
                    world.on_main(lambda: _append(path, text))  # noqa: B023 (it is called at once)
                    show(done := done + len(chunk))
    note(f"{path} has all {done:,} rows{'' if first else ' already'}.")
    if world.is_main and job.scorer.functions:
        _describe_rewards(path, job.config.eval.samples)
    return path


def _rows(job: Job) -> Iterator[Asked]:
    for name, rows in job.held_out.items():
        asked = enumerate(rows) if job.config.needs("scores") else questions_of(rows, job.template)
        yield from (Asked(name, number, group) for number, (_, group) in enumerate(asked))


def _lines(learner: Learner, chunk: list[Asked]) -> Iterator[Line]:
    trainer, groups = learner.trainer, [row.group for row in chunk]
    if not trainer.rollouts:
        found = iter(trainer.runner.forward(groups, lambda p: [trainer.computed(p)["scores"]]))
        for row in chunk:
            scores = [own.item() for (own,) in islice(found, len(row.group.completions))]
            yield _beside(row, {"score": scores[0]} | ({"scores": scores} if scores[1:] else {}))
        return
    for row, group in zip(chunk, trainer.rollouts.answer(groups, chunk[0].number), strict=True):
        for number, reply in enumerate(group.completions):
            line: Line = {"sample": number} if group.completions[1:] else {}
            line |= {"prediction": reply.text, "prediction_ids": reply.ids}
            line |= {"finished": reply.finished} | turns_of(reply, with_mask=True)
            line |= {"reward": reply.reward, "rewards": reply.rewards} if reply.rewards else {}
            yield _beside(row, line)


def _beside(row: Asked, results: Line) -> Line:
    """A column of the row's that has one of our names is kept under another."""
    record, ours, line = row.group.row.record, results | row.source, {}
    for name, cell in record.items():
        if name in ours:
            while name in ours or name in record:
                name = f"input_{name}"
        line[name] = cell
    return line | ours


def _identity(job: Job) -> str:
    """Of all that the lines depend on. A path does not count, but what it holds does."""
    config, plain = job.config, leaves(job.config.as_plain())
    names = (n for n in plain if n.startswith(DECIDING) and not n.startswith(FREE_TO_CHANGE))
    how = config.eval.samples, config.eval.temperature, config.data.max_length
    stops = sorted(job.template.stop_ids)
    return digest_of_json([job.fingerprints, {name: plain[name] for name in names}, how, stops])


@contextmanager
def _claimed(path: Path, identity: str) -> Iterator[None]:
    """A hidden file beside it tells which job has written it."""
    mark, lock = (path.with_name(f".{path.name}.{end}") for end in ("trueup", "lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            is_new = not os.path.lexists(path) or (path.is_file() and not path.stat().st_size)
            if not is_new and not (mark.is_file() and mark.read_text() == identity):
                whose = "the answers of another model, other rows or other settings"
                raise _taken(path, f"it holds {whose}" if mark.exists() else "it is there already")
            mark.write_text(identity)
            _append(path, b"")
            yield
    except Timeout:
        raise UserError(f"output: another command is writing to {path}.") from None
    except OSError as error:
        raise UserError(f"output: cannot write {path}: {error.strerror}.") from None


def _rows_done(path: Path, job: Job) -> int:
    """It cuts off a row that a kill has left unfinished."""
    samples, done, size = job.config.eval.samples, 0, 0
    with path.open("rb") as file:
        for row in _rows(job):
            texts = list(islice(file, samples))
            whole = [text for text in texts if text.endswith(b"\n")]
            if not all(_is_of(row, text) if text in whole else _is_torn(text) for text in texts):
                raise _taken(path, f"it has been edited, at line {done * samples + 1:,}")
            if len(whole) < samples:
                os.truncate(path, size)
                break
            done, size = done + 1, size + sum(map(len, texts))
    return done


def _is_of(row: Asked, text: bytes) -> bool:
    try:
        return bool(json.loads(text)["line"] == row.source["line"])
    except (KeyError, TypeError, ValueError):
        return False


def _is_torn(text: bytes) -> bool:
    """Whether it is the start of a line of ours. A crash may leave zeros in its place."""
    with suppress(ValueError):
        json.loads(text)
        return False
    return b'{"'.startswith(text.rstrip(b"\0")[:2])


def _taken(path: Path, why: str) -> UserError:
    return UserError(f"output: {path} is left as it is, because {why}. Name a new file.")


def _append(path: Path, text: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"output: cannot write {path}: {error.strerror}.") from None


@contextmanager
def _progress(job: Job, done: int) -> Iterator[Callable[[int], None]]:
    total, console = sum(map(len, job.held_out.values())), Console(stderr=True)
    if not (console.is_terminal and job.world.is_main):
        yield lambda done: note(f"{done:,} of {total:,} rows")
        return
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done: bar.update(task, completed=done)


def _describe_rewards(path: Path, samples: int) -> None:
    with path.open("rb") as file:
        rewards = [json.loads(text).get("reward") for text in file if text.strip()]
    rows = [{"set": "", "row": n // samples, "key": "", "reward": r} for n, r in enumerate(rewards)]
    if given := [reward for reward in rewards if reward is not None]:
        for sentence in describe({"eval/reward/mean": sum(given) / len(given)} | intervals(rows)):
            note(sentence)
