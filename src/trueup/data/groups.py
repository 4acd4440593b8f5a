"""Turns a data setting into groups: prompts for RL, and else prompts with their replies."""

from dataclasses import replace

from trueup.config import Config
from trueup.config.sections import Source
from trueup.data.lengths import fit_lengths
from trueup.data.preferences import read_preferences
from trueup.data.rows import BadRow, as_messages, check_prompt_template, read_row
from trueup.data.sources import read_records
from trueup.data.template import Template
from trueup.errors import UserError
from trueup.records import Completion, Content, Group, Row, common_prefix

BAD_ROWS_SHOWN = 5


def load_groups(
    sources: list[Source], setting: str, template: Template, config: Config, context_length: int
) -> list[Group]:
    check_prompt_template(config.data)
    if config.data.chat is True and not template.is_chat:
        raise UserError("data.chat is true, but the model has no chat template.")
    by_preference = {"reward": _scored_group, "dpo": _ranked_group, "kto": _ranked_group}
    encode = _prompt_group if config.is_rl else by_preference.get(config.method, _supervised_group)
    groups, problems = [], []
    for source in sources:
        empty = True
        for origin, record in read_records(source, setting, config.data.encoding):
            empty = False
            try:
                if config.method in by_preference:
                    rows = read_preferences(origin, record, config, template.is_chat)
                else:
                    rows = [read_row(origin, record, config.data, template.is_chat, config.is_rl)]
                groups += [encode(row, template) for row in rows]
            except BadRow as problem:
                problems.append(f"{origin}: {str(problem).rstrip('.')}.")
        if empty:
            raise UserError(f"{setting}: {source.path or 'the list'} has no rows.")
    if len(problems) > BAD_ROWS_SHOWN:
        problems[BAD_ROWS_SHOWN:] = [f"{setting} has {len(problems)} bad rows in all."]
    if problems:
        raise UserError("\n".join(problems))
    return fit_lengths(groups, setting, config, context_length) if sources else []


def _prompt_group(row: Row, template: Template) -> Group:
    if isinstance(row.prompt, list) and isinstance(row.reply, list):
        # The model writes a conversation's last turn.
        messages = row.prompt + row.reply
        ends_with_reply = bool(row.reply) and messages[-1]["role"] == "assistant"
        row = replace(row, prompt=messages[:-1] if ends_with_reply else messages)
    if isinstance(row.prompt, str) and not template.is_chat:
        ids = template.plain_prompt(row.prompt)
    else:
        ids = template.chat_prompt(as_messages(row.prompt, "user"), row.tools)
    if template.opens_reasoning(ids):
        row.columns["opens_reasoning"] = True
    return Group(ids, [], row)


def _supervised_group(row: Row, template: Template) -> Group:
    return _share_prompt(_trained_sequences(row, row.reply, template), row)


def _ranked_group(row: Row, template: Template) -> Group:
    replies = [row.reply, *row.worse_replies]
    return _share_prompt([_one_sequence(row, reply, template) for reply in replies], row)


def _scored_group(row: Row, template: Template) -> Group:
    replies = [row.reply, *row.worse_replies]
    return scored_group(row, [template.whole(row.prompt, reply, row.tools) for reply in replies])


def scored_group(row: Row | None, sequences: list[list[int]]) -> Group:
    shared = common_prefix([ids[:-1] for ids in sequences])
    return Group(shared, [Completion(ids[len(shared) :], scored=True) for ids in sequences], row)


def _trained_sequences(row: Row, reply: Content | None, template: Template) -> list[Completion]:
    prompt = row.prompt
    if isinstance(prompt, str) and isinstance(reply, str) and not (prompt and template.is_chat):
        sequences = [template.plain_sequence(prompt, reply)]
    else:
        opening = as_messages(prompt, "user")
        messages = opening + as_messages(reply, "assistant")
        sequences = template.chat_sequences(messages, len(opening), row.tools)
    if not sequences or not all(sequence.targets for sequence in sequences):
        raise BadRow("it has no token to train on")
    return sequences


def _one_sequence(row: Row, reply: Content | None, template: Template) -> Completion:
    sequence, *more = _trained_sequences(row, reply, template)
    if more:
        raise BadRow("a reply has several turns, which this chat template cannot show at once")
    return sequence


def _share_prompt(sequences: list[Completion], row: Row) -> Group:
    shared = common_prefix([sequence.ids[: sequence.targets[0]] for sequence in sequences])
    cut = len(shared)
    rests = [Completion(s.ids[cut:], s.trained and s.trained[cut:]) for s in sequences]
    return Group(shared, rests, row)
