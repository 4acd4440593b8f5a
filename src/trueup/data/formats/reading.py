"""What the readers of files know of the job, and what they give it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TextIO

from trueup.config.data import Data
from trueup.data.columns import known_names
from trueup.data.values import MOST_CHARACTERS, BadRow

Tickets = Iterator[tuple[str, str | BadRow]]  # each record's origin, and its JSON or its problem


@dataclass
class Reading:
    """`column_names` tell a header from a title. The defaults are for use outside a job."""

    column_names: set[str] = field(default_factory=lambda: known_names(Data()))
    count_tokens: Callable[[str], int] = len
    max_length: int = MOST_CHARACTERS
    wants_prompts: bool = False
    notes: dict[str, None] = field(default_factory=dict)  # what the readers passed over, in order


def lines_of(file: TextIO) -> Iterator[str]:
    """A line past the limit of a row is cut there, so that it is never held whole."""
    while line := file.readline(MOST_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MOST_CHARACTERS)
