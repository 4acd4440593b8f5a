"""What a resume needs: the trained weights, the optimizer and the place in the data."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from trueup.atomic import written_whole
from trueup.data.batches import Batches
from trueup.errors import UserError, first_line, note, warn
from trueup.optimizer import Optimizer

FORMAT = 1


@dataclass
class Checkpoints:
    folder: Path
    keep: int
    optimizer: Optimizer
    batches: Batches
    method_state: dict[str, float]  # such as PPO's KL weight; restored in place

    def save(self, step: int) -> None:
        destination = self.folder / f"step-{step}"
        shutil.rmtree(destination, ignore_errors=True)  # a damaged one that the resume passed over
        weights = {name: p.detach().contiguous() for name, p in self.optimizer.parameters.items()}
        state = {
            "format": FORMAT,
            "step": step,
            "batches_drawn": self.batches.drawn,
            "method": self.method_state,
        }
        try:
            with written_whole(destination) as path:
                path.mkdir(parents=True)
                save_file(weights, path / "weights.safetensors")
                save_file(self.optimizer.state(), path / "optimizer.safetensors")
                (path / "state.json").write_text(json.dumps(state), encoding="utf-8")
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot write {destination}: {first_line(error)}. The same command resumes."
            ) from None
        newest_first = self._saved()
        for old in newest_first[newest_first.index(destination) + self.keep :]:
            shutil.rmtree(old)

    def restore_newest(self) -> int:
        """Returns the steps done: 0 if there is no whole checkpoint."""
        for path in self._saved():
            try:
                state = json.loads((path / "state.json").read_text(encoding="utf-8"))
                if state["format"] > FORMAT:
                    raise UserError(f"{path} was written by a newer trueup. Upgrade trueup.")
                weights = load_file(path / "weights.safetensors")
                moments = load_file(path / "optimizer.safetensors")
            except (OSError, ValueError, SafetensorError) as error:
                warn(f"{path} is damaged ({first_line(error)}), so the run falls back.")
                continue
            with torch.no_grad():
                for name, parameter in self.optimizer.parameters.items():
                    parameter.copy_(weights[name])
            self.optimizer.restore(moments)
            self.batches.drawn = state["batches_drawn"]
            self.method_state.update(state["method"])
            note(f"Resuming from {path}.")
            return int(state["step"])
        return 0

    def _saved(self) -> list[Path]:
        """Newest first."""
        steps = {path: path.name.removeprefix("step-") for path in self.folder.glob("step-*")}
        numbered = [path for path, step in steps.items() if step.isdigit()]
        return sorted(numbered, key=lambda path: int(steps[path]), reverse=True)
