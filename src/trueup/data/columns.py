"""Finds our columns among a record's own, and fills `data.prompt_template` from them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from trueup.config.data import Data
from trueup.data.messages import spelled_messages
from trueup.data.values import BadRow, as_lines, fold_keys, from_json, is_blank
from trueup.errors import UserError, suggest, warn
from trueup.methods import OTHER_LABELS

# For each of our columns, the names that it is recognised under, in order of preference.
NAMES = {
    "input_ids": ("input_ids",),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "problem", "query"),
    "text": ("text",),
    "input": ("input", "context"),
    "history": ("history",),
    "completion": ("completion", "response", "output", "solution", "answer"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "answer": ("answer", "ground_truth", "solution"),
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected", "rejected_response", "rejected_messages"),
    "ranked": ("ranked", "completions", "responses"),
    "scores": ("scores", "rewards", "ratings"),
    "documents": ("documents",),
    "images": ("images", "image", "image_path", "image_paths", "image_url"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "label": ("label", *OTHER_LABELS),
    "labels": ("labels",),
}
SHAPES = ("input_ids", "messages", "prompt", "text")  # to name one is to rule the others out
# A row may lack these, even if they are named.
OPTIONAL = ("input", "history", "system", "tools", "documents", "chat_template_kwargs", "images")
TEXT_OR_MESSAGES = ("prompt", "completion", "chosen", "rejected")
PLACEHOLDER = re.compile(r"\{(\{\w*\})\}|(?<!\\boxed)\{([^\W\d]\w*)\}")  # {{text}} or {column}


def our_columns(record: Any, settings: Data) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise BadRow(f"a row should be an object with named columns, not {record!r:.40}")
    cells = _cells(record, settings)
    ours = {name: cells[key] for name, key in column_keys(record, settings).items()}
    for name in filter(ours.__contains__, TEXT_OR_MESSAGES):
        ours[name] = spelled_messages(ours[name], name, settings.tags)
    kept_blank = (*TEXT_OR_MESSAGES, "text", "answer", "label")
    return {
        name: value
        for name, value in ours.items()
        if value is not None and (name in kept_blank or not is_blank(value))
    }


def column_keys(record: dict[str, Any], settings: Data) -> dict[str, str]:
    """For each of our columns that the record has, the record's name for it."""
    found = _find(_cells(record, settings), record, settings)
    # Alpaca's input follows its instruction, unless the user's template places it.
    placed = {name.lower() for name in placeholders(settings)}
    if "input" in found and "input" not in settings.columns:
        if found["input"] == "input" and not (found.keys() & SHAPES or "input" in placed):
            found["prompt"] = found.pop("input")
        elif found.get("prompt", "").lower() != "instruction" or found["input"] in placed:
            del found["input"]
    return found


def opened(record: dict[str, Any], settings: Data) -> dict[str, Any]:
    """With the parts of each object that `data.columns` reaches into, in place of that object."""
    for path in (name.split(".") for name in settings.columns.values() if name and "." in name):
        for depth in range(1, len(path)):
            outer = ".".join(path[:depth]).lower()
            key = next((key for key in record if str(key).strip().lower() == outer), None)
            if key and isinstance(inner := from_json(record[key] or {}, outer), dict):
                others = {name: cell for name, cell in record.items() if name != key}
                record = others | {f"{key}.{name}": cell for name, cell in inner.items()}
    return record


def _cells(record: dict[str, Any], settings: Data) -> dict[str, Any]:
    record = record | opened(record, settings)
    return fold_keys(record) | record


def _find(cells: dict[str, Any], record: dict[str, Any], settings: Data) -> dict[str, str]:
    """For each of our columns that is there, its key in `cells`."""
    for name, theirs in settings.columns.items():
        if theirs and name not in OPTIONAL and not cells.keys() & {theirs, theirs.lower()}:
            raise BadRow(
                f"there is no column {theirs}, which data.columns names. "
                f"{suggest(theirs, opened(record, settings))}"
            )
    is_filled = tuple((key, cell is not None) for key, cell in cells.items())
    return dict(_recognised(is_filled, tuple(settings.columns.items())))


@lru_cache
def _recognised(
    keys: tuple[tuple[str, bool], ...], named: tuple[tuple[str, str | None], ...]
) -> dict[str, str]:
    is_filled = dict(keys)
    found = {ours: key if key in is_filled else key.lower() for ours, key in named if key}
    taken = {key.lower() for name, key in found.items() if name not in ("answer", "completion")}
    ruled_out = {*dict(named), *(SHAPES if found.keys() & SHAPES else ())}
    for name, candidates in NAMES.items():
        fitting = [key for key in candidates if is_filled.get(key) and key not in taken]
        if fitting and name not in ruled_out:
            found[name] = fitting[0]
    return {name: key for name, key in found.items() if key in is_filled}


def known_names(settings: Data) -> set[str]:
    """Every column name that means something to this job, in lower case."""
    named = [*filter(None, settings.columns.values()), *placeholders(settings)]
    named += [name.partition(".")[0] for name in named]
    return {name.lower() for names in (named, *NAMES.values()) for name in names}


def check_named_columns(settings: Data, columns: list[str], source: str) -> None:
    """One that no row has is likely misspelt, though some Alpaca files have no input at all."""
    present = {str(column).strip().lower() for column in columns}
    for ours, theirs in settings.columns.items():
        name = (theirs or "").strip().lower()
        if columns and theirs and not present & {name, name.partition(".")[0]}:
            problem = f"{source} has no column {theirs}, which data.columns.{ours} names."
            if ours != "input":
                raise UserError(f"{problem} {suggest(theirs, map(str, columns))}")
            warn(problem)


def holds_a_table(record: Any) -> bool:
    """As in {"data": [rows]}, or where a prompt's cell is the whole column."""
    if not isinstance(record, dict):
        return False
    cells, names = fold_keys(record), {*NAMES["prompt"], *NAMES["messages"]}
    for name, cell in cells.items():
        if isinstance(cell, dict) and name in names and "0" in cell:  # pandas' default
            return True
        first = cell[0] if isinstance(cell, list) and cell else None
        if isinstance(first, dict) and name not in names and fold_keys(first).keys() & names:
            return True
    is_columns = all(isinstance(cell, list) for cell in cells.values())
    prompts = [cells[name] for name in NAMES["prompt"] if name in cells]
    return is_columns and any(cell and isinstance(cell[0], str) for cell in prompts)


def column_hint(record: dict[str, Any], ours: str) -> str:
    return (
        f"Its columns are: {', '.join(map(str, record)):.300}. "
        f"If one of them is the {ours}, name it in data.columns.{ours}"
    )


def placeholders(settings: Data) -> list[str]:
    return [match[2] for match in PLACEHOLDER.finditer(settings.prompt_template or "") if match[2]]


def check_prompt_template(settings: Data) -> None:
    if not settings.prompt_template:
        return
    if not (names := {name.lower(): name for name in placeholders(settings)}):
        raise UserError("data.prompt_template needs {prompt}, or another column's name in braces.")
    for ours in ("answer", "completion"):
        for key in names.keys() & {(settings.columns.get(ours) or ours).lower(), ours}:
            raise UserError(
                f"data.prompt_template would show the model its {ours}, through {{{names[key]}}}. "
                f"For that text itself, write {{{{{names[key]}}}}}."
            )


def refuse_a_shown_answer(record: dict[str, Any], settings: Data, wanted: Iterable[str]) -> None:
    """The first of the `wanted` columns that the record has is what the model should write."""
    if not (names := {name.lower(): name for name in placeholders(settings)}):
        return
    keys = column_keys(record, settings)
    ours = next((name for name in wanted if name in keys), None)
    if ours and (name := names.get(keys[ours].lower())):
        raise BadRow(
            f"data.prompt_template would show the model its answer, through {{{name}}}. If that "
            f"column is not the answer, set data.columns.{ours} to another, or to null"
        )


def fill(template: str, record: dict[str, Any]) -> str:
    cells, values = fold_keys(record) | record, []

    def value(match: re.Match[str]) -> str:
        if (name := match[2]) is None:
            return match[1]
        if (key := name if name in cells else name.lower()) not in cells:
            raise BadRow(
                f"there is no column {name}, which data.prompt_template names. "
                + suggest(name, record)
            )
        values.append(as_lines("" if cells[key] is None else cells[key], name))
        return values[-1]

    filled = PLACEHOLDER.sub(value, template)
    if not "".join(values).strip():
        raise BadRow("the prompt is empty")
    return filled


def filling(prompt: str, record: dict[str, Any], settings: Data) -> str:
    """What a row puts into the template, whatever the template's own words and order."""
    cells = fold_keys(record)
    names = sorted({name.lower() for name in placeholders(settings)} - {"prompt"})
    texts = (as_lines(cells[name], name) for name in names if not is_blank(cells.get(name)))
    own = cells.get(column_keys(record, settings).get("prompt", "").lower())
    return "\n".join([prompt, *(text for text in texts if text != own)])
