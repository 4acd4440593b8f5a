"""Times trueup and TRL in turn, on the same workloads, in the device's fastest dtype."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import Job

from trueup.device import fastest_dtype, pick_device

REQUIRED_RATIO = {"sft": 2.0, "grpo": 3.5}


def measure(python, script, job):
    """Tokens a second over the steps after the first, which pays for warming up."""
    finished = subprocess.run(
        [python, Path(__file__).with_name(script), job.argument()], capture_output=True, text=True
    )
    if finished.returncode:
        sys.exit(f"{script} failed:\n{finished.stderr[-4000:]}")
    result = job.result()
    rate = sum(result["tokens"][1:]) / sum(result["seconds"][1:])
    steps = ", ".join(f"{seconds:.1f}" for seconds in result["seconds"])
    return rate, f"{rate:7.1f} tokens/s  {result['peak_gb']:.1f} GB host peak  steps: {steps} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with sft.jsonl and grpo.jsonl")
    parser.add_argument("--trl-python", required=True, help="the Python of TRL's environment")
    parser.add_argument("--workloads", nargs="+", choices=REQUIRED_RATIO, default=REQUIRED_RATIO)
    parser.add_argument("--micro-batch", type=int, default=1, help="TRL's; 1 is fastest on a CPU")
    options = parser.parse_args()
    device = pick_device()
    dtype = fastest_dtype(device)
    print(f"{dtype} on {device}")
    sides = {"trueup": sys.executable, "trl": options.trl_python}
    short = []
    for workload in options.workloads:
        rates = {}
        for side, python in sides.items():
            with tempfile.TemporaryDirectory() as scratch:
                job = Job(workload, options.data, dtype, scratch, options.micro_batch)
                rates[side], summary = measure(python, f"run_{side}.py", job)
            print(f"{workload:5} {side:7} {summary}", flush=True)
        ratio, required = rates["trueup"] / rates["trl"], REQUIRED_RATIO[workload]
        print(f"{workload:5} ratio   {ratio:7.2f} (required: {required})", flush=True)
        if ratio < required:
            short.append(workload)
    if short:
        sys.exit(f"Too slow: {', '.join(short)}.")


if __name__ == "__main__":
    main()
