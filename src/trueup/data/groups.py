"""Turns a record into groups of tokens, and shortens those that are too long if the user asks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trueup.batch.records import Completion, Content, Group, Row, as_ids, common_prefix
from trueup.config import Config
from trueup.data.columns import holds_a_table, our_columns, refuse_a_shown_answer
from trueup.data.formats.text import GOES_ON
from trueup.data.messages import as_messages, ends_with_prefill, joined
from trueup.data.preferences import read_preferences
from trueup.data.rows import TokenRow, read_row, read_tokens
from trueup.data.store import Summary
from trueup.data.template import Template
from trueup.data.values import BadRow, texts_in
from trueup.errors import UserError, warn
from trueup.methods import FOR_REPLIES

OPENS_REASONING = "opens_reasoning"  # the one column that comes from the tokens
SAMPLED_CHARACTERS = 2**16  # at least; a shorter text is tokenised whole


def read_rows(origin: str, record: Any, config: Config, has_template: bool) -> list[Row]:
    try:
        rows = _read_rows(origin, record, config, has_template)
        for row in rows:
            row.record = record
        return rows
    except BadRow:
        if not holds_a_table(record):
            raise
    raise BadRow(
        "it seems to hold a whole table, not one row. Save the rows as a list of objects, "
        'or an object on each line; in pandas, with orient="records"'
    )


def _read_rows(origin: str, record: Any, config: Config, has_template: bool) -> list[Row]:
    ours = our_columns(record, config.data)
    if "input_ids" in ours and config.rows == "replies":
        return read_tokens(origin, record, ours, config.data)
    if "input_ids" in ours and not ours.keys() & {"messages", "prompt", "chosen", "ranked"}:
        raise BadRow(
            f"it is already tokens, which {FOR_REPLIES} can train on, but not {config.method}"
        )
    if not config.is_rl:
        refuse_a_shown_answer(record, config.data, ("chosen", "completion"))
    elif config.has_rewards:
        refuse_a_shown_answer(record, config.data, ("answer", "completion"))
    if config.rows in ("rankings", "labelled"):
        return read_preferences(origin, record, ours, config, has_template)
    has_prompt = ours.keys() & {"messages", "prompt", "input"} or config.data.prompt_template
    if config.environment and config.is_rl and not has_prompt:  # its `reset` gives the text
        ours["prompt"] = [{"role": "user", "content": ""}]
    row = read_row(origin, record, ours, config.data, has_template, config.is_rl)
    return [_before_last_reply(row) if config.is_rl else row]


def _before_last_reply(row: Row) -> Row:
    """The model writes a conversation's last turn."""
    if not (isinstance(row.prompt, list) and isinstance(row.reply, list)):
        return row
    messages = row.prompt + row.reply
    ends_with_reply = bool(row.reply) and messages[-1]["role"] == "assistant"
    return replace(row, prompt=messages[:-1] if ends_with_reply else messages)


def _question_of(group: Group, template: Template) -> Group:
    """The group's prompt, for the model to answer. Of ranked replies, the best is the answer."""
    if not group.completions:
        return group
    row = group.row
    try:
        if not row.prompt:
            raise BadRow("it is plain text or tokens, with no prompt for the model to answer")
        is_known = row.answer is not None or row.is_good is False
        columns = row.columns | ({"answer": row.answer} if is_known else {})
        row = replace(_before_last_reply(row), columns=columns)
        asked = prompt_group(row, template.for_row(row))
        return replace(asked, prompt=template.with_images(asked.prompt, row.prompt))
    except BadRow as problem:
        raise UserError(f"data.eval: {row.origin}: {problem}.") from None


def questions_of(groups: Iterable[Group], template: Template) -> Iterator[tuple[int, Group]]:
    """Each with its place. A pair that is read as two labelled rows is asked once."""
    earlier = None
    for place, group in enumerate(groups):
        if group.row.is_good is not False or group.row.record != earlier:
            yield place, _question_of(group, template)
        earlier = group.row.record if group.row.is_good else None


def render_row(row: Row, template: Template, config: Config) -> Callable[[], Group]:
    """Returns the call that tokenises it."""
    if row.text_prompt and row.text_prompt != row.prompt and template.is_rendered(row.text_prompt):
        raise BadRow("its prompt is in a chat format already, so no system prompt can be added")
    if row.tools and is_plain(row, template):
        raise BadRow("it has tools, which only a chat template can show")
    if config.has_episodes and config.is_rl and is_plain(row, template):
        raise BadRow("its prompt is in a chat format already, and an episode needs its messages")
    if row.images and is_plain(row, template):
        raise BadRow("it has an image, which only a chat template can show")
    template = template.for_row(row)
    if config.is_rl or config.needs("scores"):
        return partial(prompt_group if config.is_rl else _scored_group, row, template)
    replies = [row.reply, *(row.worse_replies if config.rows != "replies" else ())]
    return partial(
        _trained_group, row, [_rendered(row, reply, template) for reply in replies], config
    )


def images_of(row: Row, template: Template) -> list[tuple[int, int]]:
    processor = template.processor
    return processor.images_of(row.prompt, row.reply) if processor and row.images else []


def is_plain(row: Row, template: Template) -> bool:
    """Whether its text is tokenised as it stands, and not put into the chat template."""
    if isinstance(row.prompt, list) or isinstance(row.reply, list):
        return False
    return row.is_plain or template.takes_as_it_is(row.prompt)


def prompt_group(row: Row, template: Template) -> Group:
    if is_plain(row, template):
        ids = template.plain_prompt(str(row.prompt))
    else:
        ids = template.chat_prompt(as_messages(row.prompt, "user"), row.tools)
    if not ids:
        raise BadRow("the model's tokenizer makes no token of its prompt")
    if template.opens_reasoning(ids) or _has_begun_to_reason(row.prompt):
        row.columns[OPENS_REASONING] = True
    return Group(as_ids(ids), [], row)


def _has_begun_to_reason(prompt: Content) -> bool:
    if isinstance(prompt, str):  # its instructions may name the tag too, but not to start a line
        begun = prompt.rstrip().rpartition("\n")[2].removeprefix("Assistant:")
    else:
        begun = prompt[-1]["content"] if ends_with_prefill(prompt) else ""
    return begun.lstrip().startswith("<think>") and "</think>" not in begun


def _scored_group(row: Row, template: Template) -> Group:
    replies = [row.reply, *row.worse_replies]
    if row.is_plain and is_plain(row, template):
        return scored_group(row, [template.whole("", f"{row.prompt}{reply}") for reply in replies])
    for reply in () if is_plain(row, template) else replies:
        template.renderer.refuse_a_changed_reply(joined(row.prompt, reply)[0], row.tools)
    return scored_group(row, [template.whole(row.prompt, reply, row.tools) for reply in replies])


def scored_group(row: Row | None, sequences: list[list[int]]) -> Group:
    shared = common_prefix([as_ids(ids[:-1]) for ids in sequences])
    return Group(
        shared, [Completion(as_ids(ids[len(shared) :]), scored=True) for ids in sequences], row
    )


def _rendered(
    row: Row, reply: Content | None, template: Template
) -> Callable[[], list[Completion]]:
    if isinstance(row, TokenRow):
        if (top := max(row.ids, default=0)) >= (size := template.vocabulary_size):
            raise BadRow(f"input_ids has {top}, but the model's tokenizer has {size:,} tokens")
        return lambda: [Completion(as_ids(row.ids), np.array(row.trained))]
    if is_plain(row, template):
        return lambda: [
            template.plain_sequence(str(row.prompt), str(reply), GOES_ON not in row.columns)
        ]
    return partial(
        template.chat_sequences, template.render_chat(*joined(row.prompt, reply), row.tools)
    )


def _trained_group(
    row: Row, replies: list[Callable[[], list[Completion]]], config: Config
) -> Group:
    sequences = []
    for own in (tokenise() for tokenise in replies):
        if not own or not all(len(sequence.targets) for sequence in own):
            raise BadRow("it has no token to train on")
        if own[1:] and config.rows != "replies":
            raise BadRow("a reply has several turns, which this chat template cannot show at once")
        sequences += own
    shared = common_prefix([sequence.ids[: sequence.targets[0]] for sequence in sequences])
    return Group(shared, [sequence.cut(len(shared), None) for sequence in sequences], row)


def length_of(group: Group, config: Config) -> int:
    """Its longest sequence. In RL that counts the longest reply that may be sampled."""
    if config.is_rl:
        return len(group.prompt) + config.rollout.max_new_tokens
    return len(group.prompt) + max(len(completion.ids) for completion in group.completions)


def hopeless_length(row: Row, limit: int, count: Callable[[str], int], config: Config) -> int:
    """An estimate, where the start of one text is far over the limit by itself; else 0."""
    replies = [] if config.is_rl else [row.reply, row.worse_replies]
    text, size = max(texts_in([row.prompt, replies]), key=len, default=""), SAMPLED_CHARACTERS
    while config.data.overlong != "truncate" and 2 * (size := max(size, 8 * limit)) < len(text):
        if (tokens := count(text[:size])) > 1.5 * limit:
            return tokens * len(text) // size
        size *= 4
    return 0


def resolve_max_length(config: Config, context_length: int) -> int:
    limit = config.data.max_length or context_length
    if limit > context_length:
        raise UserError(
            f"data.max_length is {limit}, but the model declares {context_length} positions. "
            f"Lower it, or set context_length={limit}."
        )
    if config.is_rl and config.rollout.max_new_tokens >= limit:
        raise UserError(
            f"rollout.max_new_tokens is {config.rollout.max_new_tokens}, which leaves no room for "
            f"a prompt in the {limit} tokens of data.max_length."
        )
    return limit


def shorten(group: Group, limit: int, config: Config) -> Group | None:
    """What is kept of a group that is over the limit."""
    if config.data.overlong != "truncate":
        return None
    if config.is_rl:  # a prompt keeps its end, which asks for the reply
        return replace(group, prompt=group.prompt[config.rollout.max_new_tokens - limit :])
    room = max(0, limit - len(group.prompt))
    cut = [completion.cut(0, room) for completion in group.completions]
    kept = [completion for completion in cut if len(completion.ids) and len(completion.targets)]
    before, after = ({c.ids.tobytes() for c in some} for some in (group.completions, kept))
    lost_a_side = config.rows != "replies" and (len(kept) < len(cut) or len(after) < len(before))
    return replace(group, completions=kept) if kept and not lost_a_side else None


def report_overlong(rows: Summary, setting: str, config: Config, context_length: int) -> None:
    if not rows.overlong:
        return
    limit, total = resolve_max_length(config, context_length), rows.kept + rows.dropped
    counted = " with rollout.max_new_tokens" if config.is_rl else ""
    finding = f"{setting}: {rows.overlong} of {total} rows are over {limit} tokens{counted}"
    if config.data.overlong == "error":
        limiter = "data.max_length" if rows.most_overlong <= context_length else "context_length"
        raise UserError(
            f"{finding}, the limit of data.max_length. The longest has about {rows.most_overlong} "
            f"({rows.most_overlong_origin}). "
            f"Set data.overlong to drop or truncate, or raise {limiter}."
        )

    outcome = "were dropped" if config.data.overlong == "drop" else "were truncated"
    if config.data.overlong == "truncate" and rows.dropped:
        equal = ", or only equal replies," if config.rows == "rankings" else ""
        outcome += f"; {rows.dropped} of them had no target left{equal} and were dropped"
    if not rows.kept:
        raise UserError(f"{finding} and {outcome}. That leaves nothing: raise data.max_length.")
    warn(f"{finding} and {outcome}.")
