"""Does SmolVLM learn from images? SFT on a generated task, and then a few steps of GRPO."""

import re
import sys
import tempfile

from pictures import COLORS, MODEL, ONE_TILE, rows

import trueup

LEAST_GAIN, MOST_GAP = 0.2, 1e-3


def names_the_color(completions, answer, **_):
    """In any words, so that the model is not marked down for a sentence before it is trained."""
    named = (set(re.findall("|".join(COLORS), text.lower())) for text in completions)
    return [float(found == {color}) for found, color in zip(named, answer, strict=True)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        shared = {"lora": True, "dtype": "float32", "rewards": [names_the_color]}
        sft = trueup.Config(
            method="sft",
            model=MODEL,
            output=f"{folder}/sft",
            vision={"processor": ONE_TILE},
            data={"train": rows(range(48)), "eval": rows(range(1000, 1016))},
            train={"batch_size": 8, "lr": 5e-4, "epochs": 3},
            rollout={"max_new_tokens": 16},
            **shared,
        )
        first, *_, last = trueup.train(sft).metrics
        grpo = trueup.Config(
            method="grpo",
            model=sft.output,
            output=f"{folder}/grpo",
            data={"train": rows(range(2000, 2003))},
            train={"steps": 3, "batch_size": 4},
            rollout={"max_new_tokens": 8, "temperature": 2},
            **shared,
        )
        gap = max(step["sampler/logprob_gap"] for step in trueup.train(grpo).metrics)
    before, after = first["eval/reward/mean"], last["eval/reward/mean"]
    print(f"Held-out accuracy went from {before:.1%} to {after:.1%}.")
    print(f"In GRPO, sampler/logprob_gap was at most {gap:.1e}.")
    if after - before < LEAST_GAIN or gap > MOST_GAP:
        sys.exit("That misses a target.")


if __name__ == "__main__":
    main()
