# Sized for one 40 GB GPU. It has not been run on one.
method: sft
model: Qwen/Qwen2.5-7B-Instruct
output: runs/qwen2.5-7b-sft
lora: {rank: 16}
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
train:
  epochs: 2
  batch_size: 64
  lr: 1.0e-4
  warmup_ratio: 0.03
eval: {every: 50}
log: {tensorboard: true}
