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
PROSE = re.compile(r"(?<!\\)\$|\\\(|\\\[|(?<![\\{a-zA-Z])[a-zA-Z]{3,} | [a-zA-Z]{3,}")
TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mbox|mathrm)\{([^{}]*)\}")
WORDS = re.compile(r"[^\W\d_]{3,}( [^\W\d_]+)*")


def score(reply: str, answer: str) -> float | None:
    gold, found = final_answer(answer, is_bare=True), final_answer(reply, is_bare=False)
    # As mathematics, words are products of letters, and "listen" equals "silent".
    if WORDS.fullmatch(words := _plain(gold[0])):
        return float(_plain(found[0]) == words)
    if not (expected := _parse(*gold)):
        return None
    return float(verify(expected, _parse(*found), timeout_seconds=None))


def final_answer(text: str, is_bare: bool) -> tuple[str, bool]:
    """What follows the last marker, if there is one; and whether that is an answer alone."""
    text = text.strip()
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text, is_bare = tagged[-1].strip(), True
    hashes, boxed = list(HASHES.finditer(text)), text.rfind("\\boxed")
    if hashes and hashes[-1].start() > boxed and (boxed < 0 or not hashes[-1][1][0].isalpha()):
        return hashes[-1][1].strip(), True
    return (text[boxed:], False) if boxed >= 0 else (text, is_bare)


def _parse(text: str, is_bare: bool) -> list[Any]:
    text = re.sub(r"(?<![\w)])\*\*(.+?)\*\*(?![\w(])", r"\1", text)  # Markdown's bold
    text = re.sub(r"^(-?[\d.]+)e([+-]?\d+)$", r"\1\\times10^{\2}", text)
    if is_bare and text and not PROSE.search(TEXT_COMMAND.sub("", text)):
        text = f"${text.removesuffix('.')}$"
    return list(parse(text, parsing_timeout=None))


def _plain(text: str) -> str:
    text = re.sub(r"^\\boxed\{([^{}]*)\}.*", r"\1", TEXT_COMMAND.sub(r"\1", text), flags=re.DOTALL)
    return " ".join(text.strip("$*. \n").casefold().split())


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
