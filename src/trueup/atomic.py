"""Writing that a kill cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_whole(destination: Path) -> Iterator[Path]:
    """A path to write a file or folder to. It gets its real name only once it is on the disk."""
    scratch = destination.with_name(f".{destination.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
        for file in (scratch, *scratch.rglob("*")):
            if file.is_file():
                with file.open("ab") as handle:
                    os.fsync(handle.fileno())
        scratch.replace(destination)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
