"""log.txt: all that a run prints, without the colours and the progress bars."""

import logging
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from trueup.config import Config
from trueup.config.secrets import redacted
from trueup.errors import SharedError, UserError

STYLE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
OWN_HANDLERS = ("transformers", "datasets", "huggingface_hub")  # they hold the real stderr


class Transcript:
    """It keeps the lines until it has a file, since a job that is refused leaves no folder."""

    def __init__(self, config: Config) -> None:
        self.args = {  # a reward or a method may print its request
            "rewards": [reward.args for reward in config.rewards],
            "method": config.algorithm.settings.model_dump(mode="json"),
        }
        self.path: Path | None = None
        self.lines: list[str] = []

    def attach(self, path: Path) -> None:
        with suppress(OSError):
            if os.path.samestat(os.fstat(1), path.stat()):  # the shell writes it already
                return
        self.path = path
        self.add([])

    def add(self, lines: list[str]) -> None:
        self.lines += lines
        if self.path and self.lines:
            text, self.lines = "\n".join(self.lines) + "\n", []
            text = redacted(text, self.args)
            with suppress(OSError), self.path.open("ab") as file:  # it is not worth the run
                file.write(text.encode(errors="backslashreplace"))

    @contextmanager
    def recording(self, is_main: bool) -> Iterator[None]:
        out: Any = _Tee(sys.stdout, self)
        err: Any = _Tee(sys.stderr, self)
        handler = logging.StreamHandler(_Tee(None, self))
        loggers = [logger for logger in map(logging.getLogger, OWN_HANDLERS) if logger.handlers]
        for logger in loggers:
            logger.addHandler(handler)
        try:
            with redirect_stdout(out), redirect_stderr(err):
                yield
        except Exception as error:
            if is_main or not isinstance(error, SharedError):
                is_ours = isinstance(error, UserError)
                self.add([f"error: {error}" if is_ours else traceback.format_exc()])
            raise
        finally:
            self.path = None  # a library may have kept one of the streams
            for logger in loggers:
                logger.removeHandler(handler)


class _Tee:
    def __init__(self, stream: Any, transcript: Transcript) -> None:
        self.stream, self.transcript, self.begun = stream, transcript, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        """A bar draws itself anew after a carriage return, so only a line's last form counts."""
        lines = (self.begun + text).replace("\r\n", "\n").split("\n")
        *whole, self.begun = (line.rpartition("\r")[2] for line in lines)
        self.transcript.add([STYLE.sub("", line) for line in whole])
        return self.stream.write(text) if self.stream else len(text)
