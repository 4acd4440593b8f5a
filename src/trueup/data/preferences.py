"""Rows that rank or label replies: pairs, ranked lists, and replies marked good or bad."""

import os
from dataclasses import replace
from typing import Any

from trueup.config import Config
from trueup.config.data import Data
from trueup.data.columns import column_hint
from trueup.data.messages import as_messages, read_content
from trueup.data.rows import Columns, earlier_turns, ranked_output, read_prompt, read_row
from trueup.data.values import BadRow, from_json
from trueup.records import Content, Row

LABELS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


def read_preferences(
    origin: str, record: Columns, ours: Columns, config: Config, has_template: bool
) -> list[Row]:
    """One row; for KTO, a pair makes two."""
    is_kto, settings = config.method == "kto", config.data
    if is_kto and "label" in ours:
        row = read_row(origin, record, ours, settings, has_template, is_rl=False)
        return [_labelled(row, ours["label"])]

    prompt, replies = _prompt_and_replies(ours, record, settings, "label" if is_kto else "chosen")
    if earlier := earlier_turns(ours, settings):
        prompt = earlier + as_messages(prompt, "user")
    shared = {name: ours[name] for name in ("system", "tools", "reasoning") if name in ours}
    settings = settings.model_copy(update={"tags": {}})  # the messages have been read
    sides = (shared | {"prompt": prompt, "completion": reply} for reply in replies)
    best, *others = (read_row(origin, record, s, settings, has_template, False) for s in sides)
    if not is_kto:
        return [replace(best, worse_replies=[other.reply or "" for other in others])]
    if len(others) > 1:
        raise BadRow("KTO takes pairs or labelled replies, not a ranked list")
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


def _prompt_and_replies(
    ours: Columns, record: Columns, settings: Data, wanted: str
) -> tuple[Content, list[Content]]:
    if "chosen" in ours and "rejected" in ours:
        replies = [read_content(ours[name], name, settings.tags) for name in ("chosen", "rejected")]
    elif len(ranked := _ranked(ours)) > 1:
        replies = [read_content(reply, "a ranked reply", settings.tags) for reply in ranked]
    else:
        raise BadRow(
            "it needs chosen and rejected, or a ranked list of two or more, or in KTO a label. "
            + column_hint(record, wanted)
        )
    conversations = [reply for reply in replies if isinstance(reply, list)]
    if any(messages and messages[0]["role"] != "assistant" for messages in conversations):
        return _split_conversations([as_messages(reply, "assistant") for reply in replies])
    if ours.keys() & {"messages", "prompt", "input"}:
        if conversations:
            replies = [as_messages(reply, "assistant") for reply in replies]
        return read_prompt(ours, settings), replies
    if conversations:
        raise BadRow(f"there is no prompt. {column_hint(record, 'prompt')}")
    texts = [str(reply) for reply in replies]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (by character is what is wanted)
    prompt = common[: max(0, common.rfind(" "))]  # whole words; a space belongs to the next one
    if not prompt.strip():
        raise BadRow(f"the replies have no common beginning. {column_hint(record, 'prompt')}")
    return prompt, [text[len(prompt) :] for text in texts]


def _ranked(ours: Columns) -> list[Any]:
    ranked = from_json(ours.get("ranked"), "ranked")
    return ranked if isinstance(ranked, list) else ranked_output(ours)


def _split_conversations(conversations: list[list[Any]]) -> tuple[Content, list[Content]]:
    shared = 0
    while all(len(c) > shared + 1 and c[shared] == conversations[0][shared] for c in conversations):
        shared += 1
    if not shared or any(c[shared]["role"] != "assistant" for c in conversations):
        raise BadRow("the conversations should be the same up to a turn of the assistant")
    return conversations[0][:shared], [messages[shared:] for messages in conversations]
