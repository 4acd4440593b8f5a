"""The sections of the settings. docs/settings.md says what each setting does."""

import codecs
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    # YAML reads `name: 2024` as a number, and Python callers pass paths.
    return str(value) if isinstance(value, os.PathLike) or type(value) in (int, float) else value


def _switch(value: Any) -> Any:
    return {True: {}, False: None}[value] if isinstance(value, bool) else value


Auto = Literal["auto"]
Text = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
OneOrMany = BeforeValidator(_as_list)
Switch = BeforeValidator(_switch)  # `true` stands for a section with its defaults
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Column = Literal[
    "messages", "prompt", "completion", "text", "system", "tools", "answer",
    "chosen", "rejected", "ranked", "label",
]  # fmt: skip


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: Any, info: ValidationInfo) -> Any:
        kind = str(cls.model_fields[str(info.field_name)].annotation)
        return (
            str(value) if isinstance(value, bool) and re.search(r"\b(int|float)\b", kind) else value
        )


class Lora(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[list[Text], OneOrMany, Field(min_length=1)] = ["all-linear"]

    @field_validator("targets")
    @classmethod
    def _split_commas(cls, targets: list[str]) -> list[str]:
        return sorted({name.strip() for target in targets for name in target.split(",")})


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


class Train(Section):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    batch_size: PositiveInt = 16
    tokens_per_pack: Auto | PositiveInt = "auto"
    activation_checkpointing: Auto | bool = "auto"
    optimizer: Literal["adamw", "sgd"] = "adamw"
    betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    lr: NonNegativeFloat | None = None
    min_lr: NonNegativeFloat = 0.0
    schedule: Literal["constant", "linear", "cosine"] | None = None
    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: Share | None = None
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    normalize: Literal["token", "sample", "constant"] = "token"

    @model_validator(mode="after")
    def _one_of_each_pair(self) -> "Train":
        for first, second in (("steps", "epochs"), ("warmup_steps", "warmup_ratio")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise ValueError(
                    f"train.{first} and train.{second} are both set; set one of them to null"
                )
        return self


class Rollout(Section):
    samples: PositiveInt | None = None  # 8; in PPO 1
    max_new_tokens: PositiveInt = 512
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    stop: Annotated[list[Text], OneOrMany] = []
    kv_memory_gb: Auto | PositiveFloat = "auto"


class Reward(Section):
    name: Text | Callable[..., Any] | None = None
    model: Text | None = None
    weight: float = 1.0
    args: dict[str, Any] = {}
    label: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) or callable(value) else value

    @model_validator(mode="after")
    def _names_one_thing(self) -> "Reward":
        if (self.name is None) == (self.model is None):
            raise ValueError("each needs either a name or a model")
        return self


class Eval(Section):
    every: PositiveInt | None = None
    samples: PositiveInt = 1
    temperature: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _samples_differ(self) -> "Eval":
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 needs eval.temperature above 0")
        return self


class Best(Section):
    metric: Text
    mode: Literal["min", "max"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, value: Any) -> Any:
        return {"metric": value} if isinstance(value, str) else value

    @property
    def lowest(self) -> bool:
        return self.mode == "min" if self.mode else self.metric.endswith("loss")


class Checkpoint(Section):
    every: PositiveInt | None = 100
    keep: PositiveInt = 2
    best: Best | None = None


class Parallel(Section):
    processes: PositiveInt | None = None
    backend: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    launcher: Literal["local", "ray"] = "local"
    sequence: PositiveInt = 1
    deepspeed: Literal[1, 2, 3] | dict[str, Any] | Text | None = None  # a stage, or its JSON
    offload: bool = False

    @property
    def named_backend(self) -> str:
        """`backend`, or the one that the other settings leave no doubt about."""
        if self.backend != "auto":
            return self.backend
        return "deepspeed" if self.deepspeed else "fsdp" if self.offload else "auto"


class RopeScaling(Section):
    rope_type: Literal["linear", "yarn", "llama3"]
    factor: Annotated[float, Field(ge=1)]
    original_max_position_embeddings: PositiveInt | None = None
    rope_theta: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _older_name(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {"rope_type" if key == "type" else key: item for key, item in value.items()}


class Wandb(Section):
    project: Text = "trueup"
    name: Text | None = None
    entity: Text | None = None
    dir: Text | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


class Log(Section):
    wandb: Annotated[Wandb | None, Switch] = None
    tensorboard: bool = False
    rollouts: Literal["all"] | NonNegativeInt = "all"
