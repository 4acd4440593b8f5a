"""What every trainer is asked to do, and how its result comes back."""

import json
import resource
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_RANK, LORA_ALPHA, LR = 16, 32, 1e-5
SFT_STEPS, SFT_ROWS = 4, 16
GRPO_STEPS, GRPO_PROMPTS, GRPO_SAMPLES, GRPO_NEW_TOKENS = 2, 4, 8, 256


def ends_briefly(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [float("####" in text) - len(text) / 10_000 for text in texts]


@dataclass
class Job:
    workload: str
    data: str
    dtype: str
    scratch: str
    micro_batch: int = 1

    @classmethod
    def from_arguments(cls):
        return cls(**json.loads(sys.argv[1]))

    def argument(self):
        return json.dumps(asdict(self))

    def rows(self):
        lines = Path(self.data, f"{self.workload}.jsonl").read_text(encoding="utf-8").splitlines()
        return [json.loads(line) for line in lines]

    def report(self, seconds, tokens):
        """One entry a step. Tokens are all those of the rows in SFT, the generated ones in GRPO."""
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_gb = peak / (2**30 if sys.platform == "darwin" else 2**20)
        result = {"seconds": seconds, "tokens": tokens, "peak_gb": peak_gb}
        Path(self.scratch, "result.json").write_text(json.dumps(result))

    def result(self):
        return json.loads(Path(self.scratch, "result.json").read_text())
