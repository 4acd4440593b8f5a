"""The rows that cannot be used: all are counted, and the first of each file are named."""

import re
from dataclasses import dataclass, field

ROWS_SHOWN = 10  # of each file
FILES_SHOWN = 20
PLACE = re.compile(r", (line|row) \d+.*$")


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
