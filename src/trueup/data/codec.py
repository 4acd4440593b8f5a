"""From a source's records to lines of tokens, and from a line to its group."""

import json
from dataclasses import dataclass, field
from typing import Any

from trueup.config import Config
from trueup.data.groups import OPENS_REASONING, encode_row, read_rows
from trueup.data.lengths import length_of, shorten
from trueup.data.rows import BadRow
from trueup.data.sources import Records
from trueup.data.summary import Summary
from trueup.data.template import Template
from trueup.records import Completion, Group, Row


@dataclass
class Chunk:
    records: int
    lines: list[bytes] = field(default_factory=list)  # one for each group that is kept
    problems: list[str] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)


@dataclass
class Codec:
    """A line has a ticket in place of its row, which is cheap to read again and may not be JSON."""

    records: Records
    template: Template
    config: Config
    limit: int

    def settings(self) -> dict[str, Any]:
        """All that a line depends on besides the records. An unknown data setting counts."""
        config, unused = self.config, {"train", "eval", "shuffle", "max_length", "overlong"}
        return {
            "template": self.template.identity,
            "method": ["rl", config.rollout.max_new_tokens] if config.is_rl else config.method,
            "data": config.data.model_dump(mode="json", exclude=unused),
            "limit": self.limit,
            # So that `drop` finds the work done by the start that `error` stopped.
            "truncate": config.data.overlong == "truncate",
        }

    def encode(self, tickets: list[tuple[str, Any]]) -> Chunk:
        chunk = Chunk(len(tickets))
        for origin, ticket in tickets:
            try:
                for index, row in enumerate(self._rows(origin, ticket)):
                    if group := self._fitted(row, chunk.summary):
                        chunk.lines.append(_line(group, row, ticket, index))
            except (BadRow, RecursionError) as problem:
                chunk.problems.append(f"{origin}: {str(problem).rstrip('.')}.")
        return chunk

    def decode(self, line: bytes) -> Group:
        origin, ticket, index, opens_reasoning, prompt, replies = json.loads(line)
        row = self._rows(origin, ticket)[index]
        if opens_reasoning:
            row.columns[OPENS_REASONING] = True
        completions = [
            Completion(ids, trained and [mark == "1" for mark in trained], scored)
            for ids, trained, scored in replies
        ]
        return Group(prompt, completions, row)

    def _rows(self, origin: str, ticket: Any) -> list[Row]:
        return read_rows(origin, self.records.record(ticket), self.config, self.template.is_chat)

    def _fitted(self, row: Row, summary: Summary) -> Group | None:
        """The row's group as it is trained, if it is. `summary` learns of it either way."""
        whole = encode_row(row, self.template, self.config)
        length = length_of(whole, self.config)
        group = whole if length <= self.limit else shorten(whole, self.limit, self.config)
        own = Summary(dropped=1)
        if group:
            own = Summary.of_kept(group, row, length_of(group, self.config))
        if length > self.limit:
            own.overlong, own.most_overlong, own.most_overlong_origin = 1, length, row.origin
        summary.extend(own)
        return group


def _line(group: Group, row: Row, ticket: Any, index: int) -> bytes:
    replies = [
        (c.ids, c.trained and "".join("01"[trained] for trained in c.trained), c.scored)
        for c in group.completions
    ]
    opens_reasoning = row.columns.get(OPENS_REASONING) is True
    fields = (row.origin, ticket, index, opens_reasoning, group.prompt, replies)
    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"))
    return f"{text}\n".encode(errors="surrogatepass")  # as in a file name that is not UTF-8
