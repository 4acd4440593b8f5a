"""One workload in trueup."""

import workloads as w

import trueup


def configure(job, rows=None):
    settings = {}
    if job.workload == "grpo":
        rollout = {"samples": w.GRPO_SAMPLES, "max_new_tokens": w.GRPO_NEW_TOKENS}
        settings = {"rollout": rollout, "rewards": [w.ends_briefly]}
    train = {"steps": job.steps, "batch_size": job.batch_size, "lr": w.LR, "compile": job.compile}
    return trueup.Config(
        method=job.workload,
        model=job.model,
        output=f"{job.scratch}/run",
        dtype=job.dtype,
        lora=job.lora and {"rank": w.LORA_RANK, "alpha": w.LORA_ALPHA},
        data={"train": rows or job.rows(), "shuffle": False},
        train=train,
        **settings,
    )


def generated(step, config):
    return step.get("response_length/mean", 0) * config.train.batch_size * config.samples


def main(job):
    steps = trueup.train(config := configure(job)).metrics
    tokens = [generated(step, config) for step in steps] if config.is_rl else None
    job.report([step["timing/all"] for step in steps], tokens)


if __name__ == "__main__":
    main(w.Job.from_arguments())
