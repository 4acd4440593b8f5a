"""Tokens from the model's own chat template. Each trained turn sees what inference would send."""

import re
import tempfile
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from trueup.data.digests import digest_of_file
from trueup.data.messages import as_messages
from trueup.data.rendering import GREETING, MARK, Renderer, Tools
from trueup.data.values import BadRow
from trueup.records import Completion, Content, Message


class Template:
    def __init__(self, tokenizer: Any, stop_ids: set[int], use_chat: bool) -> None:
        self.tokenizer = tokenizer
        self.is_chat = use_chat and bool(tokenizer.chat_template)
        self.renderer = Renderer(tokenizer, self.is_chat)
        self.end_of_turn: int | None = tokenizer.eos_token_id
        if self.end_of_turn is None:
            self.end_of_turn = min(stop_ids, default=None)
        if self.is_chat and (closer := self._token_after_a_reply()) is not None:
            self.end_of_turn = closer
        self.stop_ids = stop_ids | ({self.end_of_turn} if self.end_of_turn is not None else set())

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Plain values that change whenever the tokens of some row would."""
        self._encode("")  # the first use turns off any padding and truncation that was saved
        with tempfile.TemporaryDirectory() as folder:  # saving is what every kind of tokenizer has
            self.tokenizer.save_pretrained(folder)
            files = {f.name: digest_of_file(f) for f in Path(folder).rglob("*") if f.is_file()}
        is_dated = self.is_chat and "strftime_now" in str(self.tokenizer.chat_template)
        return {
            "tokenizer": files,
            "chat": self.is_chat and self.tokenizer.chat_template,
            "date": is_dated and date.today().isoformat(),
            "stops": [self.end_of_turn, sorted(self.stop_ids)],
        }

    @cached_property
    def vocabulary_size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def special_tokens_in(self, texts: list[str]) -> list[str]:
        tokens, pattern = self._special_tokens
        ids = {i for text in texts if tokens and pattern.search(text) for i in self._encode(text)}
        found = (tokens[i] for i in sorted(ids & tokens.keys()))
        return [token for token in found if any(token in text for text in texts)]  # not <unk>

    @cached_property
    def _special_tokens(self) -> tuple[dict[int, str], re.Pattern[str]]:
        """With the markers of turns, which some tokenizers do not call special."""
        tokens = {
            i: token.content
            for i, token in self.tokenizer.added_tokens_decoder.items()
            if (token.special or token.content.startswith(("<|", "<\uff5c")))
            and token.content not in ("<think>", "</think>")
        }
        return tokens, re.compile("|".join(map(re.escape, tokens.values())))

    def chat_prompt(self, messages: list[Message], tools: Tools) -> list[int]:
        self.renderer.refuse_what_is_lost(messages, tools)
        return self._encode(self.renderer.render(messages, tools, ask_for_reply=True))

    def opens_reasoning(self, prompt: list[int]) -> bool:
        return bool(self.tokenizer.decode(prompt[-12:]).rstrip().endswith("<think>"))

    def chat_sequences(self, messages: list[Message], first: int, tools: Tools) -> list[Completion]:
        """The conversation, training assistant turns from `first` on.

        That is one sequence, unless the template rewrites earlier turns as it goes.
        """
        self.renderer.refuse_what_is_lost(messages, tools)
        sequences: list[tuple[list[int], list[bool]]] = []
        for turn in range(first, len(messages)):
            if messages[turn]["role"] != "assistant" or messages[turn].get("weight") == 0:
                continue
            context, reply = self._turn(messages[: turn + 1], tools)
            trained: list[bool] = []
            if sequences and context[: len(sequences[-1][0])] == sequences[-1][0]:
                _, trained = sequences.pop()
            trained += [False] * (len(context) - len(trained)) + [True] * len(reply)
            sequences.append((context + reply, trained))
        return [Completion(ids, trained) for ids, trained in sequences]

    def whole(self, prompt: Content, reply: Content | None, tools: Tools = None) -> list[int]:
        """A finished exchange, as the user of a stock classifier would encode it."""
        if isinstance(prompt, str) and isinstance(reply, str) and not (prompt and self.is_chat):
            return list(self.tokenizer.encode(prompt + reply, verbose=False))
        messages = as_messages(prompt, "user") + as_messages(reply, "assistant")
        self.renderer.refuse_what_is_lost(messages, tools)
        return self._encode(self.renderer.render(messages, tools, ask_for_reply=False))

    def plain_prompt(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        bare = self._encode(text)
        if ids[-1:] != bare[-1:]:
            ids = ids[:-1]  # this tokenizer closes every text
        return bare if bare[:1] == [self.tokenizer.bos_token_id] else ids  # never two BOS

    def count(self, text: str) -> int:
        return len(self.plain_prompt(text))

    def plain_sequence(self, prompt: str, reply: str, ends: bool = True) -> Completion:
        """With no prompt, every token that has one before it is trained."""
        whole = self.plain_prompt(prompt + reply)
        context = self.plain_prompt(prompt) if prompt else whole[:1]
        if whole[: len(context)] != context:
            whole = context + self._encode(reply)
        eos = self.tokenizer.eos_token_id
        if ends and eos is not None and whole[-1:] != [eos]:
            whole.append(eos)
        return Completion(whole, [index >= len(context) for index in range(len(whole))])

    def _turn(self, messages: list[Message], tools: Tools) -> tuple[list[int], list[int]]:
        """The ids that inference would send before the last message, and the ids of that reply."""
        before, written = self.renderer.turn(messages, tools)
        context, whole = self._encode(before), self._encode(before + written)
        merged = whole[: len(context)] != context  # a token spans the boundary
        reply = self._encode(written) if merged else whole[len(context) :]
        return context, self._through_end_of_turn(reply)

    def _through_end_of_turn(self, reply: list[int]) -> list[int]:
        """Drops what the template puts between turns, such as a newline."""
        tail = range(max(0, len(reply) - 4), len(reply))
        ends = [i for i in tail if reply[i] == self.end_of_turn]
        ends = ends or [i for i in tail if reply[i] in self.stop_ids]
        if ends:
            return reply[: ends[-1] + 1]
        return reply if self.end_of_turn is None else [*reply, self.end_of_turn]

    def _token_after_a_reply(self) -> int | None:
        """Where a template closes no turn, as GLM's, the next turn's first token does it."""
        user, reply = GREETING, {"role": "assistant", "content": MARK}
        added = self.tokenizer.added_tokens_decoder
        for messages in ([user, reply], [user, reply, user]):
            try:
                rest = self.renderer.render(messages, None, ask_for_reply=False).partition(MARK)[2]
            except BadRow:
                continue
            for token in self._encode(rest):
                if self.tokenizer.decode([token]).strip():
                    if token in added:
                        return token
                    break
        return None

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
