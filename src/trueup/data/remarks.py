"""What is worth a warning in a row that can be trained. The rows of each remark are counted."""

from collections.abc import Iterator
from typing import Any

from trueup.config import Config
from trueup.config.data import Data
from trueup.data.columns import NAMES
from trueup.data.template import Template
from trueup.data.token_rows import TokenRow
from trueup.data.values import fold_keys
from trueup.records import Message, Row

MEDIA = ("image", "images", "video", "videos", "audio", "audios")


def remarks_on(row: Row, template: Template, config: Config) -> Iterator[str]:
    replies = [] if config.is_rl else [*_texts([row.reply, row.worse_replies])]
    for token in template.special_tokens_in([*_texts([row.prompt, row.tools]), *replies]):
        yield f"the text spells {token}, which is read as that special token"
    messages = [m for part in (row.prompt, row.reply) if isinstance(part, list) for m in part]
    if any(m["role"] in ("user", "assistant") and _is_empty(m) for m in messages):
        yield "a turn is empty"
    if config.method == "sft" and row.worse_replies:
        yield "the output is a ranked list, of which only the first is trained"
    elif row.reply in row.worse_replies:
        yield "the chosen reply is also a rejected one"
    cells = fold_keys(row.columns)
    labels = [str(cells.get(name)).strip().lower() for name in NAMES["label"]]
    if config.method == "sft" and "false" in labels:
        yield "the label is false, but sft trains every reply; kto reads labels"
    for name in MEDIA:
        if isinstance(cell := cells.get(name), str | list | dict) and cell:
            yield f"the column {name} is left out, as only text is trained"
    for name in _unseen_inputs(row, config.data):
        yield (
            f"the column {name} is not shown to the model. Set data.columns.input={name} to put it "
            "after the prompt, or data.columns.input=null to leave it out"
        )
    if isinstance(row, TokenRow) and row.has_text:
        yield "input_ids is trained and not the text; data.columns.input_ids=null trains the text"
    if template.renderer.closes_reasoning and any("</think>" in reply for reply in replies):
        yield "a reply reasons, though the chat template's prompt has closed the reasoning"


def _unseen_inputs(row: Row, settings: Data) -> Iterator[str]:
    """Only Alpaca's layout says where such a column goes, but elsewhere it may be as needed."""
    if "input" in settings.columns or not row.prompt:
        return
    cells, named = fold_keys(row.columns), {str(name).lower() for name in settings.columns.values()}
    # Of an instruction and a question, say, only the first is taken for the prompt.
    is_chosen = settings.columns.keys() & {"prompt", "messages"} or settings.prompt_template
    for name in NAMES["input"] + (() if is_chosen else NAMES["prompt"]):
        if name in named or not isinstance(cell := cells.get(name), str):
            continue
        if not any(cell.strip() in text for text in _texts([row.prompt, row.reply])):
            yield name


def _is_empty(message: Message) -> bool:
    return not (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
