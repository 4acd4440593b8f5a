"""Does GRPO learn? Held-out accuracy on sums, sampled and greedy, before and after, by seed."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from workloads import MODEL

import trueup

REQUIRED_GAIN = 0.30
SAMPLED = {"temperature": 1.0, "samples": 4}


def ends_with_the_sum(completions, answer, **_):
    texts = (completion[0]["content"] for completion in completions)
    pairs = zip(texts, answer, strict=True)
    return [float(bool(re.search(rf"(?<![\d.,-]){a}\.?\s*$", text))) for text, a in pairs]


def sums_task(data):
    return {
        "method": "grpo",
        "model": MODEL,
        "data": {"train": data / "sums-train.jsonl", "eval": data / "sums-eval.jsonl"},
        "rollout": {"samples": 8, "max_new_tokens": 16},
        "rewards": [ends_with_the_sum],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sums-train.jsonl and sums-eval.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    task = sums_task(options.data)

    def greedy(model):
        return trueup.evaluate(trueup.Config(**task | {"model": model}))["eval/reward/mean"]

    greedy_before, gains, table = greedy(MODEL), [], []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as output:
            train = {"steps": 40, "batch_size": 4, "lr": 2e-4, "schedule": "linear"}
            settings = {"output": output, "seed": seed, "lora": True, "eval": SAMPLED}
            result = trueup.train(trueup.Config(**task, **settings, train=train))
            before, after = (result.metrics[i]["eval/reward/mean"] for i in (0, -1))
            gains.append(after - before)
            table.append(
                f"seed {seed}: sampled {before:.1%} -> {after:.1%}, "
                f"greedy {greedy_before:.0%} -> {greedy(result.model):.0%}"
            )
    print(*table, sep="\n")
    if min(gains) < REQUIRED_GAIN:
        sys.exit(f"A seed gained less than {REQUIRED_GAIN:.0%}.")


if __name__ == "__main__":
    main()
