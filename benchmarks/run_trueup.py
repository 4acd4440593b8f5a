"""One workload in trueup, at its defaults."""

import workloads as w

import trueup


def main(job):
    if job.workload == "sft":
        settings = {"train": {"steps": w.SFT_STEPS, "batch_size": w.SFT_ROWS, "lr": w.LR}}
    else:
        settings = {
            "train": {"steps": w.GRPO_STEPS, "batch_size": w.GRPO_PROMPTS, "lr": w.LR},
            "rollout": {"samples": w.GRPO_SAMPLES, "max_new_tokens": w.GRPO_NEW_TOKENS},
            "rewards": [w.ends_briefly],
        }
    config = trueup.Config(
        method=job.workload,
        model=w.MODEL,
        output=f"{job.scratch}/run",
        dtype=job.dtype,
        lora={"rank": w.LORA_RANK, "alpha": w.LORA_ALPHA},
        data={"train": job.rows(), "shuffle": False},
        **settings,
    )
    steps = trueup.train(config).metrics
    if job.workload == "sft":
        tokens = [step["tokens"] for step in steps]
    else:
        tokens = [step["response_length/mean"] * w.GRPO_PROMPTS * w.GRPO_SAMPLES for step in steps]
    job.report([step["timing/all"] for step in steps], tokens)


if __name__ == "__main__":
    main(w.Job.from_arguments())
