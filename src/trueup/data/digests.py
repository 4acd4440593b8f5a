"""Hashes of content, fast enough to take of all the data at every start."""

from collections.abc import Iterable
from pathlib import Path

from xxhash import xxh3_128


def digest_of(parts: Iterable[bytes]) -> str:
    digest = xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return digest_of(iter(lambda: file.read(2**20), b""))
