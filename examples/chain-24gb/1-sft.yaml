# The first of three stages, run from the repository's root. `trueup check` estimates that each
# fits one 24 GB GPU with rows as long as data.max_length. They have not been run on one.
method: sft
model: Qwen/Qwen2.5-7B-Instruct
output: runs/chain/sft
lora: {rank: 16}
data:
  train: examples/data/sums-train.jsonl
  eval: examples/data/sums-eval.jsonl
  max_length: 2048
train: {epochs: 2, batch_size: 32, lr: 1.0e-4}
