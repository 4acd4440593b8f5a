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
    _remove(scratch)
    try:
        yield scratch
        for file in (scratch, *scratch.rglob("*")):
            if file.is_file():
                with file.open("ab") as handle:
                    os.fsync(handle.fileno())
        scratch.replace(destination)
    finally:
        _remove(scratch)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
