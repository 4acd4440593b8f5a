"""Splits a JSON or JSONL file into the texts of its records, holding little of it at a time."""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import TextIO

from trueup.errors import UserError

BLOCK = 2**20  # characters read at a time
LONGEST_WORD = 16  # a cut through -Infinity or an escaped pair is blamed on where that began
CONTENT = re.compile(r"[^\s\ufeff]")
DECODER = json.JSONDecoder()


def split_json(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """JSON values one after another, however spaced. A list among them stands for its items."""
    try:
        with path.open(encoding=encoding) as file:
            yield from _Scanner(path, file).records()
    except UnicodeError:
        raise UserError(
            f"{path} is not {encoding.removesuffix('-sig')} text. "
            "Set data.encoding, for example to utf-16, gbk or cp1252."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


class _Scanner:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file = path, file
        self.text, self.at, self.line = "", 0, 1

    def records(self) -> Iterator[tuple[str, str]]:
        while self._peek():
            if self._take("["):
                yield from self._items()
            else:
                yield f"{self.path}, line {self.line}", self._value(in_list=False)

    def _items(self) -> Iterator[tuple[str, str]]:
        for number in count(1):
            if self._take("]"):
                return
            if number > 1 and not self._take(","):
                raise self._invalid("Expecting ',' delimiter")
            self._peek()
            yield f"{self.path}, row {number}", self._value(in_list=True)

    def _value(self, in_list: bool) -> str:
        while True:
            try:
                end = DECODER.raw_decode(self.text, self.at)[1]
            except json.JSONDecodeError as error:
                is_cut = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if is_cut and self._read_on():
                    continue
                # A JSONL row that is cut short is noticed only on the next line.
                if in_list or self.text.startswith("\n", self.at + 1):
                    self._advance(error.pos)
                raise self._invalid(error.msg) from None
            except (RecursionError, ValueError) as error:
                problem = f"{self.path}, line {self.line}: not usable JSON ({error})."
                raise UserError(problem) from None
            if not (self._near_end(end) and self._read_on()):  # a number may go on
                value = self.text[self.at : end]
                self._advance(end)
                return value

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self.at += 1
        return found

    def _peek(self) -> str:
        """Skips to the next character that is not blank. At the file's end there is none."""
        while not (found := CONTENT.search(self.text, self.at)):
            self._advance(len(self.text))
            if not self._read_on():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _near_end(self, position: int) -> bool:
        return position > len(self.text) - LONGEST_WORD

    def _read_on(self) -> bool:
        # Doubling keeps the time for a long value linear, though it is parsed anew each time.
        if more := self.file.read(max(BLOCK, len(self.text) - self.at)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: not valid JSON ({cause}).")
