"""What a resume needs, in a form that does not depend on the backend or the number of processes."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from trueup.atomic import written_whole
from trueup.config import Config
from trueup.data.batches import Batches
from trueup.errors import UserError, first_line, note, suggest, warn
from trueup.parallel.backend import Backend
from trueup.parallel.state import load_state, save_state
from trueup.parallel.world import World
from trueup.records import Metrics

FORMAT = 1
State = dict[str, Any]  # state.json


@dataclass
class Checkpoints:
    folder: Path
    config: Config
    backend: Backend
    batches: Batches
    method_state: dict[str, Any]  # such as PPO's KL weight; restored in place
    origin: dict[str, Any]  # what a run that continues from these must have in common with this
    save_model: Callable[[Path], None]
    best: dict[str, Any] = field(default_factory=dict)  # its metric, value and step

    def save(self, step: int) -> None:
        world, destination = self.backend.world, self.folder / f"step-{step}"
        with written_together(destination, world) as path:
            save_state(self.backend, path / "state")
            self.save_model(path / "model")
            world.led(lambda: self._describe(path, step))
        world.led(lambda: self._tidy(step))

    def is_best(self, metrics: Metrics) -> bool:
        """Notes a new best, which the caller then saves."""
        if (best := self.config.checkpoint.best) is None:
            return False
        step, value = metrics["step"], self.backend.world.led(lambda: metrics.get(best.metric))
        is_first_chance = step == 0 if best.metric.startswith("eval/") else step == 1
        if value is None and is_first_chance and not metrics.get("skipped"):
            hint = suggest(best.metric, metrics)
            raise UserError(f"checkpoint.best: there is no metric {best.metric}. {hint}")
        sign = -1 if best.lowest else 1
        so_far = sign * self.best["value"] if self.best else -float("inf")
        if step == 0 or value is None or not sign * value > so_far:
            return False
        self.best = {"metric": best.metric, "value": value, "step": step}
        return True

    def restore(self, branch: tuple[Path, State] | None) -> int:
        """From this run's newest, or else from another run's. Returns the steps done."""
        world = self.backend.world
        own = world.led(lambda: newest_whole(self.folder))
        if not (found := own or branch):
            return 0
        path, state = found
        load_state(self.backend, path / "state", state["optimizer"])
        self.method_state.update(state["method"])
        note(f"Resuming from {path}.")
        if own or state["origin"]["order"] == self.origin["order"]:
            self.batches.drawn = state["batches_drawn"]
        else:
            note("The data or its order differs from that run's, so it is read from its start.")
        best = self.config.checkpoint.best
        if own and best and state["best"].get("metric") == best.metric:
            self.best = state["best"]
        world.led(lambda: self._tidy(state["step"]) if own else None)
        return int(state["step"])

    def _describe(self, path: Path, step: int) -> None:
        files = (file for file in path.rglob("*") if file.is_file())
        state = {
            "format": FORMAT,
            "step": step,
            "batches_drawn": self.batches.drawn,
            "optimizer": self.backend.optimizer.numbers(),
            "method": self.method_state,
            "best": self.best,
            "origin": self.origin,
            "files": {file.relative_to(path).as_posix(): file.stat().st_size for file in files},
        }
        (path / "state.json").write_text(json.dumps(state, indent=2), encoding="utf-8")

    def _tidy(self, step: int) -> None:
        best = f"step-{self.best.get('step')}"
        if self.best:
            with written_whole(self.folder / "best") as link:
                link.symlink_to(best, target_is_directory=True)
        done = [path for number, path in _numbered(self.folder) if number <= step]
        for path in done[self.config.checkpoint.keep :] + list(self.folder.glob(".step-*.partial")):
            if path.name != best:
                shutil.rmtree(path)


@contextmanager
def written_together(destination: Path, world: World) -> Iterator[Path]:
    """`written_whole`, for a folder that all processes write into."""
    writing: AbstractContextManager[Path | None] = nullcontext()
    if world.leads:
        shutil.rmtree(destination, ignore_errors=True)  # a damaged one that the resume passed over
        writing = written_whole(destination)
    try:
        with writing as path:
            yield Path(world.led(lambda: str(path)))
            world.gather(None)
    except (OSError, SafetensorError, CheckpointException) as error:
        cause = min(error.failures.items())[1][0] if hasattr(error, "failures") else error
        raise UserError(
            f"Cannot write {destination}: {first_line(cause)}. Earlier checkpoints are whole, and "
            "the same command resumes."
        ) from None
    world.gather(None)


def newest_whole(folder: Path) -> tuple[Path, State] | None:
    for _, path in _numbered(folder):
        try:
            return path, _read(path)
        except (OSError, KeyError, ValueError) as error:
            warn(f"{path} is damaged ({first_line(error)}), so the run falls back.")
    return None


def find_branch(config: Config, origin: dict[str, Any]) -> tuple[Path, State] | None:
    """The checkpoint that `resume_from` names, if this job can continue from it."""
    if config.resume_from is None:
        return None
    path = Path(config.resume_from).expanduser()
    try:
        path, state = newest_whole(path / "checkpoints") or (path, _read(path))
    except (OSError, KeyError, ValueError) as error:
        raise UserError(
            f"resume_from: {path} is no whole checkpoint, nor a run with one ({first_line(error)})."
        ) from None
    for name, value in origin.items():
        if name != "order" and state["origin"][name] != value:
            was = "" if name == "model" else f" It was {state['origin'][name]}."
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


def _read(path: Path) -> State:
    state: State = json.loads((path / "state.json").read_text(encoding="utf-8"))
    if state["format"] > FORMAT:
        raise UserError(f"{path} was written by a newer trueup. Upgrade trueup.")
    for name, size in state["files"].items():
        if (path / name).stat().st_size != size:
            raise ValueError(f"{name} has the wrong size")
    return state


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    steps = {path: path.name.removeprefix("step-") for path in folder.glob("step-*")}
    return sorted(
        ((int(step), path) for path, step in steps.items() if step.isdigit()), reverse=True
    )
