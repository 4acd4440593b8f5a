"""The section of each method. Its page under docs/methods says what each setting does."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from trueup.config.fields import Auto, Section, Share

ONE_UPDATE = "with one update a rollout, where the ratio is 1"
GRPO_PRESETS: dict[str, dict[str, Any]] = {
    "original": {"train.normalize": "sample", "grpo.kl": 0.04},
    "dr_grpo": {"train.normalize": "constant", "grpo.advantage": "mean"},
    "dapo": {
        "grpo.clip_high": 0.28,
        "grpo.min_valid": 1.0,
        "grpo.mask_unfinished": True,
        "grpo.length_penalty_span": 0.2,
    },
    "gspo": {
        "train.normalize": "sample",
        "grpo.loss": "sequence",
        "grpo.clip": 3e-4,
        "grpo.clip_high": 4e-4,
    },
    "cispo": {"grpo.loss": "cispo"},
    "rloo": {"grpo.advantage": "leave_one_out"},
}


class MethodSection(Section):
    def idle_settings(self) -> dict[str, str]:
        """Its settings that would do nothing beside its others, each with the reason."""
        return {}


class Dpo(MethodSection):
    loss: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
    beta: PositiveFloat = 0.1
    gamma: NonNegativeFloat = 0.5
    odds_weight: PositiveFloat = 0.1

    @property
    def needs_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")

    def idle_settings(self) -> dict[str, str]:
        used = {"simpo": {"beta", "gamma"}, "orpo": {"odds_weight"}}.get(self.loss, {"beta"})
        idle = sorted({"beta", "gamma", "odds_weight"} - used)
        return dict.fromkeys(idle, f"with dpo.loss {self.loss}")


class Kto(MethodSection):
    beta: PositiveFloat = 0.1
    good_weight: PositiveFloat = 1.0
    bad_weight: PositiveFloat = 1.0


class Updates(MethodSection):
    epochs: PositiveInt = 1
    minibatches: PositiveInt = 1
    clip: PositiveFloat = 0.2

    @property
    def updates(self) -> int:
        return self.epochs * self.minibatches


class Ppo(Updates):
    critic: Auto | Literal["head", "separate"] = "auto"
    gamma: Share = 1.0
    gae_lambda: Share = 0.95
    value_clip: PositiveFloat = 0.2
    value_weight: PositiveFloat = 0.1
    kl: NonNegativeFloat = 0.05
    kl_target: PositiveFloat | None = None
    kl_horizon: PositiveInt = 10_000
    whiten_rewards: bool = False
    unfinished_penalty: NonNegativeFloat = 0.0

    def idle_settings(self) -> dict[str, str]:
        idle = dict.fromkeys(("clip", "value_clip") if self.updates == 1 else (), ONE_UPDATE)
        if self.kl_target is None:
            idle["kl_horizon"] = "without ppo.kl_target"
        if self.kl == 0:
            idle["kl_target"] = "when ppo.kl starts at 0"
        return idle


class Refill(MethodSection):
    min_valid: Share = 0.0
    max_rounds: PositiveInt = 20

    def idle_settings(self) -> dict[str, str]:
        return {} if self.min_valid else {"max_rounds": "when min_valid is 0"}


class Grpo(Updates, Refill):
    preset: Literal["original", "dr_grpo", "dapo", "gspo", "cispo", "rloo"] | None = None
    advantage: Literal["std", "mean", "leave_one_out"] = "std"
    loss: Literal["token", "sequence", "cispo"] = "token"
    clip_high: PositiveFloat | None = None  # as `clip`
    max_ratio: PositiveFloat = 5.0
    kl: NonNegativeFloat = 0.0
    mask_unfinished: bool = False
    length_penalty_span: Share = 0.0

    def idle_settings(self) -> dict[str, str]:
        unused = ("clip", "clip_high") if self.loss == "cispo" else ("max_ratio",)
        idle = super().idle_settings() | dict.fromkeys(unused, f"with grpo.loss {self.loss}")
        if self.updates == 1:
            idle |= dict.fromkeys(("clip", "clip_high", "max_ratio"), ONE_UPDATE)
        return idle


class Gpg(Refill):
    min_valid: Share = 0.5
