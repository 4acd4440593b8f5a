"""The math reward's worker: reads `[reply, answer]` lines, and writes a score for each."""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from typing import Any

from math_verify import parse, verify

# GSM8K's marker, before a number or on the last line. Elsewhere it is a Markdown heading.
HASHES = re.compile(r"####[ \t]*(\$?-?[\d.,/]*\d\.?[ \t]*$|\S.*\Z)", re.MULTILINE)


def score(reply: str, answer: str) -> float | None:
    gold = read(answer, bare_is_latex=True)
    if not gold:
        return None
    return float(verify(gold, read(reply, bare_is_latex=False), timeout_seconds=None))


def read(text: str, bare_is_latex: bool) -> list[Any]:
    """The final answer: after the last marker if there is one, else as math-verify finds it."""
    text = text.strip()
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text, bare_is_latex = tagged[-1].strip(), True
    hashes, boxed = list(HASHES.finditer(text)), text.rfind("\\boxed")
    if hashes and hashes[-1].start() > boxed:
        text, bare_is_latex = hashes[-1][1].strip(), True
    elif boxed >= 0:
        text, bare_is_latex = text[boxed:], False
    is_prose = re.search(r"\$|\\\(|\\\[|(?<![\\{a-zA-Z])[a-zA-Z]{3,} | [a-zA-Z]{3,}", text)
    if bare_is_latex and text and not is_prose:
        text = f"${text.removesuffix('.')}$"
    return list(parse(text, parsing_timeout=None))


def serve(timeout: float) -> None:
    logging.disable()  # math-verify warns that its own time-outs are off
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    score("$1$", "1")  # the parser's slow first use should not count against a reply
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for line in sys.stdin:
        # This watchdog needs no GIL, and works even after the trainer has been killed.
        faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
        result = score(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    serve(float(sys.argv[1]))
