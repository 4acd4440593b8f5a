"""One workload in TRL. Runs in TRL's own environment."""

import workloads as w
from datasets import Dataset
from peers import StepTimer, trainer_settings
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer


def main(job):
    timer, is_rl = StepTimer(), job.workload == "grpo"
    lora = LoraConfig(r=w.LORA_RANK, lora_alpha=w.LORA_ALPHA, target_modules="all-linear")
    parts = {
        "model": job.model,
        "train_dataset": Dataset.from_list(job.rows()),
        "peft_config": lora if job.lora else None,
        "callbacks": [timer],
    }
    sequences = job.batch_size * (w.GRPO_SAMPLES if is_rl else 1)
    settings = trainer_settings(job, sequences) | {
        # As in trueup, the weights that train are float32: in 16 bits, small updates round away.
        "model_init_kwargs": {"dtype": job.dtype if job.lora else "float32"},
        "bf16": job.dtype == "bfloat16",
        "gradient_checkpointing": False,
    }
    if not is_rl:
        trainer, config = {"sft": (SFTTrainer, SFTConfig), "dpo": (DPOTrainer, DPOConfig)}[
            job.workload
        ]
        trainer(args=config(train_sampling_strategy="sequential", **settings), **parts).train()
        return job.report(timer.seconds)
    args = GRPOConfig(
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
    job.report(timer.seconds, [log["completions/mean_length"] * sequences for log in steps])


if __name__ == "__main__":
    main(w.Job.from_arguments())
