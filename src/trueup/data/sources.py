"""Reads records from files, folders, hub datasets and Python, each with where it came from."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from trueup.config.sections import Source
from trueup.errors import UserError, first_line, note, suggest

Record = tuple[str, Any]
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OTHER_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".arrow", ".gz", ".zip", ".xlsx")
DEFAULT_SPLITS = {"data.train": ["train"], "data.eval": ["validation", "test", "dev", "eval"]}
HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.I)


def read_records(source: Source, setting: str, encoding: str) -> Iterator[Record]:
    return islice(_read(source, setting, encoding), source.limit)


def _read(source: Source, setting: str, encoding: str) -> Iterator[Record]:
    if source.path is None:
        return _numbered(setting, source.rows)
    path = Path(source.path).expanduser()
    is_data_file = path.suffix.lower() in JSON_SUFFIXES + OTHER_SUFFIXES
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source.path) and not is_data_file
    if (path / "README.md").is_file() or (is_hub_id and not path.exists()):
        return _read_hub(source, setting)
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
    return (record for file in files for record in _read_json(file, encoding))


def _read_json(path: Path, encoding: str) -> Iterator[Record]:
    """JSON values one after another, however spaced. A list among them stands for its items."""
    try:
        text = path.read_text(encoding=encoding)
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text. "
            "Set data.encoding, for example to utf-16, gbk or cp1252."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    decoder, content = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    line, start, end = 1, 0, 0
    while found := content.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that is cut short is noticed only on the next line.
            at = error.lineno if text[start] == "[" or text[start + 1 : start + 2] == "\n" else line
            raise UserError(f"{path}, line {at}: not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{path}, line {line}: not usable JSON ({error}).") from None
        if isinstance(value, list):
            yield from _numbered(str(path), value)
        else:
            yield f"{path}, line {line}", value


def _read_hub(source: Source, setting: str) -> Iterator[Record]:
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
    return _numbered(f"{source.path} ({split})", splits[split])


def _numbered(name: str, rows: Any) -> Iterator[Record]:
    is_table = hasattr(rows, "features")
    for number, row in enumerate(rows, 1):
        if is_table:
            row = {column: _without_nulls(value) for column, value in row.items()}
        yield f"{name}, row {number}", row


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
