"""Finds the records of files, folders, hub datasets and Python, each with where it came from."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

from trueup.config.data import Source
from trueup.data.digests import digest_of, digest_of_file
from trueup.data.json_stream import split_json
from trueup.errors import UserError, first_line, note, suggest

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zip", ".xlsx")
DEFAULT_SPLITS = {"data.train": ["train"], "data.eval": ["validation", "test", "dev", "eval"]}
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)


class Records(Protocol):
    """A record may hold any object, so workers and the cache are given a plain ticket for it."""

    def tickets(self) -> Iterator[tuple[str, Any]]:
        """Each record's origin and ticket."""

    def record(self, ticket: Any) -> Any: ...

    def identity(self) -> Any:
        """Plain values that change whenever an origin or a record does. None: not to be cached."""


@dataclass
class Files:
    """A ticket is the record's JSON text."""

    paths: list[Path]
    encoding: str
    limit: int | None

    def tickets(self) -> Iterator[tuple[str, str]]:
        tickets = (ticket for path in self.paths for ticket in split_json(path, self.encoding))
        return islice(tickets, self.limit)

    def record(self, ticket: str) -> Any:
        return json.loads(ticket)

    def identity(self) -> Any:
        if not all(path.is_file() for path in self.paths):  # a pipe can be read only once
            return None
        if self.limit:  # a trial on a huge file should not read all of it
            return digest_of(json.dumps(ticket).encode() for ticket in self.tickets())
        try:
            return [(str(path), digest_of_file(path)) for path in self.paths]
        except OSError as error:
            raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from None


@dataclass
class Listed:
    """A ticket is an index into `rows`."""

    name: str
    rows: Any

    def tickets(self) -> Iterator[tuple[str, int]]:
        return ((f"{self.name}, row {index + 1}", index) for index in range(len(self.rows)))

    def record(self, ticket: int) -> Any:
        return self.rows[ticket]

    def identity(self) -> Any:
        return None


class Table(Listed):
    """`rows` is a `datasets.Dataset`."""

    def record(self, ticket: int) -> Any:
        return _table_row(self.rows[ticket])

    def identity(self) -> Any:
        # Its own fingerprint tells how it was made, which a random `map` does not change.
        tables = self.rows.with_format("arrow").iter(1000)
        content = digest_of(batch.serialize() for table in tables for batch in table.to_batches())
        return [self.name, repr(self.rows.features), repr(self.rows.format), content]


def open_source(source: Source, setting: str, encoding: str) -> Records:
    if source.path is None:
        return _from_rows(setting, source.rows, source.limit)
    path = Path(source.path).expanduser()
    is_data_file = path.suffix.lower() in JSON_SUFFIXES + OTHER_SUFFIXES
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and not is_data_file
    if (path / "README.md").is_file() or (is_hub_id and not path.exists()):
        return _from_hub(source, setting)
    if not path.exists():
        siblings = [str(other) for other in path.parent.glob("*.json*")]
        hint = f" {suggest(source.path, siblings[:20])}" if siblings else ""
        raise UserError(f"{setting}: there is no file {source.path}.{hint}")
    if source.subset or source.split:
        raise UserError(f"{setting}: subset and split are for hub datasets, not {source.path}.")
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    held_out = [file for file in files if HELD_OUT_NAME.search(file.stem)]
    if 0 < len(held_out) < len(files):
        raise UserError(
            f"{setting}: {path} mixes {held_out[0].name} with training files. Name the files."
        )
    for file in files:
        if file.is_dir() or file.suffix.lower() in OTHER_SUFFIXES:
            raise UserError(f"{setting}: {file} is not a JSON or JSONL file.")
    return Files(files, encoding, source.limit)


def _from_hub(source: Source, setting: str) -> Records:
    import datasets  # slow to import, and local files do not need it

    try:
        splits = datasets.load_dataset(source.path, source.subset)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        hint = f" Choose one with {setting}.subset." if "config name" in str(error).lower() else ""
        raise UserError(
            f"{setting}: {source.path} is not a file, and does not load as a hub dataset. "
            f"{' '.join(str(error).splitlines()[:2]) or first_line(error)}{hint}"
        ) from None
    wanted = [source.split] if source.split else DEFAULT_SPLITS[setting]
    split = next((name for name in wanted if name in splits), None)
    if split is None:
        raise UserError(
            f"{setting}: {source.path} has no split {wanted[0]}. "
            f"Set {setting}.split to one of: {', '.join(splits)}."
        )
    note(f"{setting}: the {split} split of {source.path}.")
    return _from_rows(f"{source.path} ({split})", splits[split], source.limit)


def _from_rows(name: str, rows: Any, limit: int | None) -> Records:
    if not hasattr(rows, "features"):
        return Listed(name, list(islice(rows, limit)))
    # A stream has no index, and a transform may give another row each time it is asked.
    if not hasattr(rows, "select") or rows.format["type"] == "custom":
        return Listed(name, [_table_row(row) for row in islice(rows, limit)])
    return Table(name, rows.select(range(limit)) if limit and limit < len(rows) else rows)


def _table_row(row: dict[str, Any]) -> dict[str, Any]:
    return {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
