"""What a method is: its declarations, what it does to a batch, and a loss that sees no model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import comb
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from trueup.batch.records import Group, Metrics
from trueup.errors import SharedError
from trueup.fields import Section
from trueup.methods.objectives import weigh

if TYPE_CHECKING:
    from torch import Tensor

    from trueup.batch.packing import Pack
    from trueup.config import Config
    from trueup.rollout.rollouts import Rollouts

ROWS = ("replies", "rankings", "labelled", "prompts")
OUTPUTS = ("logprobs", "ref_logprobs", "values", "scores", "divergence")


class Outputs(SimpleNamespace):
    """What the models give for a pack, as in `outputs.logprobs`: a number for each target."""

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(
            f"there is no outputs.{name}, only: {', '.join(vars(self))}. A method names those "
            "that it needs in `outputs`"
        )


@dataclass
class Loss:
    """One pack's share of an update."""

    value: Tensor  # sum(weight * term)
    sums: dict[str, Tensor] = field(default_factory=dict)  # metrics that add up over packs
    means: dict[str, Tensor] = field(default_factory=dict)  # [N]; metrics averaged over targets


@dataclass
class Step:
    """What a method may use outside its loss. It is the same on every process."""

    number: int
    config: Config
    batches: Iterator[list[Group]]
    state: dict[str, Any]  # plain values, which checkpoints keep
    # Each completion's log-probs, under the model or, given `reference=True`, under its start.
    logprobs: Callable[..., list[np.ndarray]]
    rollouts: Rollouts | None = None
    metrics: Metrics = field(default_factory=dict)  # logged with the step


class Method(ABC):
    """A step calls `collect`, `annotate` and `updates`, and then `loss` for each pack."""

    class Settings(Section):
        """The method's section of the job's settings."""

    rows = "replies"  # one of ROWS
    default_lr = 1e-6  # ten times that under LoRA
    loss_settings: tuple[str, ...] = ()  # those that only `loss` reads, which train.loss replaces

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    @classmethod
    def name(cls) -> str:
        return cls.__name__.lower()

    @property
    def outputs(self) -> tuple[str, ...]:
        """Of OUTPUTS. They decide the models: a reference, a critic, a scoring head, a teacher."""
        return ("logprobs",)

    @property
    def compares_completions(self) -> bool:
        """Whether the loss needs all of a group in one pack."""
        return self.rows == "rankings"

    @property
    def samples_replies(self) -> bool:
        """Whether it may do so in training, through `step.rollouts`."""
        return self.rows == "prompts"

    @property
    def reference(self) -> str | None:
        """The model that gives `ref_logprobs`, where that is not the start of the run."""
        return getattr(self.settings, "reference", None) if "ref_logprobs" in self.outputs else None

    @property
    def has_own_updates(self) -> bool:
        """Whether the user has written `updates`."""
        return not type(self).updates.__module__.startswith(f"{__package__}.")

    def settings_by_data(self, has_replies: bool) -> dict[str, Any]:
        """Those of its own whose defaults go by whether the rows have replies, by dotted name."""
        return {}

    def implied_settings(self) -> dict[str, Any]:
        """Those of the job that its own stand for, by dotted name. One that is given wins."""
        return {}

    def idle_settings(self) -> dict[str, str]:
        """Its settings that would do nothing beside its others, each with the reason."""
        return {}

    def fault_of_declarations(self) -> str | None:
        outputs, samples = {*self.outputs}, hasattr(self, "sample")
        if self.rows not in ROWS:
            return f"rows should be one of: {', '.join(ROWS)}"
        is_alone = outputs in ({"scores"}, {"divergence"})
        if not (is_alone or {"logprobs"} <= outputs <= {"logprobs", "ref_logprobs", "values"}):
            return "outputs should be a tuple of logprobs and any of ref_logprobs and values"
        if "divergence" in outputs:
            return None if hasattr(self, "divergence") else "outputs needs a function divergence"
        if "scores" in outputs and self.rows != "rankings":
            return "scores need rows that are rankings"
        is_sound = samples == (self.rows == "prompts") and (samples or "values" not in outputs)
        return (
            None if is_sound else "prompts and values are for subclasses of trueup.methods.Online"
        )

    def collect(self, step: Step) -> list[Group]:
        return next(step.batches)

    def annotate(self, groups: list[Group], step: Step) -> None:  # noqa: B027 (most need none)
        """Adds the columns that the loss reads. The reference's log-probs are there by now."""

    def updates(self, groups: list[Group], step: Step) -> Iterator[list[Group]]:
        """The groups of each update, with their weights set over the whole of it."""
        if self.rows == "replies":  # a row is one sample, also where it has several sequences
            weigh([group.completions for group in groups], step.config.train.normalize)
        for group in groups if self.rows != "replies" else ():
            for completion in group.completions:  # a row's pairs share its weight
                completion.weight = 1 / (len(groups) * (comb(len(group.completions), 2) or 1))
        yield groups

    @abstractmethod
    def loss(self, outputs: Outputs, pack: Pack) -> Loss | Tensor:
        """A weighted sum, so that the packs' losses add up to the update's however it is split."""


def plain(value: Any, name: str = "step.state") -> Any:
    """A copy that a checkpoint gives back unchanged."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: plain(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, name) for item in value]
    if getattr(value, "ndim", None) == 0 or isinstance(value, str | int | float | None):
        return value.item() if hasattr(value, "item") else value
    raise SharedError(f"{name} may hold only numbers, text, lists, and dicts with text keys.")
