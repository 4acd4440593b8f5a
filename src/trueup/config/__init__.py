"""The settings: one validated tree."""

from trueup.config.files import load_config, read_settings
from trueup.config.tree import Config

__all__ = ["Config", "load_config", "read_settings"]
