"""The built-in rewards. Each is made from its `args`, and is then called as a user's would be."""

import re
from collections.abc import Callable
from typing import Any

from trueup.records import Message
from trueup.rewards.math_checker import MathChecker

Completions = list[str] | list[list[Message]]
Scores = list[float | None]


class Math:
    def __init__(self, column: str = "answer", timeout: float = 5.0) -> None:
        if float(timeout) <= 0:
            raise ValueError("timeout should be above 0")
        self.needs = [column]
        self.checker = MathChecker(float(timeout))

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        return self.checker.check(_texts(completions), columns[self.needs[0]])

    def close(self) -> None:
        self.checker.close()


class Exact:
    def __init__(self, column: str = "answer", ignore_case: bool = False) -> None:
        self.needs = [column]
        self.ignore_case = ignore_case

    def __call__(self, completions: Completions, **columns: Any) -> Scores:
        pairs = zip(_texts(completions), columns[self.needs[0]], strict=True)
        return [
            None if answer is None else float(self._plain(text) == self._plain(str(answer)))
            for text, answer in pairs
        ]

    def _plain(self, text: str) -> str:
        return text.strip().casefold() if self.ignore_case else text.strip()


class Format:
    TAGS = ("<think>", "</think>", "<answer>", "</answer>")
    SHAPE = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)

    def __call__(self, completions: Completions) -> Scores:
        return [
            float(
                all(text.count(tag) == 1 for tag in self.TAGS) and bool(self.SHAPE.fullmatch(text))
            )
            for text in map(str.strip, _texts(completions))
        ]


class Regex:
    def __init__(self, pattern: str) -> None:
        self.pattern = re.compile(str(pattern))

    def __call__(self, completions: Completions) -> Scores:
        return [float(bool(self.pattern.search(text))) for text in _texts(completions)]


def _texts(completions: Completions) -> list[str]:
    return [c if isinstance(c, str) else c[-1]["content"] for c in completions]


BUILT_IN: dict[str, Callable[..., Any]] = {
    "math": Math,
    "exact": Exact,
    "format": Format,
    "regex": Regex,
}
