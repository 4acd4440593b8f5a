# Sized for one 80 GB GPU. It has not been run on one.
method: grpo
model: Qwen/Qwen2.5-7B-Instruct
output: runs/qwen2.5-7b-grpo
lora: {rank: 32}
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main, limit: 256}
  system: >-
    Reason inside <think> and </think>, then give the final number inside <answer> and </answer>.
  max_length: 2048
train:
  steps: 500
  batch_size: 32
  lr: 1.0e-5
  warmup_steps: 10
rollout: {samples: 8, max_new_tokens: 1024}
rewards:
  - {name: math}
  - {name: format, weight: 0.2}
eval: {every: 50}
checkpoint: {every: 50}
log:
  wandb: {project: trueup-gsm8k}
  rollouts: 4
