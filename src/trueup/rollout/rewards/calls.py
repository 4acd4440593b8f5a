"""Calls one reward function as TRL or verl would, and again if it fails."""

import copy
import inspect
import os
import time
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import torch

from trueup.batch.records import Completion, Message, Row
from trueup.config import Config
from trueup.config.secrets import redacted
from trueup.config.sections import Reward
from trueup.data.groups import OPENS_REASONING
from trueup.data.values import BadRow, from_json, is_blank
from trueup.distributed.world import World
from trueup.errors import UserError, warn
from trueup.plugins import contained, failure
from trueup.rollout.rewards.load import Function
from trueup.rollout.rewards.models import RewardModel
from trueup.rollout.rewards.results import Log, Result
from trueup.rollout.waiting import TimedOutError, result_of

LISTS = ("prompts", "completions", "completion_ids")
OF_THE_TRAINER = ("trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"
OF_VERL = ("solution_str", "ground_truth", "data_source", "extra_info")
BACKOFF_SECONDS, MOST_BACKOFF_SECONDS = 1.0, 60.0
MOST_AT_ONCE = 64  # calls of an `async` function that takes one completion
Item = tuple[Row, Completion]


@dataclass(frozen=True)
class TrainerState:
    """The part of transformers' class of this name that has a meaning here."""

    global_step: int = 0  # those that are finished
    max_steps: int = 1  # never 0, since rewards divide by it
    epoch: float = 0.0
    num_train_epochs: int = 1
    train_batch_size: int = 1
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True

    @classmethod
    def after(cls, step: int, per_epoch: int, config: Config, world: World) -> "TrainerState":
        steps = config.train.steps or max(step, 1)
        progress = step, steps, step / per_epoch, -(-steps // per_epoch)
        leads_its_node = os.environ.get("LOCAL_RANK", "0") == "0"
        return cls(*progress, config.train.batch_size, world.is_main, leads_its_node)


class Caller:
    """A function has TRL's signature, for a batch, unless it names verl's `solution_str`."""

    def __init__(self, label: str, function: Function, setting: Reward, world: World) -> None:
        self.label, self.function, self.world = label, function, world
        self.timeout, self.retries = setting.timeout, setting.retries or 0
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = {p.name for p in named}
        self.takes_one = "solution_str" in self.names and "completions" not in self.names
        self.takes_all = not self.takes_one and any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.given = OF_VERL if self.takes_one else LISTS
        self.reads_episodes = False  # if so, it runs on the process that has played them
        required = [p.name for p in named if p.default is p.empty] + getattr(function, "needs", [])
        self.needs = [
            name for name in required if name not in (*self.given, *OF_THE_TRAINER, "images")
        ]
        self.check_row = getattr(function, "check_row", None)
        if self.takes_one:
            self.check_row = partial(_check_verl_row, "ground_truth" in required)
        self.deals_its_own_packs = isinstance(function, RewardModel) and function.reads_packs
        self.logs_metrics = "log_metric" in self.names and not self.takes_one  # as far as is known
        self.warned_at = -1  # the step

    def offer_environments(self) -> None:
        self.reads_episodes = self.takes_all or (ENVIRONMENTS in self.names and not self.takes_one)
        if self.reads_episodes:
            self.needs = [name for name in self.needs if name != ENVIRONMENTS]
            self.logs_metrics = False

    def __call__(self, items: list[Item], columns: list[str], state: TrainerState) -> list[Result]:
        """`columns` are those of all rows, so that no batch lacks an argument."""
        tried = partial(self._tried, columns=columns, state=state)
        if not self.takes_one:
            return tried(items)
        if not inspect.iscoroutinefunction(self.function):
            return [tried([item])[0] for item in items]
        with contained(), ThreadPool(min(MOST_AT_ONCE, len(items))) as pool:
            return [result for (result,) in pool.imap(tried, ([item] for item in items))]

    def _tried(self, items: list[Item], columns: list[str], state: TrainerState) -> list[Result]:
        left, pause = self.retries, BACKOFF_SECONDS
        while True:
            try:
                log, returned = self._call(items, columns, state)
            except (UserError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                if not left:
                    raise UserError(self._blame(items, columns, state, error)) from error
                if self.warned_at != state.global_step:
                    self.warned_at = state.global_step
                    warn(f"{self._failure(items, error)} It is tried again.")
            else:
                return log.results([returned] if self.takes_one else returned)
            time.sleep(pause)
            left, pause = left - 1, min(2 * pause, MOST_BACKOFF_SECONDS)

    def _call(self, items: list[Item], columns: list[str], state: TrainerState) -> tuple[Log, Any]:
        log = Log(self.label, [row for row, _ in items])
        ours = dict(zip(OF_THE_TRAINER, (state, log.log_metric, log.log_extra), strict=True))
        if self.reads_episodes:
            ours[ENVIRONMENTS] = [completion.episode.environment for _, completion in items]
        data = _as_verl(*items[0], columns) if self.takes_one else self._as_trl(items, columns)
        data = copy.deepcopy(self._taken(data))  # it may change what it is given
        call = partial(self.function, **self._taken(ours) | data)
        with contained():
            return log, result_of(call, self.timeout, self.world.device)

    def _taken(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The setting's args win over columns."""
        bound = getattr(self.function, "keywords", {}).keys() - set(LISTS)
        names = (arguments.keys() if self.takes_all else self.names) - bound
        return {name: value for name, value in arguments.items() if name in names}

    def _as_trl(self, items: list[Item], columns: list[str]) -> dict[str, Any]:
        as_given = not isinstance(self.function, RewardModel)  # a model reads the system prompt too
        prompts = [
            (as_given and row.text_prompt) or row.prompt
            if c.messages is None
            else _opening(c, marked=not as_given)
            for row, c in items
        ]
        if items[0][1].messages is not None:  # an episode's turns hold their reasoning apart
            columns = [name for name in columns if name != OPENS_REASONING]
        cells = {name: [row.columns.get(name) for row, _ in items] for name in columns}
        if "images" in self.names and (
            "images" not in cells or any(r.images for r, _ in items)
        ):  # only then, since each has to be decoded
            opened = {
                id(row): [image() for image in row.images.values()]
                for row in {id(row): row for row, _ in items}.values()
            }
            cells["images"] = [opened[id(row)] for row, _ in items]
        return cells | {
            "prompts": prompts,
            "completion_ids": [completion.ids.tolist() for _, completion in items],
            "completions": [
                c.text if isinstance(prompt, str) else c.messages or [_as_a_turn(c.text)]
                for prompt, (_, c) in zip(prompts, items, strict=True)
            ],
        }

    def _blame(
        self, items: list[Item], columns: list[str], state: TrainerState, error: Exception
    ) -> str:
        """Finds the row at fault by trying one completion at a time."""
        if self.retries:  # its failures come and go, so that search would blame any row
            return f"{self._failure(items, error)} That was the last of {self.retries + 1} tries."
        needs_the_others = self.world.size > 1 and self.deals_its_own_packs
        is_searched = items[1:] and not (needs_the_others or isinstance(error, TimedOutError))
        for item in items if is_searched else ():
            try:
                self._call([item], columns, state)
            except TimedOutError:
                break
            except Exception as alone:
                if type(alone) is type(error):
                    return self._failure([item], alone)
        return self._failure(items, error)

    def _failure(self, items: list[Item], error: Exception) -> str:
        row, completion = items[0]
        where = f"{row.origin} (completion {completion.text!r:.80})"
        where = f"the batch that starts with {row.origin}" if items[1:] else where
        if isinstance(error, TimedOutError):
            what = f"it gave no result within its timeout of {self.timeout:g} s"
        else:
            what = redacted(failure(error), getattr(self.function, "keywords", {}))
        return f"The reward {self.label} failed on {where}: {what}."


class OwnReward(Caller):
    """What an environment's `get_reward` has given, at the end of its episode."""

    def _call(self, items: list[Item], columns: list[str], state: TrainerState) -> tuple[Log, Any]:
        log = Log(self.label, [row for row, _ in items])
        return log, [completion.episode.rewards.get(self.label) for _, completion in items]


def _opening(episode: Completion, marked: bool) -> list[Message]:
    """The mark is where the text from an environment's `reset` begins."""
    *earlier, last = episode["opening"]
    if marked and episode["observation"]:
        last = last | {"plain_from": len(last["content"]) - len(episode["observation"])}
    return [*earlier, last]


def _as_a_turn(text: str) -> Message:
    return {"role": "assistant", "content": text}


def _as_verl(row: Row, completion: Completion, columns: list[str]) -> dict[str, Any]:
    return {name: row.columns.get(name) for name in (*columns, "data_source")} | {
        "solution_str": completion.text,
        "ground_truth": _truth_in(row.columns).get("ground_truth"),
        "extra_info": _object(row.columns, "extra_info") or {},
    }


def _truth_in(columns: dict[str, Any]) -> dict[str, Any]:
    """verl's own column, or else one like it that holds the row's answer."""
    if isinstance(own := _object(columns, "reward_model"), dict) and "ground_truth" in own:
        return own
    return {"ground_truth": columns["answer"]} if "answer" in columns else {}


def _check_verl_row(needs_truth: bool, columns: dict[str, Any]) -> None:
    _object(columns, "extra_info")
    if not _truth_in(columns) and needs_truth:
        raise BadRow("it has neither reward_model.ground_truth nor an answer")


def _object(columns: dict[str, Any], name: str) -> Any:
    """A table's cell holds it as text."""
    cell = columns.get(name)
    is_spelled = isinstance(cell, str) and cell.lstrip().startswith("{")
    return from_json(cell, name) if is_spelled else None if is_blank(cell) else cell
