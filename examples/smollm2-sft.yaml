# Runs on a laptop, from the repository's root.
method: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
output: runs/smollm2-sft
lora: {rank: 16}
data:
  train: examples/data/sums-train.jsonl
  eval: examples/data/sums-eval.jsonl
train:
  epochs: 1
  batch_size: 8
  lr: 5.0e-4
