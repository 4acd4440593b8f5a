"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, BinaryIO

import numpy as np

from trueup.data.columns import NAMES
from trueup.data.messages import is_data
from trueup.data.values import BadFile, Tickets
from trueup.errors import first_line

BATCH_ROWS = 64


def split_parquet(name: str, file: BinaryIO) -> Tickets:
    from pyarrow.parquet import ParquetFile

    def batches() -> Any:
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(BATCH_ROWS, use_threads=False)

    return _split(name, batches)


def split_arrow(name: str, file: BinaryIO) -> Tickets:
    from pyarrow.ipc import open_file, open_stream

    def batches() -> Any:
        is_a_stream = file.read(6) != b"ARROW1"  # `datasets` writes streams, and pandas files
        file.seek(0)
        if is_a_stream:
            return open_stream(file)
        table = open_file(file)
        return map(table.get_batch, range(table.num_record_batches))

    return _split(name, batches)


def _split(name: str, batches: Callable[[], Iterable[Any]]) -> Tickets:
    from pyarrow import ArrowException

    try:
        rows = ((row, batch.schema) for batch in batches() for row in batch.to_pylist())
        for number, (row, schema) in enumerate(rows, 1):
            plain = {
                f.name: plain_cell(f.name, _plain(row[f.name], f.type), f.type) for f in schema
            }
            text = json.dumps(plain, ensure_ascii=False, default=_as_text)
            yield f"{name}, row {number}", text
    except (ArrowException, ValueError) as error:
        yield name, BadFile(f"it cannot be read: {first_line(error)}")


def plain_cell(column: str, cell: Any, kind: Any) -> Any:
    """As it was before Arrow, which gives every object in a column the keys of all of them."""
    if column.lower() in NAMES["completion"] and str(kind) == "float" and cell is not None:
        return float(str(np.float32(cell)))  # 0.1, and not 0.10000000149
    if "timestamp" in str(kind) and any(column.lower() in names for names in NAMES.values()):
        cell = _dates_as_written(cell)
    is_to_be_written = column.lower() in ("completion", "response", "output") and is_data(cell, {})
    return cell if is_to_be_written or "arrow.json" in str(kind) else _without_nulls(cell)


def _dates_as_written(value: Any) -> Any:
    """Arrow's reader of JSON makes a timestamp of the text 2020-01-02."""
    if isinstance(value, dict):
        return {key: _dates_as_written(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_dates_as_written, value))
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _plain(value: Any, kind: Any) -> Any:
    """Arrow's JSON and maps, as objects."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {f.name: _plain(value[f.name], f.type) for f in kind}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        inner = kind.value_type
        return [_plain(item, inner) for item in value]
    return value
