"""One workload in TRL. Runs in TRL's own environment."""

import time
from itertools import pairwise

import torch
import workloads as w
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def main(job):
    timer = StepTimer()
    parts = {
        "model": w.MODEL,
        "train_dataset": Dataset.from_list(job.rows()),
        "peft_config": LoraConfig(
            r=w.LORA_RANK, lora_alpha=w.LORA_ALPHA, target_modules="all-linear"
        ),
        "callbacks": [timer],
    }
    settings = {
        "output_dir": job.scratch,
        "model_init_kwargs": {"dtype": job.dtype},
        "bf16": job.dtype == "bfloat16",
        "use_cpu": not torch.accelerator.is_available(),
        "gradient_checkpointing": False,
        "per_device_train_batch_size": job.micro_batch,
        "learning_rate": w.LR,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if job.workload == "sft":
        args = SFTConfig(
            max_steps=w.SFT_STEPS,
            gradient_accumulation_steps=w.SFT_ROWS // job.micro_batch,
            train_sampling_strategy="sequential",
            **settings,
        )
        trainer = SFTTrainer(args=args, **parts)
        trainer.train()
        seen = [0] + [log["num_tokens"] for log in trainer.state.log_history if "loss" in log]
        tokens = [after - before for before, after in pairwise(seen)]
    else:
        completions = w.GRPO_PROMPTS * w.GRPO_SAMPLES
        args = GRPOConfig(
            max_steps=w.GRPO_STEPS,
            gradient_accumulation_steps=completions // job.micro_batch,
            num_generations=w.GRPO_SAMPLES,
            max_completion_length=w.GRPO_NEW_TOKENS,
            temperature=1.0,
            beta=0.0,
            shuffle_dataset=False,
            **settings,
        )
        trainer = GRPOTrainer(args=args, reward_funcs=w.ends_briefly, **parts)
        trainer.train()
        steps = [log for log in trainer.state.log_history if "loss" in log]
        tokens = [log["completions/mean_length"] * completions for log in steps]
    job.report(timer.seconds, tokens)


if __name__ == "__main__":
    main(w.Job.from_arguments())
