"""The whole tree of settings, and the rules that span its sections."""

from functools import reduce
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from trueup.config import sections as s
from trueup.config.messages import explain
from trueup.errors import UserError

RL_SETTINGS = ("rollout", "rewards", "eval.samples", "eval.temperature", "log.rollouts")
DEFAULT_LR = {"sft": (2e-5, 2e-4), "grpo": (1e-6, 1e-5)}  # in full, under LoRA


class Config(s.Section):
    """Every setting of a job. A mistake raises `UserError`."""

    method: Literal["sft", "grpo"]
    model: s.Text
    revision: s.Text | None = None
    output: s.Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    context_length: PositiveInt | None = None
    lora: Annotated[s.Lora | None, s.Switch] = None
    data: s.Data = s.Data()
    train: s.Train = s.Train()
    rollout: s.Rollout = s.Rollout()
    rewards: Annotated[list[s.Reward], s.OneOrMany] = []
    grpo: s.Grpo = s.Grpo()
    eval: s.Eval = s.Eval()
    checkpoint: s.Checkpoint = s.Checkpoint()
    log: s.Log = s.Log()

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise UserError(explain(error, Config)) from None
        problems = [
            f"{name} has no effect {reason}. Remove it."
            for name, reason in self.idle_settings().items()
            if self._differs_from_default(name)
        ]
        if self.is_rl and not self.rewards:
            problems.append(f"method {self.method} needs rewards, such as rewards=[math].")
        if not self.is_rl and self.train.normalize == "constant":
            problems.append("train.normalize: constant is for RL. Use token or sample.")
        if problems:
            raise UserError("\n".join(problems))

    @property
    def is_rl(self) -> bool:
        return self.method == "grpo"

    @property
    def lr(self) -> float:
        default = DEFAULT_LR[self.method][self.lora is not None]
        return default if self.train.lr is None else self.train.lr

    @property
    def schedule(self) -> str:
        return self.train.schedule or ("constant" if self.is_rl else "cosine")

    def require(self, *names: str) -> None:
        """For the settings that one command needs and another does not."""
        if missing := [name for name in names if not reduce(getattr, name.split("."), self)]:
            raise UserError("\n".join(f"{name} is required." for name in missing))

    def idle_settings(self) -> dict[str, str]:
        """The settings that would do nothing in this job, each with the reason."""
        idle = {}
        if not self.data.eval:
            idle["eval"] = "without data.eval"
        if not self.is_rl:
            idle |= dict.fromkeys((*RL_SETTINGS, "grpo"), f"with method {self.method}")
        if self.train.optimizer == "sgd":
            idle["train.betas"] = "with train.optimizer sgd"
        if self.schedule == "constant":
            idle["train.min_lr"] = "with a constant train.schedule"
        if self.checkpoint.every is None:
            idle["checkpoint.keep"] = "when checkpoint.every is null"
        if self.is_rl and self.grpo.updates == 1:
            idle["grpo.clip"] = "with one update a rollout (grpo.updates), where the ratio is 1"
        return idle

    def replace(self, changes: dict[str, Any]) -> "Config":
        """A copy with some settings, named with dots, changed. For values that trueup works out."""
        config = self
        for name, value in changes.items():
            section, _, key = name.rpartition(".")
            if section:
                key, value = section, getattr(config, section).model_copy(update={key: value})
            config = config.model_copy(update={key: value})
        return config

    def as_plain(self) -> dict[str, Any]:
        """The settings that take effect, as plain values that `Config(**...)` accepts."""
        plain = self.model_dump(mode="json", exclude={"rewards"})
        plain["rewards"] = [
            reward.model_dump(mode="json", exclude={"name"}, fallback=_describe)
            | {"name": _describe(reward.name)}
            for reward in self.rewards
        ]
        for source in plain["data"]["train"] + plain["data"]["eval"]:
            source["path"] = source["path"] or "<rows given in Python>"
        for name in self.idle_settings():
            section, _, key = name.rpartition(".")
            (plain.get(section, {}) if section else plain).pop(key, None)
        return plain

    def _differs_from_default(self, name: str) -> bool:
        path = name.split(".")
        default = reduce(getattr, path[1:], Config.model_fields[path[0]].default)
        return bool(reduce(getattr, path, self) != default)


def _describe(value: Any) -> str:
    if isinstance(value, str):
        return value
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
