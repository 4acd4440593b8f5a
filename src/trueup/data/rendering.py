"""Text from a chat template, and refusals of what it would leave out without a word."""

import copy
import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from trueup.data.messages import with_reasoning
from trueup.data.values import BadRow, as_text
from trueup.errors import first_line
from trueup.records import Message

Tools = list[dict[str, Any]] | None
MARK = "\u2e2eMARK\u2e2e"
GREETING = {"role": "user", "content": "Hi"}
INSTRUCTING = ("system", "developer")


class UnrenderedRow(BadRow):
    pass


class Renderer:
    def __init__(self, tokenizer: Any, is_chat: bool) -> None:
        self.tokenizer, self.is_chat = tokenizer, is_chat

    def render(self, messages: list[Message], tools: Tools, ask_for_reply: bool) -> str:
        if not self.is_chat:
            raise BadRow(
                "it is a conversation, but the model has no chat template. Set chat_template"
            )
        if not messages:
            raise BadRow("the conversation starts with the assistant, so there is no prompt")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=ask_for_reply, tokenize=False
            )
        except Exception as error:  # a template is a program, and may fail in any way
            if isinstance(error, TypeError) and (pasted := _pasted(messages)) != messages:
                return self.render(pasted, tools, ask_for_reply)
            raise UnrenderedRow(f"the chat template refuses it: {first_line(error)}") from None
        return as_text(text, "the conversation")

    def turn(self, messages: list[Message], tools: Tools) -> tuple[str, str]:
        """What inference would send before the last message, and what the model should write."""
        *earlier, last = messages
        before = self.render(earlier, tools, ask_for_reply=True)
        after = self.render(messages, tools, ask_for_reply=False)
        # Where the template moves earlier text about, the reply is written as a first one is.
        reply = after[len(before) :] if after.startswith(before) else self._as_first_reply(last)
        content, reasoning = last["content"], last.get("reasoning_content", "").strip()
        if reply and reasoning in reply and ("</think>" in reply or "</think>" not in content):
            return before, reply

        is_opened = before.rstrip().endswith("<think>")  # by the prompt, for the model
        if reasoning and not is_opened:
            raise BadRow(
                "the chat template has no place for reasoning_content. "
                "Move it into the content, inside <think> and </think>"
            )
        if "tool_calls" in last:
            raise BadRow("the chat template cannot show a tool call after its own prompt")
        if not is_opened:
            return before, content
        if reasoning or "</think>" not in content:
            content = with_reasoning(reasoning, content)
        return before, content.lstrip().removeprefix("<think>").lstrip()

    def refuse_what_is_lost(self, messages: list[Message], tools: Tools) -> None:
        for index, message in enumerate(messages):
            if message["role"] in INSTRUCTING and message["content"].strip():
                is_usual = index == 0 and message["role"] == "system"
                if not (self._shows_system if is_usual else self._shows(messages, index)):
                    place = " at that point" if index else ""
                    lost = f"a {message['role']} message{place}"
                    raise BadRow(f"the chat template has no place for {lost}")

        no_calls = [{k: v for k, v in m.items() if k != "tool_calls"} for m in messages]
        no_results = [m | {"content": MARK} if m["role"] == "tool" else m for m in messages]
        no_words = [
            m | {"content": MARK} if "tool_calls" in m and m["content"].strip() else m
            for m in messages
        ]
        for part, without in {
            "tool calls": (no_calls, tools),
            "tool results": (no_results, tools),
            "the list of tools": (messages, None),
            "text beside tool calls": (no_words, tools),
        }.items():
            if without != (messages, tools):
                whole = self._render_with_tools(messages, tools)
                with suppress(UnrenderedRow):  # then the template does read that part
                    if self.render(*without, ask_for_reply=False) == whole:
                        raise BadRow(f"the chat template has no place for {part}")

    def _render_with_tools(self, messages: list[Message], tools: Tools) -> str:
        """A template's own words, such as that roles must alternate, may not name the cause."""
        try:
            return self.render(messages, tools, ask_for_reply=False)
        except UnrenderedRow as error:
            talk = [m for m in messages if m["role"] != "tool" and "tool_calls" not in m]
            self.render(talk, tools, ask_for_reply=False)
            words = str(error).partition(": ")[2]
            raise BadRow(f"the chat template refuses its tool calls or results: {words}") from None

    @cached_property
    def closes_reasoning(self) -> bool:
        """Whether its prompt tells the model not to reason."""
        with suppress(BadRow):
            return self.render([GREETING], None, ask_for_reply=True).rstrip().endswith("</think>")
        return False

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows([{"role": "system"}, GREETING], 0)

    def _shows(self, messages: list[Message], index: int) -> bool:
        marked = [*messages[:index], messages[index] | {"content": MARK}, GREETING]
        with suppress(UnrenderedRow):
            return MARK in self.render(marked, None, ask_for_reply=True)
        with suppress(UnrenderedRow):
            self.render([*messages[:index], GREETING], None, ask_for_reply=True)
            return False  # it fails only with that message
        return True  # the row itself will get the template's own words

    def _as_first_reply(self, message: Message) -> str | None:
        with suppress(UnrenderedRow):
            before = self.render([GREETING], None, ask_for_reply=True)
            after = self.render([GREETING, message], None, ask_for_reply=False)
            return after[len(before) :] if after.startswith(before) else None
        return None


def _pasted(messages: list[Message]) -> list[Message]:
    """For templates, as DeepSeek's, that paste a call's arguments in without encoding them."""
    messages = copy.deepcopy(messages)
    for function in (call["function"] for m in messages for call in m.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages
