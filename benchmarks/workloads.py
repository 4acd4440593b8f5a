"""What every trainer is asked to do, and how its result comes back."""

import json
import resource
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK, LORA_ALPHA, LR = 16, 32, 1e-5
STEPS = {"sft": 4, "dpo": 4, "grpo": 2}
ROWS = {"sft": 16, "dpo": 8, "grpo": 4}  # of a step
GRPO_SAMPLES, GRPO_NEW_TOKENS = 8, 256
STARTED = time.perf_counter()


def ends_briefly(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [float("####" in text) - len(text) / 10_000 for text in texts]


@dataclass
class Job:
    workload: str
    data: str
    dtype: str
    scratch: str
    model: str = MODEL
    lora: bool = True
    micro_batch: int = 1  # the peers'
    compile: bool = False  # trueup's
    steps: int = 0

    def __post_init__(self):
        self.steps = self.steps or STEPS[self.workload]

    @classmethod
    def from_arguments(cls):
        return cls(**json.loads(sys.argv[1]))

    def argument(self):
        return json.dumps(asdict(self))

    @property
    def batch_size(self):
        return ROWS[self.workload]

    def rows(self):
        lines = Path(self.data, f"{self.workload}.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line) for line in lines]

    def report(self, seconds, generated=None):
        """One entry a step. Only GRPO has tokens that differ from one trainer to the next."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = {
            "seconds": seconds,
            "generated": generated,
            "other_seconds": time.perf_counter() - STARTED - sum(seconds[1:]),
            "peak_gb": peak / (2**30 if sys.platform == "darwin" else 2**20),
        }
        Path(self.scratch, "result.json").write_text(json.dumps(result))

    def result(self):
        return json.loads(Path(self.scratch, "result.json").read_text())
