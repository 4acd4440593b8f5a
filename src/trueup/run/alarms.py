"""Signs that a run is going wrong, and its last words: whether training helped, and what next."""

import math
import re
import statistics
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trueup.batch.records import Metrics
from trueup.config import Config
from trueup.errors import note, warn
from trueup.methods.online import GroupRelative
from trueup.model.selfcheck import TOLERANCE
from trueup.model.source import ModelSource
from trueup.report import NAME, scores
from trueup.report.history import has_the_same_rows, is_measured_alike, read_tree
from trueup.run.folder import RunFolder

PATIENCE = 3  # steps in a row; one alone may be chance
MOST_CUT_OFF = 0.5
SOLVED = 0.75  # of the way from the run's lowest reward to its highest
LEAST_ENTROPY, LEAST_SHARE_OF_ENTROPY = 0.01, 0.1  # in nats; and of the most that the run has had
NOTICEABLE = 0.05  # of a score's first value
STEPS_AVERAGED = 5


class Alarms:
    def __init__(self, config: Config, patience: int = PATIENCE) -> None:
        self.config, self.patience = config, min(patience, config.train.steps or 1)
        self.streaks: Counter[str] = Counter()
        self.raised: set[str] = set()
        self.most_entropy = 0.0
        self.rewards = math.inf, -math.inf  # the lowest and the highest so far

    def watch(self, metrics: Metrics) -> None:
        if "policy/entropy" not in metrics:
            return
        self.most_entropy = max(self.most_entropy, metrics["policy/entropy"])
        signs = self._signs(metrics)
        if self._is_solved(metrics):  # then equal rewards and certain replies are what was wanted
            signs = {name: signs[name] for name in signs.keys() - {"equal", "entropy"}}
        self.streaks = Counter({name: self.streaks[name] + 1 for name in signs})
        for name, message in signs.items():
            if self.streaks[name] >= self.patience and name not in self.raised:
                self.raised.add(name)
                warn(f"Step {metrics['step']}: {message}")

    def _is_solved(self, metrics: Metrics) -> bool:
        if "reward/mean" not in metrics:
            return False
        lowest = min(self.rewards[0], metrics["reward/min"])
        highest = max(self.rewards[1], metrics["reward/max"])
        self.rewards = lowest, highest
        return lowest < highest and metrics["reward/mean"] >= lowest + SOLVED * (highest - lowest)

    def _signs(self, metrics: Metrics) -> dict[str, str]:
        config, signs = self.config, {}
        cut, entropy = metrics["response_length/cut_fraction"], metrics["policy/entropy"]
        has_collapsed = entropy < max(LEAST_ENTROPY, LEAST_SHARE_OF_ENTROPY * self.most_entropy)
        if isinstance(config.algorithm, GroupRelative) and not metrics["groups/valid_fraction"]:
            cause = "The prompts are too hard or too easy, or a reward does not read the replies."
            if cut > MOST_CUT_OFF:
                cause = "The replies may be cut off before their answers."
            if has_collapsed:
                cause = "A prompt's samples are nearly the same."
            signs["equal"] = (
                f"no group has differing rewards, so nothing is learned. {cause} "
                f"The mean reward is {metrics.get('reward/mean', 0):.3g}; read the replies."
            )
        if cut > MOST_CUT_OFF:
            signs["cut"] = (
                f"{cut:.0%} of the completions are cut off at {config.rollout.max_new_tokens} "
                "tokens. Raise rollout.max_new_tokens. If the model never stops, as base models "
                "often do not, set rollout.stop or teach it with examples first."
            )
        if config.tools and config.rollout.max_turns != 1 and not metrics["tools/calls"]:
            signs["calls"] = (
                "the model calls no tool, so it cannot learn what one is good for. Teach it the "
                "calls with examples first, or start from a model that knows them."
            )
        elif 0 < metrics.get("tools/calls", 0) <= metrics.get("tools/failures", 0):
            signs["failures"] = "every call of a tool fails. rollouts.jsonl has the reasons."
        if has_collapsed:
            signs["entropy"] = (
                f"the entropy has collapsed to {entropy:.2g} (its highest was "
                f"{self.most_entropy:.2g}), so the model no longer explores. Lower train.lr, or "
                "raise rollout.temperature or the KL weight."
            )
        explained = TOLERANCE[getattr(torch, config.dtype)]
        if config.rollout.engine == "vllm":  # its log-probs are those after the cuts
            is_unbounded = config.rollout.ahead or config.rollout.top_k
            explained += math.inf if is_unbounded else -math.log(config.rollout.top_p)
        if (gap := metrics.get("sampler/logprob_gap", 0)) > explained:
            signs["gap"] = (
                f"the sampler and the trainer have drifted apart, by {gap:.2g} in log-prob, so the "
                "gradient is biased. The usual cause is rounding in 16 bits, at a low "
                "rollout.temperature or in the routing of experts. Try dtype=float16 or float32."
            )
        return signs


def describe_scores(folder: RunFolder) -> None:
    """The last evaluation with its intervals, and whether it differs from the first."""
    evaluated = [line for line in folder.read_metrics() if "eval/rows" in line]
    sentences = scores.describe(evaluated[-1]) if evaluated else []
    if evaluated[1:]:
        first, last = (folder.read_evaluation(evaluated[end]["step"]) for end in (0, -1))
        is_alike = partial(is_measured_alike, folder.read_environment())
        sentences += scores.describe_change(first, last, is_alike)
    if sentences:
        note("\n".join([*sentences, f"{folder.path / NAME} shows the rows."]))


def describe_change(metrics: list[Metrics], environment: dict[str, Any]) -> None:
    worse = []
    first, last = metrics[0], metrics[-1]
    names = [name for name in last if re.fullmatch(r"eval/([^/]+/)?(loss|reward/mean)", name)]
    for name in names if has_the_same_rows(environment) else ():
        if first.get(name) is not None and is_measured_alike(environment, name):
            before, after = first[name], math.nan if last[name] is None else last[name]
            harm = after - before if name.endswith("loss") else before - after
            if not harm <= NOTICEABLE * abs(before):
                worse.append(f"{name} went from {before:.3g} to {after:.3g}")
    losses = [line["loss"] for line in metrics if line.get("loss") is not None]
    if not names and "reward/mean" not in last and losses[1:]:
        before, after = losses[0], statistics.fmean(losses[1:][-STEPS_AVERAGED:])
        if after > 2 * before + 1:  # batches differ, so only far more than that counts
            worse.append(f"the loss went from {before:.3g} to {after:.3g}")
    if worse:
        warn(
            f"Training made the model worse: {'; '.join(worse)}. Lower train.lr or train for fewer "
            "steps; checkpoint.best keeps the best one."
        )
    if not any(line.get("grad_norm") for line in metrics):
        warn("No step had a gradient, so the model has learned nothing.")


def describe_best(run: Path, exported: int | None) -> None:
    """`exported` is the step that the user has in hand."""
    state = read_tree(run / "checkpoints/best/state.json")
    if "best.step" not in state:
        return
    step, metric, value = (state[f"best.{name}"] for name in ("step", "metric", "value"))
    if state.get("best.beats_start") is False:
        warn(
            f"No step beat the untrained model's {metric} of {float(state['best.start']):.4g}. "
            f"checkpoints/best is only the least bad: step {step:,}, with {float(value):.4g}."
        )
    elif step != exported:
        note(f"The best {metric} was {float(value):.4g}, at step {step:,}: export it with --best.")


def describe_serving(source: ModelSource, is_adapter: bool, run: Path) -> None:
    needs = {
        "new or retrained tokens": source.trained_rows or source.carried_rows,
        "a longer context or scaled RoPE": source.config_changes.keys() & {
            "rope_parameters", "max_position_embeddings"
        },
        "a quantized base": source.quantize,
    }  # fmt: skip
    if is_adapter and (parts := [part for part, is_so in needs.items() if is_so]):
        note(
            f"The adapter has {' and '.join(parts)}, which servers refuse or leave out. To serve "
            f"it, run: trueup export {run} DIR"
        )
