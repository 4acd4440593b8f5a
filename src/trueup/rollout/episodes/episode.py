"""One episode: the model's turns as they were sampled, and between them what came back."""

import copy
import inspect
import time
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from trueup import plugins
from trueup.batch.records import Completion, Message, Row
from trueup.config.secrets import redacted
from trueup.config.sections import Rollout
from trueup.data.calls import CallFormat, Turn
from trueup.data.groups import OPENS_REASONING
from trueup.data.messages import as_messages
from trueup.data.offers import name_in, tools_for
from trueup.data.values import BadRow
from trueup.errors import UserError
from trueup.rollout.episodes.tools import Toolbox
from trueup.rollout.episodes.workers import Call, Worker
from trueup.rollout.sampling.request import sampled
from trueup.rollout.waiting import TimedOutError

T = TypeVar("T")
TURN_NUMBERS = 2**20  # of the draws' numbers, for each episode
LONGEST_TOKEN = 32  # characters; a huge result is cut by this before it is tokenised
STEP_FAILED = "Such an episode ends there, and is counted in tools/failures."
AFTER_A_TIMEOUT = "One of its calls had run out of time, so the episode goes without that reward."
OF_A_MESSAGE = ("role", "content", "reasoning_content", "tool_calls", "name", "tool_call_id")


@dataclass
class Ask:
    """For the model's next turn."""

    context: list[int]
    limit: int
    number: int  # fixes its draws
    added: list[int] | None = None  # where the context is the last turn's, that turn, and these


# It yields what it waits for, and is sent the turn that it has asked for.
Steps = Generator[Ask | Call, Any, T]


@dataclass
class Rules:
    """What all episodes share."""

    toolbox: Toolbox
    format: CallFormat
    settings: Rollout
    most_tokens: int  # of one sequence
    device: torch.device
    watch: Callable[[Message], None] = lambda _: None  # is shown each turn as it comes
    returns: Counter[str] = field(default_factory=Counter)  # by tool, the calls that gave a result
    raised: dict[str, list[Exception]] = field(default_factory=dict)  # by tools that never have
    broken: dict[str, str] = field(default_factory=dict)  # warnings, by the method that failed


class Episode:
    def __init__(self, rules: Rules, row: Row, number: int) -> None:
        self.rules, self.row, self.number = rules, row, number
        self.kind = rules.toolbox.kind_for(row)
        self.environment: Any = None
        self.template = rules.format.template.for_row(row)
        self.tools = tools_for(row, rules.toolbox.offered)
        self.worker = Worker(rules.settings.tool_timeout, rules.device)  # the environment's
        self.messages = copy.deepcopy(as_messages(row.prompt, "user"))
        self.given = len(self.messages)
        self.opening: list[int] = []
        self.parts: list[Completion | list[int]] = []  # the turns, and the ids between them
        self.restarts: list[int] = []  # the parts that begin another sequence
        self.counts: Counter[str] = Counter()
        self.finished, self.waited, self.observation = False, 0.0, ""
        self.rewards: dict[str, Any] = {}  # the environment's, by its label

    def begin(self) -> Steps[None]:
        if self.kind:
            make = self.kind.make  # there, so that it is closed even if this is given up
            yield from self._needed("making it", lambda: setattr(self, "environment", make()))
            ours = (
                (OPENS_REASONING, "environment") if self.rules.toolbox.picks else (OPENS_REASONING,)
            )
            row = {name: cell for name, cell in self.row.columns.items() if name not in ours}
            row = copy.deepcopy(row | {"prompt": self.messages})
            reset = _with_what_it_takes(self.environment.reset, row)
            self.observation = text = self._said("reset", (yield from self._needed("reset", reset)))
            if text:
                last = self.messages[-1]
                last |= {"plain_from": len(last["content"]), "content": last["content"] + text}
        self.opening = self._rendered(self.rules.format.opening, self.messages, self.tools)
        if len(self.opening) >= self.rules.most_tokens:
            raise UserError(
                f"environment: with the text from reset, {self.row.origin} has "
                f"{len(self.opening):,} tokens, and the limit is {self.rules.most_tokens:,}."
            )

    def play(self, left: int) -> Steps[None]:
        """Within that many tokens."""
        rules, settings = self.rules, self.rules.settings
        context, added = self.opening, None
        while True:
            number = self.number * TURN_NUMBERS + self.counts["turns"]
            reply = yield Ask(context, min(left, rules.most_tokens - len(context)), number, added)
            ids = reply.ids.tolist()
            turn = rules.format.read(ids, context, self.tools, self.counts["turns"])
            self.parts.append(reply)
            self.messages.append(turn.message)
            rules.watch(_bare(turn.message))
            self.counts.update(turns=1, spent=len(ids))
            is_last = self.counts["turns"] == settings.max_turns
            self.finished = reply.finished
            if not reply.finished or (is_last and turn.faults):
                break
            answers = yield from (self._results(turn) if turn.faults else self._users_turn(turn))
            if not answers or is_last:
                break
            for answer in answers:
                rules.watch(_bare(answer))
            whole = self.messages + answers
            added, is_new = self._rendered(rules.format.after, whole, len(answers), self.tools, ids)
            context = added if is_new else context + ids + added
            cost = sum(self.template.count(a["content"]) for a in answers) if is_new else len(added)
            left -= len(ids) + cost
            if left < 1 or len(context) >= rules.most_tokens:
                self.finished = False
                break
            self.restarts += [len(self.parts)] * is_new
            self.parts.append(added)
            self.messages, added = whole, None if is_new else added
            self.counts.update(spent=cost)
        if self.kind and self.kind.has_reward:
            yield from self._own_reward(self.kind.label)

    def _own_reward(self, label: str) -> Steps[None]:
        is_damaged = self.worker.has_given_up  # a call may still hold its lock or its connection
        try:
            self.rewards[label] = yield from self._needed("get_reward", self.environment.get_reward)
        except UserError as error:
            if not is_damaged:
                raise
            self.rules.broken.setdefault("get_reward", f"{error} {AFTER_A_TIMEOUT}")

    def close(self) -> Steps[None]:
        try:
            if self.kind:
                yield from self._needed("close", lambda: getattr(self.environment, "close", bool)())
        finally:
            self.worker.end()

    def completion(self, shared: int) -> Completion:
        """After the `shared` tokens of the prompt that all of its group have."""
        parts = [self.opening[shared:], *self.parts]
        turns = [part for part in parts if isinstance(part, Completion)]
        runs = [part.ids if isinstance(part, Completion) else np.array(part, int) for part in parts]
        trained = np.repeat([isinstance(part, Completion) for part in parts], list(map(len, runs)))
        logprobs = np.concatenate([turn["sampler_logprobs"] for turn in turns])
        ids, entropy = np.concatenate(runs), sum(turn["entropy"] for turn in turns)
        whole = sampled(ids.astype(np.int32), self.finished, entropy, logprobs, trained)
        whole.restarts = tuple(sum(map(len, runs[: part + 1])) for part in self.restarts)
        messages = list(map(_bare, self.messages))
        whole["opening"], whole.messages = messages[: self.given], messages[self.given :]
        whole.text = messages[-1]["content"]
        whole.columns |= {
            name: self.counts[name] for name in ("turns", "spent", "calls", "failures")
        }
        whole.columns |= {"waited": self.waited, "observation": self.observation}
        return whole

    def _results(self, turn: Turn) -> Steps[list[Message]]:
        """Plain tools run side by side. The environment's run in order, as they share its state."""
        functions, timeout = self.rules.toolbox.functions, self.rules.settings.tool_timeout
        asked = [call["function"] for call in turn.message["tool_calls"]]
        ready = [fault or self._bound(**own) for fault, own in zip(turn.faults, asked, strict=True)]
        started: dict[int, Call] = {}
        for index, function in enumerate(ready):
            if callable(function) and asked[index]["name"] in functions:
                started[index] = (worker := Worker(timeout, self.rules.device)).start(function)
                worker.end()
        messages = []
        for index, (call, function) in enumerate(
            zip(turn.message["tool_calls"], ready, strict=True)
        ):
            name, fault, text = asked[index]["name"], function, ""
            if callable(function):
                running = started.get(index) or self.worker.start(function)
                text, fault = yield from self._outcome(name, running)
            self.counts.update(calls=1, failures=bool(fault))
            content = self._cut(str({"error": fault}) if fault else text)
            messages.append(
                {"role": "tool", "name": name, "tool_call_id": call["id"], "content": content}
            )
        return messages

    def _bound(self, name: str, arguments: dict[str, Any]) -> Callable[[], Any] | str:
        """The call, or what is wrong with it."""
        known = list(map(name_in, self.tools or ()))
        if name not in known:
            return f"There is no tool {name}. The tools are: {', '.join(known)}."
        function = self.rules.toolbox.functions.get(name) or getattr(self.environment, name)
        try:
            inspect.signature(function).bind(**arguments)
        except TypeError as error:
            return f"The arguments do not fit {name}: {error}."
        return partial(function, **copy.deepcopy(arguments))

    def _outcome(self, name: str, call: Call) -> Steps[tuple[str, str]]:
        """Its result, or else its failure."""
        try:
            text = _as_text((yield from self._waited_for(call)), "None")
        except Exception as error:
            if not self.rules.returns[name]:
                self.rules.raised.setdefault(name, []).append(error)
            if isinstance(error, TimedOutError):
                return "", f"{name} gave no result within {self.worker.timeout:g} s."
            return "", redacted(str(error), {}) or type(error).__name__
        self.rules.returns[name] += 1
        return text, ""

    def _users_turn(self, turn: Turn) -> Steps[list[Message]]:
        """`step` reads the model's text, so its failure is as a tool's: the run goes on."""
        if not (self.kind and self.kind.talks):
            return []
        call = self.worker.start(partial(self.environment.step, _bare(turn.message)))
        try:
            said = yield from self._waited_for(call)
        except Exception as error:
            self.counts.update(failures=1)
            cause = self._cause(error)
            self.rules.broken.setdefault("step", f"{self._failure('step', cause)} {STEP_FAILED}")
            return []
        if said is None:
            return []
        return [{"role": "user", "content": self._cut(self._said("step", said)), "is_plain": True}]

    def _said(self, what: str, value: Any) -> str:
        """Gymnasium's tuples and whole messages would reach the model as Python writes them."""
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(value, tuple | bool) or (isinstance(first, dict) and "role" in first):
            cause = f"it returned {value!r:.60}, but should return the user's text alone, or None"
            raise UserError(self._failure(what, redacted(cause, {})))
        return _as_text(value)

    def _needed(self, what: str, function: Callable[[], Any]) -> Steps[Any]:
        """Of the environment's own, whose failure no model could mend."""
        try:
            return (yield from self._waited_for(self.worker.start(function)))
        except Exception as error:
            raise UserError(self._failure(what, self._cause(error))) from None

    def _failure(self, what: str, cause: str) -> str:
        return f"environment: {what} failed on {self.row.origin}: {cause}."

    def _cause(self, error: Exception) -> str:
        if isinstance(error, TimedOutError):
            return f"it took over rollout.tool_timeout, which is {self.worker.timeout:g} s"
        return redacted(plugins.failure(error), {})

    def _waited_for(self, call: Call) -> Steps[Any]:
        started = time.monotonic()
        yield call
        ended = call.future.result()[2] if call.future.done() else call.deadline
        self.waited += max(0.0, ended - started)
        return call.result()

    def _cut(self, text: str) -> str:
        limit, tokenizer = self.rules.settings.max_tool_tokens, self.template.tokenizer
        start = text[: limit * LONGEST_TOKEN].encode(errors="replace").decode()
        ids = tokenizer.encode(start, add_special_tokens=False, verbose=False)
        if len(ids) <= limit and len(start) == len(text):
            return start
        return f"{tokenizer.decode(ids[:limit])} [cut]"

    def _rendered(self, render: Callable[..., T], *conversation: Any) -> T:
        try:
            return render(*conversation, self.template)
        except BadRow as problem:
            raise UserError(f"In an episode of {self.row.origin}, {problem}.") from None


def _bare(message: Message) -> Message:
    """A copy, without our own marks."""
    return copy.deepcopy({key: message[key] for key in OF_A_MESSAGE if key in message})


def _with_what_it_takes(function: Callable[..., Any], given: dict[str, Any]) -> Callable[[], Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return partial(function, **{k: v for k, v in given.items() if takes_all or k in parameters})


def _as_text(value: Any, of_none: str = "") -> str:
    """As TRL shows it. A list of text parts is their text."""
    is_parts = isinstance(value, list) and value and all(isinstance(part, dict) for part in value)
    if is_parts and all(part.get("type") == "text" for part in value):
        return "".join(str(part.get("text")) for part in value)
    return of_none if value is None else str(value)
