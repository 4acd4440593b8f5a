"""A record's values, the limits on reading them, and how a bad row is reported."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from trueup.errors import UserError

MOST_CHARACTERS = 2**24  # of a row: about four million tokens
MOST_LEVELS = 64
TOO_LONG = f"it is over the limit of {MOST_CHARACTERS:,} characters a row"
TOO_DEEP = f"it is nested deeper than the limit of {MOST_LEVELS} levels"
LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}
ROWS_SHOWN = 10  # of each file
FILES_SHOWN = 20
PLACE = re.compile(r", (line|row) \d+.*$")
MOST_BLANK_LINES = 100_000  # in a row
Tickets = Iterator[tuple[str, "str | BadRow"]]  # each record's origin, and its JSON or its problem


class BadRow(UserError):
    """Says what is wrong with a row. The caller adds where it is."""


class BadFile(BadRow):
    """No row after it can be found, so it cannot be skipped."""


class Written(float):
    """A JSON number that stays as it was written, such as 1.50, where it is used as text."""

    text: str

    def __str__(self) -> str:
        return self.text


def parse_json(text: str) -> Any:
    return _DECODER.decode(text)


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        number = Written(text)
        number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value != found[key]:
                raise BadRow(f"an object has the key {key!r:.40} twice, so a value would be lost")
    return found


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def as_json(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{as_json(str(key))}: {as_json(item)}" for key, item in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    if isinstance(value, Written):
        return value.text
    return json.dumps(value, ensure_ascii=False, default=str)


def as_lines(value: Any, name: str) -> str:
    """What goes into a prompt may be a list, as of choices or passages, or an object."""
    if isinstance(value, list):
        return "\n".join(as_lines(item, name) for item in value)
    return as_text(as_json(value) if isinstance(value, dict) else value, name)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def as_text(value: Any, name: str) -> str:
    if type(value) in (int, float, Written) and value == value:  # NaN is how pandas writes a blank
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{name} should be text, not {value!r:.40}")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadRow(f"{name} holds half of a Unicode surrogate pair")
    return value


def from_json(value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as text."""
    if not isinstance(value, str):
        return value
    try:
        value = parse_json(value)
    except ValueError:
        is_repr = re.match(r"\s*[\[{]+'", value)  # as pandas writes a list
        hint = ". Python's quotes are not JSON's: write it with json.dumps" if is_repr else ""
        raise BadRow(f"{name} is text that is not valid JSON{hint}") from None
    check_size(value)
    return value


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def fold_keys(record: dict[str, Any]) -> dict[str, Any]:
    folded = {str(key).strip().lower(): value for key, value in record.items()}
    return folded | {key: value for key, value in record.items() if key in folded}


def check_size(record: Any) -> None:
    level, characters = [record], 0
    for _ in range(MOST_LEVELS + 1):
        characters += sum(len(value) for value in level if isinstance(value, str))
        if characters > MOST_CHARACTERS:
            raise BadRow(TOO_LONG)
        # By id, since a row from Python may hold itself.
        holders = {id(value): value for value in level if isinstance(value, dict | list)}.values()
        if not holders:
            return
        level = [item for h in holders for item in (h.values() if isinstance(h, dict) else h)]
    raise BadRow(TOO_DEEP)


@dataclass
class BadRows:
    count: int = 0
    by_file: dict[str, int] = field(default_factory=dict)
    first: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # origins and causes
    unreadable: bool = False  # a file broke off, which skipping cannot mend

    @classmethod
    def one(cls, origin: str, cause: str, unreadable: bool) -> "BadRows":
        file, cause = PLACE.sub("", origin), cause.rstrip(".")
        return cls(1, {file: 1}, {file: [(origin, cause)]}, unreadable)

    def extend(self, later: "BadRows") -> None:
        self.count += later.count
        self.unreadable |= later.unreadable
        for file, count in later.by_file.items():
            if file in self.by_file or len(self.by_file) < FILES_SHOWN:
                self.by_file[file] = self.by_file.get(file, 0) + count
                self.first[file] = [*self.first.get(file, []), *later.first[file]][:ROWS_SHOWN]

    def lines(self) -> list[str]:
        lines = []
        for file, count in self.by_file.items():
            before = None
            for origin, cause in self.first[file]:
                lines.append(f"{origin}: {'the same' if cause == before else cause}.")
                before = cause
            if count > ROWS_SHOWN:
                lines.append(f"{file} has {count - ROWS_SHOWN:,} more bad rows.")
        if rest := self.count - sum(self.by_file.values()):
            lines.append(f"Other files have {rest:,} more bad rows.")
        return lines


@dataclass
class Reading:
    """What the readers of files know of the job. `column_names` tell a header from a title."""

    column_names: set[str] = field(default_factory=set)
    count_tokens: Callable[[str], int] = len
    max_length: int = MOST_CHARACTERS
    wants_prompts: bool = False
    notes: dict[str, None] = field(default_factory=dict)  # what the readers passed over, in order
    warnings: dict[str, None] = field(default_factory=dict)  # likewise, where text may be lost


def lines_of(file: TextIO) -> Iterator[str]:
    """A line past the limit of a row is cut there, so that it is never held whole."""
    blanks = 0
    while line := file.readline(MOST_CHARACTERS + 1):
        if (blanks := blanks + 1 if line.isspace() else 0) > MOST_BLANK_LINES:
            raise BadFile(f"it is over the limit of {MOST_BLANK_LINES:,} blank lines in a row")
        yield line
        while line and not line.endswith("\n"):
            line = file.readline(MOST_CHARACTERS)
