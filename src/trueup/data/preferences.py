"""Rows that rank or label replies: pairs, ranked lists, and replies marked good or bad."""

import os
from dataclasses import replace
from typing import Any

from trueup.config import Config
from trueup.data.rows import BadRow, as_messages, column_hint, our_columns, read_content, read_row
from trueup.records import Content, Row

LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def read_preferences(origin: str, record: Any, config: Config, has_template: bool) -> list[Row]:
    """One row; for KTO, a pair makes two."""
    is_kto = config.method == "kto"
    ours = our_columns(record, config.data) if isinstance(record, dict) else None
    if ours is None or (is_kto and "label" in ours):
        row = read_row(origin, record, config.data, has_template, is_rl=False)
        return [_labelled(row, (ours or {})["label"])]

    prompt, replies = _prompt_and_replies(ours, record, "label" if is_kto else "chosen")
    settings = config.data.model_copy(update={"columns": {"prompt": "prompt"}})
    shared = record | {name: ours.get(name) for name in ("system", "tools")}
    best, *others = (
        read_row(
            origin, shared | {"prompt": prompt, "completion": r}, settings, has_template, False
        )
        for r in replies
    )
    if not is_kto:
        return [replace(best, worse_replies=[other.reply or "" for other in others])]
    if len(others) > 1:
        raise BadRow("KTO takes pairs or labelled replies, not a ranked list")
    return [replace(best, is_good=True), replace(others[0], is_good=False)]


def _labelled(row: Row, label: Any) -> Row:
    is_good = LABELS.get(str(label).strip().lower())
    if is_good is None:
        raise BadRow(f"its label is {label!r:.40}; it should be true or false")
    if isinstance(row.prompt, list) and isinstance(row.reply, list):  # it is the last turn's
        row = replace(row, prompt=row.prompt + row.reply[:-1], reply=row.reply[-1:])
    return replace(row, is_good=is_good)


def _prompt_and_replies(
    ours: dict[str, Any], record: dict[str, Any], wanted: str
) -> tuple[Content, list[Content]]:
    if "chosen" in ours and "rejected" in ours:
        replies = [read_content(ours[name], name) for name in ("chosen", "rejected")]
    elif isinstance(ours.get("ranked"), list) and len(ours["ranked"]) > 1:
        replies = [read_content(reply, "a ranked reply") for reply in ours["ranked"]]
    else:
        raise BadRow(
            "it needs chosen and rejected, or a ranked list of two or more, or in KTO a label. "
            + column_hint(record, wanted)
        )
    given = ours.get("messages", ours.get("prompt"))
    conversations = [reply for reply in replies if isinstance(reply, list)]
    if any(messages and messages[0]["role"] != "assistant" for messages in conversations):
        return _split_conversations([as_messages(reply, "assistant") for reply in replies])
    if given is not None:
        if conversations:
            replies = [as_messages(reply, "assistant") for reply in replies]
        return read_content(given, "prompt"), replies
    if conversations:
        raise BadRow(f"there is no prompt. {column_hint(record, 'prompt')}")
    texts = [str(reply) for reply in replies]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (by character is what is wanted)
    prompt = common[: max(0, common.rfind(" "))]  # whole words; a space belongs to the next one
    if not prompt.strip():
        raise BadRow(f"the replies have no common beginning. {column_hint(record, 'prompt')}")
    return prompt, [text[len(prompt) :] for text in texts]


def _split_conversations(conversations: list[list[Any]]) -> tuple[Content, list[Content]]:
    shared = 0
    while all(len(c) > shared + 1 and c[shared] == conversations[0][shared] for c in conversations):
        shared += 1
    if not shared or any(c[shared]["role"] != "assistant" for c in conversations):
        raise BadRow("the conversations should be the same up to a turn of the assistant")
    return conversations[0][:shared], [messages[shared:] for messages in conversations]
