# SFT on 32,768-token rows, sized for 8 GPUs of 80 GB. It has not been run on them.
method: sft
model: meta-llama/Llama-3.1-8B-Instruct
output: runs/llama3.1-8b-long-sft
data:
  train: data/long-conversations.jsonl
  max_length: 32768
  overlong: drop
train:
  epochs: 4
  batch_size: 64
  lr: 1.0e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
  warmup_ratio: 0.03
parallel: {processes: 8, backend: fsdp, sequence: 2}
checkpoint: {every: 400}
