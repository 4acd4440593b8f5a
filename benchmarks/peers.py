"""What TRL and LLaMA-Factory share, as both are built on transformers' Trainer."""

import time

import torch
import workloads as w
from transformers import TrainerCallback


class StepTimer(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


def trainer_settings(job, sequences):
    return {
        "output_dir": f"{job.scratch}/run",
        "use_cpu": not torch.accelerator.is_available(),
        "max_steps": job.steps,
        "per_device_train_batch_size": job.micro_batch,
        "gradient_accumulation_steps": sequences // job.micro_batch,
        "learning_rate": w.LR,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
