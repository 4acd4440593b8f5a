"""KTO: raise good replies above, and push bad ones below, the policy's drift from the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat

from trueup.batch.records import Group, completions_of
from trueup.fields import Section
from trueup.methods.base import Loss, Method, Outputs, Step
from trueup.methods.objectives import is_right

if TYPE_CHECKING:
    from trueup.batch.packing import Pack


class Kto(Method):
    class Settings(Section):
        beta: PositiveFloat = 0.1
        """Higher stays nearer the reference."""
        good_weight: PositiveFloat = 1.0
        """Of good replies. Where one kind is rarer, raise its weight until both weigh about the
        same."""
        bad_weight: PositiveFloat = 1.0
        """Of bad replies."""

    settings: Settings
    rows = "labelled"
    loss_settings = ("beta",)
    outputs = ("logprobs", "ref_logprobs")

    def annotate(self, groups: list[Group], step: Step) -> None:
        step.metrics["kto/kl"] = drift = _drift(groups, step) if len(groups) > 1 else 0.0
        counts = Counter(group.row.is_good for group in groups)
        for group in groups:
            (reply,), is_good = group.completions, group.row.is_good
            reply["sign"], reply["drift"] = 1 if is_good else -1, drift
            reply["alike"], reply["rows"] = counts[is_good], len(groups)

    def updates(self, groups: list[Group], step: Step) -> Iterator[list[Group]]:
        for reply in completions_of(groups):
            weight = self.settings.good_weight if reply["sign"] > 0 else self.settings.bad_weight
            reply.weight = weight / len(groups)
        yield groups

    def loss(self, outputs: Outputs, pack: Pack) -> Loss:
        sign, drift, alike, rows = map(pack.of_completions, ("sign", "drift", "alike", "rows"))
        ratios = pack.sum_by_completion(outputs.logprobs - outputs.ref_logprobs)
        margins = sign * self.settings.beta * (ratios - drift)
        metrics = {"accuracy": is_right(margins) / rows, "margin": margins / alike}
        return Loss((pack.completion_weight * (1 - margins.sigmoid())).sum(), metrics)


def _drift(groups: list[Group], step: Step) -> float:
    """On each prompt with the next record's reply, which training has no reason to favour."""
    limit = step.config.data.max_length or 0
    shifted = zip(groups, groups[1:] + groups[:1], strict=True)
    mixed = [Group(a.prompt, [b.completions[0].cut(0, limit - len(a.prompt))]) for a, b in shifted]
    now, before = (np.concatenate(step.logprobs(mixed, reference=r)) for r in (False, True))
    return max(0.0, float((now - before).sum(dtype=float)) / len(groups))
