"""The estimate of `trueup check` against the peak resident memory of short real runs."""

import argparse
import random
import resource
import sys
import tempfile
from contextlib import redirect_stdout
from multiprocessing import get_context

import trueup

MOST_ERROR = 0.25
WORDS = "the of and to in is was for on that with as by at from it an be this which or"


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))


def by_chance(completion_ids):
    """Differs within every group, so that all of them are trained."""
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def job(name, output):
    """A name is size-method-lora or size-method-full, and then perhaps -dtype."""
    size, method, kind, dtype, *_ = *name.split("-"), "float32"
    prompts = [f"Write a long story with these words: {text(n, 20 + 5 * n)}" for n in range(8)]
    settings = {"train": {"steps": 2, "batch_size": 4}}
    if method == "sft":
        rows = [{"prompt": p, "completion": text(p, 90)} for p in prompts]
    elif method == "dpo":
        rows = [{"prompt": p, "chosen": text(p, 50), "rejected": text(0, 40)} for p in prompts]
    else:
        rows = [{"prompt": p} for p in prompts]
        rollout = {"samples": 4 if method == "grpo" else 1, "max_new_tokens": 32}
        settings |= {"rewards": [by_chance], "rollout": rollout}
    return trueup.Config(
        method=method,
        model=f"HuggingFaceTB/SmolLM2-{size}-Instruct",
        output=output,
        dtype=dtype,
        lora=kind == "lora",
        data={"train": rows},
        check={"weights": False},
        **settings,
    )


def estimated(name):
    with tempfile.TemporaryDirectory() as output, redirect_stdout(sys.stderr):
        return trueup.check(job(name, output)).memory_gb


def measured(name):
    with tempfile.TemporaryDirectory() as output, redirect_stdout(sys.stderr):
        trueup.train(job(name, output))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def afresh(function, name):
    with get_context("spawn").Pool(1) as fresh:
        return fresh.apply(function, [name])


def main():
    every = [
        f"{size}-{method}-{kind}"
        for kind in ("lora", "full")
        for size in ("135M", "360M")
        for method in ("sft", "dpo", "ppo", "grpo")
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=every, help="such as 135M-sft-lora-bfloat16")
    errors = []
    for name in parser.parse_args().jobs:
        estimate, peak = estimated(name), afresh(measured, name)
        errors.append(error := estimate / peak - 1)
        print(f"{name}: estimated {estimate:.2f} GB, peak {peak:.2f}: {error:+.0%}", flush=True)
    if max(map(abs, errors)) > MOST_ERROR:
        sys.exit("That is over the limit.")


if __name__ == "__main__":
    main()
