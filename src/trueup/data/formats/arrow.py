"""Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

from trueup.data.formats.reading import Tickets
from trueup.data.values import BadFile
from trueup.errors import first_line

BATCH_ROWS = 64


def split_parquet(name: str, file: BinaryIO) -> Tickets:
    from pyarrow.parquet import ParquetFile

    def batches() -> Any:
        table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(BATCH_ROWS, use_threads=False)

    return _split(name, batches)


def split_arrow(name: str, file: BinaryIO) -> Tickets:
    from pyarrow.ipc import open_stream

    return _split(name, lambda: open_stream(file))


def table_row(row: dict[str, Any]) -> dict[str, Any]:
    return {column: _without_nulls(value) for column, value in row.items()}


def _split(name: str, batches: Callable[[], Iterable[Any]]) -> Tickets:
    from pyarrow import ArrowException

    try:
        rows = (row for batch in batches() for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            text = json.dumps(table_row(row), ensure_ascii=False, default=_as_text)
            yield f"{name}, row {number}", text
    except ArrowException as error:
        yield name, BadFile(f"it cannot be read: {first_line(error)}")


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
