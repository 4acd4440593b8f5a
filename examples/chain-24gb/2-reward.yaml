# After 1-sft.yaml, whose adapter it goes on from.
method: reward
model: runs/chain/sft
output: runs/chain/reward
lora: {rank: 16}
data:
  train: examples/data/pairs-train.jsonl
  eval: examples/data/pairs-eval.jsonl
  max_length: 2048
train: {batch_size: 32, lr: 1.0e-4}
