"""Rows that rank or label replies: pairs, ranked lists, and replies marked good or bad."""

import os
from dataclasses import replace
from typing import Any

from trueup.batch.records import Content, Message, Row
from trueup.config import Config
from trueup.config.data import Data
from trueup.data.columns import column_hint, column_keys, placeholders
from trueup.data.messages import as_messages, is_data, read_reply, read_transcript
from trueup.data.rows import (
    Columns,
    after_history,
    best_first,
    earlier_turns,
    is_finished,
    ranked_output,
    read_prompt,
    read_row,
)
from trueup.data.values import LABELS, BadRow, from_json

OF_EVERY_SIDE = ("system", "tools", "reasoning", "documents", "chat_template_kwargs")


def read_preferences(
    origin: str, record: Columns, ours: Columns, config: Config, has_template: bool
) -> list[Row]:
    """One row; where replies are labelled, a pair makes two."""
    wants_labels, settings = config.rows == "labelled", config.data
    keys = column_keys(record, settings)
    is_a_reply = keys.get("answer") == keys.get("completion") and "chosen" not in ours
    answer = None if is_a_reply else ours.get("answer")
    if wants_labels and "label" in ours:
        row = read_row(origin, record, ours, settings, has_template, is_rl=False)
        return [_labelled(replace(row, answer=answer), ours["label"])]

    replies = _replies(ours, record, settings, "label" if wants_labels else "chosen")
    prompt, replies, is_plain = _with_prompt(replies, ours, record, settings, has_template)
    if earlier := earlier_turns(ours, settings):
        prompt = after_history(earlier, as_messages(prompt, "user"))
    shared = {name: ours[name] for name in OF_EVERY_SIDE if name in ours}
    settings = settings.model_copy(update={"tags": {}})  # the messages have been read
    sides = (shared | {"prompt": prompt, "completion": reply} for reply in replies)
    rows = (
        read_row(origin, record, s, settings, has_template and not is_plain, False) for s in sides
    )
    best, *others = (replace(row, is_plain=is_plain, answer=answer) for row in rows)
    if not wants_labels:
        return [replace(best, worse_replies=[other.reply or "" for other in others])]
    if len(others) > 1:
        raise BadRow(f"{config.method} takes pairs or labelled replies, not a ranked list")
    return [replace(best, is_good=True), replace(others[0], is_good=False)]


def _labelled(row: Row, label: Any) -> Row:
    is_good = LABELS.get(str(label).strip().lower())
    if is_good is None:
        raise BadRow(f"its label is {label!r:.40}; it should be true or false")
    if row.worse_replies:
        raise BadRow("a label is for one reply, but its output is a list")
    if isinstance(row.prompt, list) and isinstance(row.reply, list):  # it is the last turn's
        row = replace(row, prompt=row.prompt + row.reply[:-1], reply=row.reply[-1:])
    return replace(row, is_good=is_good)


def _replies(ours: Columns, record: Columns, settings: Data, wanted: str) -> list[Content]:
    """The best first. Each may be a whole conversation."""

    def read(name: str) -> Content:
        if ranked_output({"completion": ours[name]}):
            raise BadRow(
                f"{name} is a list of texts. Give each pair a row; or, if the model should write "
                "that list, give it as JSON text"
            )
        return read_reply(ours[name], name, settings.tags)

    if "chosen" in ours and "rejected" in ours:
        return [read("chosen"), read("rejected")]
    if len(ranked := _ranked(ours)) > 1:
        if isinstance(ranked[0], dict) and is_data(ranked[0], settings.tags):
            raise BadRow(
                f"its ranked replies are objects, with {', '.join(map(str, ranked[0])):.200}. "
                "List their texts in one column, and their scores in another"
            )
        return [read_reply(r, "a ranked reply", settings.tags) for r in best_first(ranked, ours)]
    if (
        "rejected" in ours
        and "messages" in ours
        and is_finished(talk := read_prompt(ours, settings))
    ):
        return [talk, read("rejected")]
    if "rejected" in ours and "completion" in ours:
        return [read("completion"), read("rejected")]
    other = "a label" if wanted == "label" else "a ranked list of two or more"
    raise BadRow(f"it needs chosen and rejected, or {other}. {column_hint(record, wanted)}")


def _ranked(ours: Columns) -> list[Any]:
    ranked = from_json(ours.get("ranked"), "ranked")
    return ranked if isinstance(ranked, list) else ranked_output(ours)


def _with_prompt(
    replies: list[Content], ours: Columns, record: Columns, settings: Data, has_template: bool
) -> tuple[Content, list[Content], bool]:
    """The prompt, what follows it, and whether those are two halves of a plain text."""
    is_templated = settings.prompt_template and "prompt" not in placeholders(settings)
    has_prompt = is_templated or ours.keys() & {"messages", "prompt", "input"}
    given = read_prompt(ours, settings) if has_prompt else None
    if has_template and all(isinstance(part, str) for part in (given or "", *replies)):
        transcripts = [read_transcript(f"{given or ''}{reply}") for reply in replies]
        if all(transcripts) and (given is None or str(given).rstrip().endswith("Assistant:")):
            return *_split([talk or [] for talk in transcripts]), False

    whole = [r for r in replies if isinstance(r, list) and r and r[0]["role"] != "assistant"]
    if whole:  # a bare reply beside a conversation stands in for its last turn
        talks = [r if r in whole else whole[0][:-1] + as_messages(r, "assistant") for r in replies]
        prompt, rests = _split([as_messages(talk, "") for talk in talks])
        return _joined_prompts(given, prompt, whole[0]), rests, False
    if any(isinstance(reply, list) for reply in replies):
        if given is None:
            raise BadRow(f"there is no prompt. {column_hint(record, 'prompt')}")
        replies = [as_messages(reply, "assistant") for reply in replies]
    if given is not None:
        if "messages" in ours and is_finished(given):
            if given[-1:] not in [as_messages(reply, "assistant") for reply in replies]:
                raise BadRow(
                    "its conversation ends with a reply that is neither the chosen nor a rejected "
                    "one. If those go on from it, name its column in data.columns.prompt"
                )
            given = given[:-1]
        return given, replies, False

    texts = [str(reply) for reply in replies]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (by character is what is wanted)
    start = common[: max(0, common.rfind(" "))]  # whole words; a space belongs to the next one
    if not start.strip():
        raise BadRow(f"the replies have no common beginning. {column_hint(record, 'prompt')}")
    return start, [text[len(start) :] for text in texts], True


def _split(conversations: list[list[Message]]) -> tuple[list[Message], list[Content]]:
    shared = 0
    while all(len(c) > shared + 1 and c[shared] == conversations[0][shared] for c in conversations):
        shared += 1
    if not shared or any(c[shared]["role"] != "assistant" for c in conversations):
        raise BadRow("the conversations should be the same up to a turn of the assistant")
    return conversations[0][:shared], [messages[shared:] for messages in conversations]


def _joined_prompts(given: Content | None, own: list[Message], whole: list[Message]) -> Content:
    """A prompt column beside whole conversations repeats some of them, or comes before them."""
    turns = [turn for turn in as_messages(given, "user") if turn["content"].strip()]
    said = {(turn["role"], turn["content"].strip()) for turn in whole}
    new = [turn for turn in turns if (turn["role"], turn["content"].strip()) not in said]
    if not new:
        return own
    comes_before = new == turns[: len(new)] and new[-1]["role"] != "user"
    if comes_before and own[0]["role"] == "user":
        return new + own
    raise BadRow(
        "its prompt says something else than its conversations do. To train the conversations "
        "alone, set data.columns.prompt=null, or data.columns.messages=null"
    )
