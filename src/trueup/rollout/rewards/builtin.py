"""The built-in rewards. Each is made from its `args`, and is then called as a user's would be."""

import json
import os
import queue
import re
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from trueup.batch.records import Message
from trueup.data.values import BadRow, as_json, check_size, is_blank
from trueup.errors import UserError

Completions = list[str] | list[list[Message]]
Scores = list[float | None]
Flags = list[bool | None] | None
HAN = r"\u3040-\u30ff\u4e00-\u9fff"  # Chinese and Japanese have no spaces: each is a word
# As Qwen and DeepSeek, Seed, Magistral and gpt-oss write them.
REASONING_STARTS = re.compile(r"<(?:seed:)?think>|\[THINK\]|^(?:<\|channel\|>)?analysis(?=[<A-Z])")
REASONING_ENDS = re.compile(r"</(?:seed:)?think>|\[/THINK\]|(?:assistant|<\|channel\|>)final")
OF_THE_ANSWER = ("math", "exact", "json")
Fields = dict[tuple[str, ...], Any]  # the values that are no filled objects, by their keys
MAX_WORKERS = 8
TAGGED = re.compile(r"<answer>(.*)</answer>", re.DOTALL)


class Math:
    def __init__(self, column: str = "answer", timeout: float = 5.0) -> None:
        if timeout <= 0:
            raise ValueError("timeout should be above 0")
        self.needs = [column]
        self.checker = MathChecker(timeout)

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        texts = _with_opening(completions, columns.get("opens_reasoning"))
        return self.checker.check(list(map(_after_reasoning, texts)), columns[self.needs[0]])

    def close(self) -> None:
        self.checker.close()


class Exact:
    def __init__(self, column: str = "answer", ignore_case: bool = False) -> None:
        self.needs = [column]
        self.ignore_case = ignore_case

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        pairs = zip(_texts(completions), columns[self.needs[0]], strict=True)
        return [
            float(bool(self._given(text) & right)) if (right := self._accepted(answer)) else None
            for text, answer in pairs
        ]

    def _given(self, text: str) -> set[str]:
        """The whole text, or what follows its reasoning, which may stand in tags."""
        rest = REASONING_ENDS.split(text, maxsplit=1)[-1].removeprefix("<|message|>").strip()
        return set(map(self._plain, (text, rest, (TAGGED.fullmatch(rest) or [rest] * 2)[1])))

    def _accepted(self, answer: Any) -> set[str]:
        if isinstance(answer, list | tuple):  # any of them, or the list as JSON
            whole = [self._plain(json.dumps(answer, ensure_ascii=False, default=str))]
            return set(whole if answer else ()).union(*map(self._accepted, answer))
        if is_blank(answer) and answer != "":
            return set()
        if isinstance(answer, bool):
            return {self._plain(str(answer)), json.dumps(answer)}
        is_whole = isinstance(answer, float) and answer.is_integer()  # a gap makes a column floats
        return {self._plain(str(answer)), *([str(int(answer))] if is_whole else [])}

    def _plain(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


class Json:
    """The reply is one JSON value and nothing else, so it cannot offer several for the choice."""

    WRAPPERS = (TAGGED, re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE))

    def __init__(
        self, mode: Literal["valid", "equal", "fields"] = "equal", column: str = "answer"
    ) -> None:
        if mode == "valid" and column != "answer":
            raise ValueError("mode valid reads no column")
        self.mode, self.needs = mode, [] if mode == "valid" else [column]

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        replies = map(self._read, _with_opening(completions, columns.get("opens_reasoning")))
        if self.mode == "valid":  # a bare number would be too easy
            return [
                float(found is not None and isinstance(found.get((), {}), dict | list))
                for found in replies
            ]
        pairs = zip(replies, map(self._answer, columns[self.needs[0]]), strict=True)
        return [self._compare(found or {}, right) if right else None for found, right in pairs]

    def check_row(self, columns: dict[str, Any]) -> None:
        for name in self.needs:
            self._answer(columns.get(name))

    def _compare(self, found: Fields, right: Fields) -> float:
        """An extra field counts as a wrong one, or to list every key would cost nothing."""
        same = sum(path in found and found[path] == value for path, value in right.items())
        share = same / len(found.keys() - {()} | right.keys())
        return share if self.mode == "fields" else float(share == 1)

    def _answer(self, cell: Any) -> Fields | None:
        if is_blank(cell):
            return None
        if fields := self._read(text := cell if isinstance(cell, str) else as_json(cell)):
            return fields
        raise BadRow(f"its {self.needs[0]} is not valid JSON: {text!r:.80}")

    def _read(self, text: str) -> Fields | None:
        """The whole text comes first, since a string in it may hold the end of a reasoning."""
        for candidate in (text, *REASONING_ENDS.split(text, maxsplit=1)[1:]):
            candidate = candidate.removeprefix("<|message|>").strip()
            for wrapper in self.WRAPPERS:
                if inside := wrapper.fullmatch(candidate):
                    candidate = inside[1].strip()
            with suppress(ValueError, ArithmeticError, RecursionError, BadRow):
                check_size(value := STRICT_JSON.decode(candidate))
                return dict(_fields(value))
        return None


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _fields(item, (*path, key))
    else:
        yield path, value


def _exact_number(text: str) -> tuple[Decimal]:
    """In a tuple, since to Python a bare 1 equals true."""
    if not (number := Decimal(text)).is_finite():
        raise ValueError("JSON has no such number")
    return (number,)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


STRICT_JSON = json.JSONDecoder(
    parse_float=_exact_number,
    parse_int=_exact_number,
    parse_constant=_exact_number,
    object_pairs_hook=_without_repeats,
)


class Format:
    TAGS = ("<think>", "</think>", "<answer>", "</answer>")
    SHAPE = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)

    def __call__(self, completions: Completions, opens_reasoning: Flags = None) -> Scores:
        texts = list(map(str.strip, _with_opening(completions, opens_reasoning)))
        has_each_once = (all(text.count(tag) == 1 for tag in self.TAGS) for text in texts)
        return [float(next(has_each_once) and bool(self.SHAPE.fullmatch(text))) for text in texts]


class Regex:
    def __init__(self, pattern: str) -> None:
        self.pattern = re.compile(pattern)

    def __call__(self, completions: Completions) -> Scores:
        return [float(bool(self.pattern.search(text))) for text in _texts(completions)]


class TagCount:
    def __call__(self, completions: Completions, opens_reasoning: Flags = None) -> Scores:
        texts = _with_opening(completions, opens_reasoning)
        return [sum(text.count(tag) == 1 for tag in Format.TAGS) / 4 for text in texts]


class Repetition:
    """Minus the share of word n-grams that repeat an earlier one."""

    def __init__(self, n: int = 3) -> None:
        if n < 1:
            raise ValueError("n should be a whole number above 0")
        self.n = n

    def __call__(self, completions: Completions) -> Scores:
        scores: Scores = []
        for text in _texts(completions):
            words = re.findall(rf"[{HAN}]|[^\s{HAN}]+", text.lower())
            grams = [tuple(words[i : i + self.n]) for i in range(len(words) - self.n + 1)]
            scores.append(len(set(grams)) / len(grams) - 1 if grams else 0.0)
        return scores


class Length:
    """LongBench-Write's length score over 100: 1 on target, 0 at 1/3 of it and at 4 times."""

    def __init__(self, column: str = "length", target: float | None = None) -> None:
        if target is not None and target <= 0:
            raise ValueError("target should be above 0")
        self.target, self.needs = target, [column] if target is None else []

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        targets = columns[self.needs[0]] if self.needs else [self.target] * len(completions)
        scores: Scores = []
        for text, target in zip(_texts(completions), targets, strict=True):
            if target is None or is_blank(target):
                scores.append(None)
                continue
            ratio = _count_words(text) / float(target)
            miss = (ratio - 1) / 3 if ratio > 1 else (1 / ratio - 1) / 2 if ratio else 1.0
            scores.append(max(0.0, 1 - miss))
        return scores


def _count_words(text: str) -> int:
    # Hindi's vowel signs, for one, are no letters to `re`, and would split a word.
    letters = "".join(c for c in text if not unicodedata.category(c).startswith("M"))
    return len(re.findall(rf"[{HAN}]|(?<![^\W{HAN}])[^\W\d_{HAN}]+(?![^\W{HAN}])", letters))


def _after_reasoning(text: str) -> str:
    """What a model says while it thinks is no answer."""
    return REASONING_STARTS.split(REASONING_ENDS.split(text)[-1])[0]


def _texts(completions: Completions) -> list[str]:
    return [c if isinstance(c, str) else c[-1]["content"] for c in completions]


def _with_opening(completions: Completions, opened: Flags) -> list[str]:
    """With their reasoning. Where the prompt ends with `<think>`, the reply need not repeat it."""

    def whole(text: str, completion: Any, is_open: bool | None) -> str:
        if isinstance(completion, list) and "reasoning_content" in completion[-1]:  # of an episode
            return f"<think>\n{completion[-1]['reasoning_content']}\n</think>\n{text}"
        return f"<think>{text}" if is_open else text

    return list(map(whole, _texts(completions), completions, opened or [None] * len(completions)))


BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": Math,
    "exact": Exact,
    "json": Json,
    "format": Format,
    "regex": Regex,
    "tag_count": TagCount,
    "repetition": Repetition,
    "length": Length,
}


class MathChecker:
    def __init__(self, timeout: float) -> None:
        self.workers = [_Worker(timeout) for _ in range(min(MAX_WORKERS, os.cpu_count() or 1))]
        self.idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self.workers:
            self.idle.put(worker)

    def check(self, replies: list[str], answers: list[Any]) -> list[float | None]:
        """1 for a right reply, 0 for a wrong or endless one, None for an unreadable answer."""
        with ThreadPoolExecutor(len(self.workers)) as threads:
            return list(threads.map(self._check_one, replies, answers))

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()

    def _check_one(self, reply: str, answer: Any) -> float | None:
        if isinstance(answer, list) and (
            len(answer) < 2 or all(isinstance(a, str) for a in answer)
        ):
            scores = [self._check_one(reply, one) for one in answer]  # any of them is right
            return max((score for score in scores if score is not None), default=None)
        if isinstance(answer, list):  # of numbers: all of them, as a set or in their order
            return self._check_one(reply, [str(answer), str(answer)[1:-1]])
        if answer is None or answer != answer:
            return None
        worker = self.idle.get()
        try:
            text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)
            return worker.check(reply, text)
        finally:
            self.idle.put(worker)


class _Worker:
    def __init__(self, timeout: float) -> None:
        # A script, because multiprocessing would run the user's main module again, or fork torch.
        script = Path(__file__).with_name("math_worker.py")
        self.command = [sys.executable, str(script), str(timeout)]
        self.process: subprocess.Popen[str] | None = None

    def check(self, reply: str, answer: str) -> float | None:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C lets the step finish, and that needs this
            )
            if not self._ask("1", "1"):
                raise UserError("The math reward's worker does not start. Reinstall math-verify.")
        verdict = self._ask(reply, answer)
        if not verdict:  # it ran out of time, and ended itself
            self.stop()
            return 0.0
        score: float | None = json.loads(verdict)
        return score

    def stop(self) -> None:
        if self.process:
            with suppress(BrokenPipeError), self.process:
                self.process.kill()
            self.process = None

    def _ask(self, reply: str, answer: str) -> str:
        assert self.process and self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([reply, answer]), file=self.process.stdin, flush=True)
        return self.process.stdout.readline()
