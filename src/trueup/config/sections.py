"""The sections of the settings. docs/settings.md says what each setting does."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trueup.config.fields import Auto, BelowOne, OneOrMany, Section, Share, Switch, Text


class Lora(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: Annotated[list[Text], OneOrMany, Field(min_length=1)] = ["all-linear"]

    @field_validator("targets")
    @classmethod
    def _split_commas(cls, targets: list[str]) -> list[str]:
        return sorted({name.strip() for target in targets for name in target.split(",")})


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
    balance_loss: NonNegativeFloat = 0.0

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
