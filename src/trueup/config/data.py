"""The `data` section."""

import codecs
import os
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    field_validator,
    model_validator,
)

from trueup.config.fields import Auto, Section, Text

Column = Literal[
    "messages", "prompt", "completion", "text", "system", "tools", "answer",
    "chosen", "rejected", "ranked", "label",
]  # fmt: skip


class Source(Section):
    """A file, folder or hub dataset; or, from Python, the rows themselves."""

    path: Text | None = None
    subset: Text | None = None
    split: Text | None = None
    limit: PositiveInt | None = None
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None  # of an evaluation set
    rows: Any = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return {"path": value}
        if isinstance(value, dict):
            return value
        return {"rows": value} if hasattr(value, "__iter__") else value

    @model_validator(mode="after")
    def _names_something(self) -> "Source":
        if self.path is None and self.rows is None:
            raise ValueError("needs a path")
        return self


def _as_sources(value: Any) -> Any:
    if isinstance(value, dict) and not value.keys() & Source.model_fields.keys():  # named sets
        sets = ((name, source) for name in value for source in _as_sources(value[name]))
        return [Source._shorthand(source) | {"name": name} for name, source in sets]  # type: ignore[operator]
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    is_row = [
        isinstance(item, dict) and not ("path" in item and _no_row_keys(item)) for item in value
    ]
    return [{"rows": value}] if value and all(is_row) else value


def _no_row_keys(item: dict[str, Any]) -> bool:
    return not item.keys() & {"messages", "prompt", "question", "problem", "text"}


Sources = Annotated[list[Source], BeforeValidator(_as_sources)]


class Data(Section):
    train: Sources = []
    eval: Sources = []
    columns: dict[Column, Text] = {}
    system: Text | None = None
    prompt_template: Text | None = None
    chat: Auto | bool = "auto"
    encoding: str = "utf-8-sig"
    max_length: Annotated[int, Field(ge=2)] | None = None
    overlong: Literal["error", "drop", "truncate"] = "error"
    shuffle: bool = True

    @field_validator("train")
    @classmethod
    def _unnamed(cls, sources: list[Source]) -> list[Source]:
        if any(source.name for source in sources):
            raise ValueError("takes a path, or a list of them; only evaluation sets have names")
        return sources

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            name = codecs.lookup(encoding).name
            "a".encode(encoding)  # some codecs, such as hex, are not for text
        except LookupError:
            raise ValueError("is not an encoding, such as utf-8, utf-16 or gbk") from None
        return "utf-8-sig" if name == "utf-8" else encoding
