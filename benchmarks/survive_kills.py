"""Kills runs at random moments, and checks that each ends bit for bit as an unbroken one."""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from random_model import save_random_model

STEPS, EVERY = 150, 2
RL = {
    "rollout": {"max_new_tokens": 6, "samples": 2},
    "rewards": [{"name": "regex", "args": {"pattern": "^[^e]*e[^e]*e[^e]*e[^e]*e"}}],
}
METHODS = {
    "sft": {},
    "grpo": RL | {"grpo": {"kl": 0.05}},
    "ppo": RL | {"ppo": {"critic": "separate", "kl_target": 0.1, "kl_horizon": 20}},
}


def start(config, output):
    command = [sys.executable, "-m", "trueup", "train", config, f"output={output}"]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def saved_step(output):
    return max((int(path.name[5:]) for path in output.glob("checkpoints/step-*")), default=0)


def logged_step(process):
    return next(int(m[1]) for line in process.stdout if (m := re.match(r"step (\d+)", line)))


def kill_once(config, output, draw):
    """A few steps after it has resumed. Returns whether a save was under way."""
    first, process = saved_step(output) + 1, start(config, output)
    if logged_step(process) != first:
        sys.exit(f"The run did not go on from step {first}.")
    everyone = [process, *process.children(recursive=True)]
    for _ in range(draw.randint(2, 4)):
        began, step = time.monotonic(), logged_step(process)
    if draw.random() < 0.4:
        saving = f"checkpoints/.step-{step + EVERY - step % EVERY}.partial/state/*"
        while not any(output.glob(saving)):
            time.sleep(0.001)
    else:
        time.sleep(draw.uniform(0, 1) * min(0.2, time.monotonic() - began))
    for member in everyone:
        member.kill()
    psutil.wait_procs(everyone, timeout=2)
    return any(output.glob("checkpoints/.step-*.partial"))


def outcome(output):
    lines = [json.loads(line) for line in (output / "metrics.jsonl").open("rb")]
    metrics = [{k: v for k, v in line.items() if "timing" not in k} for line in lines]
    files = [*output.glob("model/*.safetensors"), *output.glob("rollouts.jsonl")]
    return metrics, {file.name: file.read_bytes() for file in files}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--processes", type=int, default=1, help="more than one run under FSDP")
    options, draw = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        rows, config = Path(scratch, "rows.json"), Path(scratch, "job.yaml")
        rows.write_text(
            json.dumps([{"prompt": f"{n} + 1?", "completion": f"{n + 1}"} for n in range(14)])
        )
        shared = {
            "model": save_random_model(Path(scratch, "model"), layers=2, width=32),
            "data": {"train": str(rows)},
            "train": {"steps": STEPS, "batch_size": 4, "lr": 1e-3, "warmup_steps": 9},
            "checkpoint": {"every": EVERY},
            "parallel": {"processes": options.processes, "backend": "fsdp"}
            if options.processes > 1
            else {},
        }
        for method in options.methods:
            config.write_text(json.dumps({"method": method} | shared | METHODS[method]))
            whole, broken = Path(scratch, method), Path(scratch, f"{method}-broken")
            in_saves = sum(kill_once(config, broken, draw) for _ in range(options.kills))
            reached = saved_step(broken)
            for output in (whole, broken):
                start(config, output).communicate()
            same = outcome(broken) == outcome(whole) and (whole / "model").exists() and reached
            print(
                f"{method}: {options.kills} kills up to step {reached}, {in_saves} inside a save; "
                f"weights, metrics and rollouts {'are the same' if same else 'DIFFER'}",
                flush=True,
            )
            if not same:
                sys.exit(1)


if __name__ == "__main__":
    main()
