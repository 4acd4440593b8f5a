"""The `check` section."""

from typing import Literal

from trueup.config.fields import Section


class Check(Section):
    before_training: Literal["quick", "full", "none"] = "quick"
