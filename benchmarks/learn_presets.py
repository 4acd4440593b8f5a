"""GPG and each GRPO preset on the sums task, with their curves. Finished runs are reused."""

import argparse
import sys
from pathlib import Path

import matplotlib as mpl
import numpy as np
from learn_sums import REQUIRED_GAIN, SAMPLED, sums_task
from matplotlib.figure import Figure

import trueup

TRAIN = {"steps": 30, "batch_size": 4, "lr": 2e-4, "schedule": "linear"}
WINDOW = 5
VARIANTS = {
    "gpg": {"method": "gpg"},
    **{name: {"grpo": {"preset": name}} for name in ("original", "dr_grpo", "dapo", "rloo")},
    # These two differ from plain GRPO in how they treat a ratio, which one update leaves at 1.
    **{name: {"grpo": {"preset": name, "minibatches": 2}} for name in ("gspo", "cispo")},
}


def plot(runs, path):
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, metrics in runs.items():
        right = [line["reward/ends_with_the_sum/mean"] for line in metrics[1:]]
        means = np.convolve(right, np.ones(WINDOW) / WINDOW, "valid")
        axes.plot(range(WINDOW, len(right) + 1), means, label=name)
    axes.set(xlabel="step", ylabel=f"training accuracy, mean of {WINDOW} steps", ylim=(0, 1))
    axes.legend(ncols=4, loc="upper left")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sums-train.jsonl and sums-eval.jsonl")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--output", type=Path, default=Path("runs/presets"))
    options = parser.parse_args()
    runs = {}
    for name in options.only:
        settings = {"output": options.output / name, "lora": True, "eval": SAMPLED, "train": TRAIN}
        config = trueup.Config(**sums_task(options.data) | VARIANTS[name], **settings)
        runs[name] = trueup.train(config).metrics
    plot(runs, options.output / "presets.svg")
    gains = []
    for name, metrics in runs.items():
        before, after = (metrics[i]["eval/reward/mean"] for i in (0, -1))
        rounds = sum(line["groups/rounds"] for line in metrics[1:])
        print(f"{name}: sampled {before:.1%} -> {after:.1%}, in {rounds} rounds of sampling")
        gains.append(after - before)
    if min(gains) < REQUIRED_GAIN:
        sys.exit(f"One gained less than {REQUIRED_GAIN:.0%}.")


if __name__ == "__main__":
    main()
