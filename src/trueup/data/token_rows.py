"""Rows that are already tokens: `input_ids`, and `labels` with -100 where nothing is trained."""

from dataclasses import dataclass, field
from typing import Any

from trueup.config.data import Data
from trueup.data.values import BadRow, from_json
from trueup.records import Row

UNTRAINED = -100
TRAINING_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass
class TokenRow(Row):
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    has_text: bool = False


def read_tokens(origin: str, record: dict[str, Any], ours: dict[str, Any], settings: Data) -> Row:
    if settings.system or settings.prompt_template:
        raise BadRow("it is already tokens, so data.system and data.prompt_template cannot apply")
    ids = _integers(ours["input_ids"], "input_ids")
    labels = _integers(ours.get("labels", ids), "labels", len(ids))
    masks = {
        name: _integers(record[name], name, len(ids))
        for name in ("attention_mask", *TRAINING_MASKS)
        if record.get(name) is not None
    }
    attended = masks.get("attention_mask", [1] * len(ids))
    if not {*attended} <= {0, 1}:
        raise BadRow("its attention_mask numbers several packed samples. Give each a row")
    kept = [index for index in range(len(ids)) if attended[index]]  # without the padding
    for index in kept:
        if ids[index] < 0:
            raise BadRow(f"input_ids[{index}] is {ids[index]}, which is not a token")
        if labels[index] not in (UNTRAINED, ids[index]):
            raise BadRow(
                f"labels[{index}] is {labels[index]}, but input_ids[{index}] is {ids[index]}. "
                f"A label is the token itself, not shifted, or {UNTRAINED}"
            )
    # Nothing comes before the first token to predict it.
    trained = [
        i != kept[0] and labels[i] != UNTRAINED and all(mask[i] for mask in masks.values())
        for i in kept
    ]
    ids, has_text = [ids[i] for i in kept], bool(ours.keys() & {"messages", "prompt", "text"})
    return TokenRow(
        origin, "", None, columns=dict(record), ids=ids, trained=trained, has_text=has_text
    )


def _integers(value: Any, name: str, length: int | None = None) -> list[int]:
    value = value.tolist() if hasattr(value, "tolist") else from_json(value, name)
    if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
        raise BadRow(f"{name} should be a list of whole numbers, not {value!r:.40}")
    if length not in (None, len(value)):
        raise BadRow(f"{name} has {len(value)} numbers, but input_ids has {length}")
    return value
