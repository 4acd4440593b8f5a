"""DPO and its relatives: raise the better reply's likelihood over the worse one's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from trueup.fields import Place, Section
from trueup.methods.base import Loss, Method, Outputs
from trueup.methods.objectives import logsigmoid, mean_over_pairs

if TYPE_CHECKING:
    from trueup.batch.packing import Pack


class Dpo(Method):
    class Settings(Section):
        loss: Literal["sigmoid", "hinge", "ipo", "simpo", "orpo"] = "sigmoid"
        """Which [term](methods/dpo.md#loss) is minimised."""
        beta: PositiveFloat = 0.1
        """Higher stays nearer the reference. `simpo` works on means, and wants about 2."""
        gamma: NonNegativeFloat = 0.5
        """`simpo`: the margin to reach."""
        odds_weight: PositiveFloat = 0.1
        """`orpo`: its lambda."""
        reference: Place | None = None
        """Another model as the reference, named as `model` is. By default the start of the run."""
        sft_weight: NonNegativeFloat | None = None
        """Adds this times the better reply's mean loss a token, which keeps that reply likely."""

    settings: Settings
    rows = "rankings"
    loss_settings = ("beta", "gamma", "odds_weight", "sft_weight")

    @property
    def outputs(self) -> tuple[str, ...]:
        is_alone = self.settings.loss in ("simpo", "orpo")
        return ("logprobs",) if is_alone else ("logprobs", "ref_logprobs")

    def idle_settings(self) -> dict[str, str]:
        loss = self.settings.loss
        used = {"simpo": {"beta", "gamma"}, "orpo": {"odds_weight"}}.get(loss, {"beta"})
        used |= {"orpo": set(), "simpo": {"sft_weight"}}.get(loss, {"reference", "sft_weight"})
        unused = Dpo.Settings.model_fields.keys() - used - {"loss"}
        return dict.fromkeys(sorted(unused), f"with dpo.loss {loss}")

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        settings, (better, worse) = self.settings, pack.pairs
        logprobs = outputs.logprobs - getattr(outputs, "ref_logprobs", 0)
        means = pack.mean_by_completion(logprobs)
        if settings.loss == "orpo":
            log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()  # p = 1 has no odds
            odds_term = settings.odds_weight * logsigmoid(log_odds[better] - log_odds[worse])
            return Loss(
                *mean_over_pairs(pack, -means[better] - odds_term, means[better] - means[worse])
            )
        values = means if settings.loss in ("ipo", "simpo") else pack.sum_by_completion(logprobs)
        gaps = values[better] - values[worse]
        margins = settings.beta * gaps
        terms = {
            "sigmoid": -logsigmoid(margins),
            "hinge": (1 - margins).relu(),
            "ipo": (gaps - 1 / (2 * settings.beta)) ** 2,
            "simpo": -logsigmoid(margins - settings.gamma),
        }[settings.loss]
        if settings.sft_weight:
            terms = terms - settings.sft_weight * pack.mean_by_completion(outputs.logprobs)[better]
        return Loss(*mean_over_pairs(pack, terms, margins))
