"""The `check` section."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from trueup.config.fields import Section


class Check(Section):
    before_training: Literal["quick", "full", "none"] = "quick"
    """How much `train` checks first. `full` is all of `trueup check`, and loads the model twice."""
    device_gb: PositiveFloat | None = None
    """The memory of one accelerator, to size the job for; by default, this machine's device is
    measured. In `train`, the settings at `auto` keep within it."""
    weights: bool | None = None
    """Whether `trueup check` loads the weights and rehearses. By default it does, unless
    `check.device_gb` is set on a machine with no accelerator."""
    rows: NonNegativeInt = 3
    """How many rows `trueup check` shows as the model sees them."""
