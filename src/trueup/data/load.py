"""Turns a data setting into a dataset, encoding each source that the cache does not have."""

import io
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import closing
from itertools import islice
from typing import BinaryIO

from trueup.config import Config
from trueup.config.data import Source
from trueup.data.cache import cached
from trueup.data.codec import Chunk, Codec
from trueup.data.dataset import Dataset, Part
from trueup.data.lengths import report_overlong, settle_max_length
from trueup.data.rows import check_prompt_template
from trueup.data.sources import open_source
from trueup.data.store import Store, write_store
from trueup.data.summary import Summary
from trueup.data.template import Template
from trueup.data.workers import map_in_order
from trueup.errors import UserError, first_line, note

CHUNK_RECORDS = 250
RECORDS_BETWEEN_NOTES = 400 * CHUNK_RECORDS
CHUNKS_AFTER_A_BAD_ROW = 40  # enough to list a small file's mistakes together
BAD_ROWS_SHOWN = 5


def load_groups(
    sources: list[Source], setting: str, template: Template, config: Config, context_length: int
) -> Dataset:
    check_prompt_template(config.data)
    if config.data.chat is True and not template.is_chat:
        raise UserError("data.chat is true, but the model has no chat template.")
    parts, limit = [], settle_max_length(config, context_length)
    for source in sources:
        codec = Codec(open_source(source, setting, config.data.encoding), template, config, limit)
        parts.append(_load_part(codec, f"{setting}: {source.path or 'the list'}"))
    dataset = Dataset(parts)
    report_overlong(dataset.summary, setting, config, context_length)
    return dataset


def _load_part(codec: Codec, name: str) -> Part:
    identity = codec.records.identity()

    def build(file: BinaryIO) -> Summary:
        summary = Summary()
        write_store(file, _lines(codec, name, summary))
        if codec.records.identity() != identity:  # or the entry would stand for other content
            raise UserError(f"{name} changed while it was being read. Start again.")
        return summary

    if identity is not None:
        return Part(*cached([identity, codec.settings()], build), codec.decode)
    summary = build(memory := io.BytesIO())
    return Part(Store(memory.getvalue()), summary, codec.decode)


def _lines(codec: Codec, name: str, summary: Summary) -> Iterator[bytes]:
    """The source's lines in order, each of them added to `summary`."""
    tickets, done = codec.records.tickets(), 0
    tasks = iter(lambda: list(islice(tickets, CHUNK_RECORDS)), [])
    try:
        with closing(map_in_order(codec.encode, tasks)) as chunks:
            for chunk in chunks:
                if chunk.problems:
                    raise _bad_rows(name, done, chunk, chunks)
                summary.extend(chunk.summary)
                yield from chunk.lines
                done += chunk.records
                if done % RECORDS_BETWEEN_NOTES == 0:
                    note(f"{name}: {done:,} rows tokenised.")
    except BrokenExecutor:
        raise UserError(f"{name} was not tokenised: a worker died. Memory may be short.") from None
    except OSError as error:  # which the cache would take for its own
        raise UserError(f"{name} was not tokenised: {first_line(error)}.") from error
    if not done:
        raise UserError(f"{name} has no rows.")


def _bad_rows(name: str, done: int, first: Chunk, rest: Iterator[Chunk]) -> UserError:
    problems, done = first.problems, done + first.records
    for chunk in islice(rest, CHUNKS_AFTER_A_BAD_ROW):
        problems += chunk.problems
        done += chunk.records
    shown = problems[:BAD_ROWS_SHOWN]
    if next(rest, None):
        shown.append(f"{name} was checked up to row {done:,}, with {len(problems):,} bad so far.")
    elif len(problems) > BAD_ROWS_SHOWN:
        shown.append(f"{name} has {len(problems)} bad rows in all.")
    return UserError("\n".join(shown))
