"""One GRPO step of the speed workload, and one with ten times the completions."""

import argparse
import resource
import sys
import tempfile

import workloads as w
from memory_estimate import afresh
from run_trueup import configure, generated

import trueup

FACTOR, KV_GB = 10, 1.0


def one_step(case):
    data, factor = case
    with tempfile.TemporaryDirectory() as scratch:
        job = w.Job("grpo", data, "auto", scratch, steps=1)
        rows = job.rows()[: job.batch_size] * factor
        changes = {"train.batch_size": len(rows), "rollout.kv_memory_gb": KV_GB}
        config = configure(job, rows).replace(changes)
        (step,) = trueup.train(config).metrics
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return step["timing/all"], generated(step, config), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with grpo.jsonl")
    data = parser.parse_args().data
    small, large = (afresh(one_step, (data, factor)) for factor in (1, FACTOR))
    for seconds, tokens, peak in (small, large):
        print(f"{tokens:8,.0f} tokens: {seconds:6.1f} s, peak {peak:.2f} GB")
    if large[0] > FACTOR * small[0] or large[2] > small[2] + KV_GB:
        sys.exit("Time grew faster than the work, or memory by more than the sampler's budget.")


if __name__ == "__main__":
    main()
