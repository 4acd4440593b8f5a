"""What a resume needs, in a form that does not depend on the backend or the number of processes."""

import copy
import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from trueup.atomic import written_whole
from trueup.batch.records import Metrics
from trueup.cache import digest_of_file
from trueup.config import Config
from trueup.data.dataset import Batches
from trueup.distributed.world import World
from trueup.engine.backend import Backend
from trueup.engine.state import load_state, state_writer
from trueup.errors import UserError, first_line, note, suggest, warn
from trueup.model.source import ModelSource
from trueup.run import format1
from trueup.run.background import Background
from trueup.run.folder import FORMAT

State = dict[str, Any]  # state.json
PIN = "pinned"  # lists the runs that began from a checkpoint's model, which is then never removed


@dataclass
class Checkpoints:
    folder: Path
    config: Config
    backend: Backend
    batches: Batches
    method_state: dict[str, Any]  # such as an adapted KL weight; restored in place
    origin: dict[str, Any]  # what a run that continues from these must have in common with this
    model_writer: Callable[[int, bool], Callable[[Path], None]]  # of a step; see Learner's
    best: dict[str, Any] = field(default_factory=dict)  # its metric, value and step
    start: float | None = None  # the untrained model's value of that metric
    is_logged: bool = False  # whether that metric has been seen
    stale: int = 0  # the times that it has been seen since the best
    is_stopped: bool = False  # whether a callback has finished the run
    newest: Path | None = None  # for the loop to take
    slowest: float = 0.0  # seconds, of any step with its evaluation
    tried: int = 0  # the last step that a save was begun for
    with_model: int | None = None  # the last step whose model this process has written

    def __post_init__(self) -> None:
        self.background = Background(self.backend)

    @property
    def goes_by_evaluation(self) -> bool:
        return bool((best := self.config.checkpoint.best) and best.metric.startswith("eval/"))

    @property
    def is_out_of_patience(self) -> bool:
        best = self.config.checkpoint.best
        return bool(best and best.patience and self.stale >= best.patience)

    def is_due(self, step: int) -> bool:
        every = self.config.checkpoint.every
        return every is not None and (step % int(every) == 0 or step == self.config.train.steps)

    def save(
        self,
        step: int,
        unevaluated: Metrics | None = None,
        is_kept: bool = False,
        goes_on: bool = False,
    ) -> None:
        """`unevaluated` has the step's metrics, if its evaluation is still to come.

        One that `is_kept` counts among the `checkpoint.keep` newest, as a scheduled one does. If
        training `goes_on`, this may return before the files are written.
        """
        self.background.wait()
        backend, destination, self.tried = self.backend, self.folder / f"step-{step}", step
        if backend.world.on_main((destination / "state.json").exists):  # since evaluated
            return backend.world.on_main(lambda: self._amend(destination, step))
        state: State = copy.deepcopy(self._state(step) | {"unevaluated": unevaluated})
        state["scheduled"] |= is_kept
        copies = goes_on and self.background.is_worth_it()
        world, shards = self.background.groups if copies else (backend.world, backend.shards)
        has_model = backend.world.on_main(destination.exists)  # in use, it has outlived the rest
        write_model = None if has_model else self.model_writer(step, copies)
        write_state = state_writer(backend, shards, copies)

        def write() -> None:
            with written_together(destination / "state" if has_model else destination, world) as to:
                write_state(to if has_model else to / "state")
                if write_model:
                    write_model(to / "model")
                    describe_files(to, "state.json", state, world)
            if has_model:
                describe_files(destination, "state.json", state, world)
            world.on_main(lambda: self._tidy(step, state["best"]))

        if copies:
            self.background.start(write)
        else:
            write()
        self.newest, self.with_model = destination, None if has_model else step

    def save_model(self, destination: Path, step: int, listing: str) -> None:
        """The run's result. Weights that a checkpoint has just got are not written again."""
        world, last, known = self.backend.world, self.folder / f"step-{step}", {}
        with written_together(destination, world) as path:
            if world.on_main(lambda: self.with_model == step and (last / "state.json").exists()):
                known = world.on_main(lambda: _link_model(last, path))
            else:
                self.model_writer(step, False)(path)
        describe_files(destination.parent, listing, {}, world, known)

    def is_best(self, metrics: Metrics, is_start: bool = False) -> bool:
        """Notes a new best, which the caller then saves."""
        if (best := self.config.checkpoint.best) is None:
            return False
        step, value = metrics["step"], self.backend.world.on_main(lambda: metrics.get(best.metric))
        is_evaluated = any(name.startswith("eval/") for name in metrics)
        is_due = is_evaluated if self.goes_by_evaluation else not is_start
        self.is_logged |= value is not None
        is_due &= not self.config.callbacks  # one may add the metric at any step
        if is_due and not (self.is_logged or metrics.get("skipped")):
            hint = suggest(best.metric, metrics)
            raise UserError(f"checkpoint.best: there is no metric {best.metric}. {hint}")
        self.start = value if is_start else self.start
        sign = -1 if best.lowest else 1
        so_far = sign * self.best["value"] if self.best else -float("inf")
        if is_start or value is None:
            return False
        self.stale = 0 if sign * value > so_far else self.stale + 1
        if self.stale:
            return False
        self.best = {"metric": best.metric, "value": value, "step": step, "lowest": best.lowest}
        if self.start is not None:
            self.best |= {"start": self.start, "beats_start": sign * value > sign * self.start}
        return True

    def restore(self, path: Path, state: State) -> None:
        """From one of this run's, or from another run's."""
        is_own = path.parent == self.folder
        load_state(self.backend, path / "state", state["optimizer"])
        self.method_state.update(state["method"])
        note(f"Resuming from {path}.")
        if is_own or state["origin"]["order"] == self.origin["order"]:
            self.batches.drawn = state["batches_drawn"]
        else:
            note("The data or its order differs from that run's, so it is read from its start.")
            if (left := (self.config.train.steps or 0) - state["step"]) < self.batches.per_epoch:
                warn(
                    f"Steps count from the first run's start, so {left:,} are left, of the "
                    f"{self.batches.per_epoch:,} that read these rows once. Raise train.steps."
                )
        if is_own:
            self._restore_best(state)
            self.is_stopped = bool(state.get("stopped") and self.config.callbacks)
            self.slowest = state.get("slowest", 0.0)
            self.backend.world.on_main(lambda: self._tidy(state["step"], self.best))

    def _amend(self, path: Path, step: int) -> None:
        state = json.loads((path / "state.json").read_bytes()) | self._state(step)
        _write(path / "state.json", state | {"unevaluated": None})
        self._tidy(step, self.best)

    def _restore_best(self, state: State) -> None:
        earlier, scoring = state["best"], self.origin["scoring"]
        kept = self.folder / f"step-{earlier.get('step')}"
        earlier = earlier if self.backend.world.on_main(kept.exists) else {}
        if not (best := self.config.checkpoint.best):
            self.best = earlier
            return
        aim = {"metric": best.metric, "lowest": best.lowest}
        is_same_aim = all(earlier.get(name, value) == value for name, value in aim.items())
        if is_same_aim and state["origin"].get("scoring", scoring) == scoring:
            self.best, self.stale = earlier, state.get("stale", 0)
            self.start = state.get("start", {}).get(best.metric)
        elif earlier:
            self.backend.world.on_main((kept / PIN).touch)
            warn(
                f"The best step so far, {earlier['step']:,}, was scored on other rows or in "
                f"another way, so checkpoint.best starts anew. Its model stays in {kept}."
            )

    def _state(self, step: int) -> State:
        best = self.config.checkpoint.best
        return {
            "format": FORMAT,
            "step": step,
            "scheduled": self.is_due(step),
            "batches_drawn": self.batches.drawn,
            "optimizer": self.backend.optimizer.numbers(),
            "method": self.method_state,
            "best": self.best,
            "stale": self.stale,
            "stopped": self.is_stopped,
            "slowest": self.slowest,
            "start": {best.metric: self.start} if best else {},
            "origin": self.origin,
        }

    def _tidy(self, step: int, best: dict[str, Any]) -> None:
        """Keeps the newest, the best, and `keep` of those that the schedule asked for."""
        try:
            self._link_best(best.get("step"))
            self._remove_old(step, best.get("step"))
        except OSError as error:
            warn(f"Cannot tidy {self.folder}: {first_line(error)}")

    def _link_best(self, best: int | None) -> None:
        link = self.folder / "best"
        if link.is_dir() and not link.is_symlink():  # the run was copied, and its links followed
            link.rename(self.folder / f"copy-of-best-{uuid.uuid4().hex[:8]}")
        link.unlink(missing_ok=True)
        if best is not None:
            link.symlink_to(f"step-{best}", target_is_directory=True)

    def _remove_old(self, step: int, best: int | None) -> None:
        done = [path for number, path in _numbered(self.folder) if number <= step]
        kept = [*done[:1], *list(filter(_was_scheduled, done))[: self.config.checkpoint.keep]]
        for path in done + list(self.folder.glob(".step-*.partial")):
            if path in kept or path.name == f"step-{best}" or path.is_symlink():
                continue
            if (path / PIN).exists():
                (path / "state.json").unlink(missing_ok=True)
                shutil.rmtree(path / "state", ignore_errors=True)
            else:
                shutil.rmtree(path)


def _link_model(checkpoint: Path, folder: Path) -> dict[str, str]:
    """Returns the checksums. The small files are copies, since a user may edit those."""

    def place(source: str, destination: str) -> None:
        with suppress(OSError):  # some file systems have no hard links
            if source.endswith(".safetensors"):
                return Path(destination).hardlink_to(source)
        shutil.copyfile(source, destination)

    shutil.copytree(checkpoint / "model", folder, copy_function=place)
    return dict(json.loads((checkpoint / "state.json").read_bytes())["checksums"])


def pin(source: ModelSource, output: Path) -> None:
    """Where the model, or its base, is a checkpoint of a run that may go on."""
    for folder in filter(None, (source.base_name, source.adapter)):
        checkpoint, line = Path(folder).parent, f"{output.resolve()}\n"
        if checkpoint.name.startswith("step-") and (checkpoint / "state.json").exists():
            try:
                with (checkpoint / PIN).open("a+", encoding="utf-8") as users:
                    users.seek(0)
                    users.write("" if line in users.readlines() else line)
            except OSError as error:
                warn(
                    f"Cannot mark {checkpoint} as in use ({error.strerror}). If its run goes on, "
                    "copy it first: that run may remove it, and this one needs it."
                )


@contextmanager
def written_together(destination: Path, world: World) -> Iterator[Path]:
    """`written_whole`, for a folder that all processes write into."""
    writing: AbstractContextManager[Path | None] = nullcontext()
    if world.is_main:
        writing = written_whole(destination)
    try:
        with writing as path:
            yield Path(world.on_main(lambda: str(path)))
            world.gather(None)
    except (OSError, SafetensorError, CheckpointException) as error:
        cause = min(error.failures.items())[1][0] if hasattr(error, "failures") else error
        raise UserError(
            f"Cannot write {destination}: {first_line(cause)}. Earlier checkpoints are whole, and "
            "the same command resumes."
        ) from None
    world.gather(None)


def newest_whole(folder: Path, world: World) -> tuple[Path, State] | None:
    for _, path in world.on_main(lambda: _numbered(folder)):
        if isinstance(state := _verified(path, world), dict):
            return path, state
        warn(f"{path} is damaged ({state}), so the run falls back.")
    return None


def set_later_ones_aside(folder: Path, step: int, aside: Callable[[str], Path]) -> None:
    """They are damaged, but what is whole of them may be all that is left of those steps."""
    for number, path in _numbered(folder):
        if number > step:
            moved = path.replace(aside(path.name))
            note(f"{path} is moved to {moved}.")
            if (moved / PIN).exists():  # other runs name its model
                path.mkdir()
                for name in {PIN, "model"} & {part.name for part in moved.iterdir()}:
                    (moved / name).replace(path / name)


def find_branch(
    config: Config, origin: dict[str, Any], source: ModelSource, world: World
) -> tuple[Path, State]:
    """The checkpoint that `resume_from` names, if this job can continue from it."""
    path = Path(str(config.resume_from)).expanduser()
    path, state = newest_whole(path / "checkpoints", world) or (path, _verified(path, world))
    if isinstance(state, str):
        raise UserError(
            f"resume_from: {path} is no whole checkpoint, nor a run with one ({state})."
        )
    before = state["origin"]
    if state["format"] == 1 and format1.is_start_of(path, before["model"], source):
        before = before | {"model": origin["model"]}
    for name in (name for name in origin if name not in ("order", "scoring", "first_format")):
        if before.get(name, origin[name]) != origin[name]:
            was = "" if name == "model" else f" It was {before[name]}."
            raise UserError(
                f"resume_from: {name} differs from that of the run that wrote {path}.{was} "
                f"To start anew from its weights, set model={path} instead."
            )
    if state["step"] >= (config.train.steps or 0):
        raise UserError(
            f"resume_from: {path} is at step {state['step']}, and this run ends at step "
            f"{config.train.steps}. Raise train.steps, which counts from the first run's start."
        )
    return path, state


def _verified(path: Path, world: World) -> State | str:
    """Its state, or else what is wrong with it. A resume needs nothing of its `model/`."""
    if isinstance(state := world.on_main(lambda: _read(path)), str):
        return state
    expected = {k: v for k, v in state.get("checksums", {}).items() if k.startswith("state/")}
    for name, found in _checksums(path, list(expected), world).items():
        if found != expected[name]:
            return f"{name} differs from what was written"
    return state


def _read(path: Path) -> State | str:
    try:
        state: State = json.loads((path / "state.json").read_text(encoding="utf-8"))
        if state["format"] > FORMAT:
            raise UserError(f"{path} was written by a newer trueup. Upgrade trueup.")
        for name, size in state["files"].items():
            if name.startswith("state/") and (path / name).stat().st_size != size:
                return f"{name} has the wrong size"
    except (OSError, KeyError, TypeError, ValueError) as error:
        return first_line(error)
    return state


def describe_files(
    folder: Path, name: str, state: State, world: World, known: dict[str, str] | None = None
) -> None:
    """Writes `state` to the file `name`, with the size and checksum of each saved file."""

    def find_sizes() -> dict[str, int]:
        files = sorted(f for part in ("model", "state") for f in (folder / part).rglob("*"))
        return {f.relative_to(folder).as_posix(): f.stat().st_size for f in files if f.is_file()}

    world.gather(None)
    sizes = world.on_main(find_sizes)
    sums = {file: known[file] for file in sizes if known and file in known}
    sums |= _checksums(folder, [file for file in sizes if file not in sums], world)
    state = state | {"files": sizes, "checksums": sums}
    world.on_main(lambda: _write(folder / name, state))


def _write(file: Path, state: State) -> None:
    with written_whole(file) as path:
        path.write_text(json.dumps(state, indent=2))


def _checksums(path: Path, names: list[str], world: World) -> dict[str, str]:
    """Each process reads a share of the files."""
    own = {}
    for name in names[world.rank :: world.size]:
        with suppress(OSError):  # a network file system shows a new file late
            own[name] = digest_of_file(path / name)
    found = {name: digest for share in world.gather(own) for name, digest in share.items()}
    unseen = [name for name in names if name not in found]
    return found | world.on_main(lambda: {name: digest_of_file(path / name) for name in unseen})


def _was_scheduled(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(json.loads((path / "state.json").read_bytes()).get("scheduled", True))
    return False


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """Newest first, without those of which only a pinned model is left."""
    paths = [p for p in folder.glob("step-*") if (p / "state").exists() or not (p / PIN).exists()]
    steps = {path: path.name.removeprefix("step-") for path in paths}
    return sorted(
        ((int(step), path) for path, step in steps.items() if step.isdigit()), reverse=True
    )
