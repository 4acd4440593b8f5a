"""What flows from the data to the loss."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Message = dict[str, Any]
Content = str | list[Message]
Metrics = dict[str, float]


@dataclass
class Row:
    """One record of the user's data, before tokens."""

    origin: str  # such as "train.jsonl, line 7"
    prompt: Content
    reply: Content | None
    worse_replies: list[Content] = field(default_factory=list)  # better ones first
    is_good: bool | None = None  # its label, where replies have one
    tools: list[dict[str, Any]] | None = None
    columns: dict[str, Any] = field(default_factory=dict)  # handed to rewards
    text_prompt: str | None = None  # where the user gave text, which a system prompt made a chat
    options: dict[str, Any] = field(default_factory=dict)  # variables for the chat template
    is_plain: bool = False  # if so, prompt and reply are joined as they are, with no template
    record: dict[str, Any] = field(default_factory=dict)  # as it is in the file
    answer: Any = None  # what rewards get, where `columns` has a reply that is not the right one
    untemplated: dict[str, str] = field(default_factory=dict)  # a filled template: what filled it
    images: dict[int, Callable[[], Any]] = field(default_factory=dict)  # see images.py


@dataclass(eq=False)
class Completion:
    """Tokens that follow a prompt. All that is known of them lives here, so filtering is safe."""

    ids: np.ndarray
    trained: np.ndarray | None = None  # a flag for each token. None: every token is a target
    scored: bool = False  # in place of targets, a reward model reads its last token
    # Where in `ids` another sequence begins, which sees nothing before it, not even the prompt.
    restarts: tuple[int, ...] = ()
    weight: float = 0.0  # of each of its targets in the update's loss
    # What a method adds, as in `completion["advantage"] = 1`: a number, or one for each target.
    columns: dict[str, Any] = field(default_factory=dict)

    # Of one that was sampled.
    text: str = ""
    finished: bool = True  # False: cut off at the token limit
    rewards: dict[str, float | None] = field(default_factory=dict)  # by label, unweighted
    reward: float | None = None
    messages: list[Message] | None = None  # the turns of an episode
    episode: Any = None  # while it is scored, on the process that has played it

    def __post_init__(self) -> None:
        self.ids, self.columns = as_ids(self.ids), dict(self.columns)
        self.trained = None if self.trained is None else np.asarray(self.trained, bool)

    def __getitem__(self, column: str) -> Any:
        return self.columns[column]

    def __setitem__(self, column: str, value: Any) -> None:
        self.columns[column] = value

    @property
    def targets(self) -> np.ndarray:
        """The indices into `ids` of the tokens that are trained."""
        if self.scored:
            return np.array([len(self.ids)])  # where the next token would be predicted
        return np.arange(len(self.ids)) if self.trained is None else self.trained.nonzero()[0]

    def cut(self, start: int, end: int | None) -> "Completion":
        trained = None if self.trained is None else self.trained[start:end]
        return replace(self, ids=self.ids[start:end], trained=trained, restarts=())

    @property
    def pieces(self) -> list["Completion"]:
        """Its ids, split at `restarts`."""
        borders = zip((0, *self.restarts), (*self.restarts, None), strict=True)
        return [self.cut(*ends) for ends in borders] if self.restarts else [self]


@dataclass(eq=False)
class Group:
    """One prompt and its completions."""

    prompt: np.ndarray
    completions: list[Completion]
    source: Row | Callable[[], Row] | None = None  # few steps need the row, so it may be unread

    def __post_init__(self) -> None:
        self.prompt = as_ids(self.prompt)

    @property
    def row(self) -> Row:
        assert self.source, "only a group from the data has a row"
        return self.source() if callable(self.source) else self.source

    @property
    def size(self) -> int:
        """Its tokens in a pack, which has the prompt once."""
        return len(self.prompt) + sum(len(completion.ids) for completion in self.completions)

    @property
    def rewards_differ(self) -> bool:
        """Before any penalty for length."""
        return len({c["task_reward"] for c in self.completions if c.reward is not None}) > 1


def as_ids(ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """An array stays as it is, so that one in the cache is not read before it is needed."""
    return ids if isinstance(ids, np.ndarray) else np.array(ids, np.int64)


def only(groups: list[Group], keep: Callable[[Completion], bool]) -> list[Group]:
    kept = (replace(group, completions=list(filter(keep, group.completions))) for group in groups)
    return [group for group in kept if group.completions]


def completions_of(groups: list[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def sequences_of(groups: list[Group]) -> Iterator[Group]:
    """Each as a group of its own, in the order of their targets."""
    for group in groups:
        for first, *others in (completion.pieces for completion in group.completions):
            yield replace(group, completions=[first])
            yield from (Group(piece.ids[:1], [piece.cut(1, None)]) for piece in others)


def turns_of(completion: Completion, with_mask: bool = False) -> dict[str, Any]:
    """What a line of results has of an episode, beside its last reply."""
    if completion.messages is None or completion.trained is None:
        return {}
    line: dict[str, Any] = {"messages": completion.messages}
    line |= {"observation": completion["observation"]} if completion["observation"] else {}
    if with_mask:
        line["sampled"] = completion.trained.astype(int).tolist()
        line |= {"restarts": list(completion.restarts)} if completion.restarts else {}
    return line


def count_tokens(groups: list[Group]) -> int:
    """Prompt and completion tokens, with a prompt counted once for each of its completions."""
    return sum(len(group.prompt) + len(c.ids) for group in groups for c in group.completions)


def common_prefix(sequences: list[np.ndarray]) -> np.ndarray:
    prefix = min(sequences, key=len)
    for ids in sequences:
        if ids is not prefix and len(differing := (ids[: len(prefix)] != prefix).nonzero()[0]):
            prefix = prefix[: differing[0]]
    return prefix


def summarise(name: str, values: Sequence[float] | np.ndarray) -> Metrics:
    if not len(values := np.asarray(values)):
        return {}
    found = {"mean": values.mean(dtype=float), "min": values.min(), "max": values.max()}
    return {f"{name}/{kind}": value.item() for kind, value in found.items()}


@contextmanager
def timed(metrics: Metrics, name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    key = f"timing/{name}"
    metrics[key] = metrics.get(key, 0.0) + time.perf_counter() - started


def json_safe(value: Any) -> Any:
    """JSON has no NaN, and a row from Python or Parquet may hold any object."""
    if isinstance(value, dict):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_safe, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "tolist"):
        return json_safe(value.tolist())
    return value if isinstance(value, str | int | None) else str(value)


def json_lines(lines: Iterable[dict[str, Any]]) -> bytes:
    """A lone surrogate becomes its escape."""
    texts = (json.dumps(json_safe(line), ensure_ascii=False) + "\n" for line in lines)
    return "".join(texts).encode(errors="backslashreplace")
